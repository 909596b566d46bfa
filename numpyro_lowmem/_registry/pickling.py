"""Pickling an instance of a stock class while the class's name leads to its drop-in."""

import functools
import pkgutil
from typing import Any


def reduce_stock(instance: Any) -> tuple[Any, ...]:
    """Pickle refuses a class that is not what its name gives, so the name is written instead.

    The result mentions nothing of this package, and loads where only NumPyro is installed.
    """
    return (_Blank(type(instance)), (), *instance.__reduce_ex__(4)[2:])


class _Blank:
    """Makes an empty instance. `copy` calls this, and `pickle` saves it."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __call__(self) -> Any:
        return object.__new__(self._cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (object.__new__, _ByName(self._cls))


class _ByName:
    def __init__(self, cls: type) -> None:
        self._name = f"{cls.__module__}:{cls.__qualname__}"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)
