"""Whether default settings give the right posterior where float32 is too coarse.

With this much data a posterior is Gaussian, so the reference is a Laplace approximation in float64.
It counts and does not time, so two contenders run at once.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .efficiency import estimates
from .harness import Session

_WEIGHTS = np.array([0.7, -0.4])
# Each family's intercept. A mean of 150 makes Poisson's terms large, and their sum small.
_INTERCEPTS = {"normal": 3.0, "logistic": -0.5, "poisson": 5.0}
_SHOWN = np.array([3_000_000, 30_000_000, 24_000_000])


def regression(family: str, x: Any, y: Any) -> None:
    import numpyro
    import numpyro.distributions as dist

    weights = numpyro.sample("weights", dist.Normal(0, 10).expand([x.shape[1]]).to_event())
    mean = numpyro.sample("intercept", dist.Normal(0, 10)) + x @ weights
    if family == "normal":
        likelihood = dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(100)))
    elif family == "logistic":
        likelihood = dist.Bernoulli(logits=mean)
    else:
        likelihood = dist.Poisson(dist.transforms.ExpTransform()(mean))
    numpyro.sample("y", likelihood, obs=y)


def counts(shown: Any, clicked: Any) -> None:
    import numpyro
    import numpyro.distributions as dist

    with numpyro.plate("arms", len(shown)):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
        numpyro.sample("clicked", dist.Binomial(shown, rate), obs=clicked)


def problem(family: str, rows: int) -> tuple[Any, tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    if family == "counts":
        return counts, (_SHOWN, rng.binomial(_SHOWN, [0.1, 0.4, 0.375]))
    x = rng.standard_normal((rows, len(_WEIGHTS)), "f4")
    mean = _INTERCEPTS[family] + x @ _WEIGHTS
    if family == "normal":
        y = rng.normal(mean, 20).astype("f4")
    elif family == "logistic":
        y = rng.binomial(1, 1 / (1 + np.exp(-mean))).astype("i4")
    else:
        y = rng.poisson(np.exp(mean)).astype("i4")
    return regression, (family, x, y)


def sample(folder: Path, family: str, rows: int, kernel: str, keep: str) -> Iterator[Any]:
    import jax
    from numpyro.infer import NUTS

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    model, data = problem(family, rows)
    yield
    make = NUTS if kernel == "NUTS" else LowRankNUTS
    mcmc = LowMemMCMC(make(model), num_warmup=400, num_samples=600, progress_bar=False)
    mcmc.run(jax.random.key(0), *data)
    np.savez(keep, **mcmc.to_numpy(group_by_chain=True))
    yield {"dtype": mcmc.last_state.potential_energy.dtype.name}


def laplace(folder: Path, family: str, rows: int) -> Iterator[Any]:
    """The mean and the standard deviation of each latent, by Newton's method from the truth."""
    import jax
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import log_density

    jax.config.update("jax_enable_x64", True)
    model, data = problem(family, rows)
    if family == "counts":
        start = {"rate": data[1] / data[0]}
    else:
        start = {"weights": _WEIGHTS, "intercept": _INTERCEPTS[family]}
        start |= {"noise": 20.0} if family == "normal" else {}
    yield
    mode, unravel = ravel_pytree(start)
    slope = jax.grad(lambda flat: -log_density(model, data, {}, unravel(flat))[0])
    for _ in range(4):
        curvature = np.stack([jax.jvp(slope, (mode,), (e,))[1] for e in np.eye(len(mode))])
        mode = mode - np.linalg.solve(curvature, slope(mode))
    means, deviations = unravel(mode), unravel(np.sqrt(np.diag(np.linalg.inv(curvature))))
    yield {name: [np.ravel(x[name]).tolist() for x in (means, deviations)] for name in means}


def suite(session: Session) -> None:
    sizes = [session.size(10**5, 10**3), session.size(10**6, 10**4)]
    most = session.size(10**7, 10**5)
    problems = [("normal", most), *((f, n) for n in sizes for f in _INTERCEPTS), ("counts", 3)]
    named = {
        f"{family}, {rows:,} rows": {"family": family, "rows": rows} for family, rows in problems
    }
    exact = session.measure("precision:laplace", named, at_once=2)
    # At the largest size only the kernel that takes fewer gradients is run.
    runs = {
        (name, kernel): {**size, "kernel": kernel, "keep": f"{session.scratch}/{name} {kernel}.npz"}
        for name, size in named.items()
        for kernel in ("LowRankNUTS", "NUTS")[: 1 if size["rows"] == most else 2]
    }
    results = session.measure("precision:sample", {", ".join(k): runs[k] for k in runs}, at_once=2)
    for (name, kernel), settings in runs.items():
        found = estimates([settings["keep"]])
        gaps = [abs(x.values - exact[name].extra[site]) / x.errors for site, x in found.items()]
        dtype = results[f"{name}, {kernel}"].extra["dtype"]
        what = f"{name}, {kernel}: worst mean or deviation, in standard errors"
        session.judge(what, max(float(gap.max()) for gap in gaps), 4, note=dtype)
