import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import random
from numpyro.infer import MCMC, NUTS


def model():
    x = numpyro.sample("values", dist.Normal())
    numpyro.sample("layer.scale", dist.HalfNormal())
    numpyro.deterministic("big", x * np.ones(100))


def run(extra_fields=(), **kwargs):
    mcmc = MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False, **kwargs)
    mcmc.run(random.key(0), extra_fields=extra_fields)
    return mcmc


def test_keep_sites():
    kept = run(keep_sites=["values"]).get_samples()
    assert list(kept) == ["values"]
    np.testing.assert_allclose(kept["values"], run().get_samples()["values"], rtol=1e-6)


def test_keep_sites_unknown_name():
    with pytest.raises(ValueError, match="names .'valeus'"):
        run(keep_sites=["valeus"])


def test_paths_into_dicts():
    mcmc = run(("z.values", "z.layer.scale"))
    samples, fields = mcmc.get_samples(), mcmc.get_extra_fields()
    np.testing.assert_array_equal(fields["z.values"], samples["values"])
    np.testing.assert_allclose(np.exp(fields["z.layer.scale"]), samples["layer.scale"], rtol=1e-6)
