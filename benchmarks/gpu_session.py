"""`GpuSession`: runs the GPU check's contenders, saves what they give, and outlives failures."""

import contextlib
import dataclasses
import json
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .harness import Result, Session
from .summing_up import VERDICTS, against_target

_writing = threading.Lock()


class NotMeasured(Exception):
    """A figure needs a contender whose failure has been reported already."""


@dataclasses.dataclass(kw_only=True)
class GpuSession(Session):
    log: Path
    """It gets one line of JSON for each contender, figure and failure."""
    part: str = ""
    gpu_bytes: int = 0
    """The size of the GPU, or 0 on the stand-in."""
    faults: list[str] = dataclasses.field(default_factory=list)

    def find_gpu(self) -> dict[str, Any]:
        """Describe the GPU. With none, the sizes are small from now on."""
        gpu = self._run("gpu_jobs:describe", {}).extra
        self.gpu_bytes, self.quick = gpu.get("bytes", 0), self.quick or not gpu
        return gpu

    def record(self, line: str, **fields: Any) -> None:
        """Print a line, and save its fields at once: the machine may be taken away at any time."""
        with _writing, self.log.open("a") as log:
            print(line, flush=True)
            print(json.dumps({"part": self.part, **fields}), file=log)

    @contextlib.contextmanager
    def step(self, name: str = "") -> Iterator[None]:
        """Report a failure inside the block, and go on after it."""
        try:
            yield
        except NotMeasured:
            pass
        except Exception as error:
            what = name or type(error).__name__
            text = str(error) if type(error) is RuntimeError else traceback.format_exc()
            self.faults.append(f"FAILED {self.part}: {what}")
            self.record(f"  {what}: FAILED\n{text}", failed=what, error=text)

    def run(
        self,
        contenders: dict[str, dict[str, Any]],
        at_once: int = 1,
        function: str = "gpu_jobs:in_pool",
    ) -> None:
        """Run each contender in a process of its own. Only one that runs alone is timed."""
        shared = {"gpu_bytes": self.gpu_bytes, "is_timed": at_once == 1}
        shared = shared if function == "gpu_jobs:in_pool" else {}

        def run_one(name: str) -> None:
            with self.step(name):
                if time.monotonic() > self.deadline:
                    raise RuntimeError("The part's time ran out before this could start.")
                result = self.results[name] = self._run(function, shared | contenders[name])
                fields = {key: value for key, value in vars(result).items() if key != "trace"}
                self.record(f"  {name}: {result}", contender=name, **fields)

        # The stand-in's contenders share the host's cores, of which there may be few.
        with ThreadPoolExecutor(at_once if self.gpu_bytes else 1) as pool:
            list(pool.map(run_one, contenders))

    def result(self, name: str) -> Result:
        """What a contender gave, which may be that it ran out of memory."""
        if name not in self.results:
            raise NotMeasured(name)
        return self.results[name]

    def finished(self, name: str) -> Result:
        """What a contender gave that had to finish."""
        if not (result := self.result(name)).extra["finished"]:
            del self.results[name]
            raise RuntimeError(f"{name} ran out of memory: {result.extra['error']}")
        return result

    def judge(
        self,
        what: str,
        value: float,
        at_most: float | None = None,
        at_least: float | None = None,
        *,
        at_any_size: bool = False,
    ) -> None:
        """Record a figure. Its target applies at full size on a GPU, unless `at_any_size`."""
        target, met = against_target(value := float(value), at_most, at_least)
        met = met if at_any_size or not self.quick else None
        line = f"{what}: {value:.4g}" + (f" (target {target})" if target else "")
        if met is False:
            self.faults.append(f"MISSED {line}")
        line = f"  {line} {VERDICTS[met]}".rstrip()
        self.record(line, what=what, value=value, target=target, met=met)
