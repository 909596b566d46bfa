import gc

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import random
from numpyro.infer import MCMC, NUTS

SIZE, DRAWS = 11, 7


def model():
    numpyro.sample("x", dist.Normal().expand([SIZE]))


def sampler(num_chains=1):
    settings = {"num_warmup": 3, "num_samples": DRAWS, "progress_bar": False}
    return MCMC(NUTS(model), num_chains=num_chains, chain_method="sequential", **settings)


@pytest.mark.parametrize("num_chains", [1, 3])
def test_both_layouts_share_a_buffer(num_chains):
    mcmc, keys = sampler(num_chains), random.split(random.key(0), num_chains)
    mcmc.run(keys if num_chains > 1 else keys[0])
    grouped, flat = mcmc.get_samples(True)["x"], mcmc.get_samples()["x"]
    assert np.shares_memory(np.asarray(grouped), np.asarray(flat))
    alone = sampler()
    alone.run(keys[-1])
    np.testing.assert_array_equal(flat[-DRAWS:], alone.get_samples()["x"])


def test_run_frees_the_last_draws_before_it_makes_new_ones(monkeypatch):
    def buffers():
        gc.collect()  # JAX lets go of a shared NumPy buffer only then, or at its next call
        return {id(x) for x in jax.live_arrays() if x.shape[-2:] == (DRAWS, SIZE)} - earlier

    held, earlier = jax.live_arrays(), set()
    earlier |= set(map(id, held))
    mcmc = sampler()
    mcmc.run(random.key(1))
    assert buffers()
    collect, seen = numpyro.infer.mcmc.fori_collect, []
    monkeypatch.setattr(
        numpyro.infer.mcmc,
        "fori_collect",
        lambda *a, **k: seen.append(buffers()) or collect(*a, **k),
    )
    mcmc.run(random.key(2))
    assert seen == [set()]
