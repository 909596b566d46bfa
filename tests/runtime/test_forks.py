"""A forked child gets an error that names the remedy, where JAX or TensorStore would hang."""

import multiprocessing

import numpy as np
import pytest

from numpyro_lowmem import BatchedPredictive, open_run
from tests.processes import run
from tests.support import KEY, regression, walk

_held = {}

ATTEMPTS = {
    "opening": lambda store: open_run(store),
    "reading": lambda store: _held["run"].get_samples(),
    "sampling": lambda store: _held["mcmc"].run(KEY),
    "predicting": lambda store: _held["predictive"](KEY),
}


def attempt(name, store):
    ATTEMPTS[name](store)


def sum_in_memory():
    return float(np.asarray(_held["mcmc"].get_samples()["b"]).sum())


def fork_after_sampling(store):
    walk(store=store)
    _held.update(run=open_run(store), mcmc=walk())
    _held["predictive"] = BatchedPredictive(regression, num_samples=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for name in ATTEMPTS:
            with pytest.raises(RuntimeError, match=r'get_context\("spawn"\)'):
                pool.apply_async(attempt, (name, store)).get(20)
        assert pool.apply_async(sum_in_memory).get(20) == sum_in_memory()
    print("all were answered")


def test_a_forked_child_is_told_to_spawn_and_can_still_read_what_is_in_memory(store):
    assert "all were answered" in run(fork_after_sampling, store)
