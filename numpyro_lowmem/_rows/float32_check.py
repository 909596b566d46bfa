"""Refuse a column if the model's arithmetic on it would change in JAX's 32 bits.

Given NumPy columns, a model computes in their width until it calls JAX or meets a JAX array. Given
traced columns, it computes in JAX's width from the start. So this module finds the arithmetic that
a model does on its columns alone, computes it both *wide* (64 bits) and *narrow*, and compares.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from numpyro import handlers

from .. import _patches, _upstream
from .._runtime.devices import host_device
from .._runtime.messages import format_names
from .._runtime.options import MiB
from .._runtime.stored_arrays import RowSource, base_array, buffer_key, native_dtype, read_rows
from .._runtime.types import Array, SiteMessage
from .._tiling.graph import Graph, Node, Value, abstract_inputs
from .._tiling.rules import Chunk, Dimension, Fold, dimensions
from .._tiling.streaming import jax_dtype
from .._tracing.eager import uncached_conversions
from .._tracing.hashing import array_digest
from .._tracing.jaxpr import inner_jaxprs, scan_layout
from .._tracing.model_trace import OwnSites, SiteKey, arrays_in, log_prob_of
from .columns import UnusableColumn, integer_overflow_reason

ColumnFunction: TypeAlias = Callable[[list[jax.Array]], object]
"""Calls a model, with these arrays in place of its columns."""

_SLAB_BYTES = 2 * MiB
# The primitives that an array's operators and methods are traced as. Any other was a call of JAX.
_MOVES = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "reshape", "rev", "slice"),
    *("squeeze", "transpose"),
}
_OPERATORS = _MOVES.union(
    """
    abs add and argmax argmin clamp convert_element_type cumprod cumsum div dot_general eq ge gt
    integer_pow iota le lt max min mul ne neg not or pow reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum rem round select_n shift_left shift_right_arithmetic shift_right_logical
    sign sort split sqrt square sub unstack xor
    """.split()  # noqa: SIM905
)
_WIDER = {"float32": "float64", "int32": "int64", "uint32": "uint64", "complex64": "complex128"}
_COMBINE: dict[Fold, np.ufunc] = {
    **{Fold.SUM: np.add, Fold.PRODUCT: np.multiply, Fold.MAX: np.maximum, Fold.MIN: np.minimum},
    **{Fold.ALL: np.logical_and, Fold.ANY: np.logical_or},
}

# A few roundings may move a result by this fraction of itself, or of a typical row's result.
_ROUNDING = 16 * float(np.finfo(np.float32).eps)
# Centring a column, as in `year - 2000`, loses a little more. This much is accepted, as a
# bound on both the error and its ratio to a typical row's result.
_NEGLIGIBLE = 1e-4
_ROWS_FOR_TYPICAL = 1024

_passed: set[Hashable] = set()
"""The arithmetic and the columns of each check that has passed, while the columns live."""


class _Widths(NamedTuple):
    """A value in the width that NumPy computes it in, and in JAX's."""

    wide: Array
    narrow: Array


def check_downcast(function: ColumnFunction, columns: Mapping[str, RowSource]) -> None:
    """Raise a `ValueError` if the model would compute other values from these columns in 32 bits.

    `function` calls the bare model. It is traced once, with a full-length array for each column,
    and its result is ignored. The key and the latents are supplied here, and no outer handler sees
    the sites, so this works under any handlers and inside any trace.

    The columns are read, a slab at a time, only if the model does arithmetic on a wide one, and
    only once for the same arithmetic on the same columns.
    """
    if not may_downcast(columns):
        return
    arithmetic = _ColumnArithmetic(function, columns)
    key = _signature(arithmetic), *map(buffer_key, columns.values())
    if key in _passed:
        return
    errors = _NarrowingErrors(arithmetic)
    for value in arithmetic.integers:
        name = arithmetic.columns[value]
        for chunk in arithmetic.chunks(value.shape[0]):
            _check_integer_range(name, _read_chunk(columns[name], chunk))
    with _in_both_widths():
        evaluator = _WidthEvaluator(arithmetic, columns, errors.add)
        by_count: dict[int, list[Value]] = {}
        for value in arithmetic.results:
            if value in arithmetic.axes:
                by_count.setdefault(arithmetic.axes[value][1], []).append(value)
            else:
                errors.add(value, evaluator.whole(value))
        for count, values in by_count.items():
            for chunk in arithmetic.chunks(count):
                for value in values:
                    errors.add(value, evaluator.piece(value, arithmetic.axes[value][0], chunk))
    errors.require_small()
    with contextlib.suppress(TypeError):  # without a weak reference, the key could be reused
        for column in columns.values():
            weakref.finalize(base_array(column), _passed.discard, key)
        _passed.add(key)


def may_downcast(columns: Mapping[str, RowSource]) -> bool:
    """Return whether any column can hold more digits than a float32."""
    dtypes = map(native_dtype, columns.values())
    return any(x.itemsize > 4 or (x.kind in "iu" and x.itemsize == 4) for x in dtypes)


class BatchDowncastCheck:
    """The check of `check_downcast`, applied to minibatches as they arrive."""

    def __init__(self, function: ColumnFunction, batch: Mapping[str, np.ndarray]) -> None:
        self._arithmetic = arithmetic = _ColumnArithmetic(function, batch)
        self._errors, self._size = _NarrowingErrors(arithmetic), len(next(iter(batch.values())))
        self.names = sorted(arithmetic.names)
        """The columns that `add` needs."""
        self.slab_rows = max(arithmetic.slab_rows(self._size) // self._size, 1) * self._size
        """The number of rows that are computed at once."""

    def add(self, columns: Mapping[str, np.ndarray]) -> None:
        """Compare both widths on these rows, which must be a whole number of batches."""
        arithmetic = self._arithmetic

        def of_batch(batch: Mapping[str, Array]) -> list[_Widths]:
            return list(map(_WidthEvaluator(arithmetic, batch).whole, arithmetic.results))

        for value in arithmetic.integers:
            _check_integer_range(name := arithmetic.columns[value], columns[name])
        for start in range(0, len(columns[self.names[0]]), self.slab_rows):
            slab = {name: columns[name][start : start + self.slab_rows] for name in self.names}
            stack = {name: x.reshape(-1, self._size, *x.shape[1:]) for name, x in slab.items()}
            with _in_both_widths():
                pairs = jax.vmap(of_batch)(stack) if arithmetic.results else []
                for value, pair in zip(arithmetic.results, pairs, strict=True):
                    self._errors.add(value, pair, stacked=1)

    def require_narrowable(self) -> None:
        """Raise a `ValueError` if narrowing has changed the results for the rows so far."""
        self._errors.require_small()


class _ColumnArithmetic:
    """The operations of a model that read nothing but columns, numbers and NumPy arrays."""

    def __init__(self, function: ColumnFunction, columns: Mapping[str, RowSource]):
        """Only the shapes and the dtypes of the `columns` are used."""
        jaxpr, self._originals = _trace(function, list(columns.values()))
        inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.columns = dict(zip(inputs[1:], columns, strict=True))
        """The name of each input that is a column."""
        self.sources = {value: {name} for value, name in self.columns.items()}
        """The names of the columns from which each value is computed."""
        self.axes = {value: (0, value.shape[0]) for value in self.columns}
        """For each value over the rows, their axis and their number."""
        self.folds: dict[Node, tuple[Dimension, int]] = {}
        """For each reduction over the rows, its dimension and the number of rows."""
        self.wide = {v for v, n in self.columns.items() if v.aval.dtype != native_dtype(columns[n])}
        """The values that NumPy would hold in more bits."""
        self._computed: set[Value] = set()
        exits: list[Value] = []
        self._add(Graph(jaxpr, inputs), exits)
        self.results = [value for value in dict.fromkeys(exits) if value in self._computed]
        """The values that go on to JAX, and that narrowing may change by more than rounding."""
        read_columns = set().union(*(self.sources.get(value, ()) for value in exits))
        self.integers = [
            value
            for value, name in self.columns.items()
            if name in read_columns and value in self.wide and value.aval.dtype.kind in "iu"
        ]
        """The integer columns in use, which narrowing may wrap around."""
        self.names = set().union(*(self.sources[x] for x in (*self.integers, *self.results)))
        """The names of the columns that must be read to check `integers` and `results`."""

    def _add(self, graph: Graph, exits: list[Value]) -> None:
        """Follow a graph's arithmetic on data, and add the values that leave it to `exits`."""
        for node in graph.nodes:
            if node.name in _OPERATORS and all(map(self._is_data, node.operands)):
                self._follow(node)
                continue
            exits += node.operands
            if node.name in ("scan", "cond"):  # a body may compute on columns in its closure
                count = scan_layout(node.equation).num_constants if node.name == "scan" else 0
                known = node.operands[:count] if node.name == "scan" else node.operands[1:]
                for body in inner_jaxprs(node.equation):
                    others = abstract_inputs(body)[len(known) :]
                    self._add(Graph(body, [*known, *others]), exits)
        exits += graph.outputs

    def _is_data(self, value: Value) -> bool:
        is_constant = value.array is not None and not isinstance(value.array, jax.Array)
        return is_constant or value in self.sources

    def _follow(self, node: Node) -> None:
        """Record the sources, the width and the axis of rows of a node's results."""
        names = set().union(*(self.sources.get(value, ()) for value in node.operands))
        self.sources.update(dict.fromkeys(node.results, names))
        is_cast = node.name == "convert_element_type"
        if self.wide.intersection(node.operands) or (names and is_cast and _rounds_integers(node)):
            self.wide.update(node.results)
            only_moves = is_cast or node.name in _MOVES
            is_truncation = is_cast and node.results[0].aval.dtype.kind != "f"
            if not only_moves or is_truncation or self._computed.intersection(node.operands):
                self._computed.update(node.results)
        over_rows = {n: self.axes[x] for n, x in enumerate(node.operands) if x in self.axes}
        count = next((count for _, count in over_rows.values()), 0)
        for dimension in dimensions(node) if count else ():
            cuts_rows = all((dimension.operands[n], count) == x for n, x in over_rows.items())
            if dimension.length % count or not cuts_rows:
                continue
            if isinstance(axis := dimension.results[0], int):
                self.axes.update(dict.fromkeys(node.results, (axis, count)))
            elif axis in _COMBINE:
                self.folds[node] = dimension, count

    def constant(self, value: Value) -> _Widths:
        """Return a constant, whose wide form has the digits that it had before JAX rounded it."""
        narrow = np.asarray(value.array, value.aval.dtype)
        alike = (x for x in self._originals if x.shape == narrow.shape and narrow.dtype.kind == "f")
        with np.errstate(all="ignore"):
            found = (x for x in alike if np.array_equal(x.astype(narrow.dtype), narrow, True))
            return _Widths(np.asarray(next(found, narrow), _wide_dtype(narrow.dtype)), narrow)

    def slab_rows(self, count: int) -> int:
        """Return how many of `count` rows to compute at once."""
        needed = (
            x for x, (_, n) in self.axes.items() if n == count and self.sources[x] <= self.names
        )
        return max(_SLAB_BYTES * count // max([1, *(value.nbytes for value in needed)]), 1)

    def chunks(self, count: int) -> Iterator[Chunk]:
        size = self.slab_rows(count)
        return (Chunk(at, min(size, count - at), count) for at in range(0, count, size))


class _WidthEvaluator:
    """Computes the arithmetic's values in both widths, whole or by chunks. It needs x64 on."""

    def __init__(
        self,
        arithmetic: _ColumnArithmetic,
        columns: Mapping[str, RowSource],
        on_summed: Callable[[Value, _Widths], None] | None = None,
    ) -> None:
        """With `on_summed`, folds go by chunks, and it receives the terms of each float sum."""
        self._arithmetic, self._columns, self._on_summed = arithmetic, columns, on_summed
        self._whole: dict[Value, _Widths] = {}
        self._pieces: dict[tuple[Value, int], _Widths] = {}
        self._chunk: Chunk | None = None

    def whole(self, value: Value) -> _Widths:
        if value in self._whole:
            return self._whole[value]
        if (name := self._arithmetic.columns.get(value)) is not None:
            found = _cast_both(read_rows(self._columns[name], 0, value.shape[0]), value)
        elif (node := value.node) is None:
            found = self._arithmetic.constant(value)
        elif node in self._arithmetic.folds and self._on_summed is not None:
            found = self._fold(node, self._on_summed)
        else:
            found = self._apply(value, list(map(self.whole, node.operands)), Node.apply)
        return self._whole.setdefault(value, found)

    def piece(self, value: Value, axis: int | None, chunk: Chunk) -> _Widths:
        """Compute a chunk of a value along an axis, or the whole value if there is no axis."""
        if axis is None:
            return self.whole(value)
        if chunk == self._chunk and (value, axis) in self._pieces:
            return self._pieces[value, axis]
        cuts = [] if value.node is None else dimensions(value.node)
        cuts = [d for d in cuts if d.results[0] == axis and not d.length % chunk.count]
        if axis == 0 and (name := self._arithmetic.columns.get(value)) is not None:
            found = _cast_both(_read_chunk(self._columns[name], chunk), value)
        elif cuts:
            found = self._compute_chunk(value, cuts[0], chunk)
        else:
            start, size = chunk.span(value.shape[axis])
            rows = (slice(None),) * axis + (slice(start, start + size),)
            found = _Widths(*(np.asarray(x)[rows] for x in self.whole(value)))
        if chunk != self._chunk:
            self._pieces, self._chunk = {}, chunk
        return self._pieces.setdefault((value, axis), found)

    def _compute_chunk(self, value: Value, dimension: Dimension, chunk: Chunk) -> _Widths:
        def compute(node: Node, pieces: list[Array]) -> Sequence[Array]:
            same = (d for d in dimensions(node) if d.operands == dimension.operands)
            return next(d for d in same if d.results == dimension.results).compute(pieces, chunk)

        assert value.node is not None
        operands = zip(value.node.operands, dimension.operands, strict=True)
        return self._apply(value, [self.piece(x, axis, chunk) for x, axis in operands], compute)

    def _apply(
        self,
        value: Value,
        operands: list[_Widths],
        compute: Callable[[Node, list[Array]], Sequence[Array]],
    ) -> _Widths:
        node = value.node
        assert node is not None
        number = node.results.index(value)
        narrow = compute(node, [x.narrow for x in operands])[number]
        if self._arithmetic.sources[value] and value not in self._arithmetic.wide:
            return _cast_both(narrow, value)
        dtypes = {k: _wide_dtype(x) for k, x in node.params.items() if isinstance(x, np.dtype)}
        equation = node.equation.replace(params=node.params | dtypes)
        widened = Node(equation, node.operands, node.results)
        return _Widths(compute(widened, [x.wide for x in operands])[number], narrow)

    def _fold(self, node: Node, on_summed: Callable[[Value, _Widths], None]) -> _Widths:
        (dimension, count), (value,) = self._arithmetic.folds[node], node.results
        fold = dimension.results[0]
        assert isinstance(fold, Fold)
        # A sum's own rounding depends on its loop, so its terms are checked instead.
        by_terms = fold is Fold.SUM and value.aval.dtype.kind == "f"
        total = None
        for chunk in self._arithmetic.chunks(count):
            part = _Widths(*map(np.asarray, self._compute_chunk(value, dimension, chunk)))
            total = part if total is None else _Widths(*map(_COMBINE[fold], total, part))
            if by_terms:
                for term, axis in zip(node.operands, dimension.operands, strict=True):
                    on_summed(term, self.piece(term, axis, chunk))
        assert total is not None
        return _cast_both(total.wide, value) if by_terms else total


def _read_chunk(column: RowSource, chunk: Chunk) -> np.ndarray:
    start, size = chunk.span(column.shape[0])
    return read_rows(column, int(start), int(start) + size)


def _wide_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(_WIDER.get(dtype.name, dtype))


def _cast_both(array: Array, value: Value) -> _Widths:
    return _Widths(array.astype(_wide_dtype(value.aval.dtype)), array.astype(value.aval.dtype))


def _rounds_integers(cast: Node) -> bool:
    before, after = cast.operands[0].aval.dtype, cast.results[0].aval.dtype
    return before.kind in "iu" and before.itemsize >= 4 and after == np.float32


class _SiteValues(OwnSites):
    """Collects the arrays of a model's sites, and makes its latents and params traced.

    Both are made to depend on `mark`, a traced number, so that they cannot pass for data.
    """

    def __init__(self, mark: jax.Array) -> None:
        super().__init__()
        self._mark = mark
        self.arrays: list[Array] = []

    def after(self, key: SiteKey, site: SiteMessage) -> None:
        if site["type"] == "param":
            site["value"] = jax.tree.map(self._make_traced, site["value"])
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
        except (AttributeError, NotImplementedError):  # only a draw can tell the dtype
            return None
        return jnp.full(site["fn"].shape(site["kwargs"]["sample_shape"]), self._mark, dtype)

    def _make_traced(self, leaf: object) -> object:
        return jnp.where(self._mark, leaf, leaf) if isinstance(leaf, float | np.ndarray) else leaf


def _trace(
    function: ColumnFunction, columns: Sequence[RowSource]
) -> tuple[ClosedJaxpr, list[np.ndarray]]:
    """Trace a model apart from any handlers. Also return its 64-bit constants, unrounded."""
    originals: list[np.ndarray] = []

    def recording(convert: _patches.Function) -> _patches.Function:
        def record(value: object) -> object:
            is_number = isinstance(value, int | float | np.ndarray | np.generic)
            if is_number and np.asarray(value).dtype in (np.float64, np.int64):
                originals.append(np.asarray(value))
            return convert(value)

        return record

    def run(mark: jax.Array, arrays: list[jax.Array]) -> list[Array]:
        sites = _SiteValues(mark)
        with handlers.block(), sites, handlers.seed(rng_seed=mark):
            handlers.substitute(function, substitute_fn=sites.latent)(arrays)
        return sites.arrays

    shapes = [jax.ShapeDtypeStruct(x.shape, jax_dtype(x)) for x in columns]
    # The model's own call will give its warnings.
    with (
        uncached_conversions(),
        _patches.CONVERSION.wrapped(recording),
        _patches.ignoring_warnings(),
    ):
        return jax.make_jaxpr(run)(jax.ShapeDtypeStruct((), np.int32), shapes), originals


class _NarrowingErrors:
    """The largest error that narrowing has caused in each result, for each element of a row."""

    def __init__(self, arithmetic: _ColumnArithmetic) -> None:
        self._arithmetic = arithmetic
        self._largest: dict[Value, np.ndarray] = {}
        # A sum and a count, for the geometric mean of the sizes, which an outlier hardly moves.
        self._log_sizes: dict[Value, np.ndarray] = {}

    def add(self, value: Value, pair: _Widths, stacked: int = 0) -> None:
        """Add some rows of a result, whose first `stacked` axes run over batches."""

        def by_row(array: Array) -> np.ndarray:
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
                f"{format_names(sorted(self._arithmetic.sources[value]))} {change}, as it does "
                "when timestamps are subtracted or integers are squared. Do that arithmetic "
                "beforehand and pass its result as a column, or call numpyro.enable_x64()."
            )


def _check_integer_range(name: str, rows: np.ndarray) -> None:
    if fault := integer_overflow_reason(rows):
        raise UnusableColumn(name, fault).error()


@contextlib.contextmanager
def _in_both_widths() -> Iterator[None]:
    on_host = jax.default_device(host_device())
    with _upstream.outside_traces(), jax.enable_x64(True), on_host, np.errstate(all="ignore"):
        yield


def _signature(arithmetic: _ColumnArithmetic) -> Hashable:
    """Return a key that is equal for two traces of the same arithmetic."""
    known: dict[Value, Hashable] = {value: n for n, value in enumerate(arithmetic.columns)}

    def digest(value: Value) -> Hashable:
        if value not in known and (node := value.node) is not None:
            operation = node.name, str(node.params), node.results.index(value)
            known[value] = hash((operation, *map(digest, node.operands)))
        elif value not in known:
            known[value] = array_digest(arithmetic.constant(value).wide)
        return known[value]

    return tuple(map(digest, arithmetic.integers)), tuple(map(digest, arithmetic.results))
