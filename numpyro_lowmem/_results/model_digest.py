"""A digest of a model's code and data, which is quick enough to take for every run.

It does not run the model. So unlike a fingerprint, it tells two spellings of one model apart.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import numbers
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType

from .._chunked.model import as_given
from .._runtime.types import Arguments, Model
from .._tracing.digests import _global_names, _references, closed_over, describe, is_array
from .._tracing.source import code_hash

_DEEPEST, _MOST_ITEMS = 12, 1000
# Where a wrapper keeps the function that it calls.
_WRAPPED = frozenset({"__call__", "__wrapped__", "fn", "model"})


def model_digest(model: Model | None, call: Arguments) -> str:
    """Hash a model or a potential, its arguments, and the arrays and numbers that it reaches."""
    model = as_given(model)
    arguments: object = call
    with contextlib.suppress(TypeError, ValueError):  # there may be no signature to name them by
        bound = inspect.signature(model).bind(*call.args, **call.kwargs)  # type: ignore[arg-type]
        bound.apply_defaults()
        arguments = dict(bound.arguments)
    data = sorted({**closed_over(model), **describe(arguments, "")}.items())
    code = list(_CodeWalker().parts((model, arguments)))
    return hashlib.sha256(ascii([data, code]).encode()).hexdigest()[:16]


class _CodeWalker:
    """Finds the user's code and the plain values that it can read. Arrays are left out."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._names = set(_WRAPPED)
        """Of an object's attributes only those that the code names count: others may be clocks."""

    def parts(self, value: object, depth: int = 0) -> Iterator[object]:
        if value is None or isinstance(value, str | numbers.Number):
            yield value
        elif isinstance(value, type):
            yield value.__qualname__
        elif depth < _DEEPEST and not (is_array(value) or isinstance(value, ModuleType)):
            if id(value) in self._seen and not isinstance(value, tuple):  # Python shares those
                return
            self._seen[id(value)] = value
            for inner in itertools.islice(self._inside(value), _MOST_ITEMS):
                yield from self.parts(inner, depth + 1)

    def _inside(self, value: object) -> Iterator[object]:
        is_numpyros = type(value).__module__.startswith("numpyro.")
        if isinstance(value, dict):
            yield from (value[key] for key in sorted(value, key=str))
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, FunctionType):
            if "site-packages" in value.__code__.co_filename:
                yield from (value.__qualname__, vars(value).get("__wrapped__"))
                return
            self._names.update(_global_names(value.__code__))
            yield code_hash(value.__code__)
            yield from (inner for _, inner in _references(value))
        elif not isinstance(value, Mapping):  # reading a lazy mapping's values would load them
            yield type(value)
            own = getattr(value, "__dict__", {})
            methods = {n: x for n, x in vars(type(value)).items() if isinstance(x, FunctionType)}
            for found in (methods, own):
                is_wanted = is_numpyros and found is own
                yield from (found[n] for n in sorted(found) if is_wanted or n in self._names)
