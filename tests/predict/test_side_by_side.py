"""Batches that could deadlock XLA never run at once, whoever's threads they are in."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

from numpyro_lowmem import BatchedPredictive
from numpyro_lowmem._map import mapper
from numpyro_lowmem._runtime.budget import usable_cores
from numpyro_lowmem._tracing import compile
from tests.support import KEY, assert_identical

CAN_DEADLOCK = jax.__version_info__ < (0, 12)
DRAWS = {"scale": np.linspace(1, 2, 16, dtype="f4")}


def factorising(matrices):
    scale = numpyro.sample("scale", dist.HalfNormal())
    numpyro.deterministic("total", jnp.linalg.cholesky(matrices * scale).sum())


def identities(count):
    return np.tile(np.eye(40, dtype="f4"), (count, 1, 1))


@pytest.mark.skipif(usable_cores() < 2, reason="on one core, batches always take turns")
@pytest.mark.parametrize("count, parallel", [(1, False), (8, False), (1, True)])
def test_batches_take_turns_where_their_factorisations_could_deadlock(count, parallel):
    predictive = BatchedPredictive(factorising, DRAWS, batch_size=4, parallel=parallel)
    total = predictive(KEY, identities(count))["total"]
    np.testing.assert_allclose(total, 40 * count * np.sqrt(DRAWS["scale"]), 1e-5)
    assert (predictive.timing.workers == 1) == (CAN_DEADLOCK and (count > 1 or parallel))


def test_an_executors_threads_hold_one_lock_while_they_compute(store, monkeypatch):
    lock, held, wait = threading.Lock(), [], jax.block_until_ready

    def watched(arrays):
        if isinstance(arrays, list) and [np.shape(x) for x in arrays] == [(4,)]:
            held.append(lock.locked())
        return wait(arrays)

    monkeypatch.setattr(compile, "_factorising", lock)
    monkeypatch.setattr(mapper.jax, "block_until_ready", watched)
    with ThreadPoolExecutor(2) as pool:
        ours = BatchedPredictive(factorising, DRAWS, batch_size=4, store=store, executor=pool)
        found = ours(KEY, identities(8))
    assert_identical(found, Predictive(factorising, DRAWS)(KEY, identities(8)))
    assert set(held) == {CAN_DEADLOCK}
