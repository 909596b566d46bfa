"""Densities ask for full float32 products, which a recent GPU would round to TF32."""

import contextlib

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer

from numpyro_lowmem import LowMemMCMC, chunked, log_likelihood, loo
from numpyro_lowmem._map import mapper
from numpyro_lowmem._tracing import precision
from tests.support import KEY, X, Y, assert_identical

DESIGN = np.stack([X**0, X], 1)
DRAWS = {"b": np.random.default_rng(0).normal(size=(1, 30, 2)).astype("f4") / 9}


def linear(x, y):
    b = numpyro.sample("b", dist.Normal().expand([2]).to_event())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", x @ b)), obs=y)


def products(text):
    """For each product in a lowered program, whether it is in full precision."""
    return {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line}


@pytest.fixture(autouse=True)
def as_with_a_gpu(monkeypatch):
    """It asks by a synonym, as JAX has cached what other tests traced for the CPU."""
    monkeypatch.setattr(precision, "_has_only_cpus", lambda: False)
    monkeypatch.setattr(precision, "_OURS", "FLOAT32".lower())


@pytest.fixture
def found(monkeypatch):
    found, compile_for = set(), mapper.compile_for

    def noting(function, *examples, **settings):
        found.update(products(jax.jit(function).lower(*examples).as_text()))
        return compile_for(function, *examples, **settings)

    monkeypatch.setattr(mapper, "compile_for", noting)
    return found


@pytest.mark.full_but("False-bfloat16")
@pytest.mark.filterwarnings("ignore:.*Pareto")
@pytest.mark.parametrize("users", [None, "bfloat16"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_loo_and_log_likelihood_ask_unless_the_user_has_chosen(users, is_chunked, found):
    model = chunked(linear, ("x", "y"), size=4) if is_chunked else lambda x, y: linear(x, y)
    with jax.default_matmul_precision(users) if users else contextlib.nullcontext():
        log_likelihood(model, DRAWS, DESIGN, Y, batch_ndims=2, parallel=True)
        assert found == {users is None}
        found.clear()
        loo(model, DRAWS, model_args=(DESIGN, Y))
        assert found == {users is None}


def test_it_asks_under_jit_and_the_cpus_bits_stay_stocks():
    def of(draws, function=log_likelihood):
        return function(linear, draws, DESIGN, Y, batch_ndims=2)

    assert products(jax.jit(of).lower(DRAWS).as_text()) == {True}
    assert_identical(of(DRAWS), of(DRAWS, infer.log_likelihood))


@pytest.mark.full
def test_a_runs_recomputed_sites_and_log_likelihood_ask(found):
    rules = {"z.mean": "recompute"}
    mcmc = LowMemMCMC(infer.BarkerMH(linear), num_warmup=2, num_samples=4, collect_fields=rules)
    mcmc.run(KEY, DESIGN, Y)
    mcmc.to_datatree(log_likelihood=True).load()
    assert found == {True}
    mcmc = LowMemMCMC(mcmc.sampler, num_warmup=2, num_samples=4, collect_fields=["~z.mean"])
    mcmc.run(KEY, DESIGN, Y)
    found.clear()
    mcmc.to_datatree(log_likelihood=True).load()
    assert found == {True}
