"""Whether `LowRankNUTS` leaves its target as it is, and whether the check would notice if not.

Each figure is a bias in standard errors: of the mean, the variance or a tail of normal scores.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

from examples.hierarchical import effect
from numpyro_lowmem import LowRankNUTS
from numpyro_lowmem._centring import conditional
from numpyro_lowmem._kernels import trajectory

from .harness import Session

# A distribution of SciPy's, and its negative log density.
TARGETS = {
    "Gaussian": (stats.norm(), lambda x: x**2 / 2),
    "skewed": (stats.loggamma(1.5), lambda x: jnp.exp(x) - 1.5 * x),
    "heavy-tailed": (stats.t(3), lambda x: 2 * jnp.log1p(x**2 / 3)),
}
JACOBIAN_FAULT = "a Jacobian without log b"
_TAIL = 2.0
_RANK = 2


@contextlib.contextmanager
def planted(fault: str | None) -> Iterator[None]:
    """The kernel with a mistake that is easily made. It is an error if that is never traced."""
    if fault is None:
        yield
        return
    energy, adjust = trajectory.kinetic_energy, conditional._adjust

    def without_log_b(prior: Any, value: Any, inputs: Any) -> Any:
        term, remainder = adjust(prior, value, inputs)
        shrinkage = inputs.given(*prior.conditionals(value)).shrinkage
        return term + jnp.where(inputs.is_learned, jnp.log(shrinkage), 0).sum(), remainder

    module, name, faulty = {
        "a U-turn test of one end": (
            trajectory,
            "_has_turned",
            lambda _, last, total: (last * total).sum(-1) <= 0,
        ),
        "a kinetic energy 10% too small": (trajectory, "kinetic_energy", lambda p: 0.9 * energy(p)),
        JACOBIAN_FAULT: (conditional, "_adjust", without_log_b),
    }[fault]
    # A trace from before would hide the fault, and one from within would keep it.
    jax.clear_caches()
    try:
        with mock.patch.object(module, name, side_effect=faulty) as stand_in:
            yield
    finally:
        jax.clear_caches()
    assert stand_in.called, f"{fault} never took effect"


def biases(scores: np.ndarray) -> dict[str, float]:
    """`scores` should be standard normal. Its rows are independent, and its columns need not be."""
    share = stats.norm.sf(_TAIL)
    errors = {
        "mean": scores,
        "variance": scores**2 - 1,
        "lower tail": (scores < -_TAIL) - share,
        "upper tail": (scores > _TAIL) - share,
    }
    rows = {name: x.mean(1) for name, x in errors.items()}
    # A tail that no score reaches has no spread of its own.
    binomial = np.sqrt(share * (1 - share) / scores.size)
    return {
        name: float(x.mean() / (stats.sem(x) if np.ptp(x) else binomial))
        for name, x in rows.items()
    }


def stationary(target: str, latents: int, chains: int, steps: int = 6) -> dict[str, float]:
    """Start chains from exact draws, and move them with a poor metric and a long step."""
    marginal, potential = TARGETS[target]
    rng = np.random.default_rng(0)
    widths = np.exp(rng.uniform(-0.5, 0.5, latents)).astype(np.float32)
    start = marginal.rvs((chains, latents), random_state=rng).astype(np.float32) * widths
    directions = np.linalg.qr(rng.normal(size=(latents, _RANK)))[0].T

    kernel = LowRankNUTS(
        potential_fn=lambda x: potential(x / widths).sum(), rank=_RANK, max_tree_depth=6
    )
    state = kernel.init(jax.random.split(jax.random.key(0), chains), 0, start)
    metric = state.adapt_state.metric
    tuning = state.adapt_state._replace(
        step_size=jnp.full(chains, 0.75 / latents**0.25, jnp.float32),
        metric=metric._replace(
            directions=metric.directions + directions.astype(np.float32),
            stretch=metric.stretch * np.float32([1.5, 0.5]),
        ),
    )
    state = state._replace(adapt_state=tuning)
    end = np.asarray(jax.lax.fori_loop(0, steps, lambda _, state: kernel.sample(state), state).z)
    assert np.mean(end != start) > 0.9, "chains that stand still would pass"
    return biases(stats.norm.ppf(marginal.cdf(end.astype(float) / widths)))


def _groups(y: Any = None, *, centred: bool) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(effect("theta", mu, tau, 6, centred), 1), obs=y)


def calibration(
    simulations: int, draws: int = 63, thinning: int = 5, centred: bool = False
) -> dict[str, float]:
    """Fit data from the prior, with warmup. The truth should rank anywhere among the draws."""
    model = functools.partial(_groups, centred=centred)
    truth = numpyro.infer.Predictive(model, num_samples=simulations)(jax.random.key(0))

    def fit(given: Any) -> Any:
        key, y = given
        size = {"num_warmup": 150, "num_samples": draws * thinning, "thinning": thinning}
        mcmc = numpyro.infer.MCMC(LowRankNUTS(model), progress_bar=False, **size)
        mcmc.run(key, y)
        return mcmc.get_samples()

    fits = jax.lax.map(fit, (jax.random.split(jax.random.key(1), simulations), truth["y"]))
    rng, found = np.random.default_rng(0), {}
    for name, x in fits.items():
        ranks = np.sum(x < truth[name][:, None], axis=1).reshape(simulations, -1)
        scores = stats.norm.ppf((np.asarray(ranks) + rng.random(ranks.shape)) / (draws + 1))
        found |= {f"{name}, {what}": bias for what, bias in biases(scores).items()}
    return found


def worst(found: dict[str, float]) -> float:
    return float(np.max(np.abs(list(found.values()))))


def job(folder: Path, check: str, fault: str | None = None, **size: Any) -> Iterator[Any]:
    yield
    with planted(fault):
        found = {"stationary": stationary, "calibration": calibration}[check](**size)
    yield {"worst": worst(found)}


def _trajectories(session: Session) -> None:
    few = {"check": "stationary", "latents": 3, "chains": session.size(400_000, 20_000)}
    many = {"check": "stationary", "latents": 4096, "chains": session.size(4000, 200)}
    calibrating = {"check": "calibration", "simulations": session.size(10_000, 500)}
    contenders = {
        f"{target}, {size['latents']} latents": {**size, "target": target}
        for size in (few, many)
        for target in TARGETS
    }
    contenders["calibration"] = calibrating
    faults = {
        "a U-turn test of one end": ["Gaussian, 3 latents"],
        "a kinetic energy 10% too small": [
            "skewed, 3 latents",
            "skewed, 4096 latents",
            "calibration",
        ],
    }
    for fault, names in faults.items():
        contenders |= {f"{name}, {fault}": {**contenders[name], "fault": fault} for name in names}
    results = session.measure("exactness:job", contenders, at_once=2)
    found = {name: result.extra["worst"] for name, result in results.items()}
    faulty = [found.pop(name) for name, settings in contenders.items() if "fault" in settings]
    session.judge("worst bias, in standard errors", max(found.values()), 4)
    session.judge_extremes("the same with a planted fault", faulty, at_least=4)


def _centring(session: Session) -> None:
    contenders = {"centred": {}, f"centred, {JACOBIAN_FAULT}": {"fault": JACOBIAN_FAULT}}
    size = {"check": "calibration", "centred": True, "simulations": session.size(10_000, 500)}
    sound, faulty = session.measure("exactness:job", contenders, at_once=2, **size).values()
    what = "a centred model's calibration"
    session.judge(f"{what}: worst bias, in standard errors", sound.extra["worst"], 4)
    session.judge(f"{what}: the same with {JACOBIAN_FAULT}", faulty.extra["worst"], at_least=4)


def suite(session: Session) -> None:
    if session.wants("trajectories"):
        _trajectories(session)
    if session.wants("centring"):
        _centring(session)
