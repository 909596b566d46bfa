"""The columns of data frames, Arrow tables and structured arrays, as NumPy arrays.

Rows are taken by position, so a frame's index means nothing. Neither pandas, Polars nor pyarrow is
imported here: a value can be one of theirs only if its owner has imported them.
"""

import importlib.util
import sys
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np

from .._runtime.stored_arrays import is_stored, native_dtype, numpy_dtype, read_rows

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_TEXT = (
    "holds text, which cannot be coded one batch at a time. Make it categorical, with the same "
    "categories in every batch, or pass the whole table"
)
_SPARSE = (
    "is a sparse matrix, whose rows JAX cannot take. Make it dense with toarray(), a batch at a "
    "time if it is large, or pass each row's indices and values as columns"
)
_TIMES = "holds dates or times. Turn them into numbers, such as the days since the first"
_MISSING = (
    "has missing values, and only floats can hold NaN. Fill them in, drop those rows, or cast it "
    "to floats and mask the NaNs in the model"
)
MISSING_CATEGORY = "has missing values. Give them a category of their own, or drop those rows"
_RAGGED = "holds lists that are missing or differ in length. Pad them to one length"
_MASKED = (
    "is masked, and JAX would use the hidden values. Pass its mask as another column, for "
    "handlers.mask, or drop those rows"
)
CONFLICTING_ORDERS = (
    "has ordered categories that differ from one part of the data to the next. Give every part "
    "the same categories"
)


class NonNumericError(ValueError):
    """A column cannot be an array of numbers. Its message is the reason of an `UnusableColumn`."""


class UnusableColumn:
    """Placeholder for a column that cannot be an array of numbers. It raises if used as one.

    `reason` continues the sentence "The column 'name'", and ends with the remedy.
    """

    def __init__(self, name: str, reason: str, length: int = 0) -> None:
        self.name, self.reason, self._length = name, reason, length

    def error(self) -> Exception:
        # NumPy and JAX catch a TypeError, and raise one of their own that names no column.
        return ValueError(f"The column {self.name!r} {self.reason}.")

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<the column {self.name!r}, which {self.reason}>"

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(f"{self!r} has no attribute {attribute!r}")

    def _raise(self, *args: object, **kwargs: object) -> NoReturn:
        raise self.error()

    # JAX looks this up and never calls it, so the lookup itself must raise.
    __jax_array__ = property(_raise)
    __array__ = __array_ufunc__ = __array_function__ = _raise
    __getitem__ = __iter__ = __contains__ = __bool__ = __index__ = __int__ = __float__ = _raise
    # Left to Python, `region == "north"` would be False for every row.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _raise
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _raise
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _raise
    __matmul__ = __and__ = __or__ = __xor__ = __rmatmul__ = __rand__ = __ror__ = __rxor__ = _raise
    __neg__ = __pos__ = __abs__ = __invert__ = _raise
    __hash__ = object.__hash__


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Call `isinstance` with classes of a module that need not be installed or imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, x) for x in classes))


def is_arrow(value: object) -> bool:
    return is_instance(value, "pyarrow", "Array", "ChunkedArray")


def is_arrow_table(value: object) -> bool:
    return is_instance(value, "pyarrow", "Table", "RecordBatch")


def is_table(value: object) -> bool:
    """Recognise a data frame, an Arrow table or record batch, or a structured array."""
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None and value.ndim > 0
    return hasattr(value, "columns") and hasattr(value, "shape")


def is_column(value: object) -> bool:
    """Recognise an array of pandas, Polars or Arrow."""
    return _is_pandas(value) or is_arrow(value) or is_instance(value, "polars", "Series")


def as_arrow(value: Any) -> Any:
    """Convert a Polars series to Arrow if pyarrow is installed. Return anything else unchanged."""
    is_polars = is_instance(value, "polars", "Series") and importlib.util.find_spec("pyarrow")
    return value.to_arrow() if is_polars else value


def holds_text(value: Any) -> bool:
    """Return whether an array or a column holds plain text. It reads at most one stored row."""
    value = as_arrow(_pandas_values(value) if _is_pandas(value) else value)
    if is_arrow(value):
        return str(value.type) in ("string", "large_string", "string_view")
    dtype = numpy_dtype(value) if hasattr(value, "dtype") else None
    if is_instance(dtype, "pandas", "StringDtype"):
        return True
    if isinstance(dtype, np.dtype) and dtype.kind == "O" and value.shape:
        return any(isinstance(item, str | bytes) for item in read_rows(value, 0, 1).flat)
    return isinstance(dtype, np.dtype) and dtype.kind in "SUT"


def raw_columns(table: Any) -> dict[str, Any]:
    """Return a table's columns by name, in their own library's types."""
    if isinstance(table, np.ndarray):
        pairs = [(name, table[name]) for name in table.dtype.names or ()]
    elif is_arrow_table(table):
        pairs = list(zip(table.schema.names, table.columns, strict=True))
    elif is_instance(table, "pandas", "DataFrame"):
        pairs = list(table.items())
    else:
        pairs = [(name, as_arrow(table[name])) for name in table.columns]
    found: dict[str, object] = {}
    for label, values in pairs:
        name = str(label)
        twice = UnusableColumn(name, "is in the table twice. Drop or rename one", len(values))
        found[name] = twice if name in found else values
    return found


def convert_column(value: Any, name: str) -> np.ndarray | UnusableColumn:
    """Convert a column to NumPy, without a copy if it is contiguous, or return an `UnusableColumn`.

    Categories that are numbers give their values, and others their codes, in int32. A missing float
    is NaN. Lists of one length give a further axis.
    """
    if isinstance(value, UnusableColumn):
        return value
    if hasattr(value, "todense"):
        return UnusableColumn(name, _SPARSE, value.shape[0])
    try:
        return to_numeric(value)
    except NonNumericError as error:
        return UnusableColumn(name, str(error), len(value))


def to_numeric(value: object) -> np.ndarray:
    """Convert a column to NumPy, or raise `NonNumericError` if it is unusable."""
    value = as_arrow(value)
    convert = _from_pandas if _is_pandas(value) else _from_arrow if is_arrow(value) else _from_numpy
    return convert(value)


def integer_overflow_reason(values: np.ndarray) -> str | None:
    """Return the reason to refuse integers that JAX would wrap around, or `None`."""
    if values.dtype.kind not in "iu" or not values.size:
        return None
    narrow = np.iinfo(jax.dtypes.canonicalize_dtype(native_dtype(values)))
    if narrow.min <= int(values.min()) and int(values.max()) <= narrow.max:
        return None
    return (
        f"holds integers that do not fit {narrow.dtype}. Number them from 0, or call "
        "numpyro.enable_x64()"
    )


def missing_as_nan(value: object, found: object) -> np.ndarray | None:
    """Return floats with NaN, if a column was `found` unusable only for its missing integers."""
    if not isinstance(found, UnusableColumn) or found.reason != _MISSING:
        return None
    floats = np.asarray(value)
    return floats if floats.dtype.kind == "f" else None


def category_labels(value: Any) -> list[Any] | None:
    """Return the labels of a usable column's codes, or `None` if it converts to values."""
    value = _pandas_values(value) if _is_pandas(value) else as_arrow(value)
    if is_stored(value) and not is_column(value):
        return getattr(value, "categories", None)
    if is_instance(value, "pandas", "Categorical"):
        return None if _are_numbers(value.categories) else value.categories.tolist()
    if is_arrow(value) and is_instance(value.type, "pyarrow", "DictionaryType"):
        dictionary = _combine_chunks(value).dictionary
        return None if _are_numbers(dictionary) else dictionary.to_pylist()
    return None


def _is_pandas(value: object) -> bool:
    return is_instance(value, "pandas", "Series", "Index") or is_instance(
        value, "pandas.api.extensions", "ExtensionArray"
    )


def _unsupported(kind: object) -> NonNumericError:
    return NonNumericError(f"holds {kind}, which JAX cannot take. Cast it to floats or integers")


def _from_numpy(value: object) -> np.ndarray:
    if np.ma.is_masked(value):
        raise NonNumericError(_MASKED)
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        raise NonNumericError(_TEXT)
    if array.dtype.kind in "mM":
        raise NonNumericError(_TIMES)
    if array.dtype.kind == "O":
        return _from_objects(array)
    if issubclass(array.dtype.type, np.void):
        raise _unsupported("records")
    return array


def _from_objects(array: np.ndarray) -> np.ndarray:
    first = next((item for item in array.flat if item is not None), None)
    if isinstance(first, str | bytes):
        raise NonNumericError(_TEXT)
    try:
        values = np.array(array.tolist())
    except ValueError:
        raise NonNumericError(_RAGGED) from None
    if values.dtype.kind != "O":
        return _from_numpy(values)
    if hasattr(first, "isoformat"):
        raise NonNumericError(_TIMES)
    raise _unsupported("Python objects, or missing values among them")


def _are_numbers(categories: "pd.Index | pa.Array") -> bool:
    return isinstance(convert_column(categories, ""), np.ndarray)


def _to_list(categories: "pd.Index | pa.Array") -> list[object]:
    return categories.to_pylist() if is_arrow(categories) else categories.tolist()


def _pandas_values(value: "pd.Series") -> Any:
    """Unwrap a series into a NumPy array, an Arrow array or an extension array."""
    if isinstance(value.dtype, np.dtype):
        return np.asarray(value)
    array = getattr(value, "array", value)
    if is_instance(array.dtype, "pandas", "ArrowDtype"):
        return sys.modules["pyarrow"].array(array)
    return array


def _from_pandas(value: "pd.Series") -> np.ndarray:
    values = _pandas_values(value)
    if is_arrow(values):
        return _from_arrow(values)
    if isinstance(values, np.ndarray):
        return _from_numpy(values)
    dtype = values.dtype
    if is_instance(dtype, "pandas", "CategoricalDtype"):
        return _decode_categories(values.codes, dtype.categories)
    if is_instance(dtype, "pandas", "StringDtype"):
        raise NonNumericError(_TEXT)
    if dtype.kind in "mM" or is_instance(dtype, "pandas", "PeriodDtype"):
        raise NonNumericError(_TIMES)
    if dtype.kind not in "biuf" or not hasattr(dtype, "numpy_dtype"):
        return _from_numpy(values)
    if dtype.kind == "f":
        return values.to_numpy(dtype.numpy_dtype, na_value=np.nan)
    if values.isna().any():
        raise NonNumericError(_MISSING)
    return values.to_numpy(dtype.numpy_dtype)


def _decode_categories(codes: np.ndarray, categories: "pd.Index | pa.Array") -> np.ndarray:
    """Return numeric categories' values, or else the codes. A code of -1 is a missing value."""
    numbers, missing = convert_column(categories, ""), codes < 0
    if isinstance(numbers, UnusableColumn):
        if any(isinstance(label, Number) for label in _to_list(categories[:1])):
            raise NonNumericError(
                numbers.reason
            )  # the codes of decimals would pass for their values
        if missing.any():
            raise NonNumericError(MISSING_CATEGORY)
        return codes.astype(np.int32, copy=False)  # arithmetic on pandas' int8 would overflow
    if not missing.any():
        return numbers[codes]
    if numbers.dtype.kind != "f":
        raise NonNumericError(_MISSING)
    return np.append(numbers, numbers.dtype.type("nan"))[codes]


def _combine_chunks(array: "pa.Array | pa.ChunkedArray") -> "pa.Array":
    """Join an Arrow array's chunks. Their dictionaries are merged in order of appearance."""
    if not is_instance(array, "pyarrow", "ChunkedArray"):
        return array
    if getattr(array.type, "ordered", False) and not all(
        chunk.dictionary.equals(array.chunk(0).dictionary) for chunk in array.chunks
    ):
        raise NonNumericError(CONFLICTING_ORDERS)
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _from_arrow(array: "pa.Array | pa.ChunkedArray") -> np.ndarray:
    types, kind = sys.modules["pyarrow"].types, array.type
    if types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind):
        if array.null_count and not types.is_floating(kind):
            raise NonNumericError(_MISSING)
        return _combine_chunks(array).to_numpy(zero_copy_only=False)
    if types.is_dictionary(kind):
        return _from_dictionary(array)
    if types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind):
        return _from_lists(_combine_chunks(array))
    if is_instance(kind, "pyarrow", "FixedShapeTensorType") and not array.null_count:
        tensors = _combine_chunks(array)
        flat = _from_lists(tensors.storage)  # which refuses integers with missing values
        if kind.permutation is None or kind.permutation == sorted(kind.permutation):
            return flat.reshape(len(flat), *kind.shape)
    if types.is_temporal(kind):
        raise NonNumericError(_TIMES)
    raise NonNumericError(_TEXT) if "string" in str(kind).partition("<")[0] else _unsupported(kind)


def _from_dictionary(array: "pa.Array | pa.ChunkedArray") -> np.ndarray:
    chunks = getattr(array, "chunks", [array])
    if any(chunk.dictionary.null_count for chunk in chunks):
        raise NonNumericError("has a null among its categories. Give it a name, or drop those rows")
    array = _combine_chunks(array)
    return _decode_categories(
        array.indices.cast("int32").fill_null(-1).to_numpy(), array.dictionary
    )


def _from_lists(array: "pa.Array") -> np.ndarray:
    if array.null_count:
        raise NonNumericError(_RAGGED)
    lengths = array.value_lengths().unique().to_pylist()
    if len(lengths) > 1:
        raise NonNumericError(_RAGGED)
    if is_instance(array.type.value_type, "pyarrow", "DictionaryType"):
        raise _unsupported(array.type)
    values = _from_arrow(array.flatten())
    return values.reshape(len(array), lengths[0] if lengths else 0, *values.shape[1:])
