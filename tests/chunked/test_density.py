"""A chunked model's log density and its derivatives, against the whole model's in float64."""

import dataclasses
import inspect
import pickle
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

from numpyro_lowmem import chunked
from numpyro_lowmem._chunked.chunking import Chunking
from tests.chunked import forms
from tests.chunked.checks import (
    assert_close,
    assert_same_density,
    potential,
    some_point,
    value_and_gradient,
)

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("model", forms.CONTINUOUS + forms.ENUMERATED)
def test_every_form_is_exact_for_any_rows_and_size(model, seed):
    rng = np.random.default_rng([seed, zlib.crc32(model.__name__.encode())])
    rows = int(rng.integers(5, 120))
    size = int(rng.integers(1, rows - 1 if seed < 5 else 2 * rows))
    ours, data = chunked(model, "data", size), forms.make_data(rows, seed)
    assert_same_density(ours, model, data, enumerate=model in forms.ENUMERATED)


@pytest.mark.full
@pytest.mark.parametrize("rows, size", [(1, 4), (7, None), (17, 16), (32, 16), (13, 1)])
def test_the_last_chunk_adds_no_nan_whatever_its_length(rows, size):
    model = forms.not_finite_at_zero
    assert_same_density(chunked(model, "data", size), model, forms.make_data(rows))


@pytest.mark.full
@pytest.mark.parametrize("derivative", [jax.hessian, lambda f: jax.jacrev(jax.grad(f)), jax.jacfwd])
def test_other_derivatives_are_exact(derivative):
    model, data = forms.bounded_by_a_column, forms.make_data(11)
    models, point = (chunked(model, "data", 4), model), some_point(model, data)
    assert_close(*(jax.jit(derivative(potential(each, data)))(point) for each in models))


def test_the_gradient_for_the_data_is_exact():
    model, data = forms.regression, forms.make_data(21)
    point = some_point(model, data)

    def gradient(model):
        return jax.jit(jax.grad(lambda x: potential(model, {**data, "x": x})(point)))(data["x"])

    assert_close(gradient(chunked(model, "data", 8)), gradient(model))


def test_handlers_around_it_act_on_all_rows():
    data = forms.make_data(21)

    def wrapped(model):
        model = handlers.condition(model, {"noise": data["positive"]})
        return handlers.scale(handlers.mask(model, data["seen"]), 1 + data["positive"])

    def model(data):
        with forms.rows_of(data):
            noise = numpyro.sample("noise", dist.Gamma(2.0, 2.0))
            own = numpyro.sample("own", dist.Normal(data["x"][:, 0]))
            numpyro.sample("y", dist.Normal(own, noise), obs=data["y"])

    assert_same_density(wrapped(chunked(model, "data", 8)), wrapped(model), data)


def test_a_neural_module_is_exact():
    def layer():
        def initial(key, shape):
            return (*shape[:-1], 5), {"kernel": jax.random.normal(key, (shape[-1], 5))}

        return initial, lambda params, x: jnp.tanh(x @ params["kernel"])

    def model(data):
        hidden = numpyro.module("layer", layer(), (forms.FEATURES,))(data["x"])
        with forms.rows_of(data):
            numpyro.sample("y", dist.Normal(hidden.sum(1)), obs=data["y"])

    def derivative(model):
        params = {"layer$params": {"kernel": np.linspace(-1, 1, 15).reshape(3, 5)}}
        return jax.jit(jax.value_and_grad(lambda p: log_density(model, (data,), {}, p)[0]))(params)

    data = forms.make_data(21)
    assert_close(derivative(chunked(model, "data", 8)), derivative(model))


@dataclasses.dataclass
class Survey:
    x: np.ndarray
    y: np.ndarray
    title: str = "a survey"


def line(x, y, group, table):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * x + table[group]), obs=y)


def of_frame(frame, table):
    line(frame["x"].values, frame.y.to_numpy(), frame.region.cat.codes.values, table)


DATA = forms.make_data(21)
X, Y, GROUP = DATA["x"][:, 0], DATA["y"], DATA["group"]
FRAME = pd.DataFrame(
    {"x": X, "y": Y, "region": pd.Categorical.from_codes(GROUP, list("abcd")), "note": "text"},
    index=np.arange(21)[::-1] * 3,
)


@pytest.mark.full
@pytest.mark.parametrize(
    "model, rows, given",
    [
        (line, ("x", "y", "group"), (X, FRAME.y.values, jnp.asarray(GROUP))),
        (of_frame, "frame", (FRAME,)),
        (lambda s, t, table: line(s.x, s.y, *t, table), ("s", "t"), (Survey(X, Y), (GROUP,))),
    ],
)
def test_rows_come_in_the_containers_that_people_have(model, rows, given):
    table = forms.TABLE
    assert_same_density(chunked(model, rows, 8), line, X, Y, GROUP, table, given=(*given, table))


@pytest.mark.full
@pytest.mark.parametrize("model", [forms.softmax, forms.mixture])
def test_a_gradient_holds_a_few_numbers_a_row_under_stock_and_none_as_a_step(model):
    def temporaries(gradient):
        return jax.jit(gradient).lower(point).compile().memory_analysis().temp_size_in_bytes

    rows, point, ours = 200_000, some_point(model, DATA), chunked(model, "data", 64)
    data, values = forms.make_data(rows), 3 if model is forms.mixture else 1
    gradient = jax.value_and_grad(potential(ours, data, enumerate=model is forms.mixture))
    assert temporaries(gradient) < 4 * 8 * rows * values
    assert temporaries(Chunking.of(ours).cut(gradient)) < rows


def test_the_gradient_of_a_sum_takes_one_pass_under_stock():
    ours, point = chunked(forms.softmax, "data", 4), some_point(forms.softmax, DATA)
    lowered = jax.jit(jax.value_and_grad(potential(ours, DATA))).lower(point)
    assert lowered.as_text().count("stablehlo.while") == 1


def test_an_eager_call_prints_once(capsys):
    def model(data):
        jax.debug.print("the mean is {:.1f}", jnp.mean(data["y"]))
        forms.regression(data)

    log_density(chunked(model, size=4), (DATA,), {}, {"w": jnp.ones(3), "noise": 1.0})
    jax.effects_barrier()
    assert capsys.readouterr().out.count("the mean is") == 1


def test_it_returns_what_the_model_does_and_memoises_as_it_does():
    cache = {}

    def model(data):
        if not cache:
            cache["scaled"] = jnp.asarray(data["x"]) / 2
        return {"mean": cache["scaled"] @ forms.weights(), "title": "a model"}

    for _ in range(2):
        got = handlers.substitute(chunked(model, size=4), {"w": jnp.ones(3)})(DATA)
        assert got["title"] == "a model"
        np.testing.assert_allclose(got["mean"], DATA["x"].sum(1) / 2)


def test_a_row_sites_distribution_answers_for_all_rows():
    def site(model):
        return handlers.trace(handlers.seed(model, 0)).get_trace(DATA)["y"]["fn"]

    def answers(fn):
        return fn.mean, fn.loc, fn.log_prob(DATA["positive"]), fn.sample(jax.random.key(0))

    assert_close(answers(site(chunked(forms.regression, size=4))), answers(site(forms.regression)))


def test_a_handler_that_needs_a_row_sites_parameters_may_be_outside():
    def reparametrised(model):
        return handlers.reparam(model, {"own": LocScaleReparam(0)})

    model = forms.latent_rows
    assert_same_density(reparametrised(chunked(model, size=4)), reparametrised(model), DATA)


@pytest.mark.parametrize(
    "settings, error, message",
    [
        ({"rows": ("x", "yy")}, ValueError, "'yy', which is no argument.*'y'"),
        ({"rows": 3}, ValueError, "rows must name the arguments"),
        ({"size": 0}, ValueError, "size"),
        ({"size": 2.5}, (TypeError, ValueError), "size"),
        ({"rows": "x"}, ValueError, "no rows: .*'x' is empty"),
    ],
)
def test_bad_arguments_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        chunked(line, **settings)(X[:0], Y[:0], GROUP[:0], forms.TABLE)


def test_other_data_in_a_later_call_gives_its_own_density():
    model = forms.regression
    ours, point = chunked(model, "data", 8), some_point(model, DATA)
    for data in DATA, forms.make_data(21, seed=1), forms.make_data(22):
        assert_close(*(value_and_gradient(each, point, data) for each in (ours, model)))


def test_it_has_the_signature_and_pickles():
    ours = pickle.loads(pickle.dumps(chunked(line, ["x", "y"], 8)))
    assert inspect.signature(ours) == inspect.signature(line)
    assert (ours.__name__, ours.rows, ours.size) == ("line", ("x", "y"), 8)


def test_a_draw_in_numpy_does_not_make_numpy_compute_on_all_rows():
    def model(x):
        seen.append(type(x @ forms.weights(5)))

    seen, x = [], np.ones((100_000, forms.FEATURES))
    log_density(chunked(model), (x,), {}, {"w": np.ones((forms.FEATURES, 5))})
    assert issubclass(seen[0], jax.core.Tracer)


def test_a_draw_in_numpy_can_be_indexed_by_another_site():
    draws = {"shares": np.full((1, 3), 1 / 3), "centres": np.array([[-1.0, 0, 1]])}
    models = chunked(forms.mixture, size=4), forms.mixture
    assert_close(
        *(Predictive(m, draws, infer_discrete=True)(jax.random.key(0), DATA) for m in models)
    )


def test_a_rule_for_the_gradient_that_is_not_linear_gets_the_true_cotangent():
    @jax.custom_vjp
    def clipped(x):
        return x

    def model(data):
        mean = clipped(data["x"] @ forms.weights())
        with handlers.scale(scale=100.0):
            numpyro.sample("y", dist.Normal(mean), obs=data["y"])

    clipped.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -1, 1),))
    assert_same_density(chunked(model, size=4), model, DATA)
