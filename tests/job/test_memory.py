"""Memory does not grow with the draws of a call, nor with the calls of a process."""

import gc
import sys
import weakref

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from benchmarks import leaks
from benchmarks.child import peak_rss
from numpyro_lowmem import BatchedPredictive, open_run
from tests.processes import run
from tests.support import KEY, Walk, walk

SIZE, DRAWS = 2**15, 200  # 25 MiB, and then 250
SETTINGS = {"memory_budget": "16MB"}


class Drift(Walk):
    """Random numbers would take most of the test's time."""

    def sample(self, state, model_args, model_kwargs):
        return state._replace(z=jax.tree.map(lambda x: x + 1, state.z))


def sample(store, draws):
    walk(kernel=Drift(), size=SIZE, num_chains=1, num_samples=draws, store=store, **SETTINGS)


def predict(store, draws):
    def model():
        numpyro.deterministic("a", numpyro.sample("b", dist.Normal()) + np.arange(SIZE))

    BatchedPredictive(model, num_samples=draws, store=store, **SETTINGS)(KEY)


def print_peak(work, store, draws):
    work(store, draws)
    print(peak_rss())


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("work", [sample, predict])
def test_the_peak_is_the_same_at_ten_times_the_draws(work, tmp_path):
    peaks = []
    for draws in (DRAWS, 10 * DRAWS):
        store = tmp_path / f"{draws}.zarr"
        peaks.append(float(run(print_peak, work, store, draws).split()[-1]))
        assert open_run(store).num_draws == (draws,)
    more_mib = 9 * DRAWS * SIZE * 4 / 2**20
    assert peaks[1] - peaks[0] < more_mib / 8


def executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


QUICK = {("vectorized", False), ("a device per chain", True), ("prediction", False), ("fit", True)}


@pytest.mark.full_but("prediction-False")
@pytest.mark.parametrize(
    "way, is_reused",
    [
        pytest.param(way, is_reused, marks=() if (way, is_reused) in QUICK else pytest.mark.slow)
        for way in leaks.WAYS
        for is_reused in (False, True)
    ],
)
def test_a_fit_leaves_neither_its_data_nor_a_program_behind(way, is_reused):
    reused, counts, data = leaks.fitter(way, 2, None) if is_reused else None, [], []
    for seed in range(2):
        x, y = leaks.dataset(seed, 37, 2)
        (reused or leaks.fitter(way, 2, None))(x, y)
        data.append(weakref.ref(x))
        del x, y
        counts.append(executables())
    del reused
    gc.collect()
    assert counts[1] <= counts[0] and [ref() for ref in data] == [None, None]
    assert not [array for array in jax.live_arrays() if array.shape == (37, 2)]
