"""The numeric check: comparing functions by values and gradients when their traces cannot be.

The points and the sketches are stored data. A change to them needs a new fingerprint version.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._chunked.chunking import Chunking
from .._runtime.budget import release_freed_memory
from .._runtime.devices import aligned_empty, to_host
from .._runtime.types import Array, PyTree, Shape
from .._tracing.compile import ProgramCache, compile_traced
from .._tracing.jaxpr import AnyJaxpr, Traced, inner_jaxprs
from .._tracing.liveness import ArraySize
from .._tracing.precision import highest_matmul_precision

# The scale of each point around zero. The last is that of NumPyro's own initial values.
SCALES = (0.1, 0.5, 1.0, 2.0)
# A few float32 ulps: enough to change all rounding, and nothing else.
_PERTURBATION = 4e-7
_NOISE_MARGIN = 16
_ABSOLUTE_TOLERANCE = 1e-6
_PIECE_SIZE = 2**16
_HUGE = 1e30
# A prime, so that each stripe crosses all the columns of a table.
_STRIPES = 61
# Loops that compute more are worth optimising, since unoptimised they take ten times as long.
_OPTIMISE_ABOVE_BYTES = 2**30

Sketch = list[float]
"""A digest of an array: its count of non-finite values, its norm, and two weighted sums."""
Reading = list[float]
"""A sketch, followed by the distance that it moved when the point was perturbed."""


def random_input(shape: Shape, name: str, point: int) -> np.ndarray:
    """Return an input's values at a point: floats around zero, or non-negative integers."""
    # NumPy promises never to change this generator's stream, and JAX does not.
    stream = np.random.RandomState(zlib.crc32(f"{name} {point}".encode(errors="replace")))
    if jnp.issubdtype(shape.dtype, jnp.inexact):
        values = aligned_empty(shape.shape, shape.dtype)
        for piece in _pieces(values):
            piece[...] = SCALES[point] * stream.uniform(-1, 1, len(piece))
        return values
    return np.asarray(stream.randint(0, 2**15, shape.shape)).astype(shape.dtype)


def random_inputs(shapes: PyTree, name: str, point: int) -> PyTree:
    """Return `random_input` for each leaf of a pytree of shapes."""
    return jax.tree.map_with_path(
        lambda path, shape: random_input(shape, name + jax.tree_util.keystr(path), point), shapes
    )


def sketch(tree: PyTree, floor: float | None = None) -> Sketch:
    """Return a sketch of a pytree, which any change of its arrays moves in proportion.

    With a `floor`, each value above it counts by its relative change, so that large values cannot
    hide small ones.
    """
    unusable, squares, sums, count = 0, 0.0, np.zeros(2), 0
    for leaf in jax.tree.leaves(tree):
        flat = np.ravel(to_host(leaf))
        flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
        for start in range(0, flat.size, _PIECE_SIZE):
            values = flat[start : start + _PIECE_SIZE].astype(np.float64)
            is_usable = np.abs(values) < _HUGE
            values[~is_usable] = 0
            values = values if floor is None else np.arcsinh(values / floor)
            unusable += values.size - int(is_usable.sum())
            squares += float(np.square(values).sum())
            # Each piece gets other weights, so that swapping two pieces changes the sums.
            weights = _weights()[:, (count * 7919) % _PIECE_SIZE :][:, : values.size]
            sums += (weights * values).sum(1)
            count += 1
    return [unusable, math.sqrt(squares), *sums.tolist()]


def stripes(array: np.ndarray, floor: float) -> list[float]:
    """Return a weighted sum of every 61st value, for each offset. `floor` is as for `sketch`."""
    flat = np.ravel(array)
    return [sketch(flat[n::_STRIPES], floor)[2] for n in range(min(_STRIPES, flat.size))]


def choose_floor(array: np.ndarray) -> float:
    """Return the scale of an array's small values, as a `floor` for `sketch`.

    That is its lowest decile or the largest value of its smallest row or column, whichever is less.
    """
    sample = np.abs(array.flat[:: array.size // _PIECE_SIZE + 1])
    sample = sample[(sample > 0) & (sample < _HUGE)]
    sizes = [np.quantile(sample, [0.1], method="lower")] if sample.size else []
    for axis in range(array.ndim) if array.ndim > 1 else ():
        others = tuple(other for other in range(array.ndim) if other != axis)
        sizes.append(np.fmax(np.fmax.reduce(array, others), -np.fmin.reduce(array, others)))
    found = np.concatenate([[_HUGE], *sizes])
    return max(float(found[found > 0].min()), 1 / _HUGE)


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Return the distance between two sketches, in the units of their arrays."""
    return max(abs(a - b) for a, b in zip(one[1:4], other[1:4], strict=True))


def are_close(
    was: Sequence[float], now: Sequence[float], tolerance: float, noise: float = 0
) -> bool:
    """Return whether two sketches agree within a relative `tolerance` and an absolute `noise`."""
    allowed = tolerance * max(was[1], now[1]) + _NOISE_MARGIN * noise
    return was[0] == now[0] and distance(was, now) <= allowed


def readings_agree(
    was: Sequence[Reading | None], now: Sequence[Reading | None], tolerance: float
) -> bool:
    """Return whether a result is equal, up to rounding, at every point that both calls have."""
    pairs = [(a, b) for a, b in zip(was, now, strict=True) if a and b]
    # At a far point, one device may overflow where another does not.
    alike = [(a, b) for a, b in pairs if a[0] == b[0]] or pairs
    floor = _ABSOLUTE_TOLERANCE / _NOISE_MARGIN
    return all(are_close(a, b, tolerance, a[4] + b[4] + floor) for a, b in alike)


def take_readings(
    function: Callable[[PyTree], Mapping[str, PyTree]], point: Callable[[int], PyTree]
) -> dict[str, list[Reading | None]]:
    """Return each result's reading at each point, with `None` where the function failed."""
    taken = []
    for number in range(len(SCALES)):
        found: dict[str, Reading] = {}
        with contextlib.suppress(Exception):  # the points are ours, so the user is not at fault
            found = _read_at(function, point(number))
        taken.append(found)
    labels = dict.fromkeys(label for found in taken for label in found)
    return {label: [found.get(label) for found in taken] for label in labels}


def read_gradient(function: Callable[[PyTree], jax.Array], point: PyTree) -> dict[str, Reading]:
    """Return readings of a scalar function's "value" and "gradient" at one point."""

    def both(point: PyTree, _: None) -> dict[str, PyTree]:
        value, gradient = jax.value_and_grad(function)(point)
        return {"value": value, "gradient": gradient}

    with highest_matmul_precision():
        return _read_at(compile_probe(Traced.of(both, point, None), point, None), point)


def compile_probe(traced: Traced, example: PyTree, held: PyTree) -> Callable[[PyTree], PyTree]:
    """Compile a traced function of `(point, held)` into a function of the point alone."""
    traced = Chunking().fuse(traced)
    is_brief = _bytes_in_loops(traced.jaxpr) < _OPTIMISE_ABOVE_BYTES
    traced = traced.with_constants(jax.device_put(traced.constants))
    program = compile_traced(
        traced, example, held, name="probe", cache=ProgramCache(), quick=is_brief
    )
    release_freed_memory()
    return lambda point: program(point, held)


def _pieces(values: np.ndarray, length: int = _PIECE_SIZE) -> list[np.ndarray]:
    """Split a contiguous array into flat views, to keep temporaries small."""
    return np.split(values.reshape(-1), range(length, values.size, length))


@functools.cache
def _weights() -> np.ndarray:
    """Return fixed weights of both signs, with none near zero."""
    drawn = np.random.RandomState(0).uniform(-1, 1, (2, 2 * _PIECE_SIZE))
    return drawn + np.copysign(0.5, drawn)


def _read_at(
    function: Callable[[PyTree], Mapping[str, PyTree]], point: PyTree
) -> dict[str, Reading]:
    """Return a reading of each result. Perturbing the point measures its rounding noise."""

    def sketches(inputs: PyTree) -> dict[str, Sketch]:
        release_freed_memory()
        return {label: sketch(value) for label, value in function(inputs).items()}

    plain = sketches(point)
    point = jax.tree.map(_perturb, point)
    perturbed = sketches(point)
    return {
        label: [float(f"{x:.9g}") for x in (*found, distance(found, perturbed[label]))]
        for label, found in plain.items()
    }


def _perturb(values: Array) -> Array:
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    factors = 1 + _PERTURBATION * _weights()[0, :4099].astype(np.float32)
    perturbed = aligned_empty(values.shape, values.dtype)
    perturbed[...] = to_host(values)
    for piece in _pieces(perturbed, len(factors)):
        piece[...] = piece * factors[: len(piece)]
    return perturbed


def _bytes_in_loops(jaxpr: AnyJaxpr, iterations: int = 1) -> int:
    """Return the bytes that a jaxpr's loops, such as those over chunks, compute in total."""
    total = 0
    for equation in jaxpr.eqns:
        if iterations > 1:
            total += iterations * sum(ArraySize.of(var.aval).nbytes for var in equation.outvars)
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += sum(_bytes_in_loops(body, iterations * length) for body in inner_jaxprs(equation))
    return total
