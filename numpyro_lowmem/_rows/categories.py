"""Codes for columns of text, and telling whether two sets of codes mean the same."""

import contextlib
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._runtime.columns import (
    NO_CATEGORY,
    NotNumbers,
    Unusable,
    as_arrow,
    holds_text,
    is_arrow,
    is_column,
)
from .._runtime.messages import listing, say
from .._runtime.stored_arrays import is_stored, place_of, read, take
from .._runtime.types import Arguments, Model

Categories = Mapping[str, Sequence[Any]]
"""For each column, the label that each of its codes stands for."""

_PIECE_ROWS = 2**16
_DEEPEST = 4

_stored_labels: dict[tuple[Any, ...], list[str]] = {}


def sorted_categories(pieces: Iterable[Any], name: str) -> list[str]:
    """The labels in the pieces of a column of text, in sorted order. One line lists them."""
    labels = sorted({label for piece in pieces for label in _factorized(piece)[1]})
    say(f"{name!r} holds text, so the model gets codes, which count from 0: {listing(labels)}.")
    return labels


def encoded(piece: Any, codes: Mapping[Any, int]) -> np.ndarray:
    """The code of each label in a piece of a column."""
    own, labels = _factorized(piece)
    found = np.array([codes.get(label, -1) for label in labels], np.int32)[own]
    if (found < 0).any():
        unknown = labels[own[found < 0][0]]
        raise NotNumbers(f"holds {unknown!r}, which is not among its categories. Drop those rows")
    return found


def _factorized(piece: Any) -> tuple[np.ndarray, list[Any]]:
    """Codes that hold for this piece alone, and their labels."""
    if is_arrow(piece):
        if piece.null_count:
            raise NotNumbers(NO_CATEGORY)
        piece = piece.dictionary_encode()
        piece = piece.combine_chunks() if hasattr(piece, "chunks") else piece
        return piece.indices.to_numpy(), piece.dictionary.to_pylist()
    known: dict[Any, int] = {}
    own = [known.setdefault(item, len(known)) for item in np.ravel(piece).tolist()]
    labels = [x.decode(errors="backslashreplace") if isinstance(x, bytes) else x for x in known]
    if not all(isinstance(label, str) for label in labels):
        raise NotNumbers(NO_CATEGORY)
    return np.array(own, np.int32).reshape(np.shape(piece)), labels


class TextColumn:
    """The codes of a column of text. Those of a stored one are found as its rows are read."""

    dtype, chunks = np.dtype(np.int32), None

    def __init__(self, text: Any, name: str) -> None:
        self._text = as_arrow(text)
        self.shape = (len(text),) if is_column(text) else tuple(np.shape(text))
        known = _stored_labels.get(place := place_of(text))
        self.categories = known or sorted_categories(self._pieces(), name)
        self._codes = {label: code for code, label in enumerate(self.categories)}
        self._held = None
        if not is_stored(text):
            self._held = np.concatenate([encoded(piece, self._codes) for piece in self._pieces()])
        elif known is None:
            with contextlib.suppress(TypeError):  # it takes no weak reference
                weakref.finalize(text, _stored_labels.pop, place, None)
                _stored_labels[place] = self.categories

    def _pieces(self) -> Iterator[Any]:
        for start in range(0, self.shape[0], _PIECE_ROWS):
            if is_stored(self._text):
                yield read(self._text, start, start + _PIECE_ROWS)
            else:
                yield getattr(self._text, "iloc", self._text)[start : start + _PIECE_ROWS]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if self._held is not None:
            return self._held[rows]
        if isinstance(rows, slice):
            return encoded(read(self._text, *rows.indices(self.shape[0])[:2]), self._codes)
        return encoded(take(self._text, rows), self._codes)


def with_codes(column: Any, name: str) -> Any:
    """A column as the model is to get it: codes for text, and otherwise itself.

    The labels of a stored one are read only once, for as long as it lives.
    """
    try:
        return TextColumn(column, name) if holds_text(column) else column
    except NotNumbers as error:
        return Unusable(name, str(error), len(column))


def categories_in(model: Model | None, call: Arguments) -> dict[str, list[Any]]:
    """The categories of a call's coded columns, each under its argument's name or its key."""
    given = {f"#{number}": value for number, value in enumerate(call.args)} | dict(call.kwargs)
    with contextlib.suppress(TypeError, ValueError):  # there may be no signature to name them by
        given = inspect.signature(model).bind(*call.args, **call.kwargs).arguments  # type: ignore[arg-type]
    return dict(_coded(given))


def _coded(given: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, list[Any]]]:
    for name, value in given.items() if depth < _DEEPEST else ():
        if isinstance(value, Mapping):
            yield from _coded(value, depth + 1)
        elif isinstance(value, list | tuple) and any(map(is_stored, value[:16])):
            yield from _coded({f"{name}[{n}]": x for n, x in enumerate(value)}, depth + 1)
        elif is_stored(value):
            labels = getattr(with_codes(value, name), "categories", None)
            if isinstance(labels, list):
                yield str(name), storable(labels)


def storable(labels: Iterable[Any]) -> list[Any]:
    """Labels as a manifest holds them: dates and the like become text."""
    return list(map(str, labels))


def require_same_categories(fitted: Categories, model: Model | None, call: Arguments) -> None:
    """Raise a `ValueError` if a code in the call has another label than it had in the fit."""
    for name, labels in categories_in(model, call).items() if fitted else ():
        if name in fitted and labels != list(fitted[name][: len(labels)]):
            raise ValueError(
                f"{name!r} has the categories {listing(labels)}, but the model was fitted with "
                f"{listing(fitted[name])}, so its codes would mean other labels. Open the new rows "
                "with open_rows(path, categories=fitted.categories), where fitted is the run or "
                "the result of fit. A label that the fit never saw has no code."
            )
