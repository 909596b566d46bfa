"""A run that lasts long enough to be killed, at no cost in CPU, and the means to kill it."""

import contextlib
import os
import signal
import threading
import time

import jax

from numpyro_lowmem import StoreError
from numpyro_lowmem._store.location import Location
from numpyro_lowmem._store.reader import DiskTable
from tests.support import Walk, walk

# Over three calls of half a second. A turn that is within a call of warmup's end goes on to it, so
# a shorter warmup may have no commit in it.
WARMUP = 180
SETTINGS = {"num_warmup": WARMUP, "num_samples": 200, "block_size": 20, "num_chains": 2}


class SlowWalk(Walk):
    """`Walk`, with a pause in each step."""

    def sample(self, state, model_args, model_kwargs):
        jax.debug.callback(lambda _: time.sleep(0.01), state.i)
        return super().sample(state, model_args, model_kwargs)


def slow_run(store, **settings):
    return walk(kernel=SlowWalk(), store=store, if_exists="resume", **SETTINGS, **settings)


def unbroken():
    return walk(**SETTINGS)


def steps(store):
    """The committed step of each chain."""
    with contextlib.suppress(StoreError):
        return [
            header.notes.get("step", 0) for header in DiskTable(Location(store), "draws").headers
        ]
    return [0]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def in_background(function):
    """Run `function` beside the block, and fail if it does not finish."""
    finished = threading.Event()
    thread = threading.Thread(target=lambda: (function(), finished.set()), daemon=True)
    thread.start()
    yield
    assert finished.wait(5)


def kill_in_each_phase(store, workers):
    """Kill every worker while the chains are in warmup, and again while they are sampling."""
    for least, most in ((1, WARMUP - 1), (WARMUP + 20, WARMUP + 199)):
        wait_until(lambda least=least, most=most: any(least <= n <= most for n in steps(store)))
        for pid in workers():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
