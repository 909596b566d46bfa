"""What can go wrong with a store."""


class StoreError(OSError):
    """A store cannot be read or written: it is damaged, full, too new, or has another writer."""


class ResumeError(ValueError):
    """`if_exists="resume"` found a store that holds a different run. The store is untouched."""


class ReplacedError(StoreError):
    """Another writer has taken over."""


class NoRoomError(StoreError):
    """The disk is too small for the draws."""

    room: float = 0
    """The bytes that they could have."""

    @classmethod
    def having(cls, room: float, message: str) -> "NoRoomError":
        error = cls(message)
        error.room = room
        return error
