"""Unedited PyMC models: a script under `install()`, and *crowd*'s softmax in chunks."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .child import peak_rss
from .harness import MiB, Session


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


def _script(session: Session) -> None:
    ways = {way: {"way": way} for way in ("stock", "memory", "store")}
    # The first run fills PyTensor's cache of compiled code.
    session.measure("libraries:sample", {"first": ways["stock"]}, size=2)
    for size in (session.size(7_500, 100), session.size(15_000, 200)):
        named = {f"{way}, {size}": settings for way, settings in ways.items()}
        stock, *ours = session.measure("libraries:sample", named, size=size).values()
        session.judge(f"{size} effects: stock's peak, MiB", stock.peak)
        for way, found in zip(("in memory", "with a store"), ours, strict=True):
            if found.extra != stock.extra:
                raise RuntimeError(f"The draws {way} are not stock's.")
            session.judge(f"{size} effects {way}: peak / stock's", found.peak / stock.peak, 1)
            session.judge(f"{size} effects {way}: time / stock's", found.wall / stock.wall, 1.15)


def softmax_in_pymc(folder: Path, rows: int) -> Iterator[Any]:
    """XLA's count of the temporaries of a value and gradient, as a step has them."""
    import jax
    import pymc
    from pymc.sampling.jax import get_jaxified_logp

    from examples import crowd
    from numpyro_lowmem import chunked
    from numpyro_lowmem._chunked.chunking import Chunking

    x, y = crowd.make_data(rows)
    with pymc.Model() as model:
        weights = pymc.Normal("weights", shape=(crowd.FEATURES, crowd.CLASSES))
        pymc.Categorical("y", logit_p=x @ weights, observed=y)
    potential = get_jaxified_logp(model)
    point = [np.random.default_rng(0).normal(0, 0.1, (crowd.FEATURES, crowd.CLASSES))]
    yield
    ours = chunked(potential)
    ways = {
        "stock": jax.value_and_grad(potential),
        "under_stock": jax.value_and_grad(ours),
        "ours": Chunking.of(ours).cut(jax.value_and_grad(ours)),
    }
    compiled = {way: jax.jit(each).lower(point).compile() for way, each in ways.items()}
    values = {way: float(each(point)[0]) for way, each in compiled.items()}
    if not np.allclose(list(values.values()), values["stock"], rtol=1e-9):
        raise RuntimeError(f"The log densities differ: {values}")
    yield {way: x.memory_analysis().temp_size_in_bytes / MiB for way, x in compiled.items()}


def _softmax(session: Session) -> None:
    rows = {"rows": session.size(1_000_000, 20_000)}
    (found,) = session.measure("libraries:softmax_in_pymc", {"softmax": rows}).values()
    session.judge("PyMC's softmax: stock's temporaries, MiB", found.extra["stock"])
    for way, whose in {"ours": "our drivers", "under_stock": "stock's"}.items():
        ratio = found.extra[way] / found.extra["stock"]
        session.judge(f"PyMC's softmax, chunked under {whose}: temporaries / stock's", ratio, 1 / 8)


def suite(session: Session) -> None:
    if session.has("pymc"):
        _script(session)
        _softmax(session)
