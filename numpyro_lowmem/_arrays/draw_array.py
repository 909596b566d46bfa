"""`DrawArray`: draws that are too large to load, behind NumPy's interface."""

import copy
import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from .._pickles import stable
from .._runtime.budget import Budget, require_memory
from .._runtime.devices import to_host
from .._runtime.messages import say
from .._runtime.options import Bytes, MiB, current_options, format_bytes
from . import expressions, expressions as lazy
from .expressions import Lazy
from .reductions import BLOCKWISE, Reducible
from .sources import MemorySource, Source, everything, extent, read_merged, split_index

# Pickling stored draws as a NumPy array, without holding them all in memory.
#
# A pickler keeps every `bytes` and every array that it has written, in case it meets them again. It
# does not keep integers, and it takes a list's items from an iterator. So the draws are written
# as a
# list of very long integers. Loading joins them again, and needs only Python and NumPy.

# Picklers take a thousand items at a time.
_PIECE_BYTES = 16 * 1024
_READ_BYTES = 16 * MiB


class PickledArray:
    """Stands for all the values of a source. Its pickle, or its deep copy, is a NumPy array."""

    def __init__(
        self, source: Source, shape: tuple[int, ...] | None = None, dtype: DTypeLike | None = None
    ) -> None:
        self._source = source
        self._shape = source.shape if shape is None else shape
        self._dtype = source.dtype if dtype is None else np.dtype(dtype)
        self._nbytes = math.prod(self._shape) * self._dtype.itemsize

    def load(self) -> np.ndarray:
        """The values, in memory of their own."""
        remedy = "Pickle them into a file with protocol 2 or later, which does not load them."
        require_memory(self._nbytes, f"Copying draws of shape {self._shape}", remedy)
        values = self._source.read(everything(self._source.shape))
        return np.require(values, self._dtype, ["C", "W"]).reshape(self._shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> np.ndarray:
        return self.load()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # The first two protocols write integers in decimal.
        if operator.index(protocol) < 2 or self._nbytes <= _PIECE_BYTES:
            return self.load().__reduce__()
        as_bytes = operator.methodcaller("to_bytes", _PIECE_BYTES, "little")
        pieces = _Invocation(map, as_bytes, _List(self._integers))
        joined = _Invocation(functools.reduce, operator.iadd, pieces, bytearray())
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
        """Whole draws, in order."""
        chains, draws, *event = self._source.shape
        step = max(_READ_BYTES * chains * draws // self._nbytes, 1)
        if step > (rows := self._source.chunks[1]):
            step = rows * max(step // rows // 4, 1)
        for chain in range(chains):
            for start in range(0, draws, step):
                front = slice(chain, chain + 1), slice(start, min(start + step, draws))
                yield self._source.read((*front, *everything(event)))


class _Invocation:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


class _List:
    """Is unpickled as a list, whose items are made as they are written."""

    def __init__(self, items: Callable[[], Iterator[int]]) -> None:
        self._items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self._items()


_ITERATION_BYTES = 32 * MiB
_INSTEAD = (
    "With get_samples(lazy=True), arithmetic and slices load nothing; for more, use Run.map. "
    "Index the part that you need, as in x[:, :1000] or x[::100], or use a reduction that works "
    "block by block: mean, var, std, sum, min, max or quantile."
)


@stable
class DrawArray(Reducible, NDArrayOperatorsMixin):
    """The draws of one site: lazy, read-only and NumPy-like.

    Indexing reads only what it selects and returns a NumPy array. `mean`, `var`, `std`, `sum`,
    `min`, `max`, `any`, `all` and `quantile` work within the memory budget. Anything else loads the
    whole array, or raises `MemoryError` if it cannot fit. That includes `jax.tree.map`: the class
    is a pytree whose one leaf is the loaded array, which is what lets JAX functions take it.

    Under `lazy=True`, ufuncs, operators, `astype`, slices, `np.where`, and `@` with an array in
    memory load nothing, and return another `DrawArray`.

    Get one from `get_samples`; the constructor is not public.
    """

    _is_lazy: bool | None = None
    """Whether operations return expressions. `None` leaves that to the option at the time."""
    _has_told = False

    def __init__(
        self,
        source: Source,
        merged: bool = False,
        budget: Budget | None = None,
        is_lazy: bool | None = None,
    ) -> None:
        self._is_lazy = is_lazy
        self._source = source
        self._merged = merged
        self._budget = budget
        self._loaded: Callable[[], np.ndarray | None] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The draws' axis, or the chains' and the draws', and then the site's own."""
        return Lazy(self._source, self._merged).shape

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
        """The bytes that it would take in memory."""
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DrawArray(shape={self.shape}, dtype={self.dtype}, {format_bytes(self.nbytes)})"

    def __getitem__(self, index: Any) -> Any:
        if self._defers() and (view := lazy.indexed(_unwrapped(self), index)) is not None:
            return self._derived(view)
        return self._read(index)

    def _read(self, index: Any) -> Any:
        selection, rest = split_index(index, self.shape)
        shape = extent(selection)
        # A result that NumPy has to gather from what was read is a second array of that size.
        copies = 2 if any(isinstance(item, np.ndarray) for item in rest) else 1
        nbytes = copies * math.prod(shape) * self.itemsize
        require_memory(nbytes, f"Loading draws of shape {shape}", _INSTEAD)
        self._tell_if_large(nbytes if bytes_to_load(self) else 0)
        if self._merged:
            return read_merged(self._source, selection)[rest]
        return self._source.read(selection)[rest]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("A DrawArray is read-only. Change a copy: np.array(x).")

    def __iter__(self) -> Iterator[Any]:
        row_bytes = max(self.nbytes // max(len(self), 1), 1)
        step = max(min(self._budget_now().iteration, _ITERATION_BYTES) // row_bytes, 1)
        if self._merged and step > (rows := self._source.chunks[1]):
            step -= step % rows
        for start in range(0, len(self), step):
            yield from self._read(slice(start, start + step))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self._derived(_unwrapped(self)) == value))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("The truth value of an array is ambiguous. Use .any() or .all().")
        return bool(self.to_numpy())

    def to_numpy(self) -> np.ndarray:
        """Load every draw.

        :return: a read-only array.
        :raises MemoryError: if it exceeds the free memory. The budget does not apply.
        :raises StoreError: if the store is damaged, or has been overwritten or moved.
        """
        # One `jnp` call asks for the array several times.
        values = self._loaded() if self._loaded else None
        if values is None:
            require_memory(bytes_to_load(self), f"Loading draws of shape {self.shape}", _INSTEAD)
            values = self._source.read(everything(self._source.shape)).reshape(self.shape)
            values.flags.writeable = False
            self._loaded = weakref.ref(values)
        return values

    def _load(self) -> np.ndarray:
        """`to_numpy`, for an operation whose user may not expect it."""
        values = self.to_numpy()
        self._tell_if_large(bytes_to_load(self))
        return values

    def _tell_if_large(self, nbytes: int) -> None:
        if nbytes > MiB and not self._has_told and nbytes > (budget := self._budget_now().nbytes):
            self._has_told = True
            remedy = "With lazy=True, arithmetic and slices load nothing"
            if self._defers():
                remedy = "Even with lazy=True only arithmetic and slices are put off"
            say(
                f"this loads {format_bytes(nbytes)} of {self!r}, more than the memory budget of "
                f"{format_bytes(budget)}. {remedy}; Run.map does anything else in batches."
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy or (dtype is not None and dtype != self.dtype):
            extra = self.size * np.dtype(dtype or self.dtype).itemsize
            require_memory(
                bytes_to_load(self) + extra, f"Copying draws of shape {self.shape}", _INSTEAD
            )
        return np.array(self._load(), dtype=dtype, copy=copy or None)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self._load())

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
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'DrawArray' object has no attribute {name!r}")
        if callable(getattr(np.ndarray, name)):  # so that `hasattr` alone loads nothing
            return self._loaded_method(name)
        return getattr(self._load(), name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        plain = self._as_plain_array()
        return super().__reduce_ex__(protocol) if plain is None else plain.__reduce_ex__(protocol)

    def __copy__(self) -> "DrawArray | np.ndarray":
        return (
            self._over(self._source) if (plain := self._as_plain_array()) is None else plain.load()
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "DrawArray | np.ndarray":
        plain = self._as_plain_array()
        return self._over(copy.deepcopy(self._source, memo)) if plain is None else plain.load()

    def _as_plain_array(self) -> PickledArray | None:
        """What a script that named no store expects of a pickle or a copy, as under stock."""
        if self._is_lazy or not getattr(self._source, "is_pickled_as_an_array", False):
            return None
        return PickledArray(self._source, self.shape)

    def _over(self, source: Source) -> "DrawArray":
        return DrawArray(source, self._merged, self._budget, self._is_lazy)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        budget = state["_budget"]
        vars(self).update(state, _budget=budget and Budget.unpickled(budget))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(out, DrawArray) for out in kwargs.get("out", ())):
            return NotImplemented
        is_plain = method == "__call__" and set(kwargs) <= {"dtype", "casting"}
        if is_plain and (deferred := self._deferred_ufunc(ufunc, inputs, kwargs)) is not None:
            return deferred
        loads = {id(value): bytes_to_load(value) for value in inputs if is_lazy(value)}
        result = self.nbytes if method == "__call__" and ufunc.signature is None else 0
        require_memory(sum(loads.values()) + result, f"{ufunc.__name__} of {self!r}", _INSTEAD)
        self._tell_if_large(sum(loads.values()) + result)
        return getattr(ufunc, method)(*_load_all(inputs), **_load_all(kwargs))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func in BLOCKWISE and args and args[0] is self:
            return BLOCKWISE[func](*args, **kwargs)
        is_choice = func is np.where and len(args) == 3
        if is_choice and (deferred := self._deferred(np.where, args)) is not None:
            return deferred
        return func(*_load_all(args), **_load_all(kwargs))

    def astype(
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", *args: Any, **kwargs: Any
    ) -> Any:
        """Convert the values, as `np.ndarray.astype` does.

        :param dtype: the dtype to convert to.
        :param order: as in NumPy.
        :param casting: as in NumPy.
        :param args: NumPy's other arguments.
        :param kwargs: NumPy's other keywords.
        :return: another `DrawArray` under `lazy=True`, and otherwise a loaded array.
        :raises MemoryError: if it has to be loaded, and cannot fit.
        """
        cast = functools.partial(expressions.cast, dtype=dtype, casting=casting)
        if np.dtype(dtype).kind not in "OSU" and (new := self._deferred(cast, [self])) is not None:
            return new
        return self._load().astype(dtype, order, casting, *args, **kwargs)

    def _defers(self) -> bool:
        return bool(current_options().lazy) if self._is_lazy is None else self._is_lazy

    def _derived(self, draws: Lazy) -> "DrawArray":
        return DrawArray(draws.source, draws.merged, self._budget, is_lazy=True)

    def _deferred(self, function: Callable[..., Any], operands: Any) -> "DrawArray | None":
        """An elementwise function as an expression, if one is wanted and can be had."""
        if not any(is_lazy(x) and x._defers() for x in operands):
            return None
        unwrapped = list(map(_unwrapped, operands))
        found = lazy.elementwise(function, unwrapped, lambda x: self._derived(x)._load())
        return None if found is None else self._derived(found)

    def _deferred_ufunc(self, ufunc: np.ufunc, inputs: Any, options: dict[str, Any]) -> Any:
        if ufunc is np.matmul and not options and self._defers():
            found = lazy.product(
                _unwrapped(inputs[0]), _unwrapped(inputs[1]), self._budget_now().scratch
            )
            return self._derived(found) if isinstance(found, Lazy) else found
        if ufunc.signature is not None:
            return None
        if ufunc.nout == 1:
            return self._deferred(functools.partial(ufunc, **options), inputs)
        outputs = tuple(
            self._deferred(functools.partial(expressions.one_output, ufunc, n, **options), inputs)
            for n in range(ufunc.nout)
        )
        return None if outputs[0] is None else outputs

    def _in_place(self, other: Any) -> Any:
        # As for a `jax.Array`, `x += 1` falls back to `x = x + 1`.
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _in_place
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _in_place

    def _budget_now(self) -> Budget:
        return Budget.of() if self._budget is None else self._budget.in_force()


def as_source(draws: Any, group_by_chain: bool = True) -> Source:
    """Any array of draws as a `Source`, without loading or copying it.

    Ungrouped draws keep the chains that they came from if they are a `DrawArray`, and are one
    chain otherwise.
    """
    if isinstance(draws, DrawArray) and draws._merged != group_by_chain:
        return draws._source
    values = to_host(draws)
    return MemorySource(values if group_by_chain else values[None])


def budget_for(draws: Any, memory_budget: Bytes | Budget | None = None) -> Budget:
    """The budget for reading a pytree of draws.

    One that was passed to `open_run` or to a sampler is an argument too, and so beats an option.
    """
    arrays = filter(is_lazy, jax.tree.leaves(draws, is_leaf=is_lazy))
    own = (x._budget for x in arrays if x._budget and x._budget.source == "argument")
    return Budget.of(next(own, None) if memory_budget is None else memory_budget)


def bytes_to_load(draws: DrawArray) -> int:
    """The memory that `to_numpy` takes. It is none for draws that are in memory as they are."""
    is_there = isinstance(draws._source, MemorySource) and draws._source.is_whole_view
    return 0 if is_there else draws.nbytes


def is_lazy(value: Any) -> bool:
    """The `is_leaf` that keeps `jax.tree` functions from loading a `DrawArray`."""
    return isinstance(value, DrawArray)


def _unwrapped(value: Any) -> Any:
    return Lazy(value._source, value._merged) if isinstance(value, DrawArray) else value


def _load_all(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _load_all(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        loaded = [_load_all(item) for item in value]
        return loaded if isinstance(value, list) else tuple(loaded)
    return value._load() if isinstance(value, DrawArray) else value


jax.tree_util.register_pytree_node(
    DrawArray, lambda array: ((array._load(),), None), lambda _, leaves: next(iter(leaves))
)
