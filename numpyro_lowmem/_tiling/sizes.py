"""Which axes run over the rows, and how many rows a chunk has. Both follow from shapes alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from .._runtime.sizes import KiB, MiB
from .._tracing.liveness import ArraySize

# The largest value in a chunk. On a CPU a few of them fit the cache of one core, and XLA would
# spread a larger one over threads, at three times the cost. On an accelerator each operation has
# enough to do.
_CPU_BYTES, _ACCELERATOR_BYTES = 512 * KiB, 64 * MiB
# A value of this size is cut even if no data has its length.
_LARGE_BYTES, _LARGE_ON_ACCELERATOR = 4 * MiB, 256 * MiB
# A shorter axis of data is taken for the rows only if it is the longest.
_LEAST_OTHER_ROWS = 1024


def _arrays(atoms: Iterable[Any]) -> Iterator[ArraySize]:
    return (ArraySize.of(atom.aval) for atom in atoms)


def large_values(
    equations: Sequence[JaxprEqn], state: int, on_accelerator: bool
) -> list[ArraySize]:
    """The results that are worth cutting, the largest first. `state` is the state's bytes."""
    least = max(_LARGE_ON_ACCELERATOR if on_accelerator else _LARGE_BYTES, 2 * state)
    made = {x for equation in equations for x in _arrays(equation.outvars) if x.nbytes > least}
    return sorted(made, reverse=True)


def row_counts(
    given: Iterable[int], data: Sequence[ArraySize], large: Sequence[ArraySize]
) -> list[int]:
    """The lengths to cut, the preferred one first: those `given`, or else those of the data."""
    counts = sorted(set(given), reverse=True)
    if not counts:
        longest = sorted({max(x.shape) for x in data if x.shape}, reverse=True)
        counts = longest[:1] + [n for n in longest[1:] if n >= _LEAST_OTHER_ROWS]
    for value in large:
        if max(value.shape) > 1 and not any(
            n >= _LEAST_OTHER_ROWS and n in value.shape for n in counts
        ):
            counts.append(max(value.shape))
    return [n for n in dict.fromkeys(counts) if n > 1]


def with_merged(counts: Sequence[int], equations: Sequence[JaxprEqn]) -> dict[int, int]:
    """The rows in an axis of each length. A reshape may merge the rows with the axes after them."""
    rows_of = {count: count for count in counts}
    for equation in equations:
        if equation.primitive.name != "reshape":
            continue
        shapes = [x.shape for x in _arrays([*equation.invars[:1], *equation.outvars])]
        for one, other in (shapes, shapes[::-1]):
            for rows in (rows_of[length] for length in one if length in rows_of):
                merged = [n for n in other if n > rows and not n % rows and n not in one]
                rows_of = dict.fromkeys(merged, rows) | rows_of
    return {length: rows for rows in counts for length in rows_of if rows_of[length] == rows}


def default_size(
    lengths: Sequence[int], equations: Sequence[JaxprEqn], on_accelerator: bool
) -> int:
    """A power of two or 1.5 times one. The first of the axes' `lengths` is the number of rows."""
    widest, shared = 1, 0
    for equation in equations:
        arrays = list(_arrays([*equation.invars, *equation.outvars]))
        own = [x.nbytes for x in arrays if any(length in lengths for length in x.shape)]
        widest = max(widest, max(own, default=0) // lengths[0])
        if own and equation.primitive.name in ("dot_general", "conv_general_dilated"):
            others = (x.nbytes for x in arrays if not set(lengths).intersection(x.shape))
            shared = max(shared, max(others, default=0))
    # Each chunk adds to a shared matrix's gradient, which should not be most of its work.
    nbytes = max(_ACCELERATOR_BYTES if on_accelerator else _CPU_BYTES, 2 * shared)
    most = max(nbytes // widest, 2)
    unit = 1 << most.bit_length() - 2
    return most // unit * unit
