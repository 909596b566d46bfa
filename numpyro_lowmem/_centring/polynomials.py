"""Following a latent through a traced program, for as long as its values are polynomials in it.

That finds two things that no site shows. A *view* is the `mu + tau * z` in which the likelihood
sees a non-centred latent. A *Gaussian term* is the prior of a latent of a `potential_fn`.

Both only say where a map is likely to help. A wrong one would cost time, and could bias no draw.
"""

import dataclasses
import enum
from collections.abc import Callable, Set
from typing import TypeAlias

import jax.numpy as jnp
from jax.typing import ArrayLike

from .._tiling.graph import Node, Value
from .latent_graph import KEEP_ORDER, LatentGraph, Part, Read, keeps_order, size_of

Coefficients: TypeAlias = tuple[ArrayLike, ...]
"""From the constant upwards. Each is a scalar, or flat with an entry for each element."""

_COPIES = {"broadcast_in_dim", "gather", "reshape", "rev", "slice", "transpose"}
_SUMS = {"concatenate", "dot_general", "reduce_sum", "stack"}
_ARITHMETIC = {"add", "add_any", "div", "mul", "sub"}


class Arrangement(enum.IntEnum):
    """How the elements of a value follow from those of the polynomial."""

    SAME = enum.auto()
    COPIED = enum.auto()
    """Each is one of them, as after indexing by group. Only a scalar can then act on all alike."""
    SUMMED = enum.auto()
    """Each is a weighted sum of them. Only a scalar factor can then act on all alike."""


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """An elementwise polynomial in one part of the latents, whose coefficients depend on others."""

    degree: int = 1
    coefficients: Callable[[Read], Coefficients] = lambda read: (0.0, 1.0)
    arrangement: Arrangement = Arrangement.SAME
    parents: frozenset[Part] = frozenset()
    """The parts that the coefficients depend on."""
    is_scaled: bool = False
    """Whether a factor depends on latents."""
    is_partial: bool = False
    """Whether a term has been left out. A later factor would not act on this polynomial alone."""
    nodes: frozenset[Node] = frozenset()
    """The nodes that it has passed through."""

    @property
    def is_elementwise(self) -> bool:
        return self.arrangement is Arrangement.SAME

    def map(self, function: Callable[[Coefficients, Read], Coefficients]) -> "Polynomial":
        earlier = self.coefficients
        return dataclasses.replace(self, coefficients=lambda read: function(earlier(read), read))

    def negated(self) -> "Polynomial":
        return self.map(lambda terms, _: tuple(jnp.negative(x) for x in terms))


def find_view(
    graph: LatentGraph, part: Part, prior_nodes: Set[Node], barred: Set[Part]
) -> Polynomial | None:
    """Return the last linear function of a part from which all of the likelihood is computed.

    :param prior_nodes: those that compute the part's Gaussian term, which are not followed.
    :param barred: parts that the view must not depend on.
    """
    values, view, has_left_prior = graph.aliases(part), Polynomial(), False
    while True:
        uses = [(value, node) for value in values for node in graph.users[value]]
        if len(uses) > 1:
            uses = [use for use in uses if use[1] not in prior_nodes]
        if len(uses) != 1:
            break
        ((value, node),) = uses
        if node.name == "cumsum":  # a step is not seen alone, so its own likelihood misleads
            return None
        has_left_prior |= node not in prior_nodes
        if (later := _apply(graph, node, {value: view}, barred)) is None or later.degree > 1:
            break
        values, view = node.results, later
    return view if has_left_prior else None


def find_gaussian_term(
    graph: LatentGraph, part: Part, log_density: Value, barred: Set[Part]
) -> Polynomial | None:
    """Return the sum of the terms of a log density that are squares, each of one element."""
    known = dict.fromkeys(graph.aliases(part), Polynomial())
    for node in graph.nodes:
        own = {value: known[value] for value in node.operands if value in known}
        if own and (found := _apply(graph, node, own, barred)) is not None:
            known[node.results[0]] = dataclasses.replace(found, nodes=found.nodes | {node})
    term = known.get(log_density)
    return term if term is not None and term.degree == 2 else None


def _apply(
    graph: LatentGraph, node: Node, known: dict[Value, Polynomial], barred: Set[Part]
) -> Polynomial | None:
    """Return the polynomial that a node makes of the `known` operands, if it is one."""
    name, own = node.name, [known[x] for x in node.operands if x in known]
    others = [x for x in node.operands if x not in known]
    first = max(own, key=lambda polynomial: polynomial.degree)
    if keeps_order(node):
        return first
    if name == "select_n":
        return _select(graph, node, known)
    if name == "neg":
        return first.negated()
    if name == "square" or _is_power_of_two(node):
        return _product(first, first)
    if name in _ARITHMETIC and any(size_of(x) != size_of(node.results[0]) for x in known):
        own = [_arranged(polynomial, Arrangement.COPIED) for polynomial in own]
    if name in ("mul", "dot_general") and not others:
        is_whole = name == "mul" or not node.results[0].shape
        return _product(own[0], own[1], is_summed=name != "mul") if is_whole else None
    if name in _ARITHMETIC and others:
        return _combine(graph, node, own[0], node.operands[0] in known, barred)
    if name in ("add", "add_any", "sub"):
        return _sum(own[0], own[1].negated() if name == "sub" else own[1])
    if name in _COPIES and node.operands[0] in known:
        return _arranged(first, Arrangement.COPIED)
    if name in _SUMS and (first.degree == 1 or name != "dot_general"):
        for polynomial in (x for x in own if x is not first):
            first = _sum(first, polynomial)
        return _arranged(first, Arrangement.SUMMED)
    return None


def _combine(
    graph: LatentGraph, node: Node, polynomial: Polynomial, is_left: bool, barred: Set[Part]
) -> Polynomial | None:
    """Apply arithmetic with another value."""
    other, shape = node.operands[is_left], node.results[0].shape
    scalar, parents = _scalar_behind(other), graph.parents(other)
    is_usable = parents.isdisjoint(barred) and (
        scalar or polynomial.arrangement is Arrangement.SAME
    )

    def operand(read: Read) -> ArrayLike:
        if scalar is not None:
            return jnp.reshape(read(scalar), ())
        return jnp.broadcast_to(read(other), shape).ravel()

    if node.name in ("mul", "div"):
        if not is_usable or polynomial.is_partial or not (is_left or node.name == "mul"):
            return None
        scale = jnp.multiply if node.name == "mul" else jnp.divide
        result = polynomial.map(lambda terms, read: tuple(scale(x, operand(read)) for x in terms))
        result = dataclasses.replace(result, is_scaled=result.is_scaled or bool(parents))
    else:
        result = polynomial if is_left or node.name != "sub" else polynomial.negated()
        if polynomial.degree == 2:  # its constant is of no use
            return result
        if not is_usable or polynomial.arrangement is Arrangement.SUMMED:
            return dataclasses.replace(result, is_partial=True)
        shift = jnp.subtract if is_left and node.name == "sub" else jnp.add
        result = result.map(lambda terms, read: (shift(terms[0], operand(read)), terms[1]))
    return dataclasses.replace(result, parents=result.parents | parents)


def _select(graph: LatentGraph, node: Node, known: dict[Value, Polynomial]) -> Polynomial | None:
    """Apply a mask. One that depends on latents is taken for a check of their support."""
    mask, *cases = node.operands
    own = [(index, known[case]) for index, case in enumerate(cases) if case in known]
    if len(own) != 1:
        return None
    ((index, polynomial),) = own
    if graph.parents(mask) or not polynomial.is_elementwise:
        return polynomial

    def masked(terms: Coefficients, read: Read) -> Coefficients:
        is_kept = jnp.broadcast_to(read(mask), node.results[0].shape).ravel() == index
        return tuple(jnp.where(is_kept, x, 0) for x in terms)

    return polynomial.map(masked)


def _product(left: Polynomial, right: Polynomial, is_summed: bool = False) -> Polynomial | None:
    if any(x.degree > 1 or not x.is_elementwise or x.is_partial for x in (left, right)):
        return None

    def coefficients(read: Read) -> Coefficients:
        (a, b), (c, d) = left.coefficients(read), right.coefficients(read)
        return 0.0, a * d + b * c, b * d

    arrangement = Arrangement.SUMMED if is_summed else Arrangement.SAME
    return dataclasses.replace(
        _merged(left, right), degree=2, coefficients=coefficients, arrangement=arrangement
    )


def _sum(left: Polynomial, right: Polynomial) -> Polynomial:
    """Add two polynomials. A linear term beside a square is the likelihood's, and is left out."""
    if left.degree != right.degree:
        return max(left, right, key=lambda polynomial: polynomial.degree)

    def coefficients(read: Read) -> Coefficients:
        return tuple(map(jnp.add, left.coefficients(read), right.coefficients(read)))

    return dataclasses.replace(_merged(left, right), coefficients=coefficients)


def _merged(left: Polynomial, right: Polynomial) -> Polynomial:
    return dataclasses.replace(
        left,
        arrangement=max(left.arrangement, right.arrangement),
        parents=left.parents | right.parents,
        is_scaled=left.is_scaled or right.is_scaled,
        is_partial=left.is_partial or right.is_partial,
        nodes=left.nodes | right.nodes,
    )


def _arranged(polynomial: Polynomial, arrangement: Arrangement) -> Polynomial:
    return dataclasses.replace(polynomial, arrangement=max(polynomial.arrangement, arrangement))


def _scalar_behind(value: Value) -> Value | None:
    """Return the single number of which a value is a broadcast, if it is one."""
    while size_of(value) != 1:
        if value.node is None or value.node.name not in KEEP_ORDER:
            return None
        value = value.node.operands[0]
    return value


def _is_power_of_two(node: Node) -> bool:
    if node.name == "integer_pow":
        return bool(node.params["y"] == 2)
    exponent = _scalar_behind(node.operands[1]) if node.name == "pow" else None
    return exponent is not None and exponent.is_concrete and bool(exponent.array == 2)
