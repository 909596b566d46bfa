"""This checkout beside release 0.2.0: runs that stay in float32, and chunked models."""

import hashlib
import importlib
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .chunks import stepper, times_a_row
from .efficiency import POSTERIORS, load
from .harness import ROOT, Session
from .reference import files_of
from .sampling import cohort_size, schools_size

RELEASE = "f9ae148"
"""The commit of 0.2.0, whose draws with NumPyro's kernels are stock's."""
_ROWS = {"crowd": ("x", "y"), "ledger": ("x", "group", "y")}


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
    from numpyro_lowmem._mcmc.rounding import NoiseMonitor

    see, seconds = NoiseMonitor.check_lane, []

    def timed(*args: Any) -> None:
        began = time.perf_counter()
        see(*args)
        seconds.append(time.perf_counter() - began)

    NoiseMonitor.check_lane = timed
    return seconds


def unpack_release(session: Session) -> str:
    """The folder from which the last release can be imported."""
    files = subprocess.check_output(["git", "archive", RELEASE, "numpyro_lowmem"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", session.scratch], input=files, check=True)
    return str(session.scratch)


def _compare(
    session: Session, kernel: str, jobs: dict[str, dict[str, Any]]
) -> tuple[list[float], list[float]]:
    """Return each job's time over the release's, and its share of time in the checks of noise."""
    release, ratios, shares = unpack_release(session), [], []
    for name, job in jobs.items():
        sides = {f"{name}, now": {"package": str(ROOT)}, name: {"package": release}}
        now, was = session.measure("release:sample", sides, kernel=kernel, **job).values()
        is_same = now.extra["ends"] == was.extra["ends"] and now.extra["dtype"] == "float32"
        what = f"{name}, {kernel}"
        session.judge(f"{what}: in float32, with the release's bits", int(is_same), at_least=1)
        ratios.append(now.wall / was.wall)
        shares.append(now.extra["checks_s"] / now.wall)
        session.judge(f"{what}: time / the release's", ratios[-1], 1.05)
        session.judge(f"{what}: share of the time in noise checks", shares[-1])
    return ratios, shares


def _efficiency(session: Session, kernel: str, warmup: int) -> None:
    sources = {**files_of(*POSTERIORS), "cohort of 400": "cohort"}
    size = {"num_chains": 4, "num_warmup": warmup, "num_samples": session.size(1000, 200)}
    jobs = {name: {"source": source, **size} for name, source in sources.items()}
    ratios, shares = _compare(
        session, kernel, dict(list(jobs.items())[: session.size(len(jobs), 1)])
    )
    mean = statistics.geometric_mean(ratios)
    session.judge(f"efficiency suite, {kernel}: time / the release's", mean, 1.05)
    session.judge_extremes(f"efficiency suite, {kernel}: share of the time in noise checks", shares)


def few_steps(folder: Path, package: str, workload: str, rows: int, way: str) -> Iterator[Any]:
    """`way` is the driver. "whole" is ours on the plain model."""
    sys.path.insert(0, package)
    import jax
    from numpyro.infer import MCMC, NUTS

    import numpyro_lowmem

    assert numpyro_lowmem.__file__.startswith(package)
    example = importlib.import_module(f"examples.{workload}")
    data, model = example.make_data(rows), example.model
    model = model if "whole" in way else numpyro_lowmem.chunked(model, rows=_ROWS[workload])
    cls = MCMC if "stock" in way else numpyro_lowmem.LowMemMCMC
    kernel = NUTS(model, step_size=1e-5, max_tree_depth=1)
    mcmc = cls(kernel, num_warmup=0, num_samples=1, progress_bar=False)
    yield
    mcmc.run(jax.random.key(0), *data)
    jax.block_until_ready(mcmc.last_state)


def gradients(folder: Path, release: str, workload: str, rows: int) -> Iterator[Any]:
    """Both releases in one process, the last one under another name."""
    import jax

    from numpyro_lowmem import chunked
    from numpyro_lowmem._chunked.chunking import Chunking

    shutil.copytree(Path(release) / "numpyro_lowmem", folder / "released")
    sys.path.insert(0, str(folder))
    was: Callable[..., Any] = importlib.import_module("released._chunked.model").chunked
    example = importlib.import_module(f"examples.{workload}")
    data, model = jax.device_put(example.make_data(rows)), chunked(example.model, _ROWS[workload])
    yield
    yield times_a_row(
        release=stepper(was(example.model, _ROWS[workload]), data),
        ours=stepper(model, data, Chunking.of(model).cut),
        stock=stepper(model, data),
    )


def _chunks(session: Session) -> None:
    release = unpack_release(session)
    for workload, rows in {"crowd": 1_000_000, "ledger": 4_000_000}.items():
        size = {"workload": workload, "rows": session.size(rows, rows // 50)}
        contender = {workload: {"release": release}}
        (timed,) = session.measure("release:gradients", contender, **size).values()
        for way in ("ours", "stock"):
            what = f"{workload}, under {'our driver' if way == 'ours' else 'stock'}"
            for clock in ("cpu", "wall"):
                ratio = timed.extra[f"{way}_{clock}"] / timed.extra[f"release_{clock}"]
                session.judge(f"{what}: a gradient's {clock} time / the release's", ratio, 1.1)
            sides = {
                f"{what}, now": {"package": str(ROOT), "way": way},
                f"{what}, the release": {"package": release, "way": way},
            }
            now, was = session.measure("release:few_steps", sides, **size).values()
            session.judge(f"{what}: peak / the release's", now.peak / was.peak, 1.1)
            # With so few rows, the time is that of tracing and compiling.
            few = {"package": str(ROOT), "workload": workload, "rows": 20_000}
            sides = {f"{what}, {kind}": {"way": f"{way} {kind}"} for kind in ("chunked", "whole")}
            ours, whole = session.measure("release:few_steps", sides, **few).values()
            session.judge(f"{what}: time to start / the whole model's", ours.wall / whole.wall, 2)


def suite(session: Session) -> None:
    sizes = {"schools": schools_size(session), "cohort": cohort_size(session)}
    _compare(session, "NUTS", {name: {"source": name, **size} for name, size in sizes.items()})
    _chunks(session)


def posteriors(session: Session) -> None:
    _efficiency(session, "LowRankNUTS", 400)
    _efficiency(session, "NUTS", 1000)
