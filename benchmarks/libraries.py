"""The peak of an unedited PyMC script, with and without `install()`."""

import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .child import peak_rss
from .harness import Session


def sample(folder: Path, way: str, size: int) -> Iterator[Any]:
    import pymc
    import pymc.sampling.jax

    import numpyro_lowmem

    if way != "stock":
        numpyro_lowmem.install(store=folder / "runs" if way == "store" else None)
    y = np.random.default_rng(0).normal(size=size)
    yield
    with pymc.Model():
        pymc.Normal("y", pymc.Normal("effect", shape=size), pymc.HalfNormal("noise"), observed=y)
        tree = pymc.sample(
            1000,
            tune=50,
            chains=2,
            nuts_sampler="numpyro",
            nuts={"max_tree_depth": 3},
            random_seed=0,
            progressbar=False,
            compute_convergence_checks=False,
        )
    # Stock's draws are spread over devices, so this check would copy them.
    peak, began = peak_rss(), time.perf_counter()
    total = float(tree.posterior["effect"].values.sum())
    yield {"total": total, "peak_until_then": peak, "untimed_s": time.perf_counter() - began}


def suite(session: Session) -> None:
    if importlib.util.find_spec("pymc") is None:
        print("  left out: pip install pymc")
        return
    ways = {way: {"way": way} for way in ("stock", "memory", "store")}
    # The first run fills PyTensor's cache of compiled code.
    session.measure("libraries:sample", {"first": ways["stock"]}, size=2)
    for size in (session.size(7_500, 100), session.size(15_000, 200)):
        named = {f"{way}, {size}": settings for way, settings in ways.items()}
        stock, *ours = session.measure("libraries:sample", named, size=size).values()
        for way, found in zip(("in memory", "with a store"), ours, strict=True):
            if found.extra != stock.extra:
                raise RuntimeError(f"The draws {way} are not stock's.")
            session.judge(f"{size} effects {way}: peak / stock's", found.peak / stock.peak, 1)
            session.judge(f"{size} effects {way}: time / stock's", found.wall / stock.wall, 1.15)
