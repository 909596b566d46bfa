"""Data that does not fit: a logistic regression on memory-mapped files, which are never loaded."""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_lowmem import chunked
from numpyro_lowmem.infer import MCMC, NUTS

FEATURES, GROUPS = 20, 1000
COLUMNS = "x", "group", "y"


def model(x, group, y=None):
    weights = numpyro.sample("weights", dist.Normal().expand([FEATURES]).to_event())
    spread = numpyro.sample("spread", dist.HalfNormal())
    with numpyro.plate("groups", GROUPS):
        effect = numpyro.sample("effect", dist.Normal(0, spread))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights + effect[group]), obs=y)


def make_data(rows, make=lambda name, shape, dtype: np.empty(shape, dtype)):
    rng = np.random.default_rng(0)
    weights, effect = rng.normal(0, 0.3, FEATURES), rng.normal(0, 0.5, GROUPS)
    x = make("x", (rows, FEATURES), np.float32)
    group, y = make("group", (rows,), np.int32), make("y", (rows,), np.int32)
    for start in range(0, rows, 65536):
        part = slice(start, start + 65536)
        rng.standard_normal(dtype=np.float32, out=x[part])
        group[part] = rng.integers(GROUPS, size=len(x[part]))
        y[part] = rng.logistic(size=len(x[part])) < x[part] @ weights + effect[group[part]]
    return x, group, y


def write_data(folder, rows):
    def make(name, shape, dtype):
        return np.lib.format.open_memmap(folder / f"{name}.npy", "w+", dtype, shape)

    folder.mkdir(parents=True)
    for column in make_data(rows, make):
        column.flush()


def open_data(folder):
    return tuple(np.load(folder / f"{name}.npy", mmap_mode="r") for name in COLUMNS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the data and the store go")
    parser.add_argument("--rows", type=int, default=2_000_000, help="of 88 bytes each")
    parser.add_argument("--draws", type=int, default=100, help="and as many steps of warmup")
    settings = parser.parse_args()
    numpyro.enable_x64()  # for the sum over the rows: the data stays float32
    files = settings.folder / f"rows-{settings.rows}"
    if not files.exists():
        write_data(files, settings.rows)

    kernel = NUTS(chunked(model), max_tree_depth=4)  # shallow, to keep it short
    size = {"num_warmup": settings.draws, "num_samples": settings.draws}
    mcmc = MCMC(kernel, store=files / "run.zarr", if_exists="resume", **size)
    mcmc.run(jax.random.key(0), *open_data(files))
    print("The mean weights:", np.round(mcmc.get_samples()["weights"].mean(0), 2))


if __name__ == "__main__":
    main()
