"""Posterior means, read back from a store, against posteriordb's reference draws.

Set POSTERIORDB to a directory with eight_schools.json, arK.json and kidiq.json. Each holds
`data`, and under `reference` the `mean` and `sd` of each parameter's 10,000 draws, with indices
counted from 1. The data are the Stan developers' (BSD-3).
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Session

_REFERENCE_DRAWS = 10_000


def fit(folder: Path, file: str, draws: int) -> Iterator[Any]:
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import NUTS

    from examples import schools
    from numpyro_lowmem import LowMemMCMC, open_run, summary

    entry = json.loads(Path(file).read_text())
    data = {name: np.asarray(value) for name, value in entry["data"].items()}

    def eight_schools() -> None:
        schools.model(data["sigma"], data["y"])

    def ar_k() -> None:
        order, y = int(data["K"]), data["y"]
        lags = np.stack([y[order - k : len(y) - k] for k in range(1, order + 1)], axis=1)
        alpha = numpyro.sample("alpha", dist.Normal(0, 10))
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([order]))
        sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
        numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[order:])

    def kidiq() -> None:
        beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
        mean = beta[0] + beta[1] * data["mom_hs"] + beta[2] * data["mom_iq"]
        numpyro.sample("kid_score", dist.Normal(mean, sigma), obs=data["kid_score"])

    model = {"eight_schools": eight_schools, "arK": ar_k, "kidiq": kidiq}[Path(file).stem]
    yield

    kernel, store = NUTS(model, target_accept_prob=0.9), folder / "run.zarr"
    mcmc = LowMemMCMC(kernel, num_warmup=1000, num_samples=draws, num_chains=4, store=store)
    mcmc.run(jax.random.key(0))
    table, errors = summary(open_run(store)), []
    for name, reference in entry["reference"].items():
        site, _, index = name.rstrip("]").partition("[")
        ours = {
            key: value[int(index) - 1] if index else value for key, value in table[site].items()
        }
        # Both means are estimates, so their errors add.
        error = np.sqrt(ours["std"] ** 2 / ours["n_eff"] + reference["sd"] ** 2 / _REFERENCE_DRAWS)
        errors.append(float(abs(ours["mean"] - reference["mean"]) / error))
    yield {"worst": max(errors)}


def suite(session: Session) -> None:
    if "POSTERIORDB" not in os.environ:
        print("  Not run: POSTERIORDB is not set. See benchmarks/reference.py.")
        return
    folder = Path(os.environ["POSTERIORDB"]).resolve()
    files = {
        name: {"file": str(folder / f"{name}.json")} for name in ("eight_schools", "arK", "kidiq")
    }
    results = session.measure("reference:fit", files, repeats=1, draws=session.size(2500, 500))
    for name, result in results.items():
        session.judge(
            f"{name}: worst mean, in Monte Carlo standard errors", result.extra["worst"], 4
        )
