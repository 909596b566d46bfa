"""An accelerator's memory: counting it, staying within it, and running out of it."""

import math
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI, options
from numpyro_lowmem._map import map_draws
from numpyro_lowmem._map.mapper import Mapper
from numpyro_lowmem._runtime import devices
from numpyro_lowmem._tracing import compile, hashing
from tests import processes
from tests.support import KEY, assert_same_run, regression, stop_after, walk, walk_start
from tools.stand_in import squeezed, standing_in

MiB = 2**20


def total(x):
    numpyro.sample("mean", dist.Normal(x.mean()))


@pytest.mark.full
def test_data_on_the_device_is_counted_once():
    mcmc = LowMemMCMC(HMC(total), num_warmup=1, num_samples=1, jit_model_args=True)
    with standing_in(6 * MiB) as device:
        data = np.ones(MiB, "f4")
        to_copy = mcmc.forecast(data)
        there = mcmc.forecast(jax.device_put(data, device))
    assert to_copy.fits and there.fits
    assert to_copy.device_bytes - there.device_bytes == data.nbytes
    with standing_in(3 * MiB):
        assert "the device's memory" in mcmc.forecast(data).problems[0]


@pytest.mark.full
@pytest.mark.skipif(jax.local_device_count() < 2, reason="needs two devices")
def test_chains_with_a_device_each_are_not_held_against_one(monkeypatch):
    monkeypatch.setattr(devices, "_has_own_memory", lambda _: True)
    spread, together = (
        walk(chain_method=method, run=False).forecast(init_params=walk_start(2, 5000)).device_bytes
        for method in ("parallel", jax.vmap)
    )
    assert 0.4 < spread / together < 0.6


@pytest.mark.full
def test_an_accelerator_without_statistics_is_not_taken_for_the_host(monkeypatch):
    monkeypatch.setattr(devices, "available_memory", lambda: 0)
    with standing_in(None):
        found = walk(run=False).forecast(init_params=walk_start(2, 5000))
        assert found.fits and found.step_bytes < 30_000 < found.device_bytes
        assert_same_run(walk(), walk(MCMC))
    with standing_in(1), pytest.raises(MemoryError, match="the device's memory"):
        walk()


def wasteful(length):
    """No compiler can fuse away what a loop of unknown length carries. For an H100 as for a CPU,
    XLA sets aside two rows for each draw."""
    z = numpyro.sample("z", dist.Normal())
    row = jax.lax.fori_loop(0, 1 + (z > 100), lambda _, row: row[::-1] + z, jnp.full(length, z))
    numpyro.deterministic("last", row.max())


def run_out_after_the_first_call():
    with standing_in() as device, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        predictive = BatchedPredictive(wasteful, num_samples=4, batch_size=4, parallel=True)
        whole, need = predictive(KEY, 2**24), predictive.forecast(2**24).device_bytes
        assert need > 4 * 4 * 2**24
        with squeezed(device, need * 4 // 5):
            halved = predictive(KEY, 2**24)
    np.testing.assert_allclose(halved["last"], whole["last"], 1e-3)
    print(*(warning.message for warning in caught))


@pytest.mark.full
def test_a_batch_is_halved_when_an_allocation_really_fails():
    assert "ran out of memory on 4 draws; going on with 2" in processes.run(
        run_out_after_the_first_call
    )


@pytest.mark.full_but("False")
@pytest.mark.parametrize("has_cpu", [True, False])
def test_the_cpu_is_advised_only_where_there_is_one(has_cpu, monkeypatch):
    def full(*_):
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")

    monkeypatch.setattr(Mapper, "call", full)
    with standing_in(has_cpu=has_cpu), pytest.raises(MemoryError, match="a single draw") as caught:
        BatchedPredictive(wasteful, num_samples=2, batch_size=1)(KEY, 3)
    assert ('device="cpu"' in str(caught.value)) == has_cpu


@pytest.mark.full
def test_a_compiler_that_runs_out_is_explained_by_every_driver(accelerator, store, monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Autotuning failed: out of memory.")

    svi = LowMemSVI(regression, AutoNormal(regression), numpyro.optim.Adam(0.1), Trace_ELBO())
    walk(store=store, block_size=7, callback=stop_after(3))
    compile._shared._programs.clear()
    monkeypatch.setattr(jax.stages.Lowered, "compile", full)
    for call in (walk, lambda: walk(store=store, if_exists="resume"), lambda: svi.fit(KEY, 2)):
        with pytest.raises(MemoryError, match="Autotuning failed.*autotune_level=0"):
            call()
    for found in (walk(run=False).forecast(init_params=walk_start()), svi.forecast()):
        assert "Autotuning failed" in found.problems[0]
    with options(check_memory=False), pytest.raises(jax.errors.JaxRuntimeError):
        walk()


@pytest.mark.full
def test_the_next_batch_is_computed_while_one_is_copied(accelerator, monkeypatch):
    calls, second, call, to_host = [], threading.Event(), Mapper.call, map_draws.to_host

    def counted(*arguments):
        calls.append(arguments[3])
        if np.count_nonzero(calls) > 1:
            second.set()
        return call(*arguments)

    monkeypatch.setattr(Mapper, "call", counted)
    monkeypatch.setattr(Mapper, "fit", lambda self, *_: self._compile(2))  # less than a block
    monkeypatch.setattr(map_draws, "to_host", lambda x: to_host(x) if second.wait(20) else None)
    ours = BatchedPredictive(wasteful, num_samples=6)(KEY, 3)
    np.testing.assert_allclose(ours["z"], Predictive(wasteful, num_samples=6)(KEY, 3)["z"], 1e-5)


@pytest.mark.full_but("shape1")
@pytest.mark.parametrize("shape", [(), (7,), (700, 30), (0, 3)])
def test_hashing_reads_pieces_and_leaves_no_copy_on_the_host(shape, accelerator, monkeypatch):
    values = np.arange(math.prod(shape), dtype="f4").reshape(shape)
    data, expected = jax.device_put(values, accelerator), hashing.array_digest(values)
    read, pieces = [], hashing.iter_host_rows

    def watched(array, _):
        for piece in pieces(array, 10_000):
            read.append(piece.base.nbytes if isinstance(piece.base, np.ndarray) else piece.nbytes)
            yield piece

    monkeypatch.setattr(hashing, "iter_host_rows", watched)
    assert hashing.array_digest(data) == expected
    assert max(read) <= 10_000 and data._npy_value is None
