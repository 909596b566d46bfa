"""The free memory and cores of this process, and `Budget`, which shares out that memory."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, Self

import psutil

from .._pickles import stable
from .options import Bytes, MiB, current_options, format_bytes, parse_bytes

CHECK_MEMORY_HINT = (
    "If these figures are wrong for your machine, turn the check off with "
    "numpyro_lowmem.options(check_memory=False)."
)

# Per cgroup version: the limit, the use, and the key of the page cache in memory.stat.
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
# The other half is for the model's own step, compilation and the rest of the user's program.
_DEFAULT_SHARE = 0.5


def available_memory() -> int:
    """Return the bytes that this process can still take, within its container's or job's limit."""
    return min([_system_headroom(), *cgroup_headroom(), *_slurm_headroom()])


def checks_memory() -> bool:
    """Return whether calls that seem not to fit are refused."""
    return current_options().check_memory in (None, True)


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    """Refuse an allocation that the system would answer by killing the process."""
    if nbytes > MiB and checks_memory() and nbytes > (available := available_memory()):
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)}, but only {format_bytes(available)} of memory "
            f"is available. {remedy} {CHECK_MEMORY_HINT}"
        )


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes under each memory limit, from this process's cgroup up to the root."""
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
    """Yield the free bytes under SLURM's limit, which it enforces even without a cgroup."""
    with contextlib.suppress(KeyError, ValueError):  # not in a job
        mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
            int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"])
        )
        if mebibytes > 0:  # 0 asks for all of the node
            own = psutil.Process().memory_info()
            mapped = getattr(own, "shared", 0)  # the pages of files, which can be dropped
            yield max(mebibytes * MiB - (own.rss - mapped), 0)


@stable
@dataclasses.dataclass(frozen=True)
class Budget:
    """A limit on host memory, and its source. The properties give each use's share, in bytes."""

    nbytes: int
    source: Literal["argument", "option", "default"]

    @classmethod
    def of(cls, memory_budget: "Bytes | Budget | None" = None) -> "Budget":
        """Return the budget from the argument, else the option, else the available memory."""
        if isinstance(memory_budget, Budget):
            return memory_budget
        if memory_budget is not None:
            return cls(parse_bytes(memory_budget), "argument")
        if (chosen := current_options().memory_budget) is not None:
            return cls(chosen, "option")
        return cls(max(int(available_memory() * _DEFAULT_SHARE), MiB), "default")

    @classmethod
    def from_pickle(cls, budget: "int | Budget") -> "Budget":
        """Convert a pickled budget. Release 0.1.0 stored a number, which any option overrode."""
        return budget if isinstance(budget, Budget) else cls(budget, "default")

    @property
    def is_given(self) -> bool:
        """Whether the user chose it. A default is valid only on the machine that computed it."""
        return self.source != "default"

    def in_force(self) -> "Budget":
        """Return the budget for reading results now. An option overrides all but an argument."""
        if self.source == "argument" or current_options().memory_budget is None:
            return self
        return Budget.of()

    def at_most(self, nbytes: int) -> Self:
        return dataclasses.replace(self, nbytes=min(self.nbytes, nbytes))

    def at_least(self, nbytes: int) -> Self:
        return dataclasses.replace(self, nbytes=max(self.nbytes, nbytes))

    def halved(self) -> Self:
        """Return the budget for each of two concurrent jobs."""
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
        """The guide's draws that one batch passes to the model."""
        return self.nbytes // 4

    @property
    def transient_batch(self) -> int:
        """A batch of results that is computed, read once and dropped."""
        return self.nbytes // 16

    def in_words(self) -> str:
        """Name the tighter limit, this budget or the free memory, for a message."""
        if (free := available_memory()) < self.nbytes:
            return f"the {format_bytes(free)} of memory that is free"
        return f"the memory budget of {format_bytes(self.nbytes)}"


def release_freed_memory() -> None:
    """Return freed heap memory to the system, such as that of a compilation or other threads.

    glibc keeps it in one arena per thread, where no other thread can use it.
    """
    if (trim := _malloc_trim()) is not None:
        trim(0)


class MallocTrimmer:
    """Releases freed memory during a loop, whenever the process has grown by half a budget.

    Released memory is slow to allocate again, so this is avoided while the budget has room.
    """

    def __init__(self, budget: Budget) -> None:
        self._process = psutil.Process()
        self._max_rss = self._process.memory_info().rss + budget.nbytes // 2

    def trim(self) -> None:
        """Release freed memory if the process has grown too much."""
        if self._process.memory_info().rss > self._max_rss:
            release_freed_memory()


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
