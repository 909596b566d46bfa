"""The fault campaign: `kill -9` at seeded random times, and resume to the same bits.

Each call is killed again and again until it finishes. A kill comes a random time after the
process has begun its loop, or, for one in three, a random time after it has begun a write or
a commit.
"""

import collections
import itertools
import math
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .child import use_devices
from .cluster import s3_server
from .harness import Session

METHODS = ("sequential", "vectorized", "parallel")
WARMUP, DRAWS, BLOCK, STEPS = 150, 200, 8, 400
# `LowRankNUTS` learns the centring within these first steps of such a warmup.
CENTRING_STEPS = 40
SURVIVED = "kills that lost no commit, and were resumed to the same bits"

# A fork of a server that has imported the libraries, and started no thread, begins at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["numpyro_lowmem._cli.info", "numpyro_lowmem.infer"])


class Kill(NamedTuple):
    place: str
    committed: dict[int, int]
    """For each lane, the count of the last commit that the victim saw succeed."""


class Setup(NamedTuple):
    """The kind of call that is killed."""

    method: str = "sequential"
    """A chain method, or "predict" or "fit"."""
    low_rank: bool = False
    """Whether the kernel is `LowRankNUTS`, which gets a centred hierarchical model."""
    part_bytes: int = 0
    """If given, a checkpoint that is larger than this goes to a bucket in parts."""
    lock_files: bool = False


def work(store: str, setup: Setup) -> float:
    """Start or resume the call that gets killed. Return the seconds from its first step on."""
    from numpyro_lowmem._store import lease, records

    where: dict[str, Any] = {"store": store, "if_exists": "resume"}
    if setup.part_bytes:
        records.PART_BYTES = setup.part_bytes
    if setup.lock_files:
        where["store"] = {"driver": "file", "path": store, "file_io_locking": {"mode": "lockfile"}}
        lease.LEASE_SECONDS = 0.5  # for which each dead lock is watched
    timing = {"predict": _predict, "fit": _fit}.get(setup.method, _sample)(setup, **where).timing
    return timing.total - timing.setup - timing.compiling


def _model() -> None:
    import numpyro
    import numpyro.distributions as dist

    scale = numpyro.sample("scale", dist.LogNormal())
    x = numpyro.sample("x", dist.Normal().expand([20]))
    numpyro.deterministic("large", scale * np.linspace(0, 1, 500)[:, None] * x)
    numpyro.deterministic("summed", scale * x)


def _centred_model() -> None:
    import numpyro
    import numpyro.distributions as dist

    mean, scale = numpyro.sample("mean", dist.Normal()), numpyro.sample("scale", dist.LogNormal())
    x = numpyro.sample("x", dist.Normal(mean, scale).expand([20]))
    numpyro.sample("y", dist.Normal(x, np.geomspace(0.1, 10, 20)), obs=np.cos(np.arange(20)))
    numpyro.deterministic("large", np.linspace(0, 1, 500)[:, None] * x)
    numpyro.deterministic("summed", scale * x)


def _sample(setup: Setup, **where: Any) -> Any:
    import jax
    from numpyro.infer import NUTS

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    kernel, model = (LowRankNUTS, _centred_model) if setup.low_rank else (NUTS, _model)
    mcmc = LowMemMCMC(
        kernel(model, max_tree_depth=4),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=2,
        chain_method=setup.method,
        progress_bar=False,
        collect_fields={"z.summed": "moments"},
        block_size=BLOCK,
        callback=lambda progress: False,  # commits after every block of warmup too
        **where,
    )
    mcmc.run(jax.random.key(0))
    return mcmc


def _predict(setup: Setup, **where: Any) -> Any:
    import jax

    from numpyro_lowmem import BatchedPredictive

    predictive = BatchedPredictive(
        _model,
        {"scale": np.linspace(1, 2, 2 * DRAWS, dtype="f4").reshape(2, DRAWS)},
        batch_ndims=2,
        collect_fields={"summed": "moments"},
        memory_budget="3MB",  # for blocks of about eight draws
        **where,
    )
    predictive(jax.random.key(0))
    return predictive


def _fit(setup: Setup, **where: Any) -> Any:
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import Trace_ELBO

    from numpyro_lowmem import AutoLowRank, LowMemSVI

    def regression(x: Any, y: Any) -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([20]).to_event())
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(x @ weights), obs=y)

    x = np.random.default_rng(0).standard_normal((1000, 20), np.float32)
    guide = AutoLowRank(regression, rank=3)
    svi = LowMemSVI(regression, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    svi.fit(
        jax.random.key(0),
        STEPS,
        batches={"x": x, "y": x[:, 0]},
        batch_size=64,
        keep_best=True,
        callback=lambda progress: False,
        callback_every=5,
        progress_bar=False,
        **where,
    )
    return svi


def victim(store: str, setup: Setup, pipe: Connection) -> None:
    """Work, and send a line before and after each stage, for the killer to see where it struck."""
    from numpyro_lowmem._job.job import Job
    from numpyro_lowmem._store.writer import DiskWriter

    def announced(function: Any, stage: str) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            os.write(pipe.fileno(), f"{stage}\n".encode())
            result = function(*args, **kwargs)
            news = f" {args[1]} {args[2].count}" if stage == "committing" else ""
            os.write(pipe.fileno(), f"done{news}\n".encode())
            return result

        return wrapper

    Job.run = announced(Job.run, "running")
    DiskWriter.write = announced(DiskWriter.write, "writing")
    DiskWriter.commit = announced(DiskWriter.commit, "committing")
    work(store, setup)


def kill_once(store: str, setup: Setup, rng: random.Random, span: float) -> Kill | None:
    """Start or resume the call, and kill it. `None` if it finished first."""
    from numpyro_lowmem._cli.info import store_report

    ours, theirs = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=victim, args=(store, setup, theirs))
    process.start()
    theirs.close()
    with ours, open(ours.fileno(), "rb", buffering=0, closefd=False) as lines:
        seen = lines.readline()
        time.sleep(rng.uniform(0, span))
        if rng.random() < 1 / 3:
            os.set_blocking(lines.fileno(), False)
            seen += lines.read() or b""
            os.set_blocking(lines.fileno(), True)
            awaited = rng.choice([b"writing\n", b"committing\n"])
            while (line := lines.readline()) not in (awaited, b""):
                seen += line
            seen += line
            time.sleep(rng.uniform(0, 0.002))
        process.kill()
        seen += lines.read()
    process.join()
    if process.exitcode == 0:
        return None
    assert process.exitcode == -9, f"the call on {store} failed"
    said = [line.split() for line in seen.decode().splitlines()]
    stage = said[-1][0] if said[-1][0] in ("writing", "committing") else "between writes"
    table = store_report(store)["tables"][0]
    phase = table.get("phase", setup.method)
    # A chain that has begun, and is resumed from before its last fit of the centring.
    if setup.low_rank and any(0 < step < CENTRING_STEPS for step in table["num_steps"]):
        phase = "centring"
    return Kill(f"{phase}, {stage}", {int(x[1]): int(x[2]) for x in said if len(x) == 3})


def check(store: str, reference: str, at_least: dict[int, int]) -> dict[int, int]:
    """The store is sound, and holds a prefix of the reference's results. Returns its counts."""
    from numpyro_lowmem import open_run
    from numpyro_lowmem._cli.info import store_report

    run, whole = open_run(store), open_run(reference)
    assert store_report(store, verify=True)["damaged"] == []
    # Where a lane has several chains it is the only one, so its number is that of its first.
    assert all(run.num_draws[lane] >= n for lane, n in at_least.items()), "a commit was lost"
    for read in ("get_samples", "get_extra_fields"):
        found, expected = (getattr(each, read)(True) for each in (run, whole))
        assert found.keys() == expected.keys()
        for name, draws in found.items():
            assert np.array_equal(draws, np.asarray(expected[name])[:, : min(run.num_draws)]), name
    if run.complete:
        np.testing.assert_equal(_last_results(run), _last_results(whole))
    return dict(enumerate(run.num_draws))


def _last_results(run: Any) -> dict[str, Any]:
    """What only the last checkpoint holds: the moments, or a fit's params."""
    found = {name: (x.mean, x.var) for name, x in run.get_moments(True).items()}
    return {name: np.asarray(x) for name, x in (found or run.get_params()).items()}


def campaign(folder: Path, setup: Setup, kills: int, seed: int, url: str = "") -> Any:
    """Kill calls `kills` times in all, checking the store after each. Returns where they fell.

    The stores are under `url`, if there is one. The unbroken call's is in `folder`.
    """
    from numpyro_lowmem import open_run

    rng, reference = random.Random(seed), str(folder / "whole.zarr")
    seconds = work(reference, setup)
    # About ten kills to a call.
    span = (work(f"{url}/timed.zarr", setup) if url else seconds) / min(kills, 10) * 1.5
    places: collections.Counter[str] = collections.Counter()
    for number in itertools.count():
        store, counts = f"{url or folder}/{number}.zarr", {}
        while places.total() < kills and (kill := kill_once(store, setup, rng, span)):
            places[kill.place] += 1
            check(store, reference, kill.committed)
            counts = check(store, reference, counts)
            if open_run(store).complete:
                break
        work(store, setup)
        check(store, reference, counts)
        assert open_run(store).complete
        if places.total() == kills:
            return places
        if not counts:  # it was over before any kill: a busy machine had made it seem longer
            span /= 2


def job(folder: Path, kills: int, seed: int, in_bucket: bool, **setup: Any) -> Iterator[Any]:
    # Hundreds of processes compile the same few programs.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    use_devices(2)
    yield
    places = campaign(folder, Setup(**setup), kills, seed, f"s3://runs/{seed}" * in_bucket)
    yield dict(sorted(places.items()))


def _kill(
    session: Session, where: str, contenders: dict[str, dict[str, Any]], least: int
) -> collections.Counter[str]:
    """Run a campaign on each contender, and return the count of kills at each place."""
    named = {
        f"{name}, {where}": {**own, "seed": seed, "kills": session.size(own["kills"], 3)}
        for seed, (name, own) in enumerate(contenders.items())
    }
    results = session.measure("faults:job", named, at_once=2, in_bucket=where == "a bucket")
    places = sum((collections.Counter(r.extra) for r in results.values()), collections.Counter())
    session.judge(f"{where}: {SURVIVED}", places.total(), at_least=least)
    return places


def _kernel(session: Session) -> None:
    kernel = {method: {"method": method, "low_rank": True, "kills": 17} for method in METHODS}
    places = _kill(session, "LowRankNUTS", kernel, 50)
    count = sum(kills for place, kills in places.items() if place.startswith("centring"))
    session.judge("LowRankNUTS: kills while it learned the centring", count, at_least=1)


def _drivers(session: Session) -> None:
    drivers = {method: {"method": method, "kills": math.ceil(50 / 3)} for method in METHODS}
    drivers |= {name: {"method": name, "kills": 50} for name in ("predict", "fit")}
    locked = {"sequential, with lock files": {"lock_files": True, "kills": 20}}
    places = _kill(session, "a directory", drivers | locked, 150)
    split = {"fit, in parts": {"method": "fit", "part_bytes": 500, "kills": 20}}
    with s3_server(session) as is_running:
        if is_running:
            places += _kill(session, "a bucket", drivers | split, 150)
    session.judge(f"a directory and a bucket: {SURVIVED}", places.total(), at_least=300)
    for stage in ("writing", "committing"):
        count = sum(kills for place, kills in places.items() if place.endswith(stage))
        session.judge(f"kills while {stage}", count)


def suite(session: Session) -> None:
    if session.wants("LowRankNUTS"):
        _kernel(session)
    if session.wants("drivers"):
        _drivers(session)
