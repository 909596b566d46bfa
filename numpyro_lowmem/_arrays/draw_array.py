"""`DrawArray`: draws that are too large to load, behind the interface of an array.

A `DrawArray` stands for the array that the same script would have under stock NumPyro. That is a
JAX array for a site and for what operators make of it, and a NumPy array for the result of a NumPy
function such as `np.exp`. The two differ in how dtypes are promoted, and in whether they can be
assigned to. Either way, NumPy computes the values, on the host.
"""

import copy
import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._pickles import stable
from .._runtime.budget import Budget, require_memory
from .._runtime.devices import as_host_array, host_device, is_narrowed, to_host, would_leave_host
from .._runtime.messages import log_message
from .._runtime.options import Bytes, MiB, format_bytes
from .._runtime.stored_arrays import native_dtype
from .._runtime.types import Array, PyTree
from . import expressions
from .expressions import Number, Operand, View
from .reductions import TILED_FUNCTIONS, Reductions, inexact_dtype
from .sources import (
    MemorySource,
    Source,
    nbytes_of,
    read_all,
    read_merged,
    region_shape,
    split_index,
    whole_region,
)

Kind = Literal["site", "jax", "weak", "numpy"]
"""What a `DrawArray` stands for: a site, or a JAX, weakly typed JAX or NumPy result."""

_ITERATION_BYTES = 32 * MiB
# A small result of a large site is a real array. JAX takes nothing else as an index or in `lax`.
_SMALL_RESULT_BYTES, _LARGE_SITE_BYTES = MiB, 32 * MiB
# Up to here, rounding a sum to float32 costs under 1e-4. A timestamp would lose whole minutes.
_LARGEST_ROUNDED_OPERAND = 1024
# The sizes of one integer and of one read in `PickledArray`. Picklers take 1,000 items at a time.
_PIECE_BYTES, _READ_BYTES = 16 * 1024, 16 * MiB
_REMEDY = (
    "Arithmetic, slices and the reductions mean, var, std, sum, min, max and quantile load "
    "nothing; for more, use Run.map. Index the part that you need, as in x[:, :1000] or x[::100]."
)

_COMPARISONS = {np.less, np.less_equal, np.equal, np.not_equal, np.greater, np.greater_equal}
# With float draws, rounding the other operand of these costs no more than the draws' own rounding.
_AS_EXACT_AS_THE_DRAWS = {np.multiply, np.divide, np.matmul, *_COMPARISONS}
# JAX gives these integers in place of booleans.
_NUMERIC = {np.floor_divide, np.remainder, np.divmod, np.power, np.left_shift, np.right_shift}
# The Python operator of each binary ufunc that has one. `_binary` fills it.
_OPERATORS: dict[np.ufunc, Callable[..., object]] = {}
# NumPy's functions and attributes that give a view, where stock gives a JAX array.
_VIEW_FUNCTIONS = {np.reshape, np.transpose, np.squeeze, np.swapaxes, np.moveaxis}
_VIEW_ATTRIBUTES = {"T", "mT", "ravel", "reshape", "squeeze", "swapaxes", "transpose"}
# NumPy's functions that change their first argument, and those that may return a view of it.
_IN_PLACE_FUNCTIONS = {np.put, np.put_along_axis, np.place, np.putmask, np.copyto, np.fill_diagonal}
_ALIASING_FUNCTIONS = {
    *_VIEW_FUNCTIONS,
    *(np.ravel, np.expand_dims, np.atleast_1d, np.atleast_2d, np.flip, np.split, np.array_split),
}
_JAX_ONLY_METHODS = {"ptp", "to_device"}
# The attributes of a JAX array that do not depend on its values.
_PLACEMENT_ATTRIBUTES = {
    *("committed", "copy_to_host_async", "delete", "device", "devices", "is_deleted"),
    *("is_fully_addressable", "is_fully_replicated", "is_ready", "platform", "sharding"),
}

_Operator = Callable[["DrawArray", object], Any]


def _unary(ufunc: np.ufunc) -> Callable[["DrawArray"], "DrawArray"]:
    def method(self: "DrawArray") -> "DrawArray":
        return self._apply_operator(ufunc, [self])

    return method


def _binary(ufunc: np.ufunc, function: Callable[..., object]) -> _Operator:
    _OPERATORS[ufunc] = function
    return lambda self, other: self._apply_operator(ufunc, [self, other])


def _arithmetic(
    ufunc: np.ufunc, function: Callable[..., object]
) -> tuple[_Operator, _Operator, _Operator]:
    """Make an operator's method, its reflection and its augmented assignment."""

    def reflected(self: "DrawArray", other: object) -> object:
        return self._apply_operator(ufunc, [other, self])

    def in_place(self: "DrawArray", other: ArrayLike) -> object:
        # As for a JAX array, `x += 1` then falls back to `x = x + 1`.
        if self._kind != "numpy" or _follows_jax(other):
            return NotImplemented
        return ufunc(self, other, out=(self,))

    return _binary(ufunc, function), reflected, in_place  # type: ignore[return-value]


@stable
class DrawArray(Reductions):
    """The draws of one site, or arithmetic on them, read only when they are needed.

    Operators, ufuncs, `astype`, slices, `np.where`, and `@` with an array in memory load nothing,
    and return another `DrawArray`. Only a result of up to 1 MiB from a large site is computed at
    once. `mean`, `var`, `std`, `sum`, `min`, `max`, `any`, `all` and `quantile` work within the
    memory budget. They return NumPy arrays, and so does an index that takes a single draw.

    Anything else that a JAX array does loads the whole array, or raises `MemoryError` if it cannot
    fit. That includes `jax.tree.map`: the class is a pytree whose one leaf is the loaded array,
    which is what lets JAX functions take it.

    Get one from `get_samples`; the constructor is not public.
    """

    _kind: Kind = "site"
    _has_warned = False
    _loaded: "weakref.ref[np.ndarray] | None" = None
    _buffer: np.ndarray | None = None
    """The writable values of a NumPy result, once they have been needed."""
    _base: "tuple[DrawArray, Any] | None" = None
    """For a slice of a NumPy result, that result and the index, so that assignment reaches it."""
    _slices: "weakref.WeakValueDictionary[int, DrawArray] | None" = None
    """The arrays whose `_base` this is, by their ids, so that a change reaches them."""
    _assigned_row: int | None = None
    """The row of `_buffer` that was last assigned to, until the next read by an index."""

    def __init__(
        self, source: Source, merged: bool = False, budget: Budget | None = None, *_: object
    ) -> None:
        # Pickles of release 0.2.0 may pass a fourth argument.
        self._source = source
        self._merged = merged
        self._budget = budget

    @property
    def shape(self) -> tuple[int, ...]:
        """The draws' axis, or the chains' and the draws', and then the site's own."""
        return self._view.shape

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes in one value."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that the array would take in memory."""
        return self.size * self.itemsize

    @property
    def _view(self) -> View:
        return View(self._source, self._merged)

    @property
    def _follows_jax(self) -> bool:
        # Where x64 is off, a small 64-bit site is a NumPy array too.
        return self._kind != "numpy" and not is_narrowed(self.dtype)

    def _current_budget(self) -> Budget:
        return Budget.of() if self._budget is None else self._budget.in_force()

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("The truth value of an array is ambiguous. Use .any() or .all().")
        return bool(self.to_numpy())

    def __repr__(self) -> str:
        return f"DrawArray(shape={self.shape}, dtype={self.dtype}, {format_bytes(self.nbytes)})"

    def __str__(self) -> str:
        """Format the values as NumPy does, reading only those that are shown."""
        options = np.get_printoptions()
        if self.size <= options["threshold"]:
            return str(self._load())
        edge = options["edgeitems"]
        shown = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.r_[:n] for n in self.shape]
        return np.array2string(self._read(np.ix_(*shown)), threshold=0)

    # Indexing

    def __getitem__(self, index: Any) -> Any:
        if any(map(_is_tracer, jax.tree.leaves(index, is_leaf=is_draw_array))):
            return self.__jax_array__()[_load_all(index)]
        if self._buffer is not None:
            self._assigned_row = None
            return self._buffer[index]
        if (view := expressions.indexed(self._view, index)) is None:
            return self._read_draws(index)
        if self._kind != "numpy" or not _is_basic(index):
            return self._result(view, "jax" if self._kind == "site" else self._kind)
        result = self._derive(view, "numpy")
        result._base = self, index
        self._slices = self._slices or weakref.WeakValueDictionary()
        self._slices[id(result)] = result
        return result

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        if self._kind != "numpy":
            raise TypeError(
                "This DrawArray is read-only, like a JAX array. Use x.at[index].set(value), or "
                "change a copy: np.array(x)."
            )
        values = self._writable()
        row = int(index) if isinstance(index, int | np.integer) and values.ndim > 1 else None
        # `shuffle` swaps the rows of anything but an ndarray as `y[i], y[j] = y[j], y[i]`. Rows are
        # views, so that would copy one over the other.
        if (
            row is not None
            and self._assigned_row not in (None, row)
            and isinstance(value, np.ndarray)
            and np.shares_memory(value, values[self._assigned_row])
        ):
            raise TypeError(
                "The rows of a DrawArray cannot be swapped or shuffled in place, and this one has "
                "lost a row. Compute it again, and shuffle a copy: np.array(x)."
            )
        values[index] = value
        self._assigned_row = row

    def __iter__(self) -> Iterator[Any]:
        if self._buffer is not None:
            yield from self._buffer
            return
        row_bytes = max(self.nbytes // max(len(self), 1), 1)
        step = max(min(self._current_budget().iteration, _ITERATION_BYTES) // row_bytes, 1)
        if self._merged and step > (rows := self._source.chunks[1]):
            step -= step % rows
        for start in range(0, len(self), step):
            yield from self._read_draws(slice(start, start + step))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def _read_draws(self, index: object) -> np.ndarray:
        """Read a selection for the user, who may go on to change it in place."""
        values = self._read(index)
        if not isinstance(values, np.ndarray):
            return values
        if self._kind == "numpy" and _is_basic(index):
            values.flags.writeable = False  # under stock, a change would reach this array
            return values
        return np.require(values, requirements="W")

    def _read(self, index: object) -> np.ndarray:
        selection, rest = split_index(index, self.shape)
        shape = region_shape(selection)
        # A result that NumPy has to gather from what was read is a second array of that size.
        copies = 2 if any(isinstance(item, np.ndarray) for item in rest) else 1
        nbytes = copies * math.prod(shape) * self.itemsize
        require_memory(nbytes, f"Loading draws of shape {shape}", _REMEDY)
        self._warn_if_large(nbytes if bytes_to_load(self) else 0)
        if self._merged:
            return read_merged(self._source, selection)[rest]
        return self._source.read(selection)[rest]

    # Lazy arithmetic

    __lt__ = _binary(np.less, operator.lt)
    __le__ = _binary(np.less_equal, operator.le)
    __eq__ = _binary(np.equal, operator.eq)  # type: ignore[assignment]
    __ne__ = _binary(np.not_equal, operator.ne)  # type: ignore[assignment]
    __gt__ = _binary(np.greater, operator.gt)
    __ge__ = _binary(np.greater_equal, operator.ge)
    __add__, __radd__, __iadd__ = _arithmetic(np.add, operator.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply, operator.mul)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul, operator.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder, operator.mod)
    __divmod__, __rdivmod__ = _arithmetic(np.divmod, divmod)[:2]
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power, operator.pow)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift, operator.rshift)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor, operator.xor)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def astype(
        self,
        dtype: DTypeLike,
        order: str = "K",
        casting: str = "unsafe",
        *args: object,
        **kwargs: object,
    ) -> "DrawArray | Array":
        """Convert the values, lazily.

        :param dtype: the dtype to convert to. `float` and `int` mean what they do in JAX. A 64-bit
            dtype that is named is kept, even if x64 is off.
        :param order: as in NumPy.
        :param casting: as in NumPy.
        :param args: NumPy's other arguments.
        :param kwargs: NumPy's other keywords.
        :return: another `DrawArray`, or a loaded array for text and objects.
        :raises MemoryError: if the array has to be loaded, and cannot fit.
        """
        if self._buffer is not None or np.dtype(dtype).kind in "OSU":
            return self._load().astype(dtype, order, casting, *args, **kwargs)  # type: ignore[call-overload]
        if self._follows_jax and any(dtype is python for python in (int, float, complex)):
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        view = View(expressions.cast_source(self._source, np.dtype(dtype), casting), self._merged)
        return self._result(view, "jax" if self._follows_jax else "numpy")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any
    ) -> object:
        outputs = kwargs.pop("out", ())
        if any(isinstance(out, DrawArray) and out._kind != "numpy" for out in outputs):
            return NotImplemented
        if method == "__call__" and set(kwargs) <= {"dtype", "casting"}:
            if self._follows_jax and not kwargs and _is_taken_as_operator(ufunc, inputs, outputs):
                return self._apply_operator(ufunc, inputs)
            if not outputs and (result := self._lazy_ufunc(ufunc, inputs, **kwargs)) is not None:
                return result
            if len(outputs) == 1 and outputs[0] is self and self._update(ufunc, inputs, kwargs):
                return self
        if outputs:
            kwargs["out"] = tuple(x._writable() if is_draw_array(x) else x for x in outputs)
        if method == "at" and inputs[0] is self:
            inputs = (self._as_assignable(), *inputs[1:])
        self._require_room(ufunc, inputs, has_result=method == "__call__" and not outputs)
        return getattr(ufunc, method)(*_load_all(inputs), **_load_all(kwargs))

    def __array_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if isinstance(out := kwargs.get("out"), DrawArray):
            return func(*args, **kwargs | {"out": out._as_assignable()})
        if func in TILED_FUNCTIONS and args and args[0] is self:
            return TILED_FUNCTIONS[func](*args, **kwargs)
        operands = _as_operands(args) if func is np.where and len(args) == 3 else None
        if operands and (result := self._lazy_elementwise(np.where, operands)) is not None:
            return result
        if func in _VIEW_FUNCTIONS and self._follows_jax:
            return self._from_host(np.asarray(func(*_load_all(args), **_load_all(kwargs))))
        if args and args[0] is self:
            if func in _IN_PLACE_FUNCTIONS or (func is np.nan_to_num and not kwargs.get("copy", 1)):
                args = (self._as_assignable(), *args[1:])
            elif func in _ALIASING_FUNCTIONS:
                args = (self._as_ndarray(), *args[1:])
        return func(*_load_all(args), **_load_all(kwargs))

    def _apply_operator(self, ufunc: np.ufunc, inputs: Sequence[object]) -> Any:
        """Apply a Python operator, by JAX's rules if any operand follows them."""
        if any(x is None for x in inputs):
            return NotImplemented
        if not any(map(_follows_jax, inputs)):
            result = self._lazy_ufunc(ufunc, inputs)
        elif (operands := _as_operands(inputs)) is None:
            result = None
        else:
            dtype, kind = _promote(ufunc, inputs)
            with np.errstate(all="ignore"):  # JAX never warns
                cast = [expressions.as_dtype(x, dtype) for x in operands]
                result = self._lazy_ufunc(ufunc, cast, kind)
        if result is not None:
            return result
        self._require_room(ufunc, inputs, has_result=True)
        return self._call_loaded(_OPERATORS.get(ufunc, ufunc), *inputs)

    def _lazy_ufunc(
        self, ufunc: np.ufunc, inputs: Sequence[object], kind: Kind = "numpy", **options: object
    ) -> object:
        """Apply a ufunc without loading, or return `None` if that cannot be done."""
        if (operands := _as_operands(inputs)) is None:
            return None
        if ufunc is np.matmul and not options:
            found = expressions.product(operands[0], operands[1], self._current_budget().scratch)
            return self._result(found, kind) if isinstance(found, View) else found
        if ufunc.signature is not None:
            return None
        if ufunc.nout == 1:
            return self._lazy_elementwise(functools.partial(ufunc, **options), operands, kind)
        each = (
            functools.partial(expressions.one_output, ufunc, n, **options)
            for n in range(ufunc.nout)
        )
        outputs = tuple(self._lazy_elementwise(function, operands, kind) for function in each)
        return None if outputs[0] is None else outputs

    def _lazy_elementwise(
        self, function: expressions.Function, operands: Sequence[Operand], kind: Kind = "numpy"
    ) -> "DrawArray | Array | None":
        view = expressions.elementwise(function, operands, lambda x: self._derive(x, kind)._load())
        return None if view is None else self._result(view, kind)

    def _result(self, view: View, kind: Kind) -> "DrawArray | Array":
        result = self._derive(view, kind)
        if result.nbytes <= _SMALL_RESULT_BYTES and any(
            nbytes_of(source) > _LARGE_SITE_BYTES for source, _ in expressions.walk(view.source)
        ):
            return result._stock_array()
        return result

    def _derive(self, view: View, kind: Kind) -> "DrawArray":
        result = DrawArray(view.source, view.merged, self._budget)
        result._kind = kind
        if expressions.is_too_costly(view.source, self._current_budget().loaded_sites):
            result._set_source(MemorySource.of_copy(result._load().reshape(view.source.shape)))
        return result

    # Changing a NumPy result in place

    def _update(self, ufunc: np.ufunc, inputs: Sequence[object], options: dict[str, Any]) -> bool:
        """Try to do `ufunc(*inputs, out=self)` by replacing this array's expression."""
        if self._buffer is not None or self._base is not None:
            return False
        new = self._lazy_ufunc(ufunc, inputs, **options)
        if not isinstance(new, DrawArray) or new.shape != self.shape:
            return False
        if not np.can_cast(new.dtype, self.dtype, options.get("casting", "same_kind")):
            return False
        self._merged = new._merged
        self._set_source(expressions.cast_source(new._source, self.dtype))
        return True

    def _writable(self) -> np.ndarray:
        """Load a NumPy result for good. From then on this object only wraps that array."""
        if self._buffer is None:
            if self._base is None:
                require_memory(self.nbytes, f"Loading draws of shape {self.shape}", _REMEDY)
                self._warn_if_large(self.nbytes)
                values = np.require(read_all(self._source), requirements=["C", "W"])
                self._buffer = values.reshape(self.shape)
            else:
                self._buffer = self._base[0]._writable()[self._base[1]]
            self._set_source(MemorySource(self._buffer[None] if self._merged else self._buffer))
        return self._buffer

    def _set_source(self, source: Source) -> None:
        self._source, self._loaded = source, None
        for part in list(self._slices.values()) if self._slices else ():
            if self._buffer is not None:
                part._writable()
            elif part._base and (view := expressions.indexed(self._view, part._base[1])):
                part._merged = view.merged
                part._set_source(view.source)

    # Loading

    def to_numpy(self) -> np.ndarray:
        """Load every draw.

        :return: a read-only array.
        :raises MemoryError: if it exceeds the free memory. The budget does not apply.
        :raises StoreError: if the store is damaged, or has been overwritten or moved.
        """
        # One `jnp` call asks for the array several times.
        if self._loaded and (cached := self._loaded()) is not None:
            return cached
        require_memory(bytes_to_load(self), f"Loading draws of shape {self.shape}", _REMEDY)
        values = read_all(self._source).reshape(self.shape)
        values.flags.writeable = False
        self._loaded = weakref.ref(values)
        return values

    def _load(self) -> np.ndarray:
        """Load every draw, for an operation whose user may not expect that."""
        values = self.to_numpy()
        self._warn_if_large(bytes_to_load(self))
        return values

    def _as_ndarray(self) -> np.ndarray:
        """Load every draw, writably if stock's array would be, unless more must be loaded."""
        is_writable = self._kind == "numpy" and (self._base is None or self._buffer is not None)
        return self._writable() if is_writable else self._load()

    def _as_assignable(self) -> np.ndarray:
        """Load every draw for a function that changes them, which only a NumPy result allows."""
        return self._writable() if self._kind == "numpy" else self._load()

    def _stock_array(self) -> Array:
        """Load the JAX or NumPy array that this one stands for, on the host."""
        return as_host_array(self._load()) if self._follows_jax else self._as_ndarray()

    def _call_loaded(
        self, function: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Call a function on the arrays that its `DrawArray`s stand for, on the host."""
        args, kwargs = _load_all((args, kwargs), DrawArray._stock_array)
        if not would_leave_host():
            return function(*args, **kwargs)
        with jax.default_device(host_device()):
            result = function(*args, **kwargs)
        if isinstance(result, jax.Array) and not _is_tracer(result):
            is_on_host = result.devices() == {host_device()}
            return self._from_host(np.asarray(result)) if is_on_host else result
        return result

    def _from_host(self, values: np.ndarray) -> "DrawArray | Array":
        """Wrap values as a JAX array, unless JAX would copy many or move them off the host."""
        is_copied = not values.flags.c_contiguous and values.nbytes > _LARGE_SITE_BYTES
        if values.ndim and (is_copied or would_leave_host()):
            return self._derive(View(MemorySource(values[None]), merged=True), "jax")
        return as_host_array(values)

    def _require_room(self, ufunc: np.ufunc, inputs: Sequence[object], has_result: bool) -> None:
        loads = {id(x): bytes_to_load(x) for x in inputs if isinstance(x, DrawArray)}
        nbytes = sum(loads.values()) + (self.nbytes if has_result and not ufunc.signature else 0)
        require_memory(nbytes, f"{ufunc.__name__} of {self!r}", _REMEDY)
        self._warn_if_large(nbytes)

    def _warn_if_large(self, nbytes: int) -> None:
        if nbytes <= MiB or self._has_warned:
            return
        if nbytes > (budget := self._current_budget().nbytes):
            self._has_warned = True
            log_message(
                f"this loads {format_bytes(nbytes)} of {self!r}, more than the memory budget of "
                f"{format_bytes(budget)}. Only arithmetic, slices and reductions are lazy; Run.map "
                "does anything else in batches."
            )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if not copy and (dtype is None or dtype == self.dtype):
            return self._as_ndarray()
        nbytes = bytes_to_load(self) + self.size * np.dtype(dtype or self.dtype).itemsize
        require_memory(nbytes, f"Copying draws of shape {self.shape}", _REMEDY)
        return np.array(self._load(), dtype)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self._load())

    def __dlpack__(self, **options: Any) -> object:
        return np.array(self).__dlpack__(**options)  # DLPack before 1.0 refuses read-only arrays

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __round__(self, ndigits: int | None = None) -> object:
        return self._call_loaded(round, self, ndigits)

    @property
    def at(self) -> Any:
        """JAX's `x.at[index]`, on the loaded array."""
        return self.__jax_array__().at

    def block_until_ready(self) -> "DrawArray":
        """Do nothing, as stored draws are always ready. It is for code that expects a JAX array.

        :return: the array itself.
        """
        return self

    def __getattr__(self, name: str) -> Any:
        """Forward any other attribute of a JAX or NumPy array to the loaded values."""
        if name in _PLACEMENT_ATTRIBUTES and self._follows_jax:
            return getattr(as_host_array(np.empty(0, self.dtype)), name)
        is_method = name in _JAX_ONLY_METHODS or callable(getattr(np.ndarray, name, None))
        if name.startswith("_") or not (is_method or hasattr(np.ndarray, name)):
            raise AttributeError(f"'DrawArray' object has no attribute {name!r}")

        def get(array: Array, *args: object, **kwargs: object) -> Any:
            attribute = getattr(array, name)
            return attribute(*args, **kwargs) if is_method else attribute

        def forward(*args: object, **kwargs: object) -> object:
            if self._follows_jax and name in _VIEW_ATTRIBUTES:
                return self._from_host(get(self._load(), *args, **kwargs))
            if self._follows_jax and hasattr(jax.Array, name) and name != "flat":
                return self._call_loaded(get, self, *args, **kwargs)
            is_in_place = name in ("fill", "partition", "put", "sort")
            return get(
                self._as_assignable() if is_in_place else self._as_ndarray(), *args, **kwargs
            )

        return forward if is_method else forward()  # `hasattr` of a method loads nothing

    # Pickling and copying

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self._is_pickled_as_values():
            return PickledArray(self._source, self.shape).__reduce_ex__(protocol)
        return super().__reduce_ex__(protocol)

    def __copy__(self) -> "DrawArray | np.ndarray":
        return self._copy(lambda source: source)

    def __deepcopy__(self, memo: dict[int, object]) -> "DrawArray | np.ndarray":
        return self._copy(lambda source: copy.deepcopy(source, memo))

    def _copy(self, copy_source: Callable[[Source], Source]) -> "DrawArray | np.ndarray":
        if self._is_pickled_as_values():
            return PickledArray(self._source, self.shape).load()
        other = DrawArray(copy_source(self._source), self._merged, self._budget)
        other._kind = self._kind
        return other

    def _is_pickled_as_values(self) -> bool:
        """Whether a pickle or a copy is a NumPy array, as a script that named no store expects."""
        if self._kind == "site":
            return getattr(self._source, "is_pickled_as_an_array", False)
        sources = (source for source, _ in expressions.walk(self._source))
        stored = [x for x in sources if not (hasattr(x, "inputs") or isinstance(x, MemorySource))]
        return not (stored and all(getattr(x, "is_pickled_as_a_path", False) for x in stored))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_loaded": None, "_base": None, "_slices": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        budget = state["_budget"]
        vars(self).update(state, _budget=budget and Budget.from_pickle(budget))


jax.tree_util.register_pytree_node(
    DrawArray, lambda array: ((array._load(),), None), lambda _, leaves: next(iter(leaves))
)


def is_draw_array(value: object) -> bool:
    """Whether a value is a `DrawArray`. As `is_leaf`, this keeps `jax.tree` from loading it."""
    return isinstance(value, DrawArray)


def as_source(draws: object, group_by_chain: bool = True) -> Source:
    """Wrap any array of draws as a `Source`, without loading or copying it.

    Ungrouped draws keep the chains that they came from if they are a `DrawArray`, and are one
    chain otherwise.
    """
    if isinstance(draws, DrawArray) and draws._merged != group_by_chain:
        return draws._source
    values = to_host(draws)
    return MemorySource(values if group_by_chain else values[None])


def budget_for(draws: PyTree, memory_budget: Bytes | Budget | None = None) -> Budget:
    """Choose the budget for reading a pytree of draws.

    A budget that was passed to `open_run` or to a sampler is an argument, so it beats an option.
    """
    arrays = filter(is_draw_array, jax.tree.leaves(draws, is_leaf=is_draw_array))
    own = (x._budget for x in arrays if x._budget and x._budget.source == "argument")
    return Budget.of(next(own, None) if memory_budget is None else memory_budget)


def bytes_to_load(draws: DrawArray) -> int:
    """Return the memory that `to_numpy` allocates, which is none if it can return a view."""
    is_in_memory = isinstance(draws._source, MemorySource) and draws._source.is_whole_view
    return 0 if is_in_memory else draws.nbytes


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _follows_jax(value: object) -> bool:
    return value._follows_jax if isinstance(value, DrawArray) else isinstance(value, jax.Array)


def _is_taken_as_operator(ufunc: np.ufunc, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Whether to apply JAX's rules to a ufunc's call, whose second input is a `DrawArray`.

    NumPy makes one call of `a - x` and `np.subtract(a, x)`, and one of `a -= x` and the same with
    `out=a`. Under stock, the operators give a new 32-bit array, and the functions follow NumPy.
    A call is taken as the operator unless that would spoil what the function gives.
    """
    if ufunc not in _OPERATORS or not isinstance(inputs[0], np.ndarray | np.generic):
        return False
    array, draws = inputs
    if outputs:
        return outputs[0] is array and not _can_hold_result(ufunc, array, draws)
    return (
        not is_narrowed(native_dtype(array))
        or (ufunc in _AS_EXACT_AS_THE_DRAWS and draws.dtype.kind == "f")
        or not np.any(np.abs(array) > _LARGEST_ROUNDED_OPERAND)
    )


def _can_hold_result(ufunc: np.ufunc, array: np.ndarray, other: DrawArray) -> bool:
    """Whether NumPy can write `ufunc(array, other)` into `array`."""
    dtype = ufunc.resolve_dtypes((array.dtype, other.dtype, *[None] * ufunc.nout))[-1]
    fits = ufunc is np.matmul or np.broadcast_shapes(array.shape, other.shape) == array.shape
    return fits and array.flags.writeable and np.can_cast(dtype, array.dtype, "same_kind")


def _is_basic(index: object) -> bool:
    """Whether NumPy answers this index with a view."""
    items = index if isinstance(index, tuple) else (index,)
    return all(x is None or x is ... or isinstance(x, slice | int | np.integer) for x in items)


def _as_operands(values: Sequence[object]) -> list[Operand] | None:
    """Convert the inputs of an expression, or return `None` if one of them rules laziness out.

    Tracers do, and so do types with arithmetic of their own, such as masked arrays and pandas's.
    """
    operands: list[Operand] = []
    for x in values:
        if isinstance(x, DrawArray):
            operands.append(x._view if x._buffer is None else x._buffer)
        elif isinstance(x, View | Number):
            operands.append(x)
        elif (
            _is_tracer(x)
            or not (
                type(x) in (np.ndarray, np.memmap, list, tuple, range) or isinstance(x, jax.Array)
            )
            or (array := to_host(x)).dtype.kind in "OSUMm"
        ):
            return None
        else:
            operands.append(array)
    return operands


def _promote(ufunc: np.ufunc, inputs: Sequence[object]) -> tuple[np.dtype, Kind]:
    """Return the dtype in which JAX would compute an operator, and the kind of its result."""

    def example(x: object) -> object:
        if isinstance(x, DrawArray) and x._kind == "weak":
            return np.zeros((), x.dtype).item()
        if isinstance(x, Number | jax.Array):
            return x
        # JAX 0.12 warns of a 64-bit dtype that is named while x64 is off.
        return jax.dtypes.canonicalize_dtype(
            x.dtype if isinstance(x, DrawArray) else native_dtype(np.asarray(x))
        )

    dtype, is_weak = jax.dtypes.result_type(*map(example, inputs), return_weak_type_flag=True)
    if ufunc is np.divide:
        dtype = inexact_dtype(dtype)
    elif ufunc in _NUMERIC and dtype.kind == "b":
        dtype = np.dtype(np.int32)
    return dtype, "weak" if is_weak and ufunc not in _COMPARISONS else "jax"


def _load_all(value: Any, load: Callable[[DrawArray], object] = DrawArray._load) -> Any:
    """Load each `DrawArray` in a nest of arguments."""
    if isinstance(value, dict):
        return {name: _load_all(item, load) for name, item in value.items()}
    if isinstance(value, list | tuple):
        loaded = [_load_all(item, load) for item in value]
        return loaded if isinstance(value, list) else tuple(loaded)
    return load(value) if isinstance(value, DrawArray) else value


class PickledArray:
    """A stand-in for a source's values, whose pickle or deep copy is a NumPy array.

    Pickling holds few of the values at once. A pickler memoises every `bytes` and every array that
    it has written, but no integers, and it takes a list's items from an iterator. So the values
    are written as a list of very long integers. Loading joins them, with only Python and NumPy.
    """

    def __init__(
        self, source: Source, shape: tuple[int, ...] | None = None, dtype: DTypeLike | None = None
    ) -> None:
        self._source = source
        self._shape = source.shape if shape is None else shape
        self._dtype = source.dtype if dtype is None else np.dtype(dtype)
        self._nbytes = math.prod(self._shape) * self._dtype.itemsize

    def load(self) -> np.ndarray:
        """Read the values into a new, writable array."""
        remedy = "Pickle them into a file with protocol 2 or later, which does not load them."
        require_memory(self._nbytes, f"Copying draws of shape {self._shape}", remedy)
        values = read_all(self._source)
        return np.require(values, self._dtype, ["C", "W"]).reshape(self._shape)

    def __deepcopy__(self, memo: dict[int, object]) -> np.ndarray:
        return self.load()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        # The first two protocols write integers in decimal.
        if operator.index(protocol) < 2 or self._nbytes <= _PIECE_BYTES:
            return self.load().__reduce__()
        as_bytes = operator.methodcaller("to_bytes", _PIECE_BYTES, "little")
        pieces = _PickledCall(map, as_bytes, _PickledList(self._integers))
        joined = _PickledCall(functools.reduce, operator.iadd, pieces, bytearray())
        return np.ndarray, (self._shape, self._dtype, joined)

    def _integers(self) -> Iterator[int]:
        rest = b""
        for block in self._blocks():
            raw = rest + block.astype(self._dtype, copy=False).tobytes()
            whole = len(raw) - len(raw) % _PIECE_BYTES
            for start in range(0, whole, _PIECE_BYTES):
                yield int.from_bytes(raw[start : start + _PIECE_BYTES], "little")
            rest = raw[whole:]
        if rest:
            yield int.from_bytes(rest, "little")

    def _blocks(self) -> Iterator[np.ndarray]:
        """Yield blocks of whole draws, in order."""
        chains, draws, *event = self._source.shape
        step = max(_READ_BYTES * chains * draws // self._nbytes, 1)
        if step > (rows := self._source.chunks[1]):
            step = rows * max(step // rows // 4, 1)
        for chain in range(chains):
            for start in range(0, draws, step):
                front = slice(chain, chain + 1), slice(start, min(start + step, draws))
                yield self._source.read((*front, *whole_region(event)))


class _PickledCall:
    """An object that is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._function, self._arguments


class _PickledList:
    """An object that is unpickled as a list, whose items are generated as they are written."""

    def __init__(self, items: Callable[[], Iterator[int]]) -> None:
        self._items = items

    def __reduce__(self) -> tuple[object, ...]:
        return list, (), None, self._items()
