"""Results are on the host, and stay there."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import HMC, MCMC

import numpyro_lowmem as lowmem
from numpyro_lowmem import BatchedPredictive, DrawArray, LowMemMCMC, open_run, options
from numpyro_lowmem._map.mapper import Mapper
from tests.support import KEY, X, Y, assert_identical, regression, walk
from tools.stand_in import standing_in, transfers

DRAWS = {"beta": np.linspace(0, 1, 48, dtype="f4").reshape(24, 2), "sigma": np.ones(24, "f4")}


def collected():
    with lowmem.SampleCollector(24) as collector:
        collector.append({"x": jnp.ones((24, 12))})
    return collector.get_samples()["x"]


def likelihood(*batch):
    draws = {name: x.reshape(*batch, *x.shape[1:]) for name, x in DRAWS.items()}
    return lowmem.log_likelihood(regression, draws, batch_ndims=len(batch))["y"]


RESULTS = {
    "draws": lambda: walk().get_samples()["a"],
    "draws by chain": lambda: walk().get_samples(group_by_chain=True)["a"],
    "predictions": lambda: BatchedPredictive(regression, DRAWS)(KEY, X, None)["y"],
    "predictions on the CPU": lambda: BatchedPredictive(regression, DRAWS, device="cpu")(
        KEY, X, None
    )["y"],
    "log-likelihood": lambda: likelihood(24),
    "three batch axes": lambda: likelihood(2, 3, 4),
    "a collector's": collected,
}


@pytest.mark.full_but("a collector's")
@pytest.mark.parametrize("kind", RESULTS)
def test_a_large_result_is_reduced_on_the_host_and_combines_with_any_array(
    kind, accelerator, host, small_is_large
):
    result = RESULTS[kind]()
    values = np.asarray(result)
    with transfers() as moved:
        found = [result.mean(0), result[0], (result > 0).sum(), np.exp(result).max(), result.T[1]]
    assert not moved and not any(isinstance(x, jax.Array) for x in found)
    np.testing.assert_allclose(found[0], values.mean(0), 1e-5, 1e-6)
    for device in (host, accelerator):
        two = jax.device_put(np.float32(2), device)
        assert (two * result).devices() == {device}
        assert_identical([two * result, result * two], [2 * values] * 2)
    assert not result.block_until_ready().at[0].set(0)[0].any()


@pytest.mark.full
def test_the_guard_sees_a_jax_array_on_the_host_go_to_the_accelerator(accelerator, host):
    small = walk().get_samples()["a"]
    with transfers() as moved:
        mean = small.mean(0)
    assert (small.devices(), mean.devices()) == ({host}, {accelerator})
    assert max(moved) == small.nbytes


@pytest.mark.full
def test_the_kind_of_array_follows_the_default_device(accelerator, host, small_is_large):
    mcmc = walk()
    assert isinstance(mcmc.get_samples()["a"], DrawArray)
    with jax.default_device(host):
        assert mcmc.get_samples()["a"].devices() == {host}
    assert_identical(pickle.loads(pickle.dumps(mcmc)).get_samples(), mcmc.get_samples())
    mcmc.transfer_states_to_host()
    assert type(mcmc.get_samples()["a"]) is np.ndarray


@pytest.mark.full
def test_draws_in_memory_need_no_more_of_it_to_be_read_whole(accelerator, monkeypatch):
    monkeypatch.setattr("numpyro_lowmem._store.host.LOADED_SITE_BYTES", 2**20)
    mcmc = walk(size=5000)
    monkeypatch.setattr("numpyro_lowmem._runtime.budget.available_memory", lambda: 1000)
    assert np.shares_memory(mcmc.to_numpy()["a"], np.asarray(mcmc.get_samples()["a"]))


@pytest.mark.full
def test_without_a_cpu_backend_draws_are_read_only(store):
    with standing_in(has_cpu=False):
        mcmc = walk(store=store)
        for run in (walk(), mcmc, open_run(store)):
            with pytest.raises(ValueError, match="read-only"):
                run.get_samples()["a"][0] = 0
        assert_identical(mcmc.get_samples(), walk(MCMC).get_samples())


@pytest.mark.full
def test_computed_sites_follow_the_device_option(accelerator, host, store, monkeypatch):
    pytest.importorskip("xarray")
    places, call = [], Mapper.call

    def watched(*arguments):
        block = call(*arguments)
        places.extend(block[0].devices())
        return block

    def where(read):
        places.clear()
        values = np.asarray(read())
        (place,) = set(places)
        return place, values

    monkeypatch.setattr(Mapper, "call", watched)
    data = jax.device_put((X, Y), accelerator)
    settings = {"num_warmup": 2, "num_samples": 6, "collect_fields": {"z.mu": "recompute"}}
    with options(device="cpu"):
        mcmc = LowMemMCMC(HMC(regression, trajectory_length=0.01), store=store, **settings)
        mcmc.run(KEY, *data)
        remembering = open_run(store, model=regression, model_args=data)
    plain = open_run(store, model=regression, model_args=data)
    for read in (
        lambda run: run.get_samples()["mu"],
        lambda run: run.to_datatree(log_likelihood=True).log_likelihood["y"].values,
    ):
        place, expected = where(lambda read=read: read(plain))
        assert place == accelerator
        with options(device="cpu"):
            found = [where(lambda read=read: read(plain))]
        found += [where(lambda read=read, run=run: read(run)) for run in (mcmc, remembering)]
        for place, values in found:
            assert place == host
            np.testing.assert_allclose(values, expected, 1e-5, 1e-6)
