"""We may rewrite our own code under a stopped run. The user may not edit the model by a hair."""

import functools
import shutil

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC

from numpyro_lowmem import ResumeError, chunked, open_run
from numpyro_lowmem._fingerprint import compare, environment
from numpyro_lowmem._kernels import nuts
from numpyro_lowmem._lowrank.gaussian import ScaledLowRankNormal
from numpyro_lowmem._tiling.chunk_loop import _TargetAccumulator
from numpyro_lowmem._tracing.hashing import differences
from tests.released import calls
from tests.released.conftest import RELEASES, Release
from tests.support import assert_identical, snapshot
from tools.pin_release import STOPPED, mapped_by

pytestmark = pytest.mark.filterwarnings("ignore:Resuming in another environment")

HAIR = 1 + 1e-4
TODAY = "today"


def rewrite(patch):
    """Our loop, our kernel's step and our guide then give the same values by other operations."""
    step, log_prob = nuts.next_state, ScaledLowRankNormal.log_prob

    def next_state(*args, **kwargs):
        state = step(*args, **kwargs)
        return state._replace(energy=0 - (0 - state.energy))

    result = _TargetAccumulator.result
    patch.setattr(_TargetAccumulator, "result", lambda *args: result(*args) * 1)
    patch.setattr(nuts, "next_state", next_state)
    patch.setattr(ScaledLowRankNormal, "log_prob", lambda *args: 0 - (0 - log_prob(*args)))


def resume(name, store, prior=2.0, noise=1.0):
    model = functools.partial(calls.plane, prior=prior, noise=noise)
    kept = {"store": store, "if_exists": "resume"}
    if name == "map":
        return calls.map_draws(mapped_by(store), prior * noise, **kept)
    return {
        "products": functools.partial(calls.sample, model),
        "low-rank-in-warmup": functools.partial(calls.sample_low_rank, model),
        "low-rank-in-sampling": functools.partial(calls.sample_low_rank, model),
        "chunked-run": functools.partial(calls.sample, calls.in_chunks(model)),
        "chunked-prediction": functools.partial(calls.predict_in_chunks, model),
        "low-rank-fit": functools.partial(calls.fit_low_rank, model),
    }[name](**kept)


NAMES = (
    *("products", "low-rank-in-warmup", "low-rank-in-sampling", "chunked-run"),
    *("chunked-prediction", "low-rank-fit", "map"),
)
CHUNKED = ("chunked-run", "chunked-prediction")


@pytest.fixture(scope="module")
def made_today(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        STOPPED[name](folder / f"{name}.zarr")
        return folder

    return make


@pytest.fixture
def stopped(made_today, tmp_path):
    def copy(origin, name):
        if origin == TODAY:
            return shutil.copytree(made_today(name), tmp_path / TODAY) / f"{name}.zarr"
        return Release(origin, tmp_path).folder / f"{name}.zarr"

    return copy


def assert_refused(name, store, text=None, **edit):
    before = snapshot(store)
    with pytest.raises(ResumeError, match=text):
        resume(name, store, **edit)
    assert snapshot(store) == before


def has_our_libraries(store):
    traced_by = open_run(store)._posterior.info["fingerprint"]["tracing"]
    return not differences(traced_by, environment.tracing_conditions(None), shared=True)


def draws_in(store):
    return jax.device_get(open_run(store).get_samples(True))


@functools.cache
def stock_draws():
    stock = MCMC(calls.kernel(calls.plane), progress_bar=False, **calls.SAMPLING)
    stock.run(calls.KEY, calls.X, calls.Y)
    return stock.get_samples(True)


def assert_right(name, store):
    draws = draws_in(store)
    if name in ("products", "chunked-run"):
        np.testing.assert_allclose(draws["weights"], stock_draws()["weights"], 2e-2, 2e-2)
    elif name == "chunked-prediction":
        noise = draws["y"][0] - calls.WEIGHTS["weights"] @ calls.X.T
        assert abs(noise.mean()) < 0.2 and abs(noise.std() - 1) < 0.2
    elif name == "low-rank-fit":
        np.testing.assert_allclose(draws["loss"][0], calls.fit_low_rank().losses, 1e-3)
    elif name == "map":
        slopes = draws_in(mapped_by(store))["slope"]
        np.testing.assert_allclose(draws["line"], 2 * slopes[..., None] * calls.X[:, 0], 1e-6)
    else:
        covariance = np.linalg.inv(calls.X.T @ calls.X + np.eye(2) / 4)
        errors = draws["weights"][0] - covariance @ calls.X.T @ calls.Y
        assert 0.4 < np.sqrt(np.mean(errors**2 / np.diag(covariance))) < 2


@pytest.mark.full_but("0.2.0-map")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("origin", [*RELEASES[1:], TODAY])
def test_after_a_rewrite_an_edit_is_refused_and_the_same_call_resumes(
    origin, name, stopped, monkeypatch
):
    store = stopped(origin, name)
    before = draws_in(store)
    assert not open_run(store).complete
    rewrite(monkeypatch)
    # Release 0.2.0 stored no code, and the sites of the rows only with its loop around them.
    least = HAIR if origin != "0.2.0" or has_our_libraries(store) else 1.01
    noise = 1.01 if origin == "0.2.0" and name in CHUNKED else least
    assert_refused(name, store, "'y'|the results", noise=noise)
    if name != "chunked-prediction":  # which is given the weights
        assert_refused(name, store, "'weights'|the results", prior=2 * least)
    resume(name, store)
    assert open_run(store).complete
    after = draws_in(store)
    assert_identical({site: after[site][:, : x.shape[1]] for site, x in before.items()}, before)
    assert_right(name, store)


@pytest.mark.full
@pytest.mark.parametrize("name", ["low-rank-in-sampling", "chunked-run", "low-rank-fit"])
def test_a_new_release_excuses_no_edit(name, stopped, monkeypatch):
    store = stopped(TODAY, name)
    monkeypatch.setattr(compare, "__version__", "9.9")
    assert_refused(name, store, "the traced program differs .*'y'", noise=HAIR)


@pytest.mark.full
@pytest.mark.parametrize("name", CHUNKED)
def test_other_densities_than_the_second_releases_chunks_gave_have_two_causes(name, stopped):
    assert_refused(name, stopped("0.2.0", name), "'y' differs .*edited, or .*0.2.0", noise=1.01)


@pytest.mark.full
@pytest.mark.parametrize("origin", ["0.2.0", TODAY])
@pytest.mark.parametrize(
    "model", [chunked(calls.plane, ("x", "y"), 4), calls.plane], ids=["another size", "whole"]
)
def test_other_chunks_are_refused(origin, model, stopped):
    store = stopped(origin, "chunked-run")
    if model is calls.plane and not has_our_libraries(store):
        pytest.skip("under other libraries only the numbers are compared")
    with pytest.raises(ResumeError):
        calls.sample(model, store=store, if_exists="resume")
