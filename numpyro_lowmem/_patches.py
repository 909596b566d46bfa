"""Every change that a call makes to JAX, NumPyro or Python. None outlives the call.

`install()` is not here: the user asks for that, and `_registry/` does it.
"""

import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpyro
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from . import _upstream

Function: TypeAlias = Callable[..., Any]
Wrapper: TypeAlias = Callable[[Function], Function]

_lock = threading.RLock()


class Hook:
    """A library's function that our calls can wrap, each for its own thread.

    While any call uses the hook, a dispatcher takes the function's place. Other threads get the
    original's behaviour from it. The last call to leave puts the original back.

    :param optional: whether the hook only saves time or memory. If the library has moved the
        function, such a hook does nothing, and any other raises.
    """

    def __init__(self, module: str, path: str, *, optional: bool = False) -> None:
        self.module, self.path, self._optional = module, path, optional
        self._wrappers: ContextVar[tuple[Wrapper, ...]] = ContextVar(path, default=())
        self._users: set[object] = set()
        self._undo = contextlib.ExitStack()

    def exists(self) -> bool:
        """Return whether the installed library has the function."""
        try:
            _upstream.private(self.module, self.path)
        except ImportError:
            return False
        return True

    @contextlib.contextmanager
    def wrapped(self, wrapper: Wrapper) -> Iterator[None]:
        """Make this thread call `wrapper(original)` in place of the original."""
        outer, user = self._wrappers.get(), object()
        try:
            self._wrappers.set(outer if wrapper in outer else (*outer, wrapper))
            with _lock:
                if not self._users and (not self._optional or self.exists()):
                    self._install()
                self._users.add(user)
            yield
        finally:
            self._wrappers.set(outer)
            with _lock:
                self._users.discard(user)
                if not self._users:
                    self._undo.close()

    def _install(self) -> None:
        found = _upstream.private(self.module, self.path)
        *parents, name = self.path.split(".")
        owner = functools.reduce(getattr, parents, sys.modules[self.module])
        self._replace(owner, name, vars(owner).get(name, found))  # `install` may swap `found`

    def _replace(self, owner: object, name: str, original: Function) -> None:
        @functools.wraps(original)
        def dispatch(*args: object, **kwargs: object) -> object:
            function = original
            for wrapper in self._wrappers.get():
                function = wrapper(function)
            return function(*args, **kwargs)

        self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, dispatch)


class _GuideMethodsHook(Hook):
    """A hook on the methods of every automatic guide, including a user's subclass."""

    def _install(self) -> None:
        guides = [_upstream.private(self.module, self.path)]
        for guide in guides:
            guides += guide.__subclasses__()
        for owner in {base for guide in guides for base in guide.__mro__}:
            for name, original in list(vars(owner).items()):
                is_special = name.startswith("__") and name != "__call__"
                if inspect.isfunction(original) and not is_special:
                    self._replace(owner, name, original)


CONVERSION = Hook("jax._src.dtypes", "canonicalize_value")
"""Converts a NumPy operand. Its cache gives stale values after a change in place, or of x64."""
PRECISION = Hook("jax._src.lax.lax", "canonicalize_precision")
"""Resolves a matrix product's precision. On a CPU, any but the default changes stock's bits."""
CONTROL_FLOW = {
    name: Hook("jax.extend.core.primitives", f"{name}.impl", optional=True)
    for name in ("scan_p", "while_p", "cond_p")
}
"""Run a loop or a branch outside `jit`. JAX keeps each program that they compile."""
VALIDATION = Hook("numpyro.distributions", "Distribution.validate_args", optional=True)
"""Checks a distribution's arguments, which for a large matrix takes seconds and copies."""
GUIDE_INITIALIZATION = Hook("numpyro.infer.autoguide", "initialize_model")
"""Finds an automatic guide's initial values."""
GUIDE_METHODS = _GuideMethodsHook("numpyro.infer.autoguide", "AutoGuide")
"""The methods of automatic guides, by which a guide inside a function or a handler is found."""


class _ThreadPattern:
    """A warning filter's pattern that matches every message of the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self._thread


def ignoring_warnings() -> contextlib.AbstractContextManager[None]:
    """Ignore this thread's warnings. `warnings.catch_warnings` would affect every thread."""
    return _ignoring(_ThreadPattern(), Warning)


class DeferredWarnings:
    """Records one thread's warnings, to `emit` them later.

    `warnings.catch_warnings` would take those of every thread. So this object is the pattern and
    the category of an "ignore" filter, and learns each warning from Python's tests of that filter.
    """

    def __init__(self) -> None:
        self._thread, self._text = threading.get_ident(), ""
        self._recorded: list[tuple[str, type[Warning]]] = []

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return _ignoring(self, self)

    def match(self, text: str) -> bool:
        if is_ours := threading.get_ident() == self._thread:
            self._text = text
        return is_ours

    def __subclasscheck__(self, category: type[Warning]) -> bool:
        if threading.get_ident() == self._thread:
            self._recorded.append((self._text, category))
        return True

    def emit(self) -> None:
        for text, category in self._recorded:
            warnings.warn(text, category, stacklevel=5)


@contextlib.contextmanager
def _ignoring(pattern: object, category: object) -> Iterator[None]:
    """Put an "ignore" filter first, without replacing the list that all threads share."""
    filters: Any = warnings.filters
    entry = ("ignore", pattern, category, None, 0)
    try:
        filters.insert(0, entry)
        yield
    finally:
        with contextlib.suppress(ValueError):  # the model may have reset the filters
            filters.remove(entry)


# The state below is global in NumPyro, as its handler stack is. So, as in stock, only one thread at
# a time may run a model's Python code.


@contextlib.contextmanager
def validating(flag: bool) -> Iterator[None]:
    """Turn validation on or off. NumPyro 0.21's `validation_enabled` does not restore it."""
    before = _upstream.is_validating()
    Distribution.set_default_validate_args(flag)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@contextlib.contextmanager
def only_handlers(handlers: list[Messenger]) -> Iterator[None]:
    """Replace the active effect handlers inside the block."""
    stack = _upstream.private("numpyro.primitives", "_PYRO_STACK")
    before, stack[:] = list(stack), handlers
    try:
        yield
    finally:
        stack[:] = before


@contextlib.contextmanager
def plain_plates() -> Iterator[None]:
    """Make `plate` an ordinary plate. Enumeration swaps in a class that has global state."""
    plate = numpyro.plate
    if (patched := vars(plate).get("__new__")) is None:
        yield
        return
    plate.__new__ = lambda cls, *args, **kwargs: object.__new__(cls)
    try:
        yield
    finally:
        plate.__new__ = patched
