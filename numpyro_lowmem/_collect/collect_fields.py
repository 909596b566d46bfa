"""Parsing `collect_fields` and `sites=`, and matching their names against the leaves of a draw."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from .._arrays.draw_array import is_draw_array
from .._pickles import stable
from .._runtime.devices import is_key, key_impl, without_keys
from .._runtime.messages import suggest
from .._runtime.types import PyTree
from .._store.schema import Field, Schema, key_name, storable
from . import moments

KEEP, DROP, MOMENTS, RECOMPUTE = "keep", "drop", "moments", "recompute"
FLOATS = ("float16", "float32", "float64")

"""The actions that keep a summary of a site in place of its draws."""
_DROPPED = object()

CollectFields = Mapping[str, object] | list[str] | tuple[str, ...] | set[str] | str | None
Sites = str | Iterable[str] | None
Key = TypeVar("Key")


@stable
@dataclasses.dataclass(frozen=True)
class Rule:
    """One entry of `collect_fields`: the action for every leaf that `name` matches."""

    name: str
    action: str
    listed: bool = False
    """Whether it came from a list. If a list names a site, the unnamed sites are dropped."""

    def pattern(self) -> re.Pattern[str] | None:
        """Compile the name as a pattern, or return `None` if it has no `*`, the only wildcard."""
        if "*" not in self.name:
            return None
        return re.compile(".*".join(map(re.escape, self.name.split("*"))), re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of a draw, with the names by which a rule can match it."""

    name: str
    group: str
    value: Any
    """The leaf itself: an array or its shape, a `DrawArray`, or a field's number in a skeleton."""
    paths: tuple[str, ...]
    """The names that match it, from the root's to its own, as in `("z", "z.mu")`."""
    is_site: bool = True


@dataclasses.dataclass(frozen=True)
class Selection:
    """The leaves of a draw that `collect_fields` keeps, and the form in which they are kept."""

    schema: Schema
    kept: tuple[int, ...]
    """The indices of the leaves that become the schema's fields."""
    actions: dict[str, str]
    """The action for each site, by name."""
    leaves: Sequence[Leaf] = ()
    """All the leaves of the draw, kept or not."""

    def pick(self, draw: PyTree) -> list[jax.Array]:
        """Return the kept arrays. Under `jit`, the dropped ones are never computed."""
        leaves = jax.tree.leaves(draw)
        return [without_keys(leaves[index]) for index in self.kept]


def parse_rules(collect_fields: CollectFields, can_recompute: bool = False) -> tuple[Rule, ...]:
    """Flatten every spelling of `collect_fields` into rules, in the order given."""
    if collect_fields is None:
        return ()
    names = [collect_fields] if isinstance(collect_fields, str) else collect_fields
    if not isinstance(names, Mapping | list | tuple | set | frozenset):
        raise TypeError(
            f"collect_fields must be a list of names or a dict of rules, not {collect_fields!r}."
        )
    rules = tuple(_flatten(names, ""))
    if not can_recompute and any(rule.action == RECOMPUTE for rule in rules):
        raise ValueError(
            '"recompute" rebuilds a site from the latents of a run, so only LowMemMCMC takes it. '
            "Keep the site, or drop it with False."
        )
    return rules


def name_leaves(
    tree: PyTree, group: str, root: str | None = None, *, is_site: bool = True, bare: str = "draws"
) -> list[Leaf]:
    """Name the leaves of a pytree, which the rules refer to as `root`.

    A site is named for its place in the tree, or `bare` if the tree is one array. Other leaves
    keep `root` in their names.
    """
    leaves = []
    for path, value in jax.tree_util.tree_flatten_with_path(tree)[0]:
        own = [_format_key(key_name(entry)) for entry in path]
        parts = own if root is None else [root, *own]
        paths = tuple(".".join(parts[: n + 1]) for n in range(len(parts))) or (bare,)
        name = ".".join(own) if is_site and own else paths[-1]
        leaves.append(Leaf(name, group, value, paths, is_site))
    return leaves


def name_lazy_leaves(draws: PyTree, root: str | None = None, bare: str = "draws") -> list[Leaf]:
    """Name the leaves of a pytree that may hold `DrawArray`s, without loading them."""
    arrays, structure = jax.tree.flatten(draws, is_leaf=is_draw_array)
    leaves = name_leaves(jax.tree.unflatten(structure, range(len(arrays))), "", root, bare=bare)
    return [dataclasses.replace(leaf, value=arrays[leaf.value]) for leaf in leaves]


def matching_paths(rule: Rule, paths: Iterable[str]) -> set[str]:
    """Return the paths that a rule matches. An exact match wins, as a name may hold a `*`."""
    known = set(paths)
    if rule.name in known:
        return {rule.name}
    pattern = rule.pattern()
    return set() if pattern is None else set(filter(pattern.fullmatch, known))


def unknown_name_error(
    name: str, paths: Sequence[str], argument: str = "collect_fields"
) -> ValueError:
    """Build the error for a name that matches nothing, with a suggestion."""
    pattern = Rule(name, KEEP).pattern()
    # The usual slips are to leave out "z.", and to put it in where there is no state.
    for path in paths:
        head, _, tail = path.partition(".")
        if tail == name or (pattern and pattern.fullmatch(tail)):
            hint = f"Did you mean {f'{head}.{name}'!r}?"
            break
        if name.partition(".")[2] == path and name.startswith("z."):
            hint = f"Did you mean {path!r}?"
            break
    else:
        hint = suggest(name, paths)
    return ValueError(f"No site or field matches {name!r} in {argument}. {hint}")


def select_fields(
    draw: PyTree, leaves: Sequence[Leaf], rules: Sequence[Rule], also_known: Sequence[str] = ()
) -> Selection:
    """Apply the rules to `draw`, whose `leaves` are given in JAX's order.

    `also_known` are names that exist but are not collected: a rule may drop them.
    """
    actions = _resolve_actions(leaves, rules, also_known)
    kept = tuple(index for index, action in enumerate(actions) if action not in (DROP, RECOMPUTE))
    fields = tuple(_make_field(leaves[index], actions[index]) for index in kept)
    numbers = {index: number for number, index in enumerate(kept) if not fields[number].reducer}
    marked = jax.tree.unflatten(
        jax.tree.structure(draw), [numbers.get(index, _DROPPED) for index in range(len(leaves))]
    )
    remaining = _prune(marked)
    sites = {leaf.name: a for leaf, a in zip(leaves, actions, strict=True) if leaf.is_site}
    empty: PyTree = {} if isinstance(draw, dict) else None
    return Selection(
        Schema(fields, empty if remaining is _DROPPED else remaining), kept, sites, leaves
    )


def pruned(skeleton: PyTree, kept: Collection[int]) -> PyTree:
    """Return a schema's skeleton with only the fields numbered in `kept`."""
    remaining = _prune(
        jax.tree.map(lambda number: number if number in kept else _DROPPED, skeleton)
    )
    return {} if remaining is _DROPPED else remaining


def choose_sites(sites: Sites, known: Mapping[Key, Collection[str]]) -> list[Key]:
    """Return the keys of `known` that `sites` selects. `known` maps each key to its names."""
    if sites is None:
        return list(known)
    asked = [sites] if isinstance(sites, str) else list(sites)
    if not all(isinstance(name, str) for name in asked):
        raise TypeError(f"sites must be names or patterns, as in ['mu', 'beta_*'], not {sites!r}.")
    paths = list(dict.fromkeys(path for names in known.values() for path in names))
    wanted: set[str] = set()
    unwanted: set[str] = set()
    for name in asked:
        is_dropped = name.startswith("~") and name not in paths
        if not (found := matching_paths(Rule(name[is_dropped:], KEEP), paths)):
            raise unknown_name_error(name[is_dropped:], paths, "sites")
        (unwanted if is_dropped else wanted).update(found)
    if unwanted and not wanted:
        wanted = set(paths)
    chosen = [key for key, own in known.items() if wanted & {*own} and not unwanted & {*own}]
    if not chosen:
        raise ValueError(f"sites={sites!r} selects no site. Name one, or leave it out for all.")
    return chosen


def moments_bytes(schema: Schema) -> int:
    """Return the size of one chain's running moments."""
    return moments.BYTES_PER_ELEMENT * sum(field.size for field in schema.reduced.values())


def _resolve_actions(
    leaves: Sequence[Leaf], rules: Sequence[Rule], also_known: Sequence[str]
) -> list[str]:
    """Return the action for each leaf, from the most specific rule that matches it."""
    paths = list(dict.fromkeys(path for leaf in leaves for path in leaf.paths))
    best: dict[int, tuple[tuple[bool, int, int], str]] = {}
    site_rules = []
    for order, rule in enumerate(rules):
        named = matching_paths(rule, paths)
        if not named and not matching_paths(rule, also_known):
            raise unknown_name_error(rule.name, [*paths, *also_known])
        exact = rule.name in named
        matched = [i for i, leaf in enumerate(leaves) if not named.isdisjoint(leaf.paths)]
        if rule.action in (MOMENTS, *FLOATS):
            matched = _applicable(rule, matched, leaves)
        if rule.action == RECOMPUTE and not (
            matched and all(leaves[index].is_site for index in matched)
        ):
            raise ValueError(
                f"Cannot recompute {rule.name!r}: only a deterministic site can be rebuilt."
            )
        for index in matched:
            depth = leaves[index].paths.index(rule.name) if exact else 0
            # An exact name beats a pattern, and a later pattern an earlier one. The name of a
            # whole subtree, such as "z", is the weakest of all.
            broad = exact and depth == 0 and len(leaves[index].paths) > 1
            rank = (exact and not broad, -1 if broad else depth, order)
            best[index] = max(best.get(index, (rank, "")), (rank, rule.action))
        if any(leaves[index].is_site for index in matched):
            site_rules.append(rule)

    if site_rules and all(rule.action == KEEP and not rule.listed for rule in site_rules):
        names = [rule.name for rule in site_rules]
        raise ValueError(
            "A dict in collect_fields keeps the sites that it does not name, so saying True of "
            f"some does nothing. To keep only those, give a list: collect_fields={names}."
        )
    selects = any(rule.listed and rule.action == KEEP for rule in site_rules)
    return [
        best[index][1] if index in best else DROP if selects and leaf.is_site else KEEP
        for index, leaf in enumerate(leaves)
    ]


def _applicable(rule: Rule, matched: list[int], leaves: Sequence[Leaf]) -> list[int]:
    """Keep the matched leaves whose dtype allows the rule's action. Raise if there are none."""

    def is_applicable(leaf: Leaf) -> bool:
        if is_key(leaf.value) or jnp.issubdtype(leaf.value.dtype, jnp.complexfloating):
            return False
        return rule.action == MOMENTS or jnp.issubdtype(leaf.value.dtype, jnp.floating)

    applicable = [index for index in matched if is_applicable(leaves[index])]
    if matched and not applicable:
        leaf = leaves[matched[0]]
        kind = "an integer" if jnp.issubdtype(leaf.value.dtype, jnp.integer) else "not a real float"
        raise ValueError(
            f"Cannot keep {leaf.paths[-1]!r} as {rule.action}: it is {kind} "
            f"({leaf.value.dtype}), and its values would change. Keep it as it is, or drop it."
        )
    return applicable


def _make_field(leaf: Leaf, action: str) -> Field:
    value, impl = leaf.value, None
    if is_key(value):
        impl = key_impl(value)
        value = jax.eval_shape(jax.random.key_data, value)
    dtype = jnp.dtype(value.dtype)
    stored: str | None = storable(dtype)
    if action == MOMENTS:
        stored = None
    elif action in FLOATS and np.dtype(action).itemsize < dtype.itemsize:
        stored = action
    return Field(leaf.name, leaf.group, tuple(value.shape), dtype.name, stored, impl)


def _flatten(spec: Collection[str], prefix: str) -> Iterator[Rule]:
    for name in sorted(spec, key=str) if isinstance(spec, set | frozenset) else spec:
        if not isinstance(name, str):
            raise TypeError(
                f"Names in collect_fields must be text, not {name!r}. To give rules, make "
                'collect_fields a dict, as in {"z.a": "float16"}.'
            )
        if not isinstance(spec, Mapping):
            action = DROP if name.startswith("~") else KEEP
            yield Rule(prefix + name.removeprefix("~"), action, listed=True)
        elif not isinstance(value := spec[name], Mapping | list | tuple | set | frozenset):
            yield Rule(prefix + name, _parse_action(prefix + name, value))
        elif value or isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:  # a list that selects nothing
            yield Rule(prefix + name, DROP, listed=True)


def _parse_action(name: str, value: object) -> str:
    """Translate one value of a `collect_fields` dict into an action."""
    if isinstance(value, bool | np.bool_):
        return KEEP if value else DROP
    if isinstance(value, str) and value in (MOMENTS, RECOMPUTE):
        return value
    try:
        dtype = "" if value is None else np.dtype(cast(DTypeLike, value)).name
    except (TypeError, ValueError):
        dtype = ""
    if dtype in FLOATS:
        return dtype
    if dtype == "bfloat16":
        hint = "Zarr readers cannot open bfloat16."
    else:
        hint = suggest(str(value), (MOMENTS, RECOMPUTE, *FLOATS[:2]))
    raise ValueError(
        f"Unknown rule {value!r} for {name!r} in collect_fields. {hint} A rule is True, False, "
        f'"moments", "recompute", "float16" or "float32"; to select sites, give a list.'
    )


def _format_key(key: object) -> str:
    return ",".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _prune(node: PyTree) -> PyTree:
    """Remove the dropped leaves: from a dict with their keys, and elsewhere by leaving `None`."""
    if isinstance(node, dict):
        children = {key: _prune(child) for key, child in node.items()}
        remaining = {key: child for key, child in children.items() if child is not _DROPPED}
        if node and not remaining:
            return _DROPPED
        result = node.copy()
        result.clear()
        result.update(remaining)
        return result
    if node is _DROPPED or isinstance(node, int):
        return node
    return jax.tree.map(
        lambda child: None if (kept := _prune(child)) is _DROPPED else kept,
        node,
        is_leaf=lambda child: child is not node,
    )
