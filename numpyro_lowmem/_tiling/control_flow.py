"""The tiling rules for `scan`, `while` and `cond`, and how to rebuild them around new bodies.

A loop that treats each row independently, such as a recursion over time for many subjects, can run
from its first iteration to its last on one chunk of rows after another.
"""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from .._runtime.types import Array
from .._tracing.jaxpr import AnyJaxpr, scan_layout
from .graph import Graph, Node, Value, abstract_inputs, has_long_axis
from .rules import Chunk, Dimension, Fold, dimensions

CallBody: TypeAlias = Callable[[int, list[Any]], list[Array]]
"""Computes one of a node's `bodies`, given its index and its inputs."""

# For each primitive, the groups of operands in which it is jointly linear while the rest are fixed.
_ALL = None
_LINEAR: dict[str, Sequence[Sequence[int] | None]] = {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "convert_element_type", "cumsum"), (_ALL,)),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"), (_ALL,)),
    **dict.fromkeys(("concatenate", "pad", "slice", "split", "stack", "unstack"), (_ALL,)),
    **dict.fromkeys(("reduce_sum", "div", "gather", "dynamic_slice"), ([0],)),
    **dict.fromkeys(("mul", "dot_general"), ([0], [1])),
    **{"select_n": ([1, 2],), "scatter-add": ([0, 2],), "dynamic_update_slice": ([0, 1],)},
    "triangular_solve": ([1],),
}


class _CoupledRows(Exception):
    """The rows cannot be shown to be independent."""


def bodies_of(node: Node) -> list[AnyJaxpr]:
    """Return the jaxprs of a `scan`, a `cond` or a `while` (its test first), or else none."""
    if node.name == "cond" and not node.params.get("branches_platforms"):
        return list(node.params["branches"])
    names = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}.get(node.name, [])
    return [node.params[name] for name in names]


def invariant_operands(node: Node) -> range:
    """Return the indices of the operands that reach the bodies unchanged."""
    if node.name == "cond":
        return range(1, len(node.operands))
    if node.name == "scan":
        return range(scan_layout(node.equation).num_constants)
    return range(node.params["cond_nconsts"] + node.params["body_nconsts"])


def rebuild(node: Node, operands: Sequence[Any], call: CallBody, length: int = 0) -> list[Array]:
    """Apply a loop or a branch with `call` in place of its bodies, and a scan with this `length`.

    The `invariants` among the operands may be any objects, since only `call` reads them.
    """
    fixed = [operands[index] for index in invariant_operands(node)]
    if node.name == "cond":
        branches = [functools.partial(call, n, fixed) for n in range(len(bodies_of(node)))]
        return list(lax.switch(operands[0], branches))
    rest = list(operands[len(fixed) :])
    if node.name == "while":
        middle = node.params["cond_nconsts"]
        return _while(
            lambda carry: call(0, [*fixed[:middle], *carry])[0],
            lambda carry: call(1, [*fixed[middle:], *carry]),
            rest,
        )
    carried = scan_layout(node.equation).num_carried

    def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = call(0, [*fixed, *carry, *xs])
        return results[:carried], results[carried:]

    settings = {name: node.params[name] for name in ("reverse", "unroll")}
    length = length or node.params["length"]
    carry, ys = lax.scan(step, rest[:carried], rest[carried:], length, **settings)
    return [*carry, *ys]


def _while(
    test: Callable[[list[Array]], Array],
    body: Callable[[list[Array]], list[Array]],
    initial: list[Array],
) -> list[Array]:
    """Run a `while`. Under `vmap` its test is an array, and finished elements keep their carry."""

    def step(carry: list[Array]) -> list[Array]:
        is_active, results = test(carry), body(carry)
        if not jnp.ndim(is_active):
            return results
        axes = range(is_active.ndim)
        masks = [lax.broadcast_in_dim(is_active, jnp.shape(x), axes) for x in carry]
        return list(map(lax.select, masks, results, carry))

    return lax.while_loop(lambda carry: jnp.any(test(carry)), step, initial)


def dimensions_of(node: Node, lengths: Sequence[int]) -> list[Dimension]:
    """Return the dimensions of any node. Those of control flow are sought among `lengths`."""
    if not bodies_of(node) or node.equation.effects:
        return dimensions(node)
    found = []
    for length in lengths:
        is_over_rows = node.name == "scan" and node.params["length"] == length
        try:
            found.append(_cut_scan_axis(node) if is_over_rows else _cut_bodies(node, length))
        except _CoupledRows:
            continue
    return found


def _row_axis(value: Value, length: int) -> int | None:
    """Return the axis of the rows. Inside a body, only its length identifies it."""
    if value.shape.count(length) > 1:
        raise _CoupledRows
    return value.shape.index(length) if length in value.shape else None


def _count_once(arrays: Sequence[Array], terms: Collection[int], chunk: Chunk) -> list[Array]:
    """Turn the shared `terms` into partial sums, by zeroing them in all chunks but the first."""
    return [
        jnp.where(chunk.start == 0, x, jnp.zeros_like(x)) if n in terms else x
        for n, x in enumerate(arrays)
    ]


class _ChunkedBody:
    """A body that can be computed on one chunk. The constructor raises `_CoupledRows` otherwise.

    Each value has an axis of rows, or is the same in all chunks, or is a partial sum: its true
    value is the sum over all chunks. `partial` has the indices of the inputs that are such sums.
    """

    def __init__(self, jaxpr: AnyJaxpr, length: int, partial: set[int]) -> None:
        self._inputs = abstract_inputs(jaxpr)
        self._graph = Graph(jaxpr, self._inputs, lambda other: other == length)
        self._length, self._partial = length, {self._inputs[index] for index in partial}
        values = [x for node in self._graph.nodes for x in node.operands] + self._graph.outputs
        if any(x.is_streamed or (x.is_data and length in x.shape) for x in values):
            raise _CoupledRows
        self._steps = [(node, *self._plan(node)) for node in self._graph.nodes]
        self.partial = {n for n, x in enumerate(self._graph.outputs) if x in self._partial}
        """The indices of the outputs that are partial sums."""

    def _plan(self, node: Node) -> tuple[Dimension | None, set[int]]:
        """Return the node's dimension, and the shared operands that it adds to a partial sum."""
        partial = {n for n, x in enumerate(node.operands) if x in self._partial}
        operands = [_row_axis(x, self._length) for x in node.operands]
        results = [_row_axis(x, self._length) for x in node.results]
        if all(axis is None for axis in (*operands, *results)):
            if has_long_axis(node.equation, lambda length: length == self._length):
                raise _CoupledRows  # its own body has rows, which are better cut there
            return None, self._shared_terms(node, partial) if partial else set()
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
        raise _CoupledRows

    def _shared_terms(self, node: Node, partial: set[int]) -> set[int]:
        """Pass partial sums through a node that is linear in them, and return its other terms."""
        is_float = jnp.issubdtype(node.results[0].aval.dtype, jnp.inexact)
        for group in _LINEAR.get(node.name, ()) if is_float else ():
            terms = set(range(len(node.operands)) if group is _ALL else group)
            if partial <= terms and (node.name != "select_n" or len(node.operands) == 3):
                self._partial.update(node.results)
                return terms - partial
        raise _CoupledRows

    def __call__(self, inputs: list[Array], chunk: Chunk, partial: set[int]) -> list[Array]:
        """Compute the outputs for a chunk, those with an index in `partial` as partial sums."""
        env = dict(zip(self._inputs, inputs, strict=True))
        for node, dimension, terms in self._steps:
            operands = _count_once([env.get(x, x.array) for x in node.operands], terms, chunk)
            results = dimension.compute(operands, chunk) if dimension else node.apply(operands)
            env.update(zip(node.results, results, strict=True))
        outputs = [env.get(x, x.array) for x in self._graph.outputs]
        return _count_once(outputs, partial - self.partial, chunk)


def _cut_bodies(node: Node, length: int) -> Dimension:
    """Cut a loop or a branch whose bodies treat each row independently."""
    operands = [_row_axis(x, length) for x in node.operands]
    axes = [_row_axis(x, length) for x in node.results]
    if all(axis is None for axis in (*operands, *axes)):
        raise _CoupledRows
    fixed, jaxprs = len(invariant_operands(node)), bodies_of(node)
    carried = len(node.results) * (node.name == "while")
    carry_offsets = [fixed] * len(jaxprs)
    if node.name == "scan":
        carried = scan_layout(node.equation).num_carried
    elif node.name == "while":
        carry_offsets = [node.params["cond_nconsts"], node.params["body_nconsts"]]
    num_tests, partial, carry = int(node.name == "while"), set[int](), None
    # A carry that leaves the body as a partial sum enters it as one: iterate to a fixed point.
    while carry != (carry := {n for n in partial if n < carried}):
        pairs = zip(jaxprs, carry_offsets, strict=True)
        chunked_bodies = [
            _ChunkedBody(jaxpr, length, {offset + n for n in carry}) for jaxpr, offset in pairs
        ]
        partial = partial.union(*(body.partial for body in chunked_bodies[num_tests:]))
    if num_tests and chunked_bodies[0].partial:
        raise _CoupledRows

    def compute(pieces: Sequence[Array], chunk: Chunk) -> list[Array]:
        def call(index: int, inputs: list[Array]) -> list[Array]:
            return chunked_bodies[index](inputs, chunk, partial if index >= num_tests else set())

        sums = {fixed + n for n in partial if n < carried}
        return rebuild(node, _count_once(pieces, sums, chunk), call)

    folds = (Fold.SUM if n in partial else Fold.SAME for n in range(len(axes)))
    results = [fold if axis is None else axis for axis, fold in zip(axes, folds, strict=True)]
    return Dimension(length, operands, results, compute, is_positional=True)


def _cut_scan_axis(node: Node) -> Dimension:
    """Cut a scan over the rows, as in `lax.map`. It may carry only sums that no step reads."""
    (jaxpr,), (fixed, carried) = bodies_of(node), scan_layout(node.equation)
    inputs = abstract_inputs(jaxpr)
    graph = Graph(jaxpr, inputs, lambda length: False)
    users = collections.defaultdict(list)
    for user in graph.nodes:
        for operand in user.operands:
            users[operand].append(user)
    for value, output in zip(inputs[fixed : fixed + carried], graph.outputs, strict=False):
        while len(users[value]) == 1 and value not in graph.outputs:
            (user,) = users[value]
            if user.name not in ("add", "add_any") or user.results[0].shape != value.shape:
                raise _CoupledRows
            (value,) = user.results
        is_number = jnp.issubdtype(value.aval.dtype, jnp.number)
        if value is not output or users[value] or graph.outputs.count(value) > 1 or not is_number:
            raise _CoupledRows
    length = node.params["length"]

    def compute(pieces: Sequence[Array], chunk: Chunk) -> list[Array]:
        pieces = _count_once(pieces, set(range(fixed, fixed + carried)), chunk)
        body = jaxpr_as_fun(jaxpr)
        return rebuild(node, pieces, lambda _, given: body(*given), chunk.span(length)[1])

    operands = [None] * (fixed + carried) + [0] * (len(inputs) - fixed - carried)
    results: list[int | Fold] = [Fold.SUM] * carried
    return Dimension(length, operands, results + [0] * (len(node.results) - carried), compute)
