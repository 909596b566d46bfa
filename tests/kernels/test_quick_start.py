"""`LowRankNUTS` compiles little, and new objects share its programs without sharing any data."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC

from examples import hierarchical, schools
from numpyro_lowmem import LowMemMCMC, LowRankNUTS
from numpyro_lowmem._kernels.threefry import threefry
from numpyro_lowmem._tracing import compile
from tests.support import KEY, assert_identical

ROWS = 301
SHIFT = np.zeros(1)


def make_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=ROWS)
    return x, seed * x + rng.normal(size=ROWS)


def make_model():
    def model(x, y):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal(SHIFT + slope * x), obs=y)

    return model


def make(model, cls=LowMemMCMC, **settings):
    size = {"num_warmup": 30, "num_samples": 20, "num_chains": 2, "chain_method": "sequential"}
    kernel = LowRankNUTS(model, rank=0, max_tree_depth=4)
    return cls(kernel, progress_bar=False, **size | settings)


def fit(model, *data, **settings):
    mcmc = make(model, **settings)
    mcmc.run(KEY, *data)
    return mcmc.get_samples()["slope"]


def forget_programs():
    compile._shared._programs.clear()


WAYS = {
    "numpy": lambda x, y: fit(make_model(), x, y),
    "jax": lambda x, y: fit(make_model(), *jax.device_put(list(map(np.float32, (x, y))))),
    "closure": lambda x, y: fit(lambda: make_model()(x, y)),
    "vectorized": lambda x, y: fit(make_model(), x, y, chain_method="vectorized"),
    "devices": lambda x, y: fit(make_model(), x, y, chain_method="parallel"),
}


@pytest.mark.full
@pytest.mark.parametrize("way", WAYS)
def test_a_second_fit_compiles_nothing_and_gives_the_draws_of_a_first(way, compilations):
    WAYS[way](*make_data(1))
    assert compilations.count("jit(mapped)" if way == "devices" else "jit(advance)") == 1
    compilations.clear()
    second = WAYS[way](*make_data(2))
    assert not compilations and abs(np.median(second) - 2) < 0.3
    forget_programs()
    assert_identical(second, WAYS[way](*make_data(2)))


@pytest.mark.full
def test_a_second_hierarchical_fit_to_a_store_compiles_nothing(tmp_path, compilations):
    for seed in (0, 1):
        compilations.clear()
        data = schools.ERROR, schools.EFFECT + seed, True
        make(hierarchical.schools, num_warmup=50, store=tmp_path / str(seed)).run(KEY, *data)
    assert not compilations


@pytest.mark.full
def test_a_second_fit_sees_a_changed_global_and_data_changed_in_place(monkeypatch):
    x, y = np.ones(ROWS), make_data(0)[1]
    before = np.median(fit(make_model(), x, y))
    y += 5
    assert np.median(fit(make_model(), x, y)) == pytest.approx(before + 5, abs=0.2)
    monkeypatch.setitem(globals(), "SHIFT", np.full(1, 3.0))
    assert np.median(fit(make_model(), x, y)) == pytest.approx(before + 2, abs=0.2)


def in_a_number(y):
    return lambda: numpyro.sample("slope", dist.Normal(y.mean(), 0.1))


def in_a_jit(y):
    return lambda: numpyro.sample("slope", dist.Normal(jax.jit(lambda: jnp.mean(y))(), 0.1))


def in_a_small_view(y):
    return in_a_jit(y[:10])


def in_a_callback(y):
    def model():
        mean = jax.pure_callback(lambda: np.float32(y.mean()), jax.ShapeDtypeStruct((), "float32"))
        numpyro.sample("slope", dist.Normal(mean, 0.1))

    return model


def made_in_each_trace(y):
    def model():
        with jax.ensure_compile_time_eval():
            copy = jnp.array(y) + 0
        numpyro.sample("slope", dist.Normal(copy.mean(), 0.1))

    return model


def in_a_mask(y):
    is_high = y > 0.5

    def model():
        numpyro.sample("slope", dist.Normal(jnp.where(is_high, 1.0, 0.0).mean(), 0.1))

    return model


@pytest.mark.full
@pytest.mark.parametrize(
    "wrap", [in_a_number, in_a_jit, in_a_small_view, in_a_callback, made_in_each_trace, in_a_mask]
)
def test_data_that_is_no_plain_argument_is_neither_stale_nor_kept_alive(wrap):
    for value in (0, 1):
        y = np.full(ROWS, value, np.float32)
        method = "parallel" if wrap is made_in_each_trace else "sequential"  # pmap traces again
        assert np.median(fit(wrap(y), chain_method=method)) == pytest.approx(value, abs=0.2)
        gone = weakref.ref(y)
        del y
        jax.clear_caches()
        gc.collect()
        assert gone() is None
    assert all(getattr(x, "is_reusable", True) for x in compile._shared._programs.values())


@pytest.mark.full
def test_shared_programs_keep_no_data_and_no_model_alive(no_shared_programs):
    def copies():
        gc.collect()
        return sum(array.shape == (ROWS,) for array in jax.live_arrays())

    before, model, (x, y) = copies(), make_model(), make_data(1)
    x = jnp.asarray(x)
    fit(model, x, y)
    references = list(map(weakref.ref, (model, x, y)))
    del model, x, y
    assert copies() <= before
    assert compile._shared._programs and not any(ref() is not None for ref in references)


@pytest.mark.full
def test_a_separate_warmup_and_its_run_share_one_loop(compilations):
    mcmc = make(make_model())
    mcmc.warmup(KEY, *make_data(1))
    mcmc.run(KEY, *make_data(1))
    assert compilations.count("jit(advance)") == 1


@pytest.mark.full
def test_under_stocks_driver_a_new_kernel_shares_the_start(compilations):
    for seed in (1, 2):
        fit(make_model(), *make_data(seed), cls=MCMC, num_chains=1)
    assert compilations.count("jit(start)") == 1


def test_the_shared_cache_drops_the_least_recently_used(no_shared_programs):
    first = compile.shared_program(0, object)
    second = compile.shared_program(1, object)
    for key in range(2, 100):
        assert compile.shared_program(0, object) is first
        compile.shared_program(key, object)
    assert compile.shared_program(1, object) is not second


@pytest.mark.parametrize("counter", [0, 5, 2**31 - 1])
def test_the_unrolled_generator_gives_jaxs_numbers(counter):
    key = jax.random.PRNGKey(2**31 - 5)
    assert_identical(threefry(key, counter), jax.random.fold_in(key, counter))
