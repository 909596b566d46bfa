"""A bad row is named by its site and its index."""

import threading
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, Trace_ELBO, autoguide

from numpyro_lowmem import LowMemMCMC, LowMemSVI, LowRankNUTS, chunked
from tests.support import KEY

ROWS, BAD = 3000, 1234


def model(flux, error, convert=lambda error: error):
    level = numpyro.sample("level", dist.Normal())
    with numpyro.plate("rows", len(flux)):
        numpyro.sample("flux", dist.Normal(level, convert(error)), obs=flux)


def sampling(cls, kernel):
    return lambda own, *data: cls(kernel(own), num_warmup=1, num_samples=1).run(KEY, *data)


def fitting(own, *data):
    svi = LowMemSVI(own, autoguide.AutoNormal(own), numpyro.optim.Adam(0.1), Trace_ELBO())
    svi.run(KEY, 2, *data, progress_bar=False)


DRIVERS = {"ours": sampling(LowMemMCMC, NUTS), "low-rank": sampling(LowMemMCMC, LowRankNUTS)}
DRIVERS |= {"SVI": fitting}


@pytest.mark.full_but("asarray0-stock")
@pytest.mark.parametrize("driver", [*DRIVERS, "stock"])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_an_invalid_parameter_is_named(driver, convert):
    error = np.where(np.arange(ROWS) >= BAD, 0.0, 1.0)
    run = DRIVERS.get(driver, sampling(MCMC, NUTS))
    with pytest.raises(ValueError, match=f"'flux' got an invalid scale .* index {BAD}"):
        run(chunked(model, size=256), np.zeros(ROWS), error, convert)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize("driver", DRIVERS)
def test_a_missing_observation_is_named(driver):
    flux = np.where(np.arange(ROWS) == BAD, np.nan, 0.0)
    with pytest.raises(RuntimeError, match=f"'flux'.* index {BAD}"):
        DRIVERS[driver](chunked(model, size=256), flux, np.ones(ROWS))


def test_a_warning_of_log_prob_waits_for_the_density_and_spares_other_threads():
    class Noisy(dist.Normal):
        def log_prob(self, value):
            warnings.warn("from the density", FutureWarning, stacklevel=1)
            other = threading.Thread(target=warnings.warn, args=["from another thread"])
            other.start()
            other.join()
            return super().log_prob(value)

    def noisy(y):
        numpyro.sample("y", Noisy(), obs=y)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        site = numpyro.handlers.trace(chunked(noisy, size=4)).get_trace(np.zeros(9))["y"]
    assert [str(x.message) for x in seen] == ["from another thread"]
    with pytest.warns(FutureWarning, match="from the density"):
        site["fn"].log_prob(site["value"])
