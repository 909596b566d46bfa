"""`Traced`: a function as JAX has recorded it, with its constants taken out."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from .. import _upstream
from .._runtime.types import PyTree, Shape

Constant = jax.Array | np.ndarray


class Traced(eqx.Module):
    """A traced function. Call it as the function was called, inside any JAX transformation.

    The arrays that it closed over are its only leaves. Compile `without_constants()` and pass
    `constants` in: the data is then never copied into a program, a computation follows the data to
    its device, and a cached program keeps no data alive. Whatever no result needs is left out.
    """

    constants: list[Constant]
    jaxpr: Jaxpr = eqx.field(static=True)
    """It takes the constants, and then the leaves of the arguments that are `used`."""
    used: tuple[bool, ...] = eqx.field(static=True)
    structure: PyTreeDef = eqx.field(static=True)
    leaf_shapes: tuple[Shape, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable[..., PyTree], *examples: PyTree) -> Self:
        """Trace a function on arrays, or on their shapes.

        JAX remembers a trace for as long as the function lives, so pass a new closure where
        something that it reads may have changed.
        """
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        leaves, structure = jax.tree.flatten(shapes)
        jaxpr, constants, used = _upstream.prune_jaxpr(closed, [True] * len(leaves))
        return cls(constants, jaxpr, tuple(used), structure, tuple(leaves))

    @classmethod
    def so_far(cls, tracers: list[jax.Array]) -> Self | None:
        """The function of no arguments that gives values which are still being traced.

        It is `None` if they depend on an argument of that trace, or of one around it.
        """
        jaxpr, constants, used = _upstream.recorded_so_far(tracers)
        if any(used) or any(isinstance(x, jax.core.Tracer) for x in constants):
            return None
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tracers]
        return cls(constants, jaxpr, (), jax.tree.structure(shapes), tuple(shapes))

    @property
    def shapes(self) -> PyTree:
        """The shapes of what it returns."""
        return jax.tree.unflatten(self.structure, self.leaf_shapes)

    def __call__(self, *arguments: PyTree) -> PyTree:
        results = _upstream.evaluate_jaxpr(self.jaxpr, *self.operands(*arguments))
        return jax.tree.unflatten(self.structure, results)

    def operands(self, *arguments: PyTree) -> list[Any]:
        """What its jaxpr takes for these arguments."""
        leaves = zip(jax.tree.leaves(arguments), self.used, strict=True)
        return [*self.constants, *(leaf for leaf, is_used in leaves if is_used)]

    def only(self, wanted: Sequence[int]) -> "Traced":
        """The function that returns a list of these leaves, by number and in rising order."""
        chosen = set(wanted)
        keep = [number in chosen for number in range(len(self.leaf_shapes))]
        jaxpr, constants, still = _upstream.prune_open_jaxpr(self.jaxpr, self.constants, keep)
        rest = iter(still)
        used = tuple(was_used and next(rest) for was_used in self.used)
        shapes = [self.leaf_shapes[number] for number in sorted(chosen)]
        return Traced(constants, jaxpr, used, jax.tree.structure(shapes), tuple(shapes))

    def through(self, function: Callable[..., PyTree]) -> "Traced":
        """Trace another function that takes the same arguments, as one list of their leaves."""
        avals = (var.aval for var in self.jaxpr.invars[len(self.constants) :])
        return Traced.of(function, [next(avals) if is_used else 0 for is_used in self.used])

    def with_constants(self, constants: Sequence[Any]) -> Self:
        return dataclasses.replace(self, constants=list(constants))

    def without_constants(self) -> Self:
        return self.with_constants([])

    def with_own_constants(self) -> Self:
        """The same function, which no longer sees changes to the arrays that it used."""
        # A JAX array may share the memory of the NumPy array that it was made from.
        return self.with_constants(
            jax.block_until_ready(list(map(jax.numpy.array, self.constants)))
        )

    @property
    def host_bytes(self) -> int:
        """What putting the constants on a device copies."""
        return host_bytes(self.constants)


def host_bytes(arrays: Sequence[Constant]) -> int:
    """The size of those that are in NumPy."""
    return sum(np.asarray(x).nbytes for x in arrays if not isinstance(x, jax.Array))
