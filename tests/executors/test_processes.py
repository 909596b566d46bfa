"""A real process pool, whose workers are killed."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
from numpyro.infer import HMC, MCMC, Predictive

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, WorkerError
from numpyro_lowmem._cluster import executors
from tests.executors.slow import in_background, kill_in_each_phase, slow_run, unbroken
from tests.processes import CONTEXT
from tests.support import KEY, Walk, X, assert_identical, assert_same_run, regression, walk


@pytest.fixture
def pool():
    with ProcessPoolExecutor(2, CONTEXT) as pool:
        yield pool


@pytest.mark.full
def test_draws_and_predictions_are_stocks(pool, store):
    settings = {"num_warmup": 20, "num_samples": 10, "num_chains": 3, "progress_bar": False}
    ours = LowMemMCMC(
        HMC(lambda: regression(), trajectory_length=0.5), executor=pool, store=store, **settings
    )
    stock = MCMC(HMC(regression, trajectory_length=0.5), chain_method="sequential", **settings)
    ours.run(KEY), stock.run(KEY)
    assert_same_run(ours, stock)
    assert_identical(
        BatchedPredictive(regression, ours, executor=pool, store=store)(KEY, X, None),
        Predictive(regression, stock.get_samples())(KEY, X, None),
    )


@pytest.mark.full
def test_workers_killed_in_warmup_and_in_sampling_change_no_draw(pool, store):
    def workers():
        return [child.pid for child in multiprocessing.active_children()][:1]

    with in_background(lambda: kill_in_each_phase(store, workers)):
        ours = slow_run(store, executor=pool)
    assert_same_run(ours, unbroken())


class Fatal(Walk):
    def __setstate__(self, _):
        os._exit(1)


def test_a_task_that_kills_every_worker_ends_in_an_error(pool, store, monkeypatch):
    monkeypatch.setattr(executors, "_MOST_LOSSES", 2)
    with pytest.raises(WorkerError, match="lost its worker 2 times.*resume"):
        walk(kernel=Fatal(), executor=pool, store=store, num_chains=1)
