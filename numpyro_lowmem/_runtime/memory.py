"""How much memory this process can still take, and refusing what needs more."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from .options import current_options
from .sizes import MiB, format_bytes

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
