"""Running eager code without its large arrays, to learn how much memory it would take.

JAX hands each operation to the trace that is current. `DryRun` is a trace that computes a small
operation, and answers a large one with a *placeholder*: an array that has a type and no values.
Python frees a placeholder when it would have freed the array, so counting those that are alive
gives the peak of the real run, with whatever a model's trace or a backward pass holds on to.
"""

import contextlib
import dataclasses
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _upstream
from .._runtime.devices import device_of
from .._runtime.forecast import temporary_bytes
from .._runtime.hardware import is_accelerator
from .._runtime.sizes import KiB, MiB
from .._runtime.types import Device
from .compiling import compile_for
from .jaxprs import inner_jaxprs
from .liveness import Footprint, Value, footprint, is_simple

_COUNTED_BYTES = 4 * KiB
# An operation whose temporaries are below this at worst is not compiled to learn them exactly.
_SLIGHT_BYTES = 16 * MiB
# On the CPU, Python queues operations and runs ahead of them. So an array that it drops within so
# many operations of its last use is gone as soon as that use is over.
_OPERATIONS_AHEAD = 8


@dataclasses.dataclass
class _Life:
    """What must be known of an array when it has been freed."""

    nbytes: int = 0
    last_use: int = sys.maxsize
    """The number of an operation."""


class PlaceholderArray(_upstream.Tracer):
    """Stands for an array that was not computed. NumPy's functions accept it too."""

    __slots__ = ("is_on_host", "life")

    def __init__(self, run: "DryRun", aval: Any, is_on_host: bool = False) -> None:
        """With `is_on_host` it stands for a NumPy array, which each operation would copy."""
        super().__init__(run, aval)
        self.is_on_host, self.life = is_on_host, _Life()

    def full_lower(self) -> "PlaceholderArray":
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        result = None if kwargs else ufunc_result(ufunc, method, inputs)
        return NotImplemented if result is None else _upstream.trace_of(self).on_host(result)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        same = getattr(jnp, function.__name__, None)
        return NotImplemented if same is None else same(*args, **kwargs)


def made_bytes(constants: Sequence[Any]) -> int:
    """What a function's constants will add: a copy of those in NumPy, and any placeholder."""
    unmade = (
        x for x in constants if isinstance(x, PlaceholderArray) or not isinstance(x, jax.Array)
    )
    return sum(Value.of(x).nbytes for x in unmade)


def scratch_bytes(function: Callable[..., Any], avals: Sequence[Any], at_worst: int) -> int:
    """XLA's own count of the temporaries of a function of arrays with these types."""
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals)
    try:
        return temporary_bytes(compile_for(function, *shapes, quick=True))
    except jax.errors.JaxRuntimeError:  # it rejects some operations for their size alone
        return at_worst


def ufunc_result(ufunc: np.ufunc, method: str, inputs: Sequence[Any]) -> Any:
    """The shape and the dtype of a result that can be larger than the operands; else `None`."""
    shapes = [x.shape if hasattr(x, "shape") else np.shape(x) for x in inputs]
    if ufunc is np.matmul and method == "__call__":
        operands = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
        shape, ufunc = jax.eval_shape(jnp.matmul, *operands).shape, np.multiply
    elif ufunc.signature is None and ufunc.nout == 1 and method in ("__call__", "outer"):
        shape = sum(shapes, ()) if method == "outer" else np.broadcast_shapes(*shapes)
    else:
        return None
    empty = (np.empty(0, x.dtype) if hasattr(x, "dtype") else x for x in inputs)
    dtype = ufunc(*(np.ravel(x)[:0] if np.ndim(x) else x for x in empty)).dtype
    return types.SimpleNamespace(shape=shape, dtype=dtype)


class _Call(NamedTuple):
    """An operation with a body, whose temporaries only XLA can tell."""

    number: int
    at_worst: int
    function: Callable[..., Any]
    avals: list[Any]
    key: Any


class DryRun(_upstream.Trace):
    """The memory that the code in `running` would have taken."""

    def __init__(self, allowance: int) -> None:
        """It computes arrays of up to `allowance` bytes in all.

        So small code runs as ever: it may branch on a value, or keep one for its next call.
        """
        super().__init__()
        self.alive_bytes = self._computed_bytes = 0
        self.largest = Value()
        self.device: Device | None = None
        """The one that the operands were committed to, if any."""
        self.has_spared_numpy = False
        """Whether a placeholder has stood in for a NumPy array."""
        self._allowance = allowance
        self._ahead = 0 if is_accelerator(None) else _OPERATIONS_AHEAD
        self._levels = [0]
        """What is alive during each operation, its results included."""
        self._calls: list[_Call] = []
        self._bodies: list[Any] = []  # kept alive, as `_known` goes by their ids
        self._known: dict[int, Footprint] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Take JAX's operations. A placeholder is of no use after the block."""
        try:
            with _upstream.tracing_with(self):
                yield
        finally:
            self.invalidate()

    @property
    def least_bytes(self) -> int:
        """The peak so far, without the temporaries inside large operations."""
        return max(self._levels)

    def peak_bytes(self, room: int, is_exact: bool) -> int:
        """The peak so far. It compiles the operations that could be where the peak is.

        A bound will do where it is beyond `room`, and unless `is_exact` where it is within it.
        """
        if self.least_bytes > room:
            return self.least_bytes
        at_worst = max([self.least_bytes, *map(self._at_worst, self._calls)])
        if at_worst <= room and not is_exact:
            return at_worst
        peak, temporaries = self.least_bytes, {}
        for call in sorted(self._calls, key=self._at_worst, reverse=True):
            if self._at_worst(call) > peak:
                if call.key not in temporaries:
                    temporaries[call.key] = scratch_bytes(call.function, call.avals, call.at_worst)
                peak = max(peak, self._levels[call.number] + temporaries[call.key])
        return peak

    def on_host(self, array: Any, is_new: bool = True) -> PlaceholderArray:
        """A placeholder for a NumPy array. One that is not new takes no more memory."""
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        placeholder = PlaceholderArray(
            self, jax.core.ShapedArray(array.shape, dtype), is_on_host=True
        )
        self.has_spared_numpy = True
        if is_new:
            self.note(Value.of(array))
            self._count(placeholder, Value.of(array).nbytes)
        return placeholder

    def note(self, value: Value) -> None:
        """Take note of an array that is made now."""
        self.largest = max(self.largest, value)
        self._levels.append(self.alive_bytes + value.nbytes)

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        avals = [jax.typeof(x) for x in operands]
        # JAX 0.12 cannot give the type of `stage`, which only makes a JAX array of its operand.
        is_stage = primitive.name == "stage"
        results, effects = (avals[0], ()) if is_stage else primitive.abstract_eval(*avals, **params)
        results = results if primitive.multiple_results else [results]
        bodies = list(inner_jaxprs(types.SimpleNamespace(params=params)))  # type: ignore[arg-type]
        self._bodies += bodies
        inner, made = footprint(bodies, self._known), list(map(Value.of, results))
        copied = [Value.of(aval) for x, aval in zip(operands, avals, strict=True) if _is_copied(x)]
        self.largest = max(self.largest, inner.largest, *made, *copied)
        self.device = self.device or device_of(list(operands))
        if is_stage or primitive.name == "device_put":  # its result is the copy
            copied = []
        own, number = sum(value.nbytes for value in (*made, *copied)), len(self._levels)
        self._levels.append(self.alive_bytes + own)
        placeholders = [x for x in operands if isinstance(x, PlaceholderArray)]
        for placeholder in placeholders:
            placeholder.life.last_use = number
        if inner.nbytes > _SLIGHT_BYTES:
            key = primitive, *map(id, bodies), *avals
            function = _upstream.applying(primitive, params)
            self._calls.append(_Call(number, inner.nbytes, function, avals, key))

        is_harmless = not effects and is_simple(primitive) and inner.is_simple
        # What is tiny is computed even after the allowance is spent, so that keys stay keys.
        is_small = own + inner.nbytes <= max(self._allowance - self._computed_bytes, _COUNTED_BYTES)
        if is_harmless and is_small and not placeholders:
            values = _upstream.compute(primitive, operands, params)
            values = values if primitive.multiple_results else [values]
        else:
            values = [PlaceholderArray(self, aval) for aval in results]
        for value, size in zip(values, made, strict=True):
            if not any(value is operand for operand in operands):
                self._count(value, size.nbytes)
        return values if primitive.multiple_results else values[0]

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, jax.Array) else _upstream.stage(self, value)

    def process_call(self, _: Any, function: Any, operands: Any, *rest: Any) -> Any:
        return _upstream.call_under(self, function, operands)

    def process_custom_jvp_call(self, _: Any, function: Any, *rest: Any, **params: Any) -> Any:
        return _upstream.call_under(self, function, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def _count(self, array: Any, nbytes: int) -> None:
        if nbytes < _COUNTED_BYTES:
            return
        is_computed = not isinstance(array, PlaceholderArray)
        life, free = _Life() if is_computed else array.life, weakref.WeakMethod(self._free)
        life.nbytes = nbytes
        self.alive_bytes += nbytes
        self._computed_bytes += nbytes * is_computed

        def on_free() -> None:
            if (method := free()) is not None:
                method(life, is_computed)

        weakref.finalize(array, on_free)

    def _free(self, life: _Life, is_computed: bool) -> None:
        self.alive_bytes -= life.nbytes
        self._computed_bytes -= life.nbytes * is_computed
        now = len(self._levels)
        for number in range(max(life.last_use + 1, now - self._ahead), now):
            self._levels[number] -= life.nbytes

    def _at_worst(self, call: _Call) -> int:
        return self._levels[call.number] + call.at_worst


def _is_copied(operand: Any) -> bool:
    """An eager operation copies its NumPy operands to the device."""
    if isinstance(operand, PlaceholderArray):
        return operand.is_on_host
    return not isinstance(operand, jax.Array)
