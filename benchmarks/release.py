"""Runs for which float32 is good enough, beside the last release: the same bits, and the time."""

import hashlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .efficiency import POSTERIORS, load
from .harness import ROOT, Session
from .reference import files_of
from .sampling import cohort_size

RELEASE = "f9ae148"
"""The commit of 0.2.0, whose draws with NumPyro's kernels are stock's."""


def sample(folder: Path, package: str, source: str, kernel: str, **size: int) -> Iterator[Any]:
    sys.path.insert(0, package)
    import jax
    from numpyro.infer import NUTS

    import numpyro_lowmem
    from examples import cohort, schools

    assert numpyro_lowmem.__file__.startswith(package)
    make = NUTS if kernel == "NUTS" else numpyro_lowmem.LowRankNUTS
    args, kwargs = (), {}
    if "people" in size:
        sampler, args = make(cohort.model, max_tree_depth=2), cohort.make_data(size.pop("people"))
    elif source == "schools":
        sampler, args = make(schools.model), (schools.ERROR, schools.EFFECT)
    else:
        model, kwargs = load(source)
        sampler = make(model)
    mcmc = numpyro_lowmem.LowMemMCMC(sampler, **size)
    checks = _time_checks() if package == str(ROOT) else []
    yield
    mcmc.run(jax.random.key(0), *args, **kwargs)
    ends = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(mcmc.last_state.z))
    yield {
        "ends": hashlib.sha256(ends).hexdigest()[:12],
        "dtype": mcmc.last_state.potential_energy.dtype.name,
        "checks_s": sum(checks),
    }


def _time_checks() -> list[float]:
    from numpyro_lowmem._mcmc.precision import NoiseWatch

    see, seconds = NoiseWatch.see, []

    def timed(*args: Any) -> None:
        began = time.perf_counter()
        see(*args)
        seconds.append(time.perf_counter() - began)

    NoiseWatch.see = timed
    return seconds


def unpack_release(session: Session) -> str:
    """The folder from which the last release can be imported."""
    files = subprocess.check_output(["git", "archive", RELEASE, "numpyro_lowmem"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", session.scratch], input=files, check=True)
    return str(session.scratch)


def _compare(session: Session, kernel: str, jobs: dict[str, dict[str, Any]]) -> list[float]:
    release, ratios = unpack_release(session), []
    for name, job in jobs.items():
        sides = {f"{name}, now": {"package": str(ROOT)}, name: {"package": release}}
        now, was = session.measure("release:sample", sides, kernel=kernel, **job).values()
        is_same = now.extra["ends"] == was.extra["ends"] and now.extra["dtype"] == "float32"
        what = f"{name}, {kernel}"
        session.judge(f"{what}: in float32, with the release's bits", int(is_same), at_least=1)
        session.judge(f"{what}: time / the release's", now.wall / was.wall, 1.05)
        session.judge(
            f"{what}: share of the time in noise checks", now.extra["checks_s"] / now.wall
        )
        ratios.append(now.wall / was.wall)
    return ratios


def _efficiency(session: Session, kernel: str, warmup: int) -> None:
    sources = {**files_of(*POSTERIORS), "cohort of 400": "cohort"}
    size = {"num_chains": 4, "num_warmup": warmup, "num_samples": session.size(1000, 200)}
    jobs = {name: {"source": source, **size} for name, source in sources.items()}
    ratios = _compare(session, kernel, dict(list(jobs.items())[: session.size(len(jobs), 1)]))
    mean = statistics.geometric_mean(ratios)
    session.judge(f"efficiency suite, {kernel}: time / the release's", mean, 1.05)


def workloads(session: Session) -> None:
    schools = {"num_chains": 4, "num_warmup": 1000, "num_samples": session.size(10_000, 1000)}
    sizes = {"schools": schools, "cohort": cohort_size(session)}
    _compare(session, "NUTS", {name: {"source": name, **size} for name, size in sizes.items()})


def low_rank(session: Session) -> None:
    _efficiency(session, "LowRankNUTS", 400)


def nuts(session: Session) -> None:
    _efficiency(session, "NUTS", 1000)
