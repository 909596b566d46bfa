"""Checking a model's arguments, and splitting their arrays off for a compiled function."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import numpy as np

from .._runtime.devices import is_key
from .._runtime.types import Arguments, Model


def validate_call(
    model: Model | None, args: object, kwargs: Mapping[str, object] | None
) -> Arguments:
    """Return `model_args` and `model_kwargs` as a call, or raise if they do not fit the model."""
    if not isinstance(args, tuple | list):
        raise TypeError("model_args must be a tuple. For one argument, write model_args=(data,).")
    call = Arguments(tuple(args), dict(kwargs or {}))
    if inspect.isfunction(model):
        try:
            inspect.signature(model, follow_wrapped=False).bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise TypeError(
                f"The model cannot be called with these model_args and model_kwargs: {error}. "
                "Pass what was given to `run`."
            ) from None
    return call


def require_model_arguments(model: Model | None, call: Arguments) -> None:
    """Check the arguments of `forecast`. The usual slip is to call it as `run` is called."""
    args, kwargs = call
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


def split_arguments(
    call: Arguments, traced: bool
) -> tuple[list[jax.Array], Callable[[Sequence[object]], Arguments]]:
    """Split a call into arrays for a compiled function, and a function that rejoins them.

    With `traced`, the arrays are all its numbers and numeric arrays. Otherwise there are none.
    """
    if traced and _can_flatten(call):
        numeric, fixed = eqx.partition(call, _is_numeric)
        leaves, structure = jax.tree.flatten(numeric)

        def join(arrays: Sequence[object]) -> Arguments:
            return eqx.combine(jax.tree.unflatten(structure, arrays), fixed)

        return jax.device_put(leaves), join  # NumPy would be copied to the device on every call
    return [], lambda _: call  # rebuilding it would sort the keys of its dicts


def _can_flatten(call: Arguments) -> bool:
    try:
        jax.tree.structure(call)
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return False
    return True


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufcV"
    return isinstance(leaf, jax.Array | int | float | complex)
