"""The fault campaign: `kill -9` at seeded random times, and resume to the same bits.

Each run is killed again and again until it finishes. A kill comes a random time after the
process has begun to sample, or, for one in three, a random time after it has begun a write.
"""

import collections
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
from .harness import Session

METHODS = ("sequential", "vectorized", "parallel")
WARMUP, DRAWS, BLOCK = 150, 200, 8

# A fork of a server that has imported the libraries, and started no thread, begins at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["numpyro_lowmem._cli.info", "numpyro_lowmem.infer"])


class Setup(NamedTuple):
    """The kind of run that is killed."""

    method: str
    low_rank: bool = False


def sample(store: Path, setup: Setup) -> float:
    """Start or resume the run. Returns the seconds from its first step to its end."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    def model() -> None:
        scale = numpyro.sample("scale", dist.LogNormal())
        x = numpyro.sample("x", dist.Normal().expand([20]))
        numpyro.deterministic("large", scale * np.linspace(0, 1, 500)[:, None] * x)
        numpyro.deterministic("summed", scale * x)

    mcmc = LowMemMCMC(
        (LowRankNUTS if setup.low_rank else numpyro.infer.NUTS)(model, max_tree_depth=4),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=2,
        chain_method=setup.method,
        progress_bar=False,
        collect_fields={"z.summed": "moments"},
        store=store,
        if_exists="resume",
        block_size=BLOCK,
        callback=lambda progress: False,  # commits after every block of warmup too
    )
    mcmc.run(jax.random.key(0))
    return mcmc.timing.total - mcmc.timing.setup - mcmc.timing.compiling


def victim(store: Path, setup: Setup, pipe: Connection) -> None:
    """Sample, and send a letter at each stage, for the killer to see where it struck."""
    from numpyro_lowmem._job.job import Job
    from numpyro_lowmem._store.writer import DiskWriter

    def announced(function: Any, letter: bytes) -> Any:
        def wrapper(*args: Any) -> Any:
            os.write(pipe.fileno(), letter)
            result = function(*args)
            os.write(pipe.fileno(), b".")
            return result

        return wrapper

    Job.run = announced(Job.run, b"S")
    DiskWriter.write = announced(DiskWriter.write, b"W")
    DiskWriter.commit = announced(DiskWriter.commit, b"C")
    sample(store, setup)


def kill_once(store: Path, setup: Setup, rng: random.Random, span: float) -> str | None:
    """Start or resume the run, and kill it. Returns where, or `None` if it finished first."""
    from numpyro_lowmem._cli.info import store_report

    ours, theirs = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=victim, args=(store, setup, theirs))
    process.start()
    theirs.close()
    with ours, open(ours.fileno(), "rb", buffering=0, closefd=False) as letters:
        while letters.read(1) not in (b"S", b""):
            pass
        time.sleep(rng.uniform(0, span))
        os.set_blocking(letters.fileno(), False)
        seen = letters.read() or b""
        os.set_blocking(letters.fileno(), True)
        if rng.random() < 1 / 3:
            while (seen := letters.read(1)) == b".":
                pass
            time.sleep(rng.uniform(0, 0.002))
        process.kill()
        seen += letters.read()
    process.join()
    if process.exitcode == 0:
        return None
    assert process.exitcode == -9, f"the run at {store} failed"
    stage = {b"W": "writing draws", b"C": "committing"}.get(seen[-1:], "between writes")
    return f"{store_report(store)['tables'][0]['phase']}, {stage}"


def check(store: Path, reference: Path, at_least: tuple[int, ...]) -> tuple[int, ...]:
    """The store holds a prefix of the reference's draws, and no fewer than it did."""
    from numpyro_lowmem import open_run

    run, whole = open_run(store), open_run(reference)
    assert all(np.greater_equal(run.num_draws, at_least)), "a committed draw was lost"
    count = min(run.num_draws)
    for read in ("get_samples", "get_extra_fields"):
        expected = getattr(whole, read)(True)
        for name, draws in getattr(run, read)(True).items():
            assert np.array_equal(draws, np.asarray(expected[name])[:, :count]), name
    if run.complete:
        ours, theirs = (r.get_moments(True)["summed"] for r in (run, whole))
        assert np.array_equal(ours.mean, theirs.mean) and np.array_equal(ours.var, theirs.var)
    return run.num_draws


def campaign(folder: Path, setup: Setup, kills: int, seed: int) -> collections.Counter[str]:
    """Kill runs `kills` times in all, checking the store after each. Returns where they fell."""
    from numpyro_lowmem import open_run

    rng, reference = random.Random(seed), folder / "whole.zarr"
    # About ten kills to a run.
    span = sample(reference, setup) / max(min(kills, 10), 1) * 1.5
    places: collections.Counter[str] = collections.Counter()
    for number in range(kills):
        store, counts = folder / f"{number}.zarr", (0, 0)
        while places.total() < kills and (place := kill_once(store, setup, rng, span)):
            places[place] += 1
            counts = check(store, reference, counts)
            if min(counts) == DRAWS:
                break
        sample(store, setup)
        check(store, reference, (DRAWS, DRAWS))
        assert open_run(store).complete
        if places.total() == kills:
            break
    return places


def job(folder: Path, method: str, low_rank: bool, kills: int) -> Iterator[Any]:
    # Hundreds of processes compile the same few programs.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    use_devices(2)
    yield
    places = campaign(folder, Setup(method, low_rank), kills, METHODS.index(method))
    yield dict(sorted(places.items()))


def kernel_suite(session: Session) -> None:
    suite(session, low_rank=True, least=50)


def suite(session: Session, low_rank: bool = False, least: int = 200) -> None:
    contenders = {method: {"method": method, "low_rank": low_rank} for method in METHODS}
    each = session.size(math.ceil(least / len(METHODS)), 3)
    results = session.measure("faults:job", contenders, repeats=1, kills=each)
    kills = sum(sum(result.extra.values()) for result in results.values())
    session.judge("kills that were resumed to the bit-identical result", kills, at_least=least)
