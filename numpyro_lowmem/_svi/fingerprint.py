"""The fingerprint of a fit, by which a stored fit is resumed or refused."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
from numpyro.infer import SVI

from .._fingerprint import numeric, v1
from .._fingerprint.compare import describe_data
from .._fingerprint.functions import ModelInputs, discrete_latents, model_function
from .._fingerprint.spec import Results, RunSpec, UserFunction, UserStep
from .._job.job import Job
from .._runtime.devices import to_host
from .._runtime.messages import format_names
from .._runtime.types import Arguments, Device, Json, Params, PyTree, Shape
from .._store.manifest import Manifest
from .._store.reader import DiskTable
from .._store.target import mismatch_error
from .._tracing.hashing import constructor_settings, describe, tree_digest
from .._tracing.jaxpr import Traced
from .fit import FitSetup
from .initial_state import PendingState, with_static_kwargs
from .support_analysis import Supports
from .support_handlers import auxiliary_name
from .update import Optimiser

# The optimiser is tried at these steps of its schedule, on params of at most this size.
_SCHEDULE_STEPS = (0, 30, 1000, 20_000)
_MAX_VALUES, _MAX_AXIS = 2**20, 256
# Adam's correction of its bias loses digits in float32.
_OPTIMISER_TOLERANCE = 1e-3


class _ParamInputs(ModelInputs):
    """Points near the first params. A low-rank factor is too large to copy, and is held fixed."""

    def __init__(self, svi: SVI, first: PendingState, factor_shape: tuple[int, ...] | None) -> None:
        self._constrain, self._mutable = svi.constrain_fn, first.mutable_state
        self.held = {
            n: x for n, x in first.params.items() if getattr(x, "shape", 0) == factor_shape
        }
        self.varied = {n: x for n, x in first.params.items() if n not in self.held}

    def at(self, point: int) -> dict[str, PyTree]:
        def perturb(first: jax.Array, step: jax.Array) -> PyTree:
            return (to_host(first) + step / 4).astype(first.dtype)

        return {
            _param_label(name): jax.tree.map(
                perturb, tree, numeric.random_inputs(tree, name, point)
            )
            for name, tree in self.varied.items()
        }

    def substituted(self, point: Mapping[str, PyTree], held: PyTree) -> dict[str, PyTree]:
        params = self._constrain({name: point[_param_label(name)] for name in self.varied} | held)
        # A module writes into the dict that holds its state.
        return params | jax.tree.map(lambda leaf: leaf, self._mutable or {})


def run_spec(fit: FitSetup, device: Device | None) -> RunSpec:
    """Describe a fit. Call this before the loop starts, since that overwrites the first params."""
    svi, loader, first = fit.svi, fit.request.loader, fit.first
    call = with_static_kwargs(svi, fit.example_call)
    params = _ParamInputs(svi, first, fit.loop.factor_shape)
    model, trace = model_function("the model", fit.scaled.model, call, params)
    guide, _ = model_function("the guide", fit.scaled.guide, call, params, draws=True)
    # Our wrappers, which scale the likelihood, hide the user's objects.
    model = dataclasses.replace(model, source=svi.model)
    guide = dataclasses.replace(guide, source=svi.guide)
    step = UserStep(trace=lambda: _trace_step(fit), is_ours=guide.is_ours)
    functions = [model, guide, _optimiser_function(svi.optim, first.params)]
    enumerates = bool(svi.loss.can_infer_discrete and discrete_latents(trace))
    if not _is_from(svi.loss, "numpyro."):
        functions.append(_loss_function(fit, call, params, enumerates))
    # The attributes of the user's own classes may be anything, such as a clock or a path.
    owners = {"the guide": svi.guide, "the loss": svi.loss}
    known = {name: x for name, x in owners.items() if _is_from(x, "numpyro.", "numpyro_lowmem")}
    objects = {name: type(owner).__name__ for name, owner in known.items()}
    for name, owner in known.items():
        objects |= constructor_settings(owner, f"{name}'s ")
    fixed = with_static_kwargs(svi, fit.request.call)
    return RunSpec(
        kind="svi",
        chunking=fit.chunking,
        device=device,
        settings=_describe_all(_settings(fit) | ({} if loader is None else loader.describe())),
        objects=objects,
        call=call,
        data=describe_data(fixed, svi.model, svi.guide),
        functions=functions,
        steps={"the step of the model, the guide, the optimiser and the loss": step},
        enumerates=enumerates,
        start={f"the first value of {name!r}": tree for name, tree in params.varied.items()},
        only_in_steps=[
            f"the optimiser's schedule away from steps {', '.join(map(str, _SCHEDULE_STEPS))}",
            "the random key that each site gets",
        ],
        unseen=[] if loader is None else loader.unseen(),
        info={"facts": {"categories": {} if loader is None else loader.converter.categories}},
        v1_fingerprint=lambda: _v1_fingerprint(fit),
        conflicts=lambda table, _: _conflicts(fit, table),
    )


def _param_label(name: str) -> str:
    return f"the param {name!r}"


def _is_from(owner: object, *packages: str) -> bool:
    return type(owner).__module__.startswith(packages)


def _settings(fit: FitSetup) -> dict[str, object]:
    request = fit.request
    given = {"rng_key": request.rng_key, "init_params": request.init_params, **vars(request.rules)}
    if request.init_state is not None:
        given["init_state"] = tree_digest(request.init_state)
    return given if request.loader is None else given | {"batch_size": request.loader.batch_size}


def _describe_all(given: Mapping[str, object]) -> dict[str, str]:
    return {key: text for name, x in given.items() for key, text in describe(x, name).items()}


def _trace_step(fit: FitSetup) -> Traced:
    args, kwargs = fit.example_call
    method = fit.scaled.update if fit.loop.rules.guarded else fit.scaled.stable_update
    mode = {"forward_mode_differentiation": fit.request.forward_mode}
    return Traced.of(lambda state: method(state, *args, **mode, **kwargs), fit.first.shapes)


def _optimiser_function(optimiser: Optimiser, params: Params) -> UserFunction:
    """Describe an optimiser by three steps on a quadratic, whose gradients grow until clipped."""

    def shrink(leaf: jax.Array) -> Shape:
        is_large = leaf.size > _MAX_VALUES
        shape = [min(size, _MAX_AXIS) for size in leaf.shape] if is_large else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def point(number: int) -> dict[str, PyTree]:
        shapes = jax.tree.map(shrink, params)
        start, bottom = (numeric.random_inputs(shapes, n, number) for n in ("start", "bottom"))
        return {"start": start, "bottom": bottom, "step": jnp.int32(_SCHEDULE_STEPS[number])}

    def compute(point: dict[str, PyTree], _: None) -> Results:
        def at_step(leaf: jax.Array) -> jax.Array:
            is_count = jnp.shape(leaf) == () and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
            return leaf + point["step"].astype(jnp.result_type(leaf)) if is_count else leaf

        def descend(state: PyTree, steepness: jax.Array) -> tuple[PyTree, None]:
            def bowl(params: PyTree) -> tuple[jax.Array, None]:
                gaps = jax.tree.leaves(jax.tree.map(jnp.subtract, params, point["bottom"]))
                return steepness * sum((jnp.square(gap).sum() for gap in gaps), jnp.zeros(())), None

            return optimiser.eval_and_update(bowl, state)[1], None

        start = jax.tree.map(lambda leaf: leaf / 100, point["start"])
        state = jax.tree.map(at_step, optimiser.init(start))
        state, _ = jax.lax.scan(descend, state, jnp.array([0.01, 1.0, 100.0]))
        moves = jax.tree.map(jnp.subtract, optimiser.get_params(state), start)
        return Results({"the optimiser's step": moves}, {})

    return UserFunction(
        name="the optimiser",
        compute=compute,
        point=point,
        tolerance=_OPTIMISER_TOLERANCE,
        source=optimiser,
    )


def _loss_function(
    fit: FitSetup, call: Arguments, params: _ParamInputs, enumerates: bool
) -> UserFunction:
    loss, model, guide = fit.svi.loss.loss, fit.scaled.model, fit.scaled.guide

    def compute(point: dict[str, PyTree], held: PyTree) -> Results:
        key, values = jax.random.key(0), params.substituted(point, held)
        value = loss(key, values, model, guide, *call.args, **call.kwargs)
        return Results({"the loss": value}, {}, value)

    return UserFunction(
        name="the loss",
        compute=compute,
        point=params.at,
        held=params.held,
        is_traced_alike=not enumerates,
        source=fit.svi.loss,
        calls="the guide",
    )


def _conflicts(fit: FitSetup, table: DiskTable) -> list[str]:
    if table.layout.num_draws > fit.loop_steps:
        return [f"it is for {table.layout.num_draws} steps, and num_steps can only grow"]
    (header,), loader = table.headers, fit.request.loader
    if loader is not None and not loader.catch_up(header.count, header.notes.get("batches")):
        return [f"the batches of its first {header.count:,} steps were others"]
    return []


def _v1_fingerprint(fit: FitSetup) -> Json:
    (args, kwargs), loader = fit.request.call, fit.request.loader
    given = _settings(fit) | {"model_args": args, "model_kwargs": kwargs}
    return {
        "settings": _describe_all(given | ({} if loader is None else loader.describe_v1())),
        "program": v1.program_digests([fit.loop.step_traced]),
    }


def began_with_sampled_digests(stored: Manifest | None) -> bool:
    """Return whether release 0.2.0 hashed a sample of a column. No other fit leaves data unseen."""
    return stored is not None and bool(stored.info.get("fingerprint", {}).get("unseen"))


def stored_code_filter(stored: Manifest | None) -> Callable[[str], bool]:
    """Return a test of whether a column may get codes. Up to 0.2.0, text was not in the batches."""
    if stored is None:
        return lambda name: True
    known = stored.info.get("fingerprint", {}).get("settings", {})
    return lambda name: any(x.endswith((f"[{name!r}]", f"[{str(name)[1:]}]")) for x in known)


def check_stored_supports(job: Job, supports: Iterable[Supports]) -> None:
    """Raise if a stored fit's guide took a dependent support for a fixed one."""
    if job.stored is None or job.stored.info.get("kind") != "svi":
        return
    stored = str(job.stored.info.get("fingerprint"))
    if fixed := [n for own in supports for n in own.parents if auxiliary_name(n) not in stored]:
        cause = (
            f"its guide did not follow the support of {format_names(fixed)}, which depends on "
            "other sites. Releases up to 0.2.0 never did, and the params that they stored are wrong"
        )
        raise mismatch_error(job.target, [cause])
