"""A step that does not fit: a softmax over 200 classes, whose temporaries are 800 bytes a row."""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_lowmem import chunked
from numpyro_lowmem.infer import MCMC, NUTS, Predictive

CLASSES, FEATURES = 200, 8


def model(x, y=None):
    weights = numpyro.sample("weights", dist.Normal().expand([FEATURES, CLASSES]).to_event())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Categorical(logits=x @ weights), obs=y)


def make_data(rows):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((FEATURES, CLASSES), np.float32)
    x, y = rng.standard_normal((rows, FEATURES), np.float32), np.empty(rows, np.int32)
    for start in range(0, rows, 4096):
        shares = np.exp(x[start : start + 4096] @ weights).cumsum(1)
        below = rng.random((len(shares), 1), np.float32) * shares[:, -1:]
        y[start : start + 4096] = (shares < below).sum(1)
    return x, y


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--draws", type=int, default=50, help="and as many steps of warmup")
    settings = parser.parse_args()
    numpyro.enable_x64()  # for the sum over the rows: the data stays float32
    x, y = make_data(settings.rows)
    by_chunks = chunked(model)  # a step that did not fit would be chunked unasked

    size = {"num_warmup": settings.draws, "num_samples": settings.draws}
    mcmc = MCMC(NUTS(by_chunks, max_tree_depth=4), **size)  # shallow trees keep the example short
    whole = MCMC(NUTS(model), **size)
    for name, each in ("whole", whole), ("chunked", mcmc):
        print(f"A step, {name}: {each.forecast(x, y).step_bytes / 2**20:,.0f} MiB")
    mcmc.run(jax.random.key(0), x, y)

    last = {"weights": mcmc.get_samples()["weights"][-1:]}
    predicted = Predictive(by_chunks, last)(jax.random.key(1), x)["y"][0]
    print(f"The last draw predicts {np.mean(predicted == y):.1%} of the classes.")


if __name__ == "__main__":
    main()
