"""Noticing an energy so large that its floating-point type cannot show a step's change in it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from .._runtime.devices import uses_x64
from .._runtime.messages import warn_and_go_on
from .._runtime.types import KernelState
from .kernels import statistic
from .lane import Lane

# A proposal is accepted by a difference of energies, which matters on a scale of 1. In float32
# this spacing begins at an energy of 2 ** 21, about two million.
_COARSE_SPACING = 0.25
# A chain can stand still for a dozen steps while warmup shrinks its first step size.
_LEVEL_STEPS = 40
# A fall of so many spacings is rounding.
_LEVEL_SPACINGS = 4


class EnergyWatch:
    """Warns, once, if the chains' potential energy is too coarse where they have settled."""

    def __init__(self, state: KernelState) -> None:
        """`state` is any lane's, for the type of its energy."""
        energy = statistic(state, "potential_energy")
        self._dtype = None if energy is None else energy.dtype
        self._is_over = self._dtype is None or not jnp.issubdtype(self._dtype, jnp.floating)
        self._earlier: dict[int, tuple[int, np.ndarray]] = {}
        self._levelled: dict[int, np.ndarray] = {}

    def see(self, lanes: Sequence[Lane]) -> None:
        """Look at chains under way. They start far out, so a falling energy says nothing."""
        if self._is_over:
            return
        begun = [lane for lane in lanes if lane.step and lane.energy.size]
        # One chain may be stuck far out for a while, so all must agree.
        agree = [self._has_levelled(lane) and self._is_coarse(lane.energy).all() for lane in begun]
        if agree and all(agree):
            self._warn(begun[0].energy)

    def see_last(self, lanes: Sequence[Lane]) -> None:
        """Look at where the chains have ended."""
        for lane in lanes:
            if not self._is_over and lane.step and (coarse := self._is_coarse(lane.energy)).any():
                self._warn(lane.energy[coarse])

    def _has_levelled(self, lane: Lane) -> bool:
        """Whether each of its chains has had a stretch of steps in which it did not fall."""
        step, energy = lane.step, lane.energy
        then, before = self._earlier.setdefault(lane.number, (step, energy))
        levelled = self._levelled.setdefault(lane.number, np.zeros(energy.shape, bool))
        if step - then >= _LEVEL_STEPS:
            self._earlier[lane.number] = step, energy
            levelled |= energy >= before - _LEVEL_SPACINGS * self._spacing(before)
        return bool(levelled.all())

    def _spacing(self, energy: np.ndarray) -> np.ndarray:
        """The gap to the next number of the energy's type. It is NaN where that is not finite."""
        _, exponent = np.frexp(energy)
        gap = np.ldexp(float(jnp.finfo(self._dtype).eps), exponent - 1)
        return np.where(np.isfinite(energy), gap, np.nan)

    def _is_coarse(self, energy: np.ndarray) -> np.ndarray:
        return self._spacing(energy) >= _COARSE_SPACING

    def _warn(self, energy: np.ndarray) -> None:
        self._is_over = True
        if self._dtype == np.float64:
            remedy = "Leave any huge constant out of the log density, and check the data's scale."
        elif uses_x64():
            remedy = "numpyro.enable_x64() is on, so give the latents and their sum as float64."
        else:
            remedy = (
                "Call numpyro.enable_x64() at the start of the program; the data can stay float32."
            )
        warn_and_go_on(
            f"The log density is about {-energy[0]:.3g}, where {self._dtype} moves in steps of "
            f"{self._spacing(energy)[0]:g}. The sampler needs differences well under 1, so this is "
            f"too coarse: its step size may collapse, and its draws may be wrong. {remedy}"
        )
