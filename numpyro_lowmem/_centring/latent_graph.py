"""`LatentGraph`: a traced function of the flat latents, whose values can be computed singly."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._tiling.graph import Graph, Node, Value
from .._tiling.streaming import placeholder
from .._tracing.jaxpr import Traced

Part: TypeAlias = range
"""Consecutive elements of the flat latents: a site, or a slice that a `potential_fn` takes."""
Read: TypeAlias = Callable[[Value], jax.Array]
"""Computes a value of the program, at some values of the latents."""

KEEP_ORDER = {"broadcast_in_dim", "convert_element_type", "copy", "copy_p", "reshape", "squeeze"}
"""Primitives that leave every element as it is and where it is, if they keep the size."""


class LatentGraph:
    """The graph of a function of the flat latents, with the parts that each value depends on."""

    def __init__(self, traced: Traced, cuts: Sequence[int] | None) -> None:
        """Divide the latents at `cuts`, or else wherever the function slices them."""
        inputs = [Value(var.aval) for var in traced.jaxpr.invars]
        for value, array in zip(inputs, traced.constants, strict=False):
            value.array = array
        graph = Graph(traced.jaxpr, inputs, keeps_derivatives=True)
        self.outputs = jax.tree.unflatten(traced.structure, graph.outputs)
        self._slices = {flat: range(flat.shape[0]) for flat in inputs[len(traced.constants) :]}
        self.nodes: list[Node] = []
        for node in graph.nodes:
            found = self._sliced_by(node)
            if found and (cuts is None or _ends(found) <= set(cuts)):
                self._slices.update(zip(node.results, found, strict=True))
            else:
                self.nodes.append(node)
        ends = sorted(_ends(list(self._slices.values())) if cuts is None else set(cuts))
        self.parts = [range(*pair) for pair in itertools.pairwise(ends)]
        self._parents = {x: frozenset(self._parts_in(span)) for x, span in self._slices.items()}
        self.users: dict[Value, list[Node]] = collections.defaultdict(list)
        """The nodes that compute floats from each value. Others only check it."""
        for node in self.nodes:
            self._parents.update(dict.fromkeys(node.results, self.parents(*node.operands)))
            for operand in set(node.operands) if any(map(is_float, node.results)) else ():
                self.users[operand].append(node)

    def parents(self, *values: Value) -> frozenset[Part]:
        """Return the parts of the latents from which these values are computed."""
        return frozenset().union(*(self._parents.get(value, ()) for value in values))

    def aliases(self, part: Part) -> list[Value]:
        """Return the values that are just this part, in any shape."""
        return [value for value, span in self._slices.items() if span == part]

    def reader(self, latents: Mapping[Part, jax.Array]) -> Read:
        """Return a function that computes values. It raises if one needs a part that is absent."""
        known: dict[Value, Any] = {}

        def read(wanted: Value) -> jax.Array:
            pending = [wanted]
            while pending:  # without recursion, as a graph can be thousands of nodes deep
                value = pending[-1]
                if value in known:
                    pending.pop()
                elif value in self._slices:
                    arrays = [latents[part].ravel() for part in self._parts_in(self._slices[value])]
                    joined = jnp.concatenate(arrays) if arrays else jnp.zeros(0)
                    known[value] = joined.reshape(value.shape).astype(value.aval.dtype)
                elif (node := value.node) is None:
                    known[value] = placeholder(value.array) if value.is_streamed else value.array
                elif missing := [x for x in node.operands if x not in known]:
                    pending += missing
                else:
                    results = node.apply([known[x] for x in node.operands])
                    known.update(zip(node.results, results, strict=True))
            return known[wanted]

        return read

    def _parts_in(self, span: range) -> Iterator[Part]:
        return (part for part in self.parts if part.start in span)

    def _sliced_by(self, node: Node) -> list[range] | None:
        """Return the elements of the latents that a node's results are, if it only takes slices."""
        if not node.operands or (span := self._slices.get(node.operands[0])) is None or not span:
            return None
        shape, result = node.operands[0].shape, node.results[0] if node.results else None
        if result is not None and keeps_order(node):
            return [span]
        row = len(span) // shape[0] if shape else 1
        if node.name == "split" and node.params["axis"] == 0:
            ends = np.cumsum([0, *node.params["sizes"]]).tolist()
            return [span[row * start : row * stop] for start, stop in itertools.pairwise(ends)]
        if node.name == "slice" and result is not None and shape and result.shape[1:] == shape[1:]:
            start, stop = node.params["start_indices"][0], node.params["limit_indices"][0]
            return [span[row * start : row * stop]] if result.shape[0] == stop - start else None
        return None


def size_of(value: Value) -> int:
    return math.prod(value.shape)


def is_float(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and jnp.issubdtype(value.aval.dtype, jnp.floating)


def keeps_order(node: Node) -> bool:
    """Return whether a node's result is its operand, in another shape or another float type."""
    if node.name not in KEEP_ORDER or (node.name == "reshape" and node.params["dimensions"]):
        return False
    return is_float(node.results[0]) and size_of(node.results[0]) == size_of(node.operands[0])


def _ends(spans: Sequence[range]) -> set[int]:
    return {end for span in spans for end in (span.start, span.stop)}
