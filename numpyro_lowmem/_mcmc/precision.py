"""`NoiseWatch`: deciding, at fixed steps of warmup, whether rounding would spoil a chain."""

import dataclasses
import functools
import math

import jax
import numpy as np

from .. import _upstream
from .._runtime.devices import uses_x64
from .._runtime.messages import listing
from .._runtime.types import KernelState
from .._tracing import float64
from . import rounding
from .program import Program
from .rounding import ChainPoint, Potential, moving_part, point_of
from .scheduler import Lane, NoiseCheck

# Noise with a deviation of s costs 0.56 s of the acceptance rate, however small the step. Once that
# is all that the target leaves, warmup shrinks the step size to nothing. This keeps it under half.
_NOISE_PER_REJECTION, _MOST_NOISE = 0.75, 0.15
_FIRST_CHECK = 20
# While a step size collapses, a few steps can take hours. So checks go by work too.
_GRADIENTS_PER_CHECK = 2000
# A chain starts far out, where its energy is huge and noisy, and harmlessly so while it falls by
# this many times the noise between two checks. It has until warmup's end, or this step if later.
_FALLING, _LEAST_TIME_TO_FALL = 1000, 100
# It may also stand still there while its step size shrinks, but after this long it is stuck.
_MOST_WAITING_STEPS, _MOST_WAITING_WORK = 200, 20_000
# Draws that are rounded in steps of so many deviations come out 2% too wide.
_COARSEST_DRAWS = 0.7
# A larger position is not kept from one check to the next.
_MOST_KEPT_ELEMENTS = 1000


class RoundingError(FloatingPointError):
    """Rounding would spoil the chains, or their draws."""


class NeedsFloat64(RoundingError):
    """The run is to start again in float64. Its argument is the noise that float32 has."""


class NoiseWatch:
    """Checks each lane at steps 20, 40, 80 and so on until it has settled, and at warmup's end.

    Only the chain decides the outcome, and not the clock, the blocks or where a run was resumed.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._request = program, program.request
        inner, _ = moving_part(program.request.kernel, program.state)
        rejections = 1 - _upstream.target_acceptance(inner)
        self._limit = min(_NOISE_PER_REJECTION * rejections, _MOST_NOISE)
        self._last = max(program.request.schedule.warmup_steps, _LEAST_TIME_TO_FALL)
        self._total = program.request.schedule.total_steps
        self._earlier: dict[int, ChainPoint] = {}

    def see(self, lane: Lane) -> None:
        """Make a check that is due. It may trace the model.

        :raises NeedsFloat64: if float32 would spoil the chain, and float64 would not.
        :raises RoundingError: if float64 cannot help.
        """
        assert lane.state is not None
        point, is_last = self._point(lane.state), lane.step >= self._last
        energy, is_final = self._energy(point), is_last or lane.step == self._total > 0
        is_first = lane.check.energy is None and not is_last
        earlier, has_settled = self._earlier.pop(lane.number, None), False
        if not (is_first or (earlier and rounding.follows_gradients(earlier, point))):
            fall = 0.0 if is_last or lane.check.energy is None else lane.check.energy - energy
            is_early = lane.step < _MOST_WAITING_STEPS and lane.gradients.max() < _MOST_WAITING_WORK
            may_wait = not is_last and bool(is_early or uses_x64())
            has_settled = self._check(point, fall, is_final, may_wait)
        if self._request.in_float64 and is_final:
            self._require_room_in_float32(point)
        # A model may count its calls, as NumPyro's tests do. Where stock replays it, stock also
        # runs it once for the shapes, and our trace of the potential takes that call's place.
        size = sum(map(np.size, jax.tree.leaves(point.position)))
        if size <= _MOST_KEPT_ELEMENTS and not self._program.replays_model:
            self._earlier[lane.number] = point
        lane.check = NoiseCheck(None) if is_last else self._next_check(lane, energy, has_settled)

    def spoils(self, state: KernelState) -> bool:
        """Whether rounding has spoilt a lane that has finished its warmup."""
        try:
            self._check(self._point(state), 0.0, is_final=True, may_wait=False)
        except RoundingError:
            return True
        return False

    def _next_check(self, lane: Lane, energy: float, has_settled: bool) -> NoiseCheck:
        doubled = _FIRST_CHECK << (lane.step // _FIRST_CHECK).bit_length()
        step = self._last if has_settled else min(doubled, self._last)
        taken = int(lane.gradients.max())
        gradients = taken + max(_GRADIENTS_PER_CHECK, 3 * taken * has_settled)
        return NoiseCheck(
            step=min(step, self._total) if lane.step < self._total else step,
            # Mapped chains cannot stop at a count of gradients.
            gradients=None if self._request.chains.transform else gradients,
            energy=energy if math.isfinite(energy) else 0.0,
        )

    def _point(self, state: KernelState) -> ChainPoint:
        return point_of(self._request.kernel, state, self._request.chains.width > 1)

    def _energy(self, point: ChainPoint) -> float:
        if point.energy is not None:
            return float(point.energy.max())
        return math.nan if self._potential is None else self._potential.at(point)

    def _check(self, point: ChainPoint, fall: float, is_final: bool, may_wait: bool) -> bool:
        """Raise if the noise is too large, unless the chain is falling. True if it has settled.

        With `may_wait`, a chain that stands still far above the posterior counts as falling.
        """
        least = 0.0 if point.energy is None else rounding.last_rounding(point.energy)
        if least > self._limit and fall > _FALLING * least:
            return False
        line = None
        if least <= self._limit and self._can_be_rough(point):
            assert self._potential is not None
            line = rounding.roughest_line(self._potential, point)
        noise = max(least, line.roughness if line else 0.0)
        if fall > _FALLING * max(noise, self._limit):
            return False
        if noise <= self._limit:
            if is_final and line is not None and not uses_x64():
                self._check_large_values(line, point)
            return True
        potential = self._potential
        if may_wait and potential and rounding.possible_fall(potential, point) > _FALLING * noise:
            return False
        if uses_x64():
            raise _beyond_help(noise, is_narrowed=line is not None or _is_narrow(point))
        if potential is None or self._is_rounding(noise, line, point):
            raise NeedsFloat64(noise)
        return True

    def _can_be_rough(self, point: ChainPoint) -> bool:
        """In float64 throughout, only the size of an energy can make it so."""
        if self._potential is None:
            return False
        jaxpr = self._potential.traced.jaxpr
        return not uses_x64() or _is_narrow(point) or rounding.narrows_floats(jaxpr)

    def _is_rounding(self, noise: float, line: rounding.Line | None, point: ChainPoint) -> bool:
        """Whether float64 takes the roughness away. If not, the model itself has kinks or jumps."""
        spoils = (
            f"float32 rounds the log density by about {noise:.2g}, which would spoil the chains"
        )
        try:
            potential, exact = self._in_float64(line, point)
        except Exception as error:
            raise RoundingError(
                f"{spoils}, and the model fails in float64 (see above). Leave dtypes such as "
                "jnp.float32 out of it, and pass its data as NumPy's float64."
            ) from error
        if rounding.draws_random_numbers(potential.traced.jaxpr):
            raise RoundingError(
                f"{spoils}, and in float64 the model would draw other random numbers from its own "
                "key. Draw them outside the model, or call numpyro.enable_x64() first of all."
            )
        if line is None or exact is None:
            return True
        if exact.roughness > self._limit and rounding.narrows_floats(potential.traced.jaxpr):
            raise _beyond_help(exact.roughness, is_narrowed=True)
        return line.error_against(exact) > self._limit

    def _check_large_values(self, line: rounding.Line, point: ChainPoint) -> None:
        """Data such as timestamps can lose its detail in float32, and leave the energy smooth."""
        assert self._potential is not None
        traced = self._potential.traced
        if not rounding.has_large_values(traced) or rounding.draws_random_numbers(traced.jaxpr):
            return
        try:
            _, exact = self._in_float64(line, point)
        except TypeError:  # the model has dtypes of its own, and nothing shows it to be wrong
            return
        if exact is not None and (error := line.error_against(exact)) > _MOST_NOISE:
            raise NeedsFloat64(error)

    def _in_float64(
        self, line: rounding.Line | None, point: ChainPoint
    ) -> tuple[Potential, rounding.Line | None]:
        with float64.x64_if(True):
            wide = point._replace(position=float64.widened(point.position))
            potential = self._traced(wide)
            assert potential is not None
            return potential, line and line.again(potential, wide)

    def _require_room_in_float32(self, point: ChainPoint) -> None:
        """The chain is right in float64, but its draws are to be float32."""
        if (potential := self._potential) is None:
            return
        constrain = None if point.held else self._program.postprocess(self._request.call)
        steps = rounding.float32_steps(point.position, constrain)
        if rounding.coarseness(potential, point, steps) <= _COARSEST_DRAWS:
            return
        names = []
        for leaf, (path, x) in enumerate(jax.tree.leaves_with_path(point.position)):
            own = [step * (number == leaf) for number, step in enumerate(steps)]
            # The rounding of many elements adds up in the energy, and harms none of them.
            if rounding.coarseness(potential, point, own) > _COARSEST_DRAWS * x.size**0.25:
                names.append(jax.tree_util.keystr(path, simple=True) or "the position")
        if names:
            raise RoundingError(
                f"The posterior of {listing(names)} is narrower than float32's steps at its mean, "
                "so float32 draws cannot show it. Write the model so that the mean is near 0, as "
                "by centring the data, or call numpyro.enable_x64() first of all for float64 draws."
            )

    @functools.cached_property
    def _potential(self) -> Potential | None:
        return self._traced(self._point(self._program.state))

    def _traced(self, point: ChainPoint) -> Potential | None:
        """It shares the copy of the data that the chains have on the device."""
        program = self._program
        call = program.join(program.arguments)
        potential = Potential.of(
            dataclasses.replace(self._request, call=call), program.state, point
        )
        if potential is None or self._request.chains.transform is jax.pmap:
            return potential
        return potential.placed(program.large_constants, program.inputs[len(program.arguments) :])


def _is_narrow(point: ChainPoint) -> bool:
    return float64.has_dtype((point.position, point.energy), "float32")


def _beyond_help(noise: float, is_narrowed: bool) -> RoundingError:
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
