"""Sizing traces a large model before its real call. What the model keeps is still stock's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, SVI, Predictive, Trace_ELBO, autoguide

import numpyro_lowmem as lowmem
from numpyro_lowmem._memory import estimate
from numpyro_lowmem._runtime.forecast import DoesNotFit
from tests.support import KEY, assert_identical

Y = np.linspace(0, 1, 6000, dtype=np.float32)
DRAWS = {"mu": np.float32([0.1, 0.2, 0.3])}


def observe(y, scale):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), scale), obs=y)


def memoising():
    """It marks its work as done in one place, and keeps the result in others."""
    seen, grid = set(), functools.cache(lambda size: jnp.exp(jnp.arange(size) / size))

    class Kept:
        calls = 0

    def model(y):
        if "scale" not in seen:
            seen.add("scale")
            Kept.calls += 1
            Kept.scale = jnp.sqrt(jnp.asarray(y) * 3 + 1) * Kept.calls
        observe(y, Kept.scale + grid(len(y)))

    return model


def sampler(model, cls=lowmem.LowMemMCMC, dense_mass=False, **settings):
    kernel = HMC(model, num_steps=1, trajectory_length=None, step_size=0.01, dense_mass=dense_mass)
    return cls(kernel, num_warmup=0, num_samples=3, progress_bar=False, **settings)


def fitter(model, guide=None, cls=lowmem.LowMemSVI):
    guide = guide or autoguide.AutoDelta(model)
    return cls(model, guide, numpyro.optim.SGD(1e-4), Trace_ELBO())


def draws_of(model, ours, **settings):
    mcmc = sampler(model, lowmem.LowMemMCMC if ours else MCMC, **settings)
    mcmc.run(KEY, Y)
    return mcmc.get_samples()


def fit(model, ours):
    svi = fitter(model, cls=lowmem.LowMemSVI if ours else SVI)
    return svi.get_params(svi.init(KEY, Y))


def predict(model, ours, count=3):
    draws = {"mu": DRAWS["mu"][:count]}
    return (lowmem.BatchedPredictive if ours else Predictive)(model, draws)(KEY, Y)


def score(model, ours):
    return (lowmem if ours else numpyro.infer).log_likelihood(model, DRAWS, Y)


def forecast_first(model, ours):
    assert not ours or sampler(model).forecast(Y).fits
    return draws_of(model, ours)


CALLS = {
    "sampling": draws_of,
    "mapped chains": functools.partial(draws_of, num_chains=2, chain_method=jax.vmap),
    "a fit": fit,
    "a prediction": predict,
    "a lone prediction": functools.partial(predict, count=1),
    "the log-likelihood": score,
    "after a forecast": forecast_first,
}


@pytest.mark.full_but("a fit")
@pytest.mark.parametrize("call", CALLS)
def test_a_model_that_memoises_jax_arrays_gives_stocks_results(call, capsys):
    ours, stock = memoising(), memoising()
    if call == "the log-likelihood":  # stock's first call is inside its loop, and rounds otherwise
        numpyro.handlers.seed(stock, 0)(Y)
    assert_identical(CALLS[call](ours, True), CALLS[call](stock, False))
    assert "could not be sized" not in capsys.readouterr().err


@pytest.mark.full
def test_so_does_a_potential():
    def run(cls):
        weights = functools.cache(lambda: jnp.arange(6000.0) + 1)
        kernel = HMC(
            potential_fn=lambda z: weights() @ z**2, step_size=1e-3, trajectory_length=0.01
        )
        mcmc = cls(kernel, num_warmup=0, num_samples=3, num_chains=2, chain_method=jax.vmap)
        mcmc.progress_bar = False
        mcmc.run(KEY, init_params=jnp.ones((2, 6000)))
        return mcmc.get_samples()

    assert_identical(run(lowmem.LowMemMCMC), run(MCMC))


@pytest.mark.full_but("False")
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_small_model_gets_its_real_call_first(is_dense):
    seen, kept = set(), {}

    def model(y):
        if not seen:
            seen.add("scale")
            kept["scale"] = float(jnp.max(y))
        observe(y, kept["scale"])

    guide = (autoguide.AutoMultivariateNormal if is_dense else autoguide.AutoDelta)(model)
    fitter(model, guide).init(KEY, np.float32([1, 2]))
    assert kept == {"scale": 2}


def test_a_first_call_that_needs_values_is_told_of_and_keeps_no_tracer(capsys):
    doubled, top = functools.cache(lambda: jnp.asarray(Y) * 2), {}

    def model(y):
        if not top:
            top["scale"] = float(doubled().max())
        observe(y, top["scale"])

    fit(model, True)
    assert top == {"scale": 2}
    assert "could not be sized beforehand. ConcretizationTypeError" in capsys.readouterr().err


@pytest.mark.parametrize("is_input_error", [False, True])
def test_where_a_trace_failed_decides_only_whether_that_is_mentioned(
    is_input_error, monkeypatch, capsys
):
    def model(y):
        if isinstance(jnp.zeros(()), jax.core.Tracer):
            raise ValueError("only eagerly")
        observe(y, 1.0)

    monkeypatch.setattr(estimate, "_is_input_error", lambda error: is_input_error)
    assert_identical(predict(model, True, count=1), predict(model, False, count=1))
    assert ("could not be sized" in capsys.readouterr().err) != is_input_error


def test_a_failure_inside_jax_is_not_silent(monkeypatch, capsys):
    def broken(*args):
        raise AttributeError("moved")

    monkeypatch.setattr(jax, "check_tracer_leaks", broken)
    fit(functools.partial(observe, scale=1.0), True)
    assert "could not be sized beforehand. AttributeError: moved" in capsys.readouterr().err


def test_a_model_keeps_the_users_own_arrays_and_may_write_into_its_arguments():
    seen = set()

    def model(data):
        if not seen:
            seen.add("kept")
            data["kept"] = data["y"], data["y"] + 1, jnp.exp(data["y"])
        observe(data["y"], data["kept"][1])

    fitter(model).init(KEY, data := {"y": Y})
    same, more, traced = data["kept"]
    assert same is Y and data["y"] is Y and type(more) is np.ndarray
    assert_identical(traced, jnp.exp(Y))


def test_what_is_memoised_by_id_is_never_taken_for_another_array():
    means = {}

    def model(y):
        numpyro.param("mean", means.setdefault(id(y), float(y.mean())))

    arrays = [Y * 0 + mean for mean in range(8)]
    for y in arrays:
        assert fitter(model, lambda y: None).forecast(y).fits
    assert sorted(set(means.values())) == list(range(8))


def test_a_memoised_array_that_cannot_fit_is_refused_each_time():
    square = functools.cache(lambda: jnp.ones((10**6, 10**6)))
    svi = fitter(lambda y: observe(y, square().sum()))
    for _ in range(2):
        with pytest.raises(DoesNotFit, match=r"shape \(1000000, 1000000\)"):
            svi.init(KEY, Y)


def test_a_guide_of_the_users_sets_itself_up_in_the_real_call():
    class Guide:
        def __init__(self):
            self.starts = {}

        def __call__(self, y):
            if not self.starts:
                self.starts["mu"] = jax.random.uniform(numpyro.prng_key())
            numpyro.param("other", lambda key: jax.random.uniform(key))
            numpyro.sample("mu", dist.Delta(numpyro.param("at", self.starts["mu"])))

    ours, stock = (fitter(memoising(), Guide(), cls) for cls in (lowmem.LowMemSVI, SVI))
    assert ours.forecast(Y).fits and not ours.guide.starts
    assert_identical(ours.init(jax.random.key(1), Y), stock.init(jax.random.key(1), Y))
