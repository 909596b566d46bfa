"""Encode columns of text as integer codes, and check that codes keep their meaning."""

import contextlib
import inspect
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._runtime.messages import format_names, log_message
from .._runtime.stored_arrays import buffer_key, is_stored, read_rows, take_rows
from .._runtime.types import Arguments, Model
from .columns import (
    MISSING_CATEGORY,
    NonNumericError,
    UnusableColumn,
    as_arrow,
    holds_text,
    is_arrow,
    is_column,
)

Categories: TypeAlias = Mapping[str, Sequence[Hashable]]
"""For each column, the label that each of its codes stands for."""

_PIECE_ROWS = 2**16
_MAX_DEPTH = 4

_stored_labels: dict[Hashable, list[str]] = {}
"""The categories of each stored column that is alive, which take a full read to find."""


def sorted_categories(pieces: Iterable[object], name: str) -> list[str]:
    """Return the sorted labels in the pieces of a column of text, and print them for the user."""
    labels = sorted({label for piece in pieces for label in _factorize(piece)[1]})
    log_message(
        f"{name!r} holds text, so the model gets codes, which count from 0: {format_names(labels)}."
    )
    return labels


def encode(piece: object, codes: Mapping[Hashable, int]) -> np.ndarray:
    """Return the code of each label in a piece of a column."""
    local, labels = _factorize(piece)
    found = np.array([codes.get(label, -1) for label in labels], np.int32)[local]
    if (found < 0).any():
        unknown = labels[local[found < 0][0]]
        raise NonNumericError(
            f"holds {unknown!r}, which is not among its categories. Drop those rows"
        )
    return found


def _factorize(piece: Any) -> tuple[np.ndarray, list[str]]:
    """Return codes that hold for this piece alone, and their labels."""
    if is_arrow(piece):
        if piece.null_count:
            raise NonNumericError(MISSING_CATEGORY)
        piece = piece.dictionary_encode()
        piece = piece.combine_chunks() if hasattr(piece, "chunks") else piece
        return piece.indices.to_numpy(), piece.dictionary.to_pylist()
    known: dict[str | bytes, int] = {}
    local = [known.setdefault(item, len(known)) for item in np.ravel(piece).tolist()]
    labels = [x.decode(errors="backslashreplace") if isinstance(x, bytes) else x for x in known]
    if not all(isinstance(label, str) for label in labels):
        raise NonNumericError(MISSING_CATEGORY)
    return np.array(local, np.int32).reshape(np.shape(piece)), labels


class TextColumn:
    """A column of text, read as codes. A stored column is encoded as its rows are read."""

    dtype = np.dtype(np.int32)
    chunks = None  # by this attribute `is_stored` knows a lazy array

    def __init__(self, text: Any, name: str) -> None:
        self._text = as_arrow(text)
        self.shape = (len(text),) if is_column(text) else tuple(np.shape(text))
        known = _stored_labels.get(place := buffer_key(text))
        self.categories = known or sorted_categories(self._pieces(), name)
        self._codes: dict[Hashable, int] = {
            label: code for code, label in enumerate(self.categories)
        }
        self._encoded = None
        if not is_stored(text):
            self._encoded = np.concatenate([encode(piece, self._codes) for piece in self._pieces()])
        elif known is None:
            with contextlib.suppress(TypeError):  # the column takes no weak reference
                weakref.finalize(text, _stored_labels.pop, place, None)
                _stored_labels[place] = self.categories

    def _pieces(self) -> Iterator[object]:
        for start in range(0, self.shape[0], _PIECE_ROWS):
            if is_stored(self._text):
                yield read_rows(self._text, start, start + _PIECE_ROWS)
            else:
                yield getattr(self._text, "iloc", self._text)[start : start + _PIECE_ROWS]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if self._encoded is not None:
            return self._encoded[rows]
        if isinstance(rows, slice):
            return encode(read_rows(self._text, *rows.indices(self.shape[0])[:2]), self._codes)
        return encode(take_rows(self._text, rows), self._codes)


def encode_text(column: Any, name: str) -> Any:
    """Return a `TextColumn` for a column of text, and any other column unchanged."""
    try:
        return TextColumn(column, name) if holds_text(column) else column
    except NonNumericError as error:
        return UnusableColumn(name, str(error), len(column))


def categories_in(model: Model | None, call: Arguments) -> dict[str, list[str]]:
    """Return the categories of a call's stored columns, by argument name or key."""
    given = {f"#{number}": value for number, value in enumerate(call.args)} | dict(call.kwargs)
    if model is not None:
        with contextlib.suppress(TypeError, ValueError):  # it may have no signature
            given = inspect.signature(model).bind(*call.args, **call.kwargs).arguments
    return dict(_iter_categories(given))


def _iter_categories(
    given: Mapping[str, object], depth: int = 0
) -> Iterator[tuple[str, list[str]]]:
    for name, value in given.items() if depth < _MAX_DEPTH else ():
        if isinstance(value, Mapping):
            yield from _iter_categories(value, depth + 1)
        elif isinstance(value, list | tuple) and any(map(is_stored, value[:16])):
            yield from _iter_categories({f"{name}[{n}]": x for n, x in enumerate(value)}, depth + 1)
        elif is_stored(value):
            labels = getattr(encode_text(value, name), "categories", None)
            if isinstance(labels, list):
                yield str(name), labels_as_text(labels)


def labels_as_text(labels: Iterable[object]) -> list[str]:
    """Convert labels, such as dates, to the text that a manifest holds."""
    return list(map(str, labels))


def require_same_categories(fitted: Categories, model: Model | None, call: Arguments) -> None:
    """Raise a `ValueError` if a code in the call has another label than it had in the fit."""
    for name, labels in categories_in(model, call).items() if fitted else ():
        if name in fitted and labels != list(fitted[name][: len(labels)]):
            raise ValueError(
                f"{name!r} has the categories {format_names(labels)}, but the model was fitted "
                f"with {format_names(labels_as_text(fitted[name]))}, so its codes would mean other "
                "labels. Open the new rows with open_rows(path, categories=fitted.categories), "
                "where fitted is the run or the result of fit. A label that the fit never saw has "
                "no code."
            )
