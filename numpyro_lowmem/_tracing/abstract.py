"""Tracing code that would run eagerly, such as an `init`, to estimate its memory."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
from jax.core import Tracer
from numpyro.infer.autoguide import AutoGuide
from numpyro.primitives import Messenger

from .. import _patches, _upstream
from .._runtime.types import Arguments, Model, SiteMessage
from .._upstream import ClosedJaxpr, PrunedJaxpr
from .eager import skipping_large_arguments, uncached_conversions
from .jaxpr import Constant
from .leaks import find_instances, leaked_tracers, replace_tracers
from .liveness import EagerMemory, footprint
from .numpy_proxy import ProxiedArguments

T = TypeVar("T")


def trace_abstractly(
    function: Callable[[Arguments], T],
    call: Arguments,
    roots: Sequence[object],
    guide: Model | None,
    room: int,
) -> tuple[T, EagerMemory]:
    """Trace a function of a model's arguments. Return its result, and its memory if run eagerly.

    For the model this is one more call. The arrays that it memoises are computed and filled in,
    even if the call raises. Guides are traced as copies, and so stay as they were.

    :param roots: the user's objects that the function runs.
    :param room: the memory in which a memoised array must be computed, or else it stays a tracer.
    """
    proxied = ProxiedArguments(call)
    results: list[T] = []
    errors: list[Exception] = []
    memoised: list[Tracer] = []

    def traced(*narrowed: Tracer) -> tuple[list[Tracer], list[Tracer]]:
        stand_ins = dict(zip(map(id, proxied.wide), narrowed, strict=True))
        with isolate_guides(guides := find_guides(guide, roots)), uncached_conversions(stand_ins):
            try:
                with hide_sites() as sites:
                    results.append(function(proxied.call))
            except Exception as error:
                errors.append(error)
            # Eager code holds the model's trace, and so each distribution's arrays, to its end.
            alive = leaked_tracers(results, sites, guides)
        proxied.write_back()
        memoised.extend(leaked_tracers(*roots))
        return memoised, alive

    wide = [
        jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in proxied.wide
    ]
    with jax.check_tracer_leaks(False), skipping_large_arguments(), proxied.checking_sizes(roots):
        closed = jax.make_jaxpr(traced)(*wide)
    if memoised:
        values = _compute_outputs(closed, len(memoised), proxied.originals(proxied.wide), room)
        replace_tracers(roots, [memoised[n] for n in values], list(values.values()))
    if errors:
        raise errors.pop()
    return results.pop(), EagerMemory(closed)


@contextlib.contextmanager
def hide_sites() -> Iterator[list[object]]:
    """Hide a model's sites from the user's handlers, and mute warnings that the real call gives.

    Yields a list that collects the distributions and the values of those sites.
    """
    with _patches.ignoring_warnings(), (blocker := _SiteBlocker()):
        yield blocker.sites


class _SiteBlocker(Messenger):
    """Handler that keeps messages from outer handlers, and collects their arrays."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: list[object] = []

    def process_message(self, msg: SiteMessage) -> None:
        msg["stop"] = True

    def postprocess_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.sites += msg.get("fn"), msg["value"]


def find_guides(guide: object, roots: Sequence[object]) -> list[object]:
    """Return the guides that set themselves up on their first call, using that call's key."""
    found: list[object] = find_instances(AutoGuide, *roots)
    while isinstance(guide, Messenger):
        guide = guide.fn
    is_object = hasattr(guide, "__dict__") and not inspect.isroutine(guide)
    return [*found, guide] if is_object and not isinstance(guide, AutoGuide | type) else found


@contextlib.contextmanager
def isolate_guides(guides: Sequence[object]) -> Iterator[None]:
    """Make each guide work on a copy of its attributes inside the block.

    The object keeps its identity, since the model may reach it through a closure or a global.
    """
    with contextlib.ExitStack() as stack:
        for guide in guides:
            own = vars(guide)
            stack.callback(object.__setattr__, guide, "__dict__", own)
            if isinstance(guide, AutoGuide):  # a fit may give it a subclass
                stack.callback(setattr, guide, "__class__", type(guide))
            containers = {k: copy.copy(x) for k, x in own.items() if type(x) in (dict, list, set)}
            object.__setattr__(guide, "__dict__", own | containers)
        yield


def _compute_outputs(
    closed: ClosedJaxpr, count: int, inputs: Sequence[Constant], room: int
) -> dict[int, jax.Array]:
    """Compute those of the first `count` outputs that fit in `room`. Return them by index."""

    def pruned(numbers: Sequence[int]) -> PrunedJaxpr:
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


def _as_jax_array(value: object) -> jax.Array:
    """Convert an output that is a constant or a literal, which evaluation returns unchanged."""
    return value if isinstance(value, jax.Array) else jax.device_put(value)
