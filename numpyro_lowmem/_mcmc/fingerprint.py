"""Telling whether a store holds this very run. See docs/long-runs.md."""

import contextlib
import inspect
from typing import Any

import jax

from .. import _upstream
from .._runtime import digest, model_probe
from .._runtime.devices import uses_x64
from .chains import Start
from .kernels import inner_kernels
from .program import Program
from .schedule import Schedule

# What these do is seen by running them.
_NOT_SETTINGS = {"self", "model", "potential_fn"}


def take_fingerprint(
    start: Start, program: Program, schedule: Schedule, method: Any, state: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's fingerprint as plain data, and the model's trace at a fixed point."""
    kernel, chains = start.kernel, start.chains
    separate = chains.count == 1 or method in ("sequential", "parallel")
    method_name = method if isinstance(method, str) else "a callable"
    settings = {
        "rng_key": digest.array_digest(start.rng_key),
        "num_warmup": start.num_warmup,
        "thinning": schedule.thinning,
        "num_chains": chains.count,
        "chain_method": "sequential or parallel" if separate else method_name,
        "x64": uses_x64(),
        "kernel": type(kernel).__name__,
        "postprocess_fn": "absent" if program.recipe.postprocess_fn is None else "given",
        "post_warmup_state": _tree_digest(start.warm_state),
        "init_params": _tree_digest(start.init_params),
        **digest.describe(start.args, "the model's args"),
        **digest.describe(start.kwargs, "the model's kwargs"),
    }
    position = program.fields.position(chains.of_chain(state))
    if chains.vectorized:
        position = jax.tree.map(lambda leaf: leaf[0], position)
    model, trace = _model_identity(start, position)
    device = next(iter(jax.tree.leaves(state)[0].devices()))
    # Only the CPU repeats its reductions to the last bit.
    is_repeatable = device.platform == "cpu" and not _upstream.remembers_first_init(kernel)
    is_mapped = chains.transform is jax.pmap
    fingerprint = {
        "settings": settings,
        "kernel": _kernel_settings(kernel, "the kernel's "),
        "model": model,
        "program": program.survey.digests(),
        "start": _tree_digest(position) if is_repeatable else None,
        "environment": {**digest.environment(device), "a device per chain": str(is_mapped)},
    }
    return fingerprint, trace


def compare(was: dict[str, Any], now: dict[str, Any]) -> tuple[list[str], list[str]]:
    """How two runs differ, and how their surroundings do."""
    drift = digest.differences(was["environment"], now["environment"])
    other_numpyro = was["environment"]["numpyro"] != now["environment"]["numpyro"]
    faults = [
        *digest.differences(was["settings"], now["settings"]),
        *digest.differences(was["kernel"], now["kernel"], shared=other_numpyro),
        *model_probe.model_differences(was["model"], now["model"]),
    ]
    closed_over = digest.differences(was["model"]["closed_over"], now["model"]["closed_over"], True)
    # The traced program is the exact witness, but only where it would be traced the same way.
    if drift or was["program"]["constants"] != now["program"]["constants"]:
        faults += [f"the closed-over array {line}" for line in closed_over]
    if not drift and not faults:
        if was["program"] != now["program"]:
            faults.append(
                "the traced program differs: the code of the model, the kernel or postprocess_fn "
                "has changed, or data or a constant that it uses, or jit_model_args"
            )
        elif was["start"] != now["start"]:
            faults.append("the initial state differs")
    return faults, drift


def _model_identity(start: Start, position: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if (model := getattr(start.kernel, "model", None)) is not None:
        return model_probe.model_identity(model, start.args, start.kwargs)
    potential, numbers = _upstream.potential_fn(start.kernel), {}
    if potential is not None:
        # The point is ours, so a potential that cannot be taken at it is not at fault.
        with contextlib.suppress(Exception):
            value = potential(model_probe.fixed_point(position))
            numbers["the potential"] = model_probe.condense(value)
    return {
        "sites": {},
        "numbers": numbers,
        "closed_over": digest.closed_over(potential),
        "data": [],
    }, {}


def _kernel_settings(kernel: Any, prefix: str) -> dict[str, str]:
    """The attributes that hold the arguments of the kernel's constructors."""
    arguments = {
        name
        for cls in type(kernel).__mro__
        if inspect.isfunction(constructor := vars(cls).get("__init__"))
        for name in inspect.signature(constructor).parameters
    }
    inner = dict(inner_kernels(kernel))
    settings = {}
    for name, value in getattr(kernel, "__dict__", {}).items():
        if name.lstrip("_") in arguments - _NOT_SETTINGS and name not in inner:
            settings.update(digest.describe(value, prefix + name.lstrip("_")))
    for name, part in inner.items():
        settings[prefix + name] = type(part).__name__
        settings.update(_kernel_settings(part, f"{prefix}{name}."))
    return settings


def _tree_digest(tree: Any) -> str:
    if tree is None:
        return "None"
    digests = [digest.array_digest(leaf) for leaf in jax.tree.leaves(tree)]
    return digest.array_digest(digests).partition(" ")[2]
