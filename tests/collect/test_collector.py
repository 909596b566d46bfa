"""`SampleCollector` in a hand-written loop, on both stores."""

import pickle
import subprocess
import sys
import threading
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_lowmem import LowMemWarning, SampleCollector, open_run
from numpyro_lowmem._store.host import HostTable
from tests.support import assert_identical, assert_names_lasting_modules

RNG = np.random.default_rng


@pytest.fixture(params=["memory", "disk"])
def where(request, store):
    return store if request.param == "disk" else None


def collect(values, store=None, **settings):
    with SampleCollector(len(values), store=store, **settings) as collector:
        collector.append({"x": values})
    return collector


def test_any_pytree_comes_back_from_blocks_of_any_size(where):
    Point = namedtuple("Point", "u v")
    whole = {"p": Point(np.arange(60.0).reshape(2, 30), [np.arange(120).reshape(2, 30, 2), None])}
    rng, collector = RNG(0), SampleCollector(30, num_chains=2, store=where, block_size=7)
    while min(counts := collector.num_draws) < 30:
        chain = int(np.argmin(counts))
        rows = slice(counts[chain], counts[chain] + int(rng.integers(0, 12)))
        collector.append(jax.tree.map(lambda x: x[chain, rows], whole), chain)  # noqa: B023
        done = min(collector.num_draws)
        assert_identical(collector.get_samples(True), jax.tree.map(lambda x: x[:, :done], whole))  # noqa: B023
    collector.close()
    assert_identical(collector.to_numpy(True), whole)


def test_the_caller_may_reuse_or_donate_its_buffers(where):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    on_host, on_device = np.zeros((1, 5000)), jnp.zeros((1, 5000))
    with SampleCollector(20, store=where, block_size=3) as collector:
        for _ in range(20):
            collector.append((on_host, on_device))
            on_host += 1
            on_device = step(on_device)
    for draws in collector.get_samples():
        assert (np.asarray(draws) == np.arange(20)[:, None]).all()


def test_a_slow_store_makes_the_producer_wait_one_block_ahead(monkeypatch):
    gate, appended = threading.Event(), []
    write = HostTable.write
    monkeypatch.setattr(HostTable, "write", lambda *args: gate.wait() and write(*args))
    collector = SampleCollector(9, block_size=1)

    def produce():
        for i in range(9):
            appended.append(collector.append(np.array([i])))

    producer = threading.Thread(target=produce)
    producer.start()
    while not appended:
        producer.join(0.01)
    producer.join(0.3)
    ahead = len(appended)
    gate.set()
    producer.join()
    assert ahead == 1 and collector.get_samples().tolist() == list(range(9))


def test_a_collector_that_is_never_closed_loses_nothing_and_blocks_nobody(store):
    code = (
        "import sys, numpy as np; from numpyro_lowmem import SampleCollector as C\n"
        "C(9, store=sys.argv[1]).append(np.arange(2))\n"
        "kept = C(9, store=sys.argv[1], if_exists='resume'); kept.append(np.arange(2, 5))"
    )
    ended = subprocess.run([sys.executable, "-c", code, store], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert open_run(store).get_samples().tolist() == [0, 1, 2, 3, 4]


def test_a_collector_resumes_after_what_was_committed(store):
    values, rules = RNG(0).normal(size=(10, 2)), {"y": "moments"}
    for stop in (4, 10):
        with SampleCollector(
            10, store=store, if_exists="resume", collect_fields=rules
        ) as collector:
            rows = values[collector.num_draws[0] : stop]
            collector.append({"x": rows, "y": rows})
    assert_identical(open_run(store).get_samples(), {"x": values})
    np.testing.assert_allclose(open_run(store).get_moments()["y"].var, values.var(0))


@pytest.mark.parametrize(
    "block, chain, text",
    [
        ({"x": np.zeros(9)}, 0, "exceed num_draws=10"),
        ({"x": np.zeros((2, 3))}, 0, "same structure, shapes and dtypes"),
        ({"x": np.zeros(2, int)}, 0, "same structure, shapes and dtypes"),
        ({"y": np.zeros(2)}, 0, "same structure"),
        ({"x": 1.0}, 0, "first axis"),
        ({"x": np.zeros(2)}, 1, "no chain 1"),
    ],
)
def test_a_bad_block_is_refused_and_loses_nothing(block, chain, text):
    with SampleCollector(10) as collector:
        collector.append({"x": np.ones(2)})
        with pytest.raises(ValueError, match=text):
            collector.append(block, chain)
    assert collector.get_samples()["x"].tolist() == [1, 1]


@pytest.mark.parametrize("size", [1, 3, 20_000])
def test_moments_are_stable_far_from_zero_and_the_same_for_any_block_size(size, where):
    values = (1e6 + RNG(0).normal(size=(200, size))).astype(np.float32)
    rules = {"collect_fields": {"x": "moments"}}
    ours = collect(values, where, block_size=7, **rules).get_moments()["x"]
    np.testing.assert_allclose(ours.mean, values.mean(0, dtype=float), rtol=1e-15)
    np.testing.assert_allclose(ours.var, values.var(0, dtype=float), rtol=1e-12)
    assert_identical(vars(ours), vars(collect(values, **rules).get_moments()["x"]))


def test_moments_pool_chains_of_unequal_length():
    chains = [RNG(0).normal(size=9), RNG(1).normal(5, size=4)]
    with SampleCollector(9, num_chains=3, collect_fields={"x": "moments"}) as collector:
        for chain, values in enumerate(chains):
            collector.append({"x": values}, chain)
    pooled, each = collector.get_moments()["x"], collector.get_moments(True)["x"]
    assert (pooled.count, each.count.tolist()) == (13, [9, 4, 0])
    assert pooled.var == pytest.approx(np.concatenate(chains).var())
    np.testing.assert_allclose(each.mean, [chains[0].mean(), chains[1].mean(), np.nan])


NARROW = {"collect_fields": {"x": "float16"}, "block_size": 10}


def test_a_well_scaled_site_is_narrowed_in_silence_and_widened_on_reading(where):
    values = RNG(0).normal(size=(200, 500)).astype(np.float32)
    values[3, :3] = np.inf, np.nan, 0.99999
    draws = collect(values, where, **NARROW).get_samples()["x"]
    assert_identical(draws, values.astype(np.float16).astype(np.float32))


def test_an_overflow_sends_the_site_back_to_its_own_dtype(where):
    values = RNG(0).normal(size=(50, 3)).astype(np.float32)
    values[25, 1] = -65520
    with pytest.warns(LowMemWarning, match="'x' reached -65520.*back to float32"):
        draws = collect(values, where, **NARROW).get_samples()["x"]
    assert_identical(draws[20:], values[20:])
    assert_identical(draws[:20], values[:20].astype(np.float16).astype(np.float32))


def test_a_reader_follows_a_site_that_is_widened_under_it(store):
    with SampleCollector(20, store=store, **NARROW) as collector:
        collector.append({"x": np.arange(10, dtype=np.float32)})
        collector.flush()
        run = open_run(store)
        with pytest.warns(LowMemWarning, match="overflows"):
            collector.append({"x": np.full(10, 1e9, np.float32)})
            collector.flush()
    assert run.get_samples()["x"].tolist() == list(range(10))
    assert run.refresh().get_samples()["x"][-1] == 1e9


@pytest.mark.parametrize(
    "values, text",
    [
        (RNG(0).normal(300, 1, 200), "too coarse"),
        (RNG(0).normal(0, 1e-8, 200), "too coarse"),
        (np.append(RNG(0).uniform(size=199), 0.9999), "to exactly 1"),
        (np.append(RNG(0).exponential(size=199), 1e-9), "to exactly 0"),
    ],
)
def test_harmful_rounding_gets_one_warning(values, text):
    with pytest.warns(LowMemWarning, match=text) as caught:
        collect(values.astype(np.float32), **NARROW)
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_closed_collector_pickles_without_its_writer(is_stored, store):
    with SampleCollector(4, store=store if is_stored else None) as collector:
        collector.append({"x": np.arange(3)})
    pickled = pickle.dumps(collector)
    assert_names_lasting_modules(pickled)
    loaded = pickle.loads(pickled)
    loaded.close()
    assert loaded.num_draws == (3,) and loaded.get_samples()["x"].tolist() == [0, 1, 2]
