"""Turning a kernel's state into a draw: `extra_fields`, `collect_fields` and post-processing."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._collect.collect_fields import (
    DROP,
    Rule,
    Selection,
    matching_paths,
    name_leaves,
    select_fields,
    unknown_name_error,
)
from .._runtime.types import KernelState, Position, PyTree
from .._store.schema import Schema, children
from .kernels import Kernel, PostprocessFn

STATISTICS = ("accept_prob", "adapt_state.step_size", "energy", "num_steps", "potential_energy")
"""The cheap fields of a state that ArviZ's checks use."""

_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Fields:
    """The fields of the kernel's state that a call collects, and the rules for them."""

    sample_field: str
    names: tuple[str, ...]
    """The other fields of the state, with their stock meaning."""
    removed: tuple[str, ...]
    """Sites that are dropped the stock way, with "~z.site" in `extra_fields`."""
    rules: tuple[Rule, ...]
    statistics: tuple[str, ...] = ()
    """The `names` that the user did not ask for, which are kept only for diagnostics."""

    @classmethod
    def of(cls, kernel: Kernel, extra_fields: Sequence[str], rules: tuple[Rule, ...]) -> "Fields":
        if not isinstance(extra_fields, tuple | list):
            raise TypeError(
                f"extra_fields must be a tuple or a list of names, not {extra_fields!r}. For one "
                'name, write ("name",).'
            )
        field = kernel.sample_field
        requested = dict.fromkeys((*kernel.default_fields, *extra_fields))
        removed = tuple(name[1:] for name in requested if name.startswith(f"~{field}."))
        names = tuple(name for name in requested if name != field and name[1:] not in removed)
        return cls(field, names, removed, rules)

    def resolve(self, state: KernelState) -> "Fields":
        """Check the names against a state, and add the fields that `collect_fields` asks for."""
        paths = list(_paths(state))
        for name in self.names:
            if _look_up(state, name) is _ABSENT:
                raise unknown_name_error(name, [path for path, _ in paths], "extra_fields")
        non_sites = {path: is_leaf for path, is_leaf in paths if not self._is_site(path)}
        names = dict.fromkeys(self.names)
        for rule in self.rules:
            if rule.action == DROP or self._is_site(rule.name):
                continue
            if rule.pattern() is None or rule.name in non_sites:
                found = [rule.name] if _look_up(state, rule.name) is not _ABSENT else []
            elif rule.name.startswith("*.") or rule.name == "*":
                found = []  # it applies to the collected fields, not to the whole state
            else:
                found = sorted(path for path in matching_paths(rule, non_sites) if non_sites[path])
            for name in found:
                if not any(name.startswith(f"{other}.") for other in names):
                    names[name] = None
        return dataclasses.replace(self, names=tuple(names))

    def with_statistics(self, names: Sequence[str], state: KernelState, chains: int) -> "Fields":
        """Add the `names` that are a scalar for each chain, unless collected or dropped already."""
        dropped = {
            name for r in self.rules if r.action == DROP for name in matching_paths(r, names)
        }
        added = tuple(
            name
            for name in names
            if isinstance(value := _look_up(state, name), jax.Array | np.ndarray | float | int)
            and list(jnp.shape(value)) in ([], [chains])
            and not any(f"{name}.".startswith(f"{other}.") for other in self.names)
            and not (name in dropped or self._is_site(name))
        )
        return dataclasses.replace(self, names=self.names + added, statistics=added)

    def draw(self, state: KernelState, postprocess: PostprocessFn, batch: int | None) -> PyTree:
        """Return all the fields that could be collected. With `batch`, each has a chain axis."""
        position = _look_up(state, self.sample_field)
        draw = {name: _look_up(state, name) for name in self.names}
        if batch is not None:
            postprocess = jax.vmap(postprocess, axis_size=batch)
            draw = jax.tree.map(lambda leaf: _per_chain(leaf, batch), draw)
        return jax.tree.map(jnp.asarray, {**draw, self.sample_field: postprocess(position)})

    def select(self, draw: PyTree, state: KernelState, prefix: str) -> Selection:
        """Apply the rules to the shapes of one chain's draw."""
        leaves = []
        for name in sorted(draw):
            is_site = name == self.sample_field
            group = prefix + ("posterior" if is_site else "sample_stats")
            own = name_leaves(draw[name], group, name, is_site=is_site)
            if not is_site and (self._is_site(name) or name in self.statistics):
                # No rule reaches these. "z.a" is the site, and not its unconstrained value.
                own = [dataclasses.replace(leaf, paths=()) for leaf in own]
            leaves.extend(own)
        sites = [path for leaf in leaves if leaf.is_site for path in leaf.paths]
        for name in self.removed:
            if name not in sites:
                raise unknown_name_error(name, list(dict.fromkeys(sites)), "extra_fields")
        rules = (*self.rules, *(Rule(name, DROP) for name in self.removed))
        known = [path for path, _ in _paths(state) if not self._is_site(path)]
        selection = select_fields(draw, leaves, rules, known)
        skeleton = {self.sample_field: {}, **selection.schema.skeleton}
        return dataclasses.replace(selection, schema=Schema(selection.schema.fields, skeleton))

    def position(self, state: KernelState) -> Position:
        """Return the unconstrained sample in a state."""
        return _look_up(state, self.sample_field)

    def _is_site(self, path: str) -> bool:
        return path == self.sample_field or path.startswith(f"{self.sample_field}.")


def _look_up(node: PyTree, path: str) -> PyTree:
    """Follow a path through items and attributes. Items come first, and may have dots in them."""
    if isinstance(node, Mapping):
        for key in sorted((k for k in node if isinstance(k, str)), key=len, reverse=True):
            if path == key:
                return node[key]
            if path.startswith(f"{key}."):
                found = _look_up(node[key], path[len(key) + 1 :])
                if found is not _ABSENT:
                    return found
    head, dot, rest = path.partition(".")
    if isinstance(node, list | tuple) and head.isdecimal():
        child = node[int(head)] if int(head) < len(node) else _ABSENT
    else:
        child = getattr(node, head, _ABSENT)
    if child is _ABSENT or (callable(child) and children(child) is None):
        return _ABSENT
    return _look_up(child, rest) if dot else child


def _paths(node: PyTree, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Yield every path into a state, and whether its value should be collected whole."""
    for key, child in children(node) or ():
        below = children(child)
        is_whole = below is None or not all(isinstance(name, str | int) for name, _ in below)
        yield f"{prefix}{key}", is_whole
        if not is_whole:
            yield from _paths(child, f"{prefix}{key}.")


def _per_chain(leaf: ArrayLike, batch: int) -> ArrayLike:
    """Broadcast a field that the chains of an ensemble share to a row for each."""
    shape = jnp.shape(leaf)
    return leaf if shape[:1] == (batch,) else jnp.broadcast_to(leaf, (batch, *shape))
