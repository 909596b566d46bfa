"""What sampling, prediction and fitting all promise: one contract, held against each."""

import contextlib
import functools
import re
import shutil
import signal

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import infer
from numpyro.infer import autoguide

from numpyro_lowmem import BatchedPredictive, LowMemWarning, ResumeError, open_run
from numpyro_lowmem._fingerprint import environment
from tests.job import drivers
from tests.job.drivers import DRAWS, STEPS, Script, X, Y
from tests.processes import Child
from tests.support import KEY, assert_identical, snapshot

DRIVERS = ("sample", "predict", "fit")
each_driver = pytest.mark.parametrize("driver", DRIVERS)


@pytest.fixture(params=["the same", "other cores", "another version"])
def changed_environment(request, monkeypatch):
    """A function that moves the test into it, and returns what expects its warning."""

    def move():
        if request.param == "the same":
            return contextlib.nullcontext
        if request.param == "other cores":
            monkeypatch.setattr(environment, "usable_cores", lambda: 999)
        else:
            monkeypatch.setattr(numpyro, "__version__", "0.22.99")
        return functools.partial(
            pytest.warns, LowMemWarning, match="Resuming in another environment"
        )

    return move


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """For a driver, the store of the unedited script and its results."""

    @functools.cache
    def make(driver):
        store = tmp_path_factory.mktemp(driver) / "run.zarr"
        return store, getattr(Script(), driver)(store)

    return make


def assert_refused(attempt, store, text=None):
    before = snapshot(store)
    with pytest.raises(ResumeError, match=text):
        attempt(store)
    assert snapshot(store) == before


def nudged(values):
    changed = values.copy()
    changed[3, 0] = np.nextafter(changed[3, 0], np.float32(9))
    return changed


EDITS = {
    "another column": ({"column": 1}, "'y'|'slope'"),
    "swapped latents": ({"is_swapped": True}, "'y'"),
    "another constant": ({"noise": 10.5}, "'y'"),
    "another distribution": ({"family": dist.Laplace}, "'y'"),
    "one bit of the data": ({"x": nudged(X)}, r"args\[0\]"),
    "another key": ({"key": 1}, "key"),
}


@pytest.mark.full_but("other cores-another column-predict")
@each_driver
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_refused(edit, driver, changed_environment, finished):
    (changes, text), (store, _) = EDITS[edit], finished(driver)
    changed_environment()
    assert_refused(getattr(Script(**changes), driver), store, text)


@pytest.mark.full_but("other cores-predict")
@each_driver
def test_a_harmless_change_is_no_edit(driver, changed_environment, finished):
    store, results = finished(driver)
    changed_environment()
    # Each script has new function objects, at new addresses.
    script = Script(is_reordered=True, has_dead_code=True, notes={"a", "b"}, budget="50MB")
    assert_identical(getattr(script, driver)(store), results)


def with_an_idle_line(script):
    """Stands in for another version of a library, which traces the same meaning otherwise."""

    class Retraced(Script):
        def model(self):
            return numpyro.handlers.scale(script.model(), scale=jax.numpy.ones(()))

    return Retraced(**vars(script))


@pytest.mark.full
@each_driver
def test_another_trace_needs_another_version_and_is_told_what_went_unchecked(
    driver, finished, monkeypatch, capsys
):
    (store, results), attempt = finished(driver), getattr(with_an_idle_line(Script()), driver)
    assert_refused(attempt, store, "the traced program differs")
    monkeypatch.setattr(jax, "__version__", "9.9")
    assert_identical(attempt(store), results)
    assert re.search("Not checked: .*one part in", capsys.readouterr().err)


class Tempered(infer.Trace_ELBO):
    def loss_with_mutable_state(self, *args, **kwargs):
        result = super().loss_with_mutable_state(*args, **kwargs)
        return {**result, "loss": result["loss"] / 2}


def from_one(model):
    return autoguide.AutoNormal(model, init_loc_fn=infer.init_to_value(values={"slope": 1.0}))


OWN_EDITS = {
    "the prior": lambda store: Script(prior_scale=900.0).sample(store),
    "the kernel": lambda store: Script().sample(store, kernel=infer.BarkerMH),
    "the draws": lambda store: Script().predict(store, {**DRAWS, "slope": DRAWS["level"]}),
    "the guide": lambda store: Script().fit(store, guide=autoguide.AutoDelta),
    "the guide's start": lambda store: Script().fit(store, guide=from_one),
    "the step size": lambda store: Script().fit(store, optimiser=numpyro.optim.Adam(0.051)),
    "the momentum": lambda store: Script().fit(store, optimiser=numpyro.optim.Adam(0.05, b1=0.8)),
    "the optimiser": lambda store: Script().fit(store, optimiser=optax.rmsprop(0.05)),
    "the particles": lambda store: Script().fit(store, loss=infer.Trace_ELBO(2)),
    "the loss": lambda store: Script().fit(store, loss=Tempered()),
}


@pytest.mark.full
@pytest.mark.parametrize("changed_environment", ["the same", "another version"], indirect=True)
@pytest.mark.parametrize("edit", OWN_EDITS)
def test_an_edit_of_a_drivers_own_parts_is_refused(edit, changed_environment, finished):
    drivers = {"the prior": "sample", "the kernel": "sample", "the draws": "predict"}
    store, _ = finished(drivers.get(edit, "fit"))
    changed_environment()
    assert_refused(OWN_EDITS[edit], store)


@pytest.mark.full
@pytest.mark.parametrize("changed_environment", ["the same", "another version"], indirect=True)
def test_an_edit_of_postprocess_fn_is_refused(changed_environment, store):
    def sample(store, a, b):
        Script().sample(store, postprocess_fn=lambda z: {"gap": z[a] - z[b]})

    sample(store, "level", "slope")
    changed_environment()
    assert_refused(lambda store: sample(store, "slope", "level"), store, "postprocess_fn")


@pytest.mark.full
@pytest.mark.parametrize("driver", ["predict", "fit"])
def test_sites_that_change_places_get_other_keys_and_are_refused(driver, store):
    def first(x, y=None, notes=None):
        numpyro.sample("a", dist.Normal())
        numpyro.sample("b", dist.Normal(1))

    def second(x, y=None, notes=None):
        numpyro.sample("b", dist.Normal(1))
        numpyro.sample("a", dist.Normal())

    def attempt(model):
        script = type("Edited", (Script,), {"model": lambda _: model})()
        if driver == "fit":
            return functools.partial(script.fit, guide=lambda model: model)
        return functools.partial(script.predict, draws=None, num_samples=4)

    attempt(first)(store)
    assert_refused(attempt(second), store, "in another order")


@pytest.mark.full
def test_a_loop_whose_order_changes_is_no_edit_but_is_mentioned(store, capsys):
    def model():
        for name in names:  # as over a set, in two processes
            numpyro.sample(name, dist.Normal())

    for names in ("ab", "ba"):  # noqa: B007
        BatchedPredictive(model, num_samples=4, store=store, if_exists="resume")(KEY)
    assert "Not checked: the random keys" in capsys.readouterr().err


@pytest.mark.full_but("other cores")
def test_open_run_holds_a_model_to_the_same_standard(changed_environment, finished):
    store, results = finished("sample")
    changed_environment()
    run = open_run(store, model=Script(is_reordered=True).model(), model_args=(X, Y))
    assert_identical(run.get_samples(), results)
    with pytest.raises(ValueError, match="'y'|'slope'"):
        open_run(store, model=Script(column=1).model(), model_args=(X, Y))


@functools.cache
def unbroken(driver):
    return getattr(Script(paced=True), driver)()


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """For a driver, the store of a slow process that was killed once the clock had committed."""

    @functools.cache
    def make(driver):
        store = tmp_path_factory.mktemp("killed") / "run.zarr"
        with Child(drivers.run_slowly, driver, store, 0.1) as child:
            child.wait_until(lambda: drivers.committed(store) > 1)
            child.send(signal.SIGKILL)
            assert child.finish()[0] == -signal.SIGKILL
        return store

    return make


@pytest.mark.full
@each_driver
def test_a_slow_job_commits_by_the_clock_and_resumes_after_a_kill(
    driver, changed_environment, killed, store
):
    shutil.copytree(killed(driver), store)
    assert 0 < drivers.committed(store) < STEPS / 2
    expecting = changed_environment()
    assert_refused(getattr(Script(paced=True, column=1), driver), store)
    with expecting():
        resumed = getattr(Script(paced=True), driver)(store)
    assert_identical(resumed, unbroken(driver))


@pytest.mark.full_but("SIGTERM-predict")
@each_driver
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_commits_says_how_to_go_on_and_then_acts(number, driver, store, monkeypatch):
    mark = drivers.mark_of(store)
    with Child(drivers.run_slowly, driver, store, 1e9) as child:
        child.wait_until(lambda: drivers.committed(store) >= 0)
        calls = mark.stat().st_size
        child.wait_until(lambda: mark.stat().st_size > calls + 2)
        child.send(number)
        code, text = child.finish()
    assert code == -number if number == signal.SIGTERM else "KeyboardInterrupt" in text
    done = drivers.committed(store)
    assert 0 < done < STEPS / 2
    assert re.search(f'stopped by {number.name}, with {done} of .*if_exists="resume"', text)
    expecting = contextlib.nullcontext()
    if number == signal.SIGTERM:  # as when a scheduler requeues a job on another machine
        monkeypatch.setattr(environment, "usable_cores", lambda: 999)
        expecting = pytest.warns(LowMemWarning, match="999 cores")
    with expecting:
        assert_identical(getattr(Script(paced=True), driver)(store), unbroken(driver))
