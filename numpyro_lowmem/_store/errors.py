"""A store's exceptions, and the classification of failed reads and writes.

A failure is classified by its codes alone. Its message holds paths and other people's text.
"""

import dataclasses
import re

from .._pickles import stable

NOTHING_LOST = 'What was committed is safe, and if_exists="resume" takes up an unfinished run.'

TENSORSTORE_ERRORS = (ValueError, NotImplementedError)
# Their text is "STATUS: message [name='value'] [name='value']", where the status may be left out.
_STATUS = re.compile(r"([A-Z_]+): ")
_PAYLOAD = re.compile(r" \[([\w -]+)='((?:[^'\\]|\\.)*)'\]", re.DOTALL)
_PAYLOADS = re.compile(rf"(?:{_PAYLOAD.pattern})*\Z", re.DOTALL)

# How TensorStore reports a shard that is missing, or is too short to decode.
_MALFORMED = ("NOT_FOUND", "FAILED_PRECONDITION", "OUT_OF_RANGE")
_RANGE_BEYOND_THE_END = 416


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
    """The bytes that are available for the draws."""

    @classmethod
    def with_room(cls, room: float, message: str) -> "NoRoomError":
        error = cls(message)
        error.room = room
        return error


class Overflow(Exception):
    """A worker has found that a narrowed field must be widened, which only the client can do."""

    def __init__(self, field: int) -> None:
        super().__init__(field)
        self.field = field


def damage_error(location: object, what: str) -> DamageError:
    """Build the error for a lost or changed file, which the sentence `what` describes."""
    return DamageError(
        f"{what} The store is damaged: `numpyro-lowmem info --verify {location}` lists the files. "
        'Restore them from a copy, or start again with if_exists="overwrite".'
    )


def store_missing(location: object) -> StoreError:
    """Build the error for a store that has disappeared as a whole."""
    return StoreError(
        f"The store at {location} has gone: it was moved or deleted, or its file system is no "
        "longer mounted. Put it back."
    )


@dataclasses.dataclass(frozen=True)
class Failure:
    """The codes and the message of an error from TensorStore or the operating system."""

    message: str
    status: str = ""
    """TensorStore's own code, such as "DATA_LOSS". Many causes share one."""
    errno: int | None = None
    http: int | None = None
    service_code: str = ""
    """The code in an S3 service's reply, such as "NoSuchBucket"."""
    is_connection_error: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, OSError):
            is_timeout = isinstance(error, TimeoutError) and error.errno is None  # a future's
            if is_timeout:
                return cls("no answer came in time", "DEADLINE_EXCEEDED")
            return cls(str(error), errno=error.errno)
        text = str(error)
        message, status = _PAYLOADS.sub("", text), _STATUS.match(text)
        payloads = dict(_PAYLOAD.findall(text[len(message) :]))
        system, http = (payloads.get(name) for name in ("os_error_code", "http_response_code"))
        reply = re.search(r"<Code>(\w+)</Code>", payloads.get("http_response_body", ""))
        return cls(
            message.rstrip("."),
            status[1] if status else "",
            # On Windows the code is Windows's own, and the last argument translates it.
            OSError(int(system), "", None, int(system)).errno if system else None,
            int(http) if http else None,
            reply[1] if reply else "",
            "curl_code" in payloads,
        )

    def is_damage(self, is_decoding: bool) -> bool:
        """Whether a file's content is at fault, rather than the access to it.

        Only a checksum can show that, unless `is_decoding` says that the file must be complete.
        """
        if self.errno is not None or self.is_connection_error:
            return False
        if self.http not in (None, _RANGE_BEYOND_THE_END):
            return False
        return self.status == "DATA_LOSS" or (is_decoding and self.status in _MALFORMED)
