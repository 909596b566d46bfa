"""Many rows, few of them distinct: a million yes-or-no answers, which LowRankNUTS counts."""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from numpyro_lowmem import LowRankNUTS
from numpyro_lowmem.infer import MCMC

LEVELS = {"state": 50, "age": 4, "education": 4}


def logits_of(frame):
    logits = numpyro.sample("intercept", dist.Normal())
    logits += numpyro.sample("woman", dist.Normal()) * (frame["sex"] == "woman").to_numpy()
    for name, levels in LEVELS.items():
        spread = numpyro.sample(f"{name}_spread", dist.HalfNormal())
        with numpyro.plate(f"{name}s", levels):
            logits += numpyro.sample(name, dist.Normal(0, spread))[frame[name].cat.codes.to_numpy()]
    return logits


def model(frame):
    logits = logits_of(frame)
    with numpyro.plate("rows", len(frame)):
        numpyro.sample("answer", dist.Bernoulli(logits=logits), obs=frame["answer"].to_numpy())


def make_data(rows):
    rng = np.random.default_rng(0)
    codes = {name: rng.integers(levels, size=rows) for name, levels in LEVELS.items()}
    is_woman = rng.random(rows) < 0.5
    logits = sum(rng.normal(0, 0.4, LEVELS[name])[own] for name, own in codes.items())
    frame = pd.DataFrame(codes).assign(sex=np.where(is_woman, "woman", "man")).astype("category")
    return frame.assign(answer=(rng.logistic(size=rows) < logits + 0.2 * is_woman).astype("i4"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--draws", type=int, default=500, help="and as many steps of warmup")
    settings = parser.parse_args()
    mcmc = MCMC(LowRankNUTS(model), num_warmup=settings.draws, num_samples=settings.draws)
    mcmc.run(jax.random.key(0), make_data(settings.rows))
    mcmc.print_summary(sites=["woman", "*_spread"])


if __name__ == "__main__":
    main()
