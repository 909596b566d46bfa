"""Detecting when float32 rounding would spoil a chain, so that the run restarts in float64.

The size of a potential energy does not show its noise: a small energy may be a difference of huge
terms, and a term that all rows share is rounded once and counted for each. So the potential is
evaluated along short lines, and whatever a polynomial does not explain is noise. `NoiseMonitor`
measures that at fixed steps of warmup.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from .. import _upstream
from .._kernels.chain_state import LowRankState
from .._kernels.naming import latent_name
from .._runtime.devices import is_key, iter_host_rows, to_host, uses_x64
from .._runtime.messages import format_names
from .._runtime.types import KernelState, PyTree
from .._tracing import precision
from .._tracing.compile import cache_of, compile_traced
from .._tracing.jaxpr import (
    AnyJaxpr,
    Constant,
    JaxprStats,
    Traced,
    inner_jaxprs,
    on_device,
    replace_constants,
)
from .kernels import Kernel, PostprocessFn, continuous_kernel, is_library_method
from .program import Program
from .request import Request
from .scheduler import Lane, NoiseCheck

Direction = Sequence[np.ndarray]
"""An array for each leaf of a position."""

# Noise with a deviation of s costs 0.56 s of the acceptance rate, however small the step. Once that
# is all that the target leaves, warmup shrinks the step size to nothing. This keeps it under half.
_NOISE_PER_REJECTION, _MAX_NOISE = 0.75, 0.15
_FIRST_CHECK = 20
# While a step size collapses, a few steps can take hours. So checks are due by gradients too.
_GRADIENTS_PER_CHECK = 2000
# A chain starts far out, where its energy is huge and noisy. That is harmless while the energy
# falls by this many times the noise between checks, until warmup's end or this step if later.
_MIN_DESCENT, _MIN_STEPS_TO_DESCEND = 1000, 100
# A chain may also stand still out there while its step size shrinks. After this long it is stuck.
_MAX_STALLED_STEPS, _MAX_STALLED_GRADIENTS = 200, 20_000
# From this remainder on, a chain is in a neck that only its learned centring resolves.
_NECK_REMAINDER = 0.005
# Draws that are rounded to a spacing of this many standard deviations come out 2% too wide.
_MAX_DRAW_SPACING = 0.7
# A larger position is not kept from one check to the next.
_MAX_KEPT_ELEMENTS = 1000

# A line ends where the energy has changed by this much, which is the scale of a trajectory.
_ENERGY_CHANGE = 2.0
_MIN_LOG2_LENGTH, _MAX_LOG2_LENGTH, _BISECTIONS = -30.0, 2.0, 6
# The points on a line, as fractions of its length, and the degree of the polynomial through them.
_GRID, _DEGREE = np.linspace(0, 1, 16), 6
# How closely an energy must follow its gradients, over a move of so many floats, to be smooth.
_SMOOTH_ERROR, _MIN_MOVE = 1e-3, 1000
# Near a bound, a float32 spacing is long in the unconstrained space. It is capped, so that it does
# not leave a flat tail that a chain only visits.
_FINITE_DIFFERENCE, _MAX_SPACING = 1e-4, 3.0
# Above these, float32 has a spacing of about 0.01, and cannot hold every integer.
_LARGE_FLOAT, _LARGE_INTEGER = 1e5, 2**24
_SCANNED_BYTES = 1 << 16


class RoundingError(FloatingPointError):
    """Rounding would spoil the chains, or their draws."""


class NeedsFloat64(RoundingError):
    """The run must start again in float64. The argument is the noise in float32."""


class ChainPoint(NamedTuple):
    """The current point of one chain, in NumPy."""

    position: PyTree
    """The unconstrained latents that the potential is a function of."""
    gibbs_values: PyTree
    """For a Gibbs kernel, all its sites and its proxy's state. Otherwise `None`."""
    energy: np.ndarray | None
    """The potential energy, if the state has it."""
    gradient: PyTree
    """The potential's gradient, if the state has it."""

    @classmethod
    def of(cls, kernel: Kernel, state: KernelState, is_batch: bool) -> "ChainPoint":
        """Read a state. From a batch, take the chain with the highest energy."""
        inner, inner_state = continuous_kernel(kernel, state)
        gibbs_values = getattr(state, kernel.sample_field), getattr(state, "gibbs_state", None)
        point = cls(
            position=getattr(inner_state, inner.sample_field),
            gibbs_values=None if inner is kernel else gibbs_values,
            energy=getattr(inner_state, "potential_energy", None),
            gradient=getattr(inner_state, "z_grad", None),
        )
        if not is_batch:
            return jax.tree.map(to_host, point)
        chain = 0 if point.energy is None else int(to_host(point.energy).argmax())
        return jax.tree.map(lambda x: to_host(x)[chain], point)


@dataclasses.dataclass(frozen=True)
class Potential:
    """A kernel's potential along lines through a point, traced in the current precision."""

    traced: Traced
    """A function of a position, a direction, a distance and the `gibbs_values`."""
    kernel: Kernel
    _compiled: list[Callable[..., jax.Array]] = dataclasses.field(init=False, default_factory=list)

    @classmethod
    def of(cls, request: Request, state: KernelState, point: ChainPoint) -> "Potential | None":
        """Trace the potential. Return `None` for a user's kernel that does not expose one."""
        kernel, call = request.kernel, request.call
        inner, _ = continuous_kernel(kernel, state)

        def along(line: tuple[PyTree, Direction, float, PyTree]) -> jax.Array | None:
            position, direction, distance, gibbs_values = line
            kwargs = call.kwargs
            if gibbs_values is not None:
                sites, proxy = gibbs_values
                values = {**sites, **kernel.postprocess_fn(*call)(sites)}
                others = {name: values[name] for name in sites if name not in position}
                kwargs = kwargs | _upstream.gibbs_keywords(others, proxy)
            if (potential := _upstream.kernel_potential(inner, call.args, kwargs)) is None:
                return None
            leaves, structure = jax.tree.flatten(position)
            moved = [x + distance * d for x, d in zip(leaves, direction, strict=True)]
            return potential(jax.tree.unflatten(structure, moved))

        examples = point.position, jax.tree.leaves(point.position), 0.0, point.gibbs_values
        try:
            traced = Traced.of(request.chunking.cut(along), examples)
        except Exception:
            if is_library_method(inner.sample):
                raise
            return None
        return cls(traced, kernel) if [x.shape for x in traced.leaf_shapes] == [()] else None

    def with_copies(self, large: Sequence[Constant], copies: Sequence[jax.Array]) -> "Potential":
        """Replace `large` constants with their `copies` that are on the device already."""
        return dataclasses.replace(self, traced=replace_constants(self.traced, large, copies))

    def along(self, point: ChainPoint, direction: Direction) -> Callable[[float], float]:
        """Return the energy as a function of the distance from the point."""
        arrays = point.position, list(direction), point.gibbs_values
        position, direction, gibbs = jax.device_put(arrays)
        if not self._compiled:
            traced = self.traced.with_constants(list(map(on_device, self.traced.constants)))
            line, cache = (position, direction, 0.0, gibbs), cache_of(self.kernel)
            self._compiled.append(compile_traced(traced, line, name="energy", cache=cache))
        (energy,) = self._compiled
        return lambda distance: float(energy((position, direction, float(distance), gibbs)))

    def at(self, point: ChainPoint) -> float:
        """Return the energy at the point."""
        return self.along(point, list(map(np.zeros_like, jax.tree.leaves(point.position))))(0)


class LineScan(NamedTuple):
    """The energies at equal steps along a line from a point."""

    direction: Direction
    length: float
    energies: np.ndarray

    @classmethod
    def of(
        cls,
        potential: Potential,
        point: ChainPoint,
        direction: Direction,
        length: float | None = None,
    ) -> "LineScan":
        """Scan a line. By default it ends where the energy has changed by `_ENERGY_CHANGE`."""
        energy = potential.along(point, direction)
        length = length or _find_length(energy)
        return cls(direction, length, np.array([energy(length * x) for x in _GRID]))

    def rescan(self, potential: Potential, point: ChainPoint) -> "LineScan":
        """Scan the same line with the potential and the point in another precision."""
        leaves = zip(self.direction, jax.tree.leaves(point.position), strict=True)
        return self.of(potential, point, [np.asarray(d, x.dtype) for d, x in leaves], self.length)

    @property
    def roughness(self) -> float:
        """The standard deviation of the energies about a polynomial. Kinks and jumps add to it."""
        is_finite = np.isfinite(self.energies)  # the line may leave the support
        if (freedom := is_finite.sum() - _DEGREE - 1) < 2:
            return 0.0
        grid, energies = _GRID[is_finite], self.energies[is_finite] - self.energies[is_finite][0]
        curve = np.polynomial.Chebyshev.fit(grid, energies, _DEGREE)
        return math.sqrt(np.square(energies - curve(grid)).sum() / freedom)

    def error_against(self, exact: "LineScan") -> float:
        """Return the standard deviation of the errors. An error that all share is harmless."""
        both = np.isfinite(self.energies) & np.isfinite(exact.energies)
        return float(np.std(self.energies[both] - exact.energies[both])) if both.any() else 0


class NoiseMonitor:
    """Checks each lane at steps 20, 40, 80 and so on until it has settled, and at warmup's end.

    The outcome depends only on the chain: not on the clock, the blocks or where a run was resumed.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._request = program, program.request
        inner, _ = continuous_kernel(program.request.kernel, program.state)
        rejection_rate = 1 - _upstream.target_acceptance(inner)
        self._limit = min(_NOISE_PER_REJECTION * rejection_rate, _MAX_NOISE)
        self._last_check = max(program.request.schedule.warmup_steps, _MIN_STEPS_TO_DESCEND)
        self._total_steps = program.request.schedule.total_steps
        self._previous_points: dict[int, ChainPoint] = {}

    def check_lane(self, lane: Lane) -> None:
        """Make a lane's due check, and schedule its next. It may trace the model.

        :raises NeedsFloat64: if float32 would spoil the chain, and float64 would not.
        :raises RoundingError: if float64 cannot help.
        """
        assert lane.state is not None
        point, is_last = self._point(lane.state), lane.step >= self._last_check
        energy, is_final = self._energy(point), is_last or lane.step == self._total_steps > 0
        last_energy = lane.next_check.energy
        is_first = last_energy is None and not is_last
        previous, has_settled = self._previous_points.pop(lane.number, None), False
        if not (is_first or (previous and _follows_gradients(previous, point))):
            descent = 0.0 if is_last or last_energy is None else last_energy - energy
            gradients = lane.gradients.max()
            is_early = lane.step < _MAX_STALLED_STEPS and gradients < _MAX_STALLED_GRADIENTS
            may_stall = not is_last and bool(is_early or uses_x64())
            if is_final or not (is_early and _is_in_neck(lane.state)):
                has_settled = self._check_noise(point, descent, is_final, may_stall)
        if self._request.in_float64 and is_final:
            self._check_draw_spacing(point)
        # A model may count its calls, as NumPyro's tests do. Where stock replays it, stock also
        # runs it once for the shapes, and our trace of the potential takes that call's place.
        size = sum(map(np.size, jax.tree.leaves(point.position)))
        if size <= _MAX_KEPT_ELEMENTS and not self._program.replays_model:
            self._previous_points[lane.number] = point
        lane.next_check = NoiseCheck(None) if is_last else self._plan(lane, energy, has_settled)

    def is_spoilt(self, state: KernelState) -> bool:
        """Return whether rounding has spoilt a lane that has finished its warmup."""
        try:
            self._check_noise(self._point(state), 0.0, is_final=True, may_stall=False)
        except RoundingError:
            return True
        return False

    def _plan(self, lane: Lane, energy: float, has_settled: bool) -> NoiseCheck:
        doubled = _FIRST_CHECK << (lane.step // _FIRST_CHECK).bit_length()
        step = self._last_check if has_settled else min(doubled, self._last_check)
        so_far = int(lane.gradients.max())
        gradients = so_far + max(_GRADIENTS_PER_CHECK, 3 * so_far * has_settled)
        return NoiseCheck(
            step=min(step, self._total_steps) if lane.step < self._total_steps else step,
            # Mapped chains cannot stop at a count of gradients.
            gradients=None if self._request.chains.transform else gradients,
            energy=energy if math.isfinite(energy) else 0.0,
        )

    def _point(self, state: KernelState) -> ChainPoint:
        return ChainPoint.of(self._request.kernel, state, self._request.chains.width > 1)

    def _energy(self, point: ChainPoint) -> float:
        if point.energy is not None:
            return float(point.energy.max())
        return math.nan if self._potential is None else self._potential.at(point)

    def _check_noise(
        self, point: ChainPoint, descent: float, is_final: bool, may_stall: bool
    ) -> bool:
        """Raise if the noise is too large, unless the chain is descending. Return if it settled.

        With `may_stall`, a chain that stands still far above the posterior counts as descending.
        """
        floor = 0.0 if point.energy is None else rounding_floor(point.energy)
        if floor > self._limit and descent > _MIN_DESCENT * floor:
            return False
        line = None
        if floor <= self._limit and self._can_exceed_floor(point):
            assert self._potential is not None
            line = roughest_line(self._potential, point)
        noise = max(floor, line.roughness if line else 0.0)
        if descent > _MIN_DESCENT * max(noise, self._limit):
            return False
        if noise <= self._limit:
            if is_final and line is not None and not uses_x64():
                self._check_large_values(line, point)
            return True
        potential = self._potential
        if may_stall and potential and _possible_descent(potential, point) > _MIN_DESCENT * noise:
            return False
        if uses_x64():
            raise _float64_error(noise, is_narrowed=line is not None or _is_float32(point))
        if potential is None or self._is_rounding(noise, line, point):
            raise NeedsFloat64(noise)
        return True

    def _can_exceed_floor(self, point: ChainPoint) -> bool:
        """In float64 throughout, the only noise that matters is the rounding of a huge energy."""
        if self._potential is None:
            return False
        return not uses_x64() or _is_float32(point) or _narrows_floats(self._potential.traced.jaxpr)

    def _is_rounding(self, noise: float, line: LineScan | None, point: ChainPoint) -> bool:
        """Return whether float64 removes the roughness. If not, the model has kinks or jumps."""
        problem = (
            f"float32 rounds the log density by about {noise:.2g}, which would spoil the chains"
        )
        try:
            potential, exact = self._rescan_in_float64(line, point)
        except Exception as error:
            raise RoundingError(
                f"{problem}, and the model fails in float64 (see above). Leave dtypes such as "
                "jnp.float32 out of it, and pass its data as NumPy's float64."
            ) from error
        if _draws_random_numbers(potential.traced):
            raise RoundingError(
                f"{problem}, and in float64 the model would draw other random numbers from its own "
                "key. Draw them outside the model, or call numpyro.enable_x64() first of all."
            )
        if line is None or exact is None:
            return True
        if exact.roughness > self._limit and _narrows_floats(potential.traced.jaxpr):
            raise _float64_error(exact.roughness, is_narrowed=True)
        return line.error_against(exact) > self._limit

    def _check_large_values(self, line: LineScan, point: ChainPoint) -> None:
        """Data such as timestamps can lose its detail in float32, and leave the energy smooth."""
        assert self._potential is not None
        traced = self._potential.traced
        if not _has_large_values(traced) or _draws_random_numbers(traced):
            return
        try:
            _, exact = self._rescan_in_float64(line, point)
        except TypeError:  # the model has dtypes of its own, and nothing shows it to be wrong
            return
        if exact is not None and (error := line.error_against(exact)) > _MAX_NOISE:
            raise NeedsFloat64(error)

    def _rescan_in_float64(
        self, line: LineScan | None, point: ChainPoint
    ) -> tuple[Potential, LineScan | None]:
        with precision.x64_if(True):
            wide = point._replace(position=precision.to_float64(point.position))
            potential = self._trace_potential(wide)
            assert potential is not None
            return potential, line and line.rescan(potential, wide)

    def _check_draw_spacing(self, point: ChainPoint) -> None:
        """Raise if the posterior of a float64 chain is too narrow for its float32 draws."""
        if (potential := self._potential) is None:
            return
        constrain = None if point.gibbs_values else self._program.make_postprocess_fn()
        spacings = _draw_spacings(point.position, constrain)
        if _standardized_norm(potential, point, spacings) <= _MAX_DRAW_SPACING:
            return
        names = []
        for leaf, (path, x) in enumerate(jax.tree.leaves_with_path(point.position)):
            own = [spacing * (index == leaf) for index, spacing in enumerate(spacings)]
            # The rounding of many elements adds up in the energy, and harms none of them.
            if _standardized_norm(potential, point, own) > _MAX_DRAW_SPACING * x.size**0.25:
                names.append(latent_name(path))
        if names:
            raise RoundingError(
                f"The posterior of {format_names(names)} is narrower than float32's steps at its "
                "mean, so float32 draws cannot show it. Write the model so that the mean is near "
                "0, as by centring the data, or call numpyro.enable_x64() first of all for "
                "float64 draws."
            )

    @functools.cached_property
    def _potential(self) -> Potential | None:
        return self._trace_potential(self._point(self._program.state))

    def _trace_potential(self, point: ChainPoint) -> Potential | None:
        """Trace the potential on the copy of the data that the chains have on the device."""
        program = self._program
        request = dataclasses.replace(self._request, call=program.join_arguments(program.arguments))
        potential = Potential.of(request, program.state, point)
        if potential is None or request.chains.transform is jax.pmap:
            return potential
        copies = program.inputs[len(program.arguments) :]
        return potential.with_copies(program.large_constants, copies)


def roughest_line(potential: Potential, point: ChainPoint) -> LineScan:
    """Return the rougher of two lines: one moves all latents equally, one each by its own size.

    The stiffest latent sets a line's length, and on either line alone some others may move by less
    than a float.
    """
    leaves, signs = jax.tree.leaves(point.position), _random_signs(point)
    relative = [sign * x for sign, x in zip(signs, leaves, strict=True)]
    lines = (LineScan.of(potential, point, direction) for direction in (signs, relative))
    return max(lines, key=lambda line: line.roughness)


def rounding_floor(energy: np.ndarray) -> float:
    """Return the standard deviation of the energy's own rounding: a lower bound on its noise."""
    if not (jnp.issubdtype(energy.dtype, jnp.floating) and np.isfinite(energy).all()):
        return 0.0
    _, exponent = math.frexp(float(np.abs(energy).max()))
    return math.ldexp(float(jnp.finfo(energy.dtype).eps), exponent - 1) / math.sqrt(12)


def _is_in_neck(state: KernelState) -> bool:
    """Return whether the model's own potential has noise there that the chain does not feel."""
    remainder = state.remainder if isinstance(state, LowRankState) else None
    return remainder is not None and bool(np.abs(to_host(remainder)).max() > _NECK_REMAINDER)


def _random_signs(point: ChainPoint) -> list[np.ndarray]:
    """Return a sign for each element. The seed is fixed, so a run always makes the same choice."""
    rng = np.random.default_rng(0)
    leaves = jax.tree.leaves(point.position)
    return [np.asarray(2 * rng.integers(2, size=x.shape, dtype="i1") - 1, x.dtype) for x in leaves]


def _find_length(energy: Callable[[float], float]) -> float:
    start, low, high = energy(0), _MIN_LOG2_LENGTH, _MAX_LOG2_LENGTH
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_short = abs(energy(2**middle) - start) < _ENERGY_CHANGE
        low, high = (middle, high) if is_short else (low, middle)
    return float(2**high)


def _follows_gradients(before: ChainPoint, after: ChainPoint) -> bool:
    """Return whether the energy changed between two points as their gradients predict.

    That proves it smooth without tracing the model. Only a Gaussian posterior passes.
    """
    if after.gibbs_values is not None or after.gradient is None:
        return False
    if before.energy is None or after.energy is None:
        return False
    start, start_gradient, end, end_gradient = (
        np.hstack([np.empty(0, "f4"), *map(np.ravel, jax.tree.leaves(tree))])
        for tree in (before.position, before.gradient, after.position, after.gradient)
    )
    move = end.astype(float) - start
    predicted = move @ (start_gradient.astype(float) + end_gradient) / 2
    error = abs(float(after.energy) - float(before.energy) - predicted)
    has_moved = np.abs(move) > _MIN_MOVE * np.abs(np.spacing(end))
    return bool(has_moved.all() and error <= _SMOOTH_ERROR * min(abs(predicted), 1))


def _possible_descent(potential: Potential, point: ChainPoint) -> float:
    """Estimate how far the energy can fall along its gradient, or without one along any line."""
    slopes = [np.sign(np.nan_to_num(x)) for x in jax.tree.leaves(point.gradient)]
    energy = potential.along(point, slopes or _random_signs(point))
    distances = np.outer([-1, 1], 2 ** np.linspace(_MIN_LOG2_LENGTH, _MAX_LOG2_LENGTH, 12))
    return energy(0) - float(np.nanmin([energy(0), *map(energy, distances.flat)]))


def _draw_spacings(position: PyTree, constrain: PostprocessFn | None) -> Direction:
    """Return how far each unconstrained element must move for its draw to be another float32."""

    def float32_spacing(values: np.ndarray) -> np.ndarray:
        return np.abs(np.spacing(np.asarray(values, np.float32))).astype(float)

    spacings = jax.tree.map(float32_spacing, position)
    if constrain is not None and isinstance(position, dict):
        here = constrain(position)
        there = constrain(jax.tree.map(lambda x: x + _FINITE_DIFFERENCE, position))
        for name, x in position.items():
            if isinstance(here, dict) and name in here and np.shape(here[name]) == np.shape(x):
                slope = np.abs(np.subtract(there[name], here[name])) / _FINITE_DIFFERENCE
                spacing = float32_spacing(here[name]) / np.maximum(slope, np.finfo("f4").tiny)
                spacings[name] = np.maximum(spacings[name], np.minimum(spacing, _MAX_SPACING))
    return jax.tree.leaves(spacings)


def _standardized_norm(potential: Potential, point: ChainPoint, move: Direction) -> float:
    """Return the norm of a move, in units of the posterior's conditional standard deviations."""
    signs = _random_signs(point)
    energy = potential.along(point, [sign * x for sign, x in zip(signs, move, strict=True)])
    curvature = energy(1) + energy(-1) - 2 * energy(0)
    return math.sqrt(curvature) if 0 < curvature < math.inf else 0.0


def _has_large_values(traced: Traced) -> bool:
    """Return whether the first rows of any constant are large, or large beside their range."""
    for array in (*traced.constants, *JaxprStats(traced.jaxpr).constants.values()):
        if np.size(array) < 2 or is_key(array) or array.dtype.kind not in "fiu":
            continue
        rows = next(iter_host_rows(array, _SCANNED_BYTES)).astype(float)
        if not (rows := rows[np.isfinite(rows)]).size:
            continue
        largest = _LARGE_FLOAT if array.dtype.kind == "f" else _LARGE_INTEGER
        if np.abs(rows).max() > (min(largest, _LARGE_FLOAT * np.ptp(rows)) or largest):
            return True
    return False


def _draws_random_numbers(traced: Traced) -> bool:
    return any(name == "random_bits" for name, _ in JaxprStats(traced.jaxpr).operations)


def _narrows_floats(jaxpr: AnyJaxpr) -> bool:
    """Return whether a function that is traced in float64 rounds a value to a narrower float."""

    def widths(atoms: Sequence[Var | Literal]) -> set[int]:
        avals = (x.aval for x in atoms if isinstance(x.aval, jax.core.ShapedArray))
        floats = (x for x in avals if jnp.issubdtype(x.dtype, jnp.floating))
        return {x.dtype.itemsize for x in floats if not x.weak_type}

    return any(
        (8 in widths(equation.invars) and widths(equation.outvars) - {8})
        or any(map(_narrows_floats, inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def _is_float32(point: ChainPoint) -> bool:
    return precision.has_dtype((point.position, point.energy), "float32")


def _float64_error(noise: float, is_narrowed: bool) -> RoundingError:
    remedy = (
        "Part of it is computed in a narrower type all the same. Leave casts such as "
        ".astype(jnp.float32) out of the model, and give starting values as float64."
        if is_narrowed
        else "Leave any huge constant out of it, and check the data's scale and where chains start."
    )
    return RoundingError(
        f"Even with float64, rounding moves the log density by about {noise:.2g}, which would "
        f"spoil the chains. {remedy}"
    )
