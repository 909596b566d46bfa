"""What a release left unfinished resumes to the right result."""

import functools

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, Predictive

from numpyro_lowmem import LowMemWarning, ResumeError, open_run
from tests.released import calls
from tests.released.conftest import Release
from tests.support import assert_identical, snapshot

# The fixtures come from another machine, and perhaps from other versions.
pytestmark = pytest.mark.filterwarnings("ignore:Resuming in another environment")

MOMENTS = {"collect_fields": {"z.mean": "moments"}}


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-2, 2e-2), ours, theirs)


@functools.cache
def stock_draws():
    stock = MCMC(calls.kernel(), progress_bar=False, **calls.SAMPLING)
    stock.run(calls.KEY, calls.X, calls.Y)
    return stock.get_samples(True)


@pytest.mark.full_but("0.2.0-in-sampling-8")
@pytest.mark.parametrize("name, done", [("in-warmup", 0), ("in-sampling", 8)])
def test_a_stopped_run_goes_on_from_its_checkpoint(name, done, release):
    store = release.folder / f"{name}.zarr"
    before = jax.device_get(open_run(store).get_samples(True))
    assert open_run(store).num_draws == (done, done)
    mcmc, expected = calls.sample(store=store, if_exists="resume", **MOMENTS), dict(stock_draws())
    assert mcmc.timing.steps == 2 * (8 if done else 20) and open_run(store).complete
    assert_close(mcmc.get_moments(True)["mean"].mean, expected.pop("mean").mean(1))
    assert_close(mcmc.get_samples(True), expected)
    assert_identical({site: x[:, :done] for site, x in mcmc.get_samples(True).items()}, before)


@pytest.mark.full_but("0.2.0")
def test_a_stopped_prediction_goes_on(release):
    store = release.folder / "prediction.zarr"
    predictive = calls.predictive(store=store, if_exists="resume")
    ours, stock = predictive(calls.KEY, calls.X), Predictive(calls.line, calls.DRAWS)
    assert predictive.timing.steps == 16
    assert_close(ours, stock(calls.KEY, calls.X))


@pytest.mark.full_but("0.2.0")
def test_a_stopped_fit_goes_on(release):
    store = release.folder / "fit.zarr"
    before = open_run(store).get_samples()["loss"]
    resumed, whole = calls.fit(store=store, if_exists="resume"), calls.fit()
    assert_identical(resumed.losses[:10], before)
    assert_close((resumed.params, resumed.losses), (whole.params, whole.losses))


@pytest.mark.full
def test_another_run_is_still_refused(release):
    def resuming(name):
        return {"store": release.folder / f"{name}.zarr", "if_exists": "resume"}

    before = snapshot(release.folder)
    for attempt in (
        lambda: calls.sample(args=(calls.X, calls.Y + 1), **resuming("in-sampling"), **MOMENTS),
        lambda: calls.predictive(**resuming("prediction"))(calls.KEY, calls.X + 1),
        lambda: calls.fit(patience=7, **resuming("fit")),
    ):
        with pytest.raises(ResumeError):
            attempt()
    assert snapshot(release.folder) == before


def test_a_resumed_store_is_held_to_todays_fingerprint(first_release):
    def predict(column):
        store = first_release.folder / "prediction.zarr"
        model = functools.partial(calls.line, column=column)
        calls.predictive(model, store=store, if_exists="resume")(calls.KEY, calls.X)

    predict(0)
    with pytest.raises(ResumeError, match="the traced program differs in the value of 'mean'"):
        predict(1)


def assert_not_resumed(store):
    before = snapshot(store)
    with pytest.raises(ResumeError, match="'b' are wrong at draws 0 to 7 of every.*overwrite"):
        calls.sample(calls.triangle, (), store=store, if_exists="resume")
    assert snapshot(store) == before


@pytest.mark.full
def test_draws_that_the_first_release_got_wrong_open_and_are_not_resumed(first_release):
    store = first_release.folder / "triangle.zarr"
    assert_not_resumed(store)
    with pytest.warns(LowMemWarning, match="'b' are wrong at draws 0 to 7 of every"):
        draws = open_run(store, model=calls.triangle).get_samples()
    assert (draws["a"] + draws["b"] > 1 + 1e-6).any()


def test_wrong_draws_that_the_second_release_marked_say_so_and_are_not_resumed(tmp_path):
    store = Release("0.2.0", tmp_path).folder / "marked.zarr"
    assert_not_resumed(store)
    with pytest.warns(LowMemWarning, match="'b' are wrong at draws 0 to 7 of every"):
        assert open_run(store).num_draws == (12, 12)


@pytest.mark.full
def test_the_same_model_resumes_from_a_later_release(later_release):
    store = later_release.folder / "triangle.zarr"
    draws = calls.sample(calls.triangle, (), store=store, if_exists="resume").get_samples()
    assert len(draws["a"]) == 32 and (draws["a"] + draws["b"] <= 1 + 1e-6).all()


def test_a_run_that_float32_spoilt_opens_says_so_and_does_not_resume(tmp_path):
    store = Release("0.2.0", tmp_path).folder / "coarse.zarr"
    before = snapshot(store)
    with pytest.warns(LowMemWarning, match="float32 has spoilt its chains"):
        assert open_run(store).num_draws == (8, 8)
    with pytest.raises(ResumeError, match="float32 has spoilt its chains"):
        calls.sample(calls.coarse, store=store, if_exists="resume")
    assert snapshot(store) == before
