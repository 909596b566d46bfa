"""`RowDistribution`, which replaces a site's distribution in the trace of a chunked model."""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
from jax.typing import ArrayLike
from numpyro.distributions import Delta, Distribution, ExpandedDistribution, kl_divergence
from numpyro.distributions.constraints import Constraint

from .._pickles import stable

# `Distribution` defines these, so `__getattr__` would not forward them.
_FORWARDED = (
    *("sample", "sample_with_intermediates", "enumerate_support", "entropy", "cdf", "icdf"),
    *("mean", "variance", "validate_args", "get_args"),
)


@stable
class RowDistribution(Distribution):
    """A lazy proxy for a distribution whose parameters have a value for each row, and may not fit.

    The log density of the site's own value is computed in chunks. Any other use is forwarded to the
    real distribution, whose parameters are then computed for all the rows.
    """

    value: object
    """The site's value."""
    compute_log_prob: Callable[[], jax.Array] | None
    compute_whole: Callable[[], Distribution]

    def __init__(self, real: Distribution, support: Constraint | None) -> None:
        self._support = support
        self.has_enumerate_support = real.has_enumerate_support
        self._has_rsample = real.has_rsample
        super().__init__(real.batch_shape, real.event_shape, validate_args=False)

    @functools.cached_property
    def whole(self) -> Distribution:
        """The real distribution."""
        return self.compute_whole()

    def log_prob(self, value: object, *intermediates: object) -> jax.Array:
        if value is self.value and self.compute_log_prob is not None:
            return self.compute_log_prob()
        return self.whole.log_prob(value, *intermediates)

    def total(self, scale: ArrayLike | None) -> jax.Array:
        """Return the site's term of the model's log density."""
        log_prob = self.log_prob(self.value)
        return (log_prob if scale is None else scale * log_prob).sum()

    @property
    def support(self) -> Constraint:
        return self.whole.support if self._support is None else self._support

    @property
    def has_rsample(self) -> bool:
        return self._has_rsample

    def __getattr__(self, name: str) -> object:
        if name.startswith(("__", "compute_")):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def tree_flatten(self) -> tuple[tuple[Distribution], None]:
        return (self.whole,), None

    @classmethod
    def tree_unflatten(cls, aux_data: None, params: tuple[Distribution]) -> Distribution:
        return params[0]

    def __deepcopy__(self, memo: object) -> "RowDistribution":
        return self

    def __getstate__(self) -> dict[str, object]:
        """A guide is pickled with its first trace, of which it needs only shapes and supports."""
        dropped = {"value": None, "compute_log_prob": None, "compute_whole": _raise_not_pickled}
        return {name: x for name, x in vars(self).items() if name != "whole"} | dropped


@stable
def _raise_not_pickled() -> NoReturn:
    raise ValueError("The parameters of a chunked model's row site are not pickled.")


def _forward(name: str) -> property:
    return property(lambda self: getattr(self.whole, name))


def _kl_of_whole(*pair: Distribution) -> jax.Array:
    """Let `TraceMeanField_ELBO` use the exact KL divergence wherever it would without chunks."""
    return kl_divergence(*(x.whole if isinstance(x, RowDistribution) else x for x in pair))


for _name in _FORWARDED:
    setattr(RowDistribution, _name, _forward(_name))

for _other in (RowDistribution, Distribution, ExpandedDistribution, Delta):
    kl_divergence.add((RowDistribution, _other), _kl_of_whole)
    kl_divergence.add((_other, RowDistribution), _kl_of_whole)
