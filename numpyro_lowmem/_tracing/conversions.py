"""Converting NumPy's 64-bit arrays afresh in each call.

JAX remembers what it made of a NumPy array for as long as any trace holds the result. It goes by
the array's identity alone. So it misses a change in place, and once x64 has been switched it gives
the dtype of the other setting, in our calls and in the user's later ones.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from .. import _upstream
from .._runtime.devices import uses_x64
from .._runtime.patches import ScopedPatch

Convert = Callable[[object], object]
_Conversions = dict[tuple[int, bool], tuple[weakref.ref[np.ndarray], weakref.ref[object]]]

_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))

_made: contextvars.ContextVar[_Conversions | None] = contextvars.ContextVar("made", default=None)
_stand_ins: contextvars.ContextVar[Mapping[int, object] | None] = contextvars.ContextVar(
    "stand_ins", default=None
)
_patch = ScopedPatch(lambda: _upstream.wrapping_conversion(_afresh))


@contextlib.contextmanager
def converting_afresh(stand_ins: Mapping[int, object] | None = None) -> Iterator[None]:
    """In this thread, neither use JAX's memory of conversions nor add to it.

    :param stand_ins: tracers to take the place of some arrays, by the `id` of each array.
    """
    token, given = _made.set({}), _stand_ins.set(stand_ins)
    try:
        with _patch.applied():
            yield
    finally:
        _made.reset(token)
        _stand_ins.reset(given)


def _afresh(usual: Convert) -> Convert:
    def convert(value: object) -> object:
        # JAX's own subclass, with an `aval`, has been converted already.
        is_wide = isinstance(value, np.ndarray) and value.dtype in _WIDE
        if not is_wide or hasattr(value, "aval") or (made := _made.get()) is None:
            return usual(value)
        assert isinstance(value, np.ndarray)
        if id(value) in (stand_ins := _stand_ins.get() or {}):
            return stand_ins[id(value)]
        key = id(value), uses_x64()
        if key in made and made[key][0]() is value and (known := made[key][1]()) is not None:
            return known  # or each use of an array would be a copy of it
        converted = usual(value.view())
        made[key] = weakref.ref(value), weakref.ref(converted)
        return converted

    return convert
