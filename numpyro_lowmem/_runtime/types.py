"""The types of the values that pass between layers."""

from collections.abc import Callable
from typing import Any, NamedTuple, NewType, Protocol, TypeAlias

import jax

PyTree: TypeAlias = Any
"""Arrays, or their shapes, in any nest of containers that JAX knows."""
PRNGKey: TypeAlias = jax.Array
Shape: TypeAlias = jax.ShapeDtypeStruct
"""The shape and the dtype of an array, without its values."""
Model: TypeAlias = Callable[..., object]
"""A NumPyro model or guide."""
ModelTrace: TypeAlias = dict[str, dict[str, Any]]
"""NumPyro's record of one call of a model, by site."""
Json: TypeAlias = dict[str, Any]
"""Plain data, as a manifest holds it."""

KernelState = NewType("KernelState", object)
"""What an MCMC kernel's `sample` takes and returns."""
Position = NewType("Position", object)
"""The part of a kernel's state that is being sampled. Continuous latents are unconstrained."""


class Device(Protocol):
    """A `jax.Device`, which JAX gives no type that can be checked."""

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
    """What a model is called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
