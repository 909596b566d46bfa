"""What can go wrong with a store."""

from .._pickles import stable

NOTHING_LOST = 'What was committed is safe, and if_exists="resume" takes up an unfinished run.'


@stable
class StoreError(OSError):
    """A store cannot be read or written: it is damaged, full, too new, or has another writer."""


@stable
class ResumeError(ValueError):
    """`if_exists="resume"` found a store that holds a different run. The store is untouched."""


@stable
class DamageError(StoreError):
    """A file was reached, and is missing, malformed or fails its checksum."""


@stable
class DeniedError(StoreError, PermissionError):
    """The file system does not let this user read or write a store."""


@stable
class ReplacedError(StoreError):
    """Another writer has taken over."""


@stable
class NoRoomError(StoreError):
    """The disk is too small for the draws."""

    room: float = 0
    """The bytes that they could have."""

    @classmethod
    def having(cls, room: float, message: str) -> "NoRoomError":
        error = cls(message)
        error.room = room
        return error


class Overflow(Exception):
    """A worker has found that a narrowed field must be widened, which only the client can do."""

    def __init__(self, field: int) -> None:
        super().__init__(field)
        self.field = field


def damaged(location: object, what: str) -> DamageError:
    """The error of a store that has lost or changed a file, as the sentence `what` says."""
    return DamageError(
        f"{what} The store is damaged: `numpyro-lowmem info --verify {location}` lists the files. "
        'Restore them from a copy, or start again with if_exists="overwrite".'
    )


def gone(location: object) -> StoreError:
    return StoreError(
        f"The store at {location} has gone: it was moved or deleted, or its file system is no "
        "longer mounted. Put it back."
    )
