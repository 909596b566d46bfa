"""The time to an answer: from a fresh process to a least bulk ESS of 1,000 over four chains.

Each sampler runs until its draws so far are enough. The clock stops while they are judged.
"""

import functools
import importlib
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import efficiency, hierarchical
from .child import use_devices
from .efficiency import SEEDS
from .harness import Session
from .reference import files_of

_MOST_DRAWS, _BLOCK = 20_000, 50
# A peer is given up on after at least so many times our time. Our ratio is then only a bound.
_PATIENCE = 3
TARGETS = {"diamonds": 0.7, "radon": 0.25, "schools": None, "spectrum": 0.5}
"""For our time over stock's. On centred eight schools the target is to get there."""


def load(source: str) -> tuple[Any, dict[str, Any]]:
    return (hierarchical if source == "schools" else efficiency).load(source)


class StoppingRule:
    """Tells when to stop, and keeps its own time off the clock."""

    def __init__(self, goal: float, limit: float) -> None:
        self._goal, self._limit, self._began = goal, limit, time.perf_counter()
        self.report: dict[str, Any] = {"untimed_s": 0.0, "ess": 0.0, "draws": 0}
        self._next_look = _BLOCK

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began - self.report["untimed_s"]

    def is_over(self, count: int, look: Any) -> bool:
        """`look` gives each chain's `count` draws of the latents."""
        from .samplers import least_ess

        seconds = self.seconds
        if count >= self._next_look:
            draws = look()
            self.report |= {"ess": least_ess(draws, list(draws))["bulk"], "draws": count}
            self._next_look = 1.05 * count
        self.report["untimed_s"] += self.seconds - seconds
        return self.report["ess"] >= self._goal or seconds > self._limit


def job(folder: Path, source: str, sampler: str, seed: int, **until: float) -> Iterator[Any]:
    import jax

    from . import samplers

    model, data = load(source)
    if sampler in samplers.ADAPTATIONS:
        importlib.import_module("nutpie")
    yield
    rule = StoppingRule(**until)
    if sampler in samplers.ADAPTATIONS:
        _watch_nutpie(*samplers.start_nutpie(sampler, model, data, seed, _MOST_DRAWS), rule)
    else:
        mcmc = samplers.mcmc_of(
            sampler,
            model,
            _MOST_DRAWS,
            block_size=_BLOCK,
            callback=lambda now: rule.is_over(min(now.num_draws), lambda: _as_numpy(now)),
        )
        mcmc.run(jax.random.key(seed), **data)
        before = rule.seconds
        rule.report["divergences"] = int(np.sum(mcmc.get_extra_fields()["diverging"]))
        rule.report["untimed_s"] += rule.seconds - before
    yield rule.report


def on_devices(folder: Path, source: str, sampler: str, seed: int, draws: int) -> Iterator[Any]:
    """Stock's own `MCMC` at its quickest: a device for each chain, no bar, and no draw too many."""
    use_devices(4)
    import jax
    from numpyro.infer import MCMC

    from . import samplers

    (model, data), (kernel, warmup) = load(source), samplers.KERNELS[sampler]
    size = {"num_warmup": warmup, "num_samples": draws, "num_chains": samplers.CHAINS}
    yield
    mcmc = MCMC(kernel(model), progress_bar=False, **size)
    mcmc.run(jax.random.key(seed), **data)
    jax.block_until_ready(mcmc.get_samples())


def _as_numpy(progress: Any) -> dict[str, np.ndarray]:
    return {name: np.asarray(x) for name, x in progress.get_samples(group_by_chain=True).items()}


def _watch_nutpie(running: Any, latents: list[str], rule: StoppingRule) -> None:
    is_over = False
    while not is_over:
        time.sleep(max(0.2, 0.03 * rule.seconds))
        before = rule.seconds
        running.pause()
        posterior = running.inspect().get("posterior")
        draws = {} if posterior is None else {name: posterior[name].values for name in latents}
        # The chains that are behind are padded with NaN.
        first = next(iter(draws.values()), np.empty((1, 0)))
        count = int(np.isfinite(first).all((0, *range(2, first.ndim))).sum())
        rule.report["untimed_s"] += rule.seconds - before
        so_far = {name: x[:, :count] for name, x in draws.items()}
        is_over = rule.is_over(count, so_far.copy) or count == _MOST_DRAWS
        running.resume()
    before = rule.seconds
    running.cancel()
    rule.report["untimed_s"] += rule.seconds - before


class Answer(NamedTuple):
    """One run. They sort from the best to the worst."""

    shortfall: float
    """Of the ESS. If there is one, the seconds are only a bound."""
    seconds: float
    sampler: str
    seed: int
    draws: int
    ess: float
    divergences: int
    """Those of nutpie are not counted."""

    @property
    def note(self) -> str:
        return "unfinished" if self.shortfall else ""


def _median(session: Session, model: str, sampler: str, goal: int, **settings: Any) -> Answer:
    """Over the seeds. Once most have fallen short, the rest cannot change that."""
    answers: list[Answer] = []
    for seed in SEEDS:
        own = {f"{model}, {sampler}, seed {seed}": {"sampler": sampler, "seed": seed}}
        (run,) = session.measure("time_to_ess:job", own, goal=goal, **settings).values()
        shortfall = max(goal - run.extra["ess"], 0)
        reached = run.extra["draws"], run.extra["ess"], run.extra.get("divergences", 0)
        answers.append(Answer(shortfall, run.wall, sampler, seed, *reached))
        if sum(answer.shortfall > 0 for answer in answers) > len(SEEDS) / 2:
            break
    median = sorted(answers)[len(SEEDS) // 2]
    session.judge(f"{model}, {sampler}: seconds", median.seconds, note=median.note)
    return median


def _compare(session: Session, model: str, source: str) -> None:
    goal = session.size(1000, 50)
    median = functools.partial(_median, session, model, goal=goal, source=source)
    ours, target = median("ours", limit=math.inf), TARGETS[model]
    assert not (target and ours.shortfall), f"LowRankNUTS did not converge on {model}"

    def best(*samplers: str, patience: float = _PATIENCE) -> Answer:
        return min(median(sampler, limit=patience * ours.seconds) for sampler in samplers)

    def judge(rival: str, answer: Answer, target: float | None) -> None:
        session.judge(f"{model}, {rival}: seconds", answer.seconds, note=answer.note)
        ratio, bound = ours.seconds / answer.seconds, "at most" if answer.shortfall else ""
        session.judge(f"{model}: time / {rival}", ratio, target, note=bound)

    # A bound must be able to meet the target. With no target, stock makes all its draws.
    patience = max(_PATIENCE, 1.5 / target) if target else math.inf
    stock = best("stock", "stock, dense", patience=patience)
    judge("stock's best, under LowMemMCMC", stock, target)
    same = {"sampler": stock.sampler, "seed": stock.seed, "draws": max(stock.draws, 1)}
    own = {f"{model}, {stock.sampler}, on devices, run {n}": same for n in range(len(SEEDS))}
    runs = session.measure("time_to_ess:on_devices", own, source=source).values()
    seconds = statistics.median(run.wall for run in runs)
    judge("stock's best, on a device for each chain", stock._replace(seconds=seconds), target)
    if session.has("nutpie"):
        judge("nutpie's best", best("nutpie", "nutpie, low rank"), target and 1)
    if not target:
        for name, answer, least in (("ours", ours, goal), ("stock's best", stock, None)):
            session.judge(f"{model}, {name}: ESS reached", answer.ess, at_least=least)
            session.judge(f"{model}, {name}: draws a chain", answer.draws)
            session.judge(f"{model}, {name}: divergences", answer.divergences)


def suite(session: Session) -> None:
    sources = files_of(*filter(session.wants, ("diamonds", "radon")))
    sources |= {name: name for name in hierarchical.chosen(session, "schools")}
    if session.wants("spectrum") and not session.quick:
        sources["spectrum"] = "spectrum"
    for model, source in sources.items():
        _compare(session, model, source)
