"""Under `options(store=...)`, a script's own pickles and copies hold its draws, as under stock."""

import copy
import io
import pickle
import shutil
import tracemalloc

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import MCMC

from numpyro_lowmem import BatchedPredictive, DrawArray, open_run, options
from numpyro_lowmem._arrays.draw_array import PickledArray
from numpyro_lowmem._arrays.sources import MemorySource
from numpyro_lowmem._cluster.executors import pickle_work
from numpyro_lowmem._store import host
from tests.support import KEY, assert_identical, assert_same_run, regression, walk

SIZE = 101


def through_numpy(value):
    np.save(file := io.BytesIO(), {"value": value})
    return np.load(io.BytesIO(file.getvalue()), allow_pickle=True).item()["value"]


@pytest.fixture(autouse=True)
def _every_site_is_large(monkeypatch):
    monkeypatch.setattr(host, "LOADED_SITE_BYTES", 100)


@pytest.fixture(scope="module")
def stock():
    return walk(MCMC, size=SIZE)


def test_whatever_is_saved_outlasts_the_stores(stock, tmp_path):
    for _ in ("sampled", "found finished"):
        with options(store=tmp_path / "runs", if_exists="resume"):
            mcmc = walk(size=SIZE)
    draws = mcmc.get_samples()
    assert isinstance(draws["a"], DrawArray)
    kept = mcmc, mcmc.to_run(), draws, mcmc.get_samples(lazy=True)["a"][:, 1:] * 2
    saved = [pickle.dumps(kept, protocol) for protocol in (2, 4, 5)]
    saved += [cloudpickle.dumps(kept), pickle._dumps(kept)]  # joblib's is the latter
    copies, shallow = [copy.deepcopy(kept), through_numpy(kept)], copy.copy(draws["a"])
    as_text = pickle.dumps(draws, 0)
    shutil.rmtree(tmp_path / "runs")

    expected = stock.get_samples()
    for sampler, run, samples, expression in [*map(pickle.loads, saved), *copies]:
        assert_same_run(sampler, stock)
        assert_identical((run.get_samples(), samples), (expected, expected))
        assert_identical(expression, expected["a"][:, 1:] * 2)
    assert_identical((shallow, pickle.loads(as_text)), (expected["a"], expected))


def test_pickled_draws_load_without_this_package(tmp_path):
    with options(store=tmp_path):
        found = BatchedPredictive(regression, num_samples=400)(KEY)
    assert isinstance(found["mu"], DrawArray)
    saved = pickle.dumps(found)
    assert b"numpyro_lowmem" not in saved
    assert_identical(pickle.loads(saved), found)


def test_workers_and_those_who_name_a_store_get_its_path(tmp_path):
    with options(store=tmp_path):
        mcmc = walk(size=SIZE)
    draws = mcmc.get_samples()["a"]
    for saved in (
        pickle_work(draws, {}, False),
        pickle.dumps(open_run(mcmc.path).get_samples()["a"]),
    ):
        assert len(saved) < draws.nbytes / 4
        assert_identical(pickle.loads(saved), draws)


@pytest.mark.parametrize("seed", range(8))
def test_any_array_comes_back(seed, monkeypatch):
    monkeypatch.setattr("numpyro_lowmem._arrays.draw_array._READ_BYTES", 20_000)
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4), rng.integers(20, 300), *rng.integers(9, 70, 1 + seed % 2)
    dtype = [np.float32, bool, jnp.bfloat16, np.complex128][seed // 2]
    values = (rng.normal(size=shape) * (rng.random(shape) < seed % 3 / 2)).astype(dtype)
    assert_identical(pickle.loads(pickle.dumps(PickledArray(MemorySource(values)))), values)


def test_pickling_into_a_file_holds_little(tmp_path):
    values = np.broadcast_to(np.arange(1000.0), (2, 4000, 1000))
    tracemalloc.start()
    with open(tmp_path / "draws.pkl", "wb") as file:
        pickle.dump(PickledArray(MemorySource(values)), file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 3 and values.nbytes < (tmp_path / "draws.pkl").stat().st_size
