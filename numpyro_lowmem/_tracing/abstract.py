"""Tracing code that would run eagerly, such as an `init`, to learn its memory without taking it."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.core import Tracer
from numpyro.infer.autoguide import AutoGuide
from numpyro.primitives import Messenger

from .. import _patches, _upstream
from .._runtime.types import Arguments, Model
from .eager import converting_afresh, skipping_large_arguments
from .jaxpr import Constant
from .leaks import fill_in, held, kept_tracers
from .liveness import EagerMemory, footprint
from .numpy_proxy import ProxiedArguments

Result = TypeVar("Result")


def trace_abstractly(
    function: Callable[[Arguments], Result],
    call: Arguments,
    roots: Sequence[object],
    guide: Model | None,
    room: int,
) -> tuple[Result, EagerMemory]:
    """Trace a function of a model's arguments. Return its result, and its memory if run eagerly.

    For the model this is one more call. The arrays that it memoises are computed and filled in,
    even if the call raises. Guides are traced as copies, and so stay as they were.

    :param roots: the user's objects that the function runs.
    :param room: the memory in which a memoised array must be computed, or else it stays a tracer.
    """
    watched = ProxiedArguments(call)
    results: list[Result] = []
    errors: list[Exception] = []
    memoised: list[Tracer] = []

    def traced(*narrowed: Tracer) -> tuple[list[Tracer], list[Tracer]]:
        stand_ins = dict(zip(map(id, watched.wide), narrowed, strict=True))
        with as_copies(guides := guides_in(guide, roots)), converting_afresh(stand_ins):
            try:
                with unheard() as sites:
                    results.append(function(watched.call))
            except Exception as error:
                errors.append(error)
            # Eager code holds the model's trace, and so each distribution's arrays, to its end.
            alive = kept_tracers(results, sites, guides)
        watched.write_back()
        memoised.extend(kept_tracers(*roots))
        return memoised, alive

    wide = [jax.ShapeDtypeStruct(x.shape, _narrow(x)) for x in watched.wide]
    with jax.check_tracer_leaks(False), skipping_large_arguments(), watched.guarding(roots):
        closed = jax.make_jaxpr(traced)(*wide)
    if memoised:
        values = _computed(closed, len(memoised), watched.originals(watched.wide), room)
        fill_in(roots, [memoised[n] for n in values], list(values.values()))
    if errors:
        raise errors.pop()
    return results.pop(), EagerMemory(closed)


@contextlib.contextmanager
def unheard() -> Iterator[list[object]]:
    """Hide a model's sites from the user's handlers, and its warnings, which the real call gives.

    It yields a list of the distributions and the values of those sites.
    """
    with _patches.ignoring_warnings(), (listener := _Outermost()):
        yield listener.sites


class _Outermost(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.sites: list[object] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.sites += msg.get("fn"), msg["value"]


def guides_in(guide: object, roots: Sequence[object]) -> list[Any]:
    """Return the objects that set themselves up on a first call, with that call's key."""
    found: list[Any] = held(AutoGuide, *roots)
    while isinstance(guide, Messenger):
        guide = guide.fn
    is_object = hasattr(guide, "__dict__") and not inspect.isroutine(guide)
    return [*found, guide] if is_object and not isinstance(guide, AutoGuide | type) else found


@contextlib.contextmanager
def as_copies(guides: Sequence[Any]) -> Iterator[None]:
    """Have each guide work on a copy of its attributes.

    The object keeps its identity, since a closure or a global may be what leads to it.
    """
    with contextlib.ExitStack() as stack:
        for guide in guides:
            own = vars(guide)
            stack.callback(object.__setattr__, guide, "__dict__", own)
            if isinstance(guide, AutoGuide):  # `adopt` may give it a subclass
                stack.callback(setattr, guide, "__class__", type(guide))
            containers = {k: copy.copy(x) for k, x in own.items() if type(x) in (dict, list, set)}
            object.__setattr__(guide, "__dict__", own | containers)
        yield


def _computed(closed: Any, count: int, inputs: Sequence[Constant], room: int) -> dict[int, Any]:
    """Compute those of the first `count` outputs that fit, by their numbers."""

    def pruned(numbers: Sequence[int]) -> tuple[Any, list[Any], list[bool]]:
        chosen = set(numbers)
        return _upstream.prune_jaxpr(closed, [n in chosen for n in range(len(closed.out_avals))])

    def fits(numbers: Sequence[int]) -> bool:
        return footprint([pruned(numbers)[0]]).nbytes <= room

    numbers = list(range(count))
    if not fits(numbers):
        numbers = [n for n in numbers if fits([n])]
    jaxpr, constants, used = pruned(numbers)
    given = (x for x, is_used in zip(inputs, used, strict=True) if is_used)
    # One operation at a time, as in an eager call, so that the values have the same bits.
    values = _upstream.evaluate_jaxpr(jaxpr, *constants, *given)
    return dict(zip(numbers, map(_as_jax_array, values), strict=True))


def _as_jax_array(value: Any) -> jax.Array:
    """A tracer may have stood for a constant or a literal, which evaluating returns as it is."""
    return value if isinstance(value, jax.Array) else jax.device_put(value)


def _narrow(array: Constant) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype)
