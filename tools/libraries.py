"""Run libraries that are built on NumPyro, on stock and under `install()`, and compare.

    pip install pymc bambi numpyro-forecast
    python -m tools.libraries [CASE ...]

Each is imported before `install()`, as a user would have it. It exits with 1 on a difference, or
if a library never reached a drop-in.
"""

import sys
import warnings
from typing import Any
from unittest import mock

import bambi
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import numpyro_forecast as nf
import pandas
import pymc

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI, install

X = np.linspace(-1, 1, 40)
Y = 1 + 2 * X + np.sin(np.arange(40))
SAMPLING = {"draws": 100, "tune": 100, "chains": 2, "random_seed": 0, "progressbar": False}


def arrays(tree: Any) -> dict[str, np.ndarray]:
    groups = (tree["posterior"], tree["sample_stats"])
    return {name: values.values for group in groups for name, values in group.data_vars.items()}


def with_pymc(**settings: Any) -> dict[str, np.ndarray]:
    from pymc.sampling.jax import sample_numpyro_nuts

    with pymc.Model():
        mean = pymc.Deterministic("mean", pymc.Normal("level") + pymc.Normal("slope", 0, 3) * X)
        pymc.Normal("y", mean, pymc.HalfNormal("noise"), observed=Y)
        return arrays(sample_numpyro_nuts(**SAMPLING, **settings))


def with_bambi() -> dict[str, np.ndarray]:
    table = pandas.DataFrame({"x": X, "y": Y, "group": list("abcd") * 10})
    model = bambi.Model("y ~ x + (1|group)", table)
    return arrays(model.fit(inference_method="numpyro", **SAMPLING))


def with_forecast() -> dict[str, np.ndarray]:
    def model(covariates: Any, data: Any = None) -> None:
        horizon = nf.Horizon.from_data(covariates, data)
        steps = nf.innovations(horizon, "steps", dist.Normal(0, 0.3))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        nf.predict(horizon, dist.Normal(0, noise), steps.cumsum(-2))

    key, (covariates, data) = jax.random.key(0), jax.device_put((X[:, None], Y[:30, None]))
    infer = numpyro.infer
    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(key, covariates[:30], data)
    guide = infer.autoguide.AutoNormal(model)
    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.02), infer.Trace_ELBO())
    params = svi.run(key, 200, covariates[:30], data, progress_bar=False).params
    fitted = nf.draw_posterior(key, guide, params, num_samples=50)
    return {
        "from NUTS": nf.forecast(key, model, mcmc.get_samples(), data, covariates),
        "in batches": nf.forecast(key, model, mcmc.get_samples(), data, covariates, batch_size=25),
        "in sample": nf.predict_in_sample(key, model, mcmc.get_samples(), covariates[:30]),
        "from SVI": nf.forecast(key, model, fitted, data, covariates),
    }


CASES = {
    "PyMC": with_pymc,
    "PyMC, vectorized": lambda: with_pymc(chain_method="vectorized"),
    "Bambi": with_bambi,
    "numpyro-forecast": with_forecast,
}
ENTRIES = ((LowMemMCMC, "run"), (LowMemSVI, "run"), (BatchedPredictive, "__call__"))


def main() -> int:
    warnings.simplefilter("ignore")
    failed = False
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        stock = case()
        jax.clear_caches()  # or a library's own jit would keep what it traced with stock
        spies = [
            mock.patch.object(c, m, autospec=True, side_effect=getattr(c, m)) for c, m in ENTRIES
        ]
        with install(), spies[0] as mcmc, spies[1] as svi, spies[2] as predictive:
            ours = case()
        used = [
            c.__name__
            for (c, _), spy in zip(ENTRIES, (mcmc, svi, predictive), strict=True)
            if spy.called
        ]
        rounded = [key for key in stock if not np.array_equal(stock[key], ours[key])]
        wrong = [key for key in rounded if not np.allclose(stock[key], ours[key], 1e-5, 1e-6)]
        print(f"{name}: used {used}, and gave {len(stock)} arrays")
        print(f"  unequal: {rounded}; beyond rounding: {wrong}")
        failed |= bool(wrong) or not used
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
