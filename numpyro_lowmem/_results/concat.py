"""`concat`: joining runs by chain or by draw, after checking that they may be joined.

They must have the same sites, be of one posterior, and have no draws in common.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from .._arrays.sources import Joined, Source, tile_shape, whole_region
from .._fingerprint.compare import Fingerprint, describe_closed_over, prediction_arguments
from .._fingerprint.functions import model_function
from .._fingerprint.spec import RunSpec
from .._runtime.messages import escape_unprintable, format_names, join_phrases, log_message
from .._store.host import Draws
from .._store.schema import Field, storable
from . import known_errors
from .posterior import Posterior, RunFacts, statistic_name
from .recompute import model_digest
from .views import ViewTable

_MIXED = "mixed"
"""The `model_digest` of a join of different posteriors."""

_DENSITIES = ("the model", "potential_fn")
_POTENTIALS_ARGUMENTS = "the arguments"

_AXES = ("chain", "draw")
# So much of each site is compared, to find two copies of a chain.
_DRAWS_COMPARED, _ELEMENTS_COMPARED, _SITES_COMPARED = 32, 64, 8
# And so much of a run is searched for draws of another, wherever in a chain they are.
_DRAWS_SEARCHED, _ELEMENTS_SEARCHED = 2**18, 4
# Whole runs have nine times the pairs of draws that two thirds have. The rest is a margin.
_CHANCE_FACTOR = 40
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def join(posteriors: Sequence[Posterior], dim: str, mix_posteriors: bool) -> Posterior:
    """Return a view of the posteriors, joined along `dim`."""
    if dim not in _AXES:
        raise ValueError(f'dim must be "chain" or "draw", not {dim!r}.')
    axis, first = _AXES.index(dim), posteriors[0]
    views, facts = zip(*(posterior.as_view() for posterior in posteriors), strict=True)
    _require_same_sites(views, facts)
    if any((run.categories or {}) != (facts[0].categories or {}) for run in facts):
        raise ValueError(
            "These runs have different categories, so a code means another label in each. Open "
            "their rows with the same ones, as in open_rows(path, categories=run.categories)."
        )
    _require_same_length(views, axis)
    difference = _first_difference(posteriors)
    if difference and not mix_posteriors:
        raise ValueError(
            "Cannot join runs of different data or different models: "
            f"{escape_unprintable(difference)}. Their draws are not of one posterior. To pool them "
            "all the same, as after multiple imputation, pass mix_posteriors=True."
        )
    views = _align_fields(views, facts)
    _refuse_duplicate_chains(views, axis)
    if first.is_sampled:
        _refuse_shared_draws(views, facts[0].latents)

    fields = [_join_fields(same) for same in zip(*(v.schema.fields for v in views), strict=True)]
    sums = [pieces for view in views for pieces in view.sums]
    if dim == "draw":
        sums = [[*itertools.chain(*own)] for own in zip(*(v.sums for v in views), strict=True)]
    counts = [(view.num_chains, view.num_draws) for view in views]
    chains, draws = (sum(c[a] for c in counts) if a == axis else counts[0][a] for a in (0, 1))
    is_one_fit = difference is None
    info = {name: x for name, x in views[0].info.items() if is_one_fit or name != "fingerprint"}
    view = ViewTable(
        schema=dataclasses.replace(views[0].schema, fields=tuple(fields)),
        num_chains=chains,
        num_draws=draws,
        sources={n: Joined([v.sources[n] for v in views], axis) for n in views[0].sources},
        sums=sums,
        info=info | known_errors.join_notes([v.info for v in views], chains, draws),
        stores=frozenset().union(*(v.stores for v in views)),
        is_complete=all(v.is_complete for v in views),
    )
    has_record = any(statistic_name(field.name) == "diverging" for field in fields)
    inherited = 0 if has_record else sum(posterior.all_divergences() for posterior in posteriors)
    return dataclasses.replace(
        first,
        draws=Draws(view, first.draws.budget),
        facts=_join_facts(facts, is_one_fit, inherited),
        call=first.call if is_one_fit else None,
        selected_from=first.segment if is_one_fit else None,
    )


def _join_facts(facts: Sequence[RunFacts], is_one_fit: bool, divergences: int) -> RunFacts:
    """Return the first run's facts, without those on which the runs disagree."""
    first = facts[0]
    versions = dict.fromkeys(run.numpyro_version for run in facts if run.numpyro_version)
    same_kernels = len({tuple(run.kernels) for run in facts}) == 1
    same_depth = len({run.max_tree_depth for run in facts}) == 1
    return dataclasses.replace(
        first,
        data=first.data if is_one_fit else None,
        model_digest=first.model_digest if is_one_fit else _MIXED,
        kernels=first.kernels if same_kernels else (),
        max_tree_depth=first.max_tree_depth if same_depth else None,
        numpyro_version=", ".join(versions) or None,
        inherited_divergences=divergences,
        observed=sorted({name for run in facts for name in run.observed}),
    )


def _require_same_sites(views: Sequence[ViewTable], facts: Sequence[RunFacts]) -> None:
    def describe(view: ViewTable, own: RunFacts) -> dict[str, str]:
        unread = "recomputed, which needs open_run(model=...)"
        drawn = {name: _describe_field(view.schema.fields[n]) for n, name in view.sites.items()}
        return drawn | {name: f"{row['shape']} {unread}" for name, row in own.recomputed.items()}

    first, *others = map(describe, views, facts)
    faults = [
        f"{name!r} is {first.get(name, 'absent')} in run 0 and {other.get(name, 'absent')} in "
        f"run {number}"
        for number, other in enumerate(others, 1)
        for name in first | other
        if first.get(name) != other.get(name)
    ]
    if faults:
        raise ValueError(
            f"Cannot join runs whose sites differ: {escape_unprintable(join_phrases(faults[:8]))}. "
            "Take those that they share with run.select(sites=...)."
        )


def _require_same_length(views: Sequence[ViewTable], axis: int) -> None:
    sizes = [view.num_chains if axis else view.num_draws for view in views]
    if len(set(sizes)) > 1:
        other = f"{_AXES[1 - axis]}s"
        raise ValueError(
            f"Cannot join by {_AXES[axis]} runs with {sizes} {other}. Cut them to one length with "
            f"run.select({other}=slice({min(sizes)}))."
        )
    if any(view.schema.reduced and not view.is_complete for view in views):
        raise ValueError(
            "Cannot join the moments of an unfinished run. Finish it, or take its draws alone with "
            "run.select()."
        )


class _Provenance:
    """The evidence of which model and data a run's draws come from."""

    def __init__(self, posterior: Posterior) -> None:
        self._posterior, self._digest = posterior, posterior.facts.model_digest
        given = prediction_arguments(posterior.info)
        self._arrays = posterior.origin.data if given is None else given

    @property
    def is_known(self) -> bool:
        """Whether there is any evidence. The draws of a `SampleCollector` have none."""
        return self._digest is not None or self._arrays is not None

    def differences(self, other: "_Provenance") -> list[str]:
        """List how two runs' posteriors differ, by the best evidence that both have."""
        if _MIXED in (self._digest, other._digest):
            return ["one of them is itself a mixture of posteriors"]
        if self._posterior.call is not None and self._posterior.call is other._posterior.call:
            return []
        if (faults := self._traced_differences(other)) is not None:
            return faults
        if None not in (self._arrays, other._arrays) and self._arrays != other._arrays:
            return ["the arrays among the model's arguments differ"]
        if self._digest and other._digest and self._digest != other._digest:
            return ["the model's code differs, or an argument or a value that it reads"]
        return []

    def _traced_differences(self, other: "_Provenance") -> list[str] | None:
        """Compare the runs' fingerprints. Return `None` if those cannot decide."""
        first, second = (
            (other, self)
            if other._stored_fingerprint and not self._stored_fingerprint
            else (self, other)
        )
        if not (first._can_be_traced and second._can_be_traced):
            return None
        was = first._fingerprint
        now = second._stored_fingerprint or second._take_fingerprint(was)
        if was.settings.get("x64") != now.settings.get("x64"):  # every trace differs then
            return None
        if not was.functions.keys() & now.functions.keys():
            return None
        comparison = was.compare(now, partly=True)
        parts = [*was.functions.values(), *now.functions.values()]
        is_decided = (
            comparison.faults or comparison.is_proven or all(part.numbers for part in parts)
        )
        return comparison.faults if is_decided else None

    @functools.cached_property
    def _can_be_traced(self) -> bool:
        """Whether it has a stored fingerprint, or a model whose data is unchanged since the run."""
        if self._stored_fingerprint is not None:
            return True
        if (call := self._posterior.call) is None or not self._posterior.is_sampled:
            return False
        if self._digest is None:
            return not call.changes()
        return self._digest == model_digest(call.model, call.arguments)

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        return self._stored_fingerprint or self._take_fingerprint(None)

    @functools.cached_property
    def _stored_fingerprint(self) -> Fingerprint | None:
        """The part of the run's fingerprint that decides its posterior, and not its chains."""
        # A fingerprint of release 0.1.0 is of another form, and has no trace of the model.
        with contextlib.suppress(KeyError, TypeError):
            if self._posterior.is_sampled and self._posterior.info["kind"] in ("mcmc", "copy"):
                whole = Fingerprint.from_json(self._posterior.info["fingerprint"])
                kept = ("x64", _POTENTIALS_ARGUMENTS)
                return dataclasses.replace(
                    whole,
                    settings={name: x for name, x in whole.settings.items() if name in kept},
                    functions={
                        name: x for name, x in whole.functions.items() if name in _DENSITIES
                    },
                    objects={},
                    steps={},
                    start={},
                )
        return None

    def _take_fingerprint(self, compared_with: Fingerprint | None) -> Fingerprint:
        call = self._posterior.call
        assert call is not None
        spec = RunSpec(
            kind="mcmc",
            device=None,
            settings={},
            call=call.arguments,
            functions=[model_function(_DENSITIES[0], call.model, call.arguments)[0]],
            data=describe_closed_over(call.model),
        )
        return Fingerprint.take(spec, compared_with)


def _first_difference(posteriors: Sequence[Posterior]) -> str | None:
    """Say why the runs are not of one posterior, if so. A run of unknown origin matches any."""
    known = [(n, x) for n, x in enumerate(map(_Provenance, posteriors)) if x.is_known]
    for number, other in known[1:]:
        if faults := known[0][1].differences(other):
            return f"from run {known[0][0]} to run {number}, {join_phrases(faults[:3])}"
    return None


def _align_fields(views: Sequence[ViewTable], facts: Sequence[RunFacts]) -> tuple[ViewTable, ...]:
    """Give the views the same fields in one order. A statistic that some lack is left out."""
    numbers = [
        {
            (n in sites, field.name, _describe_field(field)): n
            for n, field in enumerate(view.schema.fields)
        }
        for view in views
        for sites in [view.sites]
    ]
    shared = [key for key in numbers[0] if all(key in own for own in numbers)]
    asked = {
        key
        for own, run in zip(numbers, facts, strict=True)
        for key in own
        if key[1] not in run.unasked
    }
    if partial := sorted({name for _, name, _ in asked - set(shared)}):
        log_message(
            f"the extra field {format_names(partial)} is not alike in every run, so it is left out."
        )
    skeleton = facts[0].prune(views[0].schema.skeleton, [numbers[0][key] for key in shared])
    return tuple(
        view.with_fields([own[key] for key in shared], None if number else skeleton)
        for number, (view, own) in enumerate(zip(views, numbers, strict=True))
    )


def _describe_field(field: Field) -> str:
    moments = " as moments" if field.reducer else ""
    return f"{field.key_impl or field.dtype}{list(field.shape)}{moments}"


def _join_fields(fields: Sequence[Field]) -> Field:
    """Return the joined field. A site that the runs downcast differently keeps its own dtype."""
    if len({field.stored for field in fields}) == 1:
        return fields[0]
    return dataclasses.replace(fields[0], stored=storable(fields[0].dtype), widened_from=None)


def _refuse_duplicate_chains(views: Sequence[ViewTable], axis: int) -> None:
    """Raise if two runs have a chain that begins alike, as chains from the same key do."""
    seen: dict[tuple[int, bytes], tuple[int, int]] = {}
    length = min(view.num_draws for view in views)
    for number, view in enumerate(views):
        sources = [view.sources[n] for n in view.sites if n in view.sources][:_SITES_COMPARED]
        for chain in range(view.num_chains if length else 0):
            values = [_read_start(source, chain, length) for source in sources]
            if not any(map(_is_distinctive, values)):
                continue
            key = (chain * axis, b"".join(part.tobytes() for part in values))
            if (other := seen.setdefault(key, (number, chain)))[0] != number:
                raise ValueError(
                    f"Chain {chain} of run {number} has the draws of chain {other[1]} of run "
                    f"{other[0]}, as it does when both were sampled with the same key. Joining "
                    "them would flatter R-hat and the ESS. Sample each run with a key of its own."
                )


def _refuse_shared_draws(views: Sequence[ViewTable], latents: Sequence[str] | None) -> None:
    """Raise if runs share draws that were thinned or cut differently, by the smallest float sites.

    Floats also repeat by chance. How often shows between a run's first and last third.
    """
    first = views[0]
    numbers = [
        n
        for n, name in first.sites.items()
        if n in first.sources and first.sources[n].dtype.kind == "f" and name in (latents or [name])
    ]
    sizes = {n: math.prod(first.sources[n].shape[2:]) for n in numbers}
    numbers = sorted(filter(sizes.__getitem__, numbers), key=sizes.__getitem__)[:2]
    found = [_hash_draws(view, numbers) for view in views] if numbers else []
    for (a, (draws_a, chance_a)), (b, (draws_b, chance_b)) in itertools.combinations(
        enumerate(found), 2
    ):
        shared = np.intersect1d(draws_a, draws_b, assume_unique=True).size
        if shared > _DRAWS_COMPARED + _CHANCE_FACTOR * (chance_a + chance_b):
            raise ValueError(
                f"Runs {a} and {b} have {shared:,} draws in common, as they do when both are cut "
                "from one run, or were sampled with the same key. Joining them would flatter R-hat "
                "and the ESS. Select parts that do not overlap, or give each run a key of its own."
            )


def _hash_draws(view: ViewTable, numbers: Sequence[int]) -> tuple[np.ndarray, int]:
    """Hash a few elements of a run's draws, and count the hashes in both its outer thirds."""
    count = min(view.num_draws, max(_DRAWS_SEARCHED // view.num_chains, 1))
    hashes = np.zeros((view.num_chains, count), np.uint64)
    for source in (view.sources[n] for n in numbers) if count else ():
        values = source.read(
            (*whole_region(hashes.shape), *_first_elements(source, _ELEMENTS_SEARCHED))
        )
        for element in np.moveaxis(values.reshape(*hashes.shape, -1), -1, 0):
            hashes = (
                hashes ^ (hashes >> 29) ^ element.astype(np.float64).view(np.uint64)
            ) * _HASH_MULTIPLIER
    third = count // 3
    return np.unique(hashes), np.intersect1d(hashes[:, :third], hashes[:, count - third :]).size


def _read_start(source: Source, chain: int, length: int) -> np.ndarray:
    """Read the first few draws of the first few elements of a chain."""
    draws = slice(0, min(length, _DRAWS_COMPARED))
    return source.read(
        (slice(chain, chain + 1), draws, *_first_elements(source, _ELEMENTS_COMPARED))
    )[0]


def _first_elements(source: Source, most: int) -> tuple[slice, ...]:
    """Return the selection of the first few elements of a draw."""
    event = source.shape[2:]
    return whole_region(list(map(min, tile_shape(event, (1,) * len(event), most), event)))


def _is_distinctive(values: np.ndarray) -> bool:
    """Whether these draws vary enough that another chain could not have them by chance."""
    changes = (values[1:] != values[:-1]) & (values[1:] == values[1:])  # NaN is no change
    return bool(changes.sum() >= (_DRAWS_COMPARED if values.dtype.kind in "biu" else 1))
