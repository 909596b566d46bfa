"""What `LowRankNUTS` gains from a good start, and loses by a poor one, against a cold run.

It counts and does not time. Each figure is the geometric mean, over the seeds, of a ratio.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal

from examples import posteriors
from numpyro_lowmem import LowMemMCMC, LowRankNUTS
from numpyro_lowmem._kernels.adaptation import MAX_WINDOW_ROWS

from .efficiency import SEEDS
from .harness import Session
from .hierarchical import chosen, load
from .reference import files_of
from .samplers import CHAINS, least_ess

COLD_WARMUP, WARM_WARMUP = 400, 100
_SHARE_OF_ROWS, _NARROWING = 0.9, 100


def _run(model: Any, data: Any, seed: int, warmup: int, draws: int, **settings: Any) -> Any:
    size = {"num_warmup": warmup, "num_samples": draws, "num_chains": CHAINS}
    mcmc = LowMemMCMC(LowRankNUTS(model, **settings), progress_bar=False, **size)
    mcmc.run(jax.random.key(seed), extra_fields=("num_steps",), **data)
    return mcmc


def _earlier_fit(model: Any, data: dict[str, Any], seed: int, draws: int) -> Any:
    """Of a random share of the rows, with another key than the run that it starts."""
    count = len(data["y"])
    rows = np.sort(np.random.default_rng(seed).permutation(count)[: int(_SHARE_OF_ROWS * count)])
    fewer = {name: x[rows] if np.ndim(x) else x for name, x in data.items()}
    return _run(model, fewer, seed + len(SEEDS), COLD_WARMUP, draws)


def _narrow_guide(model: Any, data: dict[str, Any], seed: int) -> dict[str, Any]:
    """Draws of a fitted mean-field guide whose scales have been shrunk."""
    guide, (fit_key, draw_key) = AutoNormal(model), jax.random.split(jax.random.key(seed))
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO(), **data)
    fitted = svi.run(fit_key, 1000, progress_bar=False).params
    params = {name: x / _NARROWING if name.endswith("_scale") else x for name, x in fitted.items()}
    return guide.sample_posterior(draw_key, params, sample_shape=(MAX_WINDOW_ROWS,), **data)


def _mode_of_diamonds(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """By ridge regression. The wide priors of the intercept and the noise are taken as flat."""
    sigma = y.std()
    for _ in range(10):
        b = np.linalg.solve(x.T @ x + sigma**2 * np.eye(x.shape[1]), x.T @ y)
        sigma = (y - x @ b).std()
    return {"b": b, "Intercept": y.mean(), "sigma": sigma}


def job(folder: Path, name: str, start: str, draws: int) -> Iterator[Any]:
    model, data = posteriors.load(files_of(name)[name]) if name == "diamonds" else load(name)
    yield
    runs, warmup = [], WARM_WARMUP if start == "warm" else COLD_WARMUP
    for seed in SEEDS:
        settings = {}
        if start == "warm":
            settings["warm_start"] = _earlier_fit(model, data, seed, draws // 4)
        elif start == "narrow guide":
            settings["warm_start"] = _narrow_guide(model, data, seed)
        elif start == "mode":
            settings["init_strategy"] = init_to_value(values=_mode_of_diamonds(**data))
        mcmc = _run(model, data, seed, warmup, draws, **settings)
        # `timing` leaves out those of `init`: at the cold start, the draws and the chosen point.
        at_start = CHAINS * (MAX_WINDOW_ROWS + 2 if "warm_start" in settings else 1)
        gradients = mcmc.timing.gradients + at_start
        ess = least_ess(mcmc.to_numpy(True), list(mcmc.last_state.z))["bulk"]
        in_warmup = gradients - int(np.sum(mcmc.get_extra_fields()["num_steps"]))
        runs.append({"ess": ess, "warmup": in_warmup, "cost": gradients / ess})
    yield {key: statistics.geometric_mean(run[key] for run in runs) for key in runs[0]}


def suite(session: Session) -> None:
    names = chosen(session, "radon", "clinics")
    names += files_of("diamonds") if session.wants("diamonds") else ()
    starts = {"radon": ["warm"], "clinics": ["warm", "narrow guide"], "diamonds": ["mode"]}
    contenders = {
        f"{name}, {start}": {"name": name, "start": start}
        for name in names
        for start in (*starts[name], "cold")
    }
    results = session.measure("warm_start:job", contenders, 2, draws=session.size(1000, 40))
    figures = {
        "warm": [
            ("ess", "least bulk ESS a draw", {"at_least": 1}),
            ("warmup", "warmup's gradients", {"at_most": 1 / 3}),
        ],
        "narrow guide": [("cost", "gradients an effective draw", {})],
        "mode": [("warmup", "warmup's gradients", {})],
    }
    for what, own in contenders.items():
        for key, text, target in figures.get(own["start"], ()):
            ratio = results[what].extra[key] / results[f"{own['name']}, cold"].extra[key]
            session.judge(f"{what}: {text} / the cold run's", ratio, **target)
