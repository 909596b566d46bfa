"""Tracing functions of one draw into the stages that a `Mapper` runs."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from .._runtime.devices import without_keys
from .mapper import Stage


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function from a dict of rows, by any names, to a pytree of arrays."""

    closed: Any
    inputs: tuple[Any, ...]
    shapes: Any
    """The pytree that it returns."""
    constants: list[Any]

    @classmethod
    def of(cls, function: Callable[[dict[Any, Any]], Any], rows: Mapping[Any, Any]) -> "Traced":
        names, returned = tuple(rows), []

        def flat(*values: Any) -> list[Any]:
            result = jax.tree.map(
                jax.numpy.asarray, function(dict(zip(names, values, strict=True)))
            )
            returned.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result))
            return [without_keys(leaf) for leaf in jax.tree.leaves(result)]

        closed = jax.make_jaxpr(flat)(*rows.values())
        return cls(closed, names, returned[0], list(closed.consts))

    def with_own_constants(self) -> "Traced":
        """The same function, which no longer sees changes to the NumPy arrays that it used."""
        own = [x if isinstance(x, jax.Array) else jax.numpy.array(x) for x in self.constants]
        return dataclasses.replace(self, constants=own)

    def stage(self, label: str, wanted: Collection[Any]) -> Stage:
        """The stage that makes the `wanted` leaves, which are named `(label, number)`."""
        outputs = [(label, number) for number in range(len(self.closed.out_avals))]
        return Stage.of(self.closed, self.constants, self.inputs, outputs, wanted)

    def rows(self, label: str) -> dict[Any, Any]:
        """Its leaves, as inputs for a later function."""
        avals = enumerate(self.closed.out_avals)
        return {(label, number): jax.ShapeDtypeStruct(a.shape, a.dtype) for number, a in avals}

    def result(self, label: str, row: Mapping[Any, Any]) -> Any:
        """Its pytree, out of a later function's row."""
        leaves, structure = jax.tree.flatten(self.shapes)
        return jax.tree.unflatten(structure, [row[label, number] for number in range(len(leaves))])
