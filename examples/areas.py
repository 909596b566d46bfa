"""A count in each of 50,000 areas, and what people do with a site that exceeds their budget.

Each step takes the fitted run, the data and a folder, and runs under a budget of 100 MB.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_lowmem import Run, concat, hpdi, open_run, options
from numpyro_lowmem.infer import MCMC, NUTS, Predictive

BUDGET = "100MB"


class Data(NamedTuple):
    covariates: np.ndarray
    population: np.ndarray
    cases: np.ndarray


def make_data(areas: int) -> Data:
    rng = np.random.default_rng(0)
    covariates, population = rng.standard_normal((areas, 3), "f4"), rng.integers(50, 500, areas)
    logits = -2 + covariates @ [0.3, -0.2, 0.1] + 0.4 * rng.standard_normal(areas)
    return Data(covariates, population, rng.binomial(population, 1 / (1 + np.exp(-logits))))


def model(covariates: Any, population: Any, cases: Any = None) -> None:
    level = numpyro.sample("level", dist.Normal(0, 2))
    slopes = numpyro.sample("slopes", dist.Normal().expand([3]).to_event())
    spread = numpyro.sample("spread", dist.HalfNormal())
    with numpyro.plate("area", len(population)):
        u = numpyro.deterministic("u", spread * numpyro.sample("z", dist.Normal()))
        logits = level + covariates @ slopes + u
        numpyro.sample("cases", dist.Binomial(population, logits=logits), obs=cases)


def fit(data: Data, store: Path, draws: int, seed: int = 0) -> Run:
    """Two chains. The trees are kept shallow, as this is about the draws' size."""
    size = {"num_warmup": min(draws, 200), "num_samples": draws // 2, "num_chains": 2}
    mcmc = MCMC(NUTS(model, max_tree_depth=2), store=store, if_exists="resume", **size)
    mcmc.run(jax.random.key(seed), *data)
    return open_run(store)


def chance_of_excess(run: Run, data: Data, folder: Path) -> np.ndarray:
    return (run.get_samples()["u"] > 0).mean(0)


def mean_odds_ratio(run: Run, data: Data, folder: Path) -> np.ndarray:
    return np.exp(run.get_samples()["u"]).mean(0)


def quantiles_of_odds_ratio(run: Run, data: Data, folder: Path) -> np.ndarray:
    return np.quantile(np.exp(run.get_samples()["u"]), [0.05, 0.5, 0.95], axis=0)


def interval_of_odds_ratio(run: Run, data: Data, folder: Path) -> np.ndarray:
    return hpdi(np.exp(run.get_samples()["u"]), 0.9)


def weighted_total(run: Run, data: Data, folder: Path) -> np.ndarray:
    return np.asarray(run.get_samples()["u"] @ (data.population / data.population.sum()))


def new_areas(run: Run, data: Data, folder: Path) -> np.ndarray:
    """The expected count in each of as many new areas, whose effects come from the prior."""
    predictive = Predictive(
        model, run, redraw=["z"], collect_fields={"cases": "moments", "*": False}
    )
    predictive(jax.random.key(1), -data.covariates, data.population)
    return predictive.get_moments()["cases"].mean


def predictive_check(run: Run, data: Data, folder: Path) -> np.ndarray:
    """The total count in 30 replicates of the data."""
    few = run.select(draws=np.linspace(0, run.total_draws - 1, 15, dtype=int))
    predictive = Predictive(model, few, return_sites=["cases"])
    return np.asarray(predictive(jax.random.key(2), data.covariates, data.population)["cases"]).sum(
        1
    )


def more_chains(run: Run, data: Data, folder: Path) -> np.ndarray:
    more = fit(data, folder / "more.zarr", sum(run.num_draws), seed=1)
    return chance_of_excess(concat([run, more]), data, folder)


def thinned_copy(run: Run, data: Data, folder: Path) -> np.ndarray:
    run.select(draws=slice(None, None, 10)).save(folder / "thinned.zarr", if_exists="overwrite")
    return chance_of_excess(open_run(folder / "thinned.zarr"), data, folder)


STEPS = [
    *(chance_of_excess, mean_odds_ratio, quantiles_of_odds_ratio, interval_of_odds_ratio),
    *(weighted_total, new_areas, predictive_check, more_chains, thinned_copy),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the stores go")
    parser.add_argument("--areas", type=int, default=50_000)
    parser.add_argument("--draws", type=int, default=3000)
    settings = parser.parse_args()
    data = make_data(settings.areas)
    with options(memory_budget=BUDGET), np.printoptions(precision=3, threshold=6):
        run = fit(data, settings.folder / "run.zarr", settings.draws)
        for step in STEPS:
            print(f"{step.__name__}: {step(run, data, settings.folder)}")
