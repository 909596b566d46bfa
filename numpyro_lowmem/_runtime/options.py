"""`options`, the defaults for arguments that are left out, and the parsing of such arguments."""

import contextlib
import dataclasses
import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, get_args

from .._pickles import stable

if TYPE_CHECKING:  # the command sets options before a script has configured JAX
    from .types import DeviceName

T = TypeVar("T")
Bytes: TypeAlias = int | float | str
"""A number of bytes, or text such as `"2GB"`."""
IfExists: TypeAlias = Literal["error", "resume", "overwrite"]
KernelChoice: TypeAlias = Literal["stock", "low-rank"]
StoreDirectory: TypeAlias = str | os.PathLike[str] | Mapping[str, object]
"""A path, a URL or a TensorStore kvstore spec."""

KiB, MiB, GiB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?(b|bytes?)?")


class StoreSequence:
    """A directory in which each call gets the next numbered store."""

    def __init__(self, directory: StoreDirectory) -> None:
        self.directory = _absolute(directory)
        self._numbers = itertools.count()

    def next_name(self, kind: str) -> str:
        return f"{next(self._numbers):03}-{kind}.zarr"


@stable
@dataclasses.dataclass(frozen=True)
class Options:
    """One layer of settings. `None` leaves a setting to the layer beneath."""

    memory_budget: int | None = None
    device: "DeviceName | None" = None
    store_dir: str | None = None
    jit_updates: bool | None = None
    lazy: bool | None = None
    store: StoreSequence | None = None
    if_exists: IfExists | None = None
    check_memory: bool | None = None
    kernel: KernelChoice | None = None
    is_installed: bool | None = dataclasses.field(default=None, compare=False)

    def __getstate__(self) -> dict[str, object]:
        # These three mean nothing in another process.
        return {**vars(self), "store": None, "if_exists": None, "is_installed": None}

    def over(self, base: "Options") -> "Options":
        """Return these settings, with `base` filling the gaps."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(base, **given)


_current: ContextVar[Options | None] = ContextVar("numpyro_lowmem_options", default=None)
_process = Options()


def current_options() -> Options:
    """Return the settings in force."""
    return (_current.get() or Options()).over(_process)


def pool_under_options(threads: int, name: str) -> ThreadPoolExecutor:
    """Return a thread pool whose threads inherit this thread's `options` blocks."""
    return ThreadPoolExecutor(threads, name, _current.set, (_current.get(),))


def process_options() -> Options:
    """Return the lowest layer, which `install` sets for every thread."""
    return _process


def set_process_options(settings: Options) -> None:
    global _process
    _process = settings


def check_if_exists(if_exists: object) -> None:
    if if_exists not in get_args(IfExists):
        raise ValueError(f'if_exists must be "error", "resume" or "overwrite", not {if_exists!r}.')


def validate_options(
    *,
    memory_budget: Bytes | None,
    device: "DeviceName | None",
    store_dir: str | os.PathLike[str] | None,
    jit_updates: bool | None,
    lazy: bool | None,
    store: StoreDirectory | None,
    if_exists: IfExists | None,
    check_memory: bool | None,
    kernel: KernelChoice | None,
) -> Options:
    """Validate a user's settings. The device is resolved later, since that starts a backend."""
    if isinstance(store_dir, Mapping) or (store_dir is not None and "://" in os.fspath(store_dir)):
        raise ValueError(
            f"store_dir must be a local directory, not {store_dir!r}: temporary stores are deleted "
            "on exit. For a bucket or a spec, pass store=."
        )
    if if_exists is not None:
        check_if_exists(if_exists)
    if check_memory not in (None, True, False):
        raise ValueError(f"check_memory must be True or False, not {check_memory!r}.")
    if kernel not in (None, *get_args(KernelChoice)):
        raise ValueError(f'kernel must be "low-rank" or "stock", not {kernel!r}.')
    return Options(
        memory_budget=None if memory_budget is None else parse_bytes(memory_budget),
        device=device,
        store_dir=None if store_dir is None else os.path.abspath(os.path.expanduser(store_dir)),
        jit_updates=jit_updates,
        lazy=lazy,
        store=None if store is None else StoreSequence(store),
        if_exists=if_exists,
        check_memory=check_memory,
        kernel=kernel,
    )


@stable
@contextlib.contextmanager
def options(
    *,
    memory_budget: Bytes | None = None,
    device: "DeviceName | None" = None,
    store_dir: str | os.PathLike[str] | None = None,
    jit_updates: bool | None = None,
    lazy: bool | None = None,
    store: StoreDirectory | None = None,
    if_exists: IfExists | None = None,
    check_memory: bool | None = None,
    kernel: KernelChoice | None = None,
) -> Iterator[None]:
    """Set defaults inside a `with` block. Blocks nest, and an explicit argument always wins.

    :param memory_budget: the most host memory for blocks, tiles and in-memory draws.
    :param device: where to compute: a `jax.Device`, or text such as `"cpu"` or `"gpu:1"`.
    :param store_dir: the directory in which temporary stores are made.
    :param jit_updates: whether `LowMemSVI.update` and its kin compile themselves.
    :param lazy: whether every site comes as a `DrawArray`, however small it is.
    :param store: a directory in which each run, fit and prediction that has no store gets one, by
        the order of the calls. It may be a URL or a kvstore spec.
    :param if_exists: `"error"`, `"resume"` or `"overwrite"`, for those stores alone.
    :param check_memory: whether to refuse what seems not to fit the memory, as by default.
    :param kernel: `"low-rank"` has `LowMemMCMC` run a `NUTS` as `LowRankNUTS`, or say why not.
        `"stock"`, the default, runs the kernel that it is given.
    :return: a context manager.
    :raises ValueError: if a setting is not valid.
    """
    layer = validate_options(
        memory_budget=memory_budget,
        device=device,
        store_dir=store_dir,
        jit_updates=jit_updates,
        lazy=lazy,
        store=store,
        if_exists=if_exists,
        check_memory=check_memory,
        kernel=kernel,
    )
    with use_options(layer):
        yield


@contextlib.contextmanager
def use_options(layer: Options) -> Iterator[None]:
    """Put a layer over the settings in force, for a block."""
    with using(_current, layer.over(_current.get() or Options())):
        yield


@contextlib.contextmanager
def using(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_spec(text: str) -> bool:
    """Return whether text is a kvstore spec in JSON, and not a path or a URL."""
    return re.match(r'\s*\{\s*"', text) is not None


def spec_as_dict(spec: str | Mapping[str, object]) -> dict[str, Any]:
    """Return a kvstore spec as a new dict, parsing it if it is JSON."""
    try:
        return dict(json.loads(spec) if isinstance(spec, str) else spec)
    except json.JSONDecodeError as error:
        raise ValueError(f"store is not a TensorStore kvstore spec in JSON: {error}.") from None


def _absolute(directory: StoreDirectory) -> str | dict[str, object]:
    """Make a local directory absolute, since a script may change its working directory."""
    given = directory if isinstance(directory, Mapping) else os.fspath(directory)
    if not isinstance(given, str) or is_spec(given):
        spec = spec_as_dict(given)
        is_local = spec.get("driver") == "file"
        return spec | {"path": _absolute(spec.get("path", ""))} if is_local else spec
    if not given.strip():
        raise ValueError('store must name a directory, such as "runs", and it is empty.')
    return given if "://" in given else os.path.abspath(os.path.expanduser(given))


def parse_bytes(size: Bytes, name: str = "memory_budget") -> int:
    """Parse a size such as `2e9`, `"2GB"`, `"1.5 GiB"` or `"512m"`.

    `GB` is decimal. `GiB` is binary, and so is a bare letter, as in Docker and SLURM.
    """
    value = math.nan
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, binary, unit = match.groups()
            base = 1000 if unit and not binary else 1024
            power = "kmgtp".index(prefix) + 1 if prefix else 0
            value = float(number.replace("_", "")) * base**power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
    if not 1 <= value < math.inf:
        raise ValueError(
            f"Cannot read {name}={size!r}. Give a positive number of bytes, such as 2e9, "
            'or text such as "2GB", "1.5 GiB" or "512m".'
        )
    return round(value)


def format_bytes(size: float) -> str:
    """Format a number of bytes in a suitable binary unit."""
    if size < KiB:
        return f"{size:.0f} B"
    power = min(int(math.log(size, 1024)), 5)
    return f"{size / 1024**power:.1f} {'KMGTP'[power - 1]}iB"


def check_count(value: object, name: str, least: int = 1) -> int:
    """Return an argument as an `int`, or raise unless it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def even_split(total: int, most: int) -> int:
    """Return the smallest piece size that covers `total` in as few pieces as `most` does."""
    return math.ceil(total / math.ceil(total / most)) if total > 0 else 1
