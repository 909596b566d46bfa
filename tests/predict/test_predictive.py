"""`BatchedPredictive` and `log_likelihood` against stock with the same key."""

import pickle
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.infer import Predictive, autoguide

from examples import coins
from numpyro_lowmem import (
    BatchedPredictive,
    DrawArray,
    LowMemWarning,
    ResumeError,
    SampleCollector,
    log_likelihood,
    open_run,
    options,
)
from numpyro_lowmem._map import mapper
from numpyro_lowmem._map.mapper import Mapper
from numpyro_lowmem._store import host, reader
from tests.support import KEY, X, Y, assert_identical, regression

pytestmark = pytest.mark.filterwarnings("ignore:`exclude_deterministic`:FutureWarning")


def draws(*shape):
    rng = np.random.default_rng(0)
    sites = {"beta": (2,), "sigma": (), "mu": (12,)}
    return {n: rng.uniform(0.5, 2, (*shape, *s)).astype(np.float32) for n, s in sites.items()}


def logged(x, y=None):
    """Its work on the data alone rounds otherwise if XLA folds it."""
    beta = numpyro.sample("beta", dist.Normal().expand([2]).to_event())
    design = jnp.stack([jnp.log(2 + x), jnp.tanh(x)], 1)
    numpyro.sample("y", dist.StudentT(4, design @ beta, jnp.exp(x)), obs=y)


def mixture(x, y=Y):
    beta = numpyro.sample("beta", dist.Normal().expand([2]).to_event())
    with numpyro.plate("rows", len(x)):
        c = numpyro.sample("c", dist.Bernoulli(0.4), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(beta[c], 1), obs=Y)


def fitted(guide_class):
    guide = guide_class(regression)
    svi = infer.SVI(regression, guide, numpyro.optim.Adam(0.1), infer.Trace_ELBO())
    return {"guide": guide, "params": svi.run(KEY, 3, progress_bar=False).params}


def several_params():
    settings = fitted(autoguide.AutoNormal)
    stacked = jax.tree.map(lambda x: jnp.stack([x, 2 * x, 3 * x]), settings["params"])
    return {**settings, "params": stacked, "batch_ndims": 1}


MODES = {
    "prior": lambda: {"num_samples": 11},
    "prior, two batch axes": lambda: {"num_samples": 11, "batch_ndims": 2},
    "posterior": lambda: {"posterior_samples": draws(11)},
    "grouped": lambda: {"posterior_samples": draws(2, 7), "batch_ndims": 2},
    "three batch axes": lambda: {"posterior_samples": draws(2, 3, 2), "batch_ndims": 3},
    "no batch axis": lambda: {"posterior_samples": draws(), "batch_ndims": 0},
    "one draw": lambda: {"posterior_samples": draws(1)},
    "return_sites": lambda: {"posterior_samples": draws(11), "return_sites": ["sigma", "y"]},
    "no sites": lambda: {"posterior_samples": draws(11), "return_sites": []},
    "deterministic": lambda: {"posterior_samples": draws(11), "exclude_deterministic": False},
    "folding": lambda: {"model": logged, "posterior_samples": draws(11)},
    "discrete": lambda: {"model": mixture, "posterior_samples": draws(11), "infer_discrete": True},
    "AutoNormal": lambda: {"num_samples": 11, **fitted(autoguide.AutoNormal)},
    "AutoMVN": lambda: {"num_samples": 11, **fitted(autoguide.AutoMultivariateNormal)},
    "guide, one draw": lambda: {"num_samples": 1, **fitted(autoguide.AutoNormal)},
    "several params": lambda: {"num_samples": 5, **several_params()},
}


@pytest.mark.full_but("one draw")
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_bit_identical_at_any_batch_size(mode, store):
    settings = {"model": regression, **MODES[mode]()}
    expected = Predictive(**settings)(KEY, X, None)
    for ours in ({}, {"batch_size": 1}, {"batch_size": 4, "store": store}):
        assert_identical(BatchedPredictive(**settings, **ours)(KEY, X, None), expected)


def test_a_hand_written_guide_and_a_legacy_key_match():
    params = {"alpha": jnp.linspace(5, 20, 30), "beta": jnp.full(30, 9.0)}
    settings = {"guide": coins.guide, "params": params, "num_samples": 9}
    settings["return_sites"] = ["fairness", "heads"]
    key = jax.random.PRNGKey(3)
    ours = BatchedPredictive(coins.model, batch_size=4, **settings)(key, 30)
    assert_identical(ours, Predictive(coins.model, **settings)(key, 30))


@pytest.mark.full
@pytest.mark.parametrize("mode", ["prior", "posterior", "AutoMVN"])
def test_parallel_is_equal_up_to_rounding(mode):
    settings = {"model": regression, "parallel": True, **MODES[mode]()}
    ours = BatchedPredictive(batch_size=4, **settings)(KEY, X, None)
    for name, expected in Predictive(**settings)(KEY, X, None).items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.full_but("regression-shape4")
@pytest.mark.parametrize("shape", [(11,), (2, 7), (2, 3, 2), (), (1,)])
@pytest.mark.parametrize("model", [regression, logged])
def test_log_likelihood_is_bit_identical(model, shape):
    expected = infer.log_likelihood(model, draws(*shape), X, y=Y, batch_ndims=len(shape))
    for budget in ("1GB", 1500):
        with options(memory_budget=budget):
            ours = log_likelihood(model, draws(*shape), X, y=Y, batch_ndims=len(shape))
        assert_identical(ours, expected)


@pytest.mark.full
def test_it_compiles_once_and_still_sees_what_has_changed(compilations):
    scale = {"of y": 1.0}

    def model(x):
        numpyro.sample("y", dist.Normal(x, scale["of y"]))

    ours = BatchedPredictive(model, num_samples=10, batch_size=4)
    for shift in range(3):
        x = jnp.asarray(X + shift)
        assert_identical(ours(KEY, x), Predictive(model, num_samples=10)(KEY, x))
    assert sum("predict_batch" in name for name in compilations) == 1
    scale["of y"] = 5.0
    assert_identical(ours(KEY, X), Predictive(model, num_samples=10)(KEY, X))


def test_under_jit_and_vmap_it_is_stocks():
    def predict(cls):
        return jax.jit(jax.vmap(lambda key: cls(regression, draws(5))(key, X, None)))

    keys = jax.random.split(KEY, 2)
    assert_identical(predict(BatchedPredictive)(keys), predict(Predictive)(keys))


def test_stored_draws_are_read_once_and_only_if_they_are_needed(store, monkeypatch):
    given = draws(2, 20)
    with SampleCollector(20, num_chains=2, store=store) as collector:
        for chain in range(2):
            collector.append({name: values[chain] for name, values in given.items()}, chain)
    monkeypatch.setattr(host, "LOADED_SITE_BYTES", 0)
    monkeypatch.setattr(DrawArray, "to_numpy", None)
    sizes, read = [], reader.DiskSource.read
    monkeypatch.setattr(
        reader.DiskSource, "read", lambda *args: sizes.append((x := read(*args)).size) or x
    )
    with monkeypatch.context() as lazy:
        run = open_run(store)
        lazy.setattr(host, "LOADED_SITE_BYTES", 10**6)
        ours = BatchedPredictive(regression, run, batch_size=3)(KEY, X, None)
    assert sum(sizes) == given["beta"].size + given["sigma"].size
    flat = {name: values.reshape(40, *values.shape[2:]) for name, values in given.items()}
    assert_identical(ours, Predictive(regression, flat)(KEY, X, None))


def test_only_moments_can_be_kept():
    ours = BatchedPredictive(regression, draws(11), collect_fields={"y": "moments", "mu": False})
    assert ours(KEY, X, None) == {}
    y = np.asarray(Predictive(regression, draws(11))(KEY, X, None)["y"], float)
    np.testing.assert_allclose(ours.get_moments()["y"].var, y.var(0))
    assert_identical(pickle.loads(pickle.dumps(ours))(KEY, X, None), {})


def test_a_device_that_runs_out_gets_half_the_batch(monkeypatch):
    call = Mapper.call

    def limited(self, *arguments):
        if self.size > 3:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return call(self, *arguments)

    monkeypatch.setattr(Mapper, "call", limited)
    with pytest.warns(LowMemWarning, match="ran out of memory") as caught:
        ours = BatchedPredictive(regression, draws(30), batch_size=12)(KEY, X, None)
    assert len(caught) == 2
    assert_identical(ours, Predictive(regression, draws(30))(KEY, X, None))


@pytest.mark.full
def test_temporaries_shrink_a_parallel_batch(monkeypatch):
    def model():
        big = numpyro.sample("big", dist.Normal().expand([50_000]))
        numpyro.deterministic("top", jnp.sort(big)[-1])

    sizes, fit = [], Mapper.fit
    monkeypatch.setattr(Mapper, "fit", lambda *a, **k: sizes.append(fit(*a, **k)))
    settings = {"num_samples": 40, "return_sites": ["top"], "memory_budget": "8MB"}
    for parallel in (False, True):
        BatchedPredictive(model, parallel=parallel, **settings)(KEY)
    assert sizes[0] == 40 and sizes[1] * 200_000 <= 4e6


@pytest.mark.parametrize("device", ["cpu:1", "gpu"])
def test_the_work_runs_on_the_device_and_no_result_stays_there(device, monkeypatch):
    if device == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    places, call = set(), Mapper.call
    monkeypatch.setattr(
        Mapper, "call", lambda *args: places.update((out := call(*args))[0].devices()) or out
    )
    cpu = jax.devices("cpu")[0]
    x = jax.device_put(X, cpu)
    ours = BatchedPredictive(lambda: regression(x, None), draws(11), device=device, batch_size=4)(
        KEY
    )
    assert places == {jax.devices("gpu")[0] if device == "gpu" else jax.devices("cpu")[1]}
    assert ours["y"].devices() == {cpu}
    np.testing.assert_allclose(
        ours["y"], Predictive(regression, draws(11))(KEY, X, None)["y"], 1e-4
    )


def test_an_interrupted_prediction_resumes_and_another_is_refused(store, monkeypatch):
    def predict(key=KEY, x=X, given=draws(20)):  # noqa: B008
        return BatchedPredictive(regression, given, batch_size=4, store=store, if_exists="resume")(
            key, x, None
        )

    def read(mapper, start, stop, read=Mapper.read):
        # Batches run in any order, so the failure is tied to the rows and not to a count of calls.
        return read(mapper, start, stop) if start < 8 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Mapper, "read", read)
        predict()
    assert open_run(store).num_draws == (8,)
    doubled = {name: 2 * values for name, values in draws(20).items()}
    for change in ({"key": jax.random.key(1)}, {"x": X + 1}, {"given": doubled}):
        with pytest.raises(ResumeError):
            predict(**change)
    assert_identical(predict(), Predictive(regression, draws(20))(KEY, X, None))


def test_explicit_arguments_beat_the_options():
    predictive = BatchedPredictive(regression, draws(5), device="cpu:1", memory_budget="1GB")
    with options(device="cpu:0", memory_budget=100):
        predictive(KEY, X, None)
    assert (predictive.timing.device, predictive.path) == ("cpu:1", None)


@pytest.mark.full
def test_the_bar_of_a_slow_prediction_moves_within_a_block(monkeypatch, capsys):
    def model():
        jax.debug.callback(lambda _: time.sleep(0.04), numpyro.sample("x", dist.Normal()))

    for name in ("CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("numpyro_lowmem._map.map_draws.QUIET_SECONDS", 0)
    monkeypatch.setattr("numpyro_lowmem._runtime.timing.CALL_SECONDS", 0.05)
    BatchedPredictive(model, num_samples=20)(KEY)
    assert len(set(re.findall(r"(\d+)/20", capsys.readouterr().err))) > 3


@pytest.mark.full
def test_each_call_to_a_store_is_a_segment(store):
    ours = BatchedPredictive(regression, draws(5), store=store)
    results = [ours(jax.random.key(seed), X, None) for seed in range(2)]
    assert_identical([segment.get_samples() for segment in open_run(store).segments], results)
    with pytest.raises(FileExistsError):
        BatchedPredictive(regression, draws(5), store=store)(KEY, X, None)


@pytest.mark.parametrize(
    "attempt, text",
    [
        (lambda: BatchedPredictive(regression, {**draws(5), "mu": X}), "should be the same"),
        (lambda: log_likelihood(regression, {**draws(5), "mu": X}), "same number of draws"),
        (lambda: log_likelihood(regression, {"beta": draws(5)["beta"]}), "no draws of 'sigma'"),
        (lambda: BatchedPredictive(regression, draws(5), batch_size=0), "batch_size must be"),
        (lambda: BatchedPredictive(regression, draws(0))(KEY), "There are no draws"),
        (lambda: BatchedPredictive(regression, draws(5), device="tpu"), "no device 'tpu'"),
        (lambda: BatchedPredictive(regression, draws(5), group="posterior"), "cannot name"),
        (
            lambda: BatchedPredictive(regression, draws(5), return_sites=["sgima"])(KEY),
            "no site 'sgima'.*Did you mean 'sigma'",
        ),
        (
            lambda: BatchedPredictive(regression, draws(5), collect_fields=["z.y"])(KEY),
            "Did you mean 'y'",
        ),
    ],
)
def test_bad_input_gets_a_clear_error(attempt, text):
    with pytest.raises(ValueError, match=text):
        attempt()


def compiler_with_room_for(most, monkeypatch):
    """A GPU's autotuner allocates the operands of each product while it compiles."""
    compile_for = mapper.compile_for

    def limited(function, block, *examples, **settings):
        if block[0].shape[0] > most:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while autotuning")
        return compile_for(function, block, *examples, **settings)

    monkeypatch.setattr(mapper, "compile_for", limited)


def test_a_compilation_that_runs_out_gets_half_the_batch(monkeypatch):
    compiler_with_room_for(4, monkeypatch)
    with pytest.warns(LowMemWarning, match="on 8 draws; going on with 4"):
        ours = BatchedPredictive(regression, draws(11), batch_size=8)(KEY, X, None)
    assert_identical(ours, Predictive(regression, draws(11))(KEY, X, None))
    with pytest.warns(LowMemWarning, match="ran out of memory"):
        ours = log_likelihood(lambda: regression(), draws(11))
    assert_identical(ours, infer.log_likelihood(regression, draws(11)))


def test_a_draw_that_cannot_be_compiled_is_refused_and_forecast(monkeypatch):
    compiler_with_room_for(0, monkeypatch)
    predictive = BatchedPredictive(regression, draws(11), batch_size=1)
    with pytest.raises(MemoryError, match="a single draw.*Return fewer sites"):
        predictive(KEY, X, None)
    assert "a single draw" in predictive.forecast(X, None).problems[-1]
