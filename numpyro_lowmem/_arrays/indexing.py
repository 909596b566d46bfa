"""NumPy indexing, split into what a store must read and what NumPy does to the result."""

import operator
from typing import Any

import numpy as np

from .tiles import Region, Source, extent, positions


def split_index(index: Any, shape: tuple[int, ...]) -> tuple[Region, tuple[Any, ...]]:
    """Return `(selection, rest)` such that `array[index]` is `read(selection)[rest]`."""
    items = [_normalise(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_axes_used, items))
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if not any(item is Ellipsis for item in items):
        items.extend([slice(None)] * spare)

    selection: list[slice | np.ndarray] = []
    rest: list[Any] = []
    for item in items:
        axis = len(selection)
        if item is Ellipsis:
            selection.extend(slice(0, size) for size in shape[axis : axis + spare])
            rest.append(item)
        elif _axes_used(item) == 0:
            rest.append(item)
        elif isinstance(item, slice):
            picked = range(shape[axis])[item]
            forward = picked if picked.step > 0 else picked[::-1]
            selection.append(
                slice(forward[0], forward[-1] + 1, forward.step) if picked else slice(0, 0)
            )
            rest.append(slice(None, None, 1 if picked.step > 0 else -1))
        else:
            for offset, wanted in enumerate(_integer_arrays(item, shape[axis:])):
                distinct, inverse = _distinct(wanted, axis + offset, shape[axis + offset])
                selection.append(distinct)
                rest.append(inverse)
    return tuple(selection), tuple(rest)


def spelled_out(index: Any, shape: tuple[int, ...]) -> list[Any] | None:
    """For each axis a range, positions or one position, and `None` for each new axis.

    The result is `None` where NumPy would pair several index arrays up, or move an axis.
    """
    items = [_normalise(item) for item in (index if isinstance(index, tuple) else (index,))]
    split_index(tuple(items), shape)  # it raises what NumPy would
    arrays = {n: item for n, item in enumerate(items) if isinstance(item, np.ndarray)}
    lists = [item for item in arrays.values() if item.ndim or item.dtype == bool]
    if lists and (len(lists) > 1 or lists[0].ndim != 1 or max(arrays) - min(arrays) >= len(arrays)):
        return None
    at = next((n for n, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - sum(map(_axes_used, items)))
    sizes = iter(shape)

    def pick(item: Any) -> Any:
        size = next(sizes)
        if isinstance(item, slice):
            return range(size)[item]
        places = np.flatnonzero(item) if item.dtype == bool else item.astype(np.intp)
        return np.where(places < 0, places + size, places) if places.ndim else int(places) % size

    return [None if item is None else pick(item) for item in items]


def read_merged(source: Source, selection: Region) -> np.ndarray:
    """Read a selection whose first axis runs over the draws of all chains, end to end."""
    rows, event = selection[0], selection[1:]
    chains, draws = source.shape[:2]
    shape = extent(selection)
    if shape[0] == chains * draws:
        return source.read((slice(0, chains), slice(0, draws), *event)).reshape(shape)
    chain_of, draw_of = np.divmod(positions(rows), draws)
    out = np.empty(shape, source.dtype)
    for chain in np.unique(chain_of).tolist():
        first, last = np.searchsorted(chain_of, [chain, chain + 1])
        own: Any = draw_of[first:last]
        if isinstance(rows, slice):
            own = slice(int(own[0]), int(own[-1]) + 1, rows.step)
        out[first:last] = source.read((slice(chain, chain + 1), own, *event))[0]
    return out


def _normalise(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if array.size == 0 and not hasattr(item, "dtype"):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(
            f"cannot index with {item!r}: use integers, slices, '...', None, "
            "or integer or boolean arrays"
        )
    return array


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _integer_arrays(item: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    if item.dtype != bool:
        return (item.astype(np.intp),)
    if item.shape != shape[: item.ndim]:
        raise IndexError(
            f"a boolean index of shape {item.shape} does not match axes of {shape[: item.ndim]}"
        )
    return np.nonzero(item)


def _distinct(wanted: np.ndarray, axis: int, size: int) -> tuple[slice | np.ndarray, Any]:
    outside = wanted[(wanted < -size) | (wanted >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    if wanted.ndim == 0:
        position = operator.index(wanted) % size
        return slice(position, position + 1), 0
    distinct, inverse = np.unique(np.where(wanted < 0, wanted + size, wanted), return_inverse=True)
    return distinct, inverse.reshape(wanted.shape)
