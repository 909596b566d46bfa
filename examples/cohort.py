"""NUTS with one latent per person: five sites as large as the data.

With 400,000 people and 4 chains of 2,000 draws that is 64 GB. Run `python examples/cohort.py`.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS


def make_data(people: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    male = rng.random(people) < 0.5
    logits = 1.5 * rng.beta(np.where(male, 2.0, 0.7), 0.7) - 0.8 * male
    diagnosis = rng.random(people) < 1 / (1 + np.exp(-logits))
    return male.astype(np.float32), diagnosis.astype(np.float32)


def model(male: np.ndarray, diagnosis: np.ndarray | None = None) -> None:
    a_male = numpyro.sample("a_male", dist.Normal(0, 2))
    b_male = numpyro.sample("b_male", dist.Normal(0, 2))
    w_state = numpyro.sample("w_state", dist.Normal(0, 2))
    w_male = numpyro.sample("w_male", dist.Normal(0, 1))
    with numpyro.plate("people", len(male)):
        numpyro.sample("male", dist.Bernoulli(0.5), obs=male)
        a = numpyro.deterministic("a", jax.nn.softplus(a_male * male))
        b = numpyro.deterministic("b", jax.nn.softplus(b_male * male))
        base = numpyro.sample("base", dist.Uniform(0, 1))
        # The Kumaraswamy(a, b) quantile at `base`.
        state = numpyro.deterministic("state", (1 - (1 - base) ** (1 / b)) ** (1 / a))
        logits = numpyro.deterministic("logits", w_state * state + w_male * male)
        numpyro.sample("diagnosis", dist.Bernoulli(logits=logits), obs=diagnosis)


def main() -> None:
    from numpyro_lowmem import LowMemMCMC

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=40_000)
    parser.add_argument("--warmup", type=int, default=500)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--tree-depth", type=int, default=2, help="10 is NUTS's own default")
    parser.add_argument("--store", help="where to keep the draws; by default they are deleted")
    settings = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="cohort-", dir=".") as scratch:
        mcmc = LowMemMCMC(
            NUTS(model, max_tree_depth=settings.tree_depth),
            num_warmup=settings.warmup,
            num_samples=settings.draws,
            num_chains=4,
            store=settings.store or Path(scratch) / "cohort.zarr",
            if_exists="resume",
        )
        mcmc.run(jax.random.key(0), *make_data(settings.people))
        mcmc.print_summary()
        stored = sum(file.stat().st_size for file in mcmc.path.rglob("*") if file.is_file())

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"\nStore:       {stored / 2**20:6,.0f} MiB")
    print(f"Peak memory: {peak / (2**20 if sys.platform == 'darwin' else 2**10):6,.0f} MiB")
    if settings.tree_depth < 6:
        print(
            f"With max_tree_depth={settings.tree_depth} this shows storage, not convergence: "
            "expect a poor R-hat."
        )


if __name__ == "__main__":
    main()
