"""Digests of the user's functions and steps: their dataflow, and their values at a few points.

`model_function` turns a NumPyro model into a `UserFunction`, and `TracedFunction` turns that into a
`FunctionDigest`. The labels and the operations that are traced here are stored data: a change to
them needs a new fingerprint version.
"""

import contextlib
import dataclasses
import hashlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Delta, biject_to, constraints
from numpyro.primitives import Messenger

from .. import _patches, _upstream
from .._chunked.row_distribution import RowDistribution
from .._lowrank.gaussian import ScaledLowRankNormal
from .._runtime.devices import to_host
from .._runtime.options import MiB
from .._runtime.types import Arguments, Array, Json, Model, ModelTrace, PyTree, Shape, SiteMessage
from .._tracing.compile import has_custom_derivatives
from .._tracing.hashing import COPIES, Flow, Trait, array_digest, dataflow
from .._tracing.jaxpr import (
    AnyJaxpr,
    JaxprStats,
    Traced,
    chunked_calls,
    has_chunked_call,
    inner_jaxprs,
)
from .._tracing.model_trace import trace_model, unchunked
from .._tracing.precision import highest_matmul_precision, user_matmul_precision
from .._tracing.references import UserCode
from . import numeric
from .numeric import Reading, Sketch, random_input
from .spec import Results, UserFunction, UserStep
from .v1 import operation_digests

_MAX_SKETCHED_BYTES, _MAX_SKETCHED_ACCELERATOR_BYTES = 32 * MiB, 512 * MiB
_MAX_SKETCHES = 256
# The root mean square of the relative changes that rounding makes in an array.
_ROUNDING = {"float32": 1e-5, "float64": 1e-10}
# Rounding may move one stripe this many times as far as it moves most.
_OUTLIER = 10

# Devices agree less closely on a solver's result, or on the factors of an ill-conditioned matrix.
_DELICATE_TOLERANCE = 1e-2


@dataclasses.dataclass(kw_only=True)
class FunctionDigest:
    """The stored form of one function or step. Its dicts are keyed by the results' labels."""

    sites: dict[str, str] = dataclasses.field(default_factory=dict)
    written_order: str = ""
    """As in `UserFunction`."""
    dataflow: dict[str, str] = dataclasses.field(default_factory=dict)
    arrays: str = ""
    """A hash of the arrays that the trace closed over."""
    is_opaque: bool = False
    """Whether the dataflow is incomplete, as it is for a Python callback."""
    numbers: dict[str, list[Reading | None]] | None = None
    tolerances: dict[str, float] = dataclasses.field(default_factory=dict)
    is_chunked: bool = False
    in_loop: list[str] = dataclasses.field(default_factory=list)
    """The labels that release 0.2.0 would have computed in its loop over chunks."""
    is_ours: bool = False
    calls: str | None = None
    source: UserCode = dataclasses.field(default_factory=UserCode)
    """The function's code, which is compared only where the dataflow cannot be."""
    callbacks: UserCode = dataclasses.field(default_factory=UserCode)
    """The code of its Python callbacks."""

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        sources = {name: UserCode(**stored.get(name, {})) for name in ("source", "callbacks")}
        return cls(**{**stored, **sources})


class ConstantNamer:
    """Names the constants of traced functions by digests of their values.

    A model's NumPy code can round differently on another processor or with more threads, and a GPU
    adds the terms of a scatter, such as `segment_sum`, in a different order each time. So a
    constant that equals a `known` one up to rounding takes that one's name. A known constant is
    stored as a sketch followed by the sketch's floor, and if it came from an accelerator also as
    `stripes`.
    """

    def __init__(
        self,
        known: Mapping[str, Sketch],
        known_stripes: Mapping[str, list[float]],
        on_accelerator: bool,
    ) -> None:
        self._known, self._known_stripes = known, known_stripes
        self._on_accelerator = on_accelerator
        self._names: dict[int, tuple[Array, str]] = {}
        self.sketches: dict[str, Sketch] = {}
        self.stripes: dict[str, list[float]] = {}
        self.has_rounded = False

    def name(self, value: Array) -> str:
        """Return a constant's name. The cache holds the value, so that its id is not reused."""
        if id(value) not in self._names:
            self._names[id(value)] = value, self._new_name(value)
        return self._names[id(value)][1]

    def _new_name(self, value: Array) -> str:
        name = array_digest(value)
        dtype, kind = name.partition("[")[0], name.partition("#")[0]
        if name in self.sketches or name in self._known or not self._may_round(value, dtype):
            return name
        array = to_host(value)
        for other in self._known:
            if other.startswith(kind) and self._is_rounded(other, array, _ROUNDING[dtype]):
                self.has_rounded = True
                return other
        if len(self.sketches) < _MAX_SKETCHES:
            floor = numeric.choose_floor(array)
            self.sketches[name] = [*numeric.sketch(array, floor), floor]
            if self._on_accelerator:
                self.stripes[name] = numeric.stripes(array, floor)
        return name

    def _may_round(self, value: Array, dtype: str) -> bool:
        if dtype not in _ROUNDING:
            return False
        size = int(np.prod(value.shape))
        most = _MAX_SKETCHED_ACCELERATOR_BYTES if self._on_accelerator else _MAX_SKETCHED_BYTES
        # A lone float32 is a number in the code, unless the device has computed it.
        is_computed = dtype == "float64" or (self._on_accelerator and isinstance(value, jax.Array))
        return (0 if is_computed else 1) < size <= most // np.dtype(dtype).itemsize

    def _is_rounded(self, other: str, array: np.ndarray, rounding: float) -> bool:
        known = self._known[other]
        found = numeric.sketch(array, floor=known[-1])
        if found[0] != known[0] or numeric.distance(known, found) > rounding * array.size**0.5:
            return False
        if other not in self._known_stripes:
            return True
        # In a large array, one edited value moves the sketch no further than rounding all of them.
        # But rounding moves every stripe, and an edit only its own.
        moves = np.abs(np.subtract(numeric.stripes(array, known[-1]), self._known_stripes[other]))
        return bool(moves.max() <= 2 * rounding + _OUTLIER * np.quantile(moves, 0.75))


class TracedFunction:
    """Traces a user's function, and builds its `digest`.

    The dataflow is that of the unchunked function, unless `with_ours`. The values are computed in
    chunks, and only by `evaluate`, since they cost a compilation.
    """

    def __init__(self, function: UserFunction, constants: ConstantNamer, with_ours: bool) -> None:
        self._function, self._constants = function, constants
        self._traced: Traced | None = None
        self._compared: Traced | None = None
        self._delicate: set[str] = set()
        self.digest = FunctionDigest(
            sites=dict(function.sites),
            written_order=function.written_order,
            is_opaque=True,
            is_ours=function.is_ours,
            calls=function.calls,
            source=UserCode.of(function.source),
        )
        # A model that only runs eagerly, or not at our points, is not at fault.
        with contextlib.suppress(Exception), highest_matmul_precision():
            self._example = function.point(0)
            self._traced = self._trace()
        if self._traced is not None:
            self._leaf_numbers = _leaf_numbers(self._traced)
            self.digest.is_chunked = has_chunked_call(self._traced.jaxpr)
            is_traced_again = self.digest.is_chunked and not with_ours
            self._compared = _trace_unchunked(self._trace) if is_traced_again else self._traced
            self._record_dataflow(self._compared)

    def _trace(self) -> Traced:
        with highest_matmul_precision():
            return Traced.of(self._function.compute, self._example, self._function.held)

    def _record_dataflow(self, traced: Traced) -> None:
        inputs = jax.tree.leaves_with_path((self._example, self._function.held))
        names = [jax.tree_util.keystr(path) for path, _ in inputs]
        flows, numbered = dataflow(traced, names, self._constants.name), _leaf_numbers(traced)
        self.digest.is_opaque = not self._function.is_traced_alike
        self.digest.arrays = _hash_arrays(traced, self._constants)
        rows = {count for call in chunked_calls(traced.jaxpr) for count in call.params["rows"]}
        for label, numbers in {**numbered.values, **numbered.draws}.items():
            own = [flows[number] for number in jax.tree.leaves(numbers)]
            lengths = {
                n for leaf in jax.tree.leaves(numbers) for n in traced.leaf_shapes[leaf].shape
            }
            if self._function.is_traced_alike:
                self.digest.dataflow[label] = _hash_flows(own)
            self.digest.is_opaque |= any(Trait.OPAQUE in flow.traits for flow in own)
            if rows & lengths or any(Trait.CHUNKED in flow.traits for flow in own):
                self.digest.in_loop.append(label)
            if label in numbered.values and any(Trait.DELICATE in flow.traits for flow in own):
                self._delicate.add(label)
        if self.digest.is_opaque:
            self.digest.callbacks = UserCode.of(*_callbacks(traced.jaxpr))

    def digest_gradient(self) -> FunctionDigest | None:
        """Return a digest of the gradient, if the function has custom differentiation rules.

        Otherwise only a step would show those rules.
        """
        function, traced = self._function, self._compared
        if (
            traced is None
            or function.is_ours
            or function.calls
            or not has_custom_derivatives(traced.jaxpr)
        ):
            return None

        def gradient(point: dict[str, PyTree], held: PyTree) -> PyTree:
            floats = {name: tree for name, tree in point.items() if _is_floating(tree)}
            return jax.grad(lambda floats: traced({**point, **floats}, held).objective)(floats)

        with (
            contextlib.suppress(Exception),
            highest_matmul_precision(),
        ):  # not everything has a gradient
            differentiated = Traced.of(gradient, self._example, function.held)
            return _digest_program(differentiated, self._constants, enumerates=False)
        return None

    def evaluate(self) -> None:
        """Add the readings of the numeric check, and their tolerances, to the digest."""
        function = self._function
        with highest_matmul_precision():
            numbers = numeric.take_readings(self._evaluator(), function.point)
        own = set(numbers) if self._traced is None else set(self._leaf_numbers.values)
        self.digest.numbers = numbers
        self.digest.tolerances = {
            label: _DELICATE_TOLERANCE
            if label in self._delicate or (self._delicate and label not in own)
            else function.tolerance
            for label in numbers
        }

    def _evaluator(self) -> Callable[[PyTree], Mapping[str, PyTree]]:
        """Return a function of a point: compiled with gradients, compiled without, or eager."""
        function = self._function
        for with_gradient in (True, False) if self._traced is not None else ():
            with contextlib.suppress(Exception):  # not everything has a gradient
                traced = Traced.of(self._probe(with_gradient), self._example, function.held)
                return numeric.compile_probe(traced, self._example, function.held)
        return lambda point: function.compute(point, function.held).values

    def _probe(self, with_gradient: bool) -> Callable[[PyTree, PyTree], dict[str, PyTree]]:
        """Return a function for the values, and the objective's gradient in each float input."""
        assert self._traced is not None
        numbered = self._leaf_numbers._replace(draws={})
        kept, structure = self._traced.only(jax.tree.leaves(numbered)), jax.tree.structure(numbered)

        def probe(point: dict[str, PyTree], held: PyTree) -> dict[str, PyTree]:
            def objective(floats: dict[str, PyTree]) -> tuple[jax.Array, dict[str, PyTree]]:
                results = jax.tree.unflatten(structure, kept({**point, **floats}, held))
                return results.objective, results.values

            if not with_gradient or numbered.objective is None:
                return objective({})[1]
            floats = {name: tree for name, tree in point.items() if _is_floating(tree)}
            gradients, values = jax.grad(objective, has_aux=True)(floats)
            name = self._function.name
            return values | {f"{name}'s gradient in {key}": x for key, x in gradients.items()}

        return probe


def digest_step(
    step: UserStep, constants: ConstantNamer, *, enumerates: bool, is_chunked: bool, with_ours: bool
) -> FunctionDigest | None:
    """Return a step's digest, or `None` if only our code surrounds the user's functions.

    :param is_chunked: whether one of those functions is chunked.
    :param with_ours: whether to include our code, as release 0.2.0 did.
    """
    trace = step.trace if with_ours or not step.is_ours else step.trace_without_ours
    if trace is None:
        return None
    with user_matmul_precision():
        traced = trace() if with_ours or not is_chunked else _trace_unchunked(trace)
        if not with_ours and has_chunked_call(traced.jaxpr):
            traced = _trace_unchunked(trace)
    return dataclasses.replace(
        _digest_program(traced, constants, enumerates),
        in_loop=[""] if with_ours and has_chunked_call(traced.jaxpr) else [],
        is_ours=with_ours and step.is_ours,
        source=UserCode.of(step.source),
    )


class ModelInputs:
    """Values that a model is given by name, and does not draw. This base class has none."""

    held: PyTree = None
    known: frozenset[str] = frozenset()
    """Sample sites whose own distributions do not matter, as their values are given."""

    def at(self, point: int) -> dict[str, PyTree]:
        """Return the values at the numbered point of the numeric check."""
        return {}

    def substituted(self, point: Mapping[str, PyTree], held: PyTree) -> dict[str, PyTree]:
        """Return the values to substitute into the model, by site."""
        return {}


def model_function(
    name: str, model: Model, call: Arguments, inputs: ModelInputs | None = None, draws: bool = False
) -> tuple[UserFunction, ModelTrace]:
    """Return a model as a `UserFunction`, and a trace in which only the shapes are valid.

    Every latent is an input, so nothing depends on a random stream or on the order of the sites.
    With `draws`, the results also show how each latent would be drawn.
    """
    given, shapes = inputs or ModelInputs(), {}
    whose = "the" if name == "the model" else f"{name}'s"

    def run(
        point: Mapping[str, PyTree], held: PyTree, pin: Callable[[SiteMessage], jax.Array | None]
    ) -> ModelTrace:
        pinned = handlers.substitute(model, given.substituted(point, held))
        pinned = handlers.substitute(pinned, substitute_fn=pin)
        return trace_model(handlers.seed(pinned, 0), call)

    def note_shape(site: SiteMessage) -> jax.Array | None:
        if (shape := _unconstrained_shape(site)) is None:
            return None
        shapes[site["name"]] = shape
        return _to_support(site, jnp.zeros(shape.shape, shape.dtype))

    def compute(point: dict[str, PyTree], held: PyTree) -> Results:
        def pin(site: SiteMessage) -> jax.Array | None:
            is_free = site["name"] in shapes and _unconstrained_shape(site) == shapes[site["name"]]
            return _to_support(site, point[_key(site["name"])]) if is_free else None

        with _quietly():
            return _collect_results(run(point, held, pin), whose, given.known, draws)

    def point(number: int) -> dict[str, PyTree]:
        latents = {_key(n): random_input(shape, _key(n), number) for n, shape in shapes.items()}
        return {**given.at(number), **latents}

    source_order = _SourceOrder()
    with source_order if draws else contextlib.nullcontext():
        trace = _trace_shapes(lambda point, held: run(point, held, note_shape), given)
    sites = {
        f"{name}'s site {site['name']!r}": _describe_site(site)
        for site in trace.values()
        if site["type"] == "sample"
    }
    function = UserFunction(
        name=name,
        compute=compute,
        point=point,
        held=given.held,
        sites=sites,
        written_order=source_order.digest() if draws else "",
        source=model,
        is_ours=name == "the guide" and any(map(_is_low_rank, trace.values())),
    )
    return function, trace


def discrete_latents(trace: ModelTrace) -> set[str]:
    """Return the names of a trace's discrete latents."""
    latents = (s for s in trace.values() if s["type"] == "sample" and not s["is_observed"])
    return {site["name"] for site in latents if _is_discrete(site)}


def _digest_program(traced: Traced, constants: ConstantNamer, enumerates: bool) -> FunctionDigest:
    if enumerates:  # only the number of each operation is the same in every process
        digest = operation_digests([traced.jaxpr], ignored=COPIES)["operations"]
    else:
        digest = _hash_flows(
            dataflow(traced, list(map(str, range(len(traced.used)))), constants.name)
        )
    return FunctionDigest(dataflow={"": digest}, arrays=_hash_arrays(traced, constants))


def _trace_unchunked(trace: Callable[[], Traced]) -> Traced:
    with unchunked():
        return trace()


def _leaf_numbers(traced: Traced) -> Results:
    """Return the structure of the results, with each leaf replaced by its number."""
    return jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))  # type: ignore[no-any-return]


def _callbacks(jaxpr: AnyJaxpr) -> Iterator[object]:
    for equation in jaxpr.eqns:
        if equation.outvars and (called := _upstream.callback_of(equation)) is not None:
            yield called
        for inner in inner_jaxprs(equation):
            yield from _callbacks(inner)


def _is_floating(tree: PyTree) -> bool:
    return all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(tree))


def _hash_arrays(traced: Traced, constants: ConstantNamer) -> str:
    arrays = *traced.constants, *JaxprStats(traced.jaxpr).streamed.values()
    return _hash(sorted({constants.name(x) for x in arrays if x.shape}))


def _hash_flows(flows: Iterable[Flow]) -> str:
    return _hash([flow.digest for flow in flows])


def _hash(listed: Sequence[object]) -> str:
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:16]


class _SourceOrder(Messenger):
    """Records where each latent is sampled, as the line numbers of the calls that lead there.

    Only the order of the latents is kept. The frames above the model are the same for all of them,
    so the caller has no effect on it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[str, tuple[int, ...]] = {}

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "sample" and not msg["is_observed"]:
            lines = [line for _, line in traceback.walk_stack(None)]
            self._lines[_key(msg["name"])] = tuple(reversed(lines))

    def digest(self) -> str:
        """Hash the latents in source order, which unlike the order of execution no set affects."""
        names = sorted(self._lines, key=lambda name: (self._lines[name], name))
        return array_digest(np.array(names, object))


def _trace_shapes(run: Callable[[PyTree, PyTree], ModelTrace], given: ModelInputs) -> ModelTrace:
    """Trace the model abstractly, or else eagerly. Return an empty trace if both fail."""
    trace: ModelTrace = {}
    for attempt in (jax.eval_shape, lambda function, *arguments: function(*arguments)):
        with contextlib.suppress(Exception), _quietly():  # a model need not work at our point
            attempt(lambda point, held: trace.update(run(point, held)), given.at(0), given.held)
            break
    return trace


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Suppress the model's warnings, which the user has already seen."""
    with _patches.ignoring_warnings(), np.errstate(all="ignore"):
        yield


def _key(name: object) -> str:
    return repr(name)


def _describe_site(site: SiteMessage) -> str:
    return f"{'observed' if site['is_observed'] else 'latent'}{list(np.shape(site['value']))}"


def _is_discrete(site: SiteMessage) -> bool:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return bool(site["fn"].support.is_discrete)
    return False


def _is_low_rank(site: SiteMessage) -> bool:
    return isinstance(_base_distribution(site.get("fn")), ScaledLowRankNormal)


def _is_delta(site: SiteMessage) -> bool:
    return isinstance(_base_distribution(site["fn"]), Delta)


def _base_distribution(distribution: object) -> object:
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return distribution


def _unconstrained_shape(site: SiteMessage) -> Shape | None:
    """Return the shape of the input that sets a latent, or `None` if it cannot have one."""
    if site["type"] != "sample" or site["value"] is not None or _is_delta(site):
        return None
    try:
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        if _is_discrete(site):
            return jax.ShapeDtypeStruct(shape, jnp.result_type(int))
        free = biject_to(site["fn"].support).inverse_shape(shape)
    except (AttributeError, NotImplementedError, TypeError):  # it is then drawn from a fixed key
        return None
    return jax.ShapeDtypeStruct(free, jnp.result_type(float))


def _to_support(site: SiteMessage, free: jax.Array) -> jax.Array:
    """Map an unconstrained input into a site's support."""
    if (step := _upstream.scan_index(site)) is not None:  # or every step would have one value
        free = free + step if _is_discrete(site) else free * (1 - 0.3 * (step % 6))
    support = site["fn"].support
    if not _is_discrete(site):
        return biject_to(support)(free)
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.boolean)):
        return free % 2
    if not hasattr(support, "lower_bound"):
        return support.feasible_like(free)
    lowest = support.lower_bound
    count = support.upper_bound - lowest + 1 if hasattr(support, "upper_bound") else 5
    return (lowest + free % count).astype(free.dtype)


def _collect_results(
    trace: ModelTrace, whose: str, skipped: frozenset[str], draws: bool
) -> Results:
    values: dict[str, PyTree] = {}
    drawn, total = {}, jnp.zeros(())
    for name, site in trace.items():
        if site["type"] in ("deterministic", "mutable"):
            values[f"{whose} value of {name!r}"] = _arrays_in(site["value"])
        if site["type"] != "sample" or name in skipped:
            continue
        if _is_delta(site):
            values[f"{whose} value of {name!r}"] = _arrays_in(site["value"])
        with contextlib.suppress(AttributeError, NotImplementedError):  # a simulator has none
            density = _scaled_log_prob(site)
            values[f"{whose} log density of {name!r}"] = density
            total += jnp.where(jnp.isfinite(density), density, 0).sum()
        if draws and not site["is_observed"]:
            with contextlib.suppress(NotImplementedError):  # an improper prior has none
                shape = site["kwargs"].get("sample_shape", ())
                draw = site["fn"](rng_key=jax.random.key(0), sample_shape=shape)
                drawn[f"{whose} draw of {name!r}"] = _arrays_in(draw)
    return Results(values, drawn, total)


def _scaled_log_prob(site: SiteMessage) -> jax.Array:
    if isinstance(site["fn"], RowDistribution):  # a density for each row may not fit in memory
        return site["fn"].total(site["scale"])  # type: ignore[no-any-return]
    density = site["fn"].log_prob(site["value"])
    return jnp.asarray(density if site["scale"] is None else site["scale"] * density)


def _arrays_in(tree: PyTree) -> list[jax.Array]:
    kinds = jax.Array | np.ndarray | np.number | int | float
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, kinds)]
