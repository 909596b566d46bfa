"""`install`, `uninstall` and `register`, which put the drop-ins in the place of NumPyro's names.

This package binds stock's classes when it is imported, and so keeps them under `install`.
"""

import copyreg
import functools
import importlib
import os
import pkgutil
import site
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from .._pickles import stable
from .._runtime.options import (
    Bytes,
    IfExists,
    KernelChoice,
    Options,
    StoreDirectory,
    process_options,
    set_process_options,
    validate_options,
)
from .._runtime.types import DeviceName
from . import table
from .table import drop_in_for, registry, stock_for

_PACKAGE = __name__.partition(".")[0]


class _State(NamedTuple):
    swap: "_Swap | None"
    packages: frozenset[str]


_state = _State(None, frozenset())


class Installation:
    """The result of `install`. As a context manager, it restores the earlier state on exit."""

    def __init__(self) -> None:
        self._before = _state.swap is not None, _state.packages, process_options()

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        was_installed, packages, settings = self._before
        _set_installed(packages if was_installed else None)
        set_process_options(settings)


@stable
def install(
    *,
    memory_budget: Bytes | None = None,
    device: DeviceName | None = None,
    store_dir: str | os.PathLike[str] | None = None,
    jit_updates: bool | None = None,
    lazy: bool | None = None,
    store: StoreDirectory | None = None,
    if_exists: IfExists | None = None,
    check_memory: bool | None = None,
    kernel: KernelChoice | None = None,
    packages: Collection[str] | str = (),
) -> Installation:
    """Make NumPyro's names lead to the drop-ins, in every thread, until `uninstall`.

    >>> import numpyro
    >>> with install(memory_budget="2GB"):
    ...     numpyro.infer.MCMC.__name__
    'LowMemMCMC'

    Calling it again only adds settings. They lie beneath those of any `options` block.

    :param memory_budget: as in `options`.
    :param device: as in `options`.
    :param store_dir: as in `options`.
    :param jit_updates: as in `options`.
    :param lazy: as in `options`.
    :param store: as in `options`.
    :param if_exists: as in `options`.
    :param check_memory: as in `options`.
    :param kernel: as in `options`.
    :param packages: modules of your own that have imported the stock names already. Libraries in
        site-packages, and whatever is imported later, need no mention.
    :return: a context manager that undoes this call. Without `with`, it lasts.
    :raises ValueError: if a setting is not valid.
    """
    settings = validate_options(
        memory_budget=memory_budget,
        device=device,
        store_dir=store_dir,
        jit_updates=jit_updates,
        lazy=lazy,
        store=store,
        if_exists=if_exists,
        check_memory=check_memory,
        kernel=kernel,
    )
    named = frozenset([packages] if isinstance(packages, str) else packages)
    for name in named:
        importlib.import_module(name)  # so that a misspelt name raises
    installation = Installation()
    _set_installed(_state.packages | named)
    set_process_options(settings.over(process_options()).over(Options(is_installed=True)))
    return installation


@stable
def uninstall() -> None:
    """Restore every name that `install` swapped, and forget its settings."""
    _set_installed(None)
    set_process_options(Options())


@stable
def register(stock: Any, drop_in: Any = None) -> Any:
    """Make `drop_in` stand for one of NumPyro's classes or functions, and return it.

    It then appears in `numpyro_lowmem.infer`, and in NumPyro under `install`. Without `drop_in`
    this is a decorator. `register(stock, stock)` removes the entry.

    :param stock: one of NumPyro's classes or functions.
    :param drop_in: a subclass of that class, or a function.
    :return: `drop_in`, or else the decorator.
    :raises TypeError: if `stock` is not NumPyro's, or `drop_in` cannot stand for it.
    """
    table.require_stock(table.stock_for(stock))
    if drop_in is None:
        return functools.partial(register, stock)
    swap, packages = _state
    _set_installed(None)
    try:
        # Under `install`, the caller's `numpyro.infer.MCMC` is the drop-in.
        original = table.stock_for(stock)
        table.add(original, original if drop_in is stock else drop_in)
    finally:
        _set_installed(None if swap is None else packages, swap)
    return drop_in


def _set_installed(packages: frozenset[str] | None, earlier: "_Swap | None" = None) -> None:
    """Install for `packages`, or uninstall if that is `None`."""
    global _state
    if (packages is None and _state.swap is None) or (_state.swap and packages == _state.packages):
        return
    if _state.swap is not None:
        earlier = _state.swap
        earlier.undo()
    if packages is None:
        _state = _State(None, frozenset())
    else:
        _state = _State(_Swap(packages, earlier), packages)


class _Swap:
    """The changes that one installation made, and how to undo them."""

    def __init__(self, packages: Collection[str], earlier: "_Swap | None" = None) -> None:
        """Swap the names. `earlier` is a swap that was just undone, whose importers are kept."""
        self._loaded: set[str] = set(sys.modules) if earlier is None else earlier._loaded
        self._importers: dict[str, dict[str, object]] = (
            {} if earlier is None else earlier._importers
        )
        packages = [*packages, *self._importers]
        self._classes: list[tuple[ModuleType, type[ModuleType]]] = []
        self._rebound: list[tuple[dict[str, object], str, object]] = []
        self._reducers = [
            stock
            for stock in registry
            if isinstance(stock, type) and stock not in copyreg.dispatch_table
        ]
        for stock in self._reducers:
            copyreg.pickle(stock, _reduce_stock)
        libraries = (*site.getsitepackages(), site.getusersitepackages())
        for name, module, held in _modules_with_stock():
            if _is_within(name, ["numpyro"]):
                self._redirect_attributes(module)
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
        for namespace, name, value in self._rebound:
            if namespace.get(name) is drop_in_for(value):
                namespace[name] = value
        for namespace in self._importers.values():
            for name, value in list(namespace.items()):
                # A drop-in under its own name was imported on purpose.
                if stock_for(value) is not value and not _is_own_name(name, value):
                    namespace[name] = stock_for(value)

    def _redirect_attributes(self, module: ModuleType) -> None:
        """Make a module's attributes give drop-ins, while its globals stay stock.

        Stock code names its own class, as in `super(AutoLowRankMultivariateNormal, self)`, and
        would recurse or raise if that were the subclass.
        """
        swap, original = self, type(module)

        def get(module: ModuleType, name: str) -> object:
            value = original.__getattribute__(module, name)
            if (ours := drop_in_for(value)) is value:
                return value
            # Whoever asks gets the drop-in. The caller is noted only so that `undo` finds it.
            importer = sys._getframe(1).f_globals
            importer_name = str(importer.get("__name__"))
            if importer_name in sys.modules and importer_name not in swap._loaded:
                swap._importers[importer_name] = importer
            return ours

        self._classes.append((module, original))
        module.__class__ = type("module", (original,), {"__getattribute__": get})

    def _rebind(self, namespace: dict[str, object], held: dict[str, object]) -> None:
        """Swap the names in a library that has already imported them."""
        own: list[Any] = [
            value
            for value in namespace.values()
            if issubclass(type(value), type) and value.__module__ == namespace["__name__"]
        ]
        for name, stock in held.items():
            # A subclass may call its base by name, as in `MCMC.run(self)`.
            if not any(stock in cls.__mro__ for cls in own):
                self._rebound.append((namespace, name, stock))
                namespace[name] = registry[stock]


def _modules_with_stock() -> Iterator[tuple[str, ModuleType, dict[str, object]]]:
    """Yield each loaded module, other than ours, with the stock objects among its globals."""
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


def _is_own_name(name: str, drop_in: object) -> bool:
    return name == getattr(drop_in, "__name__", None) != stock_for(drop_in).__name__


def _file_of(module: ModuleType) -> str:
    return vars(module).get("__file__") or ""


def _is_within(module: str, packages: Collection[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def _reduce_stock(instance: object) -> tuple[Any, ...]:
    """Pickle a stock object whose class's name now leads to the drop-in, which `pickle` refuses.

    The result mentions nothing of this package, and loads where only NumPyro is installed.
    """
    return (_EmptyInstance(type(instance)), (), *instance.__reduce_ex__(4)[2:])


class _EmptyInstance:
    """Callable that makes an empty instance. `copy` calls it, and `pickle` saves it."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __call__(self) -> object:
        return object.__new__(self._cls)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (object.__new__, _ClassByName(self._cls))


class _ClassByName:
    """Pickles as a lookup of a class by its name."""

    def __init__(self, cls: type) -> None:
        self._name = f"{cls.__module__}:{cls.__qualname__}"

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (self._name,)
