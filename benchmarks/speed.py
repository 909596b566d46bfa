"""MCMC's time and memory with large constants, large data, many sites, and after a restart."""

import os
import shutil
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Session
from .sampling import cohort_size

_DRAWS_BEFORE = 100


def spectrum_nuts(folder: Path, who: str, passed: bool, length: int, scale: float) -> Iterator[Any]:
    """The guide is fitted first, and is not timed."""
    import jax
    import numpyro
    from numpyro.infer import MCMC, NUTS, Trace_ELBO, autoguide, reparam

    from examples import spectrum
    from numpyro_lowmem import LowMemMCMC, LowMemSVI

    data = jax.block_until_ready(spectrum.make_data(length))
    model, args = (spectrum.model, data) if passed else (lambda: spectrum.model(*data), ())
    guide = autoguide.AutoMultivariateNormal(model)
    svi = LowMemSVI(model, guide, numpyro.optim.Adam(0.005), Trace_ELBO())
    saved = folder.parent / "guide.npz"
    if not saved.exists():
        np.savez(saved, **svi.fit(jax.random.key(0), 5000, model_args=args, keep_best=True).params)
    svi.init(jax.random.key(0), *args)
    neutra = reparam.NeuTraReparam(guide, jax.device_put(dict(np.load(saved))))
    kernel = NUTS(neutra.reparam(model), dense_mass=True, max_tree_depth=5)
    size = {"num_warmup": round(1000 * scale), "num_samples": round(8000 * scale)}
    jax.clear_caches()
    yield
    mcmc = (LowMemMCMC if who == "ours" else MCMC)(kernel, progress_bar=who != "expert", **size)
    mcmc.run(jax.random.key(1), *args, extra_fields=("num_steps",))
    yield {"gradients_per_draw": float(mcmc.get_extra_fields()["num_steps"].mean())}


def spectrum(session: Session) -> None:
    scale = 0.05 if session.quick else 1 / session.shorten
    label = "spectrum, NUTS" + ("" if scale == 1 else f" at {scale:g} of its iterations")
    for passed, how in ((False, "closed over"), (True, "passed in")):
        stock, expert, ours = session.measure(
            "speed:spectrum_nuts",
            {f"{who}, {how}": {"who": who} for who in ("stock", "expert", "ours")},
            passed=passed,
            length=session.size(2500, 500),
            scale=scale,
        ).values()
        contenders = {"stock, defaults": stock, "stock": expert, "ours": ours}
        session.judge_costs(f"{label}, {how}", contenders)
        session.judge(f"{label}, {how}: time / stock", ours.wall / stock.wall, 0.7)
        session.judge(f"{label}, {how}: time / stock without a bar", ours.wall / expert.wall, 1.05)


def regression(
    folder: Path, who: str, rows: int, passed: bool, jitted: bool = False
) -> Iterator[Any]:
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC

    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 100), np.float32)
    y = x[:, 0] + rng.standard_normal(rows, np.float32)

    def model(x: Any = x, y: Any = y) -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([100]))
        numpyro.sample("y", dist.Normal(x @ weights), obs=y)

    warnings.simplefilter("ignore")
    yield
    mcmc = (LowMemMCMC if who == "ours" else numpyro.infer.MCMC)(
        numpyro.infer.NUTS(model, max_tree_depth=2),
        num_warmup=5,
        num_samples=5,
        num_chains=2,
        progress_bar=False,
        jit_model_args=jitted,
    )
    mcmc.run(jax.random.key(0), *((x, y) if passed else ()))
    mcmc.get_samples()["weights"].block_until_ready()
    yield {"data_mib": (x.nbytes + y.nbytes) / 2**20, "jax": "{}.{}".format(*jax.__version_info__)}


def data(session: Session) -> None:
    contenders = {
        "stock": {"who": "stock", "passed": False},
        "stock, jit_model_args": {"who": "stock", "passed": True, "jitted": True},
        "ours, closed over": {"who": "ours", "passed": False},
        "ours, passed in": {"who": "ours", "passed": True},
        "ours, jit_model_args": {"who": "ours", "passed": True, "jitted": True},
    }
    rows = session.size(2_500_000, 250_000)
    for name, result in session.measure("speed:regression", contenders, rows=rows).items():
        what = f"a regression on 1 GB, JAX {result.extra['jax']}, {name}: net peak / data"
        session.judge(what, result.net / result.extra["data_mib"], 1.3 if "ours" in name else None)


def normals(
    folder: Path, sites: int, elements: int, draws: int, who: str = "ours"
) -> Iterator[Any]:
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC

    def model() -> None:
        x = numpyro.sample("x", dist.Normal().expand([elements]))
        for site in range(sites - 1):
            numpyro.deterministic(f"x{site}", x * site)

    kernel = numpyro.infer.NUTS(model, max_tree_depth=2)
    yield
    size: dict[str, Any] = {"num_warmup": 100, "num_samples": draws}
    if who == "ours":
        LowMemMCMC(kernel, store=folder / "run.zarr", **size).run(jax.random.key(0))
    else:
        mcmc = numpyro.infer.MCMC(kernel, progress_bar=False, **size)
        mcmc.run(jax.random.key(0))
        jax.block_until_ready(mcmc.get_samples(group_by_chain=True))


def scaling(session: Session) -> None:
    base = {"sites": 100, "elements": session.size(1000, 100), "draws": session.size(500, 100)}
    contenders = {"base": base} | {
        f"ten times the {k}": base | {k: 10 * n} for k, n in base.items()
    }
    first, *others = session.measure("speed:normals", contenders).items()
    for name, result in others:
        session.judge(f"{name}: time / the base's", result.wall / first[1].wall, 10)
        most = 1.05 if name.endswith("draws") else 10
        session.judge(f"{name}: peak / the base's", result.peak / first[1].peak, most)
    # With many sites the time is XLA's, in compiling.
    sizes = {f"stock, {name}": contenders[name] for name in ("base", "ten times the sites")}
    few, many = session.measure("speed:normals", sizes, who="stock").values()
    session.judge("stock, ten times the sites: time / its base's", many.wall / few.wall)
    session.judge_costs(
        "ten times the sites", {"ours": dict(others)["ten times the sites"], "stock": many}
    )

    draws = session.size(400, 100)
    few, many = session.measure(
        "sampling:sample",
        {"few": {"num_samples": draws}, "ten times as many": {"num_samples": 10 * draws}},
        workload="cohort",
        where="disk",
        people=session.size(40_000, 4_000),
        num_warmup=session.size(500, 50),
    ).values()
    session.judge("cohort: peak with ten times the draws / peak", many.peak / few.peak, 1.05)


def resume(
    folder: Path, workload: str, store: str, cache: str | None, people: int, **size: int
) -> Iterator[Any]:
    """Begin or resume a run, and soon stop it. The imports count too."""
    born = time.monotonic()
    if cache is not None:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    import jax
    from numpyro.infer import NUTS

    from examples import cohort, schools
    from numpyro_lowmem import LowMemMCMC
    from numpyro_lowmem._mcmc.scheduler import Lane

    if workload == "cohort":
        kernel, data = NUTS(cohort.model, max_tree_depth=2), cohort.make_data(people)
    else:
        kernel, data = NUTS(schools.model), (schools.ERROR, schools.EFFECT)
    moments, record = [], Lane.record
    Lane.record = lambda *arguments: moments.append(time.monotonic()) or record(*arguments)
    yield

    def has_drawn(progress: Any) -> bool:
        return bool(moments) and min(progress.num_draws) >= _DRAWS_BEFORE

    mcmc = LowMemMCMC(kernel, store=store, if_exists="resume", callback=has_drawn, **size)
    mcmc.run(jax.random.key(0), *data)
    yield {"first_s": moments[0] - born}


def restart(session: Session) -> None:
    sizes = {
        "schools": {"people": 0, "num_chains": 4, "num_warmup": 1000, "num_samples": 10_000},
        "cohort": cohort_size(session),
    }
    for workload, size in sizes.items():
        store, copy, cache = (str(session.scratch / f"{workload}-{part}") for part in "abc")
        first = {f"{workload}, begun": {"store": store, "cache": cache}}
        session.measure("speed:resume", first, workload=workload, **size)
        shutil.copytree(store, copy)
        resumed = {
            f"{workload}, cold": {"store": copy, "cache": None},
            f"{workload}, cached": {"store": store, "cache": cache},
        }
        cold, cached = session.measure("speed:resume", resumed, workload=workload, **size).values()
        ratio = cached.extra["first_s"] / cold.extra["first_s"]
        session.judge(f"{workload}, resumed: time to a new draw, with the cache / cold", ratio, 0.5)
