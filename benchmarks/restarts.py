"""How soon a resumed run draws again, with and without JAX's compilation cache."""

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .harness import Session
from .sampling import cohort_size

_DRAWS_BEFORE = 100


def run(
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


def suite(session: Session) -> None:
    sizes = {
        "schools": {"people": 0, "num_chains": 4, "num_warmup": 1000, "num_samples": 10_000},
        "cohort": cohort_size(session),
    }
    for workload, size in sizes.items():
        store, copy, cache = (str(session.scratch / f"{workload}-{part}") for part in "abc")
        first = {f"{workload}, begun": {"store": store, "cache": cache}}
        session.measure("restarts:run", first, workload=workload, **size)
        shutil.copytree(store, copy)
        resumed = {
            f"{workload}, cold": {"store": copy, "cache": None},
            f"{workload}, cached": {"store": store, "cache": cache},
        }
        cold, cached = session.measure("restarts:run", resumed, workload=workload, **size).values()
        ratio = cached.extra["first_s"] / cold.extra["first_s"]
        session.judge(f"{workload}, resumed: time to a new draw, with the cache / cold", ratio, 0.5)
