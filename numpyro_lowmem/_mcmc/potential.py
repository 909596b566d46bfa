"""A kernel's potential energy, evaluated outside its step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .. import _upstream
from .._runtime.devices import to_host
from .._runtime.types import KernelState, PyTree
from .._tracing import lifting
from .._tracing.compiling import cache_of
from .._tracing.identity import program_key
from .._tracing.traced import Constant, Traced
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
