"""Chains on Dask workers, and the rates and requests of an S3 store on loopback."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from .child import peak_rss
from .harness import MiB, Session

_CHECKPOINT_MEMORY = 19 * 2**30


def _pin(core: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


def chains(folder: Path, workers: int, workload: str, draws: int) -> Iterator[Any]:
    """Each worker has one core. Starting the cluster is not timed; compiling on it is."""
    import jax
    import numpy as np
    import numpyro
    import numpyro.distributions as dist
    from dask.distributed import Client

    from examples import cohort
    from numpyro_lowmem import LowMemMCMC

    def logistic(x: Any, y: Any) -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([x.shape[1]]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)

    if workload == "cohort":
        kernel, data = numpyro.infer.NUTS(cohort.model, max_tree_depth=1), cohort.make_data(40_000)
    else:
        x = np.random.default_rng(0).standard_normal((20_000, 10), np.float32)
        kernel, data = numpyro.infer.NUTS(logistic), (x, np.sin(x.sum(1) * 99) < x[:, 0])
    addresses = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    with Client(n_workers=workers, threads_per_worker=1, host="127.0.0.1", **addresses) as client:
        for address, core in zip(client.nthreads(), sorted(os.sched_getaffinity(0)), strict=False):
            client.run(_pin, core, workers=[address])
        yield
        began, size = time.perf_counter(), {"num_warmup": draws // 10, "num_samples": draws}
        mcmc = LowMemMCMC(kernel, num_chains=4, store=folder / "run.zarr", executor=client, **size)
        mcmc.run(jax.random.key(0), *data)
        extra = {"run_s": time.perf_counter() - began, "client_peak": peak_rss()}
    yield extra | {"sampling_s": mcmc.timing.sampling}


def cluster(session: Session) -> None:
    one, two = session.measure(
        "cluster:chains",
        {"one worker": {"workers": 1}, "two workers": {"workers": 2}},
        workload="logistic",
        draws=session.size(10_000, 500),
    ).values()
    speedup = one.extra["run_s"] / two.extra["run_s"]
    session.judge("4 chains: one worker's time / two workers'", speedup, at_least=1.6)
    speedup = one.extra["sampling_s"] / two.extra["sampling_s"]
    session.judge("4 chains: the same without setup and compiling", speedup)

    draws = session.size(200, 20)
    contenders = {"few": {"draws": draws}, "ten times as many": {"draws": 10 * draws}}
    few, many = session.measure(
        "cluster:chains", contenders, 1, workers=2, workload="cohort"
    ).values()
    session.judge("cohort on Dask: the client's peak, MiB", few.extra["client_peak"])
    growth = many.extra["client_peak"] / few.extra["client_peak"]
    session.judge("cohort on Dask: the client's peak with ten times the draws / peak", growth, 1.05)


def stream(folder: Path, blocks: int) -> Iterator[Any]:
    """Draws of *cohort*'s shape at full size, with no sampler to wait for."""
    import numpy as np
    import tensorstore

    from numpyro_lowmem import SampleCollector, open_run

    def requests() -> dict[str, int]:
        counters = tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/s3/")
        return {c["name"].rpartition("/")[2]: c["values"][0].get("value", 0) for c in counters}

    rows = np.random.default_rng(0).standard_normal((8, 400_000), np.float32)
    yield
    began = time.perf_counter()
    with SampleCollector(8 * blocks, store="s3://runs/rates") as collector:
        for _ in range(blocks):
            collector.append(dict.fromkeys("abcde", rows))
    seconds, made, size = time.perf_counter() - began, requests(), 5 * blocks * rows.nbytes
    began = time.perf_counter()
    open_run("s3://runs/rates").get_samples()["a"].mean(0)
    read = size / 5 / MiB / (time.perf_counter() - began)
    yield {
        "write_mib_s": size / MiB / seconds,
        "read_mib_s": read,
        "writes_per_block": made["write"] / blocks,
        "reads_per_block": made["read"] / blocks,
        "bytes_written": made["bytes_written"] / size,
    }


@contextlib.contextmanager
def s3_server(session: Session) -> Iterator[bool]:
    """Contenders find it by their environment. It yields whether there is one."""
    from tools.s3_server import Server

    with tempfile.TemporaryDirectory(dir=session.scratch) as folder:
        try:
            server = Server(Path(folder))
        except FileNotFoundError as error:
            print(f"  Not run: {error}")
            yield False
            return
        server.start()
        try:
            with mock.patch.dict(os.environ, server.environment):
                os.environ.pop("AWS_ENDPOINT_URL_S3", None)
                yield True
        finally:
            server.stop()


def large_checkpoint(folder: Path, values: int) -> Iterator[Any]:
    """Running moments of 24 bytes a value are committed, and a second collector goes on."""
    import numpy as np

    from numpyro_lowmem import SampleCollector, open_run
    from numpyro_lowmem._store.location import Location

    store, row = "s3://runs/large", np.random.default_rng(0).random((1, values), np.float32)
    settings = {"collect_fields": {"x": "moments"}, "if_exists": "resume", "memory_budget": "1TB"}
    yield
    for sign in (1, -1):
        with SampleCollector(2, store=store, **settings) as collector:
            collector.append({"x": sign * row})
        del collector
    location = Location(store)
    sizes = [len(location.read(key)) for key in location.keys(".lowmem/draws/commit-0")]
    moments = open_run(store).get_moments()["x"]
    is_right = moments.count == 2 and not moments.mean.any()
    yield {"gib": sum(sizes) / 2**30, "largest_mib": max(sizes) / MiB, "is_right": bool(is_right)}


def _rates(session: Session) -> None:
    (result,) = session.measure(
        "cluster:stream", {"ours": {"blocks": session.size(50, 4)}}
    ).values()
    for name, value in result.extra.items():
        session.judge(f"S3 on loopback: {name}", value)


def _checkpoint(session: Session) -> None:
    if not session.quick and psutil.virtual_memory().available < _CHECKPOINT_MEMORY:
        print("  The large checkpoint is left out: it needs 19 GiB of free memory.")
        return
    contender = {"ours": {"values": session.size(228_000_000, 12_000_000)}}
    (result,) = session.measure("cluster:large_checkpoint", contender).values()
    resumed = result.extra["gib"] * result.extra["is_right"]
    session.judge("a checkpoint in a bucket that was resumed exactly, GiB", resumed, at_least=5.05)
    session.judge("its largest object, MiB", result.extra["largest_mib"], 5 * 1024)


def bucket(session: Session) -> None:
    for part in (_rates, _checkpoint):
        with s3_server(session) as is_running:
            if is_running:
                part(session)
