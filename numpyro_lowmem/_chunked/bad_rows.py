"""Finding the row at which a site is invalid. NumPyro checks only values that are not traced."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import MaskedDistribution, constraints
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from .. import _patches, _upstream
from .._runtime.types import Arguments, Model, SiteMessage
from .._tiling.primitive import run
from .._tiling.transform import cut
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import unchunked


class FirstFault(NamedTuple):
    """Where a condition first fails along its longest axis, or else that axis's length."""

    position: Any
    length: Any

    @classmethod
    def of(cls, holds: Any) -> "FirstFault":
        holds = jnp.atleast_1d(holds)
        axis = int(np.argmax(holds.shape))
        positions = jax.lax.broadcasted_iota(np.int32, holds.shape, axis)
        length = holds.shape[axis]
        return cls(jnp.where(holds, length, positions).min(initial=length), length)


Faults = dict[str, FirstFault]
"""By the sentence to say of each, which lacks its index and its full stop."""


def described(faults: Faults) -> str | None:
    """The first of the faults that is one. With a batch of chains, any chain's counts."""
    for text, (position, length) in faults.items():
        if not isinstance(position, jax.core.Tracer) and np.any(np.less(position, length)):
            return (
                f"{text}, first at index {np.min(position)}." if np.max(length) > 1 else f"{text}."
            )
    return None


def parameter_faults(site: SiteMessage, only_traced: bool = True) -> Faults:
    """Those of the parameters that NumPyro validates, or without `only_traced` of all."""
    distribution: Any = site["fn"] if site["type"] == "sample" else None
    faults = {}
    while isinstance(getattr(distribution, "arg_constraints", None), dict):
        is_checked = not only_traced or _upstream.validates(distribution)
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


class ParameterWatch(Messenger):
    """Collects the `faults` of the parameters that each site has when it is first met."""

    def __init__(self) -> None:
        super().__init__()
        self.faults: Faults = {}

    def postprocess_message(self, msg: SiteMessage) -> None:
        self.faults = parameter_faults(msg) | self.faults

    def require_valid(self) -> None:
        """Raise as NumPyro does for an eager call. Call it once the faults have their values."""
        if fault := described(self.faults):
            raise ValueError(fault)


def bad_row(model: Model, call: Arguments, latents: Mapping[str, Any] | None = None) -> str | None:
    """A sentence on the first row with an invalid parameter, or a density that is not finite."""
    order: list[str] = []

    def faults() -> list[FirstFault]:
        given = handlers.substitute(handlers.seed(model, 0), dict(latents or {}))
        given = handlers.substitute(given, substitute_fn=init_to_uniform)
        with _patches.validating(False):
            trace = handlers.trace(given).get_trace(*call.args, **call.kwargs)
        sites = [site for site in trace.values() if site["type"] == "sample"]
        found = {k: v for site in sites for k, v in parameter_faults(site, False).items()}
        for site in sites:
            is_finite = jnp.isfinite(site["fn"].log_prob(site["value"]))
            if site["is_observed"] and not isinstance(site["fn"], MaskedDistribution):
                is_finite &= site["fn"].support(site["value"])  # as validation would have it
            text = f"The log probability of {site['name']!r} is not finite"
            found[text] = FirstFault.of(is_finite)
        order[:] = found
        return list(found.values())

    # The call has failed already, and its own error is to be raised whatever happens here.
    with contextlib.suppress(Exception), jax.core.eval_context(), _patches.only_handlers([]):
        with _patches.ignoring_warnings(), unchunked():
            traced = Traced.of(cut(faults))
        return described(dict(zip(order, run(traced), strict=True)))
    return None


@contextlib.contextmanager
def naming_rows(model: Model | None, call: Arguments) -> Iterator[None]:
    """Add the site and the row to NumPyro's own error for an invalid parameter."""
    try:
        yield
    except ValueError as error:
        is_numpyros = str(error).endswith("parameter.") and " got invalid " in str(error)
        if model is None or not is_numpyros or not (fault := bad_row(model, call)):
            raise
        raise ValueError(f"{error} {fault}") from error
