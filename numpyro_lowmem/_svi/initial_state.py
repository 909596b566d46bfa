"""The first `SVIState` of a fit: stock's `init`, with guides that follow their supports."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from types import MethodType
from typing import Self

import jax
import jax.numpy as jnp
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoContinuous, AutoGuide, AutoGuideList
from numpyro.infer.svi import SVIState
from numpyro.primitives import Messenger

from .. import _patches
from .._chunked.chunking import Chunking
from .._runtime.budget import release_freed_memory
from .._runtime.types import Arguments, Model, Params, PRNGKey, PyTree, SiteMessage
from .._tracing.eager import freeing_eager_loops
from .._tracing.leaks import find_instances
from .guide_supports import correct_draws, follows_supports, upgrade_guide
from .low_rank_guide import count_factors, holding_factors, is_fresh_factor
from .support_analysis import Parents, Supports


@dataclasses.dataclass(frozen=True)
class PendingState:
    """A state that is allocated only after compiling, which takes memory of its own."""

    params: Params
    """Unconstrained, as the optimiser holds them."""
    mutable_state: PyTree
    shapes: SVIState
    make: Callable[[], SVIState]
    """Returns a state that shares no memory with anything else. Call it once."""

    @classmethod
    def from_state(cls, svi: SVI, state: SVIState) -> Self:
        params, shapes = svi.optim.get_params(state.optim_state), jax.eval_shape(lambda: state)
        return cls(params, state.mutable_state, shapes, lambda: copy_tree(state))


def copy_tree(tree: PyTree) -> PyTree:
    """Return a copy that a compiled loop may overwrite."""
    return jax.tree.map(jnp.copy, tree)


def with_static_kwargs(svi: SVI, call: Arguments) -> Arguments:
    """Return the arguments as the model gets them, with the keywords of the `SVI` constructor."""
    return Arguments(call.args, call.kwargs | svi.static_kwargs)


def init_pending(
    svi: SVI, rng_key: PRNGKey, init_params: Params | None, call: Arguments
) -> PendingState:
    """Find stock's first params, and defer the optimiser's state. Sets `svi.constrain_fn`."""
    bare = copy.copy(svi)
    bare.optim = _NoOptimiser()
    with holding_factors(count_factors(svi)), freeing_eager_loops():
        found = stock_init(bare, rng_key, init_params, call)
    svi.constrain_fn, svi._supports = bare.constrain_fn, bare._supports
    # Initial values belong to the user or to the guide, and a loop would overwrite them.
    params = jax.tree.map(lambda x: x if is_fresh_factor(x) else jnp.copy(x), found.optim_state)
    rest = copy_tree(found._replace(optim_state=None))
    jax.block_until_ready((params, rest))  # they may be made from a buffer that the caller refills

    def make() -> SVIState:
        release_freed_memory()
        seen: set[int] = set()

        def unshare(leaf: jax.Array) -> jax.Array:
            """Some optimisers put one array in their state twice."""
            leaf = jnp.copy(leaf) if id(leaf) in seen or not isinstance(leaf, jax.Array) else leaf
            seen.add(id(leaf))
            return leaf

        return rest._replace(optim_state=jax.tree.map(unshare, svi.optim.init(params)))

    shapes = jax.eval_shape(lambda x: rest._replace(optim_state=svi.optim.init(x)), params)
    return PendingState(params, rest.mutable_state, shapes, make)


def stock_init(svi: SVI, rng_key: PRNGKey, init_params: Params | None, call: Arguments) -> SVIState:
    """Call stock's `init`, and call it again if an automatic guide then had to be upgraded.

    Sets `svi._supports` to the supports that later calls of the model must keep.
    """
    chunking = getattr(svi, "_chunking", None) or Chunking()
    model, full_call, finder = svi.model, with_static_kwargs(svi, call), _GuideFinder()

    def init() -> SVIState:
        stock = functools.partial(SVI.init, svi, rng_key, *call.args, init_params=init_params)
        return chunking.first_call(lambda: stock(**call.kwargs), model, full_call, svi)

    try:
        with _patches.GUIDE_METHODS.wrapped(finder.track), finder:
            state = init()
        found = _analyse(guides := finder.found(svi.guide))
    except ValueError:  # a draw outside its support may have made a distribution invalid
        found = _analyse(guides := finder.found(svi.guide))
        if all(supports.parents == followed for supports, followed in found):
            raise
    pairs = zip(guides, found, strict=True)
    if wrong := [guide for guide, (supports, followed) in pairs if supports.parents != followed]:
        for guide in wrong:
            upgrade_guide(guide)
        state = init()
        found = _analyse(guides)
    for supports, followed in found:
        supports.require_followed(model, full_call, followed)
    for guide in guides:
        correct_draws(guide)
    bounded = [supports for supports, _ in found if supports.bounds and supports.is_concrete]
    for supports in bounded:
        supports.require_same(model, full_call)
    svi._supports = bounded
    return state


def _analyse(guides: list[AutoGuide]) -> list[tuple[Supports, Parents]]:
    """Return each guide's supports, and the dependent ones among them that it follows."""
    return [
        (guide._supports, guide._parents) if follows_supports(guide) else (Supports.of(guide), {})
        for guide in guides
    ]


class _NoOptimiser:
    """An optimiser whose state is the params, so that stock's `init` allocates no more."""

    def init(self, params: Params) -> Params:
        return params


class _GuideFinder(Messenger):
    """Finds the automatic guides that are being fitted, also inside a function or a handler.

    Those are the guides whose draws or params are not blocked. An `AutoGuideList` stands for the
    guides that are its parts, but not for one that a part wraps.
    """

    def __init__(self) -> None:
        super().__init__()
        self._running: list[AutoGuide] = []
        self._guides: dict[int, AutoGuide] = {}

    def track(self, method: Callable[..., object]) -> Callable[..., object]:
        """Wrap a guide's method, to know which guides are running."""

        @functools.wraps(method)
        def tracked(guide: object, /, *args: object, **kwargs: object) -> object:
            if not isinstance(guide, AutoGuide):  # it shares a mixin with a guide
                return method(guide, *args, **kwargs)
            self._running.append(guide)
            try:
                return method(guide, *args, **kwargs)
            finally:
                self._running.pop()

        return tracked

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "param"):
            self._guides |= {id(guide): guide for guide in self._running}

    def found(self, svi_guide: Model) -> list[AutoGuide]:
        """Return the guides that are being fitted, the outermost first."""
        # A method that was bound before the hook, as in `SVI(model, guide.__call__)`, evades it.
        bound = filter(_may_draw, find_instances(MethodType, svi_guide))
        guides = self._guides | {id(method.__self__): method.__self__ for method in bound}
        lists = (guide for guide in guides.values() if isinstance(guide, AutoGuideList))
        parts = {id(part) for guide in lists for part in guide}
        return [guide for key, guide in guides.items() if key not in parts]


def _may_draw(method: MethodType) -> bool:
    """Return whether this is the call, or a user's own method, of a guide that has been set up."""
    guide, name = method.__self__, getattr(method, "__name__", "")
    is_set_up = isinstance(guide, AutoGuide) and guide.prototype_trace is not None
    return is_set_up and (name == "__call__" or not hasattr(AutoContinuous, name))
