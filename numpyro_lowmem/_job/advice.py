"""Why a step is too large, and what would shrink it."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._chunked.model import Chunked
from .._runtime.hardware import is_accelerator
from .._runtime.sizes import format_bytes
from .._runtime.types import Arguments, Device, Model
from .._tracing.liveness import ArraySize
from .._tracing.reach import reachable

Shapes = dict[str, list[tuple[int, ...]]]
"""Those of the arrays in each of the model's arguments, by its name."""

# An axis that is shorter than this may have the length of an argument by chance.
_LEAST_ROWS = 100
_OVER_STATE = 4
_TAKE_LESS = (
    "Take the rows a few at a time with numpyro_lowmem.chunked, or compute fewer chains or "
    "particles at once. `forecast` shows what a step needs."
)
_USE_CHUNKS = "numpyro_lowmem.chunked(model) takes a few at a time."
_WITHOUT_TUNING = (
    "Compiling for a GPU also takes a copy of each product's operands, to time it: "
    "XLA_FLAGS=--xla_gpu_autotune_level=0 turns that off."
)


class Batch(NamedTuple):
    """Copies of a step that are computed at once: chains, particles or draws."""

    width: int = 1
    advice: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advisor:
    """Finds the cause of a step's size from the shape of its largest array."""

    model: Model | None
    call: Arguments
    otherwise: str
    """The remedy where the cause is neither the rows nor the batch."""
    batch: Batch = dataclasses.field(default_factory=Batch)
    for_rows: str = ""
    """A sentence with what this driver offers for many rows, beside `chunked`."""

    @functools.cached_property
    def chunked(self) -> Chunked | None:
        """It may be inside a function of the user's, or one of a Gibbs kernel."""
        return next((x for x in reachable(self.model) if isinstance(x, Chunked)), None)

    def of_step(self, largest: ArraySize, needed: int, room: int, state_bytes: int = 0) -> str:
        """For a step that has `needed` bytes in `room`. `state_bytes` are the latents' own."""
        width, advice = self.batch
        if width > 1 and needed // width <= room:
            return f"{_described(largest)}. {advice}"
        shape = list(largest.shape)
        if width > 1 and width in shape:
            shape.remove(width)
        return f"{self._of_one(largest, shape, state_bytes)} {advice * (width > 1)}".rstrip()

    def of_start(self, largest: ArraySize, state_bytes: int = 0) -> str:
        """For the eager start of a call, which computes no batch."""
        return self._of_one(largest, list(largest.shape), state_bytes)

    def _of_one(self, largest: ArraySize, shape: list[int], state_bytes: int) -> str:
        """`shape` is that of the largest array in one copy of the step."""
        if self.model is None or is_of_state(largest, state_bytes):
            return self.otherwise
        shapes, long = self._shapes(), [n for n in shape if n >= _LEAST_ROWS]
        lengths = {own[0] for found in shapes.values() for own in found}
        rows = max(lengths.intersection(long), default=0)
        if long.count(rows) > 1:
            return f"{_described(largest)}: rows x rows. {_of_square(shapes, rows)}"
        if self.chunked is not None:
            advice = f"{_of_chunks(self.chunked, rows, self.otherwise)} {self.for_rows}".rstrip()
        elif rows:
            advice = (
                f"The step holds all {rows:,} rows at once. {_USE_CHUNKS} {self.for_rows}".rstrip()
            )
        elif len(set(long)) < len(long):
            advice = "If that is rows x rows, look for a column against a flat array. "
            advice += self.otherwise
        else:
            advice = f"An axis of it may run over rows of data. {_USE_CHUNKS} {self.otherwise}"
        return f"{_described(largest)}. {advice}"

    def _shapes(self) -> Shapes:
        given = dict(zip(_positional_names(self.model), self.call.args, strict=False))
        return {name: list(_shapes_in(x)) for name, x in {**given, **self.call.kwargs}.items()}


def of_exhaustion(error: BaseException, device: Device | None, remedy: str = _TAKE_LESS) -> str:
    """The cause and the remedy, for an error that says that XLA has run out of memory."""
    detail = str(error).strip().partition("\n")[0][:200].rstrip(".")
    tuning = _WITHOUT_TUNING if is_accelerator(device) else ""
    return f"The device ran out of memory ({detail}). {remedy} {tuning}".rstrip()


def is_of_state(largest: ArraySize, state_bytes: int) -> bool:
    """Whether the latents or the params can account for an array, whatever the data."""
    return largest.nbytes <= _OVER_STATE * state_bytes


def _described(largest: ArraySize) -> str:
    return f"Its largest array has shape {largest.shape}, {format_bytes(largest.nbytes)}"


def _of_chunks(model: Chunked, rows: int, otherwise: str) -> str:
    """`rows` is their number if the largest array has them all, and else 0."""
    if model.size is not None and model.size >= rows:
        return f"The model takes {model.size:,} rows at once: give chunked a smaller size=."
    if not rows:
        smaller = "If that is of one chunk, give chunked a smaller size=. " * bool(model.size)
        return f"{smaller}{otherwise}"
    return (
        f"The step holds all {rows:,} rows at once, even in chunks. Compute what needs them all, "
        "as a sort or a cumulative sum does, outside the model, and keep no large site. "
        "Select rows from the data, and not from results."
    )


def _of_square(shapes: Shapes, rows: int) -> str:
    columns = [name for name, found in shapes.items() if (rows, 1) in found]
    flat = [name for name, found in shapes.items() if (rows,) in found]
    if columns and flat:
        return (
            f"A column in {columns[0]}, of shape ({rows}, 1), broadcasts against a flat array in "
            f"{flat[-1]}, of shape ({rows},). Give them the same shape, as with .ravel()."
        )
    return (
        f"Most often a column, of shape ({rows}, 1), broadcasts by mistake against a flat array, "
        f"of shape ({rows},): give them the same shape, as with .ravel(). If the matrix is meant, "
        "as in a Gaussian process, use fewer rows or a low-rank approximation."
    )


def _positional_names(model: Any) -> list[str]:
    """Those of the function inside any handlers, which take only `*args`."""
    while model is not None:
        try:
            parameters = inspect.signature(model).parameters.values()
        except (TypeError, ValueError):
            return []
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        if names := [parameter.name for parameter in parameters if parameter.kind in kinds]:
            return names
        inner = getattr(model, "args", ())[:1]  # a Gibbs kernel wraps its model in a `partial`
        model = getattr(model, "fn", None) or next(filter(callable, inner), None)
    return []


def _shapes_in(value: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        yield from [shape] if shape else ()
    elif isinstance(value, Mapping | list | tuple) and len(value) < _LEAST_ROWS:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _shapes_in(part)
