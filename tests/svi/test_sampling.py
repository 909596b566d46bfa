"""`sample_posterior` in batches, against stock's with the same key."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO, autoguide as stock

from numpyro_lowmem import DrawArray, options
from numpyro_lowmem._svi import sample_posterior
from numpyro_lowmem.infer import autoguide
from tests.support import KEY, regression

RARE = ["AutoDiagonalNormal", "AutoMultivariateNormal", "AutoIAFNormal", "AutoBNAFNormal"]
RARE += ["AutoLaplaceApproximation", "AutoDAIS"]
GUIDES = ["AutoNormal", "AutoDelta", "AutoLowRankMultivariateNormal"]
GUIDES += [pytest.param(name, marks=pytest.mark.slow) for name in RARE]


@pytest.fixture(autouse=True)
def always_in_batches(monkeypatch):
    monkeypatch.setattr(sample_posterior, "_ONE_BATCH_BYTES", 0)


def started(cls):
    svi = SVI(regression, guide := cls(regression), numpyro.optim.Adam(0.1), Trace_ELBO())
    return guide, svi.get_params(svi.init(KEY))


@pytest.mark.full_but("AutoDelta")
@pytest.mark.filterwarnings("ignore:Hessian")
@pytest.mark.parametrize("name", GUIDES)
def test_batches_have_stocks_draws(name):
    (ours, params), (theirs, _) = (started(getattr(module, name)) for module in (autoguide, stock))
    if "auto_cov_factor" in params:
        params["auto_cov_factor"] += 0.5
    with options(memory_budget="4kB", lazy=True):
        found = ours.sample_posterior(KEY, params, sample_shape=(2, 50))
    expected = theirs.sample_posterior(KEY, params, sample_shape=(2, 50))
    assert found.keys() == expected.keys()
    for site, draws in found.items():
        assert isinstance(draws, DrawArray)
        np.testing.assert_allclose(draws, expected[site], 1e-4, 1e-5, strict=True)


def test_every_guide_that_samples_for_itself_is_swapped_and_pickles():
    bases = {"AutoGuide", "AutoContinuous", "AutoBatchedMixin"}
    bases |= {"AutoregressiveNN"}
    for name in {name for name in vars(stock) if name.startswith("Auto")} - bases:
        ours = getattr(autoguide, name)
        assert issubclass(ours, sample_posterior.BatchedSampling), name
        assert pickle.loads(pickle.dumps(ours)) is ours


@pytest.mark.full
def test_a_stream_that_cannot_be_sliced_gives_each_draw_a_key():
    class Heavy(autoguide.AutoDiagonalNormal):
        def _get_posterior(self):
            return dist.Gamma(jnp.full(self.latent_dim, 9.0), 9).to_event(1)

    guide, params = started(Heavy)
    draws = guide.sample_posterior(KEY, params, sample_shape=(2000,))["beta"]
    np.testing.assert_allclose([draws.mean(), draws.std(0).min()], [1, 1 / 3], 0.05)


@pytest.mark.full
def test_positions_beyond_32_bits_carry():
    a, b = np.random.default_rng(0).integers(2**32, size=(2, 50), dtype=np.uint64)
    high, low = jax.jit(sample_posterior._wide_product)(a.astype("u4"), b.astype("u4"))
    np.testing.assert_array_equal(np.asarray(high, "u8") << 32 | np.asarray(low, "u8"), a * b)
    with jax.enable_x64(True):
        sliced = jax.random.bits(sample_posterior._slice_key(KEY, jnp.uint32(2)), (5,), "u8")
        np.testing.assert_array_equal(sliced, jax.random.bits(KEY, (3, 5), "u8")[2])
