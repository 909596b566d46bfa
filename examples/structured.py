"""Hierarchical models with more structure than independent effects, each centred and non-centred.

Each function simulates its data, and returns a model of `centred`.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan

from .hierarchical import effect

Model = Callable[[bool], None]


def correlated(rng: np.random.Generator) -> Model:
    """An intercept and two slopes for each of 30 groups."""
    group = np.repeat(np.arange(30), rng.integers(2, 20, 30))
    x = np.column_stack([np.ones(len(group)), rng.normal(size=(len(group), 2))])
    covariance = [[0.6, 0.15, 0], [0.15, 0.1, 0], [0, 0, 0.02]]
    y = rng.normal((x * rng.multivariate_normal([1, 0.5, 0], covariance, 30)[group]).sum(1))

    def model(centred: bool) -> None:
        mean = sample("mean", dist.Normal(0, 5).expand([3]))
        scales = sample("scales", dist.HalfNormal().expand([3]))
        tril = scales[:, None] * sample("correlation", dist.LKJCholesky(3, 2.0))
        with plate("groups", 30):
            if centred:
                b = sample("b", dist.MultivariateNormal(mean, scale_tril=tril))
            else:
                b = mean + sample("z", dist.Normal().expand([3]).to_event()) @ tril.T
        sample("y", dist.Normal((x * b[group]).sum(1), sample("noise", dist.HalfNormal(2))), obs=y)

    return model


def hsgp(rng: np.random.Generator) -> Model:
    """A Matérn 3/2 process by 30 basis functions, under 200 counts."""
    t = rng.uniform(-1, 1, 200)
    y, frequencies = rng.poisson(np.exp(1 + np.cos(5 * t) * t)), np.arange(1, 31) * np.pi / 3
    basis = np.sin(frequencies * (t[:, None] + 1.5)) / np.sqrt(1.5)

    def model(centred: bool) -> None:
        amplitude = sample("amplitude", dist.HalfNormal())
        rate = 3**0.5 / sample("length", dist.InverseGamma(5, 2))
        scales = 2 * amplitude * rate**1.5 / (rate**2 + frequencies**2)
        f = sample("level", dist.Normal(0, 2)) + basis @ effect("weights", 0, scales, 30, centred)
        sample("y", dist.Poisson(jnp.exp(f)), obs=y)

    return model


def crossed(rng: np.random.Generator) -> Model:
    """2,000 binary answers, with effects of factors that have 60, 12 and 4 levels."""
    scales = {60: 0.4, 12: 0.1, 4: 0.8}
    levels = {count: rng.integers(count, size=2000) for count in scales}
    logits = sum(rng.normal(0, scales[count], count)[x] for count, x in levels.items())
    y = (rng.logistic(size=2000) < logits).astype(float)

    def model(centred: bool) -> None:
        logits = sample("intercept", dist.Normal(0, 2))
        for count, x in levels.items():
            scale = sample(f"scale_{count}", dist.HalfNormal())
            logits += effect(f"effect_{count}", 0, scale, count, centred)[x]
        sample("y", dist.Bernoulli(logits=logits), obs=y)

    return model


def autoregression(rng: np.random.Generator) -> Model:
    """120 counts whose log rate is a first-order autoregression, in a `scan`."""
    steps = rng.normal(0, 0.25, 120)
    y = rng.poisson(np.exp(1 + np.convolve(steps, 0.85 ** np.arange(120))[:120]))

    def model(centred: bool) -> None:
        mean, scale = sample("mean", dist.Normal(0, 2)), sample("scale", dist.HalfNormal())
        memory = sample("memory", dist.Beta(4, 2))

        def step(last: Any, count: Any) -> Any:
            state = effect("state", mean + memory * (last - mean), scale, 1, centred)
            sample("y", dist.Poisson(jnp.exp(state)), obs=count)
            return state, None

        scan(step, mean[None], y[:, None])

    return model


MODELS = {make.__name__: make for make in (correlated, hsgp, crossed, autoregression)}
