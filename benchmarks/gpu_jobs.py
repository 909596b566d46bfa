"""The contenders of the GPU check. Each runs in a process of its own, with a pool of its own."""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from . import speed
from .child import use_devices
from .harness import MiB


def describe(folder: Path) -> Iterator[Any]:
    """The GPU's name and size, or nothing where JAX finds none."""
    os.environ.update(XLA_PYTHON_CLIENT_MEM_FRACTION="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax

    yield
    if (device := jax.local_devices()[0]).platform == "gpu":
        size = device.memory_stats()["bytes_limit"]
        yield {"name": device.device_kind, "bytes": size, "jax": jax.__version__}


def in_pool(
    folder: Path,
    job: str,
    pool: int,
    gpu_bytes: int,
    is_default: bool = True,
    is_timed: bool = False,
    **settings: Any,
) -> Iterator[Any]:
    """Run one of the jobs below within `pool` bytes of the GPU or, with none, on its stand-in."""
    if not (gpu_bytes and is_timed):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder.parent / "compiled")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    if gpu_bytes:
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(min(pool / gpu_bytes, 0.9))
        os.environ["JAX_PLATFORMS"] = "cuda,cpu" if is_default else "cpu,cuda"
    else:
        use_devices(2)
    from numpyro_lowmem._runtime.devices import is_out_of_memory
    from tools.stand_in import accelerator, bytes_on, standing_in

    device = accelerator()
    with contextlib.nullcontext() if gpu_bytes else standing_in(pool, default=is_default):
        steps = JOBS[job](folder, **settings)
        next(steps)
        yield
        try:
            extra = {"finished": True, **next(steps, {})}
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, MemoryError)):
                raise
            extra = {"finished": False, "error": str(error)[:300]}
        peak = device.memory_stats()["peak_bytes_in_use"] if gpu_bytes else bytes_on(device)
    yield {**extra, "device_mib": peak / MiB}


def cohort(folder: Path, who: str, people: int, **settings: Any) -> Iterator[Any]:
    import jax
    from numpyro.infer import MCMC, NUTS

    from examples import cohort
    from numpyro_lowmem import LowMemMCMC

    kernel, data = NUTS(cohort.model, max_tree_depth=2), cohort.make_data(people)
    yield
    mcmc = (LowMemMCMC if who == "ours" else MCMC)(kernel, progress_bar=who == "ours", **settings)
    mcmc.run(jax.random.key(0), *data)
    draws = mcmc.get_samples(group_by_chain=True)
    yield _and_to_the_host(draws) | {"digest": _digest(draws["w_state"])}


def predict(folder: Path, who: str, coins: int, draws: int) -> Iterator[Any]:
    import jax
    from numpyro.infer import Predictive

    from examples import coins as workload
    from numpyro_lowmem import BatchedPredictive

    heads = workload.make_data(coins).sum(0)
    params = jax.device_put({"alpha": 10 + heads, "beta": 10 + workload.FLIPS - heads})
    yield
    predictive = (BatchedPredictive if who == "ours" else Predictive)(
        workload.model, guide=workload.guide, params=params, num_samples=draws
    )
    found = predictive(jax.random.key(0), coins)
    yield _and_to_the_host(found) | {"digest": _digest(np.asarray(found["heads"])[-1])}


def low_rank(folder: Path, who: str, latents: int, rank: int, steps: int) -> Iterator[Any]:
    """Steps on one batch that is on the device, timed without compilation."""
    import jax
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    from examples import wide
    from numpyro_lowmem import AutoLowRank, LowMemSVI

    data, key = wide.make_data(latents), jax.random.key(0)
    batch = jax.device_put(wide.random_batch(data, np.random.default_rng(1)))
    guide = AutoLowRank if who == "ours" else autoguide.AutoLowRankMultivariateNormal
    parts = (wide.model, guide(wide.model, rank=rank), numpyro.optim.Adam(0.0005), Trace_ELBO())
    svi = (LowMemSVI if who == "ours" else SVI)(*parts, **wide.sizes(data))
    yield
    if who == "ours":
        svi.run(key, steps, **batch)
        yield {"step_ms": 1000 * svi.timing.sampling / steps}
        return
    update = jax.jit(svi.update)
    state, _ = jax.block_until_ready(update(svi.init(key, **batch), **batch))
    began = time.perf_counter()
    for _ in range(steps):
        state, _ = update(state, **batch)
    jax.block_until_ready(state)
    yield {"step_ms": 1000 * (time.perf_counter() - began) / steps}


def many_rows(folder: Path, who: str, rows: int, files: str = "") -> Iterator[Any]:
    """A few steps of NUTS on *crowd*, or with `files` on *ledger*. Ours is chunked."""
    import jax
    from numpyro.infer import MCMC, NUTS

    from examples import crowd, ledger
    from numpyro_lowmem import LowMemMCMC, chunked

    example, names = (ledger, ledger.COLUMNS) if files else (crowd, ("x", "y"))
    data = ledger.open_data(Path(files)) if files else crowd.make_data(rows)
    model = chunked(example.model, rows=names) if who == "ours" else example.model
    kernel = NUTS(model, step_size=1e-7, max_tree_depth=2)  # so short that it fills its tree
    yield
    mcmc = (LowMemMCMC if who == "ours" else MCMC)(
        kernel, num_warmup=0, num_samples=4, progress_bar=False
    )
    mcmc.run(jax.random.key(0), *data)
    yield {"energy": float(mcmc.last_state.potential_energy)}


def leapfrogs(folder: Path, who: str, latents: int) -> Iterator[Any]:
    """`LowRankNUTS` or stock's NUTS on a Gaussian. Both run in our driver, which times them."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    def model() -> None:
        numpyro.sample("x", dist.Normal(0, np.linspace(0.5, 2, latents, dtype=np.float32)))

    kernel = (LowRankNUTS if who == "ours" else numpyro.infer.NUTS)(model, max_tree_depth=7)
    size = {"num_warmup": 30, "num_samples": 20, "progress_bar": False}
    yield
    mcmc = LowMemMCMC(kernel, collect_fields={"z.x": "moments"}, **size)
    mcmc.run(jax.random.key(0))
    yield {"leapfrog_ms": 1000 / mcmc.timing.gradients_per_second}


def wide_as_written(folder: Path, who: str, latents: int, steps: int) -> Iterator[Any]:
    from numpyro.infer import SVI, autoguide

    from examples import wide
    from tools.stand_in import accelerator

    data = wide.make_data(latents)
    stock = {"SVI": SVI, "AutoLowRankMultivariateNormal": autoguide.AutoLowRankMultivariateNormal}
    yield
    with mock.patch.dict(vars(wide), stock if who == "stock" else {}):
        quantiles = wide.fit(data, steps)["effect"]
    assert np.isfinite(quantiles).all()
    yield {"worked_there": quantiles.devices() == {accelerator()}}


def coins_as_written(folder: Path, coins: int, steps: int, draws: int) -> Iterator[Any]:
    from examples import coins as workload
    from tools.stand_in import accelerator

    device = accelerator()
    yield
    params, predictive = workload.main(coins, steps, draws, device.platform)
    places = {str(params["alpha"].device), predictive.timing.device}
    yield {"worked_there": places == {str(device)}}


def products(folder: Path, who: str, rows: int, draws: int) -> Iterator[Any]:
    """Four vectorized chains on a sharp regression, where `x @ b` is a product of matrices."""
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_value

    from numpyro_lowmem import LowMemMCMC

    rng, truth, noise = np.random.default_rng(0), np.linspace(1.1, 9.1, 8, dtype="f4"), 0.1
    x = rng.standard_normal((rows, len(truth)), "f4")
    y = x @ truth + noise * rng.standard_normal(rows, "f4")

    def model() -> None:
        b = numpyro.sample("b", dist.Normal(0, 10).expand(truth.shape).to_event())
        numpyro.sample("y", dist.Normal(x @ b, noise), obs=y)

    kernel = NUTS(model, max_tree_depth=6, init_strategy=init_to_value(values={"b": truth}))
    size = {"num_warmup": 200, "num_samples": draws, "num_chains": 4, "progress_bar": False}
    yield
    mcmc = (LowMemMCMC if who == "ours" else MCMC)(kernel, chain_method="vectorized", **size)
    mcmc.run(jax.random.key(0), extra_fields=("potential_energy",))
    by_chain = np.asarray(mcmc.get_samples(group_by_chain=True)["b"], float)

    # The posterior is Normal, so NumPy has its moments, and its energy up to a constant.
    precision = x.T.astype(float) @ x / noise**2 + np.eye(len(truth)) / 100
    gaps = by_chain.reshape(-1, len(truth)) - np.linalg.solve(
        precision, x.T.astype(float) @ y / noise**2
    )
    energy = ((gaps @ precision) * gaps).sum(1) / 2
    gaps /= np.sqrt(np.diag(np.linalg.inv(precision)))
    yield {
        "bits": 8 * mcmc.last_state.potential_energy.dtype.itemsize,
        "rounding": float(np.std(np.asarray(mcmc.get_extra_fields()["potential_energy"]) - energy)),
        "r_hat": float(numpyro.diagnostics.split_gelman_rubin(by_chain).max()),
        "mean_gap": float(np.abs(gaps.mean(0)).max()),
        "sd_gap": float(np.abs(gaps.std(0) - 1).max()),
    }


def device_tests(folder: Path, shard: int, shards: int) -> Iterator[Any]:
    """Every `shards`-th test. Some start a second process, which takes as much of the GPU."""
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(0.4 / shards)
    import pytest

    class Sharding:
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            items[:] = items[shard::shards]

    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    yield
    if code := pytest.main([*options, "-m", "not services", "tests/devices"], [Sharding()]):
        sys.exit(int(code))
    yield {"finished": True}


def _and_to_the_host(results: dict[str, Any]) -> dict[str, float]:
    """Wait for the results. Stock's are then still on the device: their copy is timed apart."""
    for site in results.values():
        site.block_until_ready()
    began = time.perf_counter()
    for site in results.values():
        np.asarray(site)
    spent = time.perf_counter() - began
    return {"copy_s": spent, "untimed_s": spent}


def _digest(values: Any) -> str:
    return hashlib.sha256(np.asarray(values).tobytes()).hexdigest()[:12]


JOBS = {
    "cohort": cohort,
    "predict": predict,
    "spectrum": speed.spectrum_nuts,
    "low rank": low_rank,
    "many rows": many_rows,
    "leapfrogs": leapfrogs,
    "products": products,
    "wide": wide_as_written,
    "coins": coins_as_written,
}
