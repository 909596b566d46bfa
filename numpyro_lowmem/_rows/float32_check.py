"""Refusing a column whose arithmetic would change if it were done in JAX's 32 bits."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from .. import _patches
from .._runtime.columns import Unusable, too_wide
from .._runtime.devices import host_device
from .._runtime.messages import listing
from .._runtime.options import MiB
from .._runtime.stored_arrays import native_dtype, owner_of, place_of, read
from .._runtime.types import SiteMessage
from .._tiling.graph import Graph, Node, Value
from .._tiling.rules import Chunk, Dimension, Fold, dimensions
from .._tracing.eager import Convert, converting_afresh
from .._tracing.hashing import array_digest
from .._tracing.jaxpr import inner_jaxprs, scan_layout, variables
from .._tracing.model_trace import OwnSites, SiteKey, arrays_in, log_prob_of

# The arithmetic that a model does on its columns alone, computed in both 64 and 32 bits.
#
# Given NumPy columns, a model computes in their width until it calls JAX or meets a JAX array.
# Given
# traced columns, it computes in JAX's width from the start.

_SLAB_BYTES = 2 * MiB
# What an array's operators and methods are traced as. Anything else was a call of JAX.
_MOVES = "broadcast_in_dim concatenate dynamic_slice gather reshape rev slice squeeze transpose"
_OPERATORS = f"""{_MOVES}
    abs add and argmax argmin clamp convert_element_type cumprod cumsum div dot_general eq ge gt
    integer_pow iota le lt max min mul ne neg not or pow reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum rem round select_n shift_left shift_right_arithmetic shift_right_logical
    sign sort split sqrt square sub unstack xor
"""
_WIDER = {"float32": "float64", "int32": "int64", "uint32": "uint64", "complex64": "complex128"}
_JOINS: dict[Fold, Callable[..., Any]] = {
    **{Fold.SUM: np.add, Fold.PRODUCT: np.multiply, Fold.MAX: np.maximum, Fold.MIN: np.minimum},
    **{Fold.ALL: np.logical_and, Fold.ANY: np.logical_or},
}


class Pair(NamedTuple):
    """A value as NumPy computes it, and as JAX does."""

    wide: Any
    narrow: Any


class Arithmetic:
    """The operations of a model that read nothing but columns, numbers and NumPy arrays."""

    def __init__(self, function: Callable[[list[jax.Array]], object], columns: Mapping[str, Any]):
        """Of `columns` it reads only the shapes and the dtypes."""
        jaxpr, self._originals = _trace(function, list(columns.values()))
        inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.columns = dict(zip(inputs[1:], columns, strict=True))
        self.sources = {value: {name} for value, name in self.columns.items()}
        """The columns that each of its values is computed from."""
        self.axes = {value: (0, value.shape[0]) for value in self.columns}
        """The axis on which a value has the rows, and their number."""
        self.folds: dict[Node, tuple[Dimension, int]] = {}
        self.wide = {v for v, n in self.columns.items() if v.aval.dtype != native_dtype(columns[n])}
        """The values that NumPy would hold in more bits."""
        self._computed: set[Value] = set()
        handed: list[Value] = []
        self._add(Graph(jaxpr, inputs), handed)
        self.results = [value for value in dict.fromkeys(handed) if value in self._computed]
        """The values that go on to JAX, and that narrowing may change by more than rounding."""
        read_columns = set().union(*(self.sources.get(value, ()) for value in handed))
        self.integers = [
            value
            for value, name in self.columns.items()
            if name in read_columns and value in self.wide and value.aval.dtype.kind in "iu"
        ]
        """The columns that it reads, and that narrowing may wrap around."""
        self.names = set().union(*(self.sources[x] for x in (*self.integers, *self.results)))
        """The columns that must be read to judge those."""

    def _add(self, graph: Graph, handed: list[Value]) -> None:
        for node in graph.nodes:
            if node.name in _OPERATORS.split() and all(map(self._is_data, node.operands)):
                self._follow(node)
                continue
            handed += node.operands
            if node.name in ("scan", "cond"):  # a body's Python works on what it closes over
                count = scan_layout(node.equation).num_constants if node.name == "scan" else 0
                known = node.operands[:count] if node.name == "scan" else node.operands[1:]
                for body in inner_jaxprs(node.equation):
                    others = [Value(var.aval) for var in variables(body)[1][len(known) :]]
                    self._add(Graph(body, [*known, *others]), handed)
        handed += graph.outputs

    def _is_data(self, value: Value) -> bool:
        is_constant = value.array is not None and not isinstance(value.array, jax.Array)
        return is_constant or value in self.sources

    def _follow(self, node: Node) -> None:
        names = set().union(*(self.sources.get(value, ()) for value in node.operands))
        self.sources.update(dict.fromkeys(node.results, names))
        is_cast = node.name == "convert_element_type"
        if self.wide.intersection(node.operands) or (names and is_cast and _rounds_integers(node)):
            self.wide.update(node.results)
            only_moves = is_cast or node.name in _MOVES.split()
            is_truncation = is_cast and node.results[0].aval.dtype.kind != "f"
            if not only_moves or is_truncation or self._computed.intersection(node.operands):
                self._computed.update(node.results)
        rowed = {n: self.axes[value] for n, value in enumerate(node.operands) if value in self.axes}
        count = next((count for _, count in rowed.values()), 0)
        for along in dimensions(node) if count else ():
            if along.length % count or any((along.operands[n], count) != rowed[n] for n in rowed):
                continue
            if isinstance(axis := along.results[0], int):
                self.axes.update(dict.fromkeys(node.results, (axis, count)))
            elif axis in _JOINS:
                self.folds[node] = along, count

    def constant(self, value: Value) -> Pair:
        """A constant, with the digits that it had before JAX rounded it."""
        narrow = np.asarray(value.array, value.aval.dtype)
        alike = (x for x in self._originals if x.shape == narrow.shape and narrow.dtype.kind == "f")
        with np.errstate(all="ignore"):
            found = (x for x in alike if np.array_equal(x.astype(narrow.dtype), narrow, True))
            return Pair(np.asarray(next(found, narrow), wider(narrow.dtype)), narrow)

    def slab_rows(self, count: int) -> int:
        """How many of `count` rows to compute at once."""
        needed = (
            x for x, (_, n) in self.axes.items() if n == count and self.sources[x] <= self.names
        )
        return max(_SLAB_BYTES * count // max([1, *(value.nbytes for value in needed)]), 1)

    def chunks(self, count: int) -> Iterator[Chunk]:
        size = self.slab_rows(count)
        return (Chunk(at, min(size, count - at), count) for at in range(0, count, size))


class Evaluation:
    """Computes the values of an `Arithmetic`, whole or a chunk at a time. It needs x64 on."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        columns: Mapping[str, Any],
        on_summed: Callable[[Value, Pair], None] | None = None,
    ) -> None:
        """With `on_summed`, folds go by chunks, and it is shown the terms of each sum of floats."""
        self._arithmetic, self._columns, self._on_summed = arithmetic, columns, on_summed
        self._whole: dict[Value, Pair] = {}
        self._pieces: dict[tuple[Value, int], Pair] = {}
        self._chunk: Chunk | None = None

    def whole(self, value: Value) -> Pair:
        if value in self._whole:
            return self._whole[value]
        if (name := self._arithmetic.columns.get(value)) is not None:
            found = _both(read(self._columns[name], 0, value.shape[0]), value)
        elif (node := value.node) is None:
            found = self._arithmetic.constant(value)
        elif node in self._arithmetic.folds and self._on_summed is not None:
            found = self._folded(node, self._on_summed)
        else:
            found = self._apply(value, list(map(self.whole, node.operands)), Node.apply)
        return self._whole.setdefault(value, found)

    def piece(self, value: Value, axis: int | None, chunk: Chunk) -> Pair:
        if axis is None:
            return self.whole(value)
        if chunk == self._chunk and (value, axis) in self._pieces:
            return self._pieces[value, axis]
        start, size = chunk.span(value.shape[axis])
        cuts = [] if value.node is None else dimensions(value.node)
        cuts = [d for d in cuts if d.results[0] == axis and not d.length % chunk.count]
        if axis == 0 and (name := self._arithmetic.columns.get(value)) is not None:
            found = _both(read(self._columns[name], start, start + size), value)
        elif cuts:
            found = self._along(value, cuts[0], chunk)
        else:
            rows = (slice(None),) * axis + (slice(start, start + size),)
            found = Pair(*(np.asarray(x)[rows] for x in self.whole(value)))
        if chunk != self._chunk:
            self._pieces, self._chunk = {}, chunk
        return self._pieces.setdefault((value, axis), found)

    def _along(self, value: Value, along: Dimension, chunk: Chunk) -> Pair:
        def compute(node: Node, pieces: list[Any]) -> list[Any]:
            same = (d for d in dimensions(node) if d.operands == along.operands)
            return next(d for d in same if d.results == along.results).compute(pieces, chunk)

        assert value.node is not None
        operands = zip(value.node.operands, along.operands, strict=True)
        return self._apply(value, [self.piece(x, axis, chunk) for x, axis in operands], compute)

    def _apply(self, value: Value, operands: list[Pair], compute: Callable[..., list[Any]]) -> Pair:
        node = value.node
        assert node is not None
        number = node.results.index(value)
        narrow = compute(node, [x.narrow for x in operands])[number]
        if self._arithmetic.sources[value] and value not in self._arithmetic.wide:
            return _both(narrow, value)
        dtypes = {k: wider(x) for k, x in node.params.items() if isinstance(x, np.dtype)}
        equation = node.equation.replace(params=node.params | dtypes)
        widened = Node(equation, node.operands, node.results)
        return Pair(compute(widened, [x.wide for x in operands])[number], narrow)

    def _folded(self, node: Node, on_summed: Callable[[Value, Pair], None]) -> Pair:
        (along, count), (value,) = self._arithmetic.folds[node], node.results
        fold = along.results[0]
        assert isinstance(fold, Fold)
        # How a sum rounds is its loop's affair, so its terms are judged in its place.
        by_terms = fold is Fold.SUM and value.aval.dtype.kind == "f"
        total = None
        for chunk in self._arithmetic.chunks(count):
            part = Pair(*map(np.asarray, self._along(value, along, chunk)))
            total = part if total is None else Pair(*map(_JOINS[fold], total, part))
            for term, axis in zip(node.operands, along.operands, strict=True) if by_terms else ():
                on_summed(term, self.piece(term, axis, chunk))
        assert total is not None
        return _both(total.wide, value) if by_terms else total


def wider(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(_WIDER.get(dtype.name, dtype))


def _both(array: Any, value: Value) -> Pair:
    return Pair(array.astype(wider(value.aval.dtype)), array.astype(value.aval.dtype))


def _rounds_integers(cast: Node) -> bool:
    before, after = cast.operands[0].aval.dtype, cast.results[0].aval.dtype
    return before.kind in "iu" and before.itemsize >= 4 and after == np.float32


class _SiteValues(OwnSites):
    """Collects what a model computes for its sites, and makes its params JAX's arrays."""

    def __init__(self, mark: jax.Array) -> None:
        super().__init__()
        self._mark = mark
        self.arrays: list[Any] = []

    def after(self, key: SiteKey, site: SiteMessage) -> None:
        if site["type"] == "param":
            site["value"] = jax.tree.map(self._marked, site["value"])
        elif site["type"] == "deterministic":
            self.arrays += arrays_in(site["value"])
        elif site["type"] == "sample":
            density = log_prob_of(site) if site["is_observed"] else None
            self.arrays += arrays_in([site["scale"], site["fn"], density])

    def latent(self, site: SiteMessage) -> jax.Array | None:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        try:
            dtype = int if site["fn"].support.is_discrete else float
        except (AttributeError, NotImplementedError):  # it must be drawn to tell
            return None
        return jnp.full(site["fn"].shape(site["kwargs"]["sample_shape"]), self._mark, dtype)

    def _marked(self, leaf: object) -> object:
        return jnp.where(self._mark, leaf, leaf) if isinstance(leaf, float | np.ndarray) else leaf


_seen: contextvars.ContextVar[list[np.ndarray] | None] = contextvars.ContextVar("c", default=None)


def _noting(usual: Convert, value: object) -> object:
    is_number = isinstance(value, int | float | np.ndarray | np.generic)
    is_wide = is_number and np.asarray(value).dtype in (np.float64, np.int64)
    if is_wide and (seen := _seen.get()) is not None:
        seen.append(np.asarray(value))
    return usual(value)


def _noting_constants(convert: _patches.Function) -> _patches.Function:
    return functools.partial(_noting, convert)


def _trace(
    function: Callable[[list[jax.Array]], object], columns: Sequence[Any]
) -> tuple[Any, list[np.ndarray]]:
    """Trace a model apart from any handlers, and return its 64-bit constants as they were too."""

    def run(mark: jax.Array, arrays: list[jax.Array]) -> list[Any]:
        sites = _SiteValues(mark)
        with handlers.block(), sites, handlers.seed(rng_seed=mark):
            handlers.substitute(function, substitute_fn=sites.latent)(arrays)
        return sites.arrays

    narrowed = jax.dtypes.canonicalize_dtype
    shapes = [jax.ShapeDtypeStruct(x.shape, narrowed(native_dtype(x))) for x in columns]
    originals: list[np.ndarray] = []
    token = _seen.set(originals)
    try:
        with (
            converting_afresh(),
            _patches.CONVERSION.wrapped(_noting_constants),
            _patches.ignoring_warnings(),
        ):
            # the model's own call gives its warnings
            return jax.make_jaxpr(run)(jax.ShapeDtypeStruct((), np.int32), shapes), originals
    finally:
        _seen.reset(token)


# A result may be off by this share of itself, or of a typical row's, as a few roundings leave it.
_ROUNDING = 16 * float(np.finfo(np.float32).eps)
# Centring a column, as in `year - 2000`, loses a little more. Up to this much is let pass, which
# bounds both the error and its share of a typical row's result.
_NEGLIGIBLE = 1e-4
_ROWS_FOR_TYPICAL = 1024

_passed: set[Hashable] = set()


def require_narrowable(
    function: Callable[[list[jax.Array]], object], columns: Mapping[str, Any]
) -> None:
    """Raise a `ValueError` if the model would compute other values from these columns in 32 bits.

    Call it as `require_narrowable(lambda arrays: model(*call_with(arrays)), columns)`, with the
    bare model, under any handlers and inside any trace. It traces `function` once, with an array of
    full length for each column, where no handler outside sees the sites. It supplies the key and
    the latents itself, and ignores what `function` returns.

    It reads the columns, a slab at a time, only if the model does arithmetic on a wide one, and
    only once for the same arithmetic on the same columns.
    """
    if not may_narrow(columns):
        return
    arithmetic = Arithmetic(function, columns)
    key = _signature(arithmetic), *map(place_of, columns.values())
    if key in _passed:
        return
    errors = _Errors(arithmetic)
    for value in arithmetic.integers:
        name = arithmetic.columns[value]
        for chunk in arithmetic.chunks(value.shape[0]):
            _require_fit(name, read(columns[name], chunk.start, chunk.start + chunk.size))
    with _in_both_widths():
        evaluation = Evaluation(arithmetic, columns, errors.add)
        by_count: dict[int, list[Value]] = {}
        for value in arithmetic.results:
            if value in arithmetic.axes:
                by_count.setdefault(arithmetic.axes[value][1], []).append(value)
            else:
                errors.add(value, evaluation.whole(value))
        for count, values in by_count.items():
            for chunk in arithmetic.chunks(count):
                for value in values:
                    errors.add(value, evaluation.piece(value, arithmetic.axes[value][0], chunk))
    errors.require_small()
    with contextlib.suppress(TypeError):  # with no weak reference, its place may become another's
        for column in columns.values():
            weakref.finalize(owner_of(column), _passed.discard, key)
        _passed.add(key)


def may_narrow(columns: Mapping[str, Any]) -> bool:
    """Whether any of them can hold more digits than a float32."""
    dtypes = map(native_dtype, columns.values())
    return any(x.itemsize > 4 or (x.kind in "iu" and x.itemsize == 4) for x in dtypes)


class BatchWidths:
    """`require_narrowable`, for the rows of minibatches as they come."""

    def __init__(
        self, function: Callable[[list[jax.Array]], object], batch: Mapping[str, np.ndarray]
    ) -> None:
        self._arithmetic = arithmetic = Arithmetic(function, batch)
        self._errors, self._size = _Errors(arithmetic), len(next(iter(batch.values())))
        self.names = sorted(arithmetic.names)
        """The columns that `add` needs."""
        self.slab_rows = max(arithmetic.slab_rows(self._size) // self._size, 1) * self._size
        """How many rows it computes at once."""

    def add(self, columns: Mapping[str, np.ndarray]) -> None:
        """Compute on the rows of some whole batches."""
        arithmetic = self._arithmetic

        def of_batch(batch: Mapping[str, Any]) -> list[Pair]:
            return list(map(Evaluation(arithmetic, batch).whole, arithmetic.results))

        for value in arithmetic.integers:
            _require_fit(name := arithmetic.columns[value], columns[name])
        for start in range(0, len(columns[self.names[0]]), self.slab_rows):
            slab = {name: columns[name][start : start + self.slab_rows] for name in self.names}
            stack = {name: x.reshape(-1, self._size, *x.shape[1:]) for name, x in slab.items()}
            with _in_both_widths():
                pairs = jax.vmap(of_batch)(stack) if arithmetic.results else []
                for value, pair in zip(arithmetic.results, pairs, strict=True):
                    self._errors.add(value, pair, stacked=1)

    def require_narrowable(self) -> None:
        """Raise if narrowing has changed the results of the rows so far."""
        self._errors.require_small()


class _Errors:
    """How far narrowing has moved each result, for each element of a row."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._largest: dict[Value, np.ndarray] = {}
        # A sum and a count, for the geometric mean of the sizes, which an outlier hardly moves.
        self._log_sizes: dict[Value, np.ndarray] = {}

    def add(self, value: Value, pair: Pair, stacked: int = 0) -> None:
        def by_row(array: Any) -> np.ndarray:
            if value not in self._arithmetic.axes:
                return np.asarray(array).reshape(-1, 1)
            rows = np.moveaxis(np.asarray(array), self._arithmetic.axes[value][0] + stacked, 0)
            return rows.reshape(np.prod(rows.shape[: 1 + stacked]), -1)

        wide, narrow = map(by_row, pair)
        if wide.dtype.kind not in "fc":
            error = np.where((wide != narrow).any(0), np.inf, 0)
        else:
            rounded = wide.astype(narrow.dtype)
            gap = np.abs(narrow - rounded)
            is_off = ~(gap <= _ROUNDING * np.abs(narrow)) | np.isinf(gap)
            is_off &= (narrow != rounded) & ~(np.isnan(narrow) & np.isnan(rounded))
            error = gap.max(0, where=is_off, initial=0) if is_off.any() else np.zeros(gap.shape[1])
            logs = np.log(np.abs(wide[:: max(len(wide) // _ROWS_FOR_TYPICAL, 1)]))
            sums = np.stack([logs.sum(0, where=np.isfinite(logs)), np.isfinite(logs).sum(0)])
            self._log_sizes[value] = self._log_sizes.get(value, 0) + sums
        self._largest[value] = np.maximum(self._largest.get(value, 0), error)

    def require_small(self) -> None:
        for value, error in self._largest.items():
            total, count = self._log_sizes.get(value, np.zeros(2))
            typical = np.where(count, np.exp(total / np.maximum(count, 1)), 0)
            allowed = np.maximum(_ROUNDING * typical, _NEGLIGIBLE * np.minimum(typical, 1))
            if (error <= allowed).all():
                continue
            worst = error[~(error <= allowed)].max()
            change = f"by up to {worst:.2g}" if np.isfinite(worst) else "altogether in some rows"
            raise ValueError(
                "Rounding to JAX's 32 bits changes what the model computes from the column "
                f"{listing(sorted(self._arithmetic.sources[value]))} {change}, as it does when "
                "timestamps are subtracted or integers are squared. Do that arithmetic beforehand "
                "and pass its result as a column, or call numpyro.enable_x64()."
            )


def _require_fit(name: str, rows: np.ndarray) -> None:
    if fault := too_wide(rows):
        raise Unusable(name, fault).error()


@contextlib.contextmanager
def _in_both_widths() -> Iterator[None]:
    on_host = jax.default_device(host_device())
    with jax.core.eval_context(), jax.enable_x64(True), on_host, np.errstate(all="ignore"):
        yield


def _signature(arithmetic: Arithmetic) -> Hashable:
    """Equal for two traces of the same arithmetic."""
    known: dict[Value, Hashable] = {value: n for n, value in enumerate(arithmetic.columns)}

    def of(value: Value) -> Hashable:
        if value not in known and (node := value.node) is not None:
            operation = node.name, str(node.params), node.results.index(value)
            known[value] = hash((operation, *map(of, node.operands)))
        elif value not in known:
            known[value] = array_digest(arithmetic.constant(value).wide)
        return known[value]

    return tuple(map(of, arithmetic.integers)), tuple(map(of, arithmetic.results))
