"""Models of posteriordb's data sets, which are the Stan developers' (BSD-3).

Each file is JSON. It holds `data`, and may have under `reference` the `mean` and `sd` of each
parameter's 10,000 reference draws, with indices counted from 1.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

from . import schools


def autoregression(lags: np.ndarray, y: np.ndarray) -> None:
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([lags.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def kidiq(x: np.ndarray, y: np.ndarray) -> None:
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), x.shape[1:]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(x @ beta, sigma), obs=y)


def diamonds(x: np.ndarray, y: np.ndarray) -> None:
    b = numpyro.sample("b", dist.Normal().expand([x.shape[1]]).to_event())
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    with numpyro.plate("diamonds", len(y)):
        numpyro.sample("Y", dist.Normal(intercept + x @ b, sigma), obs=y)


def radon(county: np.ndarray, floor: np.ndarray, y: np.ndarray, counties: int) -> None:
    def by_county(name: str) -> Any:
        mean = numpyro.sample(f"mu_{name}", dist.Normal(0, 10))
        scale = numpyro.sample(f"sigma_{name}", dist.HalfNormal())
        with numpyro.plate("counties", counties):
            return mean + scale * numpyro.sample(f"{name}_raw", dist.Normal())

    mean = by_county("alpha")[county] + by_county("beta")[county] * floor
    sigma = numpyro.sample("sigma_y", dist.HalfNormal())
    with numpyro.plate("houses", len(y)):
        numpyro.sample("log_radon", dist.Normal(mean, sigma), obs=y)


def irt(y: np.ndarray) -> None:
    items, people = y.shape
    s1, s2, s3 = (numpyro.sample(name, dist.HalfCauchy(2)) for name in ("s1", "s2", "s3"))
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    theta = numpyro.sample("theta", dist.Normal(0, s1).expand([people]))
    a = numpyro.sample("a", dist.LogNormal(0, s2).expand([items]))
    b = numpyro.sample("b", dist.Normal(mu, s3).expand([items]))
    numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


def load(file: str | Path) -> tuple[Callable[..., None], dict[str, Any]]:
    """The model of a file, which goes by the file's name, and its keyword arguments."""
    data = {name: np.asarray(x) for name, x in json.loads(Path(file).read_text())["data"].items()}
    match name := Path(file).stem:
        case "eight_schools":
            return schools.model, {"error": data["sigma"], "effect": data["y"]}
        case "arK":
            order, y = int(data["K"]), data["y"]
            lags = np.stack([y[order - k : len(y) - k] for k in range(1, order + 1)], axis=1)
            return autoregression, {"lags": lags, "y": y[order:]}
        case "kidiq" | "kidiq_interaction":
            school, iq = data["mom_hs"], data["mom_iq"]
            columns = [np.ones(len(iq)), school, iq] + [school * iq] * (name != "kidiq")
            return kidiq, {"x": np.stack(columns, axis=1), "y": data["kid_score"]}
        case "diamonds":
            x = data["X"][:, 1:]
            return diamonds, {"x": x - x.mean(0), "y": data["Y"]}
        case "radon":
            houses = {"county": data["county_idx"] - 1, "floor": data["floor_measure"]}
            return radon, {**houses, "y": data["log_radon"], "counties": int(data["J"])}
        case "irt":
            return irt, {"y": data["y"]}
    raise ValueError(f"There is no model for {file}.")
