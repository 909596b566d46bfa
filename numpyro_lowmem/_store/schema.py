"""What one draw holds: its arrays, and the tree that they form."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._pickles import stable


@stable
@dataclasses.dataclass(frozen=True)
class Field:
    """One array of a draw: a site, or a statistic of the sampler."""

    name: str
    group: str
    shape: tuple[int, ...]
    dtype: str
    """The dtype that it is computed in and read back as."""
    stored: str | None
    """The dtype that it is kept in, or `None` if its draws go to a reducer instead."""
    key_impl: str | None = None
    """Set if the integers are typed random keys of this implementation."""
    widened_from: str | None = None
    """The narrow dtype that it overflowed. The draws before that are rounded to it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of one draw as it is computed."""
        return self.size * jnp.dtype(self.dtype).itemsize

    @property
    def stored_nbytes(self) -> int:
        """The size of one draw as it is kept."""
        return self.size * np.dtype(self.stored).itemsize if self.stored else 0

    @property
    def reducer(self) -> str | None:
        """The name of what is kept in place of its draws. Format 1 knows only one."""
        return "moments" if self.stored is None else None

    @property
    def kept_as(self) -> str:
        """The stored dtype, or the reducer's name."""
        return str(self.reducer or self.stored)

    @property
    def narrowed(self) -> bool:
        return not self.reducer and self.stored_nbytes < self.nbytes

    def widened(self) -> "Field":
        return dataclasses.replace(self, stored=storable(self.dtype), widened_from=self.stored)


@stable
@dataclasses.dataclass(frozen=True)
class Schema:
    """The fields of a draw, and the pytree that a reader gets, with field numbers as leaves."""

    fields: tuple[Field, ...]
    skeleton: Any

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    @property
    def stored_nbytes(self) -> int:
        return sum(field.stored_nbytes for field in self.fields)

    @property
    def drawn(self) -> dict[int, Field]:
        """The fields whose draws are kept, by number."""
        return {number: field for number, field in enumerate(self.fields) if not field.reducer}

    @property
    def reduced(self) -> dict[int, Field]:
        """The fields whose draws go to a reducer, by number."""
        return {number: field for number, field in enumerate(self.fields) if field.reducer}


def storable(dtype: Any) -> str:
    """The dtype that keeps `dtype` without loss and that every Zarr reader knows.

    One bfloat16 array makes a whole tree unreadable to zarr-python.
    """
    own = jnp.dtype(dtype)
    if own.kind in "biufc" and own.type.__module__ == "numpy":
        return own.name
    if jnp.issubdtype(own, jnp.number):
        return "float32" if jnp.issubdtype(own, jnp.floating) else "int8"
    raise TypeError(f"Cannot collect values of dtype {own}. Only numbers and booleans are stored.")


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """A pytree node's children with their keys, or `None` for a leaf."""
    if isinstance(node, dict):
        return list(node.items())
    pairs, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
    if len(pairs) == 1 and not pairs[0][0]:
        return None
    return [(key_name(path[0]), child) for path, child in pairs]


def key_name(entry: Any) -> Any:
    """The dict key, attribute name or position in one step of a JAX key path."""
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def skeleton_to_json(node: Any) -> Any:
    """Describe a skeleton in plain data. A class of the user's becomes a dict of its fields."""
    if node is None or isinstance(node, int):
        return node
    pairs = children(node) or []
    if type(node) in (list, tuple):
        return {type(node).__name__: [skeleton_to_json(child) for _, child in pairs]}
    return {"dict": [[_key_to_json(key), skeleton_to_json(child)] for key, child in pairs]}


def skeleton_from_json(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    if "dict" in data:
        return {_key_from_json(key): skeleton_from_json(child) for key, child in data["dict"]}
    if "list" in data:
        return [skeleton_from_json(child) for child in data["list"]]
    return tuple(skeleton_from_json(child) for child in data["tuple"])


def _key_to_json(key: Any) -> Any:
    if isinstance(key, tuple):
        return [_key_to_json(part) for part in key]
    return key if isinstance(key, str | int | float) else str(key)


def _key_from_json(key: Any) -> Any:
    return tuple(map(_key_from_json, key)) if isinstance(key, list) else key
