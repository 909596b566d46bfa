"""Every change that a call makes to JAX, NumPyro or Python. None outlives the call.

`install()` is not here: the user asks for that, and `_registry/` does it.
"""

import contextlib
import functools
import importlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpyro
from numpyro.primitives import Messenger

from . import _upstream

Function: TypeAlias = Callable[..., Any]
Wrapper: TypeAlias = Callable[[Function], Function]

_lock = threading.RLock()


class Hook:
    """A library's function that our calls can wrap, each for its own thread.

    While any call uses the hook, a dispatcher takes the function's place. Other threads get the
    original's behaviour from it. The last call to leave puts the original back.
    """

    def __init__(self, module: str, path: str) -> None:
        self._module = module
        *self._owners, self._name = path.split(".")
        self._wrappers: ContextVar[tuple[Wrapper, ...]] = ContextVar(path, default=())
        self._users: set[object] = set()
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def wrapped(self, wrapper: Wrapper) -> Iterator[None]:
        """Have this thread call `wrapper(original)` in place of the original."""
        outer, user = self._wrappers.get(), object()
        try:
            self._wrappers.set(outer if wrapper in outer else (*outer, wrapper))
            with _lock:
                if not self._users:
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
        first = (*self._owners, self._name)[0]
        _upstream.private(self._module, first)  # so that its absence is explained
        owner = functools.reduce(getattr, self._owners, importlib.import_module(self._module))
        original = _upstream.attribute(owner, self._name)

        @functools.wraps(original)
        def dispatch(*args: object, **kwargs: object) -> object:
            function = original
            for wrapper in self._wrappers.get():
                function = wrapper(function)
            return function(*args, **kwargs)

        self._undo.callback(setattr, owner, self._name, original)
        setattr(owner, self._name, dispatch)


CONVERSION = Hook("jax._src.dtypes", "canonicalize_value")
"""How JAX makes an operand of a NumPy array."""
PRECISION = Hook("jax._src.lax.lax", "canonicalize_precision")
"""How a matrix product finds its precision."""
CONTROL_FLOW = {
    name: Hook("jax.extend.core.primitives", f"{name}.impl")
    for name in ("scan_p", "while_p", "cond_p")
}
"""How JAX runs a loop or a branch outside `jit`."""
VALIDATION = Hook("numpyro.distributions", "Distribution.validate_args")
"""How a distribution checks its arguments."""
GUIDE_INITIALIZATION = Hook("numpyro.infer.autoguide", "initialize_model")
"""How an automatic guide finds its first values."""


class _GuideMethodsHook(Hook):
    """A hook on the call and the set-up of every automatic guide, a user's subclass included."""

    def _install(self) -> None:
        guides = [numpyro.infer.autoguide.AutoGuide]
        for guide in guides:
            guides += guide.__subclasses__()
        for owner in {base for guide in guides for base in guide.__mro__}:
            for name in ("__call__", "_setup_prototype"):
                if inspect.isfunction(original := vars(owner).get(name)):
                    self._undo.callback(setattr, owner, name, original)
                    setattr(owner, name, self._method_dispatcher(original))

    def _method_dispatcher(self, original: Function) -> Function:
        @functools.wraps(original)
        def dispatch(*args: object, **kwargs: object) -> object:
            function = original
            for wrapper in self._wrappers.get():
                function = wrapper(function)
            return function(*args, **kwargs)

        return dispatch


GUIDE_METHODS = _GuideMethodsHook("numpyro.infer.autoguide", "AutoGuide")
"""How an automatic guide is called, and how it sets itself up."""


_ignores_warnings = ContextVar("ignores_warnings", default=False)


class _WhileIgnoring:
    """A warning filter's pattern, which matches all that is said inside `ignoring_warnings`."""

    def match(self, text: str) -> bool:
        return _ignores_warnings.get()


@contextlib.contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. `warnings.catch_warnings` would affect every thread."""
    filters: Any = warnings.filters
    entry, token = ("ignore", _WhileIgnoring(), Warning, None, 0), _ignores_warnings.set(True)
    try:
        filters.insert(0, entry)
        yield
    finally:
        _ignores_warnings.reset(token)
        with contextlib.suppress(ValueError):  # the model may have reset the filters
            filters.remove(entry)


# NumPyro keeps the rest for the whole process, as its own handlers do. So only one thread at a
# time may run a model's Python code.


@contextlib.contextmanager
def validating(flag: bool) -> Iterator[None]:
    """`numpyro.validation_enabled` of NumPyro 0.21 does not restore what it found."""
    before, put = (
        _upstream.validates(),
        numpyro.distributions.Distribution.set_default_validate_args,
    )
    put(flag)
    try:
        yield
    finally:
        put(before)


@contextlib.contextmanager
def only_handlers(handlers: list[Messenger]) -> Iterator[None]:
    """Put these in the place of the active handlers."""
    stack, before = (
        _upstream.private("numpyro.primitives", "_PYRO_STACK"),
        _upstream.active_handlers(),
    )
    stack[:] = handlers
    try:
        yield
    finally:
        stack[:] = before


@contextlib.contextmanager
def plain_plates() -> Iterator[None]:
    """While NumPyro enumerates, it has `plate` make another class, which has global state."""
    plate: Any = numpyro.plate
    if (patched := vars(plate).get("__new__")) is None:
        yield
        return
    plate.__new__ = lambda cls, *args, **kwargs: object.__new__(cls)
    try:
        yield
    finally:
        plate.__new__ = patched
