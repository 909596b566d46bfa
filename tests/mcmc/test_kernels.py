"""Every kernel with every chain method, against stock with the same key."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer

from numpyro_lowmem import LowMemMCMC, open_run
from tests.support import KEY, X, Y, assert_identical, assert_same_run, regression, stop_after


def mixture():
    c = numpyro.sample("c", dist.Categorical(jnp.array([0.2, 0.3, 0.5])))
    x = numpyro.sample("x", dist.Normal(jnp.array([-1.0, 0.0, 1.0])[c], 0.7))
    numpyro.deterministic("square", x**2)


def pair():
    x = numpyro.sample("x", dist.Normal(0, 2))
    y = numpyro.sample("y", dist.Normal(0, 2))
    numpyro.sample("obs", dist.Normal(x + y, 1), obs=1.0)


def draw_x(rng_key, gibbs_sites, hmc_sites):
    return {"x": 0.8 * (1 - hmc_sites["y"]) + 0.8**0.5 * jax.random.normal(rng_key)}


def subsampled():
    loc = numpyro.sample("loc", dist.Normal())
    with numpyro.plate("rows", len(Y), subsample_size=6):
        numpyro.sample("y", dist.Normal(loc, 2), obs=numpyro.subsample(jnp.asarray(Y), 0))


KERNELS = {
    "NUTS": lambda: infer.NUTS(regression),
    "HMC": lambda: infer.HMC(regression, dense_mass=True, trajectory_length=1.0),
    "SA": lambda: infer.SA(regression),
    "BarkerMH": lambda: infer.BarkerMH(regression),
    "MixedHMC": lambda: infer.MixedHMC(infer.HMC(mixture, trajectory_length=1.2)),
    "HMCGibbs": lambda: infer.HMCGibbs(infer.HMC(pair), draw_x, ["x"]),
    "DiscreteHMCGibbs": lambda: infer.DiscreteHMCGibbs(infer.HMC(mixture)),
    "HMCECS": lambda: infer.HMCECS(infer.HMC(subsampled), num_blocks=2),
    "AIES": lambda: infer.AIES(regression),
    "ESS": lambda: infer.ESS(regression),
}
METHODS = {"sequential": "sequential", "parallel": "parallel", "callable": jax.vmap}
CASES = [
    *((name, method) for name in list(KERNELS)[:-2] for method in ("sequential", "parallel")),
    ("HMC", "callable"),
    ("HMCECS", "callable"),
    *(
        pytest.param(name, "callable", marks=pytest.mark.slow)
        for name in ("NUTS", "SA", "BarkerMH", "MixedHMC", "HMCGibbs", "DiscreteHMCGibbs")
    ),
    *((name, "vectorized") for name in ("NUTS", "HMC", "AIES", "ESS")),
]


@pytest.mark.full_but("NUTS-sequential")
@pytest.mark.parametrize("name, method", CASES)
def test_a_run_broken_in_warmup_and_in_sampling_has_stocks_draws(name, method, store):
    settings = {
        "num_warmup": 25,
        "num_samples": 20,
        "num_chains": 6 if name in ("AIES", "ESS") else 2,
        "chain_method": METHODS.get(method, method),
        "progress_bar": False,
    }
    extra = ("potential_energy", "accept_prob") if name in ("NUTS", "HMC", "BarkerMH") else ()
    stock = infer.MCMC(KERNELS[name](), **settings)
    stock.run(KEY, extra_fields=extra)

    class Crash(Exception):
        pass

    crashes = {"warmup": 14, "sample": 32}

    def crash(progress):
        if crashes.get(progress.phase) == progress.num_steps[0]:
            del crashes[progress.phase]
            raise Crash

    ours = LowMemMCMC(
        KERNELS[name](), store=store, if_exists="resume", block_size=7, callback=crash, **settings
    )
    for draws in (0, 7):
        with pytest.raises(Crash):
            ours.run(KEY, extra_fields=extra)
        assert set(open_run(store).num_draws) == {draws}
    ours.run(KEY, extra_fields=extra)
    assert_same_run(ours, stock)
    assert_same_run(open_run(store), stock)
    assert_identical(ours.last_state.z, stock.last_state.z)
    assert_identical(ours.last_state.rng_key, stock.last_state.rng_key)


@pytest.mark.slow
@pytest.mark.skipif(numpyro.__version__ < "0.22", reason="stock cannot initialise a proxy twice")
def test_a_taylor_proxy_is_bit_identical_except_on_several_devices_where_stock_is_not_either():
    """Under `pmap` stock compiles the proxy's sums over the data into the sampler, and rounds
    them otherwise than the eager `init` that we, and its own sequential method, use."""

    def draws(cls, method):
        proxy = infer.HMCECS.taylor_proxy({"loc": 0.5})
        kernel = infer.HMCECS(infer.HMC(subsampled), num_blocks=2, proxy=proxy)
        mcmc = cls(kernel, num_warmup=25, num_samples=20, num_chains=2, chain_method=method)
        mcmc.progress_bar = False
        mcmc.run(KEY)
        return mcmc.get_samples()["loc"]

    sequential, parallel = draws(infer.MCMC, "sequential"), draws(infer.MCMC, "parallel")
    assert_identical(draws(LowMemMCMC, "sequential"), sequential)
    ours = draws(LowMemMCMC, "parallel")
    np.testing.assert_allclose(ours, parallel, atol=1e-3)
    # We are no further from stock's parallel draws than its own sequential ones are.
    assert np.abs(ours - parallel).max() <= 2 * np.abs(sequential - parallel).max()


@pytest.mark.full
@pytest.mark.skipif(numpyro.__version__ < "0.22", reason="stock cannot initialise a proxy twice")
def test_a_forecast_for_other_data_leaves_the_kernel_its_taylor_proxy():
    def model(y):
        loc = numpyro.sample("loc", dist.Normal())
        with numpyro.plate("rows", len(y), subsample_size=6):
            numpyro.sample("y", dist.Normal(loc, 2), obs=numpyro.subsample(jnp.asarray(y), 0))

    proxy = infer.HMCECS.taylor_proxy({"loc": 0.5})
    kernel = infer.HMCECS(infer.HMC(model), num_blocks=2, proxy=proxy)
    mcmc = LowMemMCMC(kernel, num_warmup=5, num_samples=5, progress_bar=False)
    mcmc.warmup(KEY, Y)
    mcmc.run(KEY, Y)
    draws = mcmc.get_samples()
    mcmc.forecast(Y + 3)
    mcmc.run(KEY, Y)
    assert_identical(mcmc.get_samples(), draws)


@pytest.mark.full
def test_chains_in_threads_have_the_sequential_draws():
    settings = {"num_warmup": 30, "num_samples": 30, "num_chains": 3, "progress_bar": False}
    stock = infer.MCMC(infer.NUTS(regression), chain_method="sequential", **settings)
    ours = LowMemMCMC(infer.NUTS(regression), block_size=4, **settings)
    for mcmc in (stock, ours):
        mcmc.run(KEY, X, y=Y, extra_fields=("z.sigma",))
    assert_identical(ours.get_samples(), stock.get_samples())
    assert_identical(ours.get_extra_fields()["z.sigma"], stock.get_extra_fields()["z.sigma"])
    assert_identical(ours.last_state, stock.last_state)


@pytest.mark.full
def test_vectorized_sa_runs_where_stock_raises():
    ours = LowMemMCMC(
        infer.SA(pair), num_warmup=2000, num_samples=4000, num_chains=2, chain_method="vectorized"
    )
    ours.run(KEY)
    draws = ours.get_samples()
    assert np.mean(draws["x"] + draws["y"]) == pytest.approx(8 / 9, abs=0.15)


@pytest.mark.full
def test_barker_with_jit_model_args_fits_the_new_data():
    mcmc = LowMemMCMC(
        infer.BarkerMH(regression), num_warmup=500, num_samples=500, jit_model_args=True
    )
    for shift in (0.0, 3.0):
        mcmc.run(KEY, X, Y + shift)
        assert mcmc.get_samples()["beta"][:, 0].mean() == pytest.approx(0.5 + shift, abs=0.3)


@pytest.mark.full
def test_gibbs_kernels_use_the_runs_key_after_warmup():
    mcmc = LowMemMCMC(KERNELS["DiscreteHMCGibbs"](), num_warmup=10, num_samples=10)
    mcmc.warmup(KEY)
    draws = []
    for seed in (1, 2, 1):
        mcmc.run(jax.random.key(seed))
        draws.append(mcmc.get_samples()["x"])
    assert not np.array_equal(draws[0], draws[1])
    assert_identical(draws[0], draws[2])


@pytest.mark.full
def test_a_vectorized_kernel_can_be_run_again_on_other_data():
    settings = {"num_warmup": 10, "num_samples": 10, "num_chains": 2, "chain_method": "vectorized"}
    kernel = lambda: infer.HMC(regression, trajectory_length=0.5)  # noqa: E731
    ours, stock = LowMemMCMC(kernel(), **settings), infer.MCMC(kernel(), **settings)
    ours.run(KEY, X, Y)
    ours.run(KEY, X[:8], Y[:8])
    stock.run(KEY, X[:8], Y[:8])
    assert_same_run(ours, stock)


@pytest.mark.full
def test_a_run_begun_on_two_devices_resumes_on_one(store, monkeypatch):
    settings = {"num_warmup": 10, "num_samples": 10, "num_chains": 2, "block_size": 5}
    settings |= {"store": store, "if_exists": "resume"}
    LowMemMCMC(KERNELS["BarkerMH"](), callback=stop_after(3), **settings).run(KEY)
    before = open_run(store).get_samples(True)["sigma"]
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    mcmc = LowMemMCMC(KERNELS["BarkerMH"](), **settings)
    with pytest.warns(UserWarning, match="may not be bit-identical"):
        mcmc.run(KEY)
    assert open_run(store).complete
    assert_identical(mcmc.get_samples(True)["sigma"][:, :5], before)
