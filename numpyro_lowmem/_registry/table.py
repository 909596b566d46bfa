"""The table of drop-ins, and the modules of `infer/` that answer from it."""

import importlib
from collections.abc import Callable
from types import MappingProxyType, ModuleType
from typing import Any

import numpyro

from .._diagnostics.printing import print_summary
from .._diagnostics.summary import hpdi, summary
from .._mcmc.mcmc import LowMemMCMC
from .._predict.likelihood import log_likelihood
from .._predict.predictive import BatchedPredictive
from .._svi.autoguides import DROP_INS
from .._svi.low_rank_guide import AutoLowRank
from .._svi.svi import LowMemSVI

_OURS, _STOCK = "numpyro_lowmem.infer", "numpyro.infer"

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


def drop_in_for(value: object) -> Any:
    """Return the drop-in for `value`, or else `value`, which need not be hashable."""
    return next((ours for stock, ours in _table.items() if stock is value), value)


def stock_for(value: object) -> Any:
    """Return the stock object that `value` replaces, or else `value`."""
    return next((stock for stock, ours in _table.items() if ours is value), value)


def require_stock(stock: object) -> None:
    """Raise unless this is one of NumPyro's classes or functions."""
    home = getattr(stock, "__module__", None) or ""
    if not callable(stock) or isinstance(stock, ModuleType) or home.partition(".")[0] != "numpyro":
        raise TypeError(
            "register takes one of NumPyro's classes or functions first, as in "
            f"@register(numpyro.infer.NUTS), and its drop-in second. It got {stock!r} first."
        )


def add(stock: Callable[..., object], drop_in: object) -> None:
    """Validate and add an entry. A stock object as its own drop-in removes its entry."""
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


def mirror(module: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a module of `infer/`, which mirror NumPyro's.

    Names are looked up on each use, so they follow the installed NumPyro and `register`.
    """
    stock = importlib.import_module(module.replace(_OURS, _STOCK, 1))

    def find(name: str) -> object:
        if name == "__all__":
            return getattr(stock, name, [key for key in vars(stock) if not key.startswith("_")])
        if name.startswith("__") or not hasattr(stock, name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        value = getattr(stock, name)
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{_STOCK}."):
            return importlib.import_module(value.__name__.replace(_STOCK, _OURS, 1))
        return drop_in_for(value)

    return find, lambda: [name for name in dir(stock) if not name.startswith("__")]
