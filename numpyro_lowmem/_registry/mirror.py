"""How a module of `numpyro_lowmem.infer` finds its names."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .table import drop_in_for

_OURS, _STOCK = "numpyro_lowmem.infer", "numpyro.infer"


def mirror(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of one of our modules, which answer from its stock twin.

    Names are looked up on each use, so they follow the installed NumPyro and `register`.
    """
    stock = importlib.import_module(module.replace(_OURS, _STOCK, 1))

    def find(name: str) -> Any:
        if name == "__all__":
            return getattr(stock, name, [key for key in vars(stock) if not key.startswith("_")])
        if name.startswith("__") or not hasattr(stock, name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        value = getattr(stock, name)
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{_STOCK}."):
            return importlib.import_module(value.__name__.replace(_STOCK, _OURS, 1))
        return drop_in_for(value)

    return find, lambda: [name for name in dir(stock) if not name.startswith("__")]
