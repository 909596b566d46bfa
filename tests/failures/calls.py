"""A small call of each driver, and what must hold when its store fails under it."""

import contextlib
import functools
from unittest import mock

import numpy as np
import numpyro
import pytest
from numpyro.infer import Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_lowmem import BatchedPredictive, LowMemSVI
from numpyro_lowmem._store.writer import DiskWriter
from tests.support import KEY, X, assert_identical, regression, walk

DRAWS = {"beta": np.linspace(0, 1, 48, dtype="f4").reshape(24, 2), "sigma": np.ones(24, "f4")}


def sample(**store):
    mcmc = walk(block_size=10, collect_fields={"z.b": "moments"}, **store)
    return mcmc.get_samples(), vars(mcmc.get_moments()["b"])


def predict(**store):
    return BatchedPredictive(regression, DRAWS, memory_budget=5000, **store)(KEY, X, None)


def fit(**store):
    svi = LowMemSVI(regression, AutoNormal(regression), numpyro.optim.Adam(0.05), Trace_ELBO())
    result = svi.fit(
        KEY, 20, callback=lambda _: False, callback_every=5, progress_bar=False, **store
    )
    return result.losses, result.params


DRIVERS = [sample, predict, fit]


@functools.cache
def expected(driver):
    return driver()


def finishes(driver, store):
    assert_identical(driver(store=store, if_exists="resume"), expected(driver))


def fails_and_resumes(driver, store, fault):
    """The messages of a call in which `fault` begins after a commit, and of one begun under it."""
    commit, messages = DiskWriter.commit, []
    with contextlib.ExitStack() as stack:

        def commit_and_fail(*arguments):
            commit(*arguments)
            stack.enter_context(mock.patch.object(DiskWriter, "commit", commit))
            stack.enter_context(fault)

        stack.enter_context(mock.patch.object(DiskWriter, "commit", commit_and_fail))
        for _ in range(2):
            with pytest.raises(OSError) as caught:
                driver(store=store, if_exists="resume")
            messages.append(str(caught.value))
    assert not any(word in text for text in messages for word in ("overwrite", "damaged")), messages
    finishes(driver, store)
    return messages
