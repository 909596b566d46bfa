import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import random
from numpyro.infer import Predictive, log_likelihood

SAMPLES = {"mu": np.linspace(-1, 1, 14, dtype=np.float32).reshape(2, 7)}


def guide(y=None):
    return numpyro.sample("mu", dist.Normal())


def model(y=None):
    numpyro.sample("y", dist.Normal(guide()).expand([3]), obs=y)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(
    "source", [{"posterior_samples": SAMPLES, "batch_ndims": 2}, {"guide": guide, "num_samples": 9}]
)
def test_predictive_batch_size(source, parallel):
    whole = Predictive(model, parallel=parallel, **source)(random.key(0))
    batched = Predictive(model, parallel=parallel, batch_size=4, **source)(random.key(0))
    assert isinstance(batched["y"], np.ndarray)
    np.testing.assert_allclose(batched["y"], whole["y"], atol=1e-6)


def test_log_likelihood_batch_size():
    whole = log_likelihood(model, SAMPLES, np.ones(3), batch_ndims=2)
    batched = log_likelihood(model, SAMPLES, np.ones(3), batch_ndims=2, batch_size=4)
    np.testing.assert_allclose(batched["y"], whole["y"], atol=1e-6)
    with pytest.raises(ValueError, match="positive integer"):
        log_likelihood(model, SAMPLES, np.ones(3), batch_size=0)
