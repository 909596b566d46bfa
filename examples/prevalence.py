"""A map of a disease's prevalence, from surveys of villages. It is what `make demo` runs.

The model has 67 latents, which are strongly correlated. Its size is in a deterministic site: the
prevalence in each cell of the map, which is 2.3 GB for 4 chains of 1,000 draws. The surveys are
simulated.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_lowmem import LowMemMCMC, LowRankNUTS, summary

KNOTS = 8


def bumps(coordinate: np.ndarray) -> np.ndarray:
    """Overlapping basis functions along one axis of the map, which runs from 0 to 1."""
    return np.exp(-0.5 * ((coordinate[:, None] - np.linspace(0, 1, KNOTS)) * KNOTS) ** 2)


def altitude(north: np.ndarray, east: np.ndarray) -> np.ndarray:
    """In kilometres."""
    return 1 + north * np.sin(9 * east) * np.cos(14 * north)


def make_data(villages: int = 2000) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    (north, east), tested = rng.random((2, villages)), rng.integers(20, 100, villages)
    field = np.sum(bumps(north) @ rng.normal(0, 0.6, (KNOTS, KNOTS)) * bumps(east), 1)
    positive = rng.binomial(tested, 1 / (1 + np.exp(0.5 + 0.8 * altitude(north, east) - field)))
    return {"north": north, "east": east, "tested": tested, "positive": positive}


def model(north: Any, east: Any, tested: Any, positive: Any = None, cells: int = 380) -> None:
    level = numpyro.sample("level", dist.Normal(0, 2))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    roughness = numpyro.sample("roughness", dist.HalfNormal(1))
    heights = numpyro.sample("heights", dist.Normal(0, roughness).expand([KNOTS] * 2).to_event())

    field = jnp.sum(bumps(north) @ heights * bumps(east), 1)
    with numpyro.plate("villages", len(tested)):
        logits = level + slope * altitude(north, east) + field
        numpyro.sample("positive", dist.Binomial(tested, logits=logits), obs=positive)

    axis = np.linspace(0, 1, cells)
    logits = level + slope * altitude(axis[:, None], axis) + bumps(axis) @ heights @ bumps(axis).T
    numpyro.deterministic("prevalence", jax.nn.sigmoid(logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=380, help="along each side of the map")
    parser.add_argument("--store", help="where to keep the draws; by default they are deleted")
    settings = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="prevalence-", dir=".") as scratch:
        mcmc = LowMemMCMC(
            LowRankNUTS(model),
            num_warmup=400,
            num_samples=1000,
            num_chains=4,
            store=settings.store or Path(scratch) / "prevalence.zarr",
            if_exists="resume",
        )
        mcmc.run(jax.random.key(0), **make_data(), cells=settings.cells)
        mcmc.print_summary(sites=["level", "slope", "roughness"])
        print("\nChecking every latent, and every cell of the map...", flush=True)
        r_hats = np.concatenate([np.ravel(site["r_hat"]) for site in summary(mcmc).values()])
        stored = sum(file.stat().st_size for file in mcmc.path.rglob("*") if file.is_file())

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Worst R-hat: {r_hats.max():6.3f}, of {r_hats.size:,}")
    print(f"Store:       {stored / 2**20:6,.0f} MiB")
    print(f"Peak memory: {peak / (2**20 if sys.platform == 'darwin' else 2**10):6,.0f} MiB")


if __name__ == "__main__":
    main()
