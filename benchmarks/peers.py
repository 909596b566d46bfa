"""The same model through BlackJAX and nutpie, for memory and effective draws per second.

Both get NumPyro's own log density and keep the same sites. They are the `peers` extra.
"""

import importlib.util
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .child import peak_rss

# Of a large site, this many elements count towards the effective sample size.
_ELEMENTS = 100


def installed() -> dict[str, dict[str, Any]]:
    found = [name for name in ("blackjax", "nutpie") if importlib.util.find_spec(name)]
    if len(found) < 2:
        print("  Some peers are not run: pip install '.[peers]'")
    return {name: {"peer": name} for name in found}


def efficiency(draws: dict[str, Any], latents: Any) -> dict[str, float]:
    """The least and the median effective sample size of the latents, and the cost of finding it."""
    from numpyro.diagnostics import effective_sample_size

    began, peak = time.perf_counter(), peak_rss()
    parts = (
        draws[name][:, :, :_ELEMENTS] if draws[name].ndim > 2 else draws[name] for name in latents
    )
    sizes = np.concatenate([np.ravel(effective_sample_size(np.asarray(x))) for x in parts])
    return {
        "least_ess": float(np.nanmin(sizes)),
        "median_ess": float(np.nanmedian(sizes)),
        "untimed_s": time.perf_counter() - began,
        "peak_until_then": peak,
    }


def sample(
    folder: Path, peer: str, workload: str, people: int = 0, depth: int = 2, **size: int
) -> Iterator[Any]:
    import jax
    from numpyro.infer.util import initialize_model

    from examples import cohort, schools

    importlib.import_module(peer)
    if workload == "cohort":
        model, data = cohort.model, cohort.make_data(people)
    else:
        model, data, depth = schools.model, (schools.ERROR, schools.EFFECT), 10
    yield
    found = initialize_model(jax.random.key(0), model, model_args=data)
    run = {"blackjax": _blackjax, "nutpie": _nutpie}[peer]
    start = found.param_info.z
    draws = run(folder, found.potential_fn, found.postprocess_fn, start, depth, **size)
    yield efficiency(draws, start)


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
