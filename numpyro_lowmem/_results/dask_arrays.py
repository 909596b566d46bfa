"""A site as a Dask array, in chunks that suit the store and the budget."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from .._arrays.draw_array import DrawArray
from .._arrays.tiles import Source, tile_shape
from .._runtime.budget import Budget, usable_cores
from .._runtime.extras import require_extra
from .._runtime.sizes import MiB
from .._store.temporary import pickling_for_workers

_MOST_CHUNK_BYTES = 32 * MiB
# Each of Dask's threads holds a chunk, its temporaries in double precision, and perhaps the next.
# The allocator keeps as much again.
_CHUNKS_PER_THREAD = 16


class _Reader:
    """What Dask indexes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.shape, self.dtype, self.ndim = source.shape, source.dtype, len(source.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        return DrawArray(self._source, is_lazy=False)[index]

    def __getstate__(self) -> dict[str, Any]:
        with pickling_for_workers():  # they read a large temporary store, and are sent no copy
            return {**vars(self), "_source": cloudpickle.dumps(self._source)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _source=cloudpickle.loads(state["_source"]))


def dask_array(source: Source, dims: Sequence[str], chunks: Any, budget: Budget) -> Any:
    """`chunks` is "auto", a size for every axis, or a dict of either by dimension."""
    dask = require_extra("dask.array", "dask")
    nbytes = min(budget.nbytes // (_CHUNKS_PER_THREAD * usable_cores()), _MOST_CHUNK_BYTES)
    asked = [chunks.get(dim, "auto") if isinstance(chunks, Mapping) else chunks for dim in dims]
    whole = [axis for axis, size in enumerate(asked) if size in (-1, None)]
    auto = tile_shape(source.shape, source.chunks, max(nbytes // source.dtype.itemsize, 1), whole)
    return dask.from_array(
        _Reader(source),
        tuple(own if size == "auto" else size for size, own in zip(asked, auto, strict=True)),
        name=f"numpyro-lowmem-{uuid.uuid4().hex}",
        meta=np.empty((0,) * len(dims), source.dtype),
        fancy=False,
    )
