"""The one table from stock object to drop-in."""

from types import MappingProxyType, ModuleType
from typing import Any

import numpyro

from .._diagnostics.intervals import hpdi
from .._diagnostics.summary import summary
from .._diagnostics.table import print_summary
from .._mcmc.mcmc import LowMemMCMC
from .._predict.likelihood import log_likelihood
from .._predict.predictive import BatchedPredictive
from .._svi.autoguides import DROP_INS
from .._svi.guide import AutoLowRank
from .._svi.svi import LowMemSVI

_table: dict[Any, Any] = {
    numpyro.infer.MCMC: LowMemMCMC,
    numpyro.infer.SVI: LowMemSVI,
    numpyro.infer.Predictive: BatchedPredictive,
    numpyro.infer.log_likelihood: log_likelihood,
    numpyro.infer.autoguide.AutoLowRankMultivariateNormal: AutoLowRank,
    **DROP_INS,
    numpyro.diagnostics.hpdi: hpdi,
    numpyro.diagnostics.summary: summary,
    numpyro.diagnostics.print_summary: print_summary,
}

registry = MappingProxyType(_table)
"""A read-only mapping from each of NumPyro's objects to its drop-in. `register` adds to it."""


def drop_in_for(value: Any) -> Any:
    """The drop-in for `value`, or `value` itself. It may be anything, hashable or not."""
    return next((ours for stock, ours in _table.items() if stock is value), value)


def stock_for(value: Any) -> Any:
    """The stock object that `value` stands for, or `value` itself."""
    return next((stock for stock, ours in _table.items() if ours is value), value)


def require_stock(stock: Any) -> None:
    home = getattr(stock, "__module__", None) or ""
    if not callable(stock) or isinstance(stock, ModuleType) or home.partition(".")[0] != "numpyro":
        raise TypeError(
            "register takes one of NumPyro's classes or functions first, as in "
            f"@register(numpyro.infer.NUTS), and its drop-in second. It got {stock!r} first."
        )


def add(stock: Any, drop_in: Any) -> None:
    """Check an entry, and make it. A stock object as its own drop-in removes the entry."""
    if isinstance(stock, type) and not (isinstance(drop_in, type) and issubclass(drop_in, stock)):
        raise TypeError(
            f"A drop-in for {stock.__name__} must be a subclass of it, and {drop_in!r} is not."
        )
    if not callable(drop_in):
        raise TypeError(f"A drop-in for {stock.__name__} must be callable, and {drop_in!r} is not.")
    if drop_in is stock:
        _table.pop(stock, None)
    else:
        _table[stock] = drop_in
