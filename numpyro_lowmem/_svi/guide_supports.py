"""Automatic guides that follow a support which depends on a latent or a param.

NumPyro's guide is told that such a *dependent* latent is real, so it fits the unconstrained value.
Each draw is then mapped into its support by running the model, with the arguments that the guide
was set up with. These are the coordinates of MCMC and of `NeuTraReparam`. A guide without a
dependent latent is fitted exactly as stock's is.

Two faults of stock's draws are corrected too: deterministic sites are computed with the model's
fitted params, and the parts of an `AutoGuideList` get independent keys.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike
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
from .._runtime.messages import format_names
from .._runtime.types import Arguments, Array, Model, Params, PRNGKey, SiteMessage
from .._tracing.hashing import describe
from .sample_posterior import draw_in_batches
from .support_analysis import (
    Parents,
    Supports,
    cannot_follow_error,
    find_parents,
    first_call,
    fitted_latents,
    has_dependent_latent,
    is_latent,
)
from .support_handlers import (
    ConstrainLatents,
    CopyPlates,
    DisableSubsampling,
    MarkAuxiliary,
    RenameParams,
    SiteValues,
    trace_until,
)

Probabilities = ArrayLike | Sequence[float]

# The standard error of a median is then 0.01 deviations, and that of a 2.5% quantile 0.03.
_QUANTILE_DRAWS = 10_000
# Far beyond the keys that a guide splits off for its sites or its draws.
_MODEL_STREAM = 2**31 - 1
# The entry of a draw that holds the model's key. The spaces keep it apart from sites' names.
_MODEL_KEY = "the model's key"
# The guides whose handling of supports is known, and so can be replaced.
_KNOWN_FAMILIES = AutoNormal, AutoDelta, AutoContinuous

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
    """A mixin that makes an autoguide follow dependent supports. It precedes the guide's base.

    Its four attributes are pickled with the guide.
    """

    _supports: Supports | None = None
    _dependent: tuple[str, ...] = ()
    _is_part: bool = False
    """Whether an `AutoGuideList` constrains this guide's dependent latents."""
    _is_examined: bool = True
    """Whether the supports have been analysed. The default leaves a guide that stock or an earlier
    release pickled as it is, so that its params keep their meaning."""

    def __call__(self, *args: object, **kwargs: object) -> SiteValues:
        """Draw the latents once, as a guide does.

        :param args: the model's arguments.
        :param kwargs: the model's keywords.
        :return: the latents, by site.
        """
        _upstream.set_up_guide(self, args, kwargs)
        stock = super().__call__
        if not self._has_dependent_latents():
            return stock(*args, **kwargs)
        if self._is_part:
            self._require_list()
        with RenameParams(self._renamed_params()):
            if self._is_part:
                return stock(*args, **kwargs)
            with MarkAuxiliary(self._dependent) as drawn, _leaving_unconstrained():
                result = stock(*args, **kwargs)
        shared = {parent for parents in self._parents.values() for parent in parents}
        constrained = self._constrain_draw(self.model, drawn.values, shared=shared)
        points = _point_estimates(self)
        for name, (value, log_det) in constrained.items():
            event_dim = jnp.ndim(value) - jnp.ndim(log_det)
            # A point estimate is the mode in the latent's own space, as it is in stock.
            delta = Delta(value, 0.0 if name in points else -log_det, event_dim)
            with CopyPlates(drawn.sites[name]):
                result[name] = numpyro.sample(name, delta)
        return result

    def sample_posterior(
        self,
        rng_key: PRNGKey,
        params: Params,
        *args: object,
        sample_shape: tuple[int, ...] = (),
        **kwargs: object,
    ) -> SiteValues:
        """Draw the latents and the deterministic sites.

        :param rng_key: a key from `jax.random.key`.
        :param params: the fitted params, such as `result.params`.
        :param args: the model's arguments.
        :param sample_shape: the leading axes of the result, such as `(1000,)`.
        :param kwargs: the model's keywords.
        :return: the draws, by site.
        """
        call, shape = Arguments(args, kwargs), tuple(sample_shape)
        if self._has_dependent_latents():
            draws = self._unconstrained_draws(rng_key, params, call, shape)
            draws = self._finish_draws(draws, params)
            return self._recompute_for_call(draws, params, call, rng_key)
        with self._substitute_params(params):
            draws = self._stock_draws(rng_key, params, call, shape)
        checked = self._recompute_for_call(draws, params, call, rng_key)
        return draws if isinstance(self, AutoDelta) else checked  # stock's has used the arguments

    def median(self, params: Params) -> SiteValues:
        """Return the marginal median of each latent.

        :param params: the fitted params, such as `result.params`.
        :return: a value for each latent. Together they lie in the model's support.
        """
        stock = super().median
        if not self._has_dependent_latents():
            with self._substitute_params(params):
                return stock(params)
        with _leaving_unconstrained():
            values = stock(self._with_stock_names(params))
        if _unconstrained.get():
            return values
        latents = self._constrain_draws(values, params, self._estimate_quantiles(params, 0.5))
        return latents if isinstance(self, AutoDelta) else self._add_deterministics(latents, params)

    def quantiles(self, params: Params, quantiles: Probabilities) -> SiteValues:
        """Return the marginal quantiles of each latent.

        :param params: the fitted params, such as `result.params`.
        :param quantiles: probabilities, such as `[0.05, 0.5, 0.95]`.
        :return: an array for each latent, whose first axis runs over the quantiles.
        """
        return self._constrain_quantiles(super().quantiles, params, quantiles)

    def _constrain_quantiles(
        self, stock: Callable[..., SiteValues], params: Params, quantiles: Probabilities
    ) -> SiteValues:
        if not self._has_dependent_latents() or _unconstrained.get():
            with self._substitute_params(params):
                return stock(params, quantiles)
        with _leaving_unconstrained():
            values = stock(params, quantiles)
        latents = self._constrain_draws(values, params)
        for name, estimate in self._estimate_quantiles(params, quantiles).items():
            latents[name] = estimate.reshape(latents[name].shape)
        return self._add_deterministics(latents, params)

    def _on_set_up(self) -> None:
        self._supports, self._dependent = None, ()
        self._is_part = self._is_examined = False

    def _on_constrained(self, values: SiteValues, params: Params) -> SiteValues:
        return self._finish_draws(values, params) if self._dependent else values

    def _has_dependent_latents(self) -> bool:
        """Return whether any support is dependent. The first call after set-up analyses them."""
        if not self._is_examined:
            if isinstance(self, AutoGuideList):
                # Parts get stock's keys only if they set themselves up when they are called.
                if not all(map(_is_set_up, _leaf_guides(self))) and not has_dependent_latent(self):
                    return False
                _set_up_parts(self, first_call(self))
            supports = Supports.of(self)
            _require_followable(self, supports.parents)
            # For its deterministic sites, stock takes the fitted params for unconstrained ones.
            if isinstance(self, AutoContinuous) and _has_params_and_deterministics(self):
                stock, names = _upstream.guide_postprocess_fn(self), _site_names(self, "param")
                _upstream.set_guide_postprocess_fn(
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
                f"The support of {format_names(self._dependent)} depends on other sites, and this "
                "guide is only a part of an AutoGuideList. Ask the whole list."
            )

    def _renamed_params(self) -> dict[str, str]:
        """Return new names for `AutoDelta`'s unconstrained `loc`s, which look like estimates."""
        names = self._dependent if isinstance(self, AutoDelta) else ()
        return {f"{n}_{self.prefix}_loc": f"{n}_{self.prefix}_unconstrained" for n in names}

    def _with_stock_names(self, params: Params) -> Params:
        return {**params, **{old: params[new] for old, new in self._renamed_params().items()}}

    def _unconstrained_draws(
        self, key: PRNGKey, params: Params, call: Arguments, shape: tuple[int, ...]
    ) -> SiteValues:
        with _leaving_unconstrained():
            if isinstance(self, AutoDelta):
                point = FollowsSupports.median(self, params)
                return {n: jnp.broadcast_to(x, shape + jnp.shape(x)) for n, x in point.items()}
            return self._stock_draws(key, params, call, shape)

    def _stock_draws(
        self, key: PRNGKey, params: Params, call: Arguments, shape: tuple[int, ...]
    ) -> SiteValues:
        """Draw by stock's method, but with a separate key for each part of a list."""

        def drawn(sample: Callable[..., SiteValues], key: PRNGKey) -> SiteValues:
            return sample(key, params, *call.args, sample_shape=shape, **call.kwargs)

        if not _has_correlated_parts(self):
            return drawn(super().sample_posterior, key)
        pairs = zip(self, jax.random.split(key, len(self)), strict=True)
        parts = [drawn(_part_sampler(part), own) for part, own in pairs]
        return {name: value for part in parts for name, value in part.items()}

    def _substitute_params(self, params: Params) -> Messenger:
        """Return a handler that gives the model its fitted params, where stock's code runs it."""
        return handlers.substitute(data=self._model_params(params))

    def _model_params(self, params: Params) -> SiteValues:
        return {name: params[name] for name in _site_names(self, "param") if name in params}

    def _recompute_for_call(
        self, draws: SiteValues, params: Params, call: Arguments, key: PRNGKey
    ) -> SiteValues:
        """Recompute the deterministic sites for the arguments in `call`.

        Stock computes them from the guide's first arguments, whichever it is given.
        """
        if not (call.args or call.kwargs) or not draws.keys() & _site_names(self, "deterministic"):
            return draws
        if not _upstream.is_tracing() and describe(call, "") == describe(first_call(self), ""):
            return draws
        latents = {name: x for name, x in draws.items() if name in _site_names(self, "sample")}
        # An observation that the arguments leave out is drawn, with a key for each draw.
        keys = jax.random.split(jax.random.fold_in(key, _MODEL_STREAM), self._batch_shape(latents))
        model, names = self._fitted_model(params), _site_names(self, "deterministic")

        def compute(row: SiteValues) -> SiteValues:
            draw = {name: row[name] for name in latents}
            checked = SizeCheck(model, shapes_of(draw), fitted=draw)
            given = handlers.substitute(handlers.seed(checked, row[_MODEL_KEY]), draw)
            trace = trace_until(given, call, None)
            return {name: trace[name]["value"] for name in names if name in trace}

        return latents | self._map_draws(compute, latents | {_MODEL_KEY: keys})

    def _finish_draws(self, values: SiteValues, params: Params) -> SiteValues:
        if _unconstrained.get():
            return values
        return self._add_deterministics(self._constrain_draws(values, params), params)

    def _constrain_draw(
        self,
        model: Model,
        values: SiteValues,
        preferred: SiteValues | None = None,
        shared: Collection[str] = (),
    ) -> dict[str, tuple[jax.Array, jax.Array]]:
        """Return each dependent latent of one draw, with the log determinant of its transform."""
        given = {name: x for name, x in values.items() if name not in self._dependent}
        unconstrained = {name: values[name] for name in self._dependent}
        constrain = ConstrainLatents(handlers.substitute(model, given), unconstrained, preferred)
        trace = trace_until(constrain, first_call(self), self._dependent, shared)
        return {name: constrain.result(trace[name]) for name in self._dependent}

    def _constrain_draws(
        self, values: SiteValues, params: Params, preferred: SiteValues | None = None
    ) -> SiteValues:
        """Return the draws with their dependent latents constrained."""
        if self._is_part:
            self._require_list()
        model = self._fitted_model(params)

        def constrain(draw: SiteValues) -> SiteValues:
            constrained = self._constrain_draw(model, draw, preferred)
            return {name: value for name, (value, _) in constrained.items()}

        return values | self._map_draws(constrain, values)

    def _add_deterministics(self, latents: SiteValues, params: Params) -> SiteValues:
        """Return the draws with the deterministic sites that stock would return."""
        names = _site_names(self, "deterministic")
        if not names or isinstance(self, AutoGuideList):
            return latents
        model = self._fitted_model(params)

        def compute(draw: SiteValues) -> SiteValues:
            trace = trace_until(handlers.substitute(model, draw), first_call(self), None)
            return {name: trace[name]["value"] for name in names if name in trace}

        return latents | self._map_draws(compute, latents)

    def _fitted_model(self, params: Params) -> Model:
        """Return the model with its fitted params, and with no latent subsampled."""
        sites = self.prototype_trace
        plates = {f.name for s in sites.values() if is_latent(s) for f in s["cond_indep_stack"]}
        fitted = handlers.substitute(self.model, self._model_params(params))
        return DisableSubsampling(fitted, plates)

    def _batch_shape(self, draws: SiteValues) -> tuple[int, ...]:
        name = next(iter(self._dependent or draws))
        axes = jnp.ndim(draws[name]) - jnp.ndim(self.prototype_trace[name]["value"])
        return jnp.shape(draws[name])[:axes]

    def _map_draws(
        self, function: Callable[[SiteValues], SiteValues], draws: SiteValues
    ) -> SiteValues:
        if not (axes := len(shape := self._batch_shape(draws))):
            return function(draws)
        flat = {n: jnp.reshape(x, (math.prod(shape), *x.shape[axes:])) for n, x in draws.items()}
        return {n: x.reshape(shape + x.shape[1:]) for n, x in jax.lax.map(function, flat).items()}

    def _estimate_quantiles(self, params: Params, quantiles: Probabilities) -> SiteValues:
        """Estimate from draws the quantiles of latents with random parents. No formula exists."""
        sites, points = self.prototype_trace, _point_estimates(self)
        random = {name for name, site in sites.items() if is_latent(site) and name not in points}
        if not (names := [name for name, parents in self._parents.items() if parents & random]):
            return {}

        def sample(key: PRNGKey, shape: tuple[int, ...]) -> SiteValues:
            draws = self._unconstrained_draws(key, params, first_call(self), shape)
            latents = self._constrain_draws(draws, params)
            return {name: latents[name] for name in names}

        def estimate(draws: Array) -> jax.Array:
            numpy = jnp if isinstance(draws, jax.core.Tracer) else np
            return jnp.asarray(numpy.quantile(draws, numpy.asarray(quantiles), axis=0), draws.dtype)

        draws = draw_in_batches(self, sample, jax.random.key(0), (_QUANTILE_DRAWS,), params)
        return {name: estimate(draws[name]) for name in names}


def follows_supports(guide: AutoGuide) -> bool:
    """Return whether a guide has been analysed, and follows any dependent support that it has."""
    return isinstance(guide, FollowsSupports) and guide._supports is not None


def upgrade_guide(guide: AutoGuide) -> None:
    """Make any automatic guide follow its supports from its next call on.

    The user holds this very object, and will ask it for draws. So its class is changed in place.
    """
    if not isinstance(guide, FollowsSupports):
        guide.__class__ = _following_class(guide.__class__)
    if guide._supports is None:
        guide._is_examined = False


def correct_draws(guide: AutoGuide) -> None:
    """Upgrade a guide that is set up, if stock's `sample_posterior` would give it wrong draws."""
    if isinstance(guide, FollowsSupports) or not _upstream.is_guide_set_up(guide):
        return
    is_known = isinstance(guide, _KNOWN_FAMILIES)
    if (is_known and _has_params_and_deterministics(guide)) or _has_correlated_parts(guide):
        upgrade_guide(guide)
        guide._has_dependent_latents()


def _site_names(guide: AutoGuide, kind: str) -> list[str]:
    return [name for name, site in (guide.prototype_trace or {}).items() if site["type"] == kind]


def _has_correlated_parts(guide: AutoGuide) -> bool:
    """Return whether stock's draws would be correlated: its list gives every part the same key."""
    return sum(not isinstance(leaf, AutoDelta) for leaf in _leaf_guides(guide)) > 1


def _part_sampler(part: AutoGuide) -> Callable[..., SiteValues]:
    if isinstance(part, AutoGuideList):
        correct_draws(part)
    return part.sample_posterior


def _has_params_and_deterministics(guide: AutoGuide) -> bool:
    """Any param counts, constrained or not: NumPyro 0.21 drops the constraints from the trace."""
    return bool(_site_names(guide, "param") and _site_names(guide, "deterministic"))


@stable
def _constrain_latents(
    stock: Callable[[SiteValues], SiteValues], params: Collection[str], values: SiteValues
) -> SiteValues:
    """Constrain one draw by `stock`, passing the fitted params in `values` to the model as is."""
    with handlers.substitute(data={name: x for name, x in values.items() if name in params}):
        return stock({name: x for name, x in values.items() if name not in params})


@functools.cache
def _following_class(cls: type) -> type:
    """Return a subclass of the same name that mixes in `FollowsSupports`.

    The methods of a user's subclass stay in front of the mixin, and so get corrected results.
    """

    def reduce(guide: AutoGuide, protocol: int) -> tuple[object, ...]:
        return new_following_guide, (cls,), guide.__getstate__()

    stock = next(base for base in cls.__mro__ if base.__module__ == AutoGuide.__module__)
    bases = (FollowsSupports, cls) if cls is stock else (cls, _following_class(stock))
    return type(cls.__name__, bases, {"__module__": cls.__module__, "__reduce_ex__": reduce})


@stable
def new_following_guide(cls: type) -> AutoGuide:
    """Create an empty upgraded guide for `pickle`, which cannot find its class by name."""
    return object.__new__(_following_class(cls))


def _set_up_parts(guide: AutoGuideList, call: Arguments) -> None:
    for part in guide:
        if isinstance(part, AutoGuide):
            _upstream.set_up_guide(part, *call)
        if isinstance(part, AutoGuideList):
            _set_up_parts(part, call)


def _is_set_up(part: object) -> bool:
    return not isinstance(part, AutoGuide) or part.prototype_trace is not None


def _leaf_guides(guide: object) -> list[object]:
    if not isinstance(guide, AutoGuideList):
        return [guide]
    return [leaf for part in guide for leaf in _leaf_guides(part)]


def _point_estimates(guide: object) -> set[str]:
    deltas = (leaf for leaf in _leaf_guides(guide) if isinstance(leaf, AutoDelta))
    return {name for delta in deltas for name in fitted_latents(delta)}


def _require_followable(guide: AutoGuide, dependent: Parents) -> None:
    """Raise if a guide, or a part of a list, cannot follow the parents of a latent that it fits."""
    sites = guide.prototype_trace
    for leaf in _leaf_guides(guide):
        is_known = isinstance(leaf, _KNOWN_FAMILIES)
        if leaf is not guide:
            # Laplace's Hessian is that of its own model, to which the other parts are constants.
            is_known &= not isinstance(leaf, AutoLaplaceApproximation)
            is_known &= type(leaf).__call__.__module__ in (AutoGuide.__module__, __name__)
        for name in filter(dependent.__contains__, fitted_latents(leaf)):
            own = {frame.name for frame in sites[name]["cond_indep_stack"]}
            own |= {n for n, site in sites.items() if site["type"] in ("sample", "param")}
            if missed := dependent[name] - (own if is_known else set()):
                raise cannot_follow_error(name, missed)


def _unconstrain(guide: AutoGuide, dependent: Collection[str], is_part: bool) -> None:
    """Edit a guide's first trace so that NumPyro treats the dependent latents as real."""
    if not (names := [name for name in fitted_latents(guide) if name in dependent]):
        return
    if is_part:
        upgrade_guide(guide)
    sites = guide.prototype_trace.copy()
    if isinstance(guide, AutoGuideList):
        for part in guide:
            _unconstrain(part, dependent, is_part=True)
    else:
        new = [name for name in names if name not in guide._dependent]
        if isinstance(guide, AutoDelta):
            _upstream.set_init_locs(guide, {n: _first_value(sites, n) for n in new})
        sites.update({name: _as_real(sites[name]) for name in new})
        maps = {n: biject_to(site["fn"].support) for n, site in sites.items() if is_latent(site)}
        _upstream.set_guide_postprocess_fn(guide, functools.partial(transform_fn, maps))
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
    """Return a latent's first unconstrained value, repeated to fill subsampled plates."""
    site = _as_real(sites[name])
    value = site["value"]
    for frame in site["cond_indep_stack"]:
        if frame.name in sites and (size := sites[frame.name]["args"][0]) != frame.size:
            value = periodic_repeat(value, size, frame.dim - site["fn"].event_dim)
    return value


def require_followed_supports(guide: object) -> None:
    """Raise if an automatic guide fixes a dependent support at its first value.

    Upgrading the guide here would hide that its params may come from a fit that was wrong too.
    """
    is_stock = isinstance(guide, AutoGuide) and not follows_supports(guide)
    if is_stock and (fixed := find_parents(guide)):
        raise ValueError(
            f"The support of {format_names(fixed)} depends on other sites, and this automatic "
            "guide fixes it at its first value, so its draws would be wrong. Fit the guide with "
            "LowMemSVI. If the params come from such a fit, call LowMemSVI.init with a new one."
        )
