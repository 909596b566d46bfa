"""Refusing a column whose arithmetic would change if it were done in JAX's 32 bits."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._runtime.columns import Unusable, too_wide
from .._runtime.hardware import host_device
from .._runtime.messages import listing
from .._runtime.stored_arrays import native_dtype, owner_of, place_of, read
from .._tiling.graph import Value
from .._tracing.digests import array_digest
from .arithmetic import Arithmetic, Evaluation, Pair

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
