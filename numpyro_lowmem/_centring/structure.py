"""`find_structure`: which latents depend on which, and by what location and scale."""

import collections
import dataclasses
import graphlib
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to

from .. import _patches, _upstream
from .._runtime.types import ModelTrace, PyTree, SiteMessage
from .._tiling.graph import Value
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import log_prob_of, unchunked
from .latent_graph import LatentGraph, Part, Read
from .polynomials import Polynomial, find_gaussian_term, find_view
from .priors import Independent, Place, Prior, find_prior, standard_normal

Potential: TypeAlias = Callable[[PyTree], jax.Array]
Latents: TypeAlias = Mapping[Part, jax.Array]


@dataclasses.dataclass(frozen=True)
class Effect:
    """A part of the latents whose location or scale depends on other parts."""

    part: Part
    shape: tuple[int, ...]
    prior: Callable[[Read], Prior]
    view: Polynomial = dataclasses.field(default_factory=Polynomial)
    """The linear function of it that the likelihood sees."""


class Stage(NamedTuple):
    """Effects that are computed together. Only the sites of one `scan` need each other."""

    effects: list[Effect]
    run_scan: Callable[[Latents, Place, Mapping[Part, PyTree]], Latents] | None
    """From the earlier latents, and each effect's inputs, to the effects' values."""


class Structure(NamedTuple):
    """The stages, each of which needs only earlier ones and the parts that are in none."""

    graph: LatentGraph
    stages: list[Stage]


def find_structure(potential: Potential, z: PyTree, is_model: bool) -> Structure | None:
    """Trace a potential at latents shaped like `z`. Return `None` if it has no effects.

    With `is_model` it is from `initialize_model`, and its sites give the priors.
    """
    layout, in_scans = _Layout(z), set[str]()

    def of_flat(flat: jax.Array) -> tuple[dict[str, Prior], jax.Array]:
        latents = layout.unravel(flat)
        return _read_sites(potential, latents, in_scans) if is_model else ({}, -potential(latents))

    with unchunked(), _patches.ignoring_warnings():  # the real trace gives the model's warnings
        traced = Traced.of(of_flat, layout.flat)
    graph = LatentGraph(traced, layout.cuts if is_model else None)
    finder = _Finder(graph)
    priors, rest = graph.outputs
    numbers, _ = jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))
    for name, prior in priors.items():
        # In the graph, all that comes out of a scan depends on all that goes in.
        if name in in_scans and not any(traced.only(jax.tree.leaves(numbers[name])).used):
            continue
        finder.add_site(layout.parts[name], jnp.shape(z[name]), prior, name in in_scans)
    # Where two parts could each be placed by the other, the larger one is the effect.
    for part in sorted(graph.parts, key=lambda part: (-len(part), -part.start)):
        finder.add_what_is_traced(part, rest)
    stages = [
        Stage(effects, _scan_runner(potential, layout, effects) if is_scan else None)
        for effects, is_scan in finder.in_order()
    ]
    return Structure(graph, stages) if stages else None


class _Layout:
    """Where each leaf of the latents is in the flat vector."""

    def __init__(self, z: PyTree) -> None:
        flat, self.unravel = ravel_pytree(z)
        self.flat = jax.ShapeDtypeStruct(flat.shape, flat.dtype)
        self.cuts = [0, *itertools.accumulate(map(jnp.size, jax.tree.leaves(z)))]
        parts = itertools.starmap(range, itertools.pairwise(self.cuts))
        self.parts = jax.tree.unflatten(jax.tree.structure(z), parts)
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), z)


class _Finder:
    """Collects effects, and keeps each from depending on one that depends on it."""

    def __init__(self, graph: LatentGraph) -> None:
        self._graph = graph
        self._effects: dict[Part, Effect] = {}
        self._parents: dict[Part, frozenset[Part]] = collections.defaultdict(frozenset)
        self._scanned: set[Part] = set()

    def add_site(self, part: Part, shape: tuple[int, ...], prior: PyTree, in_scan: bool) -> None:
        """Add a site's prior, whose leaves are values of the graph."""
        parents = self._graph.parents(*jax.tree.leaves(prior))
        if part in parents and in_scan:
            self._scanned.add(part)
        elif not parents.isdisjoint(self._descendants(part)):
            return
        self._effects[part] = Effect(part, shape, lambda read: jax.tree.map(read, prior))
        self._parents[part] = parents

    def add_what_is_traced(self, part: Part, log_density: Value) -> None:
        """Add a part's view, and its Gaussian term if no site has given it a prior."""
        graph, barred, term = self._graph, self._descendants(part), Polynomial()
        if (effect := self._effects.pop(part, None)) is None:
            if (found := find_gaussian_term(graph, part, log_density, barred)) is None:
                return
            term = found
            effect = Effect(part, (len(part),), lambda read: _prior_of_term(term, read))
        view = find_view(graph, part, term.nodes, barred) or Polynomial()
        if self._parents[part] or term.parents or view.is_scaled:
            self._effects[part] = dataclasses.replace(effect, view=view)
            self._parents[part] |= term.parents | view.parents

    def in_order(self) -> list[tuple[list[Effect], bool]]:
        """Return the effects of each stage, and whether they are of a scan."""
        stage_of = {part: self._stage(part) for part in self._effects}
        needs = {
            stage: [
                stage_of[parent]
                for part in stage
                for parent in sorted(self._parents[part], key=lambda parent: parent.start)
                if parent in stage_of and parent not in stage
            ]
            for stage in stage_of.values()
        }
        return [
            ([self._effects[part] for part in stage], stage[0] in self._scanned)
            for stage in graphlib.TopologicalSorter(needs).static_order()
        ]

    def _stage(self, part: Part) -> tuple[Part, ...]:
        if part not in self._scanned:
            return (part,)
        mutual = (x for x in self._parents[part] & self._scanned if part in self._parents[x])
        return tuple(sorted(mutual, key=lambda other: other.start))

    def _descendants(self, part: Part) -> set[Part]:
        """Return a part, and all that depend on it."""
        found, pending = {part}, [part]
        while pending:
            parent = pending.pop()
            children = [x for x, own in self._parents.items() if parent in own and x not in found]
            found.update(children)
            pending += children
        return found


def _read_sites(
    potential: Potential, latents: dict[str, jax.Array], in_scans: set[str]
) -> tuple[dict[str, Prior], jax.Array]:
    """Return the priors that are known, and the log density of all other sites."""
    with (watcher := _upstream.ScanWatcher()), handlers.trace() as trace:
        _upstream.constrain(potential, latents)
    priors, rest = {}, jnp.zeros(())
    for name, site in _sample_sites(trace).items():
        is_plain = name in latents and latents[name].size and site["scale"] is None
        if is_plain and (prior := find_prior(site["fn"], latents[name])) is not None:
            priors[name] = prior
        else:
            rest += log_prob_of(site).sum()
    in_scans |= watcher.sites
    return priors, rest


def _sample_sites(trace: ModelTrace) -> ModelTrace:
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def _prior_of_term(term: Polynomial, read: Read) -> Prior:
    """Complete the square. An element that has no such term is left a standard normal."""
    _, linear, square = term.coefficients(read)
    is_gaussian = jnp.less(square, 0)
    precision = jnp.where(is_gaussian, -2 * square, 1)
    loc = jnp.where(is_gaussian, linear, 0) / precision
    return Independent(loc, jax.lax.rsqrt(precision), standard_normal())


def _scan_runner(
    potential: Potential, layout: _Layout, effects: list[Effect]
) -> Callable[[Latents, Place, Mapping[Part, PyTree]], Latents]:
    """Return a function that runs the model, and places these effects step by step in its scan."""
    scanned = {effect.part for effect in effects}
    parts = {name: part for name, part in layout.parts.items() if part in scanned}

    def run(latents: Latents, place: Place, inputs: Mapping[Part, PyTree]) -> Latents:
        def next_value(site: SiteMessage) -> jax.Array | None:
            if site["type"] != "sample" or site["name"] not in parts:
                return None
            step, distribution = _upstream.scan_index(site), site["fn"]
            constrain = biject_to(distribution.support)
            shape = constrain.inverse_shape(distribution.shape(site["kwargs"]["sample_shape"]))
            own = jax.tree.map(lambda x: x[step].reshape(shape), inputs[parts[site["name"]]])
            prior = find_prior(distribution, jax.tree.leaves(own)[0])
            assert prior is not None
            return constrain(prior.generate(place, own))

        def scan() -> list[jax.Array]:
            # Parts that are not placed yet come after the scan, so any value will do for them.
            given = {
                name: latents.get(layout.parts[name], jnp.zeros(x.size))
                .reshape(x.shape)
                .astype(x.dtype)
                for name, x in layout.shapes.items()
                if name not in parts
            }
            with handlers.trace() as trace, handlers.substitute(substitute_fn=next_value):
                _upstream.constrain(potential, given)
            return [biject_to(trace[x]["fn"].support).inv(trace[x]["value"]) for x in parts]

        with unchunked(), _patches.ignoring_warnings():
            pruned = Traced.of(scan)
        return dict(zip(parts.values(), pruned(), strict=True))

    return run
