"""Hierarchical models, each written centred and non-centred.

Both spellings have the same sites for their effects, as latents in one and deterministic in the
other. The data are simulated.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def effect(name: str, loc: Any, scale: Any, size: int, centred: bool) -> Any:
    """A vector of normal effects."""
    if centred:
        return numpyro.sample(name, dist.Normal(loc, scale).expand([size]))
    raw = numpyro.sample(f"{name}_raw", dist.Normal().expand([size]))
    return numpyro.deterministic(name, loc + scale * raw)


def schools(error: np.ndarray, y: np.ndarray, centred: bool) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    numpyro.sample("y", dist.Normal(effect("theta", mu, tau, len(y), centred), error), obs=y)


def funnel(centred: bool) -> None:
    """Neal's funnel."""
    effect("x", 0, jnp.exp(numpyro.sample("v", dist.Normal(0, 3)) / 2), 99, centred)


def radon(
    county: np.ndarray, floor: np.ndarray, y: np.ndarray, counties: int, centred: bool
) -> None:
    def by_county(name: str) -> Any:
        mean = numpyro.sample(f"mu_{name}", dist.Normal(0, 10))
        scale = numpyro.sample(f"sigma_{name}", dist.HalfNormal())
        return effect(name, mean, scale, counties, centred)

    mean = by_county("alpha")[county] + by_county("beta")[county] * floor
    sigma = numpyro.sample("sigma_y", dist.HalfNormal())
    numpyro.sample("log_radon", dist.Normal(mean, sigma), obs=y)


def irt(y: np.ndarray, centred: bool) -> None:
    items, people = y.shape
    s1, s2, s3 = (numpyro.sample(name, dist.HalfCauchy(2)) for name in ("s1", "s2", "s3"))
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    theta, b = effect("theta", 0, s1, people, centred), effect("b", mu, s3, items, centred)
    if centred:
        a = numpyro.sample("a", dist.LogNormal(0, s2).expand([items]))
    else:
        a = numpyro.deterministic("a", jnp.exp(effect("log_a", 0, s2, items, centred)))
    numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


def clinics(clinic: np.ndarray, x: np.ndarray, y: np.ndarray, count: int, centred: bool) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, 2))
    logits = effect("effect", mu, tau, count, centred)[clinic] + beta * x
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def clinics_data(count: int = 500, seed: int = 0) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(0, np.log(500), count)).round().astype(int)
    clinic = np.repeat(np.arange(count), sizes)
    x = rng.integers(2, size=len(clinic)).astype(float)
    logits = rng.normal(-0.5, 0.7, count)[clinic] + 0.6 * x
    y = (rng.logistic(size=len(x)) < logits).astype(float)
    return {"clinic": clinic, "x": x, "y": y, "count": count}


def volatility(y: np.ndarray, centred: bool) -> None:
    start = numpyro.sample("start", dist.Normal(0, 2))
    s = numpyro.sample("s", dist.HalfNormal(0.5))
    if centred:
        walk = numpyro.sample("walk", dist.GaussianRandomWalk(s, len(y)))
    else:
        walk = numpyro.deterministic("walk", jnp.cumsum(effect("step", 0, s, len(y), centred)))
    numpyro.sample("y", dist.Normal(0, jnp.exp((start + walk) / 2)), obs=y)


def volatility_data(seed: int = 0) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    return {"y": rng.normal(0, np.exp(rng.normal(0, 0.2, 200).cumsum() / 2))}


def horseshoe(x: np.ndarray, y: np.ndarray, centred: bool) -> None:
    tau = numpyro.sample("tau", dist.HalfCauchy(0.1))
    local = numpyro.sample("lambda", dist.HalfCauchy(1).expand(x.shape[1:]))
    b = effect("b", 0, tau * local, x.shape[1], centred)
    numpyro.sample("y", dist.Normal(x @ b, numpyro.sample("noise", dist.HalfNormal(2))), obs=y)


def horseshoe_data(seed: int = 0) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(100, 30))
    return {"x": x, "y": rng.normal(x[:, :4] @ [3, -2, 1, 0.5])}
