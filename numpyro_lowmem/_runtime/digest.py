"""Short, stable descriptions of values and programs, for telling one run from another."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import numbers
import os
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import numpyro

from .budget import usable_cores
from .devices import to_host
from .sizes import MiB

_DEEPEST = 6
_NARROW = {"float64": "float32", "int64": "int32"}
# Operations that only move values. Their number varies with weak types and the order of sets.
_PLUMBING = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"}
_PLUMBING |= {"jit", "pjit", "debug_callback", "debug_print"}


def is_array(value: Any) -> bool:
    """Whether `value` is an array of any library, a data frame included."""
    return not isinstance(value, type) and hasattr(value, "__array__") and hasattr(value, "shape")


def array_digest(value: Any, dtype: str | None = None) -> str:
    """An array's dtype, shape and a hash of its values, as `dtype` if one is given."""
    array = to_host(value)
    digest = hashlib.sha256()
    rows = np.atleast_1d(array)
    step = max(16 * MiB * len(rows) // max(rows.nbytes, 1), 1)
    for start in range(0, len(rows), step):  # a strided array is copied only a piece at a time
        piece = np.ascontiguousarray(rows[start : start + step], dtype).reshape(-1)
        digest.update(
            repr(piece.tolist()).encode() if piece.dtype.hasobject else piece.view("u1").data
        )
    return f"{dtype or array.dtype}{list(array.shape)} #{digest.hexdigest()[:16]}"


def describe(value: Any, name: str, depth: int = 0) -> dict[str, str]:
    """Text for each part of `value` that has the same meaning in another process, by its path."""
    if value is None or isinstance(value, bool | str | bytes):
        return {name: repr(value)}
    if isinstance(value, numbers.Real):
        return {name: repr(int(value) if isinstance(value, numbers.Integral) else float(value))}
    if is_array(value) and not _is_table(value):
        with contextlib.suppress(Exception):  # a deleted array, or one that its library guards
            return {name: array_digest(value)}
        return {}
    if isinstance(value, list | tuple) and len(value) > 16 and all(map(np.isscalar, value)):
        return {name: array_digest(np.array(value))}
    described = {}
    if getattr(value, "__module__", "").startswith("numpyro.") and hasattr(value, "__name__"):
        described[name] = value.__name__
    for suffix, part in _parts(value) if depth < _DEEPEST else ():
        described.update(describe(part, name + suffix, depth + 1))
    return described


def _is_table(value: Any) -> bool:
    """As one array, a data frame of mixed columns would become millions of Python objects."""
    return hasattr(value, "columns") and hasattr(value, "items") and is_array(value)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) or _is_table(value):
        yield from ((f"[{k!r}]", v) for k, v in value.items() if isinstance(k, str | int | tuple))
    elif isinstance(value, list | tuple):
        yield from ((f"[{i}]", part) for i, part in enumerate(value))
    elif isinstance(value, functools.partial):
        yield "", value.func
        yield from _parts(value.args)
        yield from ((f".{key}", part) for key, part in value.keywords.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value))
    elif not callable(value):
        # Of an object that we know nothing about, only the arrays: the rest may be clocks or ids.
        attributes = getattr(value, "__dict__", {})
        yield from ((f".{key}", part) for key, part in attributes.items() if is_array(part))


def data_digests(tree: Any) -> list[str]:
    """The arrays in a call as JAX would see them, however and in whatever order they are passed."""
    digests = []
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(leaf, dict) or _is_table(leaf):
            digests += data_digests([part for _, part in leaf.items()])
        elif is_array(leaf) and getattr(getattr(leaf, "dtype", None), "kind", "O") in "biufc":
            digests.append(array_digest(leaf, _NARROW.get(str(leaf.dtype))))
    return sorted(digests)


def closed_over(function: Any, seen: set[int] | None = None) -> dict[str, str]:
    """The arrays that a function reaches through its closure, defaults and globals, by name."""
    seen = set() if seen is None else seen
    if id(function) in seen:
        return {}
    seen.add(id(function))
    found: dict[str, str] = {}
    for name, value in _references(function):
        if not callable(value):
            found.update({k: v for k, v in describe(value, name).items() if "] #" in v})
        elif not isinstance(value, type):
            found.update(closed_over(value, seen))
    return found


def _references(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield "func", function.func
        yield from ((f"args[{i}]", value) for i, value in enumerate(function.args))
        yield from function.keywords.items()
    elif hasattr(function, "__func__"):
        yield from (("self", function.__self__), ("method", function.__func__))
        yield from getattr(function.__self__, "__dict__", {}).items()
    elif not hasattr(function, "__code__"):  # a handler, or another callable object
        yield from getattr(function, "__dict__", {}).items()
    elif "site-packages" not in function.__code__.co_filename:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        yield from (
            (f"defaults[{i}]", value) for i, value in enumerate(function.__defaults__ or ())
        )
        scope = function.__globals__
        for name in _global_names(function.__code__):
            if name in scope and not isinstance(scope[name], type(os)):
                yield name, scope[name]


def _global_names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if hasattr(constant, "co_names"):
            yield from _global_names(constant)


class ProgramSurvey:
    """The operations and constants of some jaxprs, whatever their names and their order."""

    def __init__(self, *jaxprs: Any) -> None:
        self.intermediate_bytes = 0
        """Every value that they make: more than XLA will ever hold at once."""
        self._constants: dict[int, Any] = {}
        self._counted: dict[int, collections.Counter[tuple[str, str]]] = {}
        self._operations: collections.Counter[tuple[str, str]] = collections.Counter()
        for jaxpr in jaxprs:
            self._operations.update(self._count(jaxpr))

    @property
    def size(self) -> int:
        return self._operations.total()

    @property
    def calls_python(self) -> bool:
        return any("callback" in name for name, _ in self._operations)

    def digests(self) -> dict[str, str]:
        """They are comparable only between equal versions of JAX and NumPyro."""
        operations = sorted(
            item for item in self._operations.items() if item[0][0] not in _PLUMBING
        )
        constants = sorted(set(map(array_digest, self._constants.values())))
        return {
            name: hashlib.sha256(repr(listed).encode()).hexdigest()[:16]
            for name, listed in (("operations", operations), ("constants", constants))
        }

    def _count(self, closed: Any) -> collections.Counter[tuple[str, str]]:
        if id(closed) in self._counted:
            return self._counted[id(closed)]
        counts = self._counted[id(closed)] = collections.Counter()
        self._constants.update((id(value), value) for value in getattr(closed, "consts", ()))
        for equation in closed.eqns:
            details = []
            made = (var.aval for var in equation.outvars if hasattr(var.aval, "dtype"))
            self.intermediate_bytes += sum(aval.size * aval.dtype.itemsize for aval in made)
            for operand in equation.invars:
                if hasattr(operand, "val") and operand.aval.shape == ():
                    number = to_host(operand.val).tolist()
                    details.append(repr(number))
                    self._constants[id(operand.val)] = operand.val
                elif hasattr(operand, "val"):
                    self._constants[id(operand.val)] = operand.val
            for key, value in equation.params.items():
                for item in value if isinstance(value, tuple | list) else (value,):
                    if hasattr(item, "eqns"):
                        counts.update(self._count(item))
                if isinstance(value, int | float) and key in ("y", "length", "lower", "reverse"):
                    details.append(f"{key}={value}")
            counts[equation.primitive.name, " ".join(details)] += 1
        return counts


def environment(device: Any = None) -> dict[str, str]:
    """What decides the last bits of a computation."""
    device = device or jax.local_devices()[0]
    kind = device.device_kind
    if device.platform == "cpu":
        kind = f"{_processor()} with {usable_cores()} cores"
    return {
        "numpyro": numpyro.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "device": kind,
    }


def differences(was: Mapping[str, Any], now: Mapping[str, Any], shared: bool = False) -> list[str]:
    """A line for each entry that differs. With `shared`, one that a side lacks does not count."""
    return [
        f"{name} was {was.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in {**was, **now}
        if was.get(name) != now.get(name) and not (shared and (name not in was or name not in now))
    ]


def program_digests(jaxprs: list[Any], constants: list[Any]) -> dict[str, str]:
    """For jaxprs whose constants have been taken out, and are passed in."""
    data = array_digest(sorted(map(array_digest, constants)))
    return {**ProgramSurvey(*jaxprs).digests(), "data": data}


def compare_programs(
    was: Mapping[str, Any], now: Mapping[str, Any], subject: str
) -> tuple[list[str], list[str]]:
    """How two fingerprints' `settings` and `program` differ, and how their `environment`s do."""
    drift = differences(was["environment"], now["environment"])
    faults = differences(was["settings"], now["settings"])
    if not (faults or drift) and was["program"] != now["program"]:
        faults.append(f"{subject} has changed")
    return faults, drift


def drift_warning(drift: list[str]) -> str:
    """What to say on resuming in an `environment` that has these `differences`."""
    return (
        f"Resuming in other surroundings ({'; '.join(drift)}). The results are valid, but may "
        "not be bit-identical to those of an unbroken run."
    )


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
