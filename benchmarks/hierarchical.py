"""Effective draws for each gradient on seven hierarchical models, and whether they are right.

The peers' counts do not depend on our code and take long, so they are a suite of their own, and
ours is compared with their record.
"""

import functools
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import record
from .efficiency import SEEDS
from .harness import Session
from .reference import files_of

LEAST_RATES = {
    "schools": 70,
    "funnel": 45,
    "radon": 13,
    "irt": 7,
    "clinics": 70,
    "volatility": 15,
    "horseshoe": 20,
}
"""Each model's target for the least bulk ESS for 1,000 gradients."""
RATE = "least bulk ESS for 1,000 gradients"
ONLY_CENTRED = ("volatility", "horseshoe")
HELD_OUT = ("correlated", "hsgp", "crossed", "autoregression")
_FILES = {"schools": "eight_schools", "radon": "radon", "irt": "irt"}
_NUTPIE = ("nutpie", "nutpie, low rank")


def load(name: str, centred: bool = True) -> tuple[Any, dict[str, Any]]:
    """A model and its keyword arguments."""
    from examples import hierarchical, posteriors

    if name in _FILES:
        (file,) = files_of(_FILES[name]).values()
        data = posteriors.load(file)[1]
        data = {"error": data["error"], "y": data["effect"]} if name == "schools" else data
    else:
        data = {} if name == "funnel" else getattr(hierarchical, f"{name}_data")()
    return functools.partial(getattr(hierarchical, name), centred=centred), data


def chosen(session: Session, *names: str) -> list[str]:
    """Those of the models that are wanted, and whose data is at hand."""
    wanted = filter(session.wants, names)
    return [name for name in wanted if name not in _FILES or files_of(_FILES[name])]


def peer(folder: Path, name: str, sampler: str, seed: int, draws: int) -> Iterator[Any]:
    import jax

    from . import samplers

    jax.config.update("jax_enable_x64", sampler in _NUTPIE)
    model, data = load(name)
    yield
    made = samplers.sample(sampler, model, data, seed, draws)
    sizes = samplers.least_ess(made.draws, made.latents)
    yield {**sizes, "gradients": made.gradients, "divergences": made.divergences}


def peers(session: Session) -> None:
    samplers = [*(_NUTPIE if session.has("nutpie") else ()), "stock"]
    for name in chosen(session, *LEAST_RATES)[: session.size(len(LEAST_RATES), 1)]:
        for sampler in samplers:
            seeds = {f"{name}, {sampler}, seed {seed}": {"seed": seed} for seed in SEEDS}
            settings = {"name": name, "sampler": sampler, "draws": session.size(1000, 200)}
            results = session.measure("hierarchical:peer", seeds, **settings).values()
            runs = [result.extra for result in results]
            session.judge(f"{name}, {sampler}: {RATE}", rate(runs))
            session.judge(f"{name}, {sampler}: divergences", sum(x["divergences"] for x in runs))


def rate(runs: list[dict[str, Any]]) -> float:
    return 1000 * statistics.geometric_mean(max(x["bulk"], 1) / x["gradients"] for x in runs)


def _run(mcmc: Any, seed: int, data: dict[str, Any]) -> dict[str, float]:
    import jax

    from .samplers import least_ess

    mcmc.run(jax.random.key(seed), **data)
    divergences = int(mcmc.get_extra_fields()["diverging"].sum())
    # A Cholesky factor has elements that are the same in all draws of all chains.
    draws = {name: x[:, :, np.ptp(x, (0, 1)) > 0] for name, x in mcmc.to_numpy(True).items()}
    sizes = least_ess(draws, list(mcmc.last_state.z))
    return {**sizes, "gradients": mcmc.timing.gradients, "divergences": divergences}


def fits(folder: Path, name: str, centred: bool, draws: int) -> Iterator[Any]:
    """Ours from each seed, with one compilation, and the moments of all their chains."""
    import jax

    from . import hyperparameters, samplers

    model, data = load(name, centred)
    yield
    mcmc, runs, kept = samplers.mcmc_of("ours", model, draws), [], []
    for seed in SEEDS:
        runs.append(_run(mcmc, seed, data))
        kept.append(mcmc.to_numpy(True))
    pooled = jax.tree.map(lambda *each: np.concatenate(each), *kept)
    yield {"runs": runs, "moments": hyperparameters.moments(pooled)}


def suite(session: Session) -> None:
    from .samplers import CHAINS

    names = chosen(session, *LEAST_RATES)[: session.size(len(LEAST_RATES), 2)]
    draws = session.size(1000, 200)
    contenders = {
        f"{name}, {'centred' if centred else 'non-centred'}": {"name": name, "centred": centred}
        for name in names
        for centred in ((True,) if name in ONLY_CENTRED else (True, False))
    }
    results = session.measure("hierarchical:fits", contenders, at_once=2, draws=draws)
    each = {f"{name}, reference": {"name": name} for name in names}
    references = session.measure("hyperparameters:job", each, 2, shorten=session.size(1, 10))
    rates = {what: rate(result.extra["runs"]) for what, result in results.items()}
    for what, result in results.items():
        name = contenders[what]["name"]
        session.judge(f"{what}: {RATE}", rates[what], at_least=LEAST_RATES[name])
        divergences = sum(run["divergences"] for run in result.extra["runs"])
        share = divergences / (len(SEEDS) * CHAINS * draws)
        session.judge(f"{what}: divergences in 5,000 draws", 5000 * share, 1)
        reference = references[f"{name}, reference"].extra["moments"]
        _judge_means(session, what, result.extra["moments"], reference)
    for what, result in references.items():
        least = min(site["ess"] for site in result.extra["moments"].values())
        if math.isfinite(least):
            session.judge(f"{what}: least ESS", least, at_least=5000)
            session.judge(f"{what}: divergences", result.extra["divergences"])
    if len(names) == len(LEAST_RATES) and (best := nutpies_best()):
        ratio = statistics.geometric_mean(rates[f"{name}, centred"] / best[name] for name in names)
        session.judge("centred: bulk ESS a gradient / nutpie's best", ratio, at_least=4)


def _judge_means(session: Session, what: str, ours: Any, reference: Any) -> None:
    """The second figure tells a bias from the Monte Carlo error, which is near the target."""
    gaps = {name: abs(ours[name]["mean"] - x["mean"]) / x["sd"] for name, x in reference.items()}
    site = max(gaps, key=gaps.__getitem__)
    session.judge(f"{what}: worst mean, in deviations", gaps[site], 0.05, note=f"`{site}`")
    errors = {name: math.sqrt(1 / ours[name]["ess"] + 1 / reference[name]["ess"]) for name in gaps}
    worst = max(gaps[name] / errors[name] for name in gaps)
    session.judge(f"{what}: worst mean, in standard errors", worst, 4)


def structured_fits(
    folder: Path, name: str, centred: bool, reparam: bool, draws: int
) -> Iterator[Any]:
    from examples import structured

    from . import samplers

    model = functools.partial(structured.MODELS[name](np.random.default_rng(0)), centred)
    yield
    mcmc = samplers.mcmc_of("ours" if reparam else "ours, as written", model, draws)
    yield {"runs": [_run(mcmc, seed, {}) for seed in SEEDS]}


def held_out(session: Session) -> None:
    """Models that the centring was not tuned on, with it and without."""
    contenders = {
        f"{name}, {spelling}, {way}": {"name": name, "centred": centred, "reparam": reparam}
        for name in chosen(session, *HELD_OUT)[: session.size(len(HELD_OUT), 1)]
        for spelling, centred in (("centred", True), ("non-centred", False))
        for way, reparam in (("learned", True), ("as written", False))
    }
    draws = session.size(1000, 200)
    for what, result in session.measure(
        "hierarchical:structured_fits", contenders, 2, draws=draws
    ).items():
        runs = result.extra["runs"]
        session.judge(f"{what}: {RATE}", rate(runs))
        session.judge(f"{what}: divergences", sum(run["divergences"] for run in runs))


def nutpies_best() -> dict[str, float]:
    """Its rate on each model by the better adaptation, or nothing unless all are recorded."""
    rates = record.medians("hierarchical-peers")
    keys = {name: [f"{name}, {sampler}: {RATE}" for sampler in _NUTPIE] for name in LEAST_RATES}
    if missing := [name for name, own in keys.items() if not rates.keys() >= set(own)]:
        print(f"  hierarchical-peers has no record of nutpie on {', '.join(missing)}.")
        return {}
    return {name: max(rates[key] for key in own) for name, own in keys.items()}
