"""The log-likelihood as a function of one draw."""

from numpyro.infer import log_likelihood as stock_log_likelihood

from .._runtime.types import Arguments
from .function import DrawFunction
from .guard import Guard
from .samples import Samples


def trace_likelihood(guard: Guard, samples: Samples, call: Arguments) -> DrawFunction:
    """It returns a dict by observed site. `guard` wraps the model."""

    def model() -> None:  # the model's keywords may be named like stock's own
        guard(*call.args, **call.kwargs)

    return samples.trace(lambda draw: stock_log_likelihood(model, draw, batch_ndims=0))
