"""How much of the memory, and how many cores, we may use."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import psutil

from .._pickles import stable
from .options import Bytes, MiB, current_options, format_bytes, parse_bytes

UNLESS_WRONG = (
    "If these figures are wrong for your machine, turn the check off with "
    "numpyro_lowmem.options(check_memory=False)."
)

# Per cgroup version: the limit, the use, and the key of the page cache in memory.stat.
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available_memory() -> int:
    """The bytes that this process can still take, within its container's or job's limit."""
    return min([_system_headroom(), *cgroup_headroom(), *_slurm_headroom()])


def checks_memory() -> bool:
    """Whether to refuse what seems not to fit."""
    return current_options().check_memory in (None, True)


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    """Refuse an allocation that the system would answer by killing the process."""
    if nbytes > MiB and checks_memory() and nbytes > (available := available_memory()):
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)}, but only {format_bytes(available)} of memory "
            f"is available. {remedy} {UNLESS_WRONG}"
        )


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """The room under each memory limit from this process's cgroup up to the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, prefix = _V1 if controllers else _V2
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = Path(path.lstrip("/"))
        for group in (mount / level for level in (own, *own.parents)):
            try:
                room = int((group / limit_file).read_text()) - int((group / use_file).read_text())
                stat = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not mounted here, or the limit is "max"
                continue
            # Writing a store fills the page cache, which counts as used but is given back.
            cache = (int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield max(room + sum(cache), 0)


def _system_headroom() -> int:
    memory = psutil.virtual_memory()
    if sys.platform == "darwin":
        # macOS keeps little available, and compresses other programs' memory when it is asked.
        wired = getattr(memory, "wired", 0)
        return max(memory.available, memory.total - wired - psutil.Process().memory_info().rss)
    return memory.available


def _slurm_headroom() -> Iterator[int]:
    """A job has no cgroup limit unless the cluster sets one, and SLURM still ends it at its own."""
    with contextlib.suppress(KeyError, ValueError):  # not in a job
        mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
            int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"])
        )
        if mebibytes > 0:  # 0 asks for all of the node
            own = psutil.Process().memory_info()
            mapped = getattr(own, "shared", 0)  # the pages of files, which can be dropped
            yield max(mebibytes * MiB - (own.rss - mapped), 0)


# The other half is for the model's own step, compilation and the rest of the user's program.
_DEFAULT_SHARE = 0.5


@stable
@dataclasses.dataclass(frozen=True)
class Budget:
    """The most host memory to hold, who said so, and the share of it that each use may take."""

    nbytes: int
    source: Literal["argument", "option", "default"]

    @classmethod
    def of(cls, memory_budget: "Bytes | Budget | None" = None) -> "Budget":
        """The argument, else the option, else a share of what is available."""
        if isinstance(memory_budget, Budget):
            return memory_budget
        if memory_budget is not None:
            return cls(parse_bytes(memory_budget), "argument")
        if (chosen := current_options().memory_budget) is not None:
            return cls(chosen, "option")
        return cls(max(int(available_memory() * _DEFAULT_SHARE), MiB), "default")

    @classmethod
    def unpickled(cls, budget: "int | Budget") -> "Budget":
        """Release 0.1.0 pickled a bare number, over which any option prevailed."""
        return budget if isinstance(budget, Budget) else cls(budget, "default")

    @property
    def is_given(self) -> bool:
        """Whether the user chose it. A default holds only for the machine that it was found on."""
        return self.source != "default"

    def in_force(self) -> "Budget":
        """For reading results later: an option takes its place, unless it was an argument."""
        if self.source == "argument" or current_options().memory_budget is None:
            return self
        return Budget.of()

    def at_most(self, nbytes: int) -> Self:
        return dataclasses.replace(self, nbytes=min(self.nbytes, nbytes))

    def at_least(self, nbytes: int) -> Self:
        return dataclasses.replace(self, nbytes=max(self.nbytes, nbytes))

    def halved(self) -> Self:
        """For each of two jobs that run at the same time."""
        return self.at_most(max(self.nbytes // 2, 1))

    @property
    def loaded_sites(self) -> int:
        """Stored sites that `get_samples` loads."""
        return self.nbytes // 2

    @property
    def loaded_computed_sites(self) -> int:
        """Recomputed sites that `get_samples` loads."""
        return self.nbytes // 4

    @property
    def iteration(self) -> int:
        """The draws that a loop over a `DrawArray` holds."""
        return self.nbytes // 4

    @property
    def scratch(self) -> int:
        """The temporaries of a diagnostic, on all its threads."""
        return self.nbytes // 4

    @property
    def batch(self) -> int:
        """The results and temporaries of the batches of draws that are being computed."""
        return self.nbytes // 2

    @property
    def batch_inputs(self) -> int:
        """The inputs of one batch of draws or of rows. About four are alive at once."""
        return self.nbytes // 8

    @property
    def overlapped(self) -> int:
        """Batches that are read, computed and written at once. The allocator keeps the rest."""
        return self.nbytes * 5 // 8

    @property
    def between_stages(self) -> int:
        """What a guide draws for the model, in one batch."""
        return self.nbytes // 4

    @property
    def batch_in_passing(self) -> int:
        """A batch of results that is computed only to be read once."""
        return self.nbytes // 16

    def in_words(self) -> str:
        """The limit that something has exceeded: this, or the free memory if that is less."""
        if (free := available_memory()) < self.nbytes:
            return f"the {format_bytes(free)} of memory that is free"
        return f"the memory budget of {format_bytes(self.nbytes)}"


def release_freed_memory() -> None:
    """Give the system back what compilation and other threads have freed.

    glibc keeps it in one arena per thread, where no other thread can use it.
    """
    if (trim := _malloc_trim()) is not None:
        trim(0)


class MallocTrimmer:
    """Releases freed memory in a loop, whenever the process has grown by half a budget.

    Memory that was released is slow to take again, so a roomy budget is spared that.
    """

    def __init__(self, budget: Budget) -> None:
        self._process = psutil.Process()
        self._most = self._process.memory_info().rss + budget.nbytes // 2

    def tidy(self) -> None:
        if self._process.memory_info().rss > self._most:
            release_freed_memory()


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
