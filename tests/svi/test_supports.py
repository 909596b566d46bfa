"""An automatic guide follows a support that depends on a latent or a param, or is refused."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO, autoguide as stock
from numpyro.infer.reparam import NeuTraReparam
from numpyro.infer.util import constrain_fn, log_density, potential_energy

from numpyro_lowmem import BatchedPredictive, LowMemSVI, ResumeError, chunked, open_run
from numpyro_lowmem.infer import autoguide as ours
from tests.support import KEY, assert_identical

Y = np.full(20, 8.0, np.float32)


def nested(y=Y):
    top = numpyro.sample("top", dist.LogNormal(0, 1))
    part = numpyro.sample("part", dist.Uniform(0, top))
    numpyro.deterministic("rest", top - part)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(part, 0.5), obs=y)


def make(model, guide, cls=LowMemSVI, loss=Trace_ELBO):
    optimiser = numpyro.optim.Adam(lambda step: 0.1 / (1 + step / 200), b2=0.99)
    return cls(model, guide, optimiser, loss())


def only(model, *names):
    return handlers.block(handlers.seed(model, 0), expose=names)


def in_parts(model, first=stock.AutoNormal):
    guide = stock.AutoGuideList(model)
    guide.append(first(only(model, "part")))
    guide.append(ours.AutoDiagonalNormal(only(model, "top"), prefix="top"))
    return guide


class Inheriting(stock.AutoNormal):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


@pytest.mark.full_but("in_parts-LowMemSVI")
@pytest.mark.parametrize(
    "family, cls",
    [
        (ours.AutoNormal, SVI),
        (ours.AutoLowRankMultivariateNormal, LowMemSVI),
        (in_parts, LowMemSVI),
    ],
)
def test_the_fit_and_everything_drawn_from_it_are_right(family, cls):
    guide = family(nested)
    params = make(nested, guide, cls).run(KEY, 3000, progress_bar=False).params
    drawn = guide.sample_posterior(KEY, params, sample_shape=(2, 1000))
    predicted = Predictive(guide, params=params, num_samples=2000)(KEY)
    for draws in drawn, predicted:
        assert draws["part"].mean() == pytest.approx(8, abs=0.15)
        assert (draws["part"] < draws["top"]).all()
    median, quantiles = guide.median(params), guide.quantiles(params, [0.1, 0.5, 0.9])
    expected = np.quantile(drawn["part"], [0.1, 0.5, 0.9])
    np.testing.assert_allclose(quantiles["part"], expected, atol=0.2 * drawn["part"].std())
    assert median["part"] == pytest.approx(float(quantiles["part"][1]), rel=1e-6)
    if family is not in_parts:
        np.testing.assert_allclose(drawn["rest"], drawn["top"] - drawn["part"], atol=1e-5)


@pytest.mark.full
def test_a_point_estimate_is_the_mode_and_a_mended_stock_guide_can_be_pickled():
    guide = stock.AutoDelta(nested)
    params = make(nested, guide).run(KEY, 3000).params
    assert "part_auto_loc" not in params  # it would pass for the estimate
    guide = pickle.loads(pickle.dumps(guide))
    # With `top` at its bound, `part` maximises -2 log(x) - log(x)²/2 - 40 (x - 8)².
    assert guide.median(params)["part"] == pytest.approx(7.9936, abs=0.002)
    draws = guide.sample_posterior(KEY, params, sample_shape=(3,))
    assert draws["rest"].shape == (3,) and (draws["rest"] > 0).all()


def upper_bound():
    top = numpyro.sample("top", dist.Normal())
    numpyro.sample("part", dist.TruncatedNormal(jnp.zeros(2), high=top).to_event())


def chain_of_bounds():
    top = numpyro.sample("top", dist.LogNormal())
    with numpyro.plate("groups", 2):
        part = numpyro.sample("part", dist.Uniform(0, top))
        numpyro.sample("least", dist.ImproperUniform(dist.constraints.interval(0, part), (2,), ()))


def scanned(reverse=False):
    def step(last, _):
        return numpyro.sample("part", dist.Uniform(last, last + 0.5)), None

    scan(step, 0.0, None, length=3, reverse=reverse)


@pytest.mark.full
@pytest.mark.parametrize(
    "model, family",
    [
        (upper_bound, stock.AutoDiagonalNormal),
        (chain_of_bounds, Inheriting),
        (scanned, ours.AutoNormal),
        (lambda: scanned(reverse=True), ours.AutoNormal),
        (chunked(nested, rows="y"), ours.AutoNormal),
    ],
)
def test_the_guides_density_is_that_of_a_gaussian_in_the_coordinates_of_mcmc(model, family):
    args = (Y,) if getattr(model, "__name__", "nested") == "nested" else ()
    guide = family(model)
    make(model, guide).init(KEY, *args)
    log_q, trace = log_density(handlers.seed(guide, 1), args, {}, {})
    latents = {n: s["value"] for n, s in trace.items() if s["type"] == "sample" and n[0] != "_"}
    log_p, _ = log_density(model, args, {}, latents)

    free = {n: trace.get(f"_{n}_unconstrained", trace[n])["value"] for n in latents}
    if "top" in free and model is not upper_bound:
        free["top"] = jnp.log(free["top"])
    if "auto_loc" in trace:
        gaussian = trace["_auto_latent"]["fn"].log_prob(trace["_auto_latent"]["value"]).sum()
    else:
        normals = {n: dist.Normal(trace[f"{n}_auto_loc"]["value"], 0.1) for n in free}
        gaussian = sum(normals[n].log_prob(free[n]).sum() for n in free)
    assert np.isfinite(log_p)
    expected = -potential_energy(model, args, {}, free) - gaussian
    np.testing.assert_allclose(log_p - log_q, expected, 1e-4)


@pytest.mark.full
def test_laplaces_precision_is_the_hessian_of_the_potential():
    guide = stock.AutoLaplaceApproximation(upper_bound)
    make(upper_bound, guide).init(KEY)

    def potential(x):
        return potential_energy(upper_bound, (), {}, {"top": x[0], "part": x[1:]})

    def both(loc):
        return guide.get_posterior({"auto_loc": loc}).precision_matrix, jax.hessian(potential)(loc)

    np.testing.assert_allclose(*jax.jit(both)(jnp.zeros(3)), atol=1e-4)


def test_neutra_constrains_its_draws_as_its_potential_does():
    guide = ours.AutoDiagonalNormal(upper_bound)
    svi = make(upper_bound, guide)
    neutra = NeuTraReparam(guide, svi.get_params(svi.init(KEY)))
    point = jnp.array([3.0, -20.0, 9.0])
    inside = constrain_fn(neutra.reparam(upper_bound), (), {}, {"auto_shared_latent": point}, True)
    outside = neutra.transform_sample(point[None])
    np.testing.assert_allclose(outside["part"][0], inside["part"], 1e-5)


@pytest.mark.full
def test_a_support_follows_a_param():
    def model():
        low = numpyro.param("low", 1.0, constraint=dist.constraints.positive)
        part = numpyro.sample("part", dist.Uniform(low, low + 1))
        numpyro.sample("y", dist.Normal(part, 0.5), obs=Y)

    guide = stock.AutoNormal(model)
    wrapped = handlers.scale(lambda: guide(), 1.0)  # it is found wherever it is called
    params = make(model, wrapped, loss=TraceMeanField_ELBO).run(KEY, 2000).params
    assert guide.median(params)["part"] == pytest.approx(8, abs=0.1)
    assert 7 < params["low"] < 8


@pytest.mark.full
def test_a_subsampled_latent_has_the_bounds_of_its_own_rows():
    limits = jnp.array([1.0, 10.0, 100.0, 1000.0])

    def model():
        with numpyro.plate("rows", 4, subsample_size=2) as rows:
            numpyro.sample("part", dist.Uniform(0, limits[rows]))

    guide = ours.AutoNormal(model)
    result = make(model, guide).run(KEY, 2000)
    np.testing.assert_allclose(guide.median(result.params)["part"] / limits, 0.5, atol=0.1)
    assert result.losses[-1000:].mean() == pytest.approx(0.04, abs=0.1)  # the family's least KL


def by_data(y, scale=None):
    factor = 1.0 if scale is None else numpyro.sample("factor", dist.LogNormal())
    part = numpyro.sample("part", dist.Uniform(0, 2 * y.max() * factor))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(part, 0.5), obs=y)


@pytest.mark.full
def test_bounds_that_stay_as_they_are_keep_stocks_bits():
    guides, y = [stock.AutoNormal(by_data), ours.AutoNormal(by_data)], jnp.asarray(Y)
    results = [make(by_data, g, SVI).run(KEY, 5, y, progress_bar=False).params for g in guides]
    assert_identical(*results)
    assert_identical(*(g.sample_posterior(KEY, results[0], sample_shape=(2,)) for g in guides))
    svi = make(by_data, guides[0])
    _, loss = svi.update(svi.init(KEY, y), y.at[0].set(1.0))  # other data, and the same bound
    assert np.isfinite(loss) and type(guides[0]) is stock.AutoNormal


@pytest.mark.full
@pytest.mark.parametrize("scale", [None, True])
def test_bounds_that_change_with_the_data_are_refused(scale):
    guide = ours.AutoNormal(by_data)
    svi = make(by_data, guide)
    svi.static_kwargs = {"scale": scale}
    state = svi.init(KEY, Y)
    for call in (lambda: svi.update(state, Y + 1), lambda: svi.run(KEY, 1, Y + 1)):
        with pytest.raises(ValueError, match="support of 'part' is not.*make a new guide"):
            call()
    with pytest.raises(ValueError, match="support of 'part' is computed from the batch"):
        fresh = make(by_data, stock.AutoNormal(by_data))
        fresh.fit(KEY, 1, batches={"y": Y}, batch_size=5, model_kwargs={"scale": scale})
    # A prediction on new data keeps the bounds of the fit.
    seeded = handlers.seed(guide, 0)
    assert seeded(Y, scale=scale)["part"] == seeded(Y + 1, scale=scale)["part"]


@pytest.mark.full
def test_bounds_that_change_under_the_users_jit_are_refused():
    svi = make(by_data, stock.AutoNormal(by_data))
    state, update = svi.init(KEY, Y), jax.jit(svi.update)
    assert np.isfinite(update(state, Y)[1])
    with pytest.raises((RuntimeError, ValueError), match="support of 'part' is not"):
        jax.block_until_ready(update(state, Y + 1))


class Overriding(stock.AutoNormal):
    def __call__(self):
        if self.prototype_trace is None:
            self._setup_prototype()
        return stock.AutoNormal.__call__(self)


@pytest.mark.parametrize(
    "family",
    [
        Overriding,
        lambda model: in_parts(model, stock.AutoLaplaceApproximation),
        lambda model: stock.AutoNormal(only(model, "part")),
    ],
)
def test_a_guide_that_cannot_follow_is_refused(family):
    with pytest.raises(ValueError, match="support of 'part' depends on 'top'.*fixed bounds"):
        make(nested, family(nested)).init(KEY)


@pytest.mark.full
def test_a_prediction_refuses_a_guide_that_is_not_mended():
    svi = make(nested, ours.AutoNormal(nested))
    params = svi.get_params(svi.init(KEY))

    def rest(guide):
        settings = {"params": params, "num_samples": 50, "return_sites": ["rest"]}
        return BatchedPredictive(nested, guide=guide, **settings)(KEY)["rest"]

    with pytest.raises(ValueError, match="support of 'part'.*LowMemSVI.init"):
        rest(stock.AutoNormal(nested))
    make(nested, mended := stock.AutoNormal(nested)).init(KEY)
    new = ours.AutoNormal(nested)
    assert all((rest(guide) > 0).all() for guide in (mended, new, new))


def test_a_part_of_a_list_gives_no_unconstrained_values():
    svi = make(nested, guide := in_parts(nested))
    params = svi.get_params(svi.init(KEY))
    with pytest.raises(ValueError, match="Ask the whole list"):
        guide[0].median(params)


@pytest.mark.full
def test_a_mended_fit_resumes_and_one_with_fixed_supports_does_not(store, tmp_path, monkeypatch):
    def fit(steps, store):
        svi = make(nested, stock.AutoNormal(nested))
        return svi.fit(KEY, steps, store=store, if_exists="resume")

    first = fit(5, store)
    assert_identical(fit(10, store).losses[:5], first.losses)
    with monkeypatch.context() as patch:  # as release 0.2.0 fitted it
        patch.setattr("numpyro_lowmem._svi.support_analysis._trace_parents", lambda *_: {})
        patch.setattr("numpyro_lowmem._svi.support_analysis.Supports.require_same", lambda *_: {})
        make(nested, stock.AutoNormal(nested)).fit(
            KEY, 5, store=(older := tmp_path / "older"), if_exists="resume", stable_update=True
        )
    assert "part_auto_loc" in open_run(older).get_params()
    with pytest.raises(ResumeError, match="support of 'part'.*are wrong"):
        fit(10, older)


class HandWritten(stock.AutoNormal):
    """It uses none of stock's methods to draw."""

    def __call__(self):
        return self.draw()

    def draw(self):
        if self.prototype_trace is None:
            self._setup_prototype()
        for name in "top", "part":
            support = self.prototype_trace[name]["fn"].support
            numpyro.sample(
                name, dist.Delta(dist.biject_to(support)(numpyro.param(f"_{name}", 0.0)))
            )


@pytest.mark.parametrize(
    "family, expose, is_set_up",
    [
        (HandWritten, lambda guide: lambda: guide(), True),
        (HandWritten, lambda guide: lambda: guide.draw(), False),
        (HandWritten, lambda guide: lambda: guide.draw(), True),
        (HandWritten, lambda guide: guide.draw, True),
        (stock.AutoNormal, lambda guide: guide.__call__, True),
    ],
    ids=["own call", "own method", "own method, set up", "bound method", "bound call"],
)
def test_a_guide_is_found_however_it_is_called(family, expose, is_set_up):
    guide = family(nested)
    if is_set_up:
        handlers.seed(guide, 0)()
    with pytest.raises(ValueError, match="support of 'part' depends on 'top'"):
        make(nested, expose(guide)).init(KEY)


def test_a_guide_that_is_only_consulted_is_left_alone_and_no_hook_stays():
    def calls():
        return [dict(vars(cls)) for cls in (stock.AutoGuide, stock.AutoNormal, HandWritten)]

    earlier = stock.AutoNormal(nested)
    svi = make(nested, earlier, SVI)
    params, before = svi.get_params(svi.init(KEY)), calls()

    def guide():
        with handlers.block():
            start = handlers.seed(earlier, 0)() | earlier.median(params)
        for name in "top", "part":
            numpyro.sample(name, dist.Delta(numpyro.param(f"_{name}", start[name])))

    make(nested, guide).init(KEY)
    assert type(earlier) is stock.AutoNormal and calls() == before


def in_a_list(wrap):
    guide = stock.AutoGuideList(nested)
    guide.append(wrap(stock.AutoNormal(nested)))
    return guide


def test_a_bound_call_is_refused_beside_another_guide_too():
    call = stock.AutoNormal(nested).__call__
    other = stock.AutoNormal(lambda: numpyro.sample("other", dist.Normal()))
    with pytest.raises(ValueError, match="support of 'part' depends on 'top'"):
        make(nested, lambda: (call(), other())).init(KEY)


def drawn_again_as_points():
    inner = stock.AutoNormal(nested)

    def guide():
        with handlers.block(hide_fn=lambda site: site["type"] == "sample"):
            drawn = inner()
        for name, value in drawn.items():
            numpyro.sample(name, dist.Delta(value))

    return guide


@pytest.mark.filterwarnings("ignore:Found non-auxiliary vars in guide")
@pytest.mark.parametrize(
    "hide",
    [
        lambda: in_a_list(lambda part: lambda: part()),
        lambda: in_a_list(lambda part: handlers.scale(part, 1.0)),
        drawn_again_as_points,
    ],
    ids=["function in a list", "handler in a list", "drawn again"],
)
def test_a_hidden_guide_follows_its_supports(hide):
    svi = make(nested, guide := hide())
    params = svi.get_params(svi.init(KEY)) | {"top_auto_loc": np.float32(-8)}
    drawn = handlers.trace(handlers.substitute(handlers.seed(guide, 0), params)).get_trace()
    assert 0 < drawn["part"]["value"] < drawn["top"]["value"] < 0.01
