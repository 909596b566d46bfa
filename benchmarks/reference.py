"""Posterior means, read back from a store, against posteriordb's reference draws.

Set POSTERIORDB to a directory with the files that examples/posteriors.py reads. For radon, which
has no reference, stock's NUTS makes 10,000 draws.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Session

REFERENCE_DRAWS = 10_000


def fit(folder: Path, file: str, draws: int) -> Iterator[Any]:
    import jax
    from numpyro.infer import NUTS

    from examples import posteriors
    from numpyro_lowmem import LowMemMCMC, open_run, summary

    model, data = posteriors.load(file)
    yield

    kernel, store = NUTS(model, target_accept_prob=0.9), folder / "run.zarr"
    mcmc = LowMemMCMC(kernel, num_warmup=1000, num_samples=draws, num_chains=4, store=store)
    mcmc.run(jax.random.key(0), **data)
    yield {"worst": max(_errors(summary(open_run(store)), published(file)))}


def published(file: str) -> dict[str, Any]:
    """The mean and the standard deviation of each parameter, if the file has them."""
    return json.loads(Path(file).read_text()).get("reference") or {}


def _errors(table: dict[str, Any], references: dict[str, Any]) -> Iterator[float]:
    """How far each mean is from its reference, in Monte Carlo standard errors."""
    for name, reference in references.items():
        site, _, index = name.rstrip("]").partition("[")
        ours = {
            key: value[int(index) - 1] if index else value for key, value in table[site].items()
        }
        # Both means are estimates, so their errors add.
        theirs = reference["sd"] ** 2 / reference.get("n_eff", REFERENCE_DRAWS)
        error = np.sqrt(ours["std"] ** 2 / ours["n_eff"] + theirs)
        yield float(abs(ours["mean"] - reference["mean"]) / error)


def chunked_fit(folder: Path, file: str, draws: int) -> Iterator[Any]:
    import jax
    from numpyro import diagnostics
    from numpyro.infer import MCMC, NUTS

    from examples import posteriors
    from numpyro_lowmem import LowMemMCMC, chunked, summary

    model, data = posteriors.load(file)
    rows = tuple(name for name, value in data.items() if np.ndim(value))
    size = {"num_warmup": 1000, "num_samples": draws, "num_chains": 4, "progress_bar": False}
    references = published(file)
    if not references:
        stock = MCMC(NUTS(model), chain_method="sequential", **size)
        stock.run(jax.random.key(1), **data)
        for site, table in diagnostics.summary(stock.get_samples(True)).items():
            each = zip(*(np.ravel(table[key]) for key in ("mean", "std", "n_eff")), strict=True)
            for number, (mean, sd, n_eff) in enumerate(each, 1):
                name = f"{site}[{number}]" if np.ndim(table["mean"]) else site
                references[name] = {"mean": mean, "sd": sd, "n_eff": n_eff}
    yield

    # By default either data set would be one or two chunks.
    mcmc = LowMemMCMC(NUTS(chunked(model, rows=rows, size=1024)), **size)
    mcmc.run(jax.random.key(0), **data)
    errors = list(_errors(summary(mcmc.get_samples(True)), references))
    yield {"worst": max(errors), "means": len(errors), "rms": np.sqrt(np.mean(np.square(errors)))}


def files_of(*names: str) -> dict[str, str]:
    """The file of each posterior, or none if their directory is not known."""
    if "POSTERIORDB" not in os.environ:
        print(
            "  POSTERIORDB is not set, so its posteriors are not run. See benchmarks/reference.py."
        )
        return {}
    return {name: str(Path(os.environ["POSTERIORDB"]).resolve() / f"{name}.json") for name in names}


def _worst_means(session: Session, job: str, *names: str) -> dict[str, float]:
    files = {name: {"file": file} for name, file in files_of(*names).items()}
    results = session.measure(f"reference:{job}", files, draws=session.size(2500, 500))
    return {name: result.extra["worst"] for name, result in results.items()}


def suite(session: Session) -> None:
    what = "worst mean, in Monte Carlo standard errors"
    if stored := _worst_means(session, "fit", "eight_schools", "arK", "kidiq"):
        session.judge(f"three posteriors, from a store: {what}", max(stored.values()), 4)
    for name, worst in _worst_means(session, "chunked_fit", "radon", "diamonds").items():
        session.judge(f"{name}, chunked: {what}", worst, 4)
