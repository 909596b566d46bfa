"""Find the row at which a site is invalid. NumPyro checks only values that are not traced."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import MaskedDistribution, constraints
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from .. import _patches, _upstream
from .._runtime.types import Arguments, Model, Params, SiteMessage
from .._tiling.primitive import run_compiled
from .._tiling.transform import cut
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import log_prob_of, trace_model, unchunked


class FirstFault(NamedTuple):
    """The first index along its longest axis at which a condition fails, or `length` if none."""

    position: ArrayLike
    length: ArrayLike

    @classmethod
    def of(cls, holds: ArrayLike) -> "FirstFault":
        holds = jnp.atleast_1d(holds)
        axis = int(np.argmax(holds.shape))
        positions = jax.lax.broadcasted_iota(np.int32, holds.shape, axis)
        length = holds.shape[axis]
        return cls(jnp.where(holds, length, positions).min(initial=length), length)


Faults: TypeAlias = dict[str, FirstFault]
"""The outcome of each check, by its error message without the index and the full stop."""


def describe_fault(faults: Faults) -> str | None:
    """Return the message of the first check that failed, in any chain of a batch, or `None`."""
    for text, (position, length) in faults.items():
        if not isinstance(position, jax.core.Tracer) and np.any(np.less(position, length)):
            where = f", first at index {np.min(position)}" if np.max(length) > 1 else ""
            return f"{text}{where}."
    return None


def _check_parameters(site: SiteMessage, only_traced: bool = True) -> Faults:
    """Check a site's parameters: all, or only those that NumPyro skips for being traced."""
    distribution = site["fn"] if site["type"] == "sample" else None
    faults = {}
    while distribution is not None:
        if not isinstance(getattr(distribution, "arg_constraints", None), dict):
            break
        is_checked = not only_traced or _upstream.is_validating(distribution)
        for name, value in distribution.get_args().items() if is_checked else ():
            constraint = distribution.arg_constraints[name]
            if constraints.is_dependent(constraint):
                continue
            if isinstance(value, jax.core.Tracer) or not only_traced:
                text = (
                    f"The {type(distribution).__name__} distribution at {site['name']!r} got an "
                    f"invalid {name} parameter, which must be {constraint}"
                )
                faults[text] = FirstFault.of(constraint(value))
        distribution = getattr(distribution, "base_dist", None)
    return faults


class ParameterValidator(Messenger):
    """A handler that checks each site's traced parameters, the first time it sees the site."""

    def __init__(self) -> None:
        super().__init__()
        self.faults: Faults = {}

    def postprocess_message(self, msg: SiteMessage) -> None:
        self.faults = _check_parameters(msg) | self.faults

    def require_valid(self) -> None:
        """Raise as NumPyro does for an eager call. Call it once `faults` has been computed."""
        if fault := describe_fault(self.faults):
            raise ValueError(fault)


def describe_bad_row(model: Model, call: Arguments, latents: Params | None = None) -> str | None:
    """Describe the first row with an invalid parameter or a non-finite density, if any."""
    order: list[str] = []

    def faults() -> list[FirstFault]:
        given = handlers.substitute(handlers.seed(model, 0), dict(latents or {}))
        given = handlers.substitute(given, substitute_fn=init_to_uniform)
        with _patches.validating(False):
            trace = trace_model(given, call)
        sites = [site for site in trace.values() if site["type"] == "sample"]
        found = {k: v for site in sites for k, v in _check_parameters(site, False).items()}
        for site in sites:
            is_finite = jnp.isfinite(log_prob_of(site))
            if site["is_observed"] and not isinstance(site["fn"], MaskedDistribution):
                is_finite &= site["fn"].support(site["value"])  # as validation would have it
            text = f"The log probability of {site['name']!r} is not finite"
            found[text] = FirstFault.of(is_finite)
        order[:] = found
        return list(found.values())

    # The call has failed already, and its own error is to be raised whatever happens here.
    with contextlib.suppress(Exception), _upstream.outside_traces(), _patches.only_handlers([]):
        with _patches.ignoring_warnings(), unchunked():
            traced = Traced.of(cut(faults))
        return describe_fault(dict(zip(order, run_compiled(traced), strict=True)))
    return None


@contextlib.contextmanager
def explaining_invalid_parameters(model: Model | None, call: Arguments) -> Iterator[None]:
    """Add the site and the row to NumPyro's own error for an invalid parameter."""
    try:
        yield
    except ValueError as error:
        is_numpyros = str(error).endswith("parameter.") and " got invalid " in str(error)
        if model is None or not is_numpyros or not (fault := describe_bad_row(model, call)):
            raise
        raise ValueError(f"{error} {fault}") from error
