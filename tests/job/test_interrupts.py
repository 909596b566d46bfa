"""Ctrl-C at any moment releases the store, so that the same cell can be run again."""

import contextlib
import os
import signal
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO

from numpyro_lowmem import (
    BatchedPredictive,
    LowMemSVI,
    SampleCollector,
    StoreError,
    _runtime,
    loo,
    open_run,
)
from numpyro_lowmem._store.lease import LEASE_KEY
from tests.support import KEY, assert_identical, walk, walk_start

PACKAGE = os.path.dirname(_runtime.__path__[0])
ROWS = np.arange(12.0)


@pytest.fixture(autouse=True)
def _usual_handler():
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def coin(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()), 9), obs=y)


def guide(y=None):
    numpyro.sample("b", dist.Delta(numpyro.param("at", 1.0)))


# Each makes a cell. Its objects are made once, which spares their compilation.
def sampling():
    mcmc = walk(run=False, num_samples=8, num_chains=1)

    def cell(store):
        fresh = walk(run=False, num_samples=8, num_chains=1, store=store, if_exists="resume")
        fresh._programs = mcmc._programs
        fresh.run(KEY, init_params=walk_start(1))
        return fresh.get_samples()

    return cell


def fitting():
    svi = LowMemSVI(coin, guide, numpyro.optim.SGD(0.1), Trace_ELBO())
    settings = {"model_args": (1.0,), "if_exists": "resume", "progress_bar": False}
    return lambda store: svi.fit(KEY, 4, store=store, **settings).params


def predicting():
    first = BatchedPredictive(coin, num_samples=4)

    def cell(store):
        fresh = BatchedPredictive(coin, num_samples=4, store=store, if_exists="resume")
        fresh._programs = first._programs
        return fresh(KEY)

    return cell


def mapping():
    run = walk().to_run()
    return lambda store: run.map(
        lambda x: {"c": x["b"]}, store=store, if_exists="resume"
    ).to_numpy()


def saving():
    run = walk().to_run()

    def cell(store):
        run.save(store, if_exists="overwrite")
        return open_run(store).to_numpy()

    return cell


def keeping_loo():
    def cell(store):
        if not store.exists():
            with unwatched(), SampleCollector(400, store=store) as collector:
                collector.append({"b": np.random.default_rng(0).normal(size=400).astype("f4")})
        draws = open_run(store).get_samples(True)
        return loo(coin, draws, model_args=(np.ones(2, "f4"),), reff=1.0, store=store).elpd_i

    return cell


def collecting():
    def cell(store):
        collector = SampleCollector(12, store=store, if_exists="resume", block_size=5)
        for start in range(collector.num_draws[0], 12, 3):
            collector.append({"x": ROWS[start : start + 3]})
        collector.close()
        return collector.to_numpy()

    return cell


@contextlib.contextmanager
def unwatched():
    profile = sys.getprofile()
    sys.setprofile(None)
    yield
    sys.setprofile(profile)


class Keyboard:
    """Counts the package's calls and returns, and presses Ctrl-C at one of them."""

    def __init__(self, store, moment=None, presses=1):
        self.count, self.claimed, self.has_pressed = 0, [], False
        self._lease, self._moment, self._presses = store / LEASE_KEY, moment, presses

    def watch(self, cell, store):
        """Return the interrupt, if one came out, with the frames in its traceback."""
        sys.setprofile(self._see)
        try:
            cell(store)
        except KeyboardInterrupt as interrupt:
            return interrupt
        finally:
            sys.setprofile(None)

    def _see(self, frame, event, _):
        frames = filter(None, (frame, frame.f_back))
        if event == "call" and any(f.f_code.co_filename.startswith(PACKAGE) for f in frames):
            if self._moment is None and os.path.exists(self._lease):
                self.claimed.append(self.count)
            if self.count == self._moment:
                sys.setprofile(None)
                self.has_pressed = True
                for _ in range(self._presses):
                    signal.raise_signal(signal.SIGINT)
            self.count += 1


def interrupt_at_random(make, folder, trials):
    cell, rng = make(), np.random.default_rng(0)
    expected = cell(folder / "whole")
    (dry_run := Keyboard(folder / "dry_run")).watch(cell, folder / "dry_run")
    # Most moments are those at which the store is claimed, or is about to be, or has just been.
    first, last = dry_run.claimed[0], dry_run.claimed[-1]
    spans = [(first - 40, first + 20), (first, last), (last - 60, last + 10), (first, last)]
    held = []
    for trial in range(trials):
        low, high = (*spans, (0, dry_run.count))[trial % 5]
        store, moment = folder / str(trial), int(rng.integers(low, min(high, dry_run.count)))
        keyboard = Keyboard(store, moment, presses=1 + trial % 2)
        held.append(keyboard.watch(cell, store))
        assert not (store / LEASE_KEY).exists(), (trial, moment)
        assert_identical(cell(store), expected)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler or make is collecting
    assert sum(map(bool, held)) > trials / 2


CELLS = [sampling, fitting, predicting, mapping, saving, keeping_loo, collecting]


# Python reports and drops an interrupt that lands in a finalizer.
@pytest.mark.full_but("collecting-6")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("trials", [6, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", CELLS)
def test_a_cell_runs_again_while_its_traceback_is_held(make, trials, tmp_path):
    interrupt_at_random(make, tmp_path, trials)


def press():
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_collector_commits_at_ctrl_c_and_can_go_on(is_named, store):
    rows = np.arange(600_000.0).reshape(600, 1000)
    collector = SampleCollector(600, store=store if is_named else None, memory_budget="2MB")
    collector.append({"x": rows[:5]})
    press()
    assert open_run(collector.path).num_draws == collector.num_draws == (5,)
    assert not (collector.path / LEASE_KEY).exists()
    collector.append({"x": rows[5:]})
    collector.close()
    assert_identical(collector.to_numpy(), {"x": rows})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_collector_does_not_go_on_after_anothers_draws(store):
    first = SampleCollector(12, store=store)
    first.append({"x": ROWS[:3]})
    press()
    with SampleCollector(12, store=store, if_exists="resume") as second:
        second.append({"x": ROWS[3:6]})
    with first, pytest.raises(StoreError, match="Another writer has changed"):
        first.append({"x": ROWS[3:6]})
    assert_identical(open_run(store).to_numpy(), {"x": ROWS[:6]})


def test_a_collector_counts_what_the_one_that_it_replaces_commits(store):
    collector = SampleCollector(12, store=store)
    collector.append({"x": ROWS[:3]})
    collector = SampleCollector(12, store=store, if_exists="resume")
    with collector:
        assert collector.num_draws == (3,)


def test_a_collector_from_an_earlier_cell_is_released_once_it_is_used(store):
    with SampleCollector(12, store=store) as collector:
        collector.append({"x": ROWS[:3]})
        signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook does
        walk(store=store.with_name("other.zarr"))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        collector.append({"x": ROWS[3:6]})
        press()
        assert open_run(store).num_draws == (6,) and not (store / LEASE_KEY).exists()


def test_a_handler_that_returns_leaves_the_store_claimed(store):
    seen = []
    signal.signal(signal.SIGINT, handler := lambda *_: seen.append(1))
    with SampleCollector(12, store=store) as collector:
        collector.append({"x": ROWS})
        signal.raise_signal(signal.SIGINT)
        assert seen and (store / LEASE_KEY).exists()
    assert signal.getsignal(signal.SIGINT) is handler
