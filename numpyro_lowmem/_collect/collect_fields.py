"""Reading `collect_fields` into a frozen plan."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.draw_array import is_lazy
from .._pickles import stable
from .._runtime.devices import is_key, key_impl, without_keys
from .._runtime.messages import suggest
from .._runtime.types import PyTree
from .._store.schema import Field, Schema, key_name, storable
from . import moments

KEEP, DROP, MOMENTS, RECOMPUTE = "keep", "drop", "moments", "recompute"
FLOATS = ("float16", "float32", "float64")

CollectFields = Mapping[str, Any] | list[str] | tuple[str, ...] | set[str] | str | None


@stable
@dataclasses.dataclass(frozen=True)
class Rule:
    """What to do with whatever `name` matches."""

    name: str
    action: str
    listed: bool = False
    """It came from a list. A listed site selects: sites that nothing names are dropped."""

    def pattern(self) -> re.Pattern[str] | None:
        """The name as a pattern, if it is one. Only `*` is special."""
        if "*" not in self.name:
            return None
        return re.compile(".*".join(map(re.escape, self.name.split("*"))), re.DOTALL)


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


def _flatten(spec: Any, prefix: str) -> Iterator[Rule]:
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
            yield Rule(prefix + name, _action(prefix + name, value))
        elif value or isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:  # a list that selects nothing
            yield Rule(prefix + name, DROP, listed=True)


def _action(name: str, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return KEEP if value else DROP
    if isinstance(value, str) and value in (MOMENTS, RECOMPUTE):
        return value
    try:
        dtype = "" if value is None else np.dtype(value).name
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


class Accumulator(Protocol):
    """A reducer at work on one field of one lane."""

    def add(self, block: np.ndarray, start: int) -> None:
        """Take in draws from `start` on, shaped (chain, draw, *event). They come in order."""

    def saved(self) -> dict[str, np.ndarray]:
        """What a commit must hold for the work to go on from here."""


class Reducer(NamedTuple):
    """A summary that takes the same room however many draws it has seen."""

    bytes_per_element: int
    """For each chain."""
    start: Callable[[int, Field, int, Mapping[str, np.ndarray]], Accumulator]
    """Takes the field's number, the field, the lane's width, and the last commit's arrays."""


REDUCERS = {MOMENTS: Reducer(moments.BYTES_PER_ELEMENT, moments.RunningMoments)}
"""By the name that `collect_fields` and `Field.reducer` know them by."""


def reducer_of(field: Field) -> Reducer:
    return REDUCERS[field.kept_as]


def reduced_bytes(schema: Schema) -> int:
    """What the reducers hold for each chain."""
    return sum(f.size * reducer_of(f).bytes_per_element for f in schema.reduced.values())


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of a draw, as the rules see it."""

    name: str
    group: str
    value: Any
    """Anything with a shape and a dtype."""
    paths: tuple[str, ...]
    """The names that reach it, from the broadest to its own."""
    is_site: bool = True


@dataclasses.dataclass(frozen=True)
class Selection:
    """What `collect_fields` keeps of one kind of draw, and in what form."""

    schema: Schema
    kept: tuple[int, ...]
    """Which leaves of the draw become the schema's fields."""
    actions: dict[str, str]
    """What happens to each site, by name."""
    leaves: Sequence[Leaf] = ()
    """Everything that the draw holds, kept or not."""

    def pick(self, draw: Any) -> list[Any]:
        """The kept arrays. Under `jit`, whatever only the others need is never computed."""
        leaves = jax.tree.leaves(draw)
        return [without_keys(leaves[index]) for index in self.kept]


def leaves_of(
    tree: PyTree, group: str, root: str | None = None, *, is_site: bool = True, bare: str = "draws"
) -> list[Leaf]:
    """Name the leaves of a pytree that the rules know as `root`.

    A site is named for its place in the tree, or `bare` if the tree is one array. Other leaves
    keep `root` in their names.
    """
    leaves = []
    for path, value in jax.tree_util.tree_flatten_with_path(tree)[0]:
        own = [_label(key_name(entry)) for entry in path]
        parts = own if root is None else [root, *own]
        paths = tuple(".".join(parts[: n + 1]) for n in range(len(parts))) or (bare,)
        name = ".".join(own) if is_site and own else paths[-1]
        leaves.append(Leaf(name, group, value, paths, is_site))
    return leaves


def lazy_leaves(draws: Any, root: str | None = None, bare: str = "draws") -> list[Leaf]:
    """`leaves_of` for a pytree that may hold `DrawArray`s, none of which is loaded."""
    arrays, structure = jax.tree.flatten(draws, is_leaf=is_lazy)
    leaves = leaves_of(jax.tree.unflatten(structure, range(len(arrays))), "", root, bare=bare)
    return [dataclasses.replace(leaf, value=arrays[leaf.value]) for leaf in leaves]


def matches(rule: Rule, paths: Iterable[str]) -> set[str]:
    """The paths that a rule names. An exact match is tried first, as a name may hold a `*`."""
    known = set(paths)
    if rule.name in known:
        return {rule.name}
    pattern = rule.pattern()
    return set() if pattern is None else set(filter(pattern.fullmatch, known))


def unknown_name(name: str, paths: Sequence[str], argument: str = "collect_fields") -> ValueError:
    """The error for a name that matches nothing."""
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


def select(
    draw: Any, leaves: Sequence[Leaf], rules: Sequence[Rule], also_known: Sequence[str] = ()
) -> Selection:
    """Decide the fate of each leaf of `draw`. `leaves` describes them, in JAX's order.

    `also_known` are names that exist but are not collected: a rule may drop them.
    """
    actions = _decide(leaves, rules, also_known)
    kept = tuple(index for index, action in enumerate(actions) if action not in (DROP, RECOMPUTE))
    fields = tuple(_field(leaves[index], actions[index]) for index in kept)
    numbers = {index: number for number, index in enumerate(kept) if not fields[number].reducer}
    marked = jax.tree.unflatten(
        jax.tree.structure(draw), [numbers.get(index, _GONE) for index in range(len(leaves))]
    )
    left = _prune(marked)
    sites = {leaf.name: a for leaf, a in zip(leaves, actions, strict=True) if leaf.is_site}
    empty: Any = {} if isinstance(draw, dict) else None
    return Selection(Schema(fields, empty if left is _GONE else left), kept, sites, leaves)


def _decide(leaves: Sequence[Leaf], rules: Sequence[Rule], also_known: Sequence[str]) -> list[str]:
    paths = list(dict.fromkeys(path for leaf in leaves for path in leaf.paths))
    best: dict[int, tuple[tuple[bool, int, int], str]] = {}
    on_sites = []
    for order, rule in enumerate(rules):
        named = matches(rule, paths)
        if not named and not matches(rule, also_known):
            raise unknown_name(rule.name, [*paths, *also_known])
        exact = rule.name in named
        hit = [i for i, leaf in enumerate(leaves) if not named.isdisjoint(leaf.paths)]
        if rule.action in (*REDUCERS, *FLOATS):
            hit = _able(rule, hit, leaves)
        if rule.action == RECOMPUTE and not (hit and all(leaves[index].is_site for index in hit)):
            raise ValueError(
                f"Cannot recompute {rule.name!r}: only a deterministic site can be rebuilt."
            )
        for index in hit:
            depth = leaves[index].paths.index(rule.name) if exact else 0
            # An exact name beats a pattern, and a later pattern an earlier one. The name of a
            # whole subtree, such as "z", is the weakest of all.
            broad = exact and depth == 0 and len(leaves[index].paths) > 1
            rank = (exact and not broad, -1 if broad else depth, order)
            best[index] = max(best.get(index, (rank, "")), (rank, rule.action))
        if any(leaves[index].is_site for index in hit):
            on_sites.append(rule)

    if on_sites and all(rule.action == KEEP and not rule.listed for rule in on_sites):
        names = [rule.name for rule in on_sites]
        raise ValueError(
            "A dict in collect_fields keeps the sites that it does not name, so saying True of "
            f"some does nothing. To keep only those, give a list: collect_fields={names}."
        )
    selects = any(rule.listed and rule.action == KEEP for rule in on_sites)
    return [
        best[index][1] if index in best else DROP if selects and leaf.is_site else KEEP
        for index, leaf in enumerate(leaves)
    ]


def _able(rule: Rule, hit: list[int], leaves: Sequence[Leaf]) -> list[int]:
    """The leaves that a rule can apply to. A broad rule passes over the others."""

    def can(leaf: Leaf) -> bool:
        if is_key(leaf.value) or jnp.issubdtype(leaf.value.dtype, jnp.complexfloating):
            return False
        return rule.action in REDUCERS or jnp.issubdtype(leaf.value.dtype, jnp.floating)

    able = [index for index in hit if can(leaves[index])]
    if hit and not able:
        leaf = leaves[hit[0]]
        kind = "an integer" if jnp.issubdtype(leaf.value.dtype, jnp.integer) else "not a real float"
        raise ValueError(
            f"Cannot keep {leaf.paths[-1]!r} as {rule.action}: it is {kind} "
            f"({leaf.value.dtype}), and its values would change. Keep it as it is, or drop it."
        )
    return able


def _field(leaf: Leaf, action: str) -> Field:
    value, impl = leaf.value, None
    if is_key(value):
        impl = key_impl(value)
        value = jax.eval_shape(jax.random.key_data, value)
    dtype = jnp.dtype(value.dtype)
    stored: str | None = storable(dtype)
    if action in REDUCERS:
        stored = None
    elif action in FLOATS and np.dtype(action).itemsize < dtype.itemsize:
        stored = action
    return Field(leaf.name, leaf.group, tuple(value.shape), dtype.name, stored, impl)


def _label(key: Any) -> str:
    return ",".join(map(str, key)) if isinstance(key, tuple) else str(key)


_GONE: Any = object()


def pruned(skeleton: Any, kept: Collection[int]) -> Any:
    """A schema's skeleton with only these fields."""
    left = _prune(jax.tree.map(lambda number: number if number in kept else _GONE, skeleton))
    return {} if left is _GONE else left


def _prune(node: Any) -> Any:
    """Remove what is gone: from a dict with its key, and elsewhere by leaving `None`."""
    if isinstance(node, dict):
        children = {key: _prune(child) for key, child in node.items()}
        left = {key: child for key, child in children.items() if child is not _GONE}
        if node and not left:
            return _GONE
        same = node.copy()
        same.clear()
        same.update(left)
        return same
    if node is _GONE or isinstance(node, int):
        return node
    return jax.tree.map(
        lambda child: None if (kept := _prune(child)) is _GONE else kept,
        node,
        is_leaf=lambda child: child is not node,
    )


Sites = str | Iterable[str] | None


def choose_sites(sites: Sites, known: Mapping[Any, Collection[str]]) -> list[Any]:
    """The keys of `known` that are asked for, in its order. Its values are each one's names."""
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
        if not (found := matches(Rule(name[is_dropped:], KEEP), paths)):
            raise unknown_name(name[is_dropped:], paths, "sites")
        (unwanted if is_dropped else wanted).update(found)
    if unwanted and not wanted:
        wanted = set(paths)
    chosen = [key for key, own in known.items() if wanted & {*own} and not unwanted & {*own}]
    if not chosen:
        raise ValueError(f"sites={sites!r} selects no site. Name one, or leave it out for all.")
    return chosen
