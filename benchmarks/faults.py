"""The fault campaign: `kill -9` at seeded random times, and resume to the same bits.

Each run is killed again and again until it finishes. A kill comes a random time after the
process has begun to sample, or, for one in three, a random time after it has begun a write.
"""

import collections
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from .harness import ROOT, Session

METHODS = ("sequential", "vectorized", "parallel")
WARMUP, DRAWS, BLOCK = 150, 200, 8


def victim(store: str, method: str) -> None:
    """Sample, and print a letter at each stage, for the killer to see where it struck."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC
    from numpyro_lowmem._mcmc.driver import Driver
    from numpyro_lowmem._store.writer import DiskWriter

    def announced(function: Any, before: bytes, after: bytes) -> Any:
        def wrapper(*args: Any) -> Any:
            os.write(1, before)
            result = function(*args)
            os.write(1, after)
            return result

        return wrapper

    Driver.run = announced(Driver.run, b"S", b".")
    DiskWriter.write = announced(DiskWriter.write, b"W", b".")
    DiskWriter.commit = announced(DiskWriter.commit, b"C", b".")

    def model() -> None:
        scale = numpyro.sample("scale", dist.LogNormal())
        x = numpyro.sample("x", dist.Normal().expand([20]))
        numpyro.deterministic("large", scale * np.linspace(0, 1, 500)[:, None] * x)
        numpyro.deterministic("summed", scale * x)

    LowMemMCMC(
        numpyro.infer.NUTS(model, max_tree_depth=4),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=2,
        chain_method=method,
        progress_bar=False,
        collect_fields={"z.summed": "moments"},
        store=store,
        if_exists="resume",
        block_size=BLOCK,
        callback=lambda progress: False,  # commits after every block of warmup too
    ).run(jax.random.key(0))


def start(store: Path, method: str) -> subprocess.Popen[bytes]:
    environment = {
        # Hundreds of processes compile the same few programs.
        "JAX_COMPILATION_CACHE_DIR": str(store.parent / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        **os.environ,
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2",
    }
    command = [sys.executable, "-m", "benchmarks.faults", str(store), method]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, bufsize=0)


def finish(store: Path, method: str) -> None:
    with start(store, method) as process:
        process.communicate()
    assert process.returncode == 0, f"the run at {store} failed"


def kill_once(store: Path, method: str, rng: random.Random, span: float) -> str | None:
    """Start or resume the run, and kill it. Returns where, or `None` if it finished first."""
    from numpyro_lowmem._cli.info import store_report

    with start(store, method) as process:
        letters = process.stdout
        assert letters is not None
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
    if process.returncode == 0:
        return None
    assert process.returncode == -9, f"the run at {store} failed"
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


def campaign(folder: Path, method: str, kills: int, seed: int) -> collections.Counter[str]:
    """Kill runs `kills` times in all, checking the store after each. Returns where they fell."""
    from numpyro_lowmem import open_run

    rng, reference = random.Random(seed), folder / f"{method}.zarr"
    with start(reference, method) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        began = time.monotonic()
        process.communicate()
    # About ten kills to a run.
    span = (time.monotonic() - began) / max(min(kills, 10), 1) * 1.5
    places: collections.Counter[str] = collections.Counter()
    for number in range(kills):
        store, counts = folder / f"{method}-{number}.zarr", (0, 0)
        while places.total() < kills and (place := kill_once(store, method, rng, span)):
            places[place] += 1
            counts = check(store, reference, counts)
            if min(counts) == DRAWS:
                break
        finish(store, method)
        check(store, reference, (DRAWS, DRAWS))
        assert open_run(store).complete
        if places.total() == kills:
            break
    return places


def suite(session: Session) -> None:
    from concurrent.futures import ThreadPoolExecutor

    kills = session.size(67, 3)
    with ThreadPoolExecutor(len(METHODS)) as pool:
        found = pool.map(lambda m: campaign(session.scratch, m, kills, METHODS.index(m)), METHODS)
        places = sum(found, collections.Counter())
    print(f"  {json.dumps(dict(sorted(places.items())))}")
    session.judge(
        "kills that were resumed to the bit-identical result", places.total(), at_least=200
    )


if __name__ == "__main__":
    victim(*sys.argv[1:])
