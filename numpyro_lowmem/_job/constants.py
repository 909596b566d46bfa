"""`Constants`: naming the arrays of traced functions, exactly or up to rounding."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._runtime.devices import to_host
from .._runtime.sizes import MiB
from .._tracing.digests import array_digest
from . import probing
from .probing import Sketch

_MOST_SKETCHED_BYTES, _MOST_SKETCHED_ON_AN_ACCELERATOR = 32 * MiB, 512 * MiB
_MOST_SKETCHES = 256
# The root mean square of the relative changes that rounding makes in an array.
_ROUNDING = {"float32": 1e-5, "float64": 1e-10}
# A stripe may move this many times as far as most stripes do.
_OUTLIER = 10


class Constants:
    """Names the constants of traced functions by their values.

    What a model computes in NumPy can round otherwise on another processor or with more threads.
    A GPU adds the terms of a scatter, such as `segment_sum`, in another order each time. So a
    constant that is one of the `known` ones up to rounding takes that one's name. Each is known by
    a sketch, followed by the floor with which that was made, and from an accelerator by `stripes`.
    """

    def __init__(
        self,
        known: Mapping[str, Sketch],
        known_stripes: Mapping[str, list[float]],
        on_accelerator: bool,
    ) -> None:
        self._known, self._known_stripes = known, known_stripes
        self._on_accelerator = on_accelerator
        self._names: dict[int, tuple[Any, str]] = {}
        self.sketches: dict[str, Sketch] = {}
        self.stripes: dict[str, list[float]] = {}
        self.has_rounded = False

    def name(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = value, self._new_name(value)
        return self._names[id(value)][1]

    def _new_name(self, value: Any) -> str:
        name = array_digest(value)
        dtype, kind = name.partition("[")[0], name.partition("#")[0]
        if name in self.sketches or name in self._known or not self._may_round(value, dtype):
            return name
        array = to_host(value)
        for other in self._known:
            if other.startswith(kind) and self._is_rounded(other, array, _ROUNDING[dtype]):
                self.has_rounded = True
                return other
        if len(self.sketches) < _MOST_SKETCHES:
            floor = probing.floor_of(array)
            self.sketches[name] = [*probing.sketch(array, floor), floor]
            if self._on_accelerator:
                self.stripes[name] = probing.stripes(array, floor)
        return name

    def _may_round(self, value: Any, dtype: str) -> bool:
        if dtype not in _ROUNDING:
            return False
        size = int(np.prod(value.shape))
        most = _MOST_SKETCHED_ON_AN_ACCELERATOR if self._on_accelerator else _MOST_SKETCHED_BYTES
        # A lone float32 is a number in the code, unless the device has computed it.
        is_computed = dtype == "float64" or (self._on_accelerator and isinstance(value, jax.Array))
        return (0 if is_computed else 1) < size <= most // np.dtype(dtype).itemsize

    def _is_rounded(self, other: str, array: np.ndarray, rounding: float) -> bool:
        known = self._known[other]
        found = probing.sketch(array, floor=known[-1])
        if found[0] != known[0] or probing.distance(known, found) > rounding * array.size**0.5:
            return False
        if other not in self._known_stripes:
            return True
        # In a large array, one edited value moves the sketch no further than rounding all of them.
        # But rounding moves every stripe, and an edit only its own.
        moves = np.abs(np.subtract(probing.stripes(array, known[-1]), self._known_stripes[other]))
        return bool(moves.max() <= 2 * rounding + _OUTLIER * np.quantile(moves, 0.75))
