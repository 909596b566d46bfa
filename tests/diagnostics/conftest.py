"""Draws with known faults, a chunked source that counts, and ArviZ of either generation."""

import math
import warnings

import numpy as np
import pytest
import scipy.signal

from numpyro_lowmem._arrays.draw_array import DrawArray
from numpyro_lowmem._arrays.sources import MemorySource


class CountingSource(MemorySource):
    """Charges each read for every chunk that it touches, as a store does."""

    def __init__(self, values, chunks):
        super().__init__(values)
        self.chunks = chunks
        self.bytes_read = 0

    def read(self, selection):
        touched = (
            min(math.ceil(axis.stop / chunk) * chunk, size) - axis.start // chunk * chunk
            for axis, chunk, size in zip(selection, self.chunks, self.shape, strict=True)
        )
        self.bytes_read += math.prod(touched) * self.dtype.itemsize
        return super().read(selection).copy()


@pytest.fixture
def stored(monkeypatch):
    """Make a `DrawArray` that refuses to be loaded whole; returns it and its source."""
    monkeypatch.setattr(DrawArray, "to_numpy", lambda _: pytest.fail("loaded a lazy array"))

    def make(values, chunks, merged=False):
        source = CountingSource(values, chunks)
        return DrawArray(source, merged), source

    return make


@pytest.fixture(scope="session")
def autoregressive():
    """Make draws (chain, draw, element), with one lag-one correlation for each element."""

    def make(rng, chains, draws, correlations):
        columns = [
            scipy.signal.lfilter([1], [1, -phi], rng.normal(size=(chains, draws)))
            for phi in correlations
        ]
        return np.stack(columns, axis=-1)

    return make


@pytest.fixture(scope="session")
def az():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("arviz")


@pytest.fixture(scope="session")
def old_arviz(az):
    return az.__version__.startswith("0.")


@pytest.fixture(scope="session")
def arviz_data(az, old_arviz):
    return lambda **groups: az.from_dict(**groups) if old_arviz else az.from_dict(groups)


@pytest.fixture(scope="session")
def robust_fit():
    """A real run with heavy tails, and its pointwise log-likelihood, which has outliers."""
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS, log_likelihood

    y = np.random.default_rng(0).standard_cauchy(30).astype(np.float32)

    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        sigma = numpyro.sample("sigma", dist.HalfCauchy(1))
        numpyro.sample("wild", dist.Cauchy(0, 1).expand([3]))
        numpyro.sample("y", dist.Normal(mu, sigma), obs=y)

    mcmc = MCMC(
        NUTS(model, max_tree_depth=6),
        num_warmup=150,
        num_samples=400,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    return mcmc, np.asarray(log_likelihood(model, mcmc.get_samples(True), batch_ndims=2)["y"])
