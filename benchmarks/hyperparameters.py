"""Reference moments of the hierarchical models' hyperparameters, which are their scalar latents.

None uses `LowRankNUTS`. The funnel's are exact, and those of eight schools are posteriordb's. The
rest are from stock's NUTS in float64, on a form of the model that it samples well.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size

from examples import hierarchical
from numpyro_lowmem import LowMemMCMC

from .hierarchical import load
from .reference import REFERENCE_DRAWS, files_of, published


def moments(draws: dict[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """The mean, the deviation and the ESS of each scalar site, from draws by chain."""
    scalars = {name: np.asarray(x, float) for name, x in draws.items() if x.ndim == 2}
    return {
        name: {"mean": x.mean(), "sd": x.std(), "ess": float(effective_sample_size(x))}
        for name, x in scalars.items()
    }


def _log_marginal(gram: Any, products: Any, scale: Any, noise: Any) -> Any:
    """What integrating out b ~ N(0, scale) adds to the log density of r ~ N(Xb, noise) at b = 0.

    `gram` is X'X, and `products` is X'r. Leading axes are those of independent groups.
    """
    ratio = scale / noise
    factor = jnp.linalg.cholesky(jnp.eye(len(ratio)) + ratio[:, None] * gram * ratio)
    solved = jax.scipy.linalg.solve_triangular(factor, ratio * products / noise, lower=True)
    return (solved**2).sum() / 2 - jnp.log(jnp.diagonal(factor, 0, -2, -1)).sum()


def radon(county: np.ndarray, floor: np.ndarray, y: np.ndarray, counties: int) -> None:
    """With each county's intercept and slope integrated out."""
    names = ("alpha", "beta")
    mean = jnp.stack([numpyro.sample(f"mu_{name}", dist.Normal(0, 10)) for name in names])
    scale = jnp.stack([numpyro.sample(f"sigma_{name}", dist.HalfNormal()) for name in names])
    noise = numpyro.sample("sigma_y", dist.HalfNormal())
    columns, sums = np.stack([np.ones(len(y)), floor, y], axis=1), np.zeros((counties, 3, 3))
    np.add.at(sums, county, columns[:, :, None] * columns[:, None])
    residual = jnp.append(-mean, 1)
    at_the_means = -residual @ sums.sum(0) @ residual / (2 * noise**2) - len(y) * jnp.log(noise)
    effects = _log_marginal(sums[:, :2, :2], sums[:, :2] @ residual, scale, noise)
    numpyro.factor("log_radon", at_the_means + effects)


def horseshoe(x: np.ndarray, y: np.ndarray) -> None:
    """With the coefficients integrated out. Stock diverges on both spellings."""
    tau = numpyro.sample("tau", dist.HalfCauchy(0.1))
    local = numpyro.sample("lambda", dist.HalfCauchy(1).expand(x.shape[1:]))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    at_zero = dist.Normal(0, noise).log_prob(y).sum()
    numpyro.factor("y", at_zero + _log_marginal(x.T @ x, x.T @ y, tau * local, noise))


def clinics(clinic: np.ndarray, x: np.ndarray, y: np.ndarray, count: int) -> None:
    """Centred, on the counts of each clinic and value of the covariate."""
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, 2))
    logits = hierarchical.effect("effect", mu, tau, count, True)[:, None] + beta * np.arange(2)
    cells = 2 * clinic + x.astype(int)
    rows, cases = (np.bincount(cells, each, 2 * count).reshape(-1, 2) for each in (None, y))
    numpyro.factor("y", (cases * logits - rows * jax.nn.softplus(logits)).sum())


# The form that stock samples, the draws of each of four chains, and the settings of its NUTS.
# At a lower acceptance it diverges on volatility.
_RUNS: dict[str, tuple[Any, int, dict[str, Any]]] = {
    "radon": (radon, 3000, {}),
    "irt": (functools.partial(hierarchical.irt, centred=False), 9000, {}),
    "clinics": (clinics, 5000, {}),
    "volatility": (
        functools.partial(hierarchical.volatility, centred=False),
        5000,
        {"target_accept_prob": 0.99},
    ),
    "horseshoe": (horseshoe, 4000, {}),
}


def job(folder: Path, name: str, shorten: int) -> Iterator[Any]:
    yield
    if name == "funnel":
        yield {"moments": {"v": {"mean": 0, "sd": 3, "ess": np.inf}}, "divergences": 0}
    elif name == "schools":
        known = published(*files_of("eight_schools").values())
        found = {site: {**known[site], "ess": REFERENCE_DRAWS} for site in ("mu", "tau")}
        yield {"moments": found, "divergences": 0}
    else:
        jax.config.update("jax_enable_x64", True)
        model, draws, settings = _RUNS[name]
        size = {"num_warmup": 500, "num_samples": draws // shorten, "num_chains": 4}
        mcmc = LowMemMCMC(numpyro.infer.NUTS(model, **settings), progress_bar=False, **size)
        mcmc.run(jax.random.key(100), **load(name)[1])
        divergences = int(mcmc.get_extra_fields()["diverging"].sum())
        yield {"moments": moments(mcmc.to_numpy(True)), "divergences": divergences}
