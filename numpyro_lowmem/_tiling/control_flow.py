"""Loops and branches: putting one together again, and the rule that cuts one by its rows.

A loop whose turns treat each row by itself, as a recursion over time for many subjects does, can
run from its first turn to its last for one chunk of rows after another.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from .._tracing.jaxpr import AnyJaxpr, scan_layout, variables
from .graph import Graph, Node, Value, has_axis
from .rules import Chunk, Dimension, Fold, dimensions

Call = Callable[[int, list[Any]], list[Any]]
"""Computes one of a node's `bodies`, by its number."""


def bodies(node: Node) -> list[AnyJaxpr]:
    """Those of a scan, a branch or a `while`, whose test comes first. Other nodes have none."""
    if node.name == "cond" and not node.params.get("branches_platforms"):
        return list(node.params["branches"])
    names = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}.get(node.name, [])
    return [node.params[name] for name in names]


def invariants(node: Node) -> range:
    """The operands that reach the bodies as they are."""
    if node.name == "cond":
        return range(1, len(node.operands))
    if node.name == "scan":
        return range(scan_layout(node.equation).num_constants)
    return range(node.params["cond_nconsts"] + node.params["body_nconsts"])


def rebuilt(node: Node, operands: Sequence[Any], call: Call, length: int = 0) -> list[Any]:
    """Apply a loop or a branch, with `call` for its bodies. Its `invariants` may be any objects."""
    fixed = [operands[number] for number in invariants(node)]
    if node.name == "cond":
        ways = [functools.partial(call, n, fixed) for n in range(len(bodies(node)))]
        return list(lax.switch(operands[0], ways))
    rest = list(operands[len(fixed) :])
    if node.name == "while":
        middle = node.params["cond_nconsts"]
        return _while(
            lambda carry: call(0, [*fixed[:middle], *carry])[0],
            lambda carry: call(1, [*fixed[middle:], *carry]),
            rest,
        )
    carried = scan_layout(node.equation).num_carried

    def turn(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = call(0, [*fixed, *carry, *xs])
        return results[:carried], results[carried:]

    settings = {name: node.params[name] for name in ("reverse", "unroll")}
    length = length or node.params["length"]
    carry, ys = lax.scan(turn, rest[:carried], rest[carried:], length, **settings)
    return [*carry, *ys]


def _while(
    test: Callable[[list[Any]], Any], body: Callable[[list[Any]], list[Any]], first: list[Any]
) -> list[Any]:
    """Under `vmap` a test has an element for each copy, and a copy that has ended stands still."""

    def turn(carry: list[Any]) -> list[Any]:
        goes_on, results = test(carry), body(carry)
        if not jnp.ndim(goes_on):
            return results
        axes = range(goes_on.ndim)
        masks = [lax.broadcast_in_dim(goes_on, jnp.shape(x), axes) for x in carry]
        return list(map(lax.select, masks, results, carry))

    return lax.while_loop(lambda carry: jnp.any(test(carry)), turn, first)


def dimensions_of(node: Node, lengths: Sequence[int]) -> list[Dimension]:
    """`dimensions`, with those of a loop or a branch that have one of these lengths."""
    if not bodies(node) or node.equation.effects:
        return dimensions(node)
    found = []
    for length in lengths:
        is_over_rows = node.name == "scan" and node.params["length"] == length
        try:
            found.append(_over_rows(node) if is_over_rows else _by_row(node, length))
        except _Coupled:
            continue
    return found


class _Coupled(Exception):
    """Nothing shows that the rows are independent."""


_EVERY = None
# Groups of operands, in each of which an operation is linear while the others are fixed.
_LINEAR: dict[str, Sequence[Sequence[int] | None]] = {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "convert_element_type", "cumsum"), (_EVERY,)),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"), (_EVERY,)),
    **dict.fromkeys(("concatenate", "pad", "slice", "split", "stack", "unstack"), (_EVERY,)),
    **dict.fromkeys(("reduce_sum", "div", "gather", "dynamic_slice"), ([0],)),
    **dict.fromkeys(("mul", "dot_general"), ([0], [1])),
    **{"select_n": ([1, 2],), "scatter-add": ([0, 2],), "dynamic_update_slice": ([0, 1],)},
    "triangular_solve": ([1],),
}


def _axis(value: Value, length: int) -> int | None:
    """Inside a body, the rows are known by their number alone."""
    if value.shape.count(length) > 1:
        raise _Coupled
    return value.shape.index(length) if length in value.shape else None


def _once(array: Any, chunk: Chunk) -> Any:
    """A shared term as a partial sum: it counts in the first chunk only."""
    return jnp.where(chunk.start == 0, array, jnp.zeros_like(array))


class _Body:
    """A body that can be computed for a chunk.

    Each value has an axis of rows, or is the same in all chunks, or is a partial sum: its true
    value is the sum of what it is in each chunk. `partial` numbers the inputs that are such sums.
    """

    def __init__(self, jaxpr: AnyJaxpr, length: int, partial: set[int]) -> None:
        self._inputs = [Value(var.aval) for var in variables(jaxpr)[1]]
        self._graph = Graph(jaxpr, self._inputs, lambda other: other == length)
        self._length, self._partial = length, {self._inputs[number] for number in partial}
        values = [x for node in self._graph.nodes for x in node.operands] + self._graph.outputs
        if any(x.is_streamed or (x.is_data and length in x.shape) for x in values):
            raise _Coupled
        self._steps = [(node, *self._step(node)) for node in self._graph.nodes]
        self.partial = {n for n, x in enumerate(self._graph.outputs) if x in self._partial}
        """The outputs that are partial sums."""

    def _step(self, node: Node) -> tuple[Dimension | None, set[int]]:
        """How to compute a node, and which of its shared operands are terms of a partial sum."""
        partial = {n for n, x in enumerate(node.operands) if x in self._partial}
        operands = [_axis(x, self._length) for x in node.operands]
        results = [_axis(x, self._length) for x in node.results]
        if all(axis is None for axis in (*operands, *results)):
            if has_axis(node.equation, lambda length: length == self._length):
                raise _Coupled  # its own body has rows, which are better cut there
            return None, self._linear(node, partial) if partial else set()
        for found in dimensions_of(node, [self._length]):
            kept = [axis if isinstance(axis, int) else None for axis in found.results]
            if (list(found.operands), kept) != (operands, results):
                continue
            if found.results == [Fold.SCATTER] and found.linear_in and partial <= {0}:
                self._partial.update(node.results)
                return found, {0} - partial
            folds = zip(node.results, found.results, strict=True)
            roles = {x: fold for x, fold in folds if isinstance(fold, Fold)}
            if not partial and set(roles.values()) <= {Fold.SUM, Fold.SAME}:
                self._partial.update(x for x, fold in roles.items() if fold is Fold.SUM)
                return found, set()
        raise _Coupled

    def _linear(self, node: Node, partial: set[int]) -> set[int]:
        is_float = jnp.issubdtype(node.results[0].aval.dtype, jnp.inexact)
        for group in _LINEAR.get(node.name, ()) if is_float else ():
            terms = set(range(len(node.operands)) if group is _EVERY else group)
            if partial <= terms and (node.name != "select_n" or len(node.operands) == 3):
                self._partial.update(node.results)
                return terms - partial
        raise _Coupled

    def __call__(self, inputs: list[Any], chunk: Chunk, partial: set[int]) -> list[Any]:
        """The outputs, of which those in `partial` are to be partial sums."""
        known = dict(zip(self._inputs, inputs, strict=True))
        for node, dimension, terms in self._steps:
            operands = _with_once([known.get(x, x.array) for x in node.operands], terms, chunk)
            results = dimension.compute(operands, chunk) if dimension else node.apply(operands)
            known.update(zip(node.results, results, strict=True))
        outputs = [known.get(x, x.array) for x in self._graph.outputs]
        return _with_once(outputs, partial - self.partial, chunk)


def _with_once(arrays: Sequence[Any], numbers: set[int], chunk: Chunk) -> list[Any]:
    return [_once(x, chunk) if n in numbers else x for n, x in enumerate(arrays)]


def _by_row(node: Node, length: int) -> Dimension:
    operands = [_axis(x, length) for x in node.operands]
    axes = [_axis(x, length) for x in node.results]
    if all(axis is None for axis in (*operands, *axes)):
        raise _Coupled
    fixed, jaxprs = len(invariants(node)), bodies(node)
    carried = len(node.results) * (node.name == "while")
    firsts = [fixed] * len(jaxprs)
    if node.name == "scan":
        carried = scan_layout(node.equation).num_carried
    elif node.name == "while":
        firsts = [node.params["cond_nconsts"], node.params["body_nconsts"]]
    tests, partial, carry = int(node.name == "while"), set[int](), None
    while carry != (carry := {n for n in partial if n < carried}):
        pairs = zip(jaxprs, firsts, strict=True)
        parts = [_Body(jaxpr, length, {first + n for n in carry}) for jaxpr, first in pairs]
        partial = partial.union(*(part.partial for part in parts[tests:]))
    if tests and parts[0].partial:
        raise _Coupled

    def compute(pieces: list[Any], chunk: Chunk) -> list[Any]:
        def call(number: int, inputs: list[Any]) -> list[Any]:
            return parts[number](inputs, chunk, partial if number >= tests else set())

        sums = {fixed + n for n in partial if n < carried}
        return rebuilt(node, _with_once(pieces, sums, chunk), call)

    folds = (Fold.SUM if n in partial else Fold.SAME for n in range(len(axes)))
    results = [fold if axis is None else axis for axis, fold in zip(axes, folds, strict=True)]
    return Dimension(length, operands, results, compute, is_positional=True)


def _over_rows(node: Node) -> Dimension:
    """A scan with a turn for each row, as in `lax.map`. It may carry sums that no turn reads."""
    (jaxpr,), (fixed, carried) = bodies(node), scan_layout(node.equation)
    inputs = [Value(var.aval) for var in variables(jaxpr)[1]]
    graph = Graph(jaxpr, inputs, lambda length: False)
    users = collections.defaultdict(list)
    for user in graph.nodes:
        for operand in user.operands:
            users[operand].append(user)
    for value, output in zip(inputs[fixed : fixed + carried], graph.outputs, strict=False):
        while len(users[value]) == 1 and value not in graph.outputs:
            (user,) = users[value]
            if user.name not in ("add", "add_any") or user.results[0].shape != value.shape:
                raise _Coupled
            (value,) = user.results
        is_number = jnp.issubdtype(value.aval.dtype, jnp.number)
        if value is not output or users[value] or graph.outputs.count(value) > 1 or not is_number:
            raise _Coupled
    length = node.params["length"]

    def compute(pieces: list[Any], chunk: Chunk) -> list[Any]:
        pieces = _with_once(pieces, set(range(fixed, fixed + carried)), chunk)
        body = jaxpr_as_fun(jaxpr)
        return rebuilt(node, pieces, lambda _, given: body(*given), chunk.span(length)[1])

    operands = [None] * (fixed + carried) + [0] * (len(inputs) - fixed - carried)
    results: list[int | Fold] = [Fold.SUM] * carried
    return Dimension(length, operands, results + [0] * (len(node.results) - carried), compute)
