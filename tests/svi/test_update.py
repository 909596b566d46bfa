"""A plain loop over `update` sees whatever stock's eager loop sees, at the very next call."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

from numpyro_lowmem import LowMemSVI, LowMemWarning, options
from numpyro_lowmem._svi.update import OptimiserTraces
from tests.support import KEY, X, Y, aligned, assert_identical

SHIFT = 0.0


def scanned(x, rate):
    return jax.lax.scan(lambda level, value: (rate * level + value,) * 2, 0.0, x)[1]


def with_slope(x, slope):
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return same(x)


def set_global(_, value):
    global SHIFT
    SHIFT = value


def set_value(data, value):
    data.value = value


def holder(value):
    return lambda: types.SimpleNamespace(value=value)


# How the data is made, how the model gets its mean from it and from the latent, and how it changes.
CHANGES = {
    "a global": (lambda: set_global(None, 0.0), lambda _, b: b * X + SHIFT, set_global),
    "an attribute": (holder(X), lambda d, b: b * d.value, lambda d, v: set_value(d, X + v)),
    "a refilled buffer": (lambda: aligned(X), lambda d, b: b * d, lambda d, v: d.fill(v)),
    "float64 far from zero": (
        lambda: 1.7e9 + X.astype(float),
        lambda d, b: b * (d - 1.7e9),
        lambda d, v: d.fill(1.7e9 + v),
    ),
    "large integers": (
        lambda: 2**40 + np.arange(12),
        lambda d, b: b * (d % 7),
        lambda d, v: d.fill(2**40 + int(v)),
    ),
    "a data frame": (
        lambda: pd.DataFrame({"x": X}),
        lambda d, b: b * d["x"].to_numpy(),
        lambda d, v: d.__setitem__("x", X + v),
    ),
    "NumPy on the data": (X.copy, lambda d, b: b * np.unique(d).sum(), lambda d, v: d.fill(v)),
    "a branch": (holder(0), lambda d, b: b * X if d.value < 3 else b - X, set_value),
    "an index": (holder(0), lambda d, b: (b * X)[int(d.value) // 3], set_value),
    "a float in a scan": (holder(0.5), lambda d, b: scanned(b * X, d.value / 9), set_value),
    "a float in a jit": (
        holder(0.5),
        lambda d, b: jax.jit(lambda x: x * min(d.value, 3.0))(b * X),
        set_value,
    ),
    "a derivative": (holder(1.0), lambda d, b: with_slope(b, d.value - 4) * X, set_value),
}


def losses(cls, make, mean, change, optimiser=None):
    def model(data):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(mean(data, slope), 3), obs=Y)

    data = make()
    svi = cls(model, AutoDelta(model), optimiser or numpyro.optim.SGD(0.001), Trace_ELBO())
    state, seen = svi.init(KEY, data), []
    for step in range(7):
        if step in (2, 5):  # neither is a power of two from the start
            change(data, float(step + 1))
        state, loss = svi.update(state, data)
        seen.append(loss)
    change(data, 1.0)
    return np.array([*seen, svi.evaluate(state, data), *svi.get_params(state).values()])


@pytest.mark.full_but("a data frame")
@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_counts_at_the_very_next_call(kind):
    make, mean, change = CHANGES[kind]
    stock = losses(SVI, make, mean, change)
    np.testing.assert_allclose(losses(LowMemSVI, make, mean, change), stock, 1e-5)
    assert not np.allclose(losses(SVI, make, mean, lambda *_: None), stock, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["a global", "an attribute", "a float in a scan"])
def test_new_floats_and_new_arrays_need_no_new_program(kind, compilations):
    losses(LowMemSVI, *CHANGES[kind])
    assert sum("svi_step" in name for name in compilations) == 2  # update and evaluate


@pytest.mark.full
def test_a_step_size_that_the_user_changes_counts_too():
    def run(cls):
        optimiser = numpyro.optim.SGD(lambda _: 0.01 * SHIFT)
        return losses(cls, lambda: set_global(None, 0.0), lambda _, b: b * X, set_global, optimiser)

    np.testing.assert_allclose(run(LowMemSVI), run(SVI), 1e-5)


def clipped():
    return numpyro.optim.ClippedAdam(0.1, clip_norm=9.0)


def through_optax(step_size):
    return numpyro.optim.optax_to_numpyro(optax.chain(optax.clip(50.0), optax.sgd(step_size)))


# How the optimiser is made, and what is done to it halfway.
OPTIMISER_CHANGES = {
    "another one": (clipped, lambda svi: setattr(svi, "optim", numpyro.optim.Adam(0.3))),
    "an attribute": (clipped, lambda svi: setattr(svi.optim, "clip_norm", 0.01)),
    "another from optax": (
        lambda: through_optax(0.01),
        lambda svi: setattr(svi, "optim", through_optax(0.03)),
    ),
    "a schedule in optax": (
        lambda: through_optax(lambda _: 0.01 + SHIFT),
        lambda _: set_global(None, 0.02),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("kind", OPTIMISER_CHANGES)
def test_a_changed_optimiser_counts_at_the_very_next_call(kind):
    make, change = OPTIMISER_CHANGES[kind]

    def model():
        numpyro.factor("square", -((numpyro.param("w", 0.0) - 3) ** 2))

    def steps(cls, change):
        set_global(None, 0.0)
        svi = cls(model, lambda: None, make(), Trace_ELBO())
        state = svi.init(KEY)
        for step in range(3):
            if step == 2:
                change(svi)
            state, _ = svi.update(state)
        return float(svi.get_params(state)["w"])

    assert steps(LowMemSVI, change) == pytest.approx(steps(SVI, change), 1e-5)
    assert steps(SVI, lambda _: None) != pytest.approx(steps(SVI, change), 1e-3)


@pytest.mark.parametrize("make", [clipped, lambda: through_optax(0.1)])
def test_an_optimiser_of_library_parts_is_traced_once_for_each_shape(make):
    optimiser, traces = make(), OptimiserTraces()
    first, again, longer = (
        traces.params(optimiser, optimiser.init({"w": jnp.zeros(size)})) for size in (2, 2, 3)
    )
    assert first is again and longer.shapes["w"].shape == (3,)


@pytest.mark.full
def test_a_model_that_cannot_be_traced_goes_on_eagerly_with_one_warning():
    case = X.copy, lambda d, b: b * d if b > 0 else jnp.sin(b * d), lambda d, v: d.fill(v)
    with pytest.warns(LowMemWarning, match="cannot be compiled") as caught:
        ours = losses(LowMemSVI, *case)
    assert len(caught) == 1
    assert_identical(ours, losses(SVI, *case))
    with options(jit_updates=False):
        assert_identical(losses(LowMemSVI, *case), ours)


@pytest.mark.full
def test_a_second_run_sees_a_changed_global_and_a_refilled_buffer():
    def model(x):
        numpyro.sample("y", dist.Normal(numpyro.param("slope", 0.0) * x + SHIFT), obs=Y)

    def runs(cls):
        x, svi = aligned(X), cls(model, lambda x: None, numpyro.optim.SGD(0.01), Trace_ELBO())
        for shift, value in ((0.0, 1.0), (3.0, 1.0), (3.0, 2.0)):
            set_global(x.fill(value), shift)
            yield np.array(svi.run(KEY, 3, x, progress_bar=False).losses)

    np.testing.assert_allclose(list(runs(LowMemSVI)), list(runs(SVI)), 1e-5)
