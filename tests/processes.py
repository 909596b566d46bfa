"""Real child processes that start in a moment, from a server that has imported the libraries."""

import contextlib
import os
import signal
import tempfile
import time

from benchmarks.faults import CONTEXT

# A process has one server. None of these starts JAX's threads, so its forks are safe.
CONTEXT.set_forkserver_preload(
    ["pytest", "optax", "numpyro_lowmem._cli.info", "numpyro_lowmem.infer"]
)


class Child:
    """`function(*args)` in a process of its own, which is killed at the end of a `with` block."""

    def __init__(self, function, *args):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._process = CONTEXT.Process(target=_main, args=(self._log.name, function, args))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._log.close()

    def send(self, number):
        os.kill(self.pid, number)

    def wait_until(self, condition, seconds=120):
        """A store that is not there yet counts as false."""
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(FileNotFoundError):
                if condition():
                    return
            assert self._process.is_alive() and time.monotonic() < deadline, self._log.read()
            time.sleep(0.05)

    def finish(self, seconds=120):
        """Its exit code, and all that it printed."""
        self._process.join(seconds)
        return self._process.exitcode, self._log.read()


def run(function, *args):
    """What a function that must succeed prints in a process of its own."""
    with Child(function, *args) as child:
        code, text = child.finish()
    assert code == 0, text
    return text


def _main(log, function, args):
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    # A shell that starts the tests in the background leaves SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    function(*args)
