"""`install`, `uninstall` and `register`."""

import functools
import importlib
import os
from collections.abc import Collection
from typing import Any, NamedTuple

from .._pickles import stable
from .._runtime.assigning import StoreDirectory
from .._runtime.options import (
    IfExists,
    Options,
    checked_options,
    process_options,
    set_process_options,
)
from .._runtime.sizes import Bytes
from .._runtime.types import DeviceName
from . import table
from .swap import Swap


class _State(NamedTuple):
    swap: Swap | None
    packages: frozenset[str]


_state = _State(None, frozenset())


class Installation:
    """What `install` returns. Leaving it as a `with` block goes back to how things were."""

    def __init__(self) -> None:
        self._before = _state.swap is not None, _state.packages, process_options()

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        was_installed, packages, settings = self._before
        _become(packages if was_installed else None)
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
    :param packages: modules of your own that have imported the stock names already. Libraries in
        site-packages, and whatever is imported later, need no mention.
    :return: a context manager that undoes this call. Without `with`, it lasts.
    :raises ValueError: if a setting is not valid.
    """
    settings = checked_options(
        memory_budget=memory_budget,
        device=device,
        store_dir=store_dir,
        jit_updates=jit_updates,
        lazy=lazy,
        store=store,
        if_exists=if_exists,
        check_memory=check_memory,
    )
    named = frozenset([packages] if isinstance(packages, str) else packages)
    for name in named:
        importlib.import_module(name)  # a misspelt name must not pass for a swapped one
    installation = Installation()
    _become(_state.packages | named)
    set_process_options(settings.over(process_options()).over(Options(is_installed=True)))
    return installation


@stable
def uninstall() -> None:
    """Restore every name that `install` swapped, and forget its settings."""
    _become(None)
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
    _become(None)
    try:
        # Under `install`, the caller's `numpyro.infer.MCMC` is the drop-in.
        original = table.stock_for(stock)
        table.add(original, original if drop_in is stock else drop_in)
    finally:
        _become(None if swap is None else packages, swap)
    return drop_in


def _become(packages: frozenset[str] | None, earlier: Swap | None = None) -> None:
    """Be installed for `packages`, or with `None` not at all."""
    global _state
    if (packages is None and _state.swap is None) or (_state.swap and packages == _state.packages):
        return
    if _state.swap is not None:
        earlier = _state.swap
        earlier.undo()
    if packages is None:
        _state = _State(None, frozenset())
    else:
        _state = _State(Swap(packages, earlier), packages)
