"""`hpdi`: NumPyro's interval, a few elements at a time."""

from typing import Any

import numpy as np
from numpyro import diagnostics

from .._arrays.draw_array import is_lazy
from .._arrays.reducible import apply_along
from .._pickles import stable

_stock_hpdi = diagnostics.hpdi


@stable
def hpdi(x: Any, prob: float = 0.9, axis: int = 0) -> np.ndarray:
    """`numpyro.diagnostics.hpdi`, which reads a `DrawArray` within the memory budget.

    :param x: the draws, as an array or a `DrawArray`.
    :param prob: the mass of the narrowest interval.
    :param axis: the axis of the draws. In the result it has the lower and the upper end.
    :return: a NumPy array whose `axis` has a length of 2.
    """
    if not is_lazy(x):
        return _stock_hpdi(x, prob, axis)
    if not x.size:
        return _stock_hpdi(x.to_numpy(), prob, axis)
    return apply_along(lambda values: _stock_hpdi(values, prob), x, axis, size=2)
