"""The protocol between a client and its workers, on threads, which start at no cost."""

import json
import multiprocessing
import pickle
import signal
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import AIES, NUTS, Predictive

from numpyro_lowmem import (
    BatchedPredictive,
    LowMemMCMC,
    LowMemWarning,
    StoreError,
    WorkerError,
    open_run,
)
from numpyro_lowmem._cluster import executors
from numpyro_lowmem._cluster.dispatch import LaneWriter
from numpyro_lowmem._store.lease import FencingToken
from numpyro_lowmem._store.location import Location
from numpyro_lowmem._store.reader import DiskTable
from numpyro_lowmem._store.schema import Commit
from tests.support import (
    KEY,
    Walk,
    X,
    assert_identical,
    assert_same_run,
    regression,
    snapshot,
    stop_after,
    walk,
    walk_start,
)

DRAWS = {"beta": np.linspace(-1, 1, 122).reshape(61, 2), "sigma": np.linspace(1, 2, 61)}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.mark.full_but("False")
@pytest.mark.parametrize("stored", [True, False])
def test_chains_moments_and_the_last_state_are_those_of_a_local_run(pool, store, stored):
    settings = {"num_chains": 3, "thinning": 3, "collect_fields": {"z.b": "moments"}}
    ours, local = walk(executor=pool, store=store if stored else None, **settings), walk(**settings)
    assert_same_run(ours, local)
    assert_identical(ours.last_state, local.last_state)
    assert_identical(*(vars(mcmc.get_moments()["b"]) for mcmc in (ours, local)))
    assert ours.timing.steps == 150 and open_run(ours.path).complete
    assert_same_run(pickle.loads(pickle.dumps(ours)), local)


@pytest.mark.full
def test_warmup_and_later_batches_of_nuts_are_those_of_a_local_run(pool, store):
    def batches(**settings):
        mcmc = LowMemMCMC(NUTS(regression), num_warmup=20, num_samples=10, num_chains=3, **settings)
        mcmc.warmup(KEY)
        mcmc.run(jax.random.key(1))
        return mcmc

    assert_same_run(batches(executor=pool, store=store), batches(chain_method="sequential"))


@pytest.mark.full
def test_a_callback_sees_every_block_and_a_stopped_run_resumes_anywhere(pool, store):
    seen = []
    settings = {"store": store, "if_exists": "resume", "block_size": 10, "num_chains": 3}
    walk(executor=pool, callback=lambda p: seen.append(p.num_draws) or len(seen) == 3, **settings)
    assert seen == [(0, 0, 0), (10, 10, 10), (20, 20, 20)] and not open_run(store).complete
    walk(callback=stop_after(2), **settings)
    assert_same_run(walk(executor=pool, **settings), walk(num_chains=3))


@pytest.mark.full
def test_workers_take_the_clients_precision_and_generator(pool, store):
    with jax.enable_x64(True), jax.default_prng_impl("rbg"), jax.threefry_partitionable(False):
        runs = [walk(run=False), walk(run=False, executor=pool, store=store)]
        for mcmc in runs:
            mcmc.run(jax.random.key(0), init_params=walk_start())
        assert runs[1].get_samples()["a"].dtype == np.float64
        assert_same_run(*runs)


@pytest.mark.full
def test_the_data_goes_to_each_worker_once(store):
    class Counting(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            if function is executors._serve:
                carried.append(arguments[2] is not None)
            return super().submit(function, *arguments)

    carried = []
    with Counting(2) as pool:
        walk(executor=pool, store=store, num_chains=5, block_size=10, callback=lambda _: None)
    assert len(carried) == 25 and sum(carried) == 2


def test_an_executor_that_does_not_tell_its_size_works(pool, store):
    class Plain(Executor):
        submit = pool.submit

    assert_same_run(walk(executor=Plain(), store=store), walk())


@pytest.mark.full
def test_an_overflow_on_a_worker_widens_the_site_for_all(pool, store):
    settings = {"kernel": Walk(3e4), "num_chains": 3, "block_size": 5}
    with pytest.warns(LowMemWarning, match="overflows") as caught:
        ours = walk(executor=pool, store=store, collect_fields={"z.a": "float16"}, **settings)
    assert len(caught) == 1
    np.testing.assert_allclose(ours.get_samples()["a"], walk(**settings).get_samples()["a"], 1e-3)


@pytest.mark.full
def test_ctrl_c_at_the_client_has_the_workers_commit(pool, store, request):
    # A job in the background starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt():
        while not (store / "posterior/a/c").exists():
            done.wait(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    done, mcmc = threading.Event(), walk(run=False, executor=pool, store=store, num_samples=10**7)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        mcmc.run(KEY, init_params=walk_start())
    count = min(open_run(store).num_draws)
    assert max(open_run(store).num_draws) > 0 and len(mcmc.get_samples()["b"]) == 2 * count
    assert not count or np.array_equal(
        mcmc.get_samples(True)["b"], walk(num_samples=count).get_samples(True)["b"]
    )


def test_a_worker_that_was_replaced_cannot_commit(store):
    def take_the_lane_twice(_):
        root = Location(store)
        token = json.loads(root.read(".lowmem/writer.json"))
        old, new = (
            LaneWriter(DiskTable(root, "draws"), FencingToken(root, token["token"]), 0)
            for _ in "ab"
        )
        with pytest.raises(StoreError, match="no longer the writer"):
            old.commit(0, Commit())
        new.commit(0, new.last_commit(0))
        writers.append(new)
        return True

    writers, mcmc = [], walk(run=False, store=store, callback=take_the_lane_twice)
    mcmc.run(KEY, init_params=walk_start())
    with pytest.raises(StoreError, match="no longer the writer"):  # the client has gone
        writers[0].commit(0, Commit())


@pytest.mark.full
def test_a_store_that_workers_cannot_see_is_refused_before_anything_is_lost(
    pool, store, monkeypatch
):
    walk(store=store)
    before, own = snapshot(store), FencingToken.is_valid
    monkeypatch.setattr(
        FencingToken,
        "is_valid",
        lambda self: threading.current_thread() is threading.main_thread() and own(self),
    )
    with pytest.raises(StoreError, match="A worker cannot use the store.*shared file system"):
        walk(executor=pool, store=store, if_exists="overwrite")
    assert snapshot(store) == before


class Drifting(Walk):
    def __getstate__(self):
        return {"scale": 2.0}


def test_a_worker_that_finds_another_model_does_not_sample(pool, store):
    with pytest.raises(WorkerError, match="not the client's.*scale"):
        walk(kernel=Drifting(), executor=pool, store=store)
    assert open_run(store).num_draws == (0, 0)


def test_what_cannot_be_sent_or_separated_is_refused(pool, store):
    lock, settings = threading.Lock(), {"num_warmup": 1, "num_samples": 1, "num_chains": 4}
    with pytest.raises(TypeError, match="Cannot send the model to.*lock"):
        LowMemMCMC(NUTS(lambda: lock), executor=pool, store=store, **settings).run(KEY)
    with pytest.raises(TypeError, match="Cannot send the model's arguments"):
        BatchedPredictive(regression, DRAWS, executor=pool, store=store)(KEY, lock)
    pool.shutdown()
    with pytest.raises(ValueError, match="has been closed"):
        walk(executor=pool, store=store)
    assert not store.exists()
    with pytest.raises(ValueError, match="AIES.*cannot be separate"):
        LowMemMCMC(AIES(regression), executor=pool, chain_method="vectorized", **settings)
    with pytest.raises(ValueError, match="'vectorized'.*Leave out"):
        walk(executor=pool, chain_method="vectorized")
    with pytest.raises(TypeError, match="must be a dask.distributed.Client"):
        walk(executor=4)
    with pytest.raises(ValueError, match="spawn"):
        walk(executor=ProcessPoolExecutor(1, multiprocessing.get_context("fork")))


@pytest.mark.full_but("7")
@pytest.mark.parametrize("batch_size", [None, 7])
def test_predictions_are_stocks(pool, store, batch_size):
    ours = BatchedPredictive(regression, DRAWS, executor=pool, store=store, batch_size=batch_size)
    assert_identical(ours(KEY, X, None), Predictive(regression, DRAWS)(KEY, X, None))
    assert open_run(store).complete and ours.timing.steps == 61


@pytest.mark.full
def test_predicted_moments_are_those_of_a_local_call_and_join_the_runs_store(pool, store):
    mcmc = LowMemMCMC(NUTS(regression), num_warmup=5, num_samples=9, num_chains=3, store=store)
    mcmc.run(KEY)
    ours, local = (
        BatchedPredictive(regression, mcmc, collect_fields={"y": "moments"}, **settings)
        for settings in ({"executor": pool, "store": store}, {})
    )
    assert_identical(ours(KEY, X, None), local(KEY, X, None))
    assert_identical(*(vars(each.get_moments(True)["y"]) for each in (ours, local)))
    assert open_run(store).groups["posterior_predictive"].num_draws == (9, 9, 9)


@pytest.mark.full
def test_an_overflow_in_one_range_of_predictions_loses_none(pool, store):
    draws = {**DRAWS, "sigma": jnp.ones(61).at[40].set(1e6)}
    ours = BatchedPredictive(
        regression, draws, executor=pool, store=store, collect_fields={"y": "float16"}
    )
    with pytest.warns(LowMemWarning, match="overflows"):
        found = ours(KEY, X, None)["y"]
    np.testing.assert_allclose(found, Predictive(regression, draws)(KEY, X, None)["y"], 1e-3)
