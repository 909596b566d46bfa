"""Effective draws for each gradient, on seven posteriors, and whether the draws are right.

It counts and does not time, so two contenders run at once. The peers' low-rank samplers get the
density in float64, because in float32 they fail on some of these models.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import record
from .harness import Result, Session
from .reference import REFERENCE_DRAWS, files_of, published

POSTERIORS = ("eight_schools", "kidiq_interaction", "arK", "radon", "diamonds", "irt")
SEEDS = (0, 1, 2)
_PEERS = {"nutpie": "nutpie, low rank", "blackjax": "blackjax, low rank"}
_OURS = ("ours", "ours, rank 0")
_OVERALL = "geometric mean"


def load(source: str) -> tuple[Any, dict[str, Any]]:
    """A model and its keyword arguments, from one of posteriordb's files or a workload's name."""
    from examples import cohort, posteriors, spectrum

    if source == "cohort":
        return cohort.model, dict(zip(("male", "diagnosis"), cohort.make_data(400), strict=True))
    if source == "spectrum":
        data = zip(("covariance", "observed"), spectrum.make_data(2500), strict=True)
        return spectrum.model, dict(data)
    return posteriors.load(source)


def job(folder: Path, source: str, sampler: str, seed: int, draws: int, keep: str) -> Iterator[Any]:
    import jax

    from . import samplers

    jax.config.update("jax_enable_x64", sampler in _PEERS.values())
    model, data = load(source)
    yield
    made = samplers.sample(sampler, model, data, seed, draws)
    kept = [name for name in made.draws if name in made.latents or source != "cohort"]
    np.savez(keep, **{name: made.draws[name] for name in kept})
    sizes = samplers.least_ess(made.draws, made.latents)
    yield {**sizes, "gradients": made.gradients, "divergences": made.divergences}


class Estimates(NamedTuple):
    """Rows for the mean and the standard deviation, and a column for each element."""

    values: np.ndarray
    errors: np.ndarray
    """Monte Carlo standard errors."""


def estimates(files: list[str]) -> dict[str, Estimates]:
    """Of each site, from the chains of all these runs."""
    from numpyro.diagnostics import effective_sample_size

    runs, found = list(map(np.load, files)), {}
    for name in runs[0]:
        x = np.concatenate([run[name] for run in runs], dtype=float)
        x = x.reshape(*x.shape[:2], -1)
        mean, sd = x.mean((0, 1)), x.std((0, 1))
        errors = [
            y.std((0, 1)) / np.sqrt(effective_sample_size(y)) for y in (x, (x - mean) ** 2 / 2 / sd)
        ]
        found[name] = Estimates(np.stack([mean, sd]), np.stack(errors))
    return found


def _published(source: str) -> dict[str, Any]:
    return {} if source == "cohort" else published(source)


def gaps(ours: dict[str, Estimates], stock: dict[str, Estimates], source: str) -> np.ndarray:
    """How far each estimate is from its reference, in standard errors of their difference.

    The reference is posteriordb's, or else a long run of stock's.
    """
    pairs = [(ours[name], stock[name]) for name in stock]
    if references := _published(source):
        for name, reference in references.items():
            site, _, index = name.rstrip("]").partition("[")
            own = Estimates(*(x[:, int(index or 1) - 1, None] for x in ours[site]))
            values = np.array([[reference["mean"]], [reference["sd"]]])
            errors = reference["sd"] / np.sqrt([[REFERENCE_DRAWS], [2 * REFERENCE_DRAWS]])
            pairs.append((own, Estimates(values, errors)))
    found = [(a.values - b.values) / np.hypot(a.errors, b.errors) for a, b in pairs]
    return np.concatenate(found, axis=1)


def suite(session: Session) -> None:
    sources = {**files_of(*POSTERIORS), "cohort": "cohort"}
    if session.quick:
        sources = dict(list(sources.items())[:1])
    # Every comparison needs our own runs, so those are always made.
    samplers, checks_draws = [*_OURS], session.wants("accuracy")
    if session.wants("peers"):
        peers = [name for package, name in _PEERS.items() if session.has(package)]
        samplers = ["stock", "stock, 400", *peers, *_OURS]

    def files(model: str, sampler: str) -> list[str]:
        return [str(session.scratch / f"{model} {sampler} {seed}.npz") for seed in SEEDS]

    contenders = {
        f"{model}, {sampler}, seed {seed}": {
            "source": source,
            "sampler": sampler,
            "seed": seed,
            "keep": files(model, sampler)[seed],
        }
        for sampler in samplers
        for model, source in sources.items()
        for seed in SEEDS
    }
    draws, long = session.size(1000, 200), {}
    for model in (
        model for model, source in sources.items() if checks_draws and not _published(source)
    ):
        long[model] = str(session.scratch / f"{model}.npz")
        settings = {"source": sources[model], "sampler": "stock", "seed": len(SEEDS)}
        contenders[f"{model}, reference"] = {**settings, "keep": long[model], "draws": 10 * draws}
    results = session.measure("efficiency:job", contenders, at_once=2, draws=draws)
    runs = {
        sampler: {m: [results[f"{m}, {sampler}, seed {seed}"] for seed in SEEDS] for m in sources}
        for sampler in samplers
    }
    for kind in ("bulk", "tail"):
        _judge_rates(session, runs, kind)
    for model in sources if "stock" in runs else ():
        _judge_divergences(session, model, {name: runs[name][model] for name in samplers})
    if not checks_draws:
        return
    worst: dict[str, list[float]] = {sampler: [] for sampler in _OURS}
    for model, source in sources.items():
        stock = estimates([long[model]]) if model in long else {}
        for sampler in _OURS:
            found = gaps(estimates(files(model, sampler)), stock, source)
            worst[sampler].append(float(np.abs(found).max()))
            what = f"{model}, {sampler}: of the means and deviations, in standard errors,"
            session.judge(f"{what} the worst", worst[sampler][-1], 4, note=f"of {found.size}")
            session.judge(f"{what} the root mean square", float(np.sqrt(np.mean(found**2))))
    for sampler, each in worst.items():
        session.judge(
            f"any model, {sampler}: worst mean or deviation, in standard errors", max(each), 4
        )


def _judge_rates(session: Session, runs: dict[str, dict[str, list[Result]]], kind: str) -> None:
    def rate(results: list[Result]) -> float:
        rates = (max(r.extra[kind], 1) / r.extra["gradients"] for r in results)
        return 1000 * statistics.geometric_mean(rates)

    def key(model: str, sampler: str) -> str:
        return f"{model}, {sampler}: least {kind} ESS for 1,000 gradients"

    # The peers' counts do not depend on our code, so their record serves where they were not run.
    has_all_models = len(runs["ours"]) > len(POSTERIORS)
    rates = record.medians("efficiency") if has_all_models else {}
    for name, own in runs.items():
        found = {model: rate(results) for model, results in own.items()}
        for model, value in {**found, _OVERALL: statistics.geometric_mean(found.values())}.items():
            session.judge(key(model, name), value)
            rates[key(model, name)] = value

    def compare(ours: str, other: str, models: list[str], target: float | None) -> None:
        if all(key(model, other) in rates for model in models):
            ratio = min(rates[key(model, ours)] / rates[key(model, other)] for model in models)
            what = f"{kind} ESS a gradient: {ours} / {other}"
            what += "" if models == [_OVERALL] else ", worst model"
            session.judge(what, ratio, at_least=target if kind == "bulk" else None)

    targets = {("ours", "stock"): 10, ("ours, rank 0", "stock"): 1.4, ("ours", "stock, 400"): None}
    for pair, target in (targets | {("ours", peer): 1 for peer in _PEERS.values()}).items():
        compare(*pair, [_OVERALL], target)
    compare("ours", "stock", list(runs["ours"]), 1.3)


def _judge_divergences(session: Session, model: str, runs: dict[str, list[Result]]) -> None:
    counts = {name: sum(r.extra["divergences"] for r in results) for name, results in runs.items()}
    for name, count in counts.items():
        # Stock's, and two standard deviations of the difference between two Poisson counts.
        most = counts["stock"] + 2 * (counts["stock"] + count) ** 0.5 if name in _OURS else None
        session.judge(f"{model}, {name}: divergences", count, most)
