"""What a failed read or write says of its cause, in codes.

An error's words hold paths and other people's text, so nothing is decided by them.
"""

import dataclasses
import re

TENSORSTORE_ERRORS = (ValueError, NotImplementedError)
# Their text is "STATUS: words [name='value'] [name='value']", where the status may be left out.
_STATUS = re.compile(r"([A-Z_]+): ")
_PAYLOAD = re.compile(r" \[([\w -]+)='((?:[^'\\]|\\.)*)'\]", re.DOTALL)
_PAYLOADS = re.compile(rf"(?:{_PAYLOAD.pattern})*\Z", re.DOTALL)

# How TensorStore reports a shard that is missing, or is too short to decode.
_MALFORMED = ("NOT_FOUND", "FAILED_PRECONDITION", "OUT_OF_RANGE")
_RANGE_BEYOND_THE_END = 416


@dataclasses.dataclass(frozen=True)
class Failure:
    """An error of TensorStore's or of the system's."""

    words: str
    status: str = ""
    """TensorStore's own code, such as "DATA_LOSS". Many causes share one."""
    errno: int | None = None
    http: int | None = None
    service_code: str = ""
    """The code in an S3 service's reply, such as "NoSuchBucket"."""
    is_unconnected: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, OSError):
            is_late = isinstance(error, TimeoutError) and error.errno is None  # a future's
            if is_late:
                return cls("no answer came in time", "DEADLINE_EXCEEDED")
            return cls(str(error), errno=error.errno)
        text = str(error)
        words, status = _PAYLOADS.sub("", text), _STATUS.match(text)
        payloads = dict(_PAYLOAD.findall(text[len(words) :]))
        system, http = (payloads.get(name) for name in ("os_error_code", "http_response_code"))
        reply = re.search(r"<Code>(\w+)</Code>", payloads.get("http_response_body", ""))
        return cls(
            words.rstrip("."),
            status[1] if status else "",
            # On Windows the code is Windows's own, and the last argument translates it.
            OSError(int(system), "", None, int(system)).errno if system else None,
            int(http) if http else None,
            reply[1] if reply else "",
            "curl_code" in payloads,
        )

    def is_damage(self, is_decoding: bool) -> bool:
        """Whether a file's content is at fault, and not the way to it.

        Only a checksum can say so, unless a file that must be whole `is_decoding`.
        """
        if self.errno is not None or self.is_unconnected:
            return False
        if self.http not in (None, _RANGE_BEYOND_THE_END):
            return False
        return self.status == "DATA_LOSS" or (is_decoding and self.status in _MALFORMED)
