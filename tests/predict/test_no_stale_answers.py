"""Latents that are drawn afresh or summed out."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy.special import logsumexp
from scipy.stats import norm

from numpyro_lowmem import BatchedPredictive
from numpyro_lowmem._map.function import Samples
from numpyro_lowmem._map.pointwise import trace_marginal_likelihood
from numpyro_lowmem._map.validation import RequireLatents
from numpyro_lowmem._runtime.types import Arguments
from tests.support import KEY, assert_identical

SUMMED = {"infer": {"enumerate": "parallel"}}


def groups(count):
    scale = numpyro.deterministic("scale", jnp.exp(numpyro.sample("log_scale", dist.Normal())))
    with numpyro.plate("groups", count):
        effect = numpyro.deterministic("effect", scale * numpyro.sample("u", dist.Normal()))
        numpyro.sample("y", dist.Normal(effect, 0.1))


DRAWS = {"log_scale": np.zeros(5, "f4"), "scale": np.full(5, 9, "f4")}
DRAWS |= {"u": np.ones((5, 3), "f4"), "effect": np.ones((5, 3), "f4")}


@pytest.mark.full_but("False")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("excludes", [True, False])
def test_a_redrawn_latent_and_the_sites_below_it_are_fresh(excludes):
    rest = {name: DRAWS[name] for name in ("log_scale", "scale")}
    stock = Predictive(groups, rest, exclude_deterministic=excludes)(KEY, 4)
    ours = BatchedPredictive(groups, DRAWS, exclude_deterministic=excludes, redraw=["u", "effect"])
    assert_identical(ours(KEY, 4), stock)
    np.testing.assert_allclose(jax.jit(ours, static_argnums=1)(KEY, 4)["y"], stock["y"], 1e-4)


def test_a_guides_latent_is_redrawn_too():
    def guide(count):
        numpyro.sample("log_scale", dist.Delta(0.0))
        numpyro.sample("u", dist.Delta(jnp.full(3, 50.0)))

    found = BatchedPredictive(groups, guide=guide, num_samples=5, redraw="u")(KEY, 4)
    assert found["y"].shape == (5, 4) and abs(found["y"]).max() < 6 and (found["scale"] == 1).all()


def test_a_guide_that_has_not_met_its_data_is_named_as_the_cause(store):
    params = {"log_scale_auto_loc": 1.0, "log_scale_auto_scale": 1.0}
    settings = {"guide": AutoNormal(groups), "params": params, "num_samples": 2, "store": store}
    with pytest.raises(ValueError, match="svi.init with the data"):
        BatchedPredictive(groups, **settings)(KEY, 3)


def test_redrawing_a_deterministic_site_alone_is_refused():
    def with_intercept(count):
        numpyro.deterministic("mu", numpyro.sample("mu_base", dist.Normal()) + jnp.zeros(count))

    predictive = BatchedPredictive(groups, DRAWS, redraw="effect")
    for call in (predictive, jax.jit(predictive, static_argnums=1)):
        with pytest.raises(ValueError, match="'effect', which is a deterministic site"):
            call(KEY, 3)
    with pytest.raises(ValueError, match="'mu', which is a deterministic site"):
        BatchedPredictive(with_intercept, {"mu_base": np.zeros(5, "f4")}, redraw="mu")(KEY, 3)


@pytest.mark.parametrize("config", [{"u": LocScaleReparam(0)}, {"u": TransformReparam()}])
def test_a_reparameterised_site_is_redrawn_by_its_own_name(config):
    @numpyro.handlers.reparam(config=config)
    def model(count):
        scale = numpyro.sample("scale", dist.ImproperUniform(dist.constraints.positive, (), ()))
        prior = dist.Normal(0.0, scale)
        if isinstance(config["u"], TransformReparam):
            prior = dist.TransformedDistribution(dist.Normal(), AffineTransform(0.0, scale))
        with numpyro.plate("groups", count):
            numpyro.sample("u", prior)

    rest = {"scale": DRAWS["scale"]}
    fitted = rest | dict.fromkeys(("u", "u_decentered", "u_base"), DRAWS["u"])
    ours = BatchedPredictive(model, fitted, redraw="u")(KEY, 4)
    assert_identical(ours, Predictive(model, rest)(KEY, 4))


def pointwise(model, *args):
    samples = Samples.of({"gap": np.full(1, 30, "f4")}, 1)
    function = trace_marginal_likelihood(
        RequireLatents(model, samples, None), samples, Arguments(args, {})
    )
    (stage,) = function.stages
    values = jax.jit(lambda gap: stage([gap], []))(np.float32(30))
    return dict(zip(sorted(function.shapes), values, strict=True))


def test_labels_are_summed_out_given_the_other_observations():
    """A label for all, one for each group, and one for each row. The classes are far apart."""

    def model(y, other):
        gap = numpyro.sample("gap", dist.Normal())
        top = numpyro.sample("top", dist.Bernoulli(0.3), **SUMMED)
        with numpyro.plate("groups", 2):
            group = numpyro.sample("group", dist.Bernoulli(0.2 + 0.5 * top), **SUMMED)
            with numpyro.handlers.scale(scale=3.0):
                numpyro.sample("other", dist.Normal(group), obs=other)
            with numpyro.plate("rows", 2):
                row = numpyro.sample("row", dist.Bernoulli(0.1 + 0.6 * group), **SUMMED)
                numpyro.sample("y", dist.Normal(gap * row + top), obs=y)

    y, other = np.array([[0.4, 30.2], [31.0, 29.5]]), np.array([0.2, 1.5])
    priors, of_y, of_other = [], [], []
    for top, *labels in itertools.product((0, 1), repeat=7):
        group, row = np.array(labels[:2]), np.reshape(labels[2:], (2, 2))
        chances = [(top, 0.3), (group, 0.2 + 0.5 * top), (row, 0.1 + 0.6 * group)]
        priors.append(sum(np.log(np.where(x, p, 1 - p)).sum() for x, p in chances))
        of_y.append(norm.logpdf(y, 30 * row + top))
        of_other.append(norm.logpdf(other, group))
    joint = np.array(priors) + np.sum(of_y, (1, 2)) + 3 * np.sum(of_other, 1)
    found = pointwise(model, y, other)
    for name, own, scale in (("y", of_y, 1), ("other", of_other, 3)):
        rest = joint - scale * (own := np.moveaxis(own, 0, -1))
        expected = logsumexp(rest + own, -1) - logsumexp(rest, -1)
        np.testing.assert_allclose(found[name], expected, 1e-4)


def test_a_label_that_an_observation_rules_out_counts_when_that_is_left_out():
    def model(y):
        numpyro.sample("gap", dist.Normal())
        label = numpyro.sample("label", dist.Bernoulli(0.5), **SUMMED)
        with numpyro.plate("rows", 2):
            numpyro.factor("y", jnp.log(jnp.where(y, 0.5 * label, 1 - 0.5 * label)))

    found = pointwise(model, np.array([True, False]))["y"]
    np.testing.assert_allclose(np.exp(found), [0.125 / 0.75, 0.5], 1e-5)


def test_what_cannot_be_summed_out_is_refused():
    def markov(y):
        def step(state, y):
            state = numpyro.sample("state", dist.Bernoulli(0.2 + 0.5 * state), **SUMMED)
            return state, numpyro.sample("y", dist.Normal(state), obs=y)

        scan(step, 0, y)

    def without_plate(y):
        label = numpyro.sample("label", dist.Bernoulli(jnp.full(3, 0.5)), **SUMMED)
        numpyro.sample("y", dist.Normal(label), obs=y)

    def unmarked(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("label", dist.Bernoulli(0.5))), obs=y)

    refusals = {markov: "Markov chain", without_plate: "in no plate", unmarked: "no draws of"}
    for model, words in refusals.items():
        with pytest.raises(ValueError, match=words):
            pointwise(model, jnp.ones(3))
