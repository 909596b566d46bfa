"""A model or a guide as a `UserFunction`: from its latents to what it computes at each site."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Delta, biject_to, constraints
from numpyro.primitives import Messenger

from .. import _upstream
from .._chunked.distribution import RowDistribution
from .._lowrank.gaussian import ScaledLowRankNormal
from .._runtime.types import Arguments, Model, ModelTrace, PyTree, Shape
from .._tracing.digests import array_digest
from .probing import scattered
from .subject import Results, UserFunction

Site = dict[str, Any]


class Inputs:
    """Values that a model is given by name, and that are not its to draw. Here there are none."""

    held: PyTree = None
    known: frozenset[str] = frozenset()
    """Sample sites whose own distributions do not matter, as their values are given."""

    def at(self, point: int) -> dict[str, PyTree]:
        """Their values at one of the points at which versions are compared."""
        return {}

    def substituted(self, point: Mapping[str, PyTree], held: PyTree) -> dict[str, PyTree]:
        """What the model gets for them."""
        return {}


class _Places(Messenger):
    """Notes where each latent is sampled: the lines of all the calls that lead there."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[str, tuple[int, ...]] = {}

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and not msg["is_observed"]:
            lines = [line for _, line in traceback.walk_stack(None)]
            self._places[_key(msg["name"])] = tuple(reversed(lines))

    def digest(self) -> str:
        """Unlike the order in which they are met, this owes nothing to the order of a set."""
        names = sorted(self._places, key=lambda name: (self._places[name], name))
        return array_digest(np.array(names, object))


def model_function(
    name: str, model: Model, call: Arguments, inputs: Inputs | None = None, draws: bool = False
) -> tuple[UserFunction, ModelTrace]:
    """The function, and a trace of the model that is good for its shapes.

    Every latent is an input, so nothing depends on a random stream or on the order of the sites.
    With `draws`, it also shows how each latent would be drawn.
    """
    given, shapes = inputs or Inputs(), {}
    whose = "the" if name == "the model" else f"{name}'s"

    def run(point: Mapping[str, PyTree], held: PyTree, pin: Callable[[Site], Any]) -> ModelTrace:
        pinned = handlers.substitute(model, given.substituted(point, held))
        pinned = handlers.substitute(pinned, substitute_fn=pin)
        return handlers.trace(handlers.seed(pinned, 0)).get_trace(*call.args, **call.kwargs)

    def note_shape(site: Site) -> Any:
        if (shape := _free_shape(site)) is None:
            return None
        shapes[site["name"]] = shape
        return _in_support(site, jnp.zeros(shape.shape, shape.dtype))

    def compute(point: dict[str, PyTree], held: PyTree) -> Results:
        def pin(site: Site) -> Any:
            is_free = site["name"] in shapes and _free_shape(site) == shapes[site["name"]]
            return _in_support(site, point[_key(site["name"])]) if is_free else None

        with _quietly():
            return _results(run(point, held, pin), whose, given.known, draws)

    def point(number: int) -> dict[str, PyTree]:
        latents = {_key(n): scattered(shape, _key(n), number) for n, shape in shapes.items()}
        return {**given.at(number), **latents}

    places = _Places()
    with places if draws else contextlib.nullcontext():
        trace = _outline(lambda point, held: run(point, held, note_shape), given)
    sites = {
        f"{name}'s site {site['name']!r}": _kind(site)
        for site in trace.values()
        if site["type"] == "sample"
    }
    function = UserFunction(
        name=name,
        compute=compute,
        point=point,
        held=given.held,
        sites=sites,
        written_order=places.digest() if draws else "",
        source=model,
        is_ours=name == "the guide" and any(map(_is_low_rank, trace.values())),
    )
    return function, trace


def discrete_latents(trace: ModelTrace) -> set[str]:
    latents = (s for s in trace.values() if s["type"] == "sample" and not s["is_observed"])
    return {site["name"] for site in latents if _is_discrete(site)}


def _outline(run: Callable[[PyTree, PyTree], ModelTrace], given: Inputs) -> ModelTrace:
    """A trace in which nothing has been computed, if the model allows that. Empty if it fails."""
    trace: ModelTrace = {}
    for attempt in (jax.eval_shape, lambda function, *arguments: function(*arguments)):
        with contextlib.suppress(Exception), _quietly():  # the point is ours
            attempt(lambda point, held: trace.update(run(point, held)), given.at(0), given.held)
            break
    return trace


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The user has had the model's warnings once already."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _key(name: object) -> str:
    return repr(name)


def _kind(site: Site) -> str:
    return f"{'observed' if site['is_observed'] else 'latent'}{list(np.shape(site['value']))}"


def _is_discrete(site: Site) -> bool:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return bool(site["fn"].support.is_discrete)
    return False


def _is_low_rank(site: Site) -> bool:
    return isinstance(_unwrapped(site.get("fn")), ScaledLowRankNormal)


def _is_delta(site: Site) -> bool:
    return isinstance(_unwrapped(site["fn"]), Delta)


def _unwrapped(distribution: object) -> object:
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return distribution


def _free_shape(site: Site) -> Shape | None:
    """The input from which a site's value is made, if it is a latent that can be given one."""
    if site["type"] != "sample" or site["value"] is not None or _is_delta(site):
        return None
    try:
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        if _is_discrete(site):
            return jax.ShapeDtypeStruct(shape, jnp.result_type(int))
        free = biject_to(site["fn"].support).inverse_shape(shape)
    except (AttributeError, NotImplementedError, TypeError):  # it is then drawn from a fixed key
        return None
    return jax.ShapeDtypeStruct(free, jnp.result_type(float))


def _in_support(site: Site, free: jax.Array) -> jax.Array:
    if (step := _upstream.scan_index(site)) is not None:  # or every step would have one value
        free = free + step if _is_discrete(site) else free * (1 - 0.3 * (step % 6))
    support = site["fn"].support
    if not _is_discrete(site):
        return biject_to(support)(free)
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.boolean)):
        return free % 2
    if not hasattr(support, "lower_bound"):
        return support.feasible_like(free)
    lowest = support.lower_bound
    count = support.upper_bound - lowest + 1 if hasattr(support, "upper_bound") else 5
    return (lowest + free % count).astype(free.dtype)


def _results(trace: ModelTrace, whose: str, skipped: frozenset[str], draws: bool) -> Results:
    values: dict[str, PyTree] = {}
    drawn, total = {}, jnp.zeros(())
    for name, site in trace.items():
        if site["type"] in ("deterministic", "mutable"):
            values[f"{whose} value of {name!r}"] = _arrays_in(site["value"])
        if site["type"] != "sample" or name in skipped:
            continue
        if _is_delta(site):
            values[f"{whose} value of {name!r}"] = _arrays_in(site["value"])
        with contextlib.suppress(AttributeError, NotImplementedError):  # a simulator has none
            density = _density(site)
            values[f"{whose} log density of {name!r}"] = density
            total += jnp.where(jnp.isfinite(density), density, 0).sum()
        if draws and not site["is_observed"]:
            with contextlib.suppress(NotImplementedError):  # an improper prior has none
                shape = site["kwargs"].get("sample_shape", ())
                draw = site["fn"](rng_key=jax.random.key(0), sample_shape=shape)
                drawn[f"{whose} draw of {name!r}"] = _arrays_in(draw)
    return Results(values, drawn, total)


def _density(site: Site) -> jax.Array:
    if isinstance(site["fn"], RowDistribution):  # a number for each row may not fit
        return site["fn"].total(site["scale"])  # type: ignore[no-any-return]
    density = site["fn"].log_prob(site["value"])
    return jnp.asarray(density if site["scale"] is None else site["scale"] * density)


def _arrays_in(tree: PyTree) -> list[jax.Array]:
    kinds = jax.Array | np.ndarray | np.number | int | float
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, kinds)]
