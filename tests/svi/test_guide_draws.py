"""What an automatic guide draws is what was fitted: with the model's params, from its own keys."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO, autoguide as stock
from numpyro.infer.reparam import NeuTraReparam
from numpyro.primitives import mutable

from numpyro_lowmem import LowMemSVI, options
from numpyro_lowmem._svi import sample_posterior
from numpyro_lowmem.infer import autoguide as ours
from tests.support import KEY, X, assert_identical

FITTED = {"gain": jnp.array(3.0), "shares": jnp.array([0.25, 0.75])}


def started(model, guide, *args, cls=SVI):
    svi = cls(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    return svi.get_params(svi.init(KEY, *args))


def with_params(x=X):
    gain = numpyro.param("gain", 1.0, constraint=dist.constraints.positive)
    shares = numpyro.param("shares", jnp.full(2, 0.5), constraint=dist.constraints.simplex)
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.deterministic("mean", gain * shares[0] * slope * x)


def assert_fitted(draws, x=X):
    expected = 0.75 * np.asarray(draws["slope"])[..., None] * x
    np.testing.assert_allclose(draws["mean"], expected, 1e-5)


@pytest.mark.parametrize(
    "family, cls",
    [
        pytest.param(ours.AutoNormal, SVI, marks=pytest.mark.full),
        (ours.AutoDelta, SVI),
        pytest.param(ours.AutoLowRankMultivariateNormal, SVI, marks=pytest.mark.full),
        pytest.param(ours.AutoLaplaceApproximation, SVI, marks=pytest.mark.full),
        (stock.AutoNormal, LowMemSVI),
        (stock.AutoDiagonalNormal, LowMemSVI),
    ],
)
def test_deterministic_sites_have_the_fitted_params_and_the_given_arguments(family, cls):
    params = started(with_params, guide := family(with_params), cls=cls) | FITTED
    if family is not ours.AutoLaplaceApproximation:  # stock's holds a local function
        guide = pickle.loads(pickle.dumps(guide))
    assert_fitted(guide.sample_posterior(KEY, params, sample_shape=(3,)))
    assert_fitted(guide.sample_posterior(KEY, params, 2 * X[:5], sample_shape=(3,)), 2 * X[:5])
    if family is not ours.AutoDelta:
        assert_fitted(guide.median(params))
        assert_fitted(guide.quantiles(params, [0.1, 0.5, 0.9]))


def test_neutra_has_the_fitted_params_too():
    params = started(with_params, guide := ours.AutoDiagonalNormal(with_params)) | FITTED
    assert_fitted(NeuTraReparam(guide, params).transform_sample(jnp.ones((3, 1))))


@pytest.mark.full
@pytest.mark.parametrize("limit", [0, 2**20], ids=["in batches", "at once"])
def test_an_observation_that_is_left_out_is_drawn_anew_for_each_draw(limit, monkeypatch):
    def model(y=None):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.deterministic("error", numpyro.sample("y", dist.Normal(mean), obs=y) - mean)

    monkeypatch.setattr(sample_posterior, "_ONE_BATCH_BYTES", limit)
    params = started(model, guide := ours.AutoNormal(model), 1.0)
    draws = guide.sample_posterior(KEY, params, None, sample_shape=(2, 1000))
    assert draws["error"].std() == pytest.approx(1, abs=0.07)
    assert abs(np.corrcoef(np.ravel(draws["mean"]), np.ravel(draws["error"]))[0, 1]) < 0.1


@pytest.mark.parametrize("family", [ours.AutoNormal, ours.AutoDelta])
def test_arguments_with_more_groups_than_were_fitted_are_refused(family):
    def model(count):
        effect = numpyro.sample("effect", dist.Normal().expand([count]))
        numpyro.deterministic("last", effect[jnp.array([count - 1])])

    params = started(model, guide := family(model), 3)
    with pytest.raises(ValueError, match=r"'effect' have the shape \(3,\).*\(5,\)"):
        guide.sample_posterior(KEY, params, 5)


def pair():
    first = numpyro.sample("first", dist.Normal())
    numpyro.deterministic("sum", first + numpyro.sample("second", dist.Uniform(-1, 1)))


def in_parts(module, model=pair, second="AutoNormal", also=()):
    def only(*names):
        return handlers.block(handlers.seed(model, 0), expose=names)

    guide = module.AutoGuideList(model)
    guide.append(module.AutoNormal(only("first")))
    guide.append(getattr(module, second)(only("second", *also)))
    return guide


@pytest.mark.parametrize("module, cls", [(ours, SVI), (stock, LowMemSVI)])
def test_the_parts_of_a_list_are_drawn_independently(module, cls):
    params = started(pair, guide := in_parts(module), cls=cls)
    draws = guide.sample_posterior(KEY, params, sample_shape=(1000,))
    assert abs(np.corrcoef(draws["first"], draws["second"])[0, 1]) < 0.12


@pytest.mark.full
def test_a_list_has_the_same_draws_in_batches(monkeypatch):
    params = started(pair, guide := in_parts(ours))
    whole = guide.sample_posterior(KEY, params, sample_shape=(1000,))
    monkeypatch.setattr(sample_posterior, "_ONE_BATCH_BYTES", 0)
    with options(memory_budget="4kB"):
        for name, draws in guide.sample_posterior(KEY, params, sample_shape=(1000,)).items():
            np.testing.assert_allclose(draws, whole[name], atol=1e-6)


def test_a_list_with_one_random_part_keeps_stocks_bits():
    guides = [in_parts(module, second="AutoDelta") for module in (ours, stock)]
    params = [started(pair, guide) for guide in guides]
    assert_identical(*params)
    assert_identical(*(g.sample_posterior(KEY, params[0], sample_shape=(3,)) for g in guides))


def test_a_part_that_sees_a_deterministic_site_is_refused():
    with pytest.raises(ValueError, match="Part 1.*'sum'.*handlers.block"):
        started(pair, in_parts(ours, also=["sum"]))


def test_a_list_follows_a_support_across_its_parts_under_stocks_svi():
    def model():
        first = numpyro.sample("first", dist.Normal())
        numpyro.sample("second", dist.Uniform(first, first + 0.01))

    params = started(model, guide := in_parts(ours, model))
    draws = jax.jit(lambda: guide.sample_posterior(KEY, params, sample_shape=(50,)))()
    np.testing.assert_allclose(draws["second"] - draws["first"], 0.005, atol=0.005)


def test_a_support_that_depends_on_a_mutable_state_is_refused():
    def model():
        state = mutable("state", {"top": jnp.array(2.0)})
        numpyro.sample("part", dist.Uniform(0, state["top"]))

    with pytest.raises(ValueError, match="support of 'part' depends on 'state'"):
        started(model, ours.AutoNormal(model))


@pytest.mark.full
@pytest.mark.parametrize("module, cls", [(ours, SVI), (stock, LowMemSVI)])
def test_a_dependent_latent_that_is_local_to_semi_dais_is_refused(module, cls):
    def shared():
        return numpyro.sample("top", dist.LogNormal())

    def local(top):
        with numpyro.plate("rows", 4, subsample_size=2):
            numpyro.sample("part", dist.Uniform(0, top))

    def model():
        local(shared())

    guide = module.AutoSemiDAIS(model, local, module.AutoNormal(shared), K=1)
    with pytest.raises(ValueError, match="support of 'part' depends on 'top'"):
        started(model, guide, cls=cls)
