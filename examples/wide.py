"""A low-rank guide over 2,198,596 latents, fitted by a plain Python loop.

It is a stock NumPyro script but for its imports. Stock's default rank here is 1,483, whose factor
alone takes 12 GiB.
"""

import argparse
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_lowmem.infer import SVI, Trace_ELBO
from numpyro_lowmem.infer.autoguide import AutoLowRankMultivariateNormal

LATENTS, FEATURES, BATCH = 2_198_596, 4, 50_000


def make_data(latents: int) -> dict[str, np.ndarray]:
    """Two rows for each group. The weights and the groups' spread are the other latents."""
    rng, groups = np.random.default_rng(0), latents - FEATURES - 1
    group = np.tile(np.arange(groups, dtype=np.int32), 2)
    x = rng.standard_normal((len(group), FEATURES), np.float32)
    logits = x.sum(1) / 2 + rng.standard_normal(groups, np.float32)[group]
    return {
        "group": group,
        "x": x,
        "y": rng.random(len(group), np.float32) < 1 / (1 + np.exp(-logits)),
    }


def model(groups: int, rows: int, group: Any, x: Any, y: Any = None) -> None:
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([FEATURES]).to_event())
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("groups", groups):
        effect = numpyro.sample("effect", dist.Normal(0, 1))
    with numpyro.handlers.scale(scale=rows / len(x)), numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights + spread * effect[group]), obs=y)


def sizes(data: dict[str, np.ndarray]) -> dict[str, int]:
    return {"groups": len(data["y"]) // 2, "rows": len(data["y"])}


def random_batch(data: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    rows = rng.integers(len(data["y"]), size=BATCH)
    return {name: column[rows] for name, column in data.items()}


def fit(data: dict[str, np.ndarray], steps: int) -> dict[str, Any]:
    rng = np.random.default_rng(1)
    guide = AutoLowRankMultivariateNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.0005), Trace_ELBO(), **sizes(data))
    state = svi.init(jax.random.key(0), **random_batch(data, rng))
    for step in range(steps):
        state, loss = svi.update(state, **random_batch(data, rng))
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.6g}", flush=True)
    return guide.quantiles(svi.get_params(state), [0.025, 0.5, 0.975])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latents", type=int, default=LATENTS)
    parser.add_argument("--steps", type=int, default=1000)
    settings = parser.parse_args()
    print(fit(make_data(settings.latents), settings.steps)["weights"])
