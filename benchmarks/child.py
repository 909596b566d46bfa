"""One contender, in its own process.

A job is a generator. It imports and builds its data, yields, and then does the work that is
measured. What it yields second, if anything, is a dict of other figures.
"""

import importlib
import json
import os
import resource
import sys
import time
from pathlib import Path

import psutil


def peak_rss() -> float:
    """In MiB. On Linux `ru_maxrss` would include the parent's size at the fork."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


def use_devices(count: int) -> None:
    """Call it before JAX starts."""
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_force_host_platform_device_count={count}"


def main(job: str, folder: str, settings: str) -> None:
    module, _, name = job.partition(":")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    steps = function(Path(folder), **json.loads(settings))
    next(steps)
    base = psutil.Process().memory_info().rss / 2**20
    wall, cpu = time.perf_counter(), time.process_time()
    extra = next(steps, {})
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    # A job may end with work of the benchmark's own, and says what that cost.
    untimed, peak = extra.pop("untimed_s", 0), extra.pop("peak_until_then", peak_rss())
    cpu -= extra.pop("untimed_cpu_s", 0)
    report = {"base": base, "peak": peak, "wall": wall - untimed, "cpu": cpu, "extra": extra}
    report["ended"] = time.time() - untimed
    (Path(folder) / "result.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
