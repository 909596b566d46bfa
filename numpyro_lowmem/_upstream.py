"""Every use of a private name of NumPyro, JAX or Python. tests/test_upstream.py pins each one.

A private name is looked up when it is needed, so a release that moves it stops only the feature
that uses it. `_patches.py` has the functions that we replace for the length of a call.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import platform
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import jax.extend.core
import numpyro
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, take_current_trace
from numpyro.distributions import Distribution
from numpyro.handlers import substitute
from numpyro.infer import HMC, MCMC, NUTS, SA, BarkerMH, Predictive
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import constrain_fn, get_potential_fn
from numpyro.primitives import Messenger

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper

    from jax.extend.core import ClosedJaxpr
else:  # in JAX 0.12 it is only an alias, which is due to go
    ClosedJaxpr = getattr(jax.extend.core, "ClosedJaxpr", Jaxpr)

T = TypeVar("T")
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
"""A jaxpr with or without its constants. JAX 0.10 has a class for each, and later versions one."""
PrunedJaxpr: TypeAlias = tuple[Jaxpr, list[Any], list[bool]]
"""A jaxpr, the constants that it takes first, and which of the original inputs follow them."""
Sites: TypeAlias = dict[str, Any]
"""A value for each site, by name."""
Potential: TypeAlias = Callable[..., jax.Array]

_REMEDIES = {
    "jax": (f"JAX {jax.__version__}", "pip install 'jax>=0.10.2,<0.13'"),
    "concurrent": (f"Python {platform.python_version()}", "Python 3.11 to 3.13"),
    "numpyro": (f"NumPyro {numpyro.__version__}", "pip install 'numpyro>=0.21,<0.23'"),
}


def private(module: str, path: str) -> Any:
    """Look up a private name, or a dotted path, in a module. Raise `ImportError` if it is gone."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError) as error:
        raise _missing_name_error(f"{module}.{path}", module) from error


def attribute(owner: object, name: str) -> Any:
    """Get a private attribute of a library's object. Raise `ImportError` if it is gone."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        kind = type(owner)
        raise _missing_name_error(f"{kind.__name__}.{name}", kind.__module__) from error


def _missing_name_error(name: str, module: str) -> ImportError:
    library, remedy = _REMEDIES[next(filter(module.startswith, _REMEDIES), "numpyro")]
    return ImportError(
        f"numpyro-lowmem needs {name} for this call, and {library} does not have it. Upgrade "
        f"numpyro-lowmem, or use a version that it supports: {remedy}."
    )


# JAX's state


def is_tracing() -> bool:
    """Return whether `jit`, `vmap`, `pmap` or another transformation is running."""
    return bool(private("numpyro.util", "_is_under_jax_transform")())


def runs_eagerly() -> bool:
    """Return whether the user has turned compilation off, to debug a model."""
    return bool(
        attribute(jax.config, "jax_disable_jit")
        or private("numpyro.util", "_DISABLE_CONTROL_FLOW_PRIM")
    )


def outside_traces() -> contextlib.AbstractContextManager[object]:
    """Return a context in which JAX computes at once, even inside `jit` or another trace."""
    context: contextlib.AbstractContextManager[object] = private("jax.core", "eval_context")()
    return context


def jax_has_started() -> bool:
    """Return whether a backend and its threads are known to exist, without starting one."""
    with contextlib.suppress(ImportError):  # it serves only to explain a hang after a fork
        return bool(private("jax._src.xla_bridge", "backends_are_initialized")())
    return False


def evict_pmap_cache(function: Callable[..., object]) -> None:
    """Evict a function from `pmap`'s cache, which would keep it and its program for ever."""
    with contextlib.suppress(ImportError):  # it only saves memory
        cache = private("jax._src.pmap", "_cached_shard_map")
        for name in ("evict_function", "evict_weakref"):  # in JAX 0.10, and later
            if hasattr(cache, name):
                getattr(cache, name)(function)


def prng_impl(key: object) -> Any:
    """Return a key's PRNG implementation: its `name`, and its functions to split and draw bits."""
    return attribute(attribute(key, "dtype"), "_impl")


def sample_gamma(key: jax.Array, shape: jax.Array, log_space: bool) -> jax.Array:
    """Draw one element with JAX's gamma sampler, from that element's own key."""
    return private("jax._src.random.core", "_gamma_one")(key, shape, log_space=log_space)


# Jaxprs and tracers


def prune_jaxpr(closed: ClosedJaxpr, outputs: list[bool]) -> PrunedJaxpr:
    """Keep only the code for some outputs, and turn the constants into leading arguments."""
    return prune_open_jaxpr(open_jaxpr(closed), closed.consts, outputs)


def open_jaxpr(closed: AnyJaxpr) -> Jaxpr:
    """Return the jaxpr that takes a traced function's constants as its first arguments."""
    convert = private("jax._src.interpreters.partial_eval", "convert_constvars_jaxpr")
    return convert(getattr(closed, "jaxpr", closed))


def prune_open_jaxpr(jaxpr: Jaxpr, constants: Sequence[object], outputs: list[bool]) -> PrunedJaxpr:
    """Do as `prune_jaxpr`, for a jaxpr that already takes its constants as arguments."""
    jaxpr, used = private("jax.interpreters.partial_eval", "dce_jaxpr")(jaxpr, outputs)
    kept = [value for value, is_used in zip(constants, used, strict=False) if is_used]
    return jaxpr, kept, list(used[len(constants) :])


def lower_jaxpr(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Expand high-level operations into primitives, for analysis only.

    Recent JAX keeps `searchsorted`, `custom_root` and others as objects until it compiles them.
    Their derivative rules are lost here.
    """
    if not getattr(jaxpr, "is_high", False):
        return jaxpr
    closed = jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())
    return private("jax._src.interpreters.partial_eval", "lower_jaxpr2")(closed)


def evaluate_jaxpr(jaxpr: AnyJaxpr, *arguments: object) -> list[jax.Array]:
    """Evaluate a jaxpr without constants. The public `jaxpr_as_fun` would turn off `debug_nans`."""
    return private("jax.core", "eval_jaxpr")(jaxpr, [], *arguments)


def bind(equation: JaxprEqn, operands: Sequence[object], **changes: object) -> list[Any]:
    """Apply an equation's primitive to other operands, with `changes` to its parameters."""
    params = equation.primitive.get_bind_params({**equation.params, **changes})
    results = equation.primitive.bind(*operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]


def called_jaxpr(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Return the body of an equation that only calls one, such as an inner `jit`."""
    key = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(equation.primitive.name)
    return None if key is None else equation.params[key]


def linear_solver(equation: JaxprEqn, operands: list[T]) -> tuple[ClosedJaxpr, list[T]]:
    """Return the jaxpr that computes a `custom_linear_solve`, and the operands that it takes."""
    counts = equation.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    taken = operands[first : first + counts.solve] + operands[sum(counts) :]
    return equation.params["jaxprs"].solve, taken


def callback_of(equation: JaxprEqn) -> object:
    """Return the function that a `pure_callback` or a `buffer_callback` calls, or else `None`."""
    callback = equation.params.get("callback")
    return getattr(callback, "callback_func", callback)


def source_file(closed: AnyJaxpr) -> str:
    """Return the file of the function that a jaxpr was traced from, or `""` if it is unknown."""
    return attribute(getattr(closed, "jaxpr", closed).debug_info, "func_filename") or ""


def source_frames(equation: JaxprEqn) -> list[tuple[str, int]]:
    """Return the file and line of each call that led to an equation, innermost first."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return [(frame.file_name, frame.line_num) for frame in frames]


def is_of_current_trace(tracer: object) -> bool:
    """Return whether a tracer belongs to the innermost running transformation."""
    with take_current_trace() as trace:
        return attribute(tracer, "_trace") is trace


def jaxpr_so_far(tracers: Sequence[object]) -> PrunedJaxpr | None:
    """Return the jaxpr for values of an open trace, or `None` if that trace records no jaxpr."""
    trace = attribute(tracers[0], "_trace")
    if not hasattr(trace, "to_jaxpr"):
        return None
    debug_info = attribute(trace, "frame").debug_info._replace(result_paths=None)
    jaxpr, constants = trace.to_jaxpr(tracers, debug_info, source_info_util.current())[:2]
    return prune_open_jaxpr(open_jaxpr(jaxpr), constants, [True] * len(tracers))


def defining_operation(tracer: object) -> tuple[str, list[jax.Array]]:
    """Return the primitive's name and the operands that made a tracer, or `("", [])`."""
    equation = getattr(tracer, "parent", None)
    return ("", []) if equation is None else (equation.primitive.name, list(equation.in_tracers))


# NumPyro's handlers and distributions


def active_handlers() -> list[Messenger]:
    """Return the active effect handlers, outermost first."""
    return list(private("numpyro.primitives", "_PYRO_STACK"))


def is_validating(distribution: object = Distribution) -> bool:
    """Return whether distributions, or this one, check arguments and mask invalid values."""
    return bool(attribute(distribution, "_validate_args"))


def scan_index(site: Mapping[str, Any]) -> jax.Array | int | None:
    """Return the step of NumPyro's `scan` that a site is in, or `None` outside one."""
    return site.get("infer", {}).get("_scan_current_index")


# NumPyro's MCMC


class StockMCMC(MCMC):
    """Stock `MCMC`, with its private `_states` loaded on demand. Other libraries read that."""

    _states_on_demand: Callable[[], Sites] | None = None

    @property
    def _states(self) -> Sites | None:
        if self._states_on_demand is not None:
            return self._states_on_demand()
        return self._given_states

    @_states.setter
    def _states(self, states: Sites | None) -> None:
        self._given_states, self._states_on_demand = states, None


def publish_draws(mcmc: StockMCMC, states: Callable[[], Sites] | None) -> None:
    """Set the function that loads `_states`, and free the draws that stock's methods cached."""
    mcmc._states = mcmc._states_flat = None
    mcmc._states_on_demand = states


def publish_call(mcmc: MCMC, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    """Record the model's arguments, which `az.from_numpyro` reads."""
    mcmc._args, mcmc._kwargs = args, kwargs


def publish_last_state(mcmc: MCMC, state: object) -> None:
    """Set what `mcmc.last_state` returns."""
    mcmc._last_state = state


def holds_stock_draws(mcmc: StockMCMC) -> bool:
    """Return whether stock's own `run` made the draws, as in an object that stock pickled."""
    return mcmc._states_on_demand is None and mcmc._states is not None


def jits_model_args(mcmc: MCMC) -> bool:
    """Return the constructor's `jit_model_args`."""
    return bool(attribute(mcmc, "_jit_model_args"))


def set_sampler(mcmc: MCMC, kernel: MCMCKernel) -> None:
    """Change the kernel, and drop the functions and states that stock's `run` kept of the last."""
    if kernel is not mcmc.sampler:
        mcmc.sampler, mcmc._cache, mcmc._init_state_cache = kernel, {}, {}


def pop_run_purpose(mcmc: MCMC) -> str:
    """Return and clear the purpose of a `run`: "warmup", "collect_warmup", "compile" or "run"."""
    params = dict(attribute(mcmc, "_collection_params"))
    attribute(mcmc, "_set_collection_params")()
    if params["phase"] == "warmup":
        return "collect_warmup" if params["lower"] < params["upper"] else "warmup"
    return "compile" if params["upper"] == 0 else "run"


# NumPyro's kernels. A user's kernel need not subclass `MCMCKernel`.


class StockKernel(MCMCKernel):
    """Base class of our kernels. Stock's `MCMC` sees one as initialised once it `can_sample`."""

    @property
    def _sample_fn(self) -> Callable[..., object] | None:
        return self.sample if self.can_sample else None


def is_initialised(kernel: MCMCKernel) -> bool:
    """Return whether a kernel can sample without another `init`, by stock's own test."""
    return getattr(kernel, "_sample_fn", None) is not None


def remembers_first_init(kernel: MCMCKernel) -> bool:
    """Return whether the first `init` uses its key differently, as NumPyro 0.21's Gibbs does."""
    return hasattr(kernel, "_prototype_trace")


def reset_kernel(kernel: MCMCKernel) -> None:
    """Make the next `init` start from the model as it is now.

    These kernels keep the functions of their first `init`, with the values that the model's params
    and bounds had then. And a vectorized `init` wraps the sample function in `vmap` on every call.
    """
    if isinstance(kernel, HMC | SA):
        kernel._init_fn = kernel._sample_fn = kernel._postprocess_fn = None


def has_stock_postprocess_fn(kernel: MCMCKernel) -> bool:
    """Return whether a kernel holds the `postprocess_fn` that `initialize_model` makes."""
    attributes = getattr(kernel, "__dict__", {}).values()
    partials = (value for value in attributes if isinstance(value, functools.partial))
    return any(getattr(p.func, "__module__", "") == "numpyro.infer.util" for p in partials)


def constrain(potential: Potential, position: object) -> Sites:
    """Return the latent and deterministic sites at a position.

    The potential must be from `initialize_model`. It holds the model, with its params fixed and
    its discrete latents enumerated, and the model's arguments.
    """
    return constrain_fn(*attribute(potential, "args"), position, return_deterministic=True)


class ScanWatcher(substitute):
    """Finds the sample sites that a `scan` takes one row at a time, in order.

    A site inside a `cond` is not told the step. A reversed or an enumerated scan takes its rows
    otherwise, and the sites of all scans are then left out.
    """

    def __init__(self) -> None:
        super().__init__(substitute_fn=self._note)
        self._stepped: set[str] = set()
        self._runs_forwards = True

    @property
    def sites(self) -> set[str]:
        return self._stepped if self._runs_forwards else set()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow" and "history" in msg["kwargs"]:
            *_, is_reversed = msg["args"]
            self._runs_forwards &= not (is_reversed or msg["kwargs"].get("enum"))
        super().process_message(msg)

    def _note(self, site: dict[str, Any]) -> None:
        if site["type"] == "sample" and scan_index(site) is not None:
            self._stepped.add(site["name"])


def potential_fn(kernel: MCMCKernel) -> Potential | None:
    """Return the potential of a kernel that was given one in place of a model."""
    return None if getattr(kernel, "model", None) is not None else _given_potential(kernel)


def kernel_potential(
    kernel: MCMCKernel, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Potential | None:
    """Return the potential of an initialised kernel, if it keeps one where stock's kernels do."""
    if isinstance(kernel, StockKernel):
        return kernel.get_potential_fn(args, kwargs)
    if (make := getattr(kernel, "_potential_fn_gen", None)) is not None:
        return make(*args, **kwargs)
    return _given_potential(kernel)


def model_potential(
    kernel: MCMCKernel, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Potential | None:
    """Return `kernel_potential` if the kernel's state holds its value and its gradient."""
    has_gradient = isinstance(kernel, StockKernel | HMC | BarkerMH)
    return kernel_potential(kernel, args, kwargs) if has_gradient else None


def _given_potential(kernel: MCMCKernel) -> Potential | None:
    return getattr(kernel, "_potential_fn", None) or getattr(kernel, "potential_fn", None)


def model_attributes(kernels: Sequence[T]) -> list[tuple[T, str]]:
    """Return each kernel that has a model, with the name of the attribute that holds it."""
    return [(x, "_model") for x in kernels if getattr(x, "__dict__", {}).get("_model") is not None]


def gibbs_keywords(sites: Sites, proxy_state: object) -> dict[str, object]:
    """Return the keywords by which a Gibbs kernel passes the other sites to its inner model."""
    return {"_gibbs_sites": sites} | ({} if proxy_state is None else {"_gibbs_state": proxy_state})


def target_acceptance(kernel: MCMCKernel) -> float:
    """Return the acceptance rate that a kernel's warmup aims at, or 0 if it has none."""
    return float(getattr(kernel, "_target_accept_prob", 0.0))


def max_tree_depth(kernel: MCMCKernel, is_warmup: bool) -> int | None:
    """Return a NUTS kernel's depth limit for one phase, or `None` for another kernel."""
    if not isinstance(kernel, NUTS | StockKernel):
        return None
    depth = attribute(kernel, "_max_tree_depth")
    return int(depth[0 if is_warmup else 1] if isinstance(depth, tuple) else depth)


def nuts_arguments(kernel: MCMCKernel) -> dict[str, Any]:
    """Return the arguments of `NUTS` as a kernel holds them, by name."""
    return {name: attribute(kernel, f"_{name}") for name in inspect.signature(NUTS).parameters}


def set_model_functions(kernel: MCMCKernel, potential: Potential) -> None:
    """Give `NUTS` the functions that its `init` would. `potential` is as for `constrain`."""
    model, enum = attribute(potential, "args")[0], attribute(potential, "keywords")["enum"]
    kernel._potential_fn_gen, kernel._postprocess_fn = get_potential_fn(
        model, {}, enum=enum, replay_model=True, dynamic_args=True
    )


def dense_mass_setting(kernel: MCMCKernel) -> bool | list[tuple[str, ...]]:
    """Return a kernel's `dense_mass`, or `False` if it has none."""
    return getattr(kernel, "_dense_mass", False)


# NumPyro's prediction


def deterministic_keywords(condition: bool | None, exclude: bool | None) -> dict[str, bool]:
    """Spell the deterministic switch for the installed `Predictive`. NumPyro 0.22 inverted it."""
    given = {"condition_deterministic": condition, "exclude_deterministic": exclude}
    keywords = {name: value for name, value in given.items() if value is not None}
    if "condition_deterministic" in inspect.signature(Predictive.__init__).parameters:
        return keywords
    if len(keywords) == 2:
        raise ValueError("Give condition_deterministic or exclude_deterministic, not both.")
    return keywords if condition is None else {"exclude_deterministic": not condition}


def excludes_deterministic(predictive: Predictive) -> bool:
    """Return whether deterministic sites are recomputed, and not taken from the draws."""
    if hasattr(predictive, "condition_deterministic"):
        return not predictive.condition_deterministic
    return bool(predictive.exclude_deterministic)


def batch_shape(predictive: Predictive) -> tuple[int, ...]:
    """Return the leading shape of a prediction's results."""
    return tuple(attribute(predictive, "_batch_shape"))


def predict(*args: object, **kwargs: object) -> Sites:
    """Call the function that `Predictive` runs for its guide, and then for its model."""
    return private("numpyro.infer.util", "_predictive")(*args, **kwargs)


def sample_discrete(
    model: Callable[..., object],
    sites: Mapping[str, object],
    key: jax.Array,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
) -> Sites:
    """Draw an enumerated model's discrete latents jointly, given its other sites."""
    depth = private("numpyro.infer.util", "_guess_max_plate_nesting")(sites)
    sample = private("numpyro.contrib.funsor.discrete", "_sample_posterior")
    return sample(model, -depth - 1, 1, key, *args, **kwargs)


# NumPyro's guides and optimisers


class GuideHooks:
    """Mixin that implements the two private methods which define an `AutoContinuous` family."""

    def _on_local_latents(self) -> Exception:
        """Return the error for a model with subsampled latents."""
        raise NotImplementedError

    def _posterior_of_params(self, init_loc: jax.Array, init_scale: float) -> Distribution:
        """Declare the guide's params, and return its distribution over the flat latents."""
        raise NotImplementedError

    def _get_posterior(self, *args: object, **kwargs: object) -> Distribution:
        initial = attribute(self, "_init_latent"), attribute(self, "_init_scale")
        return self._posterior_of_params(*initial)

    def _setup_prototype(self, *args: object, **kwargs: object) -> None:
        try:
            attribute(super(), "_setup_prototype")(*args, **kwargs)
        except ValueError as error:
            self.prototype_trace = None  # or the next call would skip the setup
            if "local latent" in str(error):
                raise self._on_local_latents() from None
            raise


class SetUpHooks(AutoGuide):
    """Base class that calls a subclass back after the guide's setup, and after it constrains."""

    def _on_set_up(self) -> None:
        """React to the guide's having traced its model."""
        raise NotImplementedError

    def _on_constrained(self, values: Sites, params: Sites) -> Sites:
        """Return the final values of the sites that stock has constrained."""
        raise NotImplementedError

    def _setup_prototype(self, /, *args: object, **kwargs: object) -> None:
        attribute(super(), "_setup_prototype")(*args, **kwargs)
        self._on_set_up()

    def _unpack_and_constrain(self, latent_sample: jax.Array, params: Sites) -> Sites:
        values = attribute(super(), "_unpack_and_constrain")(latent_sample, params)
        return self._on_constrained(values, params)


def set_up_guide(guide: AutoGuide, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    """Make an automatic guide trace its model, unless it already has."""
    if guide.prototype_trace is None:
        attribute(guide, "_setup_prototype")(*args, **kwargs)


def is_guide_set_up(guide: AutoGuide) -> bool:
    """Return whether NumPyro's own code has traced the model for an automatic guide."""
    return hasattr(guide, "_potential_fn") and guide.prototype_trace is not None


def first_guide_call(guide: AutoGuide) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return the arguments with which an automatic guide set itself up."""
    return attribute(attribute(guide, "_potential_fn"), "args")[-2:]


def guide_postprocess_fn(guide: AutoGuide) -> Callable[[Sites], Sites]:
    """Return the function with which `sample_posterior`, `median` and the like constrain a draw."""
    return attribute(guide, "_postprocess_fn")


def set_guide_postprocess_fn(guide: AutoGuide, function: Callable[[Sites], Sites]) -> None:
    """Replace the function that `guide_postprocess_fn` returns."""
    guide_postprocess_fn(guide)  # raises if the attribute has been renamed
    guide._postprocess_fn = function


def set_init_locs(guide: AutoGuide, values: Sites) -> None:
    """Replace some initial values of an `AutoDelta`."""
    guide._init_locs = attribute(guide, "_init_locs") | values


def constrain_latent(guide: AutoGuide, latent: object, params: Mapping[str, object]) -> Sites:
    """Turn a guide's flat, unconstrained latents into the model's sites."""
    return attribute(guide, "_unpack_and_constrain")(latent, params)


def has_stock_step(optimiser: object) -> bool:
    """Return whether an optimiser's step is the gradient of the loss, then its own `update`."""
    base = private("numpyro.optim", "_NumPyroOptim")
    names = ("eval_and_update", "eval_and_stable_update")
    return all(getattr(getattr(optimiser, n), "__func__", None) is getattr(base, n) for n in names)


# Python's executors and caches


def pool_size(executor: object) -> int | None:
    """Return an executor's number of workers, or `None` if it does not expose one."""
    return getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", None)


def pool_start_method(executor: object) -> str | None:
    """Return how a process pool starts its workers, or `None` for another executor."""
    if not isinstance(executor, ProcessPoolExecutor):
        return None
    return str(attribute(executor, "_mp_context").get_start_method())


def copy_pool(executor: object) -> ProcessPoolExecutor | None:
    """Return a new pool with the same settings, or `None` unless it is a plain process pool."""
    if type(executor) is not ProcessPoolExecutor:
        return None
    names = ("max_workers", "mp_context", "initializer", "initargs", "max_tasks_per_child")
    return ProcessPoolExecutor(**{name: attribute(executor, f"_{name}") for name in names})


def cached_results(cache: "_lru_cache_wrapper[object]") -> list[tuple[Hashable, object]]:
    """Return the keys and the results in a `functools.lru_cache`, oldest first."""
    if cache.cache_parameters()["maxsize"] is None:
        return list(_cache_table(cache).items())
    # After the cache's own type come the key, the result and the type of each link.
    links = gc.get_referents(cache)[1 : 1 + 3 * cache.cache_info().currsize]
    return list(zip(links[::3], links[1::3], strict=True))


def replace_cached_result(
    cache: "_lru_cache_wrapper[object]", key: Hashable, result: object
) -> None:
    """Replace the result for one key of a `functools.lru_cache`."""
    if cache.cache_parameters()["maxsize"] is None:
        _cache_table(cache)[key] = result
        return
    # A bounded cache cannot be written to, so calls refill it. Its function may be slow or random,
    # and is made to return each known result meanwhile.
    entries, function = cached_results(cache), cache.__wrapped__
    cache.cache_clear()
    for entry_key, entry in entries:
        args, kwargs = _decode_cache_key(entry_key, cache.cache_parameters()["typed"])
        with _returning(function, result if entry_key == key else entry):
            cache(*args, **kwargs)


def _cache_table(cache: object) -> dict[Hashable, object]:
    return next(x for x in gc.get_referents(cache) if type(x) is dict and x is not vars(cache))


def _decode_cache_key(
    key: Hashable, is_typed: bool
) -> tuple[tuple[Hashable, ...], dict[str, Hashable]]:
    """Return a key's arguments. It is a lone argument, or args, a mark, kwargs and their types."""
    if type(key) is not tuple:
        return (key,), {}
    mark = next((i for i, part in enumerate(key) if type(part) is object), None)
    if mark is None:
        return key[: len(key) // (1 + is_typed)], {}
    count = (len(key) - mark - 1 - mark * is_typed) // (2 + is_typed)
    pairs = key[mark + 1 : mark + 1 + 2 * count]
    return key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True))


@contextlib.contextmanager
def _returning(function: object, result: object) -> Iterator[None]:
    """Make a Python function return `result` inside the block. Other callables just run again."""
    if not isinstance(function, FunctionType):
        yield
        return

    def recall(*args: object, _known_result: object, **kwargs: object) -> object:
        return _known_result

    code, defaults = function.__code__, function.__kwdefaults__
    function.__code__ = recall.__code__.replace(co_freevars=code.co_freevars)
    function.__kwdefaults__ = {"_known_result": result}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults
