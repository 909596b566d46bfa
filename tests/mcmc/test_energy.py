"""The warning that a log density is too large for its floating-point type."""

import warnings
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from numpyro.infer.mcmc import MCMCKernel

from numpyro_lowmem import LowMemMCMC, LowMemWarning
from tests.support import KEY, stop_after

State = namedtuple("State", ["z", "rng_key", "potential_energy"])
COARSE = r"about -3e\+06, where float32 moves in steps of 0.25.*numpyro.enable_x64\(\)"


class Settling(MCMCKernel):
    """Its energy starts at 1e12, and a tenth of the way to `level` is gone at each step."""

    sample_field = "z"

    def __init__(self, level):
        self.level = level

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        chains = rng_key.shape
        return State(jnp.zeros(chains), rng_key, jnp.full(chains, 1e12))

    def sample(self, state, model_args, model_kwargs):
        energy = self.level + 0.9 * (state.potential_energy - self.level)
        return state._replace(potential_energy=energy)


def run(level, **settings):
    settings = {"num_warmup": 300, "num_samples": 10, "progress_bar": False, **settings}
    mcmc = LowMemMCMC(Settling(level), **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mcmc.run(KEY)
    return mcmc, [warning for warning in caught if warning.category is LowMemWarning]


def test_nuts_is_warned_of_a_coarse_energy():
    def model():
        numpyro.sample("x", dist.Normal())
        numpyro.factor("many rows", -3e6)

    with pytest.warns(LowMemWarning, match=COARSE):
        LowMemMCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False).run(KEY)


@pytest.mark.parametrize("method", ["sequential", "parallel", "vectorized"])
def test_it_warns_once_and_at_the_users_line(method):
    _, (warning,) = run(3e6, num_chains=3, chain_method=method)
    assert "steps of 0.25" in str(warning.message) and warning.filename == __file__


def test_a_huge_first_energy_is_no_cause_and_neither_is_one_in_float64():
    assert not run(2e6, block_size=5, callback=lambda _: False)[1]
    assert not run(3e6, block_size=5, callback=stop_after(12))[1]  # it is still falling
    with jax.enable_x64(True):
        assert not run(3e6)[1]


def test_a_long_warmup_is_warned_as_soon_as_the_energy_has_levelled():
    mcmc, caught = run(3e6, num_warmup=10**6, block_size=10, callback=stop_after(40))
    assert len(caught) == 1 and mcmc.timing.steps == 400


def test_workers_and_resumed_runs_warn_the_client(store):
    settings = {"store": store, "if_exists": "resume", "num_chains": 2}
    with ThreadPoolExecutor(1) as pool:
        assert len(run(3e6, executor=pool, **settings)[1]) == 1
    mcmc, caught = run(3e6, chain_method="sequential", **settings)
    assert len(caught) == 1 and mcmc.timing.steps == 0
