"""Whether the loss of a fit has settled."""

import math
from collections.abc import Iterator

import numpy as np

from ..standing import counted, number
from .findings import Finding

LEAST_STEPS = 100
# The last two fifths of the steps are compared, each by the medians of some stretches of it.
_STRETCHES = 5
_STANDARD_ERRORS = 3
# A change of the ELBO by less than this, in nats, is no matter however sure it is.
_SLIGHT = 0.5
# A noisy loss counts as level only if what it could hide is this small a share of its whole fall.
_SHARE_OF_FALL, _FIRST = 0.05, 9
UNCLEAR = "The loss is too noisy to judge"


def loss_findings(losses: np.ndarray, is_out_of_patience: bool = False) -> Iterator[Finding]:
    longer = 'Fit for longer: raise num_steps and pass if_exists="resume".'
    if is_out_of_patience:
        longer = "Fit again with more patience or more smoothing."
    if (bad := np.flatnonzero(~np.isfinite(losses))).size:
        is_at_end = bad[-1] == len(losses) - 1
        yield Finding(
            "fault" if is_at_end else "caution",
            "Losses that are not finite",
            f"The loss is NaN or infinite at {counted(bad.size, 'step')}, first at step "
            f"{bad[0]:,}.",
            "Lower the learning rate or clip the gradients, start from better values, and look for "
            "missing values in the data.",
        )
    losses = losses[np.isfinite(losses)]
    if len(losses) < LEAST_STEPS:
        text = f"It takes {LEAST_STEPS} losses to see a trend, and there are {len(losses)}."
        yield Finding("fault", "Too few steps", text, longer)
        return
    length = len(losses) // (5 * _STRETCHES)
    stretches = losses[-2 * _STRETCHES * length :].astype(float).reshape(2, _STRETCHES, length)
    medians = np.median(stretches, axis=2)
    before, last = medians.mean(axis=1)
    noise = _STANDARD_ERRORS * math.sqrt(medians.var(axis=1, ddof=1).sum() / _STRETCHES)
    least, span = max(noise, _SLIGHT), counted(_STRETCHES * length, "step")
    moved = f"Over the last {span} it was {number(abs(before - last))}"
    if before - last > least:
        yield Finding(
            "fault",
            "The loss is still falling",
            f"{moved} lower than over those before.",
            f"{longer} Or raise the learning rate.",
        )
    elif last - before > least:
        text = f"{moved} higher than over those before."
        yield Finding("fault", "The loss is rising", text, "Lower the learning rate.")
    elif noise > _SLIGHT and not least < _SHARE_OF_FALL * (np.median(losses[:_FIRST]) - last):
        yield Finding(
            "caution",
            UNCLEAR,
            f"A fall of {number(least)} in {span} would not show, and the loss has not fallen by "
            "much more than that since the start. So the fit may have hardly begun.",
            "Raise the learning rate, fit for longer, or use more particles or larger batches.",
        )
    else:
        yield Finding(
            "note",
            "The loss has settled",
            f"It is about {number(last, 5)}, and over the last {span} it changed by less than "
            f"{number(least)}, the least that would show. That does not say that the guide is "
            "close to the posterior.",
        )
