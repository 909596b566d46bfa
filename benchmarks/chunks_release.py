"""Chunked models beside those of the last release, and the time before their first gradient."""

import importlib
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .chunks import stepper, times_a_row
from .harness import ROOT, Session
from .release import unpack_release

_ROWS = {"crowd": ("x", "y"), "ledger": ("x", "group", "y")}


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


def suite(session: Session) -> None:
    release = unpack_release(session)
    for workload, rows in {"crowd": 1_000_000, "ledger": 4_000_000}.items():
        size = {"workload": workload, "rows": session.size(rows, rows // 50)}
        contender = {workload: {"release": release}}
        (timed,) = session.measure("chunks_release:gradients", contender, **size).values()
        for way in ("ours", "stock"):
            what = f"{workload}, under {'our driver' if way == 'ours' else 'stock'}"
            for clock in ("cpu", "wall"):
                ratio = timed.extra[f"{way}_{clock}"] / timed.extra[f"release_{clock}"]
                session.judge(f"{what}: a gradient's {clock} time / the release's", ratio, 1.1)
            sides = {
                f"{what}, now": {"package": str(ROOT), "way": way},
                f"{what}, the release": {"package": release, "way": way},
            }
            now, was = session.measure("chunks_release:few_steps", sides, **size).values()
            session.judge(f"{what}: peak / the release's", now.peak / was.peak, 1.1)
            # With so few rows, the time is that of tracing and compiling.
            few = {"package": str(ROOT), "workload": workload, "rows": 20_000}
            sides = {f"{what}, {kind}": {"way": f"{way} {kind}"} for kind in ("chunked", "whole")}
            ours, whole = session.measure("chunks_release:few_steps", sides, **few).values()
            session.judge(f"{what}: time to start / the whole model's", ours.wall / whole.wall, 2)
