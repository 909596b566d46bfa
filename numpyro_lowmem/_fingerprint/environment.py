"""The environment of a call: its device, and the versions of the libraries."""

import contextlib
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import jax
import jaxlib
import numpyro

from .. import _upstream
from .._runtime.budget import usable_cores
from .._runtime.devices import default_device
from .._runtime.types import Device
from .._tracing.hashing import is_user_code

_PACKAGE = __name__.partition(".")[0]


def environment(device: Device | None) -> dict[str, str]:
    """Return the versions and the device, which decide how a computation rounds."""
    device = device or default_device()
    on_cpu = device.platform == "cpu"
    return {
        "numpyro": numpyro.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "device": f"{_processor()} with {usable_cores()} cores" if on_cpu else device.device_kind,
    }


def is_cpu(environment: Mapping[str, str]) -> bool:
    """Return whether a stored or current environment is that of a CPU."""
    return environment["device"].endswith(" cores")


def tracing_conditions(device: Device | None) -> dict[str, str]:
    """Return everything but the user's code and data that affects how that code is traced."""
    return {
        **library_versions(),
        "jaxlib": jaxlib.__version__,
        "the platform": (device or default_device()).platform,
        "NumPyro's validation": str(_upstream.is_validating()),
        "running without jit": str(_upstream.runs_eagerly()),
    }


def library_versions() -> dict[str, str]:
    """Return the version of each loaded library that is built on JAX, such as Optax.

    This package is left out, or upgrading it would excuse a small edit of the user's model.
    """
    packages = {"jax"}
    for name, module in list(sys.modules.items()):
        # Plain attribute access would make a lazy module load.
        names = object.__getattribute__(module, "__dict__") if type(module) is ModuleType else {}
        if names.get("jax") is jax or names.get("jnp") is jax.numpy:
            packages.add(name.partition(".")[0])
    versions = {name: _version(name) for name in sorted(packages - {_PACKAGE})}
    return {name: version for name, version in versions.items() if version is not None}


def _version(package: str) -> str | None:
    names = getattr(sys.modules.get(package), "__dict__", {})
    if isinstance(version := names.get("__version__"), str):
        return version
    # A user's own module may share its name with an installed distribution.
    return None if is_user_code(str(names.get("__file__"))) else _installed_version(package)


@functools.cache
def _installed_version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
