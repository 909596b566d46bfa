"""Chunks with no edit: *survey*, whose rows repeat, and *crowd*'s softmax as PyMC writes it."""

import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .harness import MiB, Session


def survey_run(folder: Path, rows: int, draws: int) -> Iterator[Any]:
    """`LowRankNUTS` on the rows, and stock on counts of them, in float64, as the reference."""
    import jax
    import numpyro
    from numpyro.diagnostics import effective_sample_size
    from numpyro.infer import MCMC, NUTS
    from numpyro.infer.util import initialize_model

    from examples import survey
    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    def counted(cells: Any) -> None:
        answers = numpyro.distributions.Binomial(
            cells["size"].values, logits=survey.logits_of(cells)
        )
        numpyro.sample("answer", answers, obs=cells["sum"].values)

    frame, key = survey.make_data(rows), jax.random.key(0)
    size = {"num_warmup": 500, "num_samples": draws, "num_chains": 2, "progress_bar": False}
    yield
    ours = LowMemMCMC(LowRankNUTS(survey.model), chain_method="sequential", **size)
    ours.run(key, frame)
    wall, cpu = time.perf_counter(), time.process_time()

    start, potential, *_ = initialize_model(key, survey.model, model_args=(frame,))
    gradient, times = jax.jit(jax.value_and_grad(potential)), []
    for _ in range(16):
        began = time.perf_counter()
        jax.block_until_ready(gradient(start.z))
        times.append(time.perf_counter() - began)

    cells = frame.groupby([*survey.LEVELS, "sex"], observed=True).answer.agg(["sum", "size"])
    with jax.enable_x64(True):
        stock = MCMC(NUTS(counted, dense_mass=True), chain_method="sequential", **size)
        stock.run(key, cells.reset_index())
    worst = 0.0
    for name, reference in stock.get_samples(True).items():
        both = [np.asarray(x, float) for x in (ours.get_samples(True)[name], reference)]
        error = np.sqrt(sum(x.var((0, 1)) / effective_sample_size(x) for x in both))
        worst = max(worst, np.max(np.abs(both[0].mean((0, 1)) - both[1].mean((0, 1))) / error))
    yield {
        "ours_ms": 1e3 * ours.timing.sampling / ours.timing.gradients,
        "stock_ms": 1e3 * float(np.median(times)),
        "worst": float(worst),
        "untimed_s": time.perf_counter() - wall,
        "untimed_cpu_s": time.process_time() - cpu,
    }


def survey(session: Session) -> None:
    size = {"rows": session.size(1_000_000, 50_000), "draws": session.size(1000, 200)}
    (ours,) = session.measure("unedited:survey_run", {"LowRankNUTS": size}).values()
    ratio = ours.extra["ours_ms"] / ours.extra["stock_ms"]
    session.judge("survey: a leapfrog step's time / that of stock's gradient", ratio, 1 / 30)
    session.judge("survey: worst mean, in Monte Carlo standard errors", ours.extra["worst"], 4)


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


def pymc_softmax(session: Session) -> None:
    if importlib.util.find_spec("pymc") is None:
        print("  left out: pip install pymc")
        return
    rows = {"rows": session.size(1_000_000, 20_000)}
    (found,) = session.measure("unedited:softmax_in_pymc", {"softmax": rows}).values()
    for way, whose in {"ours": "our drivers", "under_stock": "stock's"}.items():
        ratio = found.extra[way] / found.extra["stock"]
        session.judge(f"PyMC's softmax, chunked under {whose}: temporaries / stock's", ratio, 1 / 8)
