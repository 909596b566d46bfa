"""A model's arguments, split into what a compiled function takes and what it closes over."""

import dataclasses
import inspect
import zlib
from typing import Any

import jax
import numpy as np

from .devices import is_key


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    """The fixed part of a call. `join` puts it together with the traced part."""

    structure: Any
    fixed: tuple[Any, ...]
    """Each leaf that is closed over, and `_TRACED` in place of the others."""
    checksums: tuple[int | None, ...]
    original: tuple[tuple[Any, ...], dict[str, Any]] | None
    """The call itself if nothing is traced. Rebuilding it would sort the keys of its dicts."""

    def join(self, traced: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.original is not None:
            return self.original
        rest = iter(traced)
        return self.structure.unflatten([next(rest) if x is _TRACED else x for x in self.fixed])

    def same_as(self, other: "Arguments") -> bool:
        """Whether a program that was traced with `other` serves for these."""
        return (
            self.structure == other.structure
            and self.checksums == other.checksums
            and all(map(_same, self.fixed, other.fixed))
        )


_TRACED = object()


def split_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], trace: bool
) -> tuple[Arguments, list[Any]]:
    """With `trace`, numbers and arrays are passed in; without it, everything is closed over."""
    try:
        leaves, structure = jax.tree.flatten((args, kwargs))
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return Arguments(None, (object(),), (), (args, kwargs)), []
    fixed = tuple(_TRACED if trace and _is_numeric(leaf) else leaf for leaf in leaves)
    # A NumPy argument would be copied to the device on every call.
    traced = [jax.device_put(x) for x, mark in zip(leaves, fixed, strict=True) if mark is _TRACED]
    original = None if trace else (args, kwargs)
    return Arguments(structure, fixed, tuple(map(_checksum, fixed)), original), traced


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufcV"
    return isinstance(leaf, jax.Array | int | float | complex)


def _checksum(leaf: Any) -> int | None:
    """A NumPy array can be changed in place, and is then other data under the same identity."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.hasobject:
        return None
    checksum = 0
    for piece in np.nditer(leaf, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 18):
        checksum = zlib.crc32(np.ascontiguousarray(piece).view("u1").data, checksum)
    return checksum


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, int | float | str | bytes):
        return type(one) is type(other) and one == other
    # Any other mutable object, such as a data frame, may have changed unseen.
    return one is other and (
        isinstance(one, np.ndarray | jax.Array) or type(one).__hash__ is not None
    )


def checked_call(model: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`model_args` and `model_kwargs`, or an error that names them if they do not fit the model."""
    if not isinstance(args, tuple | list):
        raise TypeError("model_args must be a tuple. For one argument, write model_args=(data,).")
    call = tuple(args), dict(kwargs or {})
    if inspect.isfunction(model):
        try:
            inspect.signature(model, follow_wrapped=False).bind(*call[0], **call[1])
        except TypeError as error:
            raise TypeError(
                f"The model cannot be called with these model_args and model_kwargs: {error}. "
                "Pass what was given to `run`."
            ) from None
    return call


def require_model_arguments(model: Any, args: Any, kwargs: Any) -> None:
    """The usual slip with `forecast` is to call it as `run` is called."""
    if not inspect.isfunction(model):
        return
    first = next(iter(inspect.signature(model).parameters), "")
    if args and is_key(args[0]) and "key" not in first and "rng" not in first:
        raise TypeError("forecast takes the model's arguments alone. Leave out the key.")
    signature = inspect.signature(model, follow_wrapped=False)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"forecast takes the model's arguments alone, and these do not fit it: {error}. "
            f"Call it as you would call {model.__name__}({', '.join(signature.parameters)})."
        ) from None
