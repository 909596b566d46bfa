"""A registry of which run each array of draws came from.

The dict from `get_samples` cannot carry that: a subclass of dict is another pytree type. So each
array is looked up by its identity, for as long as it lives.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from .._chunked.model import Chunked
from .._runtime.types import Model, PyTree
from .draw_array import is_draw_array


@dataclasses.dataclass(frozen=True)
class Origin:
    """The facts about a run that functions which are given its draws need."""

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


_origins: dict[int, tuple[weakref.ref[object], Origin, str]] = {}
_by_model: weakref.WeakKeyDictionary[Model, Origin] = weakref.WeakKeyDictionary()
_categories: weakref.WeakKeyDictionary[Model, Mapping[str, Sequence[str]]] = (
    weakref.WeakKeyDictionary()
)


def record_origin(draws: PyTree, origin: Origin) -> PyTree:
    """Record the origin of every array in a pytree, and return the pytree."""
    for path, array in jax.tree.leaves_with_path(draws, is_leaf=is_draw_array):
        key = id(array)
        alive = weakref.ref(array, lambda _, key=key: _origins.pop(key, None))  # type: ignore[misc]
        _origins[key] = (alive, origin, jax.tree_util.keystr(path))
    return draws


def origin_of(arrays: Iterable[object]) -> Origin | None:
    """Return the origin of the first of `arrays` that has one."""
    return next((_origins[id(array)][1] for array in arrays if id(array) in _origins), None)


def site_of(array: object) -> str | None:
    """Return the site that an array holds, whatever name the user has since given it."""
    return _origins[id(array)][2] if id(array) in _origins else None


def record_model_facts(model: Model | None, absent: Mapping[str, str], in_float64: bool) -> None:
    """Record facts of a model's latest run, for draws that have since been sliced or copied."""
    if (key := _registry_key(model)) is not None:
        _by_model[key] = Origin(0, 0, {}, absent, in_float64=in_float64)


def latest_model_facts(model: Model | None) -> Origin | None:
    """Return the facts that `record_model_facts` last recorded for a model."""
    return None if (key := _registry_key(model)) is None else _by_model.get(key)


def record_categories(
    categories: Mapping[str, Sequence[str]], params: PyTree = None, model: Model | None = None
) -> None:
    """Record a fit's categories for its params, and for its model in case they are copied."""
    if categories:
        arrays = [leaf for leaf in jax.tree.leaves(params) if not np.isscalar(leaf)]
        record_origin(arrays, Origin(0, 0, {}, categories=categories))
    if (key := _registry_key(model)) is not None:
        _categories[key] = categories


def latest_categories(model: Model | None) -> Mapping[str, Sequence[str]]:
    """Return the categories of a model's latest fit."""
    return {} if (key := _registry_key(model)) is None else _categories.get(key, {})


def _registry_key(model: Model | None) -> Model | None:
    """Return the model without its chunking, or `None` if it cannot be a weak key."""
    model = model.model if isinstance(model, Chunked) else model
    try:
        hash(weakref.ref(model))
    except TypeError:
        return None
    return model
