import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import random
from numpyro import handlers
from numpyro.infer.autoguide import AutoLowRankMultivariateNormal


def model(size):
    numpyro.sample("x", dist.Normal().expand([size]))


def test_the_factor_is_not_scaled_and_the_posterior_is_the_same():
    rng = np.random.default_rng(0)
    values = rng.normal(size=5), rng.normal(size=(5, 2)), rng.uniform(0.1, 3, 5)
    params = jax.device_put(
        dict(zip(("auto_loc", "auto_cov_factor", "auto_scale"), values, strict=True))
    )
    guide = AutoLowRankMultivariateNormal(model, rank=2)
    site = handlers.trace(handlers.substitute(handlers.seed(guide, 0), params)).get_trace(5)[
        "_auto_latent"
    ]
    np.testing.assert_array_equal(site["fn"].base_dist.cov_factor, params["auto_cov_factor"])
    expected, key = guide.get_posterior(params), random.key(1)
    np.testing.assert_allclose(site["fn"].sample(key), expected.sample(key), atol=1e-5)
    np.testing.assert_allclose(
        site["fn"].log_prob(site["value"]), expected.log_prob(site["value"]), rtol=1e-5
    )


def test_a_large_default_rank_warns():
    guide = handlers.seed(AutoLowRankMultivariateNormal(model), 0)
    with pytest.warns(UserWarning, match="default rank for 1000000 latent variables is 1000"):
        jax.eval_shape(lambda: guide(1_000_000))
