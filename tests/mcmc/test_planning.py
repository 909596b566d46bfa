"""Forecasts, refusals, the report of the time, and large constants."""

import gc
import json
import re
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, NUTS

from numpyro_lowmem import LowMemMCMC, StoreError
from numpyro_lowmem._collect import output
from numpyro_lowmem._mcmc import memory
from numpyro_lowmem._mcmc.program import Program
from numpyro_lowmem._memory import estimate
from numpyro_lowmem._runtime import budget, devices, forecast
from numpyro_lowmem._store.location import Location
from numpyro_lowmem._tracing import jaxpr
from numpyro_lowmem._tracing.compile import compile_for
from tests.support import KEY, assert_same_run, regression, stop_after, walk, walk_start


def test_a_forecast_gives_the_bytes_that_the_run_then_stores(store):
    settings = {"size": 20_000, "collect_fields": {"z.a": "float16", "z.b": "moments"}}
    mcmc = walk(run=False, store=store, **settings)
    found = mcmc.forecast(init_params=walk_start(2, 20_000))
    assert not store.exists() and found.fits
    assert (found.sites["a"].nbytes, found.sites["a"].stock_nbytes) == (3_200_000, 6_400_000)
    assert "float16" in str(found) and "moments" in str(found)
    mcmc.run(KEY, init_params=walk_start(2, 20_000))
    assert found.disk_bytes == pytest.approx(Location(store).used_bytes(), rel=0.02)


@pytest.mark.full
def test_a_forecast_changes_no_draw_and_is_flat_in_the_draws_on_disk(tmp_path):
    def sampler(cls, draws=10, **settings):
        return cls(
            HMC(regression), num_warmup=10, num_samples=draws, progress_bar=False, **settings
        )

    ours, stock = sampler(LowMemMCMC), sampler(MCMC)
    with pytest.raises(TypeError, match="Leave out the key"):
        ours.forecast(KEY)
    with pytest.raises(TypeError, match=r"'nonsense'.*as you would call regression\("):
        ours.forecast(nonsense=1)
    assert ours.forecast().disk_bytes == 0
    ours.run(KEY), stock.run(KEY)
    assert_same_run(ours, stock)
    few, many = (sampler(LowMemMCMC, n, store=tmp_path / "a").forecast() for n in (10**7, 10**8))
    assert many.peak_bytes == pytest.approx(few.peak_bytes, rel=0.02)
    assert many.stock_peak_bytes > 8 * few.stock_peak_bytes > 8 * few.peak_bytes


@pytest.mark.full
def test_what_a_forecast_suggests_does_fit(store, monkeypatch):
    def plan(**settings):
        return walk(run=False, num_samples=500, **settings).forecast(
            init_params=walk_start(2, 5000)
        )

    spilled = plan(memory_budget="5MB")
    assert spilled.fits and spilled.where == "a temporary store"
    assert plan(memory_budget=spilled.memory_budget).disk_bytes == 0
    assert plan(memory_budget="5MB", collect_fields=spilled.collect_fields).disk_bytes == 0
    starved = plan(memory_budget=1000)
    least = plan(memory_budget=starved.memory_budget)
    assert not starved.fits and least.fits and least.held_bytes <= starved.memory_budget
    with monkeypatch.context() as patch:
        for module in (output, budget):
            patch.setattr(module, "available_memory", lambda: 5 * 2**20)
        assert "5.0 MiB of memory that is free" in str(plan(memory_budget="1TB"))

    monkeypatch.setattr(Location, "free_bytes", lambda _: 2e6)
    cramped = plan(store=store)
    assert not cramped.fits and cramped.collect_fields == {"z.a": "moments"}
    assert plan(store=store, collect_fields=cramped.collect_fields).fits
    with pytest.raises(StoreError, match="collect_fields={'z.a': 'moments'} would fit"):
        walk(size=5000, num_samples=500, store=store)


@pytest.mark.full
def test_a_deterministic_site_is_offered_for_recomputing_first(store, monkeypatch):
    monkeypatch.setattr(Location, "free_bytes", lambda _: 5e6)
    mcmc = LowMemMCMC(NUTS(regression), num_warmup=1, num_samples=100_000, store=store)
    assert mcmc.forecast().collect_fields == {"z.mu": "recompute"}


def test_a_hopeless_run_is_refused_before_its_store_is_touched(store, monkeypatch):
    walk(store=store)
    for module in (memory, estimate, forecast, devices):
        monkeypatch.setattr(module, "available_memory", lambda: 10**6)
    with pytest.raises(MemoryError, match="(?s)not started.*Does not fit"):
        walk(size=100_000, store=store, if_exists="overwrite")
    assert walk(store=store, if_exists="resume").timing.steps == 0


@pytest.mark.full
def test_a_dense_mass_matrix_that_cannot_fit_is_never_allocated():
    def model():
        numpyro.sample("x", dist.Normal().expand([1_000_000]))

    mcmc = LowMemMCMC(NUTS(model, dense_mass=True), num_warmup=1, num_samples=1)
    assert not mcmc.forecast().fits and "dense_mass=False" in str(mcmc.forecast())
    with pytest.raises(MemoryError, match="TiB.*dense_mass=False"):
        mcmc.run(KEY)


@pytest.mark.full
def test_measuring_a_given_mass_matrix_leaves_it_usable():
    def run(cls):
        given = {("beta",): jax.numpy.array([1.0, 2.0])}
        kernel = HMC(regression, dense_mass=[("beta",)], inverse_mass_matrix=given)
        mcmc = cls(kernel, num_warmup=0, num_samples=3, progress_bar=False)
        mcmc.run(KEY)
        return mcmc

    assert_same_run(run(LowMemMCMC), run(MCMC))


def test_the_timing_counts_the_work_and_its_parts_fit_in_the_call():
    mcmc = LowMemMCMC(
        NUTS(regression),
        num_warmup=0,
        num_samples=20,
        num_chains=3,
        callback=lambda _: time.sleep(0.05),
    )
    assert mcmc.timing is None
    began = time.perf_counter()
    mcmc.run(KEY, extra_fields=("num_steps",))
    elapsed, timing = time.perf_counter() - began, mcmc.timing
    assert (timing.steps, timing.device) == (60, "cpu:0")
    assert timing.gradients == mcmc.get_extra_fields()["num_steps"].sum()
    parts = (timing.setup, timing.compiling, timing.sampling, timing.waiting_on_store)
    assert min(parts) > 0 and timing.callback >= 0.05
    assert sum(parts) + timing.callback <= timing.total <= elapsed
    assert "gradients/s on cpu:0" in str(timing)


def test_the_timing_names_the_time_of_every_trace_of_the_model(monkeypatch):
    """The clock jumps a day at each trace, compilation and callback, far beyond real time."""
    day, jumps, clock = 86_400, [], time.perf_counter

    def slow(function):
        return lambda *args, **kwargs: jumps.append(day) or function(*args, **kwargs)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(jumps))
    monkeypatch.setattr(Program, "compile", slow(Program.compile))
    kernel, callback = NUTS(slow(regression)), slow(lambda _: False)
    mcmc = LowMemMCMC(kernel, num_warmup=0, num_samples=20, callback=callback)
    mcmc.run(KEY)
    timing = mcmc.timing
    assert min(timing.setup, timing.compiling, timing.callback) >= day > timing.other
    assert timing.total >= sum(jumps)


DATA = np.random.default_rng(0).normal(size=(300, 2))


def linear(x=DATA):
    assert isinstance(x, np.ndarray)
    beta = numpyro.sample("beta", dist.Normal().expand([2]))
    mean = numpyro.deterministic("mean", x @ beta)
    numpyro.sample("y", dist.Normal(mean), obs=x.sum(1))


@pytest.fixture
def advances(monkeypatch, no_shared_programs):
    """For each advance that is compiled, the arrays in its code and those that are passed."""
    seen = []

    def note(function, state, block, inputs, counters, **settings):
        text = jax.jit(function).lower(state, block, inputs, counters).as_text()
        held = set(re.findall(r"stablehlo.constant dense.*: tensor<(\w+)>", text))
        seen.append((held, [x.shape for x in inputs]))
        return compile_for(function, state, block, inputs, counters, **settings)

    monkeypatch.setattr("numpyro_lowmem._mcmc.advance.compile_for", note)
    return seen


@pytest.mark.full
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="JAX then passes all arrays in itself")
def test_small_constants_are_compiled_in(advances):
    LowMemMCMC(HMC(linear, trajectory_length=0.1), num_warmup=0, num_samples=1).run(KEY)
    ((held, passed),) = advances
    assert "300x2xf32" in held and not passed


@pytest.mark.full
@pytest.mark.parametrize("chain_method", ["sequential", "vectorized", "parallel"])
def test_large_constants_are_passed_in_once_and_the_model_still_sees_arrays(
    chain_method, advances, monkeypatch
):
    monkeypatch.setattr(jaxpr, "LIFTED_BYTES", DATA.size * 4)
    settings = {"num_warmup": 0, "num_samples": 5, "num_chains": 2, "progress_bar": False}
    ours, stock = (
        cls(
            HMC(linear, step_size=0.02, trajectory_length=0.1),
            chain_method=chain_method,
            **settings,
        )
        for cls in (LowMemMCMC, MCMC)
    )
    ours.run(KEY), stock.run(KEY)
    ((held, passed),) = advances
    assert passed == [DATA.shape] and not {"300x2xf32", "2x300xf32"} & held
    np.testing.assert_allclose(ours.get_samples()["mean"], stock.get_samples()["mean"], atol=1e-3)


@pytest.mark.full
def test_large_data_is_on_the_device_only_between_compiling_and_the_end(monkeypatch):
    def copies():
        return sum(array.shape == DATA.shape for array in jax.live_arrays())

    def compile_and_count(program, rows, compile=Program.compile):
        advance = compile(program, rows)
        seen.append(copies())
        return advance

    gc.collect()
    before, seen = copies(), []
    monkeypatch.setattr(jaxpr, "LIFTED_BYTES", DATA.size * 4)
    monkeypatch.setattr(Program, "compile", compile_and_count)
    mcmc = LowMemMCMC(
        HMC(linear, trajectory_length=0.1),
        num_warmup=0,
        num_samples=5,
        callback=lambda _: seen.append(copies()),
    )
    mcmc.run(KEY)
    assert [count - before for count in (*seen, copies())] == [0, 1, 0]


@pytest.mark.full
def test_init_does_not_run_ahead_of_the_device():
    """Each operation that is queued holds a copy of its NumPy operands."""
    matrix, ready = np.eye(1000, dtype=np.float32), []

    def model():
        mean = (matrix @ (numpyro.sample("x", dist.Normal()) * matrix)).sum()
        numpyro.sample("y", dist.Normal(mean, validate_args=False), obs=0.0)
        value = mean.to_concrete_value() if isinstance(mean, jax.core.Tracer) else mean
        if value is not None:
            ready.append(value.is_ready())

    LowMemMCMC(HMC(model, num_steps=1, trajectory_length=None), num_warmup=0, num_samples=1).run(
        KEY
    )
    assert len(ready) >= 2 and all(ready)


@pytest.mark.full
def test_a_run_resumes_with_the_choice_that_it_began_with(store, advances, monkeypatch):
    def sampler(**settings):
        mcmc = LowMemMCMC(
            HMC(linear, trajectory_length=0.1),
            num_warmup=5,
            num_samples=10,
            block_size=5,
            **settings,
        )
        mcmc.run(KEY)
        return mcmc

    with monkeypatch.context() as patch:
        patch.setattr(jaxpr, "LIFTED_BYTES", 2000)
        whole = sampler()
        sampler(store=store, callback=stop_after(2))
    manifest = json.loads((store / ".lowmem/draws/manifest.json").read_text())
    resumed = sampler(store=store, if_exists="resume")
    assert manifest["info"]["lifted_bytes"] == 2000 and advances[-1][1] == [DATA.shape]
    assert_same_run(resumed, whole)
