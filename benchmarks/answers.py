"""The time to an answer: from a fresh process to a least bulk ESS of 1,000 over four chains.

Each sampler runs until its draws so far are enough. The clock stops while they are judged.
"""

import importlib.util
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .efficiency import SEEDS, load
from .harness import Session
from .reference import files_of

_MOST_DRAWS, _BLOCK = 20_000, 50
# A peer is given up on after so many times our time. Our ratio to it is then only a bound.
_PATIENCE = 5


class Judge:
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
    judge = Judge(**until)
    if sampler in samplers.ADAPTATIONS:
        _watch_nutpie(*samplers.start_nutpie(sampler, model, data, seed, _MOST_DRAWS), judge)
    else:
        mcmc = samplers.mcmc_of(
            sampler,
            model,
            _MOST_DRAWS,
            block_size=_BLOCK,
            callback=lambda now: judge.is_over(min(now.num_draws), lambda: _as_numpy(now)),
        )
        mcmc.run(jax.random.key(seed), **data)
    yield judge.report


def _as_numpy(progress: Any) -> dict[str, np.ndarray]:
    return {name: np.asarray(x) for name, x in progress.get_samples(group_by_chain=True).items()}


def _watch_nutpie(running: Any, latents: list[str], judge: Judge) -> None:
    is_over = False
    while not is_over:
        time.sleep(max(0.2, 0.03 * judge.seconds))
        before = judge.seconds
        running.pause()
        posterior = running.inspect().get("posterior")
        draws = {} if posterior is None else {name: posterior[name].values for name in latents}
        # The chains that are behind are padded with NaN.
        first = next(iter(draws.values()), np.empty((1, 0)))
        count = int(np.isfinite(first).all((0, *range(2, first.ndim))).sum())
        judge.report["untimed_s"] += judge.seconds - before
        so_far = {name: x[:, :count] for name, x in draws.items()}
        is_over = judge.is_over(count, so_far.copy) or count == _MOST_DRAWS
        running.resume()
    before = judge.seconds
    running.cancel()
    judge.report["untimed_s"] += judge.seconds - before


def suite(session: Session) -> None:
    sources = files_of("diamonds", "radon") | ({} if session.quick else {"spectrum": "spectrum"})
    rivals = {"stock's best": (("stock", "stock, dense"), 0.5)}
    if importlib.util.find_spec("nutpie"):
        rivals["nutpie's best"] = ("nutpie", "nutpie, low rank"), 1
    goal = session.size(1000, 50)

    def seconds(model: str, sampler: str, limit: float) -> tuple[float, bool]:
        """The median over the seeds, and whether that run reached the goal."""
        contenders = {f"{model}, {sampler}, seed {seed}": {"seed": seed} for seed in SEEDS}
        settings = {"source": sources[model], "sampler": sampler, "goal": goal, "limit": limit}
        results = session.measure("answers:job", contenders, repeats=1, **settings).values()
        wall, reached = statistics.median_low((r.wall, r.extra["ess"] >= goal) for r in results)
        session.judge(
            f"{model}, {sampler}: seconds{'' if reached else ', and not yet there'}", wall
        )
        return wall, reached

    for model in sources:
        ours, reached = seconds(model, "ours", math.inf)
        assert reached, f"LowRankNUTS did not converge on {model}"
        for rival, (samplers, target) in rivals.items():
            best, reached = min(seconds(model, name, _PATIENCE * ours) for name in samplers)
            session.judge(
                f"{model}: time / {rival}{'' if reached else ', at most'}", ours / best, target
            )
