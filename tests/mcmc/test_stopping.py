"""Signals, callbacks, early stopping and second writers."""

import json
import os
import pickle
import signal
import time

import jax
import numpy as np
import psutil
import pytest
from numpyro.infer import MCMC

from numpyro_lowmem import StoreError, concat, open_run, summary, until_converged
from numpyro_lowmem._cli import main
from numpyro_lowmem._runtime import timing
from numpyro_lowmem._runtime.budget import usable_cores
from numpyro_lowmem._store import lease
from tests.processes import Child
from tests.support import (
    KEY,
    Walk,
    assert_identical,
    assert_same_run,
    stop_after,
    walk,
    walk_start,
)

ENDLESS = {"num_samples": 10**9, "thinning": 1000, "if_exists": "resume"}


@pytest.fixture
def live(store):
    """Another process, sampling into the store without end."""
    with Child(sample_without_end, store) as child:
        child.wait_until(lambda: min(open_run(store).num_draws))
        yield child


def sample_without_end(store):
    lease.HEARTBEAT_SECONDS = 0.3
    walk(store=store, **ENDLESS)


def resume_briefly(store):
    return walk(store=store, block_size=1, callback=lambda progress: True, **ENDLESS)


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_commits_says_how_to_resume_and_then_acts(number, live, store):
    before = open_run(store).num_draws
    live.send(number)
    code, text = live.finish()
    assert code == -number if number == signal.SIGTERM else "KeyboardInterrupt" in text
    assert f"stopped by {number.name}" in text and 'if_exists="resume"' in text
    run = open_run(store)
    assert sum(run.num_draws) > sum(before)
    whole = walk(num_samples=min(run.num_draws) * 1000, thinning=1000)
    assert_same_run(run, whole)


@pytest.mark.full
def test_a_second_writer_is_refused_until_the_first_is_dead(live, store, capsys, request):
    with pytest.raises(StoreError, match=f"being written by process {live.pid}"):
        resume_briefly(store)
    with pytest.raises(StoreError, match="being written"):
        walk(store=store, if_exists="overwrite")
    main(["info", "--json", str(store)])
    assert json.loads(capsys.readouterr().out)["being_written"]
    # Its parent is stopped, so it is dead but not yet reaped.
    process = psutil.Process(live.pid)
    (parent := process.parent()).suspend()
    request.addfinalizer(parent.resume)
    live.send(signal.SIGKILL)
    while process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    before = open_run(store).num_draws
    assert all(np.greater_equal(open_run(resume_briefly(store).path).num_draws, before))


@pytest.mark.full
def test_a_writer_on_another_machine_is_refused_and_once_replaced_cannot_commit(
    live, store, monkeypatch
):
    monkeypatch.setattr(lease, "_machine", lambda: "elsewhere")
    with pytest.raises(StoreError, match="being written"):
        resume_briefly(store)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.0)
    while True:  # freeze it, but not while it holds one of TensorStore's file locks
        live.send(signal.SIGSTOP)
        live.wait_until(lambda: psutil.Process(live.pid).status() == psutil.STATUS_STOPPED)
        if not list(store.rglob("*.__lock")):
            break
        live.send(signal.SIGCONT)
        time.sleep(0.05)
    resume_briefly(store)
    after = open_run(store).num_draws
    live.send(signal.SIGCONT)
    _, text = live.finish()
    assert "no longer the writer" in text
    assert open_run(store).num_draws == after
    assert_same_run(open_run(store), walk(num_samples=min(after) * 1000, thinning=1000))


class Hooked(Walk):
    """Calls Python from inside the compiled step."""

    def __init__(self, hook):
        super().__init__()
        self._call = hook

    def sample(self, state, model_args, model_kwargs):
        jax.debug.callback(self._call, state.i)
        return super().sample(state, model_args, model_kwargs)


def signal_at(step, number):
    sent = []

    def hook(i):
        if i == step and not sent:
            sent.append(os.kill(os.getpid(), number))

    return Hooked(hook)


@pytest.fixture
def handle():
    """Set signal handlers for one test."""
    saved = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, handler in saved.items():
        signal.signal(number, handler)


def test_after_ctrl_c_the_draws_so_far_are_in_memory(handle):
    handle(signal.SIGINT, signal.default_int_handler)
    mcmc = walk(kernel=signal_at(30, signal.SIGINT), num_samples=400, block_size=8, run=False)
    with pytest.raises(KeyboardInterrupt):
        mcmc.run(KEY, init_params=walk_start())
    count = mcmc.get_samples(True)["a"].shape[1]
    assert 16 <= count < 400
    assert_same_run(mcmc, walk(num_samples=count))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.full
def test_the_moments_of_chains_of_unequal_length_survive_pickling(handle):
    handle(signal.SIGINT, signal.default_int_handler)
    settings = {"num_samples": 400, "block_size": 8, "collect_fields": {"z.a": "moments"}}
    mcmc = walk(kernel=signal_at(30, signal.SIGINT), run=False, **settings)
    with pytest.raises(KeyboardInterrupt):
        mcmc.run(KEY, init_params=walk_start())
    mcmc.sampler = Walk()  # its hook cannot be pickled
    before, after = (m.get_moments(True)["a"] for m in (mcmc, pickle.loads(pickle.dumps(mcmc))))
    assert len(set(np.ravel(before.count).tolist())) == 2
    assert_identical(vars(after), vars(before))


@pytest.mark.full
@pytest.mark.skipif(usable_cores() < 2, reason="on one core, chains always take turns")
def test_chains_that_must_run_one_at_a_time_say_why(capsys):
    settings = {"num_chains": 3, "chain_method": "parallel"}  # there are two devices
    assert walk(**settings).timing.workers > 1 and not capsys.readouterr().err
    assert walk(kernel=Hooked(lambda _: None), **settings).timing.workers == 1
    assert "one at a time, because the model calls back into Python" in capsys.readouterr().err
    walk(kernel=Hooked(lambda _: None), num_chains=3)
    assert not capsys.readouterr().err


@pytest.mark.full
@pytest.mark.skipif(usable_cores() < 2, reason="on one core, chains always take turns")
@pytest.mark.parametrize("batch", [1, 8])
def test_chains_take_turns_where_batched_factorisations_could_deadlock(batch):
    class Factorising(Walk):
        def sample(self, state, *call):
            root = jax.numpy.linalg.cholesky(np.tile(np.eye(40), (batch, 1, 1)) + state.z["b"] ** 2)
            return super().sample(state._replace(z={**state.z, "b": root.mean()}), *call)

    mcmc = walk(kernel=Factorising(), num_chains=3, chain_method="parallel")
    assert (mcmc.timing.workers == 1) == (batch > 1 and jax.__version_info__ < (0, 12))


@pytest.mark.full
def test_a_handler_of_the_users_is_called_after_the_commit_and_the_run_goes_on(handle, store):
    seen = []
    handle(signal.SIGTERM, lambda *_: seen.append(max(open_run(store).num_draws)))
    mcmc = walk(kernel=signal_at(30, signal.SIGTERM), store=store, block_size=8)
    assert len(seen) == 1 and 21 <= seen[0] < 40
    assert_same_run(mcmc, walk())


@pytest.mark.full
def test_an_exception_in_the_model_loses_nothing_that_was_committed(store):
    broken = [True]

    def hook(i):
        if broken and i == 30:
            raise RuntimeError("the solver failed")

    settings = {"store": store, "if_exists": "resume", "block_size": 8}
    with pytest.raises(Exception, match="the solver failed"):
        walk(kernel=Hooked(hook), **settings)
    assert min(open_run(store).num_draws) >= 16
    broken.clear()
    assert_same_run(walk(kernel=Hooked(hook), **settings), walk())


@pytest.mark.full
def test_a_slow_chain_commits_by_the_clock_in_warmup_and_within_a_block(store, monkeypatch, capsys):
    monkeypatch.setattr(timing, "COMMIT_SECONDS", 0.1)
    monkeypatch.setattr(timing, "CALL_SECONDS", 0.02)
    steps = set()

    def hook(i):
        time.sleep(0.02)
        header = open_run(store)._table.headers[0]
        steps.add(header.notes.get("step", 0))

    mcmc = walk(kernel=Hooked(hook), num_warmup=40, num_chains=1, store=store)
    assert any(0 < step < 40 for step in steps) and any(40 < step < 80 for step in steps)
    assert_same_run(mcmc, walk(num_warmup=40, num_chains=1))


def test_the_callback_sees_the_phase_the_counts_and_the_draws_so_far():
    whole, seen = walk(MCMC), []

    def watch(progress):
        count = min(progress.num_draws)
        assert_identical(progress.get_samples(True)["a"], whole.get_samples(True)["a"][:, :count])
        diverging = progress.get_extra_fields(True)["diverging"]
        assert progress.divergences == tuple(diverging.sum(1).tolist())
        seen.append((progress.phase, progress.num_steps, progress.num_draws))

    walk(callback=watch, block_size=20)
    assert seen == [
        ("warmup", (10, 10), (0, 0)),
        ("sample", (30, 30), (20, 20)),
        ("sample", (50, 50), (40, 40)),
    ]


def test_a_warmup_that_was_stopped_is_not_taken_for_finished(capsys):
    mcmc = walk(callback=stop_after(1), block_size=4, run=False)
    mcmc.warmup(KEY, init_params=walk_start())
    assert "stopped by the callback" in capsys.readouterr().err
    assert mcmc.post_warmup_state is None


@pytest.mark.full
def test_until_converged_stops_at_the_target_and_a_requeued_job_samples_no_more(store):
    settings = {"num_samples": 20_000, "block_size": 100, "store": store, "if_exists": "resume"}
    draws = walk(callback=until_converged(ess=500), **settings).get_samples(True)
    count = draws["a"].shape[1]

    def converged(n):
        table = summary({k: v[:, :n] for k, v in draws.items()}, rank_normalized=True).values()
        ess = min(min(np.min(s["ess_bulk"]), np.min(s["ess_tail"])) for s in table)
        return ess >= 500 and max(np.max(s["r_hat_rank"]) for s in table) <= 1.01

    assert converged(count) and not converged(count - 100)
    assert_identical(walk(callback=until_converged(ess=500), **settings).get_samples(True), draws)


CONVERGING = {"num_samples": 5000, "block_size": 100, "collect_fields": {"z.a": "moments"}}


@pytest.mark.full_but("True")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_run_that_converged_is_complete_for_every_reader(is_wrapped, store, tmp_path, capsys):
    check = until_converged(1.2, 10)
    settings = {"callback": (lambda p: check(p) or False) if is_wrapped else check, **CONVERGING}
    in_memory, stored = walk(**settings), walk(store=store, **settings)
    assert "converged, with 100 of 5000 draws" in capsys.readouterr().err
    open_run(store).save(tmp_path / "copy.zarr")
    halves = concat([open_run(store).select(chains=chain) for chain in (0, 1)])
    runs = [in_memory.to_run(), stored.to_run(), open_run(store), open_run(tmp_path / "copy.zarr")]
    for run in (*runs, halves, *pickle.loads(pickle.dumps(runs))):
        assert run.complete and run.num_draws == (run.total_draws,) * 2 == (100, 100)
        assert run.get_moments()["a"].count == 200
    assert main(["info", str(store)]) == main(["summary", str(store)]) == 0
    printed = capsys.readouterr()
    assert f"{store}: complete" in printed.out and "100, 100 of 100" in printed.out
    assert "nfinished" not in printed.out + printed.err


@pytest.mark.full
def test_a_converged_run_goes_on_only_if_the_call_asks_for_more(store):
    def resumed(callback):
        mcmc = walk(store=store, if_exists="resume", callback=callback, **CONVERGING)
        run = open_run(store)
        assert mcmc.to_run().complete == run.complete
        return min(run.num_draws), run.complete

    loose, strict = until_converged(1.2, 10), until_converged(1.2, 200)
    assert resumed(lambda p: min(p.num_draws) >= 100) == (100, False)
    assert resumed(loose) == resumed(loose) == (100, True)
    assert resumed(lambda p: strict(p) or min(p.num_draws) >= 200) == (200, False)
    count, is_complete = resumed(strict)
    assert 200 < count < 5000 and is_complete
    assert resumed(None) == (5000, True)


def test_until_converged_checks_its_sites_before_warmup(store):
    with pytest.raises(ValueError, match="Did you mean 'a'"):
        walk(callback=until_converged(sites=["aa"]), store=store)
    assert not store.exists()
    stopped = walk(callback=until_converged(1.2, 10, sites="z.b"), num_samples=5000)
    assert len(stopped.get_samples()["b"]) == 200
