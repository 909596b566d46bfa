"""`Setting`: one call of a model, which can be made again with any piece of its rows."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from .. import _upstream
from .._runtime.types import Model
from .._tracing.sites import Site
from .rows import Dress, RowCall


@dataclasses.dataclass(frozen=True)
class Setting:
    model: Model
    rows: RowCall
    mask: Any
    """What the handlers around the model answer to `get_mask`."""
    substituted: Mapping[str, Any]
    """What they have by name, for a param that has no initial value."""
    dress: Dress = Dress()  # noqa: RUF009

    @classmethod
    def here(cls, model: Model, rows: RowCall) -> "Setting":
        substituted: dict[str, Any] = {}
        for handler in reversed(_upstream.active_handlers()):
            if hasattr(handler, "subsample_size"):
                raise ValueError(
                    f"A chunked model cannot be called inside the plate {handler.name!r}. Put the "
                    "plate inside the function that is passed to chunked."
                )
            if isinstance(handler, handlers.substitute):
                substituted.update(handler.data or {})
        return cls(model, rows, numpyro.get_mask(), substituted)

    def run(self, pieces: Sequence[Any]) -> Any:
        args, kwargs = self.rows.call(pieces, self.dress)
        return self.model(*args, **kwargs)

    @contextlib.contextmanager
    def alone(self, *own: Messenger) -> Iterator[None]:
        """Hide the handlers around the model. The user has its warnings from the run they see."""
        stack = [_Masked(self.mask), *own]
        with _upstream.only_handlers(stack), _upstream.plain_plates(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield


class _Masked(Messenger):
    """Answers `get_mask` as the hidden handlers would, and masks nothing."""

    def __init__(self, mask: Any) -> None:
        super().__init__()
        self._mask = mask

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "inspect" and self._mask is not None and not msg.get("is_inner"):
            msg["mask"] = self._mask if msg["mask"] is None else self._mask & msg["mask"]


def inner_mask() -> Any:
    """That of the handlers inside the model."""
    asked = {"type": "inspect", "fn": bool, "value": True, "mask": None, "is_inner": True}
    return numpyro.primitives.apply_stack(asked)["mask"]
