"""The GPU check: time and the device's own peak beside stock's, and the device tests.

Each part is designed to take under four minutes on an H100. With no GPU, the parts run at a small
size on the stand-in, where only the targets for correctness apply. Every figure is printed and
added to gpu.jsonl as it comes. The exit status is 1 if anything failed or missed its target.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

from .gpu_parts import PARTS
from .gpu_session import GpuSession
from .harness import ROOT
from .summing_up import machine

_PART_SECONDS = 230


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "benchmarks" / "results", help="where gpu.jsonl goes"
    )
    parser.add_argument("--quick", action="store_true", help="the small sizes, even on a GPU")
    parser.add_argument(
        "--limit",
        type=float,
        help=f"the seconds after which a part is stopped: {_PART_SECONDS} on a GPU, else none",
    )
    settings = parser.parse_args(arguments)
    if unknown := set(settings.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}: choose from {', '.join(PARTS)}")

    settings.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        session = GpuSession(settings.quick, Path(scratch), log=settings.out / "gpu.jsonl")
        gpu = session.find_gpu()
        device = gpu.get("name", "no GPU, so its stand-in at a small size")
        session.record(f"{machine()}, {device}", machine=machine(), gpu=gpu, quick=session.quick)
        limit = settings.limit or (_PART_SECONDS if gpu else math.inf)
        for name in settings.parts or PARTS:
            print(f"\n{name}", flush=True)
            session.part, began = name, time.monotonic()
            session.deadline = began + limit
            with session.step():
                PARTS[name](session)
            seconds = time.monotonic() - began
            session.record(f"  That took {seconds:.0f} s.", seconds=seconds)

    print(f"\nThe figures are in {session.log}.")
    for fault in session.faults:
        print(fault)
    return int(bool(session.faults))


if __name__ == "__main__":
    sys.exit(main())
