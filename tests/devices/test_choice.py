"""Where a call computes."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_lowmem as lowmem
from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI, options
from numpyro_lowmem._cluster import executors
from numpyro_lowmem._map.mapper import Mapper
from numpyro_lowmem._mcmc.advance import Advance
from numpyro_lowmem._runtime import devices
from tests.processes import CONTEXT
from tests.support import KEY, X, Y, assert_same_run, regression, stop_after, walk

DRAWS = {"beta": np.linspace(0, 1, 60, dtype="f4").reshape(30, 2), "sigma": np.ones(30, "f4")}
needs_two = pytest.mark.skipif(jax.local_device_count() < 2, reason="needs two devices")


@pytest.mark.full_but("parallel")
@pytest.mark.filterwarnings("ignore:There are not enough devices")
@pytest.mark.parametrize("method", ["sequential", jax.vmap, "parallel"])
def test_each_chain_method_gives_stocks_draws_and_resumes(method, accelerator, store):
    settings = {"chain_method": method, "num_chains": 3}
    ours = {**settings, "store": store, "block_size": 7}
    walk(callback=stop_after(3), **ours)
    resumed = walk(if_exists="resume", **ours)
    assert 0 < resumed.timing.steps < 150
    assert resumed.last_state.z["a"].devices() == {accelerator}
    assert_same_run(resumed, walk(MCMC, **settings))


@pytest.mark.full
def test_low_rank_nuts_resumes_its_warmup_on_the_chosen_device(beside, store):
    def run(**settings):
        kernel = lowmem.LowRankNUTS(regression, max_tree_depth=5)
        with options(device=beside):
            mcmc = LowMemMCMC(kernel, num_warmup=40, num_samples=20, progress_bar=False, **settings)
            mcmc.run(KEY, X, Y)
        return mcmc

    run(store=store, block_size=25, callback=stop_after(1))
    resumed = run(store=store, if_exists="resume")
    assert 20 < resumed.timing.steps < 60
    assert resumed.last_state.adapt_state.metric.directions.devices() == {beside}
    assert_same_run(resumed, run())


@pytest.mark.full
def test_a_fit_is_stocks_and_resumes(accelerator, store):
    def svi(cls=LowMemSVI):
        return cls(regression, AutoNormal(regression), numpyro.optim.Adam(0.05), Trace_ELBO())

    svi().fit(KEY, 20, store=store, callback=stop_after(1), callback_every=10)
    resumed = (again := svi()).fit(KEY, 20, store=store, if_exists="resume")
    assert again.timing.steps == 10 and resumed.params["beta_auto_loc"].devices() == {accelerator}
    stock = svi(SVI).run(KEY, 20, progress_bar=False)
    np.testing.assert_allclose(resumed.losses, stock.losses, 1e-4)


@pytest.mark.full
@needs_two
def test_a_chosen_device_takes_all_the_chains_where_each_could_have_one(store):
    last = jax.local_devices()[-1]
    with options(device=last):
        mcmc = walk(chain_method="parallel")
        with pytest.raises(ValueError, match="pmap.*Leave out one"):
            walk(chain_method=jax.pmap)
    assert mcmc.last_state.z["a"].devices() == {last}
    assert_same_run(mcmc, walk(MCMC))

    spread = {"chain_method": "parallel", "store": store, "block_size": 7}
    walk(callback=stop_after(3), **spread)
    with options(device=last), pytest.warns(lowmem.LowMemWarning, match="a device per chain"):
        resumed = walk(if_exists="resume", **spread)
    assert_same_run(resumed, walk(MCMC, chain_method="parallel"))


@pytest.mark.full
@needs_two
def test_data_is_given_to_each_chains_device_once(monkeypatch):
    call, inputs = Advance.__call__, []
    monkeypatch.setattr(Advance, "__call__", lambda *a: inputs.extend(a[3]) or call(*a))
    kernel = HMC(regression, trajectory_length=0.01)
    mcmc = LowMemMCMC(kernel, num_warmup=2, num_samples=3, num_chains=2, jit_model_args=True)
    mcmc.run(KEY, X, Y)
    assert {len(array.devices()) for array in inputs} == {2}
    assert len(set(map(id, inputs))) == 2 < len(inputs)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::numpyro_lowmem.LowMemWarning")  # of Pareto k
@pytest.mark.parametrize("is_passed", [True, False], ids=["passed", "closed over"])
def test_work_goes_where_the_data_is_and_asks_for_the_room_there(is_passed, beside, monkeypatch):
    asked, statistics, data = set(), devices._statistics, jax.device_put((X, Y), beside)
    monkeypatch.setattr(devices, "_statistics", lambda d: asked.add(d) or statistics(d))
    model, args = (regression, data) if is_passed else (lambda: regression(*data), ())
    mcmc = LowMemMCMC(HMC(model, trajectory_length=0.01), num_warmup=2, num_samples=3)
    by_chain = {name: x[None] for name, x in DRAWS.items()}
    for call in (
        lambda: mcmc.run(KEY, *args),
        lambda: BatchedPredictive(model, DRAWS)(KEY, *args),
        lambda: lowmem.log_likelihood(model, DRAWS, *args),
        lambda: lowmem.loo(model, by_chain, model_args=args),
        lambda: LowMemSVI(model, AutoNormal(model), numpyro.optim.Adam(1), Trace_ELBO()).forecast(
            *args
        ),
    ):
        asked.clear()
        call()
        assert asked == {beside}
    assert mcmc.last_state.z["beta"].devices() == {beside}


@pytest.mark.full
def test_a_fit_goes_where_its_batches_are(beside):
    svi = LowMemSVI(regression, AutoNormal(regression), numpyro.optim.Adam(0.05), Trace_ELBO())
    there, here = (
        svi.fit(KEY, 5, batches=data, batch_size=4, progress_bar=False)
        for data in (jax.device_put({"x": X, "y": Y}, beside), {"x": X, "y": Y})
    )
    assert there.params["beta_auto_loc"].devices() == {beside} != here.losses.devices()
    np.testing.assert_allclose(there.losses, here.losses, 1e-5)


@pytest.mark.full
def test_moving_the_data_keeps_its_order_and_the_models_own_objects(beside):
    def model(scales, seen):
        for name, scale in scales.items():
            seen.append(name)
            numpyro.sample(name, dist.Normal(0, scale))

    scales, seen = {name: jax.device_put(1.0, beside) for name in "ba"}, []
    ours = BatchedPredictive(model, num_samples=4)(KEY, scales, seen)
    assert seen[:2] == ["b", "a"]
    stock = Predictive(model, num_samples=4)(KEY, scales, [])
    np.testing.assert_allclose(ours["a"], stock["a"], 1e-5)


@pytest.mark.full
def test_a_program_is_not_reused_for_another_default_device(accelerator, host, monkeypatch):
    places, call = [], Mapper.call
    monkeypatch.setattr(Mapper, "call", lambda *a: places.append(a[1][0].device) or call(*a))
    predictive = BatchedPredictive(lambda: numpyro.sample("x", dist.Normal()), num_samples=2)
    for device in (accelerator, host):
        with jax.default_device(device):
            predictive(KEY)
        assert places[-1] == device


def as_accelerators():
    devices._has_own_memory = lambda device: True
    os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)


@pytest.mark.full
@needs_two
def test_workers_take_an_accelerator_each_and_its_memory_as_needed(store):
    with (
        ProcessPoolExecutor(1, CONTEXT, as_accelerators) as one,
        ProcessPoolExecutor(1, CONTEXT, as_accelerators) as other,
    ):
        runs = [walk(executor=pool, store=store, if_exists="overwrite") for pool in (one, other)]
        assert one.submit(os.getenv, "XLA_PYTHON_CLIENT_PREALLOCATE").result() == "false"
    assert runs[0].timing.device != runs[1].timing.device
    assert_same_run(runs[1], walk(MCMC))


@pytest.mark.full
def test_a_client_leaves_the_memory_to_its_workers_or_says_how(accelerator, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        walk(executor=pool, run=False)
    assert os.environ == {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for used, is_said in ((2**35, False), (0, True)):
        pool_of = {"pool_bytes": 2**35, "bytes_in_use": used}
        monkeypatch.setattr(devices, "_statistics", lambda _, known=pool_of: known)
        executors._report_reserved_memory()
        assert ("holds 32.0 GiB" in capsys.readouterr().err) == is_said


def test_data_that_spans_hosts_is_refused_with_the_cause(monkeypatch):
    """The array only claims to span hosts, as one does under `jax.distributed`."""
    x = jax.device_put(X)
    for name in ("is_fully_addressable", "is_fully_replicated"):
        monkeypatch.setattr(type(x), name, property(lambda array: array is not x))
    with pytest.raises(ValueError, match=r"\(12,\) is spread over several hosts.*executor="):
        LowMemMCMC(HMC(regression), num_warmup=1, num_samples=1).run(KEY, x)
    with pytest.raises(ValueError, match="several hosts"):
        BatchedPredictive(regression, {"sigma": x})(KEY)
