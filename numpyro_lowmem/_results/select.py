"""`Run.select`: a view of some sites, chains and draws of a run."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from .._arrays.sources import Picked
from .._collect.collect_fields import Sites, choose_sites, name_leaves
from .._runtime.messages import format_names, log_message
from .._runtime.types import Array
from .._store.host import Draws
from . import known_errors
from .posterior import Posterior, RunFacts
from .views import ViewTable

Positions = int | slice | Sequence[int] | Array | None
"""An index, a slice, a list of indices or a mask."""

_LEFT_OUT = "select"
"""The cause, in `RunFacts.absent`, of a site that a selection leaves out."""


def select(posterior: Posterior, sites: Sites, chains: Positions, draws: Positions) -> Posterior:
    """Return a view of the given sites, chains and draws. `None` selects all."""
    view, facts = posterior.as_view()
    chains, draws = (
        _resolve_positions(chains, view.num_chains, "chain"),
        _resolve_positions(draws, view.num_draws, "draw"),
    )
    if len(set(chains)) < len(chains):
        raise ValueError(
            f"chains={np.asarray(chains).tolist()} has a chain twice, which would flatter R-hat."
        )
    names = _site_paths(view, facts)
    chosen = choose_sites(sites, names)
    summed = [number for number in view.schema.reduced if number in chosen or number not in names]
    has_sums = view.is_complete and np.array_equal(draws, range(view.num_draws))
    kept = [n for n in range(len(view.schema.fields)) if n in chosen or n not in names]
    if summed and not has_sums:
        kept = [number for number in kept if number not in summed]
        left = format_names(view.schema.fields[number].name for number in summed)
        why = f"{left} is kept only as moments, which are those of all draws of a finished run"
        if sites is not None and any(number in chosen for number in summed):
            raise ValueError(f"{why}. Leave it out of sites=, or select all the draws.")
        log_message(f"{why}, so it is left out of this selection.")

    facts = _facts_without(facts, [view.sites[n] for n in view.sites if n not in kept], chosen)
    view = view.with_fields(kept, facts.prune(view.schema.skeleton, kept))
    view = dataclasses.replace(
        view,
        num_chains=len(chains),
        num_draws=len(draws),
        sources={
            number: Picked(source, (chains, draws, *map(range, source.shape[2:])))
            for number, source in view.sources.items()
        },
        sums=[view.sums[chain] for chain in chains],
        info=known_errors.select_note(view.info, chains, draws),
    )
    return dataclasses.replace(
        posterior,
        draws=Draws(view, posterior.draws.budget),
        facts=facts,
        selected_from=posterior.segment,
    )


def _resolve_positions(asked: Positions, size: int, axis: str) -> range | np.ndarray:
    """Resolve an index into positions. An integer keeps its axis, as a run always has both axes."""
    picked: range | np.ndarray
    if asked is None or isinstance(asked, slice):
        picked = range(size)[asked or slice(None)]
    else:
        index = np.atleast_1d(np.asarray(asked))
        if index.ndim > 1 or (index.size and index.dtype.kind not in "biu"):
            raise TypeError(
                f"{axis}s must be an index, a slice, or a list of indices or a mask with one axis, "
                f"not {asked!r}."
            )
        try:
            picked = np.arange(size)[index] if index.size else index
        except IndexError as error:
            raise IndexError(f"{axis}s does not fit the run's {size} {axis}s: {error}.") from None
    if not len(picked):
        raise ValueError(
            f"{axis}s={asked!r} selects no {axis}. The run has {size}, counted from 0."
        )
    return picked


def _site_paths(view: ViewTable, facts: RunFacts) -> dict[int | str, Collection[str]]:
    """Return the names that match each site, by field number, or by name for a recomputed site."""
    names: dict[int | str, Collection[str]] = {n: [name] for n, name in view.sites.items()}
    skeleton = view.schema.skeleton
    for leaf in name_leaves(skeleton[facts.sample_field] if facts.sample_field else skeleton, ""):
        names[leaf.value] = [view.schema.fields[leaf.value].name, *leaf.paths]
    return names | {name: [name] for name in facts.recomputed}


def _facts_without(
    facts: RunFacts, dropped: Sequence[str], chosen: Sequence[int | str]
) -> RunFacts:
    """Return the facts of a selection that lacks the sites in `dropped`."""
    recomputed = {name: row for name, row in facts.recomputed.items() if name in chosen}
    if recomputed and (needed := [name for name in dropped if name in (facts.latents or ())]):
        raise ValueError(
            f"{format_names(recomputed)} is recomputed from the latents, so it needs "
            f"{format_names(needed)}. Select those too, or give open_run the model."
        )
    absent = facts.absent | dict.fromkeys(dropped, _LEFT_OUT)
    return dataclasses.replace(facts, absent=absent, recomputed=recomputed)
