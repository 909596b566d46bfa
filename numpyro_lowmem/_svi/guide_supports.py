"""Automatic guides that follow a support which depends on a latent or a param.

NumPyro's guide is told that such a *dependent* latent is real, so it fits the unconstrained value.
Each draw is then mapped into its support by running the model, with the arguments that the guide
was set up with. These are the coordinates of MCMC and of `NeuTraReparam`. A guide without a
dependent latent is fitted exactly as stock's is.

Their draws are mended too: deterministic sites are computed with the model's fitted params, and
the parts of a list are independent.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Delta, ImproperUniform, biject_to, constraints
from numpyro.distributions.util import periodic_repeat
from numpyro.infer.autoguide import (
    AutoContinuous,
    AutoDelta,
    AutoGuide,
    AutoGuideList,
    AutoLaplaceApproximation,
    AutoNormal,
)
from numpyro.infer.util import transform_fn
from numpyro.primitives import Messenger

from .. import _upstream
from .._map.validation import SizeCheck, shapes_of
from .._pickles import stable
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, PRNGKey, SiteMessage
from .._tracing.hashing import describe
from .sample_posterior import draw_in_batches
from .support_analysis import (
    Constrain,
    Parents,
    Supports,
    Values,
    WholePlates,
    auxiliary_name,
    cannot_follow,
    first_call,
    fitted_by,
    has_dependent_latent,
    is_latent,
    parents_of,
    trace_until,
)

Params = Mapping[str, Any]

# The standard error of a median is then 0.01 deviations, and that of a 2.5% quantile 0.03.
_QUANTILE_DRAWS = 10_000
# Far beyond the keys that a guide splits off for its sites or its draws.
_MODELS_STREAM, _KEY = 2**31 - 1, "the model's key"

_unconstrained: ContextVar[bool] = ContextVar("numpyro_lowmem_unconstrained", default=False)


@contextlib.contextmanager
def _leaving_unconstrained() -> Iterator[None]:
    """Inside the block, guides leave their dependent latents for the caller to constrain."""
    token = _unconstrained.set(True)
    try:
        yield
    finally:
        _unconstrained.reset(token)


class FollowsSupports(_upstream.SetUpHooks):
    """Goes before one of NumPyro's autoguides among a class's bases."""

    _supports: Supports | None = None
    _dependent: tuple[str, ...] = ()
    _is_part: bool = False
    """Whether an `AutoGuideList` constrains this guide's dependent latents."""
    _is_examined: bool = True
    """A guide that was pickled by stock or by an earlier release keeps what its params mean."""

    def __call__(self, *args: Any, **kwargs: Any) -> Values:
        """Draw the latents once, as a guide does.

        :param args: the model's arguments.
        :param kwargs: the model's keywords.
        :return: the latents, by site.
        """
        _upstream.set_up_guide(self, args, kwargs)
        stock = super().__call__
        if not self._follows():
            return stock(*args, **kwargs)
        if self._is_part:
            self._require_list()
        with _RenameParams(self._renamed_params()):
            if self._is_part:
                return stock(*args, **kwargs)
            with _Auxiliary(self._dependent) as drawn, _leaving_unconstrained():
                result = stock(*args, **kwargs)
        shared = {parent for parents in self._parents.values() for parent in parents}
        constrained = self._constrained(self.model, drawn.values, shared=shared)
        points = _point_estimates(self)
        for name, (value, log_det) in constrained.items():
            event_dim = jnp.ndim(value) - jnp.ndim(log_det)
            # A point estimate is the mode in the latent's own space, as it is in stock.
            delta = Delta(value, 0.0 if name in points else -log_det, event_dim)
            with _InPlaceOf(drawn.sites[name]):
                result[name] = numpyro.sample(name, delta)
        return result

    def sample_posterior(
        self,
        rng_key: PRNGKey,
        params: Params,
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> Values:
        """Draws of the latents and the deterministic sites.

        :param rng_key: a key from `jax.random.key`.
        :param params: the fitted params, such as `result.params`.
        :param args: the model's arguments.
        :param sample_shape: the leading axes of the result, such as `(1000,)`.
        :param kwargs: the model's keywords.
        :return: the draws, by site.
        """
        call, shape = Arguments(args, kwargs), tuple(sample_shape)
        if self._follows():
            draws = self._unconstrained_draws(rng_key, params, call, shape)
            return self._for_arguments(self._finished(draws, params), params, call, rng_key)
        with self._with_fitted(params):
            draws = self._stocks_draws(rng_key, params, call, shape)
        checked = self._for_arguments(draws, params, call, rng_key)
        return draws if isinstance(self, AutoDelta) else checked  # stock's has used the arguments

    def median(self, params: Params) -> Values:
        """The marginal median of each latent.

        :param params: the fitted params, such as `result.params`.
        :return: a value for each latent. Together they lie in the model's support.
        """
        stock = super().median
        if not self._follows():
            with self._with_fitted(params):
                return stock(params)
        with _leaving_unconstrained():
            values = stock(self._as_stocks(params))
        if _unconstrained.get():
            return values
        latents = self._latents(values, params, self._estimates(params, 0.5))
        return latents if isinstance(self, AutoDelta) else self._completed(latents, params)

    def quantiles(self, params: Params, quantiles: Any) -> Values:
        """The marginal quantiles of each latent.

        :param params: the fitted params, such as `result.params`.
        :param quantiles: probabilities, such as `[0.05, 0.5, 0.95]`.
        :return: an array for each latent, whose first axis runs over the quantiles.
        """
        return self._quantiles_by(super().quantiles, params, quantiles)

    def _quantiles_by(self, stock: Callable[..., Values], params: Params, quantiles: Any) -> Values:
        if not self._follows() or _unconstrained.get():
            with self._with_fitted(params):
                return stock(params, quantiles)
        with _leaving_unconstrained():
            values = stock(params, quantiles)
        latents = self._latents(values, params)
        for name, estimate in self._estimates(params, quantiles).items():
            latents[name] = estimate.reshape(latents[name].shape)
        return self._completed(latents, params)

    def _on_set_up(self) -> None:
        self._supports, self._dependent = None, ()
        self._is_part = self._is_examined = False

    def _on_constrained(self, values: Values, params: Params) -> Values:
        return self._finished(values, params) if self._dependent else values

    def _follows(self) -> bool:
        """Whether it has dependent latents. After it is set up, the first to ask mends it."""
        if not self._is_examined:
            if isinstance(self, AutoGuideList):
                # Left to set themselves up as they are called, its parts get stock's keys.
                if not all(map(_is_ready, _leaves(self))) and not has_dependent_latent(self):
                    return False
                _set_up_parts(self, first_call(self))
            supports = Supports.of(self)
            _require_followable(self, supports.parents)
            # For its deterministic sites, stock takes the fitted params for unconstrained ones.
            if isinstance(self, AutoContinuous) and _has_params_and_deterministics(self):
                stock, names = _upstream.draw_constrainer(self), _sites(self, "param")
                _upstream.constrain_draws_by(
                    self, functools.partial(_constrain_latents, stock, names)
                )
            _unconstrain(self, supports.parents, is_part=False)
            self._supports, self._is_examined = supports, True
        return bool(self._dependent)

    @property
    def _parents(self) -> Parents:
        return {} if self._supports is None else self._supports.parents

    def _require_list(self) -> None:
        if not _unconstrained.get():
            raise ValueError(
                f"The support of {listing(self._dependent)} depends on other sites, and this guide "
                "is only a part of an AutoGuideList. Ask the whole list."
            )

    def _renamed_params(self) -> dict[str, str]:
        """`AutoDelta`'s `loc` is read as the estimate, which an unconstrained value is not."""
        names = self._dependent if isinstance(self, AutoDelta) else ()
        return {f"{n}_{self.prefix}_loc": f"{n}_{self.prefix}_unconstrained" for n in names}

    def _as_stocks(self, params: Params) -> Params:
        return {**params, **{old: params[new] for old, new in self._renamed_params().items()}}

    def _unconstrained_draws(
        self, key: PRNGKey, params: Params, call: Arguments, shape: tuple[int, ...]
    ) -> Values:
        with _leaving_unconstrained():
            if isinstance(self, AutoDelta):
                point = FollowsSupports.median(self, params)
                return {n: jnp.broadcast_to(x, shape + jnp.shape(x)) for n, x in point.items()}
            return self._stocks_draws(key, params, call, shape)

    def _stocks_draws(
        self, key: PRNGKey, params: Params, call: Arguments, shape: tuple[int, ...]
    ) -> Values:
        def drawn(sample: Callable[..., Values], key: PRNGKey) -> Values:
            return sample(key, params, *call.args, sample_shape=shape, **call.kwargs)

        if not _correlates_parts(self):
            return drawn(super().sample_posterior, key)
        pairs = zip(self, jax.random.split(key, len(self)), strict=True)
        parts = [drawn(_sampler_of(part), own) for part, own in pairs]
        return {name: value for part in parts for name, value in part.items()}

    def _with_fitted(self, params: Params) -> Messenger:
        """Inside the block, a model that stock's code runs has its fitted params."""
        return handlers.substitute(data=self._of_model(params))

    def _of_model(self, params: Params) -> Values:
        return {name: params[name] for name in _sites(self, "param") if name in params}

    def _for_arguments(
        self, draws: Values, params: Params, call: Arguments, key: PRNGKey
    ) -> Values:
        """Stock computes deterministic sites from the first arguments, whichever it is given."""
        if not (call.args or call.kwargs) or not draws.keys() & _sites(self, "deterministic"):
            return draws
        if not _upstream.is_tracing() and describe(call, "") == describe(first_call(self), ""):
            return draws
        latents = {name: x for name, x in draws.items() if name in _sites(self, "sample")}
        # An observation that the arguments leave out is drawn, with a key for each draw.
        keys = jax.random.split(jax.random.fold_in(key, _MODELS_STREAM), self._batch_shape(latents))
        model, names = self._fitted_model(params), _sites(self, "deterministic")

        def compute(row: Values) -> Values:
            draw = {name: row[name] for name in latents}
            checked = SizeCheck(model, shapes_of(draw), fitted=draw)
            given = handlers.substitute(handlers.seed(checked, row[_KEY]), draw)
            trace = trace_until(given, call, None)
            return {name: trace[name]["value"] for name in names if name in trace}

        return latents | self._each_draw(compute, latents | {_KEY: keys})

    def _finished(self, values: Values, params: Params) -> Values:
        if _unconstrained.get():
            return values
        return self._completed(self._latents(values, params), params)

    def _constrained(
        self,
        model: Model,
        values: Values,
        preferred: Values | None = None,
        shared: Collection[str] = (),
    ) -> dict[str, tuple[jax.Array, jax.Array]]:
        """For one draw, each dependent latent and the log determinant of the map to it."""
        given = {name: x for name, x in values.items() if name not in self._dependent}
        unconstrained = {name: values[name] for name in self._dependent}
        constrain = Constrain(handlers.substitute(model, given), unconstrained, preferred)
        trace = trace_until(constrain, first_call(self), self._dependent, shared)
        return {name: constrain.result(trace[name]) for name in self._dependent}

    def _latents(self, values: Values, params: Params, preferred: Values | None = None) -> Values:
        """Draws, with their dependent latents constrained."""
        if self._is_part:
            self._require_list()
        model = self._fitted_model(params)

        def constrain(draw: Values) -> Values:
            return {name: x for name, (x, _) in self._constrained(model, draw, preferred).items()}

        return values | self._each_draw(constrain, values)

    def _completed(self, latents: Values, params: Params) -> Values:
        """Draws, with the deterministic sites that stock would return."""
        names = _sites(self, "deterministic")
        if not names or isinstance(self, AutoGuideList):
            return latents
        model = self._fitted_model(params)

        def compute(draw: Values) -> Values:
            trace = trace_until(handlers.substitute(model, draw), first_call(self), None)
            return {name: trace[name]["value"] for name in names if name in trace}

        return latents | self._each_draw(compute, latents)

    def _fitted_model(self, params: Params) -> Model:
        """The model with its fitted params, and with every element of its latents."""
        sites = self.prototype_trace
        plates = {f.name for s in sites.values() if is_latent(s) for f in s["cond_indep_stack"]}
        return WholePlates(handlers.substitute(self.model, self._of_model(params)), plates)

    def _batch_shape(self, draws: Values) -> tuple[int, ...]:
        name = next(iter(self._dependent or draws))
        axes = jnp.ndim(draws[name]) - jnp.ndim(self.prototype_trace[name]["value"])
        return jnp.shape(draws[name])[:axes]

    def _each_draw(self, function: Callable[[Values], Values], draws: Values) -> Values:
        if not (axes := len(shape := self._batch_shape(draws))):
            return function(draws)
        flat = {n: jnp.reshape(x, (math.prod(shape), *x.shape[axes:])) for n, x in draws.items()}
        return {n: x.reshape(shape + x.shape[1:]) for n, x in jax.lax.map(function, flat).items()}

    def _estimates(self, params: Params, quantiles: Any) -> Values:
        """Quantiles from draws. Those of a function of several latents have no closed form."""
        sites, points = self.prototype_trace, _point_estimates(self)
        random = {name for name, site in sites.items() if is_latent(site) and name not in points}
        if not (names := [name for name, parents in self._parents.items() if parents & random]):
            return {}

        def sample(key: PRNGKey, shape: tuple[int, ...]) -> Values:
            draws = self._unconstrained_draws(key, params, first_call(self), shape)
            latents = self._latents(draws, params)
            return {name: latents[name] for name in names}

        def estimate(draws: Any) -> jax.Array:
            numpy = jnp if isinstance(draws, jax.core.Tracer) else np
            return jnp.asarray(numpy.quantile(draws, numpy.asarray(quantiles), axis=0), draws.dtype)

        draws = draw_in_batches(self, sample, jax.random.key(0), (_QUANTILE_DRAWS,), params)
        return {name: estimate(draws[name]) for name in names}


def is_mended(guide: AutoGuide) -> bool:
    """Whether a guide follows whatever dependent supports it has."""
    return isinstance(guide, FollowsSupports) and guide._supports is not None


def supports_of(guide: AutoGuide) -> tuple[Supports, Parents]:
    """A guide's supports, and those among them that it follows."""
    if is_mended(guide):
        return guide._supports, guide._parents
    return Supports.of(guide), {}


def adopt(guide: AutoGuide) -> None:
    """Have any automatic guide follow its supports from its next call on.

    The user holds this very object, and will ask it for draws. So it is changed in place.
    """
    if not isinstance(guide, FollowsSupports):
        guide.__class__ = _following(guide.__class__)
    if guide._supports is None:
        guide._is_examined = False


def mend_draws(guide: AutoGuide) -> None:
    """Adopt a guide that is set up, if stock's `sample_posterior` would give it wrong draws."""
    if isinstance(guide, FollowsSupports) or not _upstream.is_guide_set_up(guide):
        return
    is_known = isinstance(guide, AutoNormal | AutoDelta | AutoContinuous)
    if (is_known and _has_params_and_deterministics(guide)) or _correlates_parts(guide):
        adopt(guide)
        guide._follows()


def _sites(guide: AutoGuide, kind: str) -> list[str]:
    return [name for name, site in (guide.prototype_trace or {}).items() if site["type"] == kind]


def _correlates_parts(guide: AutoGuide) -> bool:
    """Stock's list gives every part the same key."""
    return sum(not isinstance(leaf, AutoDelta) for leaf in _leaves(guide)) > 1


def _sampler_of(part: AutoGuide) -> Callable[..., Values]:
    if isinstance(part, AutoGuideList):
        mend_draws(part)
    return part.sample_posterior


def _has_params_and_deterministics(guide: AutoGuide) -> bool:
    """The params' constraints cannot be asked: NumPyro 0.21 takes them out of the trace."""
    return bool(_sites(guide, "param") and _sites(guide, "deterministic"))


@stable
def _constrain_latents(
    stock: Callable[[Values], Values], params: Collection[str], values: Values
) -> Values:
    """One draw and its deterministic sites, from `values` that have fitted params among them."""
    with handlers.substitute(data={name: x for name, x in values.items() if name in params}):
        return stock({name: x for name, x in values.items() if name not in params})


@functools.cache
def _following(cls: type) -> type:
    """A subclass of the same name. A user's own methods stay in front, and get mended results."""

    def reduce(guide: AutoGuide, protocol: int) -> tuple[Any, ...]:
        return new_following_guide, (cls,), guide.__getstate__()

    stock = next(base for base in cls.__mro__ if base.__module__ == AutoGuide.__module__)
    bases = (FollowsSupports, cls) if cls is stock else (cls, _following(stock))
    return type(cls.__name__, bases, {"__module__": cls.__module__, "__reduce_ex__": reduce})


@stable
def new_following_guide(cls: type) -> AutoGuide:
    """For `pickle`, which cannot find an adopted guide's class by its name."""
    return object.__new__(_following(cls))


def _set_up_parts(guide: AutoGuideList, call: Arguments) -> None:
    for part in guide:
        if isinstance(part, AutoGuide):
            _upstream.set_up_guide(part, *call)
        if isinstance(part, AutoGuideList):
            _set_up_parts(part, call)


def _is_ready(part: object) -> bool:
    return not isinstance(part, AutoGuide) or part.prototype_trace is not None


def _leaves(guide: object) -> list[object]:
    if not isinstance(guide, AutoGuideList):
        return [guide]
    return [leaf for part in guide for leaf in _leaves(part)]


def _point_estimates(guide: object) -> set[str]:
    return {n for leaf in _leaves(guide) if isinstance(leaf, AutoDelta) for n in fitted_by(leaf)}


def _require_followable(guide: AutoGuide, dependent: Parents) -> None:
    sites = guide.prototype_trace
    for leaf in _leaves(guide):
        is_known = isinstance(leaf, AutoNormal | AutoDelta | AutoContinuous)
        if leaf is not guide:
            # Laplace's Hessian is that of its own model, to which the other parts are constants.
            is_known &= not isinstance(leaf, AutoLaplaceApproximation)
            is_known &= type(leaf).__call__.__module__ in (AutoGuide.__module__, __name__)
        for name in filter(dependent.__contains__, fitted_by(leaf)):
            own = {frame.name for frame in sites[name]["cond_indep_stack"]}
            own |= {n for n, site in sites.items() if site["type"] in ("sample", "param")}
            if missed := dependent[name] - (own if is_known else set()):
                raise cannot_follow(name, missed)


def _unconstrain(guide: AutoGuide, dependent: Collection[str], is_part: bool) -> None:
    """Have NumPyro's code take the dependent latents for real ones."""
    if not (names := [name for name in fitted_by(guide) if name in dependent]):
        return
    if is_part:
        adopt(guide)
    sites = guide.prototype_trace.copy()
    if isinstance(guide, AutoGuideList):
        for part in guide:
            _unconstrain(part, dependent, is_part=True)
    else:
        new = [name for name in names if name not in guide._dependent]
        if isinstance(guide, AutoDelta):
            _upstream.start_guide_at(guide, {n: _first_value(sites, n) for n in new})
        sites.update({name: _as_real(sites[name]) for name in new})
        maps = {n: biject_to(site["fn"].support) for n, site in sites.items() if is_latent(site)}
        _upstream.constrain_draws_by(guide, functools.partial(transform_fn, maps))
    guide.prototype_trace, guide._dependent = sites, tuple(names)
    guide._is_part, guide._is_examined = is_part, True


def _as_real(site: SiteMessage) -> SiteMessage:
    value = biject_to(site["fn"].support).inv(site["value"])
    shape, axes = jnp.shape(value), jnp.ndim(site["value"]) - site["fn"].event_dim
    return site | {
        "fn": ImproperUniform(constraints.real, shape[:axes], shape[axes:]),
        "value": value,
    }


def _first_value(sites: Mapping[str, SiteMessage], name: str) -> jax.Array:
    """A latent's unconstrained value in the first trace, repeated to fill subsampled plates."""
    site = _as_real(sites[name])
    value = site["value"]
    for frame in site["cond_indep_stack"]:
        if frame.name in sites and (size := sites[frame.name]["args"][0]) != frame.size:
            value = periodic_repeat(value, size, frame.dim - site["fn"].event_dim)
    return value


class _RenameParams(Messenger):
    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__()
        self._names = names

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "param":
            msg["name"] = self._names.get(msg["name"], msg["name"])


class _Auxiliary(Messenger):
    """Makes the dependent latents' unconstrained draws auxiliary sites, and notes every value."""

    def __init__(self, dependent: Collection[str]) -> None:
        super().__init__()
        self._dependent = dependent
        # Outer handlers may rename a message, and another may begin before it ends.
        self._names: dict[int, str] = {}
        self.values: Values = {}
        self.sites: dict[str, SiteMessage] = {}

    def __enter__(self) -> "_Auxiliary":
        super().__enter__()
        return self

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "plate"):
            self._names[id(msg)] = name = msg["name"]
            if name in self._dependent:
                self.sites[name] = msg | {"cond_indep_stack": list(msg["cond_indep_stack"])}
                msg["name"] = auxiliary_name(name)
                msg["infer"] = msg["infer"] | {"is_auxiliary": True}

    def postprocess_message(self, msg: SiteMessage) -> None:
        if (name := self._names.pop(id(msg), None)) is not None:
            self.values[name] = msg["value"]


class _InPlaceOf(Messenger):
    """Gives a site the plates and the scale that another had."""

    def __init__(self, site: SiteMessage) -> None:
        super().__init__()
        self._site = site

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "sample":
            msg["cond_indep_stack"] = list(self._site["cond_indep_stack"])
            msg["scale"] = self._site["scale"]


Result = TypeVar("Result")


def _calling_guides(outermost: FrameType) -> Iterator[AutoGuide]:
    """Yield the automatic guides whose methods are running below a frame, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), AutoGuide):
            yield owner
        frame = frame.f_back


class _GuidesSeen(Messenger):
    """Finds the automatic guides that draw inside a block. A list stands for its parts."""

    def __enter__(self) -> list[AutoGuide]:
        self._outermost = sys._getframe(1)
        self._guides: list[AutoGuide] = []
        super().__enter__()
        return self._guides

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] != "sample":
            return
        for guide in reversed(list(_calling_guides(self._outermost))):
            if not any(guide is known for known in self._guides):
                self._guides.append(guide)
            if isinstance(guide, AutoGuideList):
                break

    def __exit__(self, *exc_info: object) -> None:
        del self._outermost
        super().__exit__(*exc_info)


def with_guides_mended(
    start: Callable[[], Result], model: Model, call: Arguments
) -> tuple[Result, list[Supports]]:
    """Call `start`, which runs a guide, and again if an automatic guide then needed mending.

    Also returns the supports that later calls of `model` must keep.
    """
    try:
        with _GuidesSeen() as guides:
            result = start()
        found = [supports_of(guide) for guide in guides]
    except ValueError:  # a draw outside its support may have made a distribution invalid
        found = [supports_of(guide) for guide in guides]
        if not any(supports.parents != followed for supports, followed in found):
            raise
    if wrong := [g for g, (own, done) in zip(guides, found, strict=True) if own.parents != done]:
        for guide in wrong:
            adopt(guide)
        result = start()
        found = [supports_of(guide) for guide in guides]
    for supports, followed in found:
        supports.require_followed(model, call, followed)
    for guide in guides:
        mend_draws(guide)
    kept = [supports for supports, _ in found if supports.bounds and supports.is_concrete]
    for supports in kept:
        supports.require_same(model, call)
    return result, kept


def require_mended(guide: object) -> None:
    """Refuse an automatic guide that has drawn with a dependent support fixed at its first value.

    Mending it here would hide that its params may come from a fit that was wrong too.
    """
    if isinstance(guide, AutoGuide) and not is_mended(guide) and (fixed := parents_of(guide)):
        raise ValueError(
            f"The support of {listing(fixed)} depends on other sites, and this automatic guide "
            "fixes it at its first value, so its draws would be wrong. Fit the guide with "
            "LowMemSVI. If the params come from such a fit, call LowMemSVI.init with a new one."
        )
