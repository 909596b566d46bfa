"""`LowMemSVI`'s stock methods."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from numpyro.infer import SVI, Trace_ELBO, autoguide

from examples import coins
from numpyro_lowmem import LowMemSVI, LowMemWarning, options
from tests.support import KEY, X, Y, assert_identical, regression


def make(cls=LowMemSVI, model=regression, optimiser=None, guide=autoguide.AutoNormal, **static):
    return cls(model, guide(model), optimiser or numpyro.optim.Adam(0.05), Trace_ELBO(), **static)


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), ours, theirs)


def with_mutable(x, y):
    seen = numpyro.primitives.mutable("seen", {"count": 0.0})
    seen["count"] += 1
    regression(x + 0.1 * seen["count"], y)


@pytest.mark.full_but("forward mode")
@pytest.mark.parametrize(
    "settings, keywords",
    [
        ({}, {}),
        ({"optimiser": optax.adamw(0.05), "guide": autoguide.AutoMultivariateNormal}, {}),
        ({"model": with_mutable}, {"stable_update": True}),
        ({"guide": autoguide.AutoDelta}, {"forward_mode_differentiation": True}),
        ({"guide": autoguide.AutoDelta, "optimiser": numpyro.optim.Minimize()}, {}),
    ],
    ids=["Adam", "optax", "mutable, stable", "forward mode", "Minimize"],
)
def test_run_gives_stocks_losses_and_params(settings, keywords):
    ours, stock = (
        make(cls, **settings, y=Y).run(KEY, 40, X, progress_bar=False, **keywords)
        for cls in (LowMemSVI, SVI)
    )
    assert_close((ours.params, ours.losses), (stock.params, stock.losses))
    assert_identical(ours.state.rng_key, stock.state.rng_key)


@pytest.mark.full
def test_what_the_user_holds_stays_valid():
    svi, start = make(), {"beta_auto_loc": jnp.ones(2)}
    first = svi.run(KEY, 5, init_params=start)
    kept = jax.tree.map(np.array, first.params)
    second = svi.run(KEY, 5, init_state=first.state)
    svi.update(second.state)
    assert_identical((first.params, svi.get_params(first.state)), (kept, kept))
    assert start["beta_auto_loc"].tolist() == [1, 1]
    assert_close(svi.run(KEY, 10, init_params=start).params, second.params)


def annealed(x, y, weight):
    with numpyro.handlers.scale(scale=weight):
        with_mutable(x, y)


def test_a_plain_loop_compiles_once_with_a_changing_float_and_matches_stock(compilations):
    results = []
    for svi in (make(LowMemSVI, annealed), make(SVI, annealed)):
        state = svi.init(KEY, X, Y, weight=1.0)
        for step in range(9):
            state, loss = svi.update(state, X, Y, weight=0.1 * (step + 1))
        results.append((svi.get_params(state), loss, svi.evaluate(state, X, Y, weight=1.0)))
    assert_close(*results)
    assert sum("svi_step" in name for name in compilations) == 2  # update and evaluate


@pytest.mark.full
def test_it_works_inside_jit_and_fori_loop():
    svi = make()
    state = svi.init(KEY)
    looped = jax.jit(lambda s: jax.lax.fori_loop(0, 7, lambda _, s: svi.update(s)[0], s))(state)
    assert_close(svi.get_params(looped), svi.run(KEY, 7, init_state=state).params)
    assert_close(jax.jit(lambda key: svi.run(key, 7).params)(KEY), svi.get_params(looped))


def test_an_error_of_the_models_is_raised_as_it_is_and_compiling_stays_on(compilations):
    svi = make()
    state = svi.init(KEY, X, Y)
    with pytest.raises(TypeError, match="unexpected keyword"):
        svi.update(state, X, z=Y)
    svi.update(state, X, Y)
    assert any("svi_step" in name for name in compilations)


@pytest.mark.full
def test_shapes_that_keep_changing_get_one_warning():
    svi = make()
    state = svi.init(KEY, X, Y)
    with pytest.warns(LowMemWarning, match="keeps recompiling") as caught:
        for rows in range(2, 7):
            svi.update(state, X[:rows], Y[:rows])
    assert len(caught) == 1


def cliff():
    x = numpyro.param("x", 2.5)
    numpyro.factor("f", -x - 0 * jnp.sqrt(x))


def falling():
    return LowMemSVI(cliff, lambda: None, numpyro.optim.SGD(1.0), Trace_ELBO())


@pytest.mark.full
def test_a_loss_that_is_not_finite_is_reported_with_its_step_and_the_state_survives():
    svi = falling()
    with pytest.warns(LowMemWarning, match=r"nan at step 4 \(losses\[3\]\)"):
        result = svi.run(KEY, 6)
    assert np.isnan(result.losses).tolist() == [False] * 3 + [True] * 3
    assert svi.get_params(svi.last_good_state)["x"] == -0.5
    with pytest.warns(LowMemWarning, match="at step 4"):
        result = svi.fit(KEY, 6)
    assert (result.stopped, result.params["x"], len(result.losses)) == ("non-finite", -0.5, 3)
    state = svi.init(KEY)
    with pytest.warns(LowMemWarning, match="at step 4") as caught:
        for _ in range(8):
            state, _ = svi.update(state)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert svi.run(KEY, 6, stable_update=True).params["x"] == -0.5


@pytest.mark.full
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_computation_follows_the_data_and_results_can_come_back(platform):
    if platform == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    host, there = jax.devices("cpu")[0], jax.devices(platform)[-1]
    flips, key = jax.device_put(coins.make_data(20), there), jax.device_put(KEY, host)

    def svi(model=coins.model):
        return LowMemSVI(model, coins.guide, numpyro.optim.Adam(0.01), Trace_ELBO())

    with jax.default_device(host):
        passed = svi().run(key, 5, 20, flips)
        closed_over = svi(lambda n: coins.model(n, flips)).run(KEY, 5, 20)
        chosen = svi().fit(key, 5, model_args=(20, np.asarray(flips)), device=there)
        looped = svi()
        state, _ = looped.update(looped.init(key, 20, flips), 20, flips)
    for params in (passed.params, closed_over.params, chosen.params, looped.get_params(state)):
        assert params["alpha"].devices() == {there}
    for result in (passed, chosen):
        back = LowMemSVI.to_host(result)
        assert {device for leaf in jax.tree.leaves(back) for device in leaf.devices()} == {host}
        assert_close(back.params, jax.device_get(passed.params))


def test_an_explicit_device_beats_the_option():
    def model():
        numpyro.factor("square", -(numpyro.param("w", 1.0) ** 2))

    with options(device="cpu:0"):
        result = make(model=model, guide=lambda _: lambda: None).fit(KEY, 1, device="cpu:1")
    assert result.params["w"].devices() == {jax.devices("cpu")[1]}


def test_it_pickles_after_compiling():
    svi = make(optimiser=None)
    state = svi.init(KEY)
    svi.update(state)
    svi.optim = (
        None  # NumPyro's optimisers hold closures, so stock's SVI cannot be pickled with one
    )
    assert (
        pickle.loads(pickle.dumps(svi)).guide.prototype_trace.keys()
        == svi.guide.prototype_trace.keys()
    )


@pytest.mark.filterwarnings("error")
def test_where_warnings_are_errors_a_loss_that_is_not_finite_is_printed_and_run_goes_on(capsys):
    def model():
        numpyro.factor("f", numpyro.param("p", 1.0) * np.nan)

    svi = LowMemSVI(model, lambda: None, numpyro.optim.Adam(0.1), numpyro.infer.Trace_ELBO())
    assert len(svi.run(KEY, 3, progress_bar=False).losses) == 3
    assert "The loss is nan at step 1" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*mutable state")
@pytest.mark.parametrize("steps", [1, 4])
def test_run_is_stocks_where_the_first_step_drops_the_mutable_state(steps):
    def model():
        seen = numpyro.primitives.mutable("seen", {"value": 0.0})
        seen["value"] = seen["value"] + 1
        numpyro.factor("f", -((numpyro.param("p", 0.0) - seen["value"]) ** 2))

    def fitter(cls):
        return cls(model, lambda: None, numpyro.optim.Adam(0.1), numpyro.infer.Trace_ELBO(3))

    ours, stock = (fitter(cls).run(KEY, steps) for cls in (LowMemSVI, numpyro.infer.SVI))
    np.testing.assert_allclose(ours.losses, stock.losses, rtol=1e-5)
    np.testing.assert_allclose(ours.params["p"], stock.params["p"], rtol=1e-5)
    with pytest.raises(ValueError, match="one particle"):
        fitter(LowMemSVI).fit(KEY, steps)
