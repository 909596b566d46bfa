"""The `RunSpec` of an MCMC run: all that decides its draws, and the checks before it resumes."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .. import _upstream
from .._fingerprint import numeric, v1
from .._fingerprint.compare import describe_data
from .._fingerprint.environment import is_cpu
from .._fingerprint.functions import discrete_latents, model_function
from .._fingerprint.spec import Results, RunSpec, UserFunction, UserStep
from .._job.job import Job
from .._kernels.chain_state import LowRankState
from .._kernels.nuts import LowRankNUTS
from .._results import known_errors
from .._results.posterior import RunFacts
from .._runtime.devices import uses_x64
from .._runtime.types import Device, Json, KernelState, ModelTrace, Position, PyTree
from .._store.errors import ResumeError
from .._store.reader import DiskTable
from .._tracing import precision
from .._tracing.hashing import array_digest, constructor_settings, describe, tree_digest
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import plate_dims
from .initialization import without_buffers
from .kernels import Kernel, all_kernels, copy_kernel, inner_kernels, is_library_method
from .program import Program
from .request import Schedule
from .rounding import NoiseMonitor, RoundingError
from .scheduler import NOISE_CHECK

# At a checkpoint the gradient is a small difference of large sums.
_TOLERANCES = {"value": 1e-4, "gradient": 1e-2}


def run_spec(program: Program, job: Job, facts: RunFacts | None = None) -> RunSpec:
    """Describe the run for its fingerprint. Without `facts`, as on a worker, it is not stored."""
    request = program.request
    with precision.x64_if(request.in_float64):
        position = program.position(program.state)
        position = precision.to_32_bit(position) if request.in_float64 else position
    functions, trace = _user_functions(program, position)
    settings = {**_settings(program), "jit_model_args": str(request.jit_model_args)}
    if request.model is None and program.arguments:  # no trace of a model shows their values
        settings["the arguments"] = tree_digest(program.arguments)
    sampled = set(position) if isinstance(position, dict) else set()
    remembers_init = _upstream.remembers_first_init(request.kernel)
    user_code = (request.model, _upstream.potential_fn(request.kernel), request.postprocess_fn)
    return RunSpec(
        kind="mcmc",
        device=_device(program),
        settings={name: str(value) for name, value in settings.items()},
        objects=_kernel_settings(request.kernel),
        call=request.call,
        data=describe_data(request.call, *user_code),
        functions=functions,
        steps={"the kernel's step": _user_step(program)},
        enumerates=bool(discrete_latents(trace) - sampled),
        start={} if remembers_init else {"the initial state": position},
        environment={"a device per chain": str(request.chains.transform is jax.pmap)},
        only_in_steps=["the kernel's own code, and functions that it was given"],
        chunking=request.chunking,
        info={} if facts is None else _manifest_info(program, facts, trace),
        v1_fingerprint=lambda: _v1_fingerprint(program),
        conflicts=lambda table, is_proven: _conflicts(program, facts, table, is_proven),
    )


def _user_step(program: Program) -> UserStep:
    """Describe the step. It is traced again, as the run's trace has our precision and chunks."""
    kernel = program.request.kernel

    def trace(kernel: Kernel) -> Traced:
        def step(state: KernelState, arguments: list[jax.Array]) -> KernelState:
            return kernel.sample(state, *program.join_arguments(arguments))

        with precision.x64_if(program.request.in_float64):
            example = program.request.chains.unmapped(program.state)
            return Traced.of(step, example, program.arguments)

    def trace_without_ours() -> Traced:
        copied = copy_kernel(kernel)
        for ours, original in zip(_our_kernels(copied), _our_kernels(kernel), strict=True):
            ours.__dict__ = dict(vars(original))  # copying drops what `init` has set
            # Between a subclass and our class, so that the subclass's own code is still traced.
            bases = (_KernelStub,) if type(ours) is LowRankNUTS else (type(ours), _KernelStub)
            ours.__class__ = type("StandIn", bases, {})
        return trace(copied)

    is_only_ours = isinstance(kernel, LowRankNUTS) and type(kernel).sample is LowRankNUTS.sample
    return UserStep(
        trace=lambda: trace(kernel),
        is_ours=any(_our_kernels(kernel)),
        trace_without_ours=None if is_only_ours else trace_without_ours,
        source=kernel,
    )


def _our_kernels(kernel: Kernel) -> list[LowRankNUTS]:
    return [each for each in all_kernels(kernel) if isinstance(each, LowRankNUTS)]


class _KernelStub(LowRankNUTS):
    """A stub for our step inside another kernel's step. Its dataflow is stored data."""

    def sample(
        self,
        state: LowRankState,
        model_args: tuple[object, ...] = (),
        model_kwargs: dict[str, object] | None = None,
    ) -> LowRankState:
        evaluate = jax.value_and_grad(self.get_potential_fn(model_args, model_kwargs))
        energy, gradient = (jax.vmap(evaluate) if state.i.ndim else evaluate)(state.z)
        return state._replace(potential_energy=energy, z_grad=gradient)


def _wrong_draws(program: Program, table: DiskTable) -> Json | None:
    """Return the record of the wrong draws in a table, if release 0.1.0 stored any."""
    info = table.manifest.info
    if not v1.is_v1(info["fingerprint"]):
        return info.get(known_errors.MISCONSTRAINED)
    if not program.misconstrained:
        return None
    latents, misconstrained = program.latents or [], program.misconstrained
    # Whatever else is among the sites is deterministic, and was computed from the wrong values.
    sites = [s for s in program.selection.actions if s in misconstrained or s not in latents]
    return known_errors.make_note(sites, table.layout.by_chain(table.counts))


def _manifest_info(program: Program, facts: RunFacts, trace: ModelTrace) -> Json:
    request = program.request
    return {
        "schedule": {name: n for name, n in vars(request.schedule).items() if name != "num_draws"},
        "lifted_bytes": request.lifted_bytes,
        "facts": vars(dataclasses.replace(facts, dims=plate_dims(trace))),
    }


def _user_functions(program: Program, position: Position) -> tuple[list[UserFunction], ModelTrace]:
    """Return the user's functions, and the trace of the model if there is one."""
    request, functions = program.request, []
    trace: ModelTrace = {}

    def of_position(
        name: str, function: Callable[[PyTree], PyTree], is_scalar: bool
    ) -> UserFunction:
        def compute(point: dict[str, PyTree], _: None) -> Results:
            value = jax.tree.map(
                jnp.asarray, request.chunking.wrapped(function)(point["the position"])
            )
            return Results({f"the value of {name}": value}, {}, value if is_scalar else None)

        def point(number: int) -> dict[str, PyTree]:
            tree = numeric.random_inputs(position, "position", number)
            return {"the position": jax.tree.map(_to_binary, tree)}

        return UserFunction(name=name, compute=compute, point=point, source=function)

    if request.model is not None:
        function, trace = model_function("the model", request.model, request.call)
        functions.append(function)
    elif (potential := _upstream.potential_fn(request.kernel)) is not None:
        functions.append(of_position("potential_fn", potential, True))
    if request.postprocess_fn is not None or not is_library_method(request.kernel.postprocess_fn):
        postprocess = request.postprocess_fn or request.kernel.postprocess_fn(*request.call)
        functions.append(of_position("postprocess_fn", postprocess, False))
    return functions, trace


def _to_binary(values: np.ndarray) -> np.ndarray:
    """Map integers to 0 or 1. A discrete site's range is unknown, but most likely has those."""
    return np.asarray(values % 2, values.dtype) if values.dtype.kind in "iu" else values


def _settings(program: Program) -> Json:
    request, method = program.request, program.request.method
    separate = request.chains.count == 1 or method in ("sequential", "parallel")
    method_name = method if isinstance(method, str) else "a callable"
    return {
        "rng_key": array_digest(request.rng_key),
        "num_warmup": request.num_warmup,
        "thinning": request.schedule.thinning,
        "num_chains": request.chains.count,
        "chain_method": "sequential or parallel" if separate else method_name,
        "x64": uses_x64(),
        "kernel": type(request.kernel).__name__,
        "postprocess_fn": "absent" if request.postprocess_fn is None else "given",
        "post_warmup_state": tree_digest(request.warm_state),
        "init_params": tree_digest(request.init_params),
    }


def _kernel_settings(kernel: Kernel, prefix: str = "the kernel's ") -> dict[str, str]:
    inner = dict(inner_kernels(kernel))
    settings = constructor_settings(kernel, prefix, skipped=inner)
    for name, part in inner.items():
        settings[prefix + name] = type(part).__name__
        settings.update(_kernel_settings(part, f"{prefix}{name}."))
    return settings


def _device(program: Program) -> Device:
    return min(jax.tree.leaves(program.state)[0].devices(), key=lambda device: device.id)


def _conflicts(
    program: Program, facts: RunFacts | None, table: DiskTable, is_proven: bool
) -> list[str]:
    """Return the reasons, beyond its fingerprint, why this call cannot resume a table."""
    schedule, info = program.request.schedule, table.manifest.info
    known_errors.refuse_to_resume(_wrong_draws(program, table), table)
    if cause := info.get(known_errors.REFUSED):
        raise RoundingError(f"Cannot resume {table.location}. {cause}")
    if facts is not None and set(RunFacts.stored(table).recomputed) != set(facts.recomputed):
        return ['the sites that are kept as "recompute" differ']
    steps = {name: info["schedule"][name] for name in ("warmup_steps", "first_step", "thinning")}
    was = Schedule(**steps, num_draws=table.layout.num_draws)
    if was.num_draws > schedule.num_draws or was.first_step != schedule.first_step:
        return [
            f"it is for {was.total_steps} steps and {was.num_draws} draws, and this call for "
            f"{schedule.total_steps} and {schedule.num_draws}; num_samples can only grow, and "
            "by a multiple of thinning"
        ]
    if table.layout.lane_width != program.request.chains.width:
        return ['its chains advanced together, so it needs chain_method="parallel" and no executor']
    with precision.sampling_settings(program.request.in_float64):
        differences = [] if is_proven else _checkpoint_differences(program, table)
        if not differences and _is_spoilt(program, table):
            raise ResumeError(
                f"Cannot resume {table.location}: {known_errors.ROUNDING_MESSAGE} It is untouched, "
                "and open_run reads it."
            )
    return differences


def _is_spoilt(program: Program, table: DiskTable) -> bool:
    """Return whether rounding spoilt the draws of a release that did not check for noise."""
    unchecked = [
        lane
        for lane, header in enumerate(table.headers)
        if header.notes
        and NOISE_CHECK not in header.notes
        and header.notes["step"] > program.request.schedule.warmup_steps
    ]
    monitor = NoiseMonitor(program)
    return any(monitor.is_spoilt(program.load_state(table.last_commit(lane))) for lane in unchecked)


def _checkpoint_differences(program: Program, table: DiskTable) -> list[str]:
    """Evaluate the potential at the first chain's checkpoint, and compare with the stored state.

    Unlike the fingerprint's own points, that point is in the posterior. So it shows an edit that is
    small beside the data, and it serves for a store of any release.
    """
    request, commit = program.request, table.last_commit(0)
    potential = _upstream.model_potential(request.kernel, *request.call)
    # On an accelerator, the run itself may have multiplied matrices in reduced precision.
    was_on_cpu = is_cpu(table.manifest.info["fingerprint"]["environment"])
    if potential is None or not commit.notes or not was_on_cpu:
        return []
    state: PyTree = without_buffers(program.load_state(commit))
    if request.chains.width > 1:
        state = jax.tree.map(lambda leaf: leaf[0], state)
    # Until it has moved, a state that the user gave may have the energy of other data.
    if tree_digest(state.z) == tree_digest(program.position(program.state)):
        return []
    now = {}
    with contextlib.suppress(Exception):  # as where only forward mode can differentiate it
        now = numeric.read_gradient(request.chunking.wrapped(potential), state.z)
    was = {
        "value": numeric.sketch(state.potential_energy),
        "gradient": numeric.sketch(state.z_grad),
    }
    return [
        f"the {name} of the potential differs where the first chain stands"
        for name, reading in now.items()
        if not numeric.are_close(was[name], reading, _TOLERANCES[name], reading[4] + 1e-5)
    ]


def _v1_fingerprint(program: Program) -> Json:
    """Return the fingerprint that release 0.1.0 would have stored for this call."""
    request, device, state = program.request, _device(program), program.raw_state
    position, example = program.position(state), request.chains.unmapped(state)
    if request.model is None:
        model = v1.potential_identity(_upstream.potential_fn(request.kernel), position)
    else:
        model = v1.model_identity(request.model, request.call)
    # That release did not correct stock's constraining, nor prune what it traced.
    functions = program.make_step_fn(), program.make_draw_fn([])
    jaxprs = [jax.jit(function).trace(example, program.arguments).jaxpr for function in functions]
    is_repeatable = device.platform == "cpu" and not _upstream.remembers_first_init(request.kernel)
    return {
        "settings": {
            **_settings(program),
            **describe(request.call.args, "the model's args"),
            **describe(request.call.kwargs, "the model's kwargs"),
        },
        "kernel": _kernel_settings(request.kernel),
        "model": model,
        "program": v1.operation_digests(jaxprs),
        "start": tree_digest(position) if is_repeatable else None,
    }
