"""Remembering which run an array of draws came from.

The dict from `get_samples` cannot carry that: a subclass of dict is another pytree type. So each
array is looked up by its identity, for as long as it lives.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._chunked.model import Chunked
from .._runtime.types import Model
from .draw_array import is_lazy


@dataclasses.dataclass(frozen=True)
class Origin:
    """A run, as far as those who are handed its draws need to know it."""

    num_chains: int
    num_draws: int
    dims: Mapping[str, list[str | None]]
    absent: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The latents that have no draws, and why, as in `RunFacts.absent`."""
    latents: Sequence[str] = ()
    data: list[str] | None = None
    """Digests of the arrays that the model was given."""
    table_id: str | None = None
    part_of: str | None = None
    """For a selection, the id of the table that it is from."""
    in_float64: bool = False
    """As in `RunFacts`."""
    categories: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """As in `RunFacts`."""


_origins: dict[int, tuple[weakref.ref[Any], Origin, str]] = {}
_by_model: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
_categories: weakref.WeakKeyDictionary[Any, Mapping[str, Sequence[str]]] = (
    weakref.WeakKeyDictionary()
)


def remember(draws: Any, origin: Origin) -> Any:
    """Note the origin of every array in a pytree, and return the pytree."""
    for path, array in jax.tree.leaves_with_path(draws, is_leaf=is_lazy):
        key = id(array)
        alive = weakref.ref(array, lambda _, key=key: _origins.pop(key, None))  # type: ignore[misc]
        _origins[key] = (alive, origin, jax.tree_util.keystr(path))
    return draws


def origin_of(arrays: Iterable[Any]) -> Origin | None:
    """The origin of the first of `arrays` that has one."""
    return next((_origins[id(array)][1] for array in arrays if id(array) in _origins), None)


def site_of(array: Any) -> str | None:
    """Which of its run's sites an array is, whatever name the user has since given it."""
    return _origins[id(array)][2] if id(array) in _origins else None


def remember_model(model: Model | None, absent: Mapping[str, str], in_float64: bool) -> None:
    """Note these facts of a model's latest run, for draws that have since been sliced or copied."""
    if _is_weak_key(model := _plain(model)):
        _by_model[model] = Origin(0, 0, {}, absent, in_float64=in_float64)


def latest_of_model(model: Model | None) -> Origin | None:
    model = _plain(model)
    return _by_model.get(model) if _is_weak_key(model) else None


def remember_categories(
    categories: Mapping[str, Sequence[str]], params: Any = None, model: Model | None = None
) -> None:
    """Note the categories of a fit with its params, and as its model's latest, for copies."""
    if categories:
        arrays = [leaf for leaf in jax.tree.leaves(params) if not np.isscalar(leaf)]
        remember(arrays, Origin(0, 0, {}, categories=categories))
    if _is_weak_key(model := _plain(model)):
        _categories[model] = categories


def latest_categories(model: Model | None) -> Mapping[str, Sequence[str]]:
    model = _plain(model)
    return _categories.get(model, {}) if _is_weak_key(model) else {}


def _plain(model: Model | None) -> Model | None:
    """With chunks or without, it is one model."""
    return model.model if isinstance(model, Chunked) else model


def _is_weak_key(model: Model | None) -> bool:
    try:
        hash(weakref.ref(model))
    except TypeError:
        return False
    return True
