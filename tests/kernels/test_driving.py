"""`LowRankNUTS` under both drivers: chains, resuming, and where warmup's buffers go."""

import functools
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

from benchmarks import faults
from numpyro_lowmem import LowMemMCMC, LowRankNUTS, ResumeError, open_run
from numpyro_lowmem._mcmc.scheduler import Lane
from tests.support import (
    KEY,
    X,
    Y,
    assert_identical,
    assert_names_lasting_modules,
    assert_same_run,
    regression,
    stop_after,
)

FIELDS = ("accept_prob", "adapt_state.step_size", "energy", "num_steps", "potential_energy")
SIZE = {"num_warmup": 40, "num_samples": 20, "num_chains": 2, "progress_bar": False}


def make(cls=LowMemMCMC, kernel=None, **settings):
    settings = {**SIZE, "chain_method": "sequential", **settings}
    return cls(kernel or LowRankNUTS(regression, max_tree_depth=5), **settings)


def run(*args, **settings):
    mcmc = make(*args, **settings)
    mcmc.run(KEY, X, Y, extra_fields=FIELDS)
    return mcmc


@functools.cache
def whole():
    return run()


def wide(latents):
    numpyro.sample("x", dist.Normal().expand([latents]))


@pytest.mark.full_but("sequential")
@pytest.mark.parametrize(
    "method",
    ["sequential", "vectorized", "parallel", pytest.param(jax.vmap, marks=pytest.mark.slow)],
)
def test_both_drivers_give_the_same_draws(method):
    ours, stock = run(chain_method=method), run(MCMC, chain_method=method)
    assert stock.last_state.warmup is not None and ours.last_state.warmup is None
    assert_identical(ours.last_state.rng_key, stock.last_state.rng_key)
    assert_identical(*(x.get_extra_fields(True)["num_steps"] for x in (ours, stock)))
    # Stock's loop is another program, and XLA may round it otherwise.
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, strict=True)
    if method == "parallel":
        # Under pmap it may do so in warmup too, where a last bit grows to 0.0003 in 40 steps.
        close = functools.partial(close, rtol=1e-3, atol=1e-3)
        jax.tree.map(close, ours.last_state.adapt_state, stock.last_state.adapt_state)
    else:
        assert_identical(ours.last_state.adapt_state, stock.last_state.adapt_state)
    jax.tree.map(close, *((x.get_samples(True), x.get_extra_fields(True)) for x in (ours, stock)))
    first, second = ours.get_samples(True)["sigma"]
    assert len(set(first.tolist()) - set(second.tolist())) > 10


@pytest.mark.full
def test_more_chains_do_not_run_the_model_more_often():
    # NumPyro checks a constant covariance in every run, which can take seconds.
    def runs(chains):
        calls = []
        kernel = LowRankNUTS(lambda: (calls.append(None), wide(2)), rank=0)
        make(num_chains=chains, kernel=kernel).run(KEY)
        return len(calls)

    assert runs(2) == runs(4) <= 10


@pytest.mark.full
def test_a_subclass_starts_each_chain_with_its_own_init():
    class Late(LowRankNUTS):
        def init(self, *args, **kwargs):
            state = super().init(*args, **kwargs)
            return state._replace(i=state.i + 1000)

    mcmc = make(kernel=Late(wide), num_warmup=0)
    mcmc.run(KEY, 2)
    assert mcmc.last_state.i.tolist() == [1000 + mcmc.num_samples] * 2


@pytest.mark.full
def test_the_start_is_compiled_once_and_a_second_run_compiles_nothing(compilations):
    mcmc = make(num_chains=3, kernel=LowRankNUTS(regression, max_tree_depth=5))
    mcmc.run(KEY, X, Y)
    assert compilations.count("jit(start)") == 1 and len(compilations) < 15
    compilations.clear()
    mcmc.run(jax.random.key(1), X, Y)
    assert not {"jit(start)", "jit(advance)"} & set(compilations)


@pytest.mark.full
def test_no_decomposition_is_batched_as_two_of_those_at_once_can_deadlock():
    kernel = LowRankNUTS(wide)
    states = kernel.init(jax.random.split(KEY, 3), 50, None, (70,))
    text = jax.jit(lambda states: kernel.sample(states, (70,))).lower(states).as_text()
    matrices = re.findall(r"@lapack_.*? : \(tensor<([\dx]+)xf32>", text)
    assert len(matrices) > 5 and {shape.count("x") for shape in matrices} == {1}


@pytest.mark.full
def test_a_changed_global_is_seen_by_the_next_start():
    centre = [0.0]
    kernel = LowRankNUTS(lambda: numpyro.sample("x", dist.Normal(centre[0])))
    before = kernel.init(KEY, 50)
    centre[0] = 10.0
    assert kernel.init(KEY, 50).z_grad["x"] == pytest.approx(before.z_grad["x"] - 10)


@pytest.mark.full
def test_a_run_resumes_from_every_pause_and_only_warmup_has_buffers(store, monkeypatch):
    def checkpoint():
        return sum(file.stat().st_size for file in store.rglob("commit-*"))

    carried, sizes, usual = {}, {}, Lane.record

    def spy(self, state, info, seconds):
        carried.setdefault(info.step < 40, set()).add(state.warmup is not None)
        usual(self, state, info, seconds)

    monkeypatch.setattr(Lane, "record", spy)
    kernel = LowRankNUTS(regression, max_tree_depth=5)
    for calls in (1, 2, 2, 2):
        mcmc = run(
            kernel=kernel,
            store=store,
            if_exists="resume",
            block_size=13,
            callback=stop_after(calls),
        )
        sizes[int(mcmc.last_state.i[0])] = checkpoint()
    assert list(sizes) == [13, 26, 39, 40] and sizes[40] < sizes[39] / 2
    assert_same_run(run(store=store, if_exists="resume"), whole())
    assert carried == {True: {True}, False: {False}}
    with pytest.raises(ResumeError, match="rank"):
        run(
            kernel=LowRankNUTS(regression, rank=1, max_tree_depth=5),
            store=store,
            if_exists="resume",
        )


@pytest.mark.full
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    setup = faults.Setup("sequential", low_rank=True)
    assert faults.campaign(tmp_path, setup, kills=2, seed=1).total() == 2


@pytest.mark.full
def test_workers_give_the_same_draws(store):
    with ThreadPoolExecutor(2) as pool:
        assert_same_run(run(executor=pool, store=store), whole())


@pytest.mark.full
def test_a_separate_warmup_goes_on_after_pickling_and_from_its_middle():
    mcmc = make()
    mcmc.warmup(KEY, X, Y)
    assert mcmc.post_warmup_state.warmup is None
    raw = pickle.dumps(mcmc)
    assert_names_lasting_modules(raw)
    mcmc = pickle.loads(raw)
    mcmc.run(mcmc.post_warmup_state.rng_key, X, Y, extra_fields=FIELDS)
    assert_same_run(mcmc, whole())

    rest = make(num_samples=47)
    rest.post_warmup_state = run(block_size=13, callback=stop_after(1)).last_state
    rest.run(rest.post_warmup_state.rng_key, X, Y)
    assert_identical(rest.last_state, whole().last_state)


@pytest.mark.full
def test_arviz_finds_the_statistics(store):
    import arviz

    make(store=store).run(KEY, X, Y)
    stats = open_run(store).to_datatree().sample_stats
    assert {"diverging", "energy", "step_size", "reached_max_tree_depth"} <= set(stats)
    assert arviz.from_numpyro(whole()).posterior["beta"].shape == (2, 20, 2)


@pytest.mark.full
def test_a_forecast_counts_the_window_and_names_the_rank():
    def forecast(rank, latents=100_000):
        return make(kernel=LowRankNUTS(wide, rank=rank, max_tree_depth=2)).forecast(latents)

    vectors = (forecast(8).step_bytes - forecast(0).step_bytes) / (4 * 100_000)
    assert 3 * 56 < vectors < 8 * 56  # the directions, and a window of 24 draws and gradients
    hopeless = forecast(5000, 10_000_000)
    assert not hopeless.fits and "pass a lower rank" in str(hopeless)


@pytest.mark.full
def test_a_dense_mass_matrix_that_cannot_fit_is_told_of_it():
    with pytest.raises(MemoryError, match="use numpyro_lowmem.LowRankNUTS"):
        make(kernel=NUTS(wide, dense_mass=True)).run(KEY, 1_000_000)
