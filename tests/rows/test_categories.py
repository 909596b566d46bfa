"""A fit stores its categories, and a prediction with others is refused."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import HMC, Trace_ELBO, autoguide

import numpyro_lowmem as lowmem
from numpyro_lowmem import BatchedPredictive, open_rows, open_run
from numpyro_lowmem._rows.categories import categories_in, encode_text
from numpyro_lowmem._runtime.stored_arrays import is_stored, read_rows
from numpyro_lowmem._runtime.types import Arguments
from tests.support import KEY, assert_identical

LABELS = {"state": ["AL", "OH", "WY"]}
FRAME = pd.DataFrame({"state": ["WY", "AL", "OH"] * 20, "y": np.float32([5, -5, 0] * 20)})
REFUSAL = "'state' has the categories 'OH', 'WY', but the model was fitted with 'AL', 'OH', 'WY'"


def model(state, y=None, **others):
    effect = numpyro.sample("effect", dist.Normal(0, 10).expand([3]).to_event())
    numpyro.sample("y", dist.Normal(effect[np.asarray(state) if _is_lazy(state) else state]), obs=y)


def _is_lazy(column):
    return not isinstance(column, jax.Array | np.ndarray)


def make(model=model):
    return lowmem.LowMemSVI(
        model, autoguide.AutoDelta(model), numpyro.optim.Adam(0.3), Trace_ELBO()
    )


@pytest.fixture
def new(tmp_path):
    pd.DataFrame({"state": ["WY", "OH"], "y": [5.0, 0]}).to_parquet(tmp_path / "new.parquet")
    return tmp_path / "new.parquet"


@pytest.mark.parametrize("batches", [FRAME, (FRAME.state, FRAME.y)], ids=["table", "tuple"])
def test_a_fit_stores_its_categories_and_predicts_only_with_them(batches, store, new):
    svi = make()
    result = svi.fit(KEY, 200, batches=batches, batch_size=20, store=store)
    assert result.categories == open_run(store).categories == LABELS
    assert svi.to_host(result).categories == LABELS

    def predict(params, model=model, **settings):
        predictive = BatchedPredictive(model, guide=svi.guide, params=params, num_samples=400)
        return predictive(KEY, open_rows(new, **settings)["state"])["y"].mean(0)

    def unknown(state):
        model(state)

    copied = jax.tree.map(np.array, result.params)
    for given in (result.params, unknown), (open_run(store).get_params(), unknown), (copied, model):
        with pytest.raises(ValueError, match=REFUSAL):
            predict(*given)
    np.testing.assert_allclose(predict(result.params, categories=LABELS), [5, 0], atol=0.3)


@pytest.mark.full
def test_a_run_stores_its_categories_and_predicts_only_with_them(store, new):
    def sample(path, **settings):
        kernel = HMC(model, num_steps=3, trajectory_length=None)
        mcmc = lowmem.LowMemMCMC(kernel, num_warmup=5, num_samples=6, **settings)
        data = open_rows(path)
        mcmc.run(KEY, data["state"], np.asarray(data["y"], np.float32))
        return mcmc

    FRAME.to_parquet(path := new.with_name("fitted.parquet"))
    mcmc = sample(path, store=store)
    run, state = open_run(store), open_rows(new)["state"]
    assert run.categories == run.select(draws=slice(3)).categories == LABELS
    for draws in run, mcmc.get_samples(), {"effect": mcmc.get_samples()["effect"][:3]}:
        with pytest.raises(ValueError, match=REFUSAL):
            BatchedPredictive(model, draws)(KEY, state=state)
        with pytest.raises(ValueError, match=REFUSAL):
            lowmem.log_likelihood(model, draws, state, np.zeros(2))
    predictive = BatchedPredictive(model, run)
    state = open_rows(new, categories=run.categories)["state"]
    assert_identical(predictive(KEY, state), predictive(KEY, np.int32([2, 1])))
    with pytest.raises(ValueError, match="different categories"):
        lowmem.concat([run, sample(new).to_run()])


def test_stored_text_is_read_as_codes_and_its_labels_are_found_once(tmp_path, capsys):
    np.save(tmp_path / "state.npy", FRAME.state.to_numpy("S2"))
    text = np.load(tmp_path / "state.npy", mmap_mode="r")
    codes = encode_text(text, "state")
    assert is_stored(codes) and read_rows(codes, 57, 99).tolist() == [2, 0, 1]
    for call in Arguments((text,), {}), Arguments((0,), {"data": {"state": codes}}):
        assert categories_in(model, call) == LABELS
    assert capsys.readouterr().err.count("holds text") == 1


def test_categories_that_an_iterable_adds_are_stored(store, monkeypatch):
    monkeypatch.setattr("numpyro_lowmem._minibatch.loader._STACK_BYTES", 1)
    parts = [FRAME[FRAME.state <= last].astype({"state": "category"}) for last in ("AL", "WY")]
    result = make().fit(KEY, 8, batches=parts, batch_size=10, store=store)
    assert result.categories == open_run(store).categories == LABELS


@pytest.mark.full
def test_a_fit_that_began_when_text_had_no_codes_resumes(store, monkeypatch):
    def ignoring(y, state):
        model(0 * y.astype(int), y)

    def fit(steps, **settings):
        return make(ignoring).fit(KEY, steps, batches=FRAME, batch_size=20, **settings).losses

    with monkeypatch.context() as patch:  # as release 0.2.0 began it
        patch.setattr("numpyro_lowmem._minibatch.convert.encode_text", lambda column, _: column)
        fit(4, store=store)
    for steps in 6, 8:
        assert_identical(fit(steps, store=store, if_exists="resume"), fit(steps))
