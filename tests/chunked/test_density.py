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
from numpyro.infer.util import log_density

from numpyro_lowmem import chunked
from tests.chunked import forms
from tests.chunked.checks import (
    assert_close,
    assert_same_density,
    potential,
    some_point,
    value_and_gradient,
)

pytestmark = pytest.mark.usefixtures("x64")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


@pytest.mark.full_but("factors-0")
@pytest.mark.parametrize("seed", SEEDS)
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
        (line, ("x", "y", "group"), (list(X), FRAME.y, jnp.asarray(GROUP))),
        (of_frame, "frame", (FRAME,)),
        (lambda s, t, table: line(s.x, s.y, *t, table), ("s", "t"), (Survey(X, Y), (GROUP,))),
    ],
)
def test_rows_come_in_the_containers_that_people_have(model, rows, given):
    table = forms.TABLE
    assert_same_density(chunked(model, rows, 8), line, X, Y, GROUP, table, given=(*given, table))


def test_float32_rows_are_added_up_in_float64():
    def model(y):
        numpyro.factor("y", y)

    y = np.random.default_rng(0).uniform(1, 2, 100_003).astype(np.float32)
    total, _ = log_density(chunked(model, "y", 1000), (y,), {}, {})
    assert total.dtype == np.float64
    assert total == pytest.approx(y.sum(dtype=np.float64), rel=1e-13)


@pytest.mark.full
@pytest.mark.parametrize("model", [forms.softmax, forms.mixture])
def test_the_temporaries_of_a_gradient_do_not_grow_with_the_rows(model):
    def temporaries(model, rows, enumerate=model is forms.mixture):
        data = forms.make_data(rows)
        gradient = jax.grad(lambda point, data: potential(model, data, enumerate=enumerate)(point))
        return jax.jit(gradient).lower(point, data).compile().memory_analysis().temp_size_in_bytes

    point, ours = some_point(model, DATA), chunked(model, "data", 64)
    assert temporaries(ours, 200_000) < temporaries(model, 200_000) / 50


def test_other_data_in_a_later_call_gives_its_own_density():
    model = forms.regression
    ours, point = chunked(model, "data", 8), some_point(model, DATA)
    for data in DATA, forms.make_data(21, seed=1), forms.make_data(22):
        assert_close(*(value_and_gradient(each, point, data) for each in (ours, model)))


def test_it_has_the_signature_and_pickles():
    ours = pickle.loads(pickle.dumps(chunked(line, ["x", "y"], 8)))
    assert inspect.signature(ours) == inspect.signature(line)
    assert (ours.__name__, ours.rows, ours.size) == ("line", ("x", "y"), 8)
