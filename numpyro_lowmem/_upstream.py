"""Every use of a private name of NumPyro, JAX or Python. tests/test_upstream.py pins each one."""

import contextlib
import functools
import gc
import importlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from types import FunctionType
from typing import Any

import jax
import numpyro
from numpyro.infer import HMC, MCMC, SA, BarkerMH, Predictive
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import constrain_fn


def version_error(name: str) -> ImportError:
    """The one error for a private name that has gone."""
    return ImportError(
        f"numpyro-lowmem needs {name}, which NumPyro {numpyro.__version__} with JAX "
        f"{jax.__version__} does not have. Upgrade numpyro-lowmem, or install a NumPyro that it "
        "supports: pip install 'numpyro>=0.21,<0.23'."
    )


def private(module: str, name: str) -> Any:
    """A private name of a module."""
    try:
        return getattr(importlib.import_module(module), name)
    except (AttributeError, ImportError) as error:
        raise version_error(f"{module}.{name}") from error


def attribute(owner: Any, name: str) -> Any:
    """A private attribute of one of NumPyro's objects."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise version_error(f"{type(owner).__name__}.{name}") from error


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `pmap` or another transformation."""
    return bool(private("numpyro.util", "_is_under_jax_transform")())


def runs_eagerly() -> bool:
    """Whether the user has turned compilation off, to debug a model."""
    return bool(
        attribute(jax.config, "jax_disable_jit")
        or private("numpyro.util", "_DISABLE_CONTROL_FLOW_PRIM")
    )


def jax_has_started() -> bool:
    """Whether a backend, with its threads, exists. Asking does not start one."""
    return bool(private("jax._src.xla_bridge", "backends_are_initialized")())


def forget_pmap_of(function: Callable[..., Any]) -> None:
    """Free what `pmap` made of a function. Its cache would keep both alive for ever."""
    cache = getattr(importlib.import_module("jax._src.pmap"), "_cached_shard_map", None)
    for name in ("evict_function", "evict_weakref"):  # in JAX 0.10, and later
        if hasattr(cache, name):
            getattr(cache, name)(function)


class StockMCMC(MCMC):
    """Stock `MCMC`, whose private record of the draws can be filled in on demand.

    Other libraries read `_states` directly.
    """

    _states_on_demand: Callable[[], Any] | None = None

    @property
    def _states(self) -> Any:
        if self._states_on_demand is not None:
            return self._states_on_demand()
        return self._given_states

    @_states.setter
    def _states(self, states: Any) -> None:
        self._given_states, self._states_on_demand = states, None


def publish_draws(mcmc: StockMCMC, states: Callable[[], Any] | None) -> None:
    """Replace what stock's readers see, and free what they held."""
    mcmc._states = mcmc._states_flat = None
    mcmc._states_on_demand = states


def holds_stock_draws(mcmc: StockMCMC) -> bool:
    """Whether stock's own `run` made the draws, as in an object that stock pickled."""
    return mcmc._states_on_demand is None and mcmc._states is not None


def publish_call(mcmc: MCMC, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Note the model's arguments, which `az.from_numpyro` reads."""
    mcmc._args, mcmc._kwargs = args, kwargs


def last_call(mcmc: MCMC) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return attribute(mcmc, "_args"), attribute(mcmc, "_kwargs")


def publish_last_state(mcmc: MCMC, state: Any) -> None:
    mcmc._last_state = state


def jits_model_args(mcmc: MCMC) -> bool:
    return bool(attribute(mcmc, "_jit_model_args"))


def take_request(mcmc: MCMC) -> str:
    """What stock's `warmup` or `_compile` is calling `run` for, if anything. Asking clears it."""
    asked = dict(attribute(mcmc, "_collection_params"))
    attribute(mcmc, "_set_collection_params")()
    if asked["phase"] == "warmup":
        return "collect_warmup" if asked["lower"] < asked["upper"] else "warmup"
    return "compile" if asked["upper"] == 0 else "run"


def is_initialised(kernel: Any) -> bool:
    """Stock's test of whether a kernel can sample without another `init`."""
    return getattr(kernel, "_sample_fn", None) is not None


class StockKernel(MCMCKernel):
    """A kernel of ours that passes that test when it `can_sample`."""

    @property
    def _sample_fn(self) -> Callable[..., Any] | None:
        return self.sample if self.can_sample else None


def constrain(potential: Any, position: Any) -> dict[str, Any]:
    """The latent and deterministic sites at a position, for a potential of `initialize_model`'s.

    That holds the model, with its params fixed and its discrete latents enumerated, and its call.
    """
    return constrain_fn(*attribute(potential, "args"), position, return_deterministic=True)


def remembers_first_init(kernel: Any) -> bool:
    """The Gibbs kernels of NumPyro 0.21 use their key otherwise in their first `init`."""
    return hasattr(kernel, "_prototype_trace")


def forget_earlier_init(kernel: Any) -> None:
    """Have the next `init` start from the model as it is now.

    These kernels keep what their first `init` made, with the values that the model's params and
    bounds had then. And a vectorized `init` wraps the sample function in `vmap` on every call.
    """
    if isinstance(kernel, HMC | SA):
        kernel._init_fn = kernel._sample_fn = kernel._postprocess_fn = None


def constrains_as_stock(kernel: Any) -> bool:
    """Whether a kernel holds the function by which `initialize_model` constrains its draws."""
    held = getattr(kernel, "__dict__", {}).values()
    partials = (value for value in held if isinstance(value, functools.partial))
    return any(getattr(p.func, "__module__", "") == "numpyro.infer.util" for p in partials)


def model_potential(kernel: Any, args: Any, kwargs: Any) -> Callable[[Any], Any] | None:
    """The potential whose value and gradient are in the state of an initialised kernel."""
    if isinstance(kernel, StockKernel):
        return kernel.get_potential_fn(args, kwargs)
    return kernel_potential(kernel, args, kwargs) if isinstance(kernel, HMC | BarkerMH) else None


def kernel_potential(kernel: Any, args: Any, kwargs: Any) -> Callable[[Any], Any] | None:
    """The potential of an initialised kernel, if it keeps one where stock's kernels do."""
    if isinstance(kernel, StockKernel):
        return kernel.get_potential_fn(args, kwargs)
    if (make := getattr(kernel, "_potential_fn_gen", None)) is not None:
        return make(*args, **kwargs)
    return getattr(kernel, "_potential_fn", None) or getattr(kernel, "potential_fn", None)


def gibbs_keywords(sites: dict[str, Any], proxy_state: Any) -> dict[str, Any]:
    """The keywords by which a Gibbs kernel tells its inner kernel's model of the other sites."""
    return {"_gibbs_sites": sites} | ({} if proxy_state is None else {"_gibbs_state": proxy_state})


def target_acceptance(kernel: Any) -> float:
    """The acceptance rate that a kernel's warmup aims at, or 0 if it has none."""
    return float(getattr(kernel, "_target_accept_prob", 0.0))


def scan_index(site: Mapping[str, Any]) -> Any:
    """The step of NumPyro's `scan` that a site is in, or `None` outside one."""
    return site.get("infer", {}).get("_scan_current_index")


def has_stock_step(optimiser: Any) -> bool:
    """Whether an optimiser's step is the gradient of the loss followed by its own `update`."""
    base = private("numpyro.optim", "_NumPyroOptim")
    names = ("eval_and_update", "eval_and_stable_update")
    return all(getattr(getattr(optimiser, n), "__func__", None) is getattr(base, n) for n in names)


def potential_fn(kernel: Any) -> Callable[[Any], Any] | None:
    """The potential of a kernel that was given one in place of a model."""
    if getattr(kernel, "model", None) is not None:
        return None
    return getattr(kernel, "_potential_fn", None) or getattr(kernel, "potential_fn", None)


def model_attributes(kernels: list[Any]) -> list[tuple[Any, str]]:
    """Where some kernels keep their models."""
    return [(x, "_model") for x in kernels if getattr(x, "__dict__", {}).get("_model") is not None]


def deterministic_keywords(condition: bool | None, exclude: bool | None) -> dict[str, bool]:
    """The keywords for the installed `Predictive`. NumPyro 0.22 renamed and inverted this one."""
    given = {"condition_deterministic": condition, "exclude_deterministic": exclude}
    keywords = {name: value for name, value in given.items() if value is not None}
    if "condition_deterministic" in inspect.signature(Predictive.__init__).parameters:
        return keywords
    if len(keywords) == 2:
        raise ValueError("Give condition_deterministic or exclude_deterministic, not both.")
    return keywords if condition is None else {"exclude_deterministic": not condition}


def excludes_deterministic(predictive: Predictive) -> bool:
    if hasattr(predictive, "condition_deterministic"):
        return not predictive.condition_deterministic
    return bool(predictive.exclude_deterministic)


def batch_shape(predictive: Predictive) -> tuple[int, ...]:
    return tuple(attribute(predictive, "_batch_shape"))


def predict(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """What `Predictive` calls for its guide, and then for its model."""
    return private("numpyro.infer.util", "_predictive")(*args, **kwargs)


def sample_discrete(model: Any, sites: Any, key: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """One joint draw of an enumerated model's discrete latents, given its other sites."""
    depth = private("numpyro.infer.util", "_guess_max_plate_nesting")(sites)
    sample = private("numpyro.contrib.funsor.discrete", "_sample_posterior")
    return sample(model, -depth - 1, 1, key, *args, **kwargs)


def prune_jaxpr(closed: Any, outputs: list[bool]) -> tuple[Any, list[Any], list[bool]]:
    """Cut a traced function down to some outputs, and turn its constants into arguments.

    Returns the jaxpr, the constants that it takes first, and which of the inputs follow them.
    """
    return prune_open_jaxpr(open_jaxpr(closed), closed.consts, outputs)


def open_jaxpr(closed: Any) -> Any:
    """The jaxpr that takes a traced function's constants as its first arguments."""
    return private("jax._src.interpreters.partial_eval", "convert_constvars_jaxpr")(closed.jaxpr)


def prune_open_jaxpr(
    jaxpr: Any, constants: list[Any], outputs: list[bool]
) -> tuple[Any, list[Any], list[bool]]:
    """`prune_jaxpr`, for a jaxpr that takes its constants as its first arguments already."""
    jaxpr, used = private("jax.interpreters.partial_eval", "dce_jaxpr")(jaxpr, outputs)
    kept = [value for value, is_used in zip(constants, used, strict=False) if is_used]
    return jaxpr, kept, list(used[len(constants) :])


def lower_jaxpr(jaxpr: Any) -> Any:
    """A jaxpr to read, with the steps of each operation that hides them.

    Recent JAX keeps `searchsorted`, `custom_root` and others as objects until it compiles them.
    Their rules for derivatives are lost here.
    """
    if not getattr(jaxpr, "is_high", False):
        return jaxpr
    closed = (
        jaxpr if hasattr(jaxpr, "consts") else private("jax._src.core", "ClosedJaxpr")(jaxpr, ())
    )
    return private("jax._src.interpreters.partial_eval", "lower_jaxpr2")(closed)


def evaluate_jaxpr(jaxpr: Any, *arguments: Any) -> list[Any]:
    return private("jax.core", "eval_jaxpr")(jaxpr, [], *arguments)


def is_of_current_trace(tracer: Any) -> bool:
    """Whether a tracer belongs to the innermost transformation that is running."""
    return attribute(tracer, "_trace") is private("jax._src.core", "trace_ctx").trace


def cached_results(cache: Any) -> list[tuple[Any, Any]]:
    """The keys and the results in a `functools.lru_cache`, the oldest first."""
    if cache.cache_parameters()["maxsize"] is None:
        return list(_cache_table(cache).items())
    # After its own type come the key, the result and the type of each link.
    links = gc.get_referents(cache)[1 : 1 + 3 * cache.cache_info().currsize]
    return list(zip(links[::3], links[1::3], strict=True))


def replace_cached_result(cache: Any, key: Any, result: Any) -> None:
    """Have a `functools.lru_cache` give another result for one of its keys."""
    if cache.cache_parameters()["maxsize"] is None:
        _cache_table(cache)[key] = result
        return
    # A bounded cache cannot be written to, so it is filled again by calls. Its function may be
    # slow or random, and is made to return each known result for the moment.
    entries, function = cached_results(cache), cache.__wrapped__
    cache.cache_clear()
    for own, known in entries:
        args, kwargs = _cached_call(own, cache.cache_parameters()["typed"])
        with _returning(function, result if own == key else known):
            cache(*args, **kwargs)


def _cache_table(cache: Any) -> dict[Any, Any]:
    return next(x for x in gc.get_referents(cache) if type(x) is dict and x is not vars(cache))


def _cached_call(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is a lone argument, or the arguments, a mark, the keywords and perhaps their types."""
    if type(key) is not tuple:
        return (key,), {}
    mark = next((i for i, part in enumerate(key) if type(part) is object), None)
    if mark is None:
        return key[: len(key) // (1 + is_typed)], {}
    count = (len(key) - mark - 1 - mark * is_typed) // (2 + is_typed)
    pairs = key[mark + 1 : mark + 1 + 2 * count]
    return key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True))


@contextlib.contextmanager
def _returning(function: Any, result: Any) -> Iterator[None]:
    if not isinstance(function, FunctionType):  # it computes its result again
        yield
        return

    def recall(*args: Any, _known_result: Any, **kwargs: Any) -> Any:
        return _known_result

    code, defaults = function.__code__, function.__kwdefaults__
    function.__code__ = recall.__code__.replace(co_freevars=code.co_freevars)
    function.__kwdefaults__ = {"_known_result": result}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


class GuideHooks:
    """The two private methods through which a subclass of `AutoContinuous` gives its family."""

    def _on_local_latents(self) -> Exception:
        raise NotImplementedError

    def _posterior_of_params(self, init_loc: Any, init_scale: float) -> Any:
        raise NotImplementedError

    def _get_posterior(self, *args: Any, **kwargs: Any) -> Any:
        initial = attribute(self, "_init_latent"), attribute(self, "_init_scale")
        return self._posterior_of_params(*initial)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        try:
            attribute(super(), "_setup_prototype")(*args, **kwargs)
        except ValueError as error:
            self.prototype_trace = None  # or the next call would take it for set up
            if "local latent" in str(error):
                raise self._on_local_latents() from None
            raise


class SetUpHooks(AutoGuide):
    """Tells a subclass when its guide has set itself up, and lets it finish what it constrains."""

    def _on_set_up(self) -> None:
        raise NotImplementedError

    def _on_constrained(self, values: dict[str, Any], params: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _setup_prototype(self, /, *args: Any, **kwargs: Any) -> None:
        attribute(super(), "_setup_prototype")(*args, **kwargs)
        self._on_set_up()

    def _unpack_and_constrain(self, latent_sample: Any, params: Any) -> dict[str, Any]:
        values = attribute(super(), "_unpack_and_constrain")(latent_sample, params)
        return self._on_constrained(values, params)


def set_up_guide(guide: Any, args: Any, kwargs: Any) -> None:
    """Have an automatic guide trace its model, unless it has."""
    if guide.prototype_trace is None:
        attribute(guide, "_setup_prototype")(*args, **kwargs)


def is_guide_set_up(guide: Any) -> bool:
    """Whether NumPyro's own code has traced the model for an automatic guide."""
    return hasattr(guide, "_potential_fn") and guide.prototype_trace is not None


def first_guide_call(guide: Any) -> tuple[Any, Any]:
    """The arguments with which an automatic guide set itself up."""
    return attribute(attribute(guide, "_potential_fn"), "args")[-2:]


def draw_constrainer(guide: Any) -> Any:
    """The function with which `sample_posterior` and its kin constrain one draw."""
    return attribute(guide, "_postprocess_fn")


def constrain_draws_by(guide: Any, function: Callable[..., Any]) -> None:
    """Replace a guide's `draw_constrainer`."""
    draw_constrainer(guide)
    guide._postprocess_fn = function


def start_guide_at(guide: Any, values: dict[str, Any]) -> None:
    """Replace some initial values of an `AutoDelta`."""
    guide._init_locs = attribute(guide, "_init_locs") | values


def constrain_latent(guide: Any, latent: Any, params: Any) -> dict[str, Any]:
    """A guide's flat, unconstrained latents as the model's sites."""
    return attribute(guide, "_unpack_and_constrain")(latent, params)


def called_jaxpr(equation: Any) -> Any:
    """The jaxpr of an equation that only calls one, such as an inner `jit`; else `None`."""
    key = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(equation.primitive.name)
    return None if key is None else equation.params[key]


def source_of(closed: Any) -> str:
    """The file that defines the function which a jaxpr was traced from, or else empty."""
    return attribute(closed.jaxpr.debug_info, "func_filename") or ""


def bind(equation: Any, operands: list[Any], **changes: Any) -> list[Any]:
    """Apply one equation of a jaxpr to other operands, and perhaps with other parameters."""
    params = equation.primitive.get_bind_params({**equation.params, **changes})
    results = equation.primitive.bind(*operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]


def linear_solver(equation: Any, operands: list[Any]) -> tuple[Any, list[Any]]:
    """The jaxpr that computes a `custom_linear_solve`, and which of the operands it takes."""
    counts = equation.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    taken = operands[first : first + counts.solve] + operands[sum(counts) :]
    return equation.params["jaxprs"].solve, taken


def generator_of(key: Any) -> Any:
    """The functions that split a key and make its bits, with their `name`."""
    return attribute(key.dtype, "_impl")


def gamma_draw(key: Any, shape: Any, log_space: bool) -> Any:
    """One draw of JAX's gamma sampler, from that element's own key."""
    return private("jax._src.random.core", "_gamma_one")(key, shape, log_space=log_space)


def validates(distribution: Any = numpyro.distributions.Distribution) -> bool:
    """Whether distributions, or this one, check their arguments and mask values out of support."""
    return bool(attribute(distribution, "_validate_args"))


def max_tree_depth(kernel: Any, is_warmup: bool) -> int | None:
    """That of NUTS, which may be given one for the warmup and one for after it."""
    if not isinstance(kernel, numpyro.infer.NUTS | StockKernel):
        return None
    depth = kernel._max_tree_depth
    return int(depth[0 if is_warmup else 1] if isinstance(depth, tuple) else depth)


def mass_settings(kernel: Any) -> Any:
    """A kernel's `dense_mass`, if it has one."""
    return getattr(kernel, "_dense_mass", False)


def pool_size(executor: Any) -> int | None:
    """The workers of an executor, where it tells."""
    return getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", None)


def pool_start_method(executor: Any) -> str | None:
    if not isinstance(executor, ProcessPoolExecutor):
        return None
    return str(attribute(executor, "_mp_context").get_start_method())


def pool_like(executor: Any) -> ProcessPoolExecutor | None:
    """A new process pool with the settings of `executor`, if that is a plain one."""
    if type(executor) is not ProcessPoolExecutor:
        return None
    names = ("max_workers", "mp_context", "initializer", "initargs", "max_tasks_per_child")
    return ProcessPoolExecutor(**{name: attribute(executor, f"_{name}") for name in names})


def frames_of(equation: Any) -> list[tuple[str, int]]:
    """The file and the line of each call that led to an equation, the innermost first."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return [(frame.file_name, frame.line_num) for frame in frames]


def callback_of(equation: Any) -> Any:
    """The function that a `pure_callback` or a `buffer_callback` calls, or else `None`."""
    callback = equation.params.get("callback")
    return getattr(callback, "callback_func", callback)


def active_handlers() -> list[Any]:
    """The outermost first."""
    return list(private("numpyro.primitives", "_PYRO_STACK"))


def recorded_so_far(tracers: list[Any]) -> tuple[Any, list[Any], list[bool]]:
    """`prune_jaxpr`, for values of an open trace. Any other kind of tracer has an input."""
    trace = attribute(tracers[0], "_trace")
    if not hasattr(trace, "to_jaxpr"):
        return None, [], [True]
    about = attribute(trace, "frame").debug_info._replace(result_paths=None)
    place = private("jax.extend.source_info_util", "current")()
    jaxpr, constants = trace.to_jaxpr(tracers, about, place)[:2]
    return prune_jaxpr(types.SimpleNamespace(jaxpr=jaxpr, consts=constants), [True] * len(tracers))


def origin_of(tracer: Any) -> tuple[str, list[Any]]:
    """The name and the operands of the operation that made a value which is being recorded."""
    equation = getattr(tracer, "parent", None)
    return ("", []) if equation is None else (equation.primitive.name, list(equation.in_tracers))
