"""Putting the drop-ins under NumPyro's names, and taking them out again."""

import copyreg
import site
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from .pickling import reduce_stock
from .table import drop_in_for, registry, stock_for

_PACKAGE = __name__.partition(".")[0]


class Swap:
    """One application of the table, which remembers how to undo itself."""

    def __init__(self, packages: Collection[str], earlier: "Swap | None" = None) -> None:
        """With `earlier`, it takes over from one that has just been undone."""
        self._loaded: set[str] = set(sys.modules) if earlier is None else earlier._loaded
        self._borrowers: dict[str, dict[str, Any]] = {} if earlier is None else earlier._borrowers
        packages = [*packages, *self._borrowers]
        self._classes: list[tuple[ModuleType, type[ModuleType]]] = []
        self._rebound: list[tuple[dict[str, Any], str, Any]] = []
        self._reducers = [
            stock
            for stock in registry
            if isinstance(stock, type) and stock not in copyreg.dispatch_table
        ]
        for stock in self._reducers:
            copyreg.pickle(stock, reduce_stock)
        libraries = (*site.getsitepackages(), site.getusersitepackages())
        for name, module, held in _holders():
            if _is_within(name, ["numpyro"]):
                self._disguise(module)
                if not _is_within(name, ["numpyro.contrib"]):
                    continue
            elif not _is_within(name, packages) and not _file_of(module).startswith(libraries):
                continue
            self._rebind(vars(module), held)

    def undo(self) -> None:
        """Restore every name, in modules that were imported in the meantime too."""
        for module, original in self._classes:
            module.__class__ = original
        for stock in self._reducers:
            copyreg.dispatch_table.pop(stock, None)
        for namespace, name, stock in self._rebound:
            if namespace.get(name) is drop_in_for(stock):
                namespace[name] = stock
        for namespace in self._borrowers.values():
            for name, value in list(namespace.items()):
                # A drop-in under its own name was asked for as such.
                if stock_for(value) is not value and not _is_own_name(name, value):
                    namespace[name] = stock_for(value)

    def _disguise(self, module: ModuleType) -> None:
        """Swap what others get from a module, and leave its globals.

        Stock code names its own class, as in `super(AutoLowRankMultivariateNormal, self)`, and
        would recurse or raise if that were the subclass.
        """
        swap, original = self, type(module)

        def get(module: ModuleType, name: str) -> Any:
            value = original.__getattribute__(module, name)
            if (ours := drop_in_for(value)) is value:
                return value
            asker = sys._getframe(1).f_globals
            asker_name = str(asker.get("__name__"))
            if _is_within(asker_name, [_PACKAGE]):
                return value
            if asker_name in sys.modules and asker_name not in swap._loaded:
                swap._borrowers[asker_name] = asker
            return ours

        self._classes.append((module, original))
        module.__class__ = type("module", (original,), {"__getattribute__": get})

    def _rebind(self, namespace: dict[str, Any], held: dict[str, Any]) -> None:
        """Swap the names in a library that has imported them already."""
        own = [
            value
            for value in namespace.values()
            if issubclass(type(value), type) and value.__module__ == namespace["__name__"]
        ]
        for name, stock in held.items():
            # A subclass may call its base by name, as in `MCMC.run(self)`.
            if not any(stock in cls.__mro__ for cls in own):
                self._rebound.append((namespace, name, stock))
                namespace[name] = registry[stock]


def _holders() -> Iterator[tuple[str, ModuleType, dict[str, Any]]]:
    """Every loaded module but ours that has stock objects among its globals, and those."""
    wanted, seen = {id(stock) for stock in registry}, set()
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or _is_within(name, [_PACKAGE]):
            continue
        # Plain attribute access would make a lazy module load.
        namespace = object.__getattribute__(module, "__dict__")
        held = {key: value for key, value in list(namespace.items()) if id(value) in wanted}
        if held and id(module) not in seen:
            seen.add(id(module))
            yield name, module, held


def _is_own_name(name: str, drop_in: Any) -> bool:
    return name == getattr(drop_in, "__name__", None) != stock_for(drop_in).__name__


def _file_of(module: ModuleType) -> str:
    return vars(module).get("__file__") or ""


def _is_within(module: str, packages: Collection[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
