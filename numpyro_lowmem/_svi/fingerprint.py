"""What decides a fit, for its fingerprint."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer import SVI
from numpyro.infer.svi import SVIState

from .._chunked.chunking import Chunking
from .._fingerprint import numeric, v1
from .._fingerprint.compare import described_data
from .._fingerprint.environment import environment
from .._fingerprint.functions import Inputs, discrete_latents, model_function
from .._fingerprint.spec import Results, RunSpec, UserFunction, UserStep
from .._job.job import Job
from .._minibatch.loader import DataLoader
from .._runtime.devices import to_host
from .._runtime.messages import listing
from .._runtime.types import Arguments, Device, Json, PRNGKey, PyTree
from .._store.manifest import Manifest
from .._store.reader import DiskTable
from .._store.target import mismatch
from .._tracing.hashing import constructor_settings, describe, tree_digest
from .._tracing.jaxpr import Traced
from .loop import Loop, PendingState
from .support_analysis import Supports, auxiliary_name

# The optimiser is tried at these steps of its schedule, on params of at most this size.
_STEPS = (0, 30, 1000, 20_000)
_MOST_VALUES, _LONGEST_AXIS = 2**20, 256
# Adam's correction of its bias loses digits in float32.
_OPTIMISER_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit:
    """What one call of `fit` or `run` was given, and what it has made of that."""

    svi: SVI
    """As the user made it."""
    chunking: Chunking
    scaled: SVI
    """With a model and a guide whose likelihood stands for the whole data set."""
    rng_key: PRNGKey
    num_steps: int
    call: Arguments
    """Without a batch."""
    example_call: Arguments
    init_params: PyTree
    feed: DataLoader | None
    loop: Loop
    init_state: SVIState | None = None
    forward_mode: bool = False


class _Params(Inputs):
    """The params around their first values, but for a factor that is too large to copy."""

    def __init__(self, svi: SVI, first: PendingState, factor_shape: tuple[int, ...] | None) -> None:
        self._constrain, self._mutable = svi.constrain_fn, first.mutable_state
        self.held = {
            n: x for n, x in first.params.items() if getattr(x, "shape", 0) == factor_shape
        }
        self.varied = {n: x for n, x in first.params.items() if n not in self.held}

    def at(self, point: int) -> dict[str, PyTree]:
        def moved(first: Any, step: Any) -> Any:
            return (to_host(first) + step / 4).astype(first.dtype)

        return {
            _key(name): jax.tree.map(moved, tree, numeric.scattered_tree(tree, name, point))
            for name, tree in self.varied.items()
        }

    def substituted(self, point: Mapping[str, PyTree], held: PyTree) -> dict[str, PyTree]:
        params = self._constrain({name: point[_key(name)] for name in self.varied} | held)
        # A module writes into the dict that holds its state.
        return params | jax.tree.map(lambda leaf: leaf, self._mutable or {})


def run_spec(fit: Fit, first: PendingState, device: Device | None) -> RunSpec:
    """Call it before the first state is made, and so before the loop has changed its params."""
    svi, feed, (args, kwargs) = fit.svi, fit.feed, fit.example_call
    call = Arguments(args, {**kwargs, **svi.static_kwargs})
    params = _Params(svi, first, fit.loop.factor_shape)
    model, trace = model_function("the model", fit.scaled.model, call, params)
    guide, _ = model_function("the guide", fit.scaled.guide, call, params, draws=True)
    # Our wrappers, which scale the likelihood, hide the user's objects.
    model = dataclasses.replace(model, source=svi.model)
    guide = dataclasses.replace(guide, source=svi.guide)
    step = UserStep(trace=lambda: _step(fit, first), is_ours=guide.is_ours)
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
    fixed = Arguments(fit.call.args, {**fit.call.kwargs, **svi.static_kwargs})
    return RunSpec(
        kind="svi",
        chunking=fit.chunking,
        device=device,
        settings=_described(_settings(fit) | ({} if feed is None else feed.describe())),
        objects=objects,
        call=call,
        data=described_data(fixed, svi.model, svi.guide),
        functions=functions,
        steps={"the step of the model, the guide, the optimiser and the loss": step},
        enumerates=enumerates,
        start={f"the first value of {name!r}": tree for name, tree in params.varied.items()},
        only_in_steps=[
            f"the optimiser's schedule away from steps {', '.join(map(str, _STEPS))}",
            "the random key that each site gets",
        ],
        unseen=[] if feed is None else feed.unseen(),
        info={"facts": {"categories": {} if feed is None else feed.converter.categories}},
        released=lambda: _released_fingerprint(fit, device),
        conflicts=lambda table, _: _conflicts(fit, table),
    )


def _key(name: str) -> str:
    return f"the param {name!r}"


def _is_from(owner: object, *packages: str) -> bool:
    return type(owner).__module__.startswith(packages)


def _settings(fit: Fit) -> dict[str, Any]:
    given = {"rng_key": fit.rng_key, "init_params": fit.init_params, **vars(fit.loop.rules)}
    if fit.init_state is not None:
        given["init_state"] = tree_digest(fit.init_state)
    return given if fit.feed is None else given | {"batch_size": fit.feed.batch_size}


def _described(given: Mapping[str, Any]) -> dict[str, str]:
    return {key: text for name, x in given.items() for key, text in describe(x, name).items()}


def _step(fit: Fit, first: PendingState) -> Traced:
    args, kwargs = fit.example_call
    method = fit.scaled.update if fit.loop.rules.guarded else fit.scaled.stable_update
    mode = {"forward_mode_differentiation": fit.forward_mode}
    return Traced.of(lambda state: method(state, *args, **mode, **kwargs), first.shapes)


def _optimiser_function(optimiser: Any, params: PyTree) -> UserFunction:
    """Three steps down a bowl, with gradients that grow until any clipping sets in."""

    def shrunk(leaf: Any) -> jax.ShapeDtypeStruct:
        is_large = leaf.size > _MOST_VALUES
        shape = [min(size, _LONGEST_AXIS) for size in leaf.shape] if is_large else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def point(number: int) -> dict[str, PyTree]:
        shapes = jax.tree.map(shrunk, params)
        start, bottom = (numeric.scattered_tree(shapes, n, number) for n in ("start", "bottom"))
        return {"start": start, "bottom": bottom, "step": jnp.int32(_STEPS[number])}

    def compute(point: dict[str, PyTree], _: None) -> Results:
        def at_step(leaf: Any) -> Any:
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


def _loss_function(fit: Fit, call: Arguments, params: _Params, enumerates: bool) -> UserFunction:
    loss: Callable[..., Any] = fit.svi.loss.loss

    def compute(point: dict[str, PyTree], held: PyTree) -> Results:
        given = (
            jax.random.key(0),
            params.substituted(point, held),
            fit.scaled.model,
            fit.scaled.guide,
        )
        value = loss(*given, *call.args, **call.kwargs)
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


def _conflicts(fit: Fit, table: DiskTable) -> list[str]:
    if table.layout.num_draws > fit.num_steps:
        return [f"it is for {table.layout.num_draws} steps, and num_steps can only grow"]
    (header,) = table.headers
    if fit.feed is not None and not fit.feed.catch_up(header.count, header.notes.get("batches")):
        return [f"the batches of its first {header.count:,} steps were others"]
    return []


def _released_fingerprint(fit: Fit, device: Device | None) -> Json:
    given = _settings(fit) | {"model_args": fit.call.args, "model_kwargs": fit.call.kwargs}
    return {
        "settings": _described(given | ({} if fit.feed is None else fit.feed.describe_sample())),
        "program": v1.program_digests([fit.loop.step_traced]),
        "environment": environment(device),
    }


def began_with_samples(stored: Manifest | None) -> bool:
    """Whether release 0.2.0 knew a large column by a sample. No other fit leaves data unseen."""
    return stored is not None and bool(stored.info.get("fingerprint", {}).get("unseen"))


def coded_from_the_start(stored: Manifest | None) -> Callable[[str], bool]:
    """Whether a column may have codes. Up to 0.2.0, text had none, and was not in the batches."""
    if stored is None:
        return lambda name: True
    known = stored.info.get("fingerprint", {}).get("settings", {})
    return lambda name: any(x.endswith((f"[{name!r}]", f"[{str(name)[1:]}]")) for x in known)


def require_followed_from_the_start(job: Job, supports: Iterable[Supports]) -> None:
    """Refuse a stored fit whose guide took a dependent support for a fixed one."""
    if job.stored is None or job.stored.info.get("kind") != "svi":
        return
    stored = str(job.stored.info.get("fingerprint"))
    if fixed := [n for own in supports for n in own.parents if auxiliary_name(n) not in stored]:
        cause = (
            f"its guide did not follow the support of {listing(fixed)}, which depends on other "
            "sites. Releases up to 0.2.0 never did, and the params that they stored are wrong"
        )
        raise mismatch(job.target, [cause])
