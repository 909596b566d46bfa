"""A large constant matrix is validated once in a call, and a bad one is still refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

from numpyro_lowmem import LowMemMCMC
from numpyro_lowmem._tracing.eager import validating_matrices_once
from tests.support import KEY, assert_identical

COVARIANCE = (0.5 ** np.abs(np.arange(256) - np.arange(256)[:, None])).astype(np.float32)


def model(covariance):
    mean = numpyro.sample("mean", dist.Normal())
    normal = dist.MultivariateNormal(jnp.full(256, mean), covariance, validate_args=True)
    numpyro.sample("y", normal, obs=jnp.ones(256))


@pytest.fixture
def checks(monkeypatch):
    kind, seen = type(dist.constraints.positive_definite), []
    check = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, x: seen.append(1) or check(self, x))
    return seen


@pytest.mark.full
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_run_checks_its_covariance_once_and_has_stocks_draws(convert, checks):
    ours, stock = (
        kind(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
        for kind in (LowMemMCMC, MCMC)
    )
    ours.run(KEY, convert(COVARIANCE))
    assert len(checks) == 1
    stock.run(KEY, convert(COVARIANCE))
    assert len(checks) > 3
    assert_identical(ours.get_samples(), stock.get_samples())


def test_a_matrix_that_has_changed_and_the_other_arguments_are_still_checked():
    covariance = COVARIANCE.copy()
    with validating_matrices_once():
        normal = dist.MultivariateNormal(0.0, covariance, validate_args=True)
        assert normal.arg_constraints["covariance_matrix"] is dist.constraints.positive_definite
        with pytest.raises(ValueError, match="invalid loc"):
            dist.MultivariateNormal(np.full(256, np.nan), covariance, validate_args=True)
        covariance[3, 3] = -1
        for build in (model, jax.jit(lambda _: model(covariance))):
            with (
                pytest.raises(ValueError, match="invalid covariance"),
                numpyro.handlers.seed(rng_seed=0),
            ):
                build(covariance)
