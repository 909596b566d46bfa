"""Every form of model gives stock's density, gradient, prediction and log-likelihood."""

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import Predictive, log_likelihood
from numpyro.infer.util import constrain_fn

from numpyro_lowmem import chunked
from numpyro_lowmem._chunked.chunking import Chunking
from numpyro_lowmem._tracing.jaxpr import iter_equations
from tests.chunked import catalogue
from tests.chunked.catalogue import COUPLED, DATA, INDEPENDENT, ROWS, SUMMED
from tests.chunked.checks import assert_close, potential, some_point

FORMS = INDEPENDENT | SUMMED | COUPLED
HOLD_ROWS = {
    "jnp.linspace(0, 1, n) * w[0]",  # JAX appends its last element
    # Only in a prediction. These samplers loop until every row has its draw.
    *("Poisson(jnp.exp(m / 3))", "NegativeBinomial2(softplus(m), s)"),
    *("ZeroInflatedPoisson(sigmoid(m), s)", "VonMises(jnp.tanh(m), s)"),
}
# These fill a result in, and make nothing else for all the rows.
FILLING = {"broadcast_in_dim", "dynamic_update_slice", "scan", "while"}


def everything(model, is_enumerated):
    def compute(point):
        seeded = handlers.seed(model, 0)
        draw = constrain_fn(seeded, (DATA,), {}, point)
        predictive = Predictive(handlers.uncondition(model), draw, batch_ndims=0)
        return (
            jax.value_and_grad(potential(model, DATA, enumerate=is_enumerated))(point),
            predictive(jax.random.key(1), DATA),
            log_likelihood(seeded, draw, DATA, batch_ndims=0),
        )

    return compute


@pytest.mark.full_but("x @ w")
@pytest.mark.filterwarnings("ignore:Missing a plate")
@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_exact_and_holds_no_rows(name, x64):
    model, is_enumerated = FORMS[name], FORMS[name] in catalogue.ENUMERATED
    point, ours = some_point(model, DATA), chunked(model, size=8)
    expected = jax.jit(everything(model, is_enumerated))(point)
    assert_close(jax.jit(everything(ours, is_enumerated))(point), expected, 1e-8)

    chunking = Chunking.of(ours)
    as_a_step = jax.jit(chunking.cut(everything(ours, is_enumerated))).trace(point)
    assert_close(as_a_step.lower().compile()(point), expected, 1e-8)
    latents = max(np.size(x) for x in jax.tree.leaves(point))
    made = {
        equation.primitive.name
        for equation in iter_equations(as_a_step.jaxpr.eqns)
        for var in equation.outvars
        if ROWS in var.aval.shape and var.aval.size > (latents if latents >= ROWS else 0)
    }
    holds_rows = bool(chunking.uncut or made - FILLING)
    assert name in COUPLED or holds_rows == (name in HOLD_ROWS), (chunking.uncut, made)


def test_there_are_many_forms_and_few_of_them_hold_rows():
    assert len(FORMS) >= 100
    assert len(HOLD_ROWS) <= 0.05 * len(INDEPENDENT)
