"""The types of the values that pass between layers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NewType, Protocol, TypeAlias, TypedDict

import jax
import numpy as np

if TYPE_CHECKING:
    from numpyro.distributions import Distribution
    from numpyro.primitives import CondIndepStackFrame

PyTree: TypeAlias = Any
"""Arrays, or their shapes, in any nest of containers that JAX knows."""
PRNGKey: TypeAlias = jax.Array
Shape: TypeAlias = jax.ShapeDtypeStruct
"""The shape and the dtype of an array, without its values."""
Model: TypeAlias = Callable[..., object]
"""A NumPyro model or guide."""
Array: TypeAlias = np.ndarray | jax.Array
Params: TypeAlias = dict[str, PyTree]
"""The values of a model's or a guide's params, by name."""


class SiteMessage(TypedDict, total=False):
    """The message that NumPyro sends its handlers for one site. Its keys depend on its `type`."""

    type: str
    name: str
    fn: "Distribution"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: PyTree
    is_observed: bool
    scale: jax.typing.ArrayLike | None
    intermediates: list[PyTree]
    cond_indep_stack: "list[CondIndepStackFrame]"
    infer: dict[str, Any]
    stop: bool


ModelTrace: TypeAlias = dict[str, SiteMessage]
"""NumPyro's record of one call of a model, by site."""
Json: TypeAlias = dict[str, Any]
"""Plain data, as a manifest holds it."""

KernelState = NewType("KernelState", object)
"""The state that an MCMC kernel's `sample` takes and returns."""
Position = NewType("Position", object)
"""The part of a kernel's state that is being sampled. Continuous latents are unconstrained."""


class Device(Protocol):
    """A `jax.Device`, which JAX leaves untyped."""

    @property
    def id(self) -> int: ...

    @property
    def platform(self) -> str: ...

    @property
    def device_kind(self) -> str: ...

    def memory_stats(self) -> dict[str, int] | None: ...

    def __hash__(self) -> int: ...


DeviceName: TypeAlias = Device | str
"""A device, or text such as `"cpu"` or `"gpu:1"`."""


class Arguments(NamedTuple):
    """The positional and keyword arguments of a call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
