"""How much memory and how many cores there are, and how much of them we may use."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from .options import current_options
from .sizes import Bytes, MiB, format_bytes, parse_bytes

# The other half is for the model's own step, compilation and the rest of the user's program.
_DEFAULT_SHARE = 0.5

# Per cgroup version: the limit, the use, and the key of the page cache in memory.stat.
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available_memory() -> int:
    """The bytes that this process can still take, within its container's or job's limit."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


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


def resolve_budget(memory_budget: Bytes | None = None) -> int:
    """The budget in bytes: the argument, else the option, else a share of what is available."""
    if memory_budget is not None:
        return parse_bytes(memory_budget)
    return current_options().memory_budget or max(int(available_memory() * _DEFAULT_SHARE), MiB)


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    """Refuse an allocation that the system would answer by killing the process."""
    if nbytes > MiB and nbytes > (available := available_memory()):
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)}, but only {format_bytes(available)} of memory "
            f"is available. {remedy}"
        )


def release_freed_memory() -> None:
    """Give the system back what compilation and other threads have freed.

    glibc keeps it in one arena per thread, where no other thread can use it.
    """
    if (trim := _malloc_trim()) is not None:
        trim(0)


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
