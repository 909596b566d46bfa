"""Comparing functions by their values and gradients, where their traces cannot be compared.

The points and the sketches are stored data. A change to them needs a new fingerprint version.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._chunked.chunking import Chunking
from .._runtime.budget import release_freed_memory
from .._runtime.devices import aligned_empty, to_host
from .._runtime.matmul_precision import highest_products
from .._runtime.types import PyTree, Shape
from .._tracing.compile import compile_for
from .._tracing.jaxpr import AnyJaxpr, Traced, inner_jaxprs
from .._tracing.liveness import ArraySize

# How far from the centre each point lies. The last is as far as NumPyro's own first points.
SCALES = (0.1, 0.5, 1.0, 2.0)
# A few of float32's steps: enough to round everything anew, and to change nothing else.
_NUDGE = 4e-7
_NOISE_MARGIN = 16
_ABSOLUTE = 1e-6
_PIECE = 2**16
_HUGE = 1e30
# A prime, so that each stripe crosses all the columns of a table.
_STRIPES = 61
# A loop that XLA has not optimised takes ten times as long.
_WORTH_OPTIMISING = 2**30

Sketch = list[float]
"""An array as four numbers: how many values are not finite, its norm, and two weighted sums."""
Reading = list[float]
"""A sketch, and then how far it moved when the point was nudged."""


def scattered(shape: Shape, name: str, point: int) -> np.ndarray:
    """Values for an input at a point: floats around zero, or else whole numbers from zero up."""
    # NumPy promises never to change this generator's stream, and JAX does not.
    stream = np.random.RandomState(zlib.crc32(f"{name} {point}".encode(errors="replace")))
    if jnp.issubdtype(shape.dtype, jnp.inexact):
        values = aligned_empty(shape.shape, shape.dtype)
        for piece in _pieces(values):
            piece[...] = SCALES[point] * stream.uniform(-1, 1, len(piece))
        return values
    return np.asarray(stream.randint(0, 2**15, shape.shape)).astype(shape.dtype)


def _pieces(values: np.ndarray, length: int = _PIECE) -> list[np.ndarray]:
    """Flat views of a contiguous array, so that no temporary is as large as it."""
    return np.split(values.reshape(-1), range(length, values.size, length))


def scattered_tree(shapes: PyTree, name: str, point: int) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, shape: scattered(shape, name + jax.tree_util.keystr(path), point), shapes
    )


def sketch(tree: PyTree, floor: float | None = None) -> Sketch:
    """Numbers that any change of the arrays moves, in proportion to the change.

    With a `floor`, each value above it counts by its relative change, so that large values cannot
    hide small ones.
    """
    unusable, squares, sums, count = 0, 0.0, np.zeros(2), 0
    for leaf in jax.tree.leaves(tree):
        flat = np.ravel(to_host(leaf))
        flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
        for start in range(0, flat.size, _PIECE):
            values = flat[start : start + _PIECE].astype(np.float64)
            is_usable = np.abs(values) < _HUGE
            values[~is_usable] = 0
            values = values if floor is None else np.arcsinh(values / floor)
            unusable += values.size - int(is_usable.sum())
            squares += float(np.square(values).sum())
            # Each piece has the weights in another order, so that pieces cannot change places.
            weights = _weights()[:, (count * 7919) % _PIECE :][:, : values.size]
            sums += (weights * values).sum(1)
            count += 1
    return [unusable, math.sqrt(squares), *sums.tolist()]


def stripes(array: np.ndarray, floor: float) -> list[float]:
    """Weighted sums of every 61st value, from each offset. Values count as in `sketch`."""
    flat = np.ravel(array)
    return [sketch(flat[n::_STRIPES], floor)[2] for n in range(min(_STRIPES, flat.size))]


def floor_of(array: np.ndarray) -> float:
    """The size of its small values: the lowest tenth, or those of its smallest row or column."""
    sample = np.abs(array.flat[:: array.size // _PIECE + 1])
    sample = sample[(sample > 0) & (sample < _HUGE)]
    sizes = [np.quantile(sample, [0.1], method="lower")] if sample.size else []
    for axis in range(array.ndim) if array.ndim > 1 else ():
        others = tuple(other for other in range(array.ndim) if other != axis)
        sizes.append(np.fmax(np.fmax.reduce(array, others), -np.fmin.reduce(array, others)))
    found = np.concatenate([[_HUGE], *sizes])
    return max(float(found[found > 0].min()), 1 / _HUGE)


@functools.cache
def _weights() -> np.ndarray:
    """Of either sign, and none near zero."""
    drawn = np.random.RandomState(0).uniform(-1, 1, (2, 2 * _PIECE))
    return drawn + np.copysign(0.5, drawn)


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    """How far apart two sketches are, in the units of their arrays."""
    return max(abs(a - b) for a, b in zip(one[1:4], other[1:4], strict=True))


def are_close(
    was: Sequence[float], now: Sequence[float], tolerance: float, noise: float = 0
) -> bool:
    allowed = tolerance * max(was[1], now[1]) + _NOISE_MARGIN * noise
    return was[0] == now[0] and distance(was, now) <= allowed


def readings_agree(
    was: Sequence[Reading | None], now: Sequence[Reading | None], tolerance: float
) -> bool:
    """Whether a result is the same, up to rounding, at all the points at which both have it."""
    pairs = [(a, b) for a, b in zip(was, now, strict=True) if a and b]
    # At a far point, one device may overflow where another does not.
    alike = [(a, b) for a, b in pairs if a[0] == b[0]] or pairs
    floor = _ABSOLUTE / _NOISE_MARGIN
    return all(are_close(a, b, tolerance, a[4] + b[4] + floor) for a, b in alike)


def read_at(
    function: Callable[[PyTree], Mapping[str, PyTree]], point: PyTree
) -> dict[str, Reading]:
    """A reading of each result. The nudge shows how much is rounding, as where sums cancel."""

    def sketches(inputs: PyTree) -> dict[str, Sketch]:
        release_freed_memory()
        return {label: sketch(value) for label, value in function(inputs).items()}

    plain = sketches(point)
    point = jax.tree.map(_nudged, point)
    nudged = sketches(point)
    return {
        label: [float(f"{x:.9g}") for x in (*found, distance(found, nudged[label]))]
        for label, found in plain.items()
    }


def _nudged(values: Any) -> Any:
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    factors = 1 + _NUDGE * _weights()[0, :4099].astype(np.float32)
    nudged = aligned_empty(values.shape, values.dtype)
    nudged[...] = to_host(values)
    for piece in _pieces(nudged, len(factors)):
        piece[...] = piece * factors[: len(piece)]
    return nudged


def readings(
    function: Callable[[PyTree], Mapping[str, PyTree]], point: Callable[[int], PyTree]
) -> dict[str, list[Reading | None]]:
    """For each result, a reading at each point, or `None` where the function failed."""
    taken = []
    for number in range(len(SCALES)):
        found: dict[str, Reading] = {}
        with contextlib.suppress(Exception):  # the points are ours, so the user is not at fault
            found = read_at(function, point(number))
        taken.append(found)
    labels = dict.fromkeys(label for found in taken for label in found)
    return {label: [found.get(label) for found in taken] for label in labels}


def compiled(traced: Traced, example: PyTree, held: PyTree) -> Callable[[PyTree], PyTree]:
    """A traced function of `(point, held)`, compiled, as one of the point."""
    traced = Chunking().fused(traced)
    bare = traced.without_constants()

    def probe(constants: list[Any], point: PyTree, held: PyTree) -> PyTree:
        return bare.with_constants(constants)(point, held)

    is_brief = _bytes_in_loops(traced.jaxpr) < _WORTH_OPTIMISING
    program = compile_for(probe, traced.constants, example, held, quick=is_brief)
    release_freed_memory()
    constants = jax.device_put(traced.constants)
    return lambda point: program(constants, point, held)


def _bytes_in_loops(jaxpr: AnyJaxpr, turns: int = 1) -> int:
    """What its loops compute in all their turns, as those over the chunks of many rows do."""
    total = 0
    for equation in jaxpr.eqns:
        if turns > 1:
            total += turns * sum(ArraySize.of(var.aval).nbytes for var in equation.outvars)
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += sum(_bytes_in_loops(body, turns * length) for body in inner_jaxprs(equation))
    return total


def read_gradient(function: Callable[[PyTree], Any], point: PyTree) -> dict[str, Reading]:
    """Readings of a scalar function's "value" and "gradient" at one point."""

    def both(point: PyTree, _: None) -> dict[str, PyTree]:
        value, gradient = jax.value_and_grad(function)(point)
        return {"value": value, "gradient": gradient}

    with highest_products():
        return read_at(compiled(Traced.of(both, point, None), point, None), point)
