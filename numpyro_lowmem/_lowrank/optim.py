"""An optimiser that keeps almost nothing for the low-rank factor."""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from .._pickles import stable
from .._runtime.types import Params


@stable
def factored_adam(
    step_size: float | Callable[[jax.Array], ArrayLike], b1: float = 0.9, b2: float = 0.999
) -> Any:
    """Adam, except for the factors of low-rank guides, which get Adafactor's scaling.

    For each parameter named `*_cov_factor` it keeps D + rank numbers in place of Adam's
    2·D·rank: no momentum, and second moments that are a product of row and column averages.

    :param step_size: a number or an optax schedule.
    :param b1: the decay of Adam's momentum, for the other parameters.
    :param b2: the decay of their second moments.
    :return: an optax optimiser, for `LowMemSVI` or stock `SVI`.
    """
    import optax

    # `optax.adafactor` would leave a thin factor unfactored, and would scale steps by the
    # factor's own size, which starts at zero.
    scalings = {
        "factor": optax.scale_by_factored_rms(min_dim_size_to_factor=2),
        "other": optax.scale_by_adam(b1, b2),
    }
    return optax.chain(optax.partition(scalings, _labels), optax.scale_by_learning_rate(step_size))


@stable
def _labels(params: Params) -> dict[str, str]:
    return {name: "factor" if name.endswith("_cov_factor") else "other" for name in params}
