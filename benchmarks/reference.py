"""Posterior means, read back from a store, against posteriordb's reference draws.

Set POSTERIORDB to a directory with eight_schools.json, arK.json, kidiq.json, diamonds.json and
radon.json. Each holds `data`, and under `reference` the `mean` and `sd` of each parameter's 10,000
draws, with indices counted from 1. For radon, which has none, stock's NUTS makes 10,000. The data
are the Stan developers' (BSD-3).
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
    yield {"worst": max(_errors(summary(open_run(store)), entry["reference"]))}


def _errors(table: dict[str, Any], references: dict[str, Any]) -> Iterator[float]:
    """How far each mean is from its reference, in Monte Carlo standard errors."""
    for name, reference in references.items():
        site, _, index = name.rstrip("]").partition("[")
        ours = {
            key: value[int(index) - 1] if index else value for key, value in table[site].items()
        }
        # Both means are estimates, so their errors add.
        theirs = reference["sd"] ** 2 / reference.get("n_eff", _REFERENCE_DRAWS)
        error = np.sqrt(ours["std"] ** 2 / ours["n_eff"] + theirs)
        yield float(abs(ours["mean"] - reference["mean"]) / error)


def _diamonds(data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    import numpyro
    import numpyro.distributions as dist

    def model(x: Any, y: Any) -> None:
        b = numpyro.sample("b", dist.Normal().expand([x.shape[1]]).to_event())
        intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
        sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
        with numpyro.plate("diamonds", len(y)):
            numpyro.sample("Y", dist.Normal(intercept + x @ b, sigma), obs=y)

    x = data["X"][:, 1:]
    return model, {"x": x - x.mean(0), "y": data["Y"]}


def _radon(data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    import numpyro
    import numpyro.distributions as dist

    def by_county(name: str) -> Any:
        mean = numpyro.sample(f"mu_{name}", dist.Normal(0, 10))
        scale = numpyro.sample(f"sigma_{name}", dist.HalfNormal())
        with numpyro.plate("counties", int(data["J"])):
            return mean + scale * numpyro.sample(f"{name}_raw", dist.Normal())

    def model(county: Any, floor: Any, y: Any) -> None:
        mean = by_county("alpha")[county] + by_county("beta")[county] * floor
        sigma = numpyro.sample("sigma_y", dist.HalfNormal())
        with numpyro.plate("houses", len(y)):
            numpyro.sample("log_radon", dist.Normal(mean, sigma), obs=y)

    county = data["county_idx"] - 1
    return model, {"county": county, "floor": data["floor_measure"], "y": data["log_radon"]}


def chunked_fit(folder: Path, file: str, draws: int) -> Iterator[Any]:
    import jax
    from numpyro import diagnostics
    from numpyro.infer import MCMC, NUTS

    from numpyro_lowmem import LowMemMCMC, chunked, summary

    entry = json.loads(Path(file).read_text())
    data = {name: np.asarray(value) for name, value in entry["data"].items()}
    model, rows = {"diamonds": _diamonds, "radon": _radon}[Path(file).stem](data)
    size = {"num_warmup": 1000, "num_samples": draws, "num_chains": 4, "progress_bar": False}
    references = entry.get("reference") or {}
    if not references:
        stock = MCMC(NUTS(model), chain_method="sequential", **size)
        stock.run(jax.random.key(1), **rows)
        for site, table in diagnostics.summary(stock.get_samples(True)).items():
            each = zip(*(np.ravel(table[key]) for key in ("mean", "std", "n_eff")), strict=True)
            for number, (mean, sd, n_eff) in enumerate(each, 1):
                name = f"{site}[{number}]" if np.ndim(table["mean"]) else site
                references[name] = {"mean": mean, "sd": sd, "n_eff": n_eff}
    yield

    # By default either data set would be one or two chunks.
    mcmc = LowMemMCMC(NUTS(chunked(model, rows=tuple(rows), size=1024)), **size)
    mcmc.run(jax.random.key(0), **rows)
    errors = list(_errors(summary(mcmc.get_samples(True)), references))
    yield {"worst": max(errors), "means": len(errors), "rms": np.sqrt(np.mean(np.square(errors)))}


def suite(session: Session) -> None:
    _compare(session, "fit", "eight_schools", "arK", "kidiq")


def chunked_suite(session: Session) -> None:
    _compare(session, "chunked_fit", "radon", "diamonds")


def _compare(session: Session, job: str, *names: str) -> None:
    if "POSTERIORDB" not in os.environ:
        print("  Not run: POSTERIORDB is not set. See benchmarks/reference.py.")
        return
    folder = Path(os.environ["POSTERIORDB"]).resolve()
    files = {name: {"file": str(folder / f"{name}.json")} for name in names}
    results = session.measure(f"reference:{job}", files, repeats=1, draws=session.size(2500, 500))
    for name, result in results.items():
        session.judge(
            f"{name}: worst mean, in Monte Carlo standard errors", result.extra["worst"], 4
        )
