"""Under `install`, a library can transform the draws in place, as PyMC does."""

import pickle

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, BarkerMH

from numpyro_lowmem import DrawArray, LowMemMCMC, install, open_run, summary
from tests.support import KEY, assert_identical

START = {"small": np.zeros(2, "f4"), "wide": np.zeros((2, 3000), "f4")}
doubled = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree), donate_argnums=0)


def potential(z):
    return z["small"] ** 2 + (z["wide"] ** 2).sum()


def sampled(kind, **settings):
    sizes = {"num_warmup": 10, "num_samples": 50, "num_chains": 2, "progress_bar": False}
    mcmc = kind(BarkerMH(potential_fn=potential), chain_method="sequential", **sizes, **settings)
    mcmc.run(KEY, init_params=START)
    return mcmc


@pytest.fixture(scope="module")
def stock():
    return jax.device_get(sampled(MCMC).get_samples(True))


@pytest.mark.full_but("left in the store")
@pytest.mark.parametrize("where", ["memory", "store", "left in the store"])
def test_the_draws_are_stocks_and_their_memory_is_reused(stock, store, where):
    with install():
        mcmc = sampled(LowMemMCMC, block_size=7, store=None if where == "memory" else store)
    draws = mcmc.get_samples(True, lazy=where == "left in the store" or None)
    assert isinstance(draws["wide"], DrawArray) == (where == "left in the store")
    for copy in (
        pickle.loads(pickle.dumps(draws)),
        pickle.loads(pickle.dumps(mcmc)).to_numpy(True),
    ):
        assert_identical(jax.tree.map(np.asarray, copy), stock)
    assert_identical(summary(mcmc), summary(stock))
    (leaf,) = jax.tree.leaves(draws["wide"])
    address = leaf.unsafe_buffer_pointer()
    result = doubled(draws["wide"])
    assert result.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(result, 2 * stock["wide"])
    if where != "memory":
        for holder in (mcmc, open_run(store)):
            doubled(holder.get_samples(True))
            assert_identical(holder.to_numpy(True), stock)


@pytest.mark.full
def test_donating_never_changes_draws_that_are_held_elsewhere(stock):
    with install():
        mcmc = sampled(LowMemMCMC)
    flat = mcmc.get_samples()["wide"]
    np.testing.assert_array_equal(doubled(mcmc.get_samples(True)["wide"]), 2 * stock["wide"])
    np.testing.assert_array_equal(flat, stock["wide"].reshape(100, -1))
