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
from .victims import Setup, work

METHODS = ("sequential", "vectorized", "parallel")

# A fork of a server that has imported the libraries, and started no thread, begins at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["numpyro_lowmem._cli.info", "numpyro_lowmem.infer"])


class Kill(NamedTuple):
    place: str
    committed: dict[int, int]
    """For each lane, the count of the last commit that the victim saw succeed."""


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
    phase = store_report(store)["tables"][0].get("phase", setup.method)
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


def kernel_suite(session: Session) -> None:
    contenders = {m: {"method": m, "low_rank": True, "kills": 17} for m in METHODS}
    _judge(session, "LowRankNUTS", _kill(session, contenders, in_bucket=False), 50)


def suite(session: Session) -> None:
    drivers = {method: {"method": method, "kills": math.ceil(50 / 3)} for method in METHODS}
    drivers |= {name: {"method": name, "kills": 50} for name in ("predict", "fit")}
    locked = {"sequential, with lock files": {"lock_files": True, "kills": 20}}
    _judge(session, "a directory", _kill(session, drivers | locked, in_bucket=False), 150)
    split = {"fit, in parts": {"method": "fit", "part_bytes": 500, "kills": 20}}
    with s3_server(session) as is_there:
        kills = _kill(session, drivers | split, in_bucket=True) if is_there else 0
    _judge(session, "a bucket", kills, 150)


def _kill(session: Session, contenders: dict[str, dict[str, Any]], in_bucket: bool) -> int:
    named = {
        f"{name}{', in a bucket' * in_bucket}": {
            **own,
            "seed": seed,
            "kills": session.size(own["kills"], 3),
        }
        for seed, (name, own) in enumerate(contenders.items())
    }
    results = session.measure("faults:job", named, at_once=2, in_bucket=in_bucket)
    return sum(sum(result.extra.values()) for result in results.values())


def _judge(session: Session, where: str, kills: int, least: int) -> None:
    what = f"{where}: kills that lost no commit, and were resumed to the same bits"
    session.judge(what, kills, at_least=least)
