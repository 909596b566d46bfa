"""The loss of a fit: adding it up in one order, and reporting one that is not finite."""

import copy
from typing import Any

import numpy as np
from numpyro.infer import ELBO, Trace_ELBO

from .._runtime.messages import warn_and_go_on


def reproducible(loss: Any) -> Any:
    """`Trace_ELBO` adds its sites in the order of a set, which differs from process to process.

    The last bits of the loss then do too, and a resumed fit would not repeat an unbroken one.
    """
    return _SortedSum(loss) if type(loss) is Trace_ELBO and loss.sum_sites else loss


class _SortedSum(ELBO):
    def __init__(self, loss: Trace_ELBO) -> None:
        super().__init__()
        self._by_site = copy.copy(loss)
        self._by_site.sum_sites = False

    def loss_with_mutable_state(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        result = self._by_site.loss_with_mutable_state(*args, **kwargs)
        terms = (result["loss"][site] for site in sorted(result["loss"]))
        return {**result, "loss": sum(terms, start=0.0)}


def report_bad_step(step: int, loss: Any, outcome: str) -> None:
    """`step` counts from 0. `outcome` ends in a word such as "before"."""
    is_finite = np.isfinite(np.asarray(loss)).all()
    warn_and_go_on(
        f"{'The update is not finite' if is_finite else f'The loss is {loss}'} at step {step + 1} "
        f"(losses[{step}]). {outcome} that step. Check the data for NaNs. Try a smaller step "
        "size, clipped gradients, or stable_update, which skips such steps."
    )


class LossWatch:
    """Reports the first loss of a hand-written loop that is not finite."""

    def __init__(self) -> None:
        self._step = 0
        self._has_reported = False

    def see(self, loss: Any) -> None:
        if not self._has_reported and not np.isfinite(np.asarray(loss)).all():
            self._has_reported = True
            outcome = "States are never overwritten, so you can go on from one before"
            report_bad_step(self._step, loss, outcome)
        self._step += 1
