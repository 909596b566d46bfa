"""*cohort* and *schools* by BlackJAX and nutpie, beside ours: memory, time and effective draws.

Both peers get NumPyro's own log density and keep the same sites. They are the `peers` extra.
"""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Result, Session
from .sampling import OURS, STOCK, cohort_size, judge_ess, measure_ess, schools_size


def sample(folder: Path, peer: str, workload: str, people: int = 0, **size: int) -> Iterator[Any]:
    import jax
    from numpyro.infer.util import initialize_model

    from examples import cohort, schools

    importlib.import_module(peer)
    if workload == "cohort":
        model, data, depth = cohort.model, cohort.make_data(people), 2
    else:
        model, data, depth = schools.model, (schools.ERROR, schools.EFFECT), 10
    yield
    found = initialize_model(jax.random.key(0), model, model_args=data)
    run = {"blackjax": _blackjax, "nutpie": _nutpie}[peer]
    start = found.param_info.z
    draws = run(folder, found.potential_fn, found.postprocess_fn, start, depth, **size)
    yield measure_ess(draws, start)


def _blackjax(
    folder: Path,
    potential: Callable[..., Any],
    constrain: Callable[..., Any],
    start: Any,
    depth: int,
    num_chains: int,
    num_warmup: int,
    num_samples: int,
) -> dict[str, Any]:
    """One compiled chain at a time, each copied into a host array that is allocated once."""
    import blackjax
    import jax

    def log_density(position: Any) -> Any:
        return -potential(position)

    @jax.jit
    def chain(key: Any) -> Any:
        warmup_key, key = jax.random.split(key)
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            log_density,
            max_num_doublings=depth,
            adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
        )
        (state, tuned), _ = adaptation.run(warmup_key, start, num_warmup)
        step = blackjax.nuts(log_density, **tuned).step

        def one(state: Any, key: Any) -> Any:
            state, _ = step(key, state)
            return state, constrain(state.position)

        return jax.lax.scan(one, state, jax.random.split(key, num_samples))[1]

    draws: dict[str, Any] = {}
    for number, key in enumerate(jax.random.split(jax.random.key(0), num_chains)):
        for name, values in chain(key).items():
            draws.setdefault(name, np.empty((num_chains, *values.shape), values.dtype))[number] = (
                values
            )
    return draws


def for_nutpie(potential: Callable[..., Any], constrain: Callable[..., Any], start: Any) -> Any:
    """A model that nutpie can sample, with the density in the precision of `start`."""
    import jax
    from jax.flatten_util import ravel_pytree
    from nutpie.compiled_pyfunc import from_pyfunc

    flat, unravel = ravel_pytree(start)

    def flat_density(x: Any) -> Any:
        # Work on the data alone, such as a Cholesky factor, would be repeated at each call.
        with jax.ensure_compile_time_eval():
            return -potential(unravel(x))

    gradient = jax.jit(jax.value_and_grad(flat_density)).lower(flat).compile()
    expand = jax.jit(lambda x: constrain(unravel(x))).lower(flat).compile()
    shapes = expand(flat)

    def log_density(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(x.astype(flat.dtype))
        return float(value), np.asarray(slope, np.float64)

    def sites(x: np.ndarray) -> dict[str, np.ndarray]:
        return {name: np.asarray(v) for name, v in expand(x.astype(flat.dtype)).items()}

    return from_pyfunc(
        flat.size,
        lambda: log_density,
        lambda *_: sites,
        [np.dtype(value.dtype) for value in shapes.values()],
        [value.shape for value in shapes.values()],
        list(shapes),
    )


def _nutpie(
    folder: Path,
    potential: Callable[..., Any],
    constrain: Callable[..., Any],
    start: Any,
    depth: int,
    num_chains: int,
    num_warmup: int,
    num_samples: int,
) -> dict[str, Any]:
    """To its Zarr store, on all cores."""
    import nutpie

    (folder / "nutpie.zarr").mkdir()
    trace = nutpie.sample(
        for_nutpie(potential, constrain, start),
        draws=num_samples,
        tune=num_warmup,
        chains=num_chains,
        seed=0,
        maxdepth=depth,
        save_warmup=False,
        progress_bar=False,
        zarr_store=nutpie.zarr_store.LocalStore(str(folder / "nutpie.zarr")),
    )
    return dict(trace["posterior"].data_vars)


def _compare(
    session: Session, workload: str, drivers: dict[str, dict[str, Any]], **size: int
) -> dict[str, Result]:
    stock = {"stock, defaults": STOCK["stock, defaults"]}
    peers = {name: {"peer": name} for name in ("blackjax", "nutpie") if session.has(name)}
    results = session.measure("sampling:sample", stock | drivers, workload=workload, **size)
    results |= session.measure("peers:sample", peers, workload=workload, **size)
    session.judge_costs(workload, results)
    judge_ess(session, workload, results)
    return results


def _cohort(session: Session) -> None:
    stored = OURS["disk, threads"]
    kernels = {"LowRankNUTS": {}, "LowRankNUTS, rank 8": {"rank": 8}}
    ours = {"memory, threads": OURS["memory, threads"], "disk, threads": stored}
    ours |= {name: {**stored, "low_rank": arguments} for name, arguments in kernels.items()}
    results = _compare(session, "cohort", ours, **cohort_size(session))
    if (nutpie := results.get("nutpie")) is None:
        return
    nuts = results["disk, threads"]
    session.judge("cohort to disk, threads: peak / nutpie", nuts.peak / nutpie.peak, 1)
    session.judge("cohort to disk, threads: time / nutpie", nuts.wall / nutpie.wall, 1)
    for name, target in zip(kernels, (1, None), strict=True):
        own, theirs = (r.extra["median_ess"] / r.wall for r in (results[name], nutpie))
        session.judge(f"cohort, {name}: median ESS/s / nutpie's", own / theirs, at_least=target)
        session.judge(f"cohort, {name}: peak / nutpie's", results[name].peak / nutpie.peak, target)


def _schools(session: Session) -> None:
    threads = OURS["memory, threads"]
    ours = {"memory, threads": threads, "LowRankNUTS": {**threads, "low_rank": {}}}
    results = _compare(session, "schools", ours, **schools_size(session))
    for name in ("memory, threads", "blackjax"):
        if name in results:
            ratio = results["LowRankNUTS"].wall / results[name].wall
            session.judge(f"schools: time of LowRankNUTS / {name}", ratio, 1)


def suite(session: Session) -> None:
    _cohort(session)
    _schools(session)
