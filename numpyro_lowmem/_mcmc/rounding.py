"""Measuring how far rounding moves a potential energy.

The size of an energy does not tell: a small one may be a difference of huge terms, and a term that
all rows share is rounded once and counted for each. So it is evaluated along short lines, and
whatever a smooth curve does not explain is noise.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _upstream
from .._runtime.devices import is_key, pieces_on_host, to_host
from .._runtime.types import KernelState, PyTree
from .._tracing import jaxpr as lifting
from .._tracing.compile import cache_of, program_key
from .._tracing.jaxpr import AnyJaxpr, Constant, JaxprStats, Traced, inner_jaxprs
from .kernels import Kernel, is_stocks
from .request import Request

Direction = Sequence[np.ndarray]
"""An array for each leaf of a position."""


class ChainPoint(NamedTuple):
    """Where one chain stands, in NumPy."""

    position: PyTree
    """The unconstrained latents that the potential is a function of."""
    held: PyTree
    """For a Gibbs kernel, all its sites and its proxy's state. Otherwise `None`."""
    energy: np.ndarray | None
    """The potential energy that the state has recorded, if it has."""
    gradient: PyTree
    """Likewise."""


def moving_part(kernel: Kernel, state: KernelState) -> tuple[Kernel, KernelState]:
    """The kernel that moves the continuous latents, and its state. A Gibbs kernel holds those."""
    if hasattr(state, "hmc_state") and hasattr(kernel, "inner_kernel"):
        return kernel.inner_kernel, state.hmc_state
    blocks = zip(getattr(kernel, "blocks", ()), getattr(state, "block_states", ()), strict=False)
    smooth = ((inner, own) for (inner, _), own in blocks if hasattr(own, "z_grad"))
    return next(smooth, (kernel, state))


def point_of(kernel: Kernel, state: KernelState, is_batch: bool) -> ChainPoint:
    """The point of a state's one chain, or in a batch of the chain with the highest energy."""
    inner, own = moving_part(kernel, state)
    held = getattr(state, kernel.sample_field), getattr(state, "gibbs_state", None)
    point = ChainPoint(
        position=getattr(own, inner.sample_field),
        held=None if inner is kernel else held,
        energy=getattr(own, "potential_energy", None),
        gradient=getattr(own, "z_grad", None),
    )
    if not is_batch:
        return jax.tree.map(to_host, point)  # type: ignore[no-any-return]
    chain = 0 if point.energy is None else int(to_host(point.energy).argmax())
    return jax.tree.map(lambda x: to_host(x)[chain], point)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class Potential:
    """The potential along lines through a point, traced under the settings that are in force."""

    traced: Traced
    """It takes a position, a direction, a distance and what is held."""
    kernel: Kernel

    @classmethod
    def of(cls, request: Request, state: KernelState, point: ChainPoint) -> "Potential | None":
        """`None` for a kernel of the user's own that does not show its potential."""
        kernel, call = request.kernel, request.call
        inner, _ = moving_part(kernel, state)

        def along(line: tuple[PyTree, Direction, float, PyTree]) -> PyTree:
            position, direction, distance, held = line
            kwargs = call.kwargs
            if held is not None:
                sites, proxy = held
                values = {**sites, **kernel.postprocess_fn(*call)(sites)}
                others = {name: values[name] for name in sites if name not in position}
                kwargs = kwargs | _upstream.gibbs_keywords(others, proxy)
            if (potential := _upstream.kernel_potential(inner, call.args, kwargs)) is None:
                return None
            leaves, structure = jax.tree.flatten(position)
            moved = [x + distance * d for x, d in zip(leaves, direction, strict=True)]
            return potential(jax.tree.unflatten(structure, moved))

        examples = point.position, jax.tree.leaves(point.position), 0.0, point.held
        try:
            traced = Traced.of(request.chunking.cut(along), examples)
        except Exception:
            if is_stocks(inner.sample):
                raise
            return None
        return cls(traced, kernel) if [x.shape for x in traced.leaf_shapes] == [()] else None

    def placed(self, large: Sequence[Constant], copies: Sequence[jax.Array]) -> "Potential":
        """The same function, using the `copies` of `large` constants that are on the device."""
        return dataclasses.replace(self, traced=lifting.lifted(self.traced, large, copies))

    def along(self, point: ChainPoint, direction: Direction) -> Callable[[float], float]:
        """The energy as a function of the distance from the point."""
        position, direction, held = jax.device_put((point.position, list(direction), point.held))
        run, constants = self._compiled, self._constants
        return lambda distance: float(run(constants, position, direction, float(distance), held))

    def at(self, point: ChainPoint) -> float:
        """The energy at the point."""
        return self.along(point, list(map(np.zeros_like, jax.tree.leaves(point.position))))(0)

    @functools.cached_property
    def _constants(self) -> list[jax.Array]:
        return list(map(lifting.on_device, self.traced.constants))

    @functools.cached_property
    def _compiled(self) -> Callable[..., jax.Array]:
        bare = self.traced.without_constants()

        def energy(constants: list[jax.Array], *arguments: PyTree) -> PyTree:
            return bare.with_constants(constants)(*arguments)

        return cache_of(self.kernel).get(program_key(bare), lambda: jax.jit(energy))  # type: ignore[no-any-return]


# A line ends where the energy has changed by this much, which is the scale of a trajectory.
_ENERGY_CHANGE = 2.0
# The base-2 logarithms of the shortest and the longest line.
_SHORTEST, _LONGEST = -30.0, 2.0
_BISECTIONS = 6
_PLACES = np.linspace(0, 1, 16)
_DEGREE = 6
# How closely an energy must follow its gradients, over a move of so many floats, to be smooth.
_SMOOTH_ERROR, _LEAST_MOVE = 1e-3, 1000
# Near a bound a step is long. Kept short, it does not leave a flat tail that a chain only visits.
_NUDGE, _LONGEST_STEP = 1e-4, 3.0
# Above these, float32 has steps of about 0.01, and cannot hold every integer.
_LARGE_FLOAT, _LARGE_INTEGER, _SCANNED_BYTES = 1e5, 2**24, 1 << 16


class Line(NamedTuple):
    """The energies at equal steps from a point."""

    direction: Direction
    length: float
    energies: np.ndarray

    @classmethod
    def of(cls, potential: Potential, point: ChainPoint, direction: Direction) -> "Line":
        energy = potential.along(point, direction)
        return cls._through(energy, direction, _length(energy))

    def again(self, potential: Potential, point: ChainPoint) -> "Line":
        """The same line, by another version of the potential."""
        leaves = zip(self.direction, jax.tree.leaves(point.position), strict=True)
        direction = [np.asarray(d, x.dtype) for d, x in leaves]
        return self._through(potential.along(point, direction), direction, self.length)

    @classmethod
    def _through(cls, energy: Callable[[float], float], along: Direction, length: float) -> "Line":
        return cls(along, length, np.array([energy(length * place) for place in _PLACES]))

    @property
    def roughness(self) -> float:
        """The standard deviation of the energies about a polynomial. Kinks and jumps add to it."""
        inside = np.isfinite(self.energies)  # the line may cross a wall
        if (freedom := inside.sum() - _DEGREE - 1) < 2:
            return 0.0
        places, energies = _PLACES[inside], self.energies[inside] - self.energies[inside][0]
        curve = np.polynomial.Chebyshev.fit(places, energies, _DEGREE)
        return math.sqrt(np.square(energies - curve(places)).sum() / freedom)

    def error_against(self, exact: "Line") -> float:
        """The standard deviation of its errors. An error that all points share is harmless."""
        inside = np.isfinite(self.energies) & np.isfinite(exact.energies)
        return float(np.std(self.energies[inside] - exact.energies[inside])) if inside.any() else 0


def roughest_line(potential: Potential, point: ChainPoint) -> Line:
    """Of one line that moves all latents equally, and one that moves each by its own size.

    The stiffest latent sets a line's length, and on either one alone some others may move by less
    than a float.
    """
    leaves, signs = jax.tree.leaves(point.position), _signs(point)
    relative = [sign * x for sign, x in zip(signs, leaves, strict=True)]
    lines = (Line.of(potential, point, direction) for direction in (signs, relative))
    return max(lines, key=lambda line: line.roughness)


def last_rounding(energy: np.ndarray) -> float:
    """The standard deviation of the rounding of the energy itself: the least that its noise is."""
    if not (jnp.issubdtype(energy.dtype, jnp.floating) and np.isfinite(energy).all()):
        return 0.0
    _, exponent = math.frexp(float(np.abs(energy).max()))
    return math.ldexp(float(jnp.finfo(energy.dtype).eps), exponent - 1) / math.sqrt(12)


def follows_gradients(before: ChainPoint, after: ChainPoint) -> bool:
    """Whether the change of energy between two points is the one that their gradients predict.

    That proves it smooth at no cost. Only a Gaussian posterior passes.
    """
    if after.held is not None or after.energy is None or after.gradient is None:
        return False
    (start, first), (end, last) = (
        [np.hstack([np.empty(0, "f4"), *map(np.ravel, jax.tree.leaves(tree))]) for tree in pair]
        for pair in ((before.position, before.gradient), (after.position, after.gradient))
    )
    move = end.astype(float) - start
    predicted = move @ (first.astype(float) + last) / 2
    error = abs(float(after.energy) - float(before.energy) - predicted)  # type: ignore[arg-type]
    has_moved = np.abs(move) > _LEAST_MOVE * np.abs(np.spacing(end))
    return bool(has_moved.all() and error <= _SMOOTH_ERROR * min(abs(predicted), 1))


def possible_fall(potential: Potential, point: ChainPoint) -> float:
    """About how far the energy can fall along its gradient, or else along any one line."""
    slopes = [np.sign(np.nan_to_num(x)) for x in jax.tree.leaves(point.gradient)]
    energy = potential.along(point, slopes or _signs(point))
    distances = np.outer([-1, 1], 2 ** np.linspace(_SHORTEST, _LONGEST, 12))
    return energy(0) - float(np.nanmin([energy(0), *map(energy, distances.flat)]))


def float32_steps(position: PyTree, constrain: Callable[[PyTree], PyTree] | None) -> Direction:
    """How far each element must move for its draw to be another float32."""
    steps = jax.tree.map(_spacing, position)
    if constrain is not None and isinstance(position, dict):
        here = constrain(position)
        there = constrain(jax.tree.map(lambda x: x + _NUDGE, position))
        for name, x in position.items():
            if isinstance(here, dict) and name in here and np.shape(here[name]) == np.shape(x):
                slope = np.abs(np.subtract(there[name], here[name])) / _NUDGE
                step = _spacing(here[name]) / np.maximum(slope, np.finfo("f4").tiny)
                steps[name] = np.maximum(steps[name], np.minimum(step, _LONGEST_STEP))
    return jax.tree.leaves(steps)


def coarseness(potential: Potential, point: ChainPoint, steps: Direction) -> float:
    """The root of the summed squares of these steps, in the posterior's conditional deviations."""
    energy = potential.along(point, [x * y for x, y in zip(_signs(point), steps, strict=True)])
    curvature = energy(1) + energy(-1) - 2 * energy(0)
    return math.sqrt(curvature) if 0 < curvature < math.inf else 0.0


def has_large_values(traced: Traced) -> bool:
    """Whether the first rows of any of its data are large, or large beside their differences."""
    for array in (*traced.constants, *JaxprStats(traced.jaxpr).constants.values()):
        if np.size(array) < 2 or is_key(array) or array.dtype.kind not in "fiu":
            continue
        rows = next(pieces_on_host(array, _SCANNED_BYTES)).astype(float)
        if not (rows := rows[np.isfinite(rows)]).size:
            continue
        largest = _LARGE_FLOAT if array.dtype.kind == "f" else _LARGE_INTEGER
        if np.abs(rows).max() > (min(largest, _LARGE_FLOAT * np.ptp(rows)) or largest):
            return True
    return False


def draws_random_numbers(jaxpr: AnyJaxpr) -> bool:
    return any(name == "random_bits" for name, _ in JaxprStats(jaxpr).operations)


def _spacing(values: PyTree) -> np.ndarray:
    return np.abs(np.spacing(np.asarray(values, np.float32))).astype(float)


def narrows_floats(jaxpr: AnyJaxpr) -> bool:
    """Whether a function that is traced in float64 rounds some value to a narrower float."""

    def widths(atoms: list[object]) -> set[int]:
        values = (getattr(atom, "aval") for atom in atoms)  # noqa: B009
        floats = (x for x in values if jnp.issubdtype(getattr(x, "dtype", bool), jnp.floating))
        return {x.dtype.itemsize for x in floats if not x.weak_type}

    return any(
        (8 in widths(equation.invars) and widths(equation.outvars) - {8})
        or any(map(narrows_floats, inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def _signs(point: ChainPoint) -> list[np.ndarray]:
    """They are always the same, so that a run always makes the same choice."""
    rng = np.random.default_rng(0)
    leaves = jax.tree.leaves(point.position)
    return [np.asarray(2 * rng.integers(2, size=x.shape, dtype="i1") - 1, x.dtype) for x in leaves]


def _length(energy: Callable[[float], float]) -> float:
    start, low, high = energy(0), _SHORTEST, _LONGEST
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_short = abs(energy(2**middle) - start) < _ENERGY_CHANGE
        low, high = (middle, high) if is_short else (low, middle)
    return float(2**high)
