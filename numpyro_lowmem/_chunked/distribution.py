"""`RowDistribution`: what a trace of a chunked model holds for a site that runs over the rows."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from numpyro.distributions import Delta, Distribution, ExpandedDistribution, kl_divergence


class RowDistribution(Distribution):
    """It stands for a distribution whose parameters have not been computed, as they may not fit.

    The log density of the site's own value is computed in chunks. Anything else that it is asked
    is left to the real distribution, which then holds its parameters for all the rows.
    """

    value: Any
    """The site's."""
    compute_log_prob: Callable[[], Any] | None
    compute_whole: Callable[[], Distribution]

    def __init__(self, real: Distribution, support: Any) -> None:
        self._support = support
        self.has_enumerate_support = real.has_enumerate_support
        self._has_rsample = real.has_rsample
        super().__init__(real.batch_shape, real.event_shape, validate_args=False)

    @functools.cached_property
    def whole(self) -> Distribution:
        return self.compute_whole()

    def log_prob(self, value: Any, *intermediates: Any) -> Any:
        if value is self.value and self.compute_log_prob is not None:
            return self.compute_log_prob()
        return self.whole.log_prob(value, *intermediates)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return self.whole.support if self._support is None else self._support

    @property
    def has_rsample(self) -> bool:
        return self._has_rsample

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "compute_")):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def total(self, scale: Any) -> Any:
        """The site's term of the log density."""
        log_prob = self.log_prob(self.value)
        return (log_prob if scale is None else scale * log_prob).sum()

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.whole,), None

    @classmethod
    def tree_unflatten(cls, aux_data: Any, params: Any) -> Any:
        return params[0]

    def __deepcopy__(self, memo: object) -> "RowDistribution":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A guide is pickled with its first trace, of which it needs shapes and supports."""
        lost = {"value": None, "compute_log_prob": None, "compute_whole": _lost}
        return {name: x for name, x in vars(self).items() if name != "whole"} | lost


def _lost() -> NoReturn:
    raise ValueError("The parameters of a chunked model's row site are not pickled.")


def _of_whole(name: str) -> property:
    return property(lambda self: getattr(self.whole, name))


for _name in (
    *("sample", "sample_with_intermediates", "enumerate_support", "entropy", "cdf", "icdf"),
    *("mean", "variance", "validate_args", "get_args"),
):
    setattr(RowDistribution, _name, _of_whole(_name))


def _divergence(*pair: Distribution) -> Any:
    """Without it, `TraceMeanField_ELBO` would estimate what it computes exactly for the whole."""
    return kl_divergence(*(x.whole if isinstance(x, RowDistribution) else x for x in pair))


for _other in (RowDistribution, Distribution, ExpandedDistribution, Delta):
    kl_divergence.add((RowDistribution, _other), _divergence)
    kl_divergence.add((_other, RowDistribution), _divergence)
