"""Stock's prediction of one draw, and the random keys that it would give each draw."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.autoguide import AutoContinuous
from numpyro.primitives import Messenger

from .. import _upstream
from .._chunked.chunking import Chunking
from .._collect.collect_fields import Rule, Selection, leaves_of, select
from .._job.job import Job
from .._map.function import DrawFunction, Row, Rows, Samples, input_name
from .._map.mapper import CompiledBatch, Mapper
from .._map.validation import RequireLatents, SizeCheck, shapes_of
from .._runtime.devices import without_keys
from .._runtime.messages import listing, suggest
from .._runtime.types import Arguments, Model, ModelTrace, PRNGKey, PyTree, Shape, SiteMessage
from .._tracing.compile import ProgramCache
from .._tracing.model_trace import deterministic_values, distribution_of, trace_given


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneDraw:
    """The guide's and the model's part of a prediction. Each takes the integers of a key."""

    model: Model
    guide: Model | None
    params: PyTree
    many_params: bool
    """Whether `params` has a batch axis, which each draw then has too."""
    return_sites: Sequence[str] | None
    infer_discrete: bool
    exclude_deterministic: bool
    call: Arguments

    @property
    def first_params(self) -> PyTree:
        return jax.tree.map(lambda x: x[0], self.params) if self.many_params else self.params

    def guarded(
        self, samples: Samples, redraw: Collection[str], defers: bool = False
    ) -> tuple[RequireLatents, Model | None]:
        """Return the model and the guide, wrapped so that they refuse values that do not fit."""
        guard = RequireLatents(
            self.model,
            samples,
            redraw,
            params=self.params,
            deterministic=not self.exclude_deterministic,
            defers=defers,
        )
        guide = self.guide
        # What is redrawn may have params of any size, and a low-rank factor may have any rank.
        if guide is not None and not redraw and not isinstance(guide, AutoContinuous):
            guide = SizeCheck(guide, shapes_of(self.params), fitted=self.params)
        return guard, None if guide is None else guard.sizes.fed_by(guide)

    def keys(self, rng_key: PRNGKey, count: int) -> dict[str, np.ndarray]:
        """Split the key once for all the draws, as stock does, so batches can slice the result."""

        def per_draw(key: PRNGKey) -> Any:
            return without_keys(jax.random.split(key, count) if count > 1 else key[None])

        def split(key: PRNGKey) -> dict[str, Any]:
            keys = {}
            if self.guide is not None:
                key, guide_key = jax.random.split(key)
                keys["guide"] = per_draw(guide_key)
            if self.infer_discrete:
                key = jax.random.split(key)[0]
            return {**keys, "model": per_draw(key)}

        with jax.ensure_compile_time_eval():  # a call is sized inside a trace
            if not self.many_params:
                return jax.device_get(split(rng_key))
            sets = len(jax.tree.leaves(self.params)[0])
            return jax.device_get(jax.vmap(split, out_axes=1)(jax.random.split(rng_key, sets)))

    def from_guide(self, key: PRNGKey) -> dict[str, Any]:
        def one(key: PRNGKey, params: PyTree) -> dict[str, Any]:
            guide = handlers.substitute(self.guide, params)
            return self._predict(key, guide, {}, return_sites="")

        return (jax.vmap(one) if self.many_params else one)(key, self.params)

    def from_model(self, key: PRNGKey, latents: Mapping[str, Any]) -> dict[str, Any]:
        def one(key: PRNGKey, latents: Mapping[str, Any]) -> dict[str, Any]:
            model = handlers.substitute(self.model, self.params)
            if self.infer_discrete:
                return self._infer_discrete(key, model, latents)
            return self._predict(key, model, latents, self.return_sites)

        return (jax.vmap(one) if self.many_params else one)(key, latents)

    def _predict(
        self, key: PRNGKey, model: Model, latents: Any, return_sites: Any
    ) -> dict[str, Any]:
        # With no batch axes, stock does not split the key.
        return _upstream.predict(
            key,
            model,
            latents,
            (),
            return_sites=return_sites,
            parallel=False,
            exclude_deterministic=self.exclude_deterministic,
            model_args=self.call.args,
            model_kwargs=self.call.kwargs,
        )

    def _infer_discrete(
        self, key: PRNGKey, model: Model, latents: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Here stock splits the key before it maps, so it cannot be called on one draw."""
        from numpyro.contrib.funsor import config_enumerate

        model = handlers.mask(model, mask=True)
        known = handlers.seed(handlers.condition(model, latents), 0)
        sites = handlers.trace(known).get_trace(*self.call.args, **self.call.kwargs)
        kinds = {name: site["type"] for name, site in sites.items()}
        if self.exclude_deterministic:
            given = {name: x for name, x in latents.items() if kinds.get(name) != "deterministic"}
        else:
            given = dict(latents)
        values = _upstream.sample_discrete(
            config_enumerate(handlers.substitute(model, given)),
            sites,
            key,
            self.call.args,
            self.call.kwargs,
        )
        wanted: Collection[str] | None = self.return_sites
        if wanted is None:
            unknown = (name for name in kinds if kinds[name] == "sample" and name not in latents)
            wanted = {*unknown, *(name for name in kinds if kinds[name] == "deterministic")}
        return {name: value for name, value in values.items() if name in wanted}


_MODEL_KEY, _GUIDE_KEY = "the model's keys", "the guide's keys"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """Everything that decides the predictions. An executor's workers are sent this."""

    draw: OneDraw
    samples: Samples
    rng_key: PRNGKey
    redraw: tuple[str, ...]
    rules: tuple[Rule, ...]
    group: str
    vectorize: bool
    chunking: Chunking

    def trace(self, is_checked: bool = False) -> "TracedPrediction":
        """With `is_checked`, another process has already objected to missing latents."""
        samples = self.samples
        guard, guide = self.draw.guarded(samples, self.redraw, is_checked or samples.count > 1)
        draw = dataclasses.replace(self.draw, model=guard, guide=guide)
        keys = draw.keys(self.rng_key, samples.count)
        rows = samples.rows() | {f"the {whose}'s keys": Rows(x, 1) for whose, x in keys.items()}
        shapes = {name: source.row for name, source in rows.items()}

        def from_guide(row: Row) -> dict[str, Any]:
            return draw.from_guide(row[_GUIDE_KEY])

        def from_model(row: Row, guided: dict[str, Any] | None = None) -> dict[str, Any]:
            latents = samples.of_row(row) if guided is None else guided
            return draw.from_model(row[_MODEL_KEY], latents)

        if samples.count == 1:
            # Stock runs a lone draw eagerly, so it may use Python that cannot be traced.
            row = {
                name: jax.device_put(source.read(0, 1, 1, 0)[0]) for name, source in rows.items()
            }
            lone = self.chunking.first_call(
                lambda: from_model(row, None if draw.guide is None else from_guide(row)),
                None,
                draw.call,
                draw,
            )
            lone = jax.tree.map(jax.numpy.asarray, lone)
            function = DrawFunction.of(lambda _: lone, {})
        elif draw.guide is None:
            function = DrawFunction.of(from_model, shapes)
        else:
            function = DrawFunction.of(from_guide, shapes).then(from_model, shapes)
        self._check_names(guard.sites)
        selection = select(function.shapes, leaves_of(function.shapes, self.group), self.rules)
        if guard.lacking and not is_checked:
            paths = [path for path, _ in jax.tree.leaves_with_path(function.shapes)]
            self._require_unneeded(guard, shapes, {paths[leaf][0].key for leaf in selection.kept})
        return TracedPrediction(self, selection, function.only(selection.kept), rows, guard.sites)

    def _require_unneeded(
        self, guard: RequireLatents, row: dict[str, Shape], kept: set[str]
    ) -> None:
        """Raise if a site that is kept depends on a latent that its run left out."""
        inputs = {name: input_name(name) for name in guard.lacking}
        values = {label: guard.sites[name]["value"] for name, label in inputs.items()}
        row = row | {label: jax.ShapeDtypeStruct(x.shape, x.dtype) for label, x in values.items()}

        def with_them_given(row: Row) -> dict[str, Any]:
            latents = self.samples.of_row(row) | {name: row[at] for name, at in inputs.items()}
            results = self.draw.from_model(row[_MODEL_KEY], latents)
            return {name: value for name, value in results.items() if name in kept}

        needed = DrawFunction.of(with_them_given, row)
        read = needed.only(range(len(needed.results))).inputs
        for name, refusal in guard.lacking.items():
            if name in kept or inputs[name] in read:
                raise refusal

    def _check_names(self, sites: ModelTrace) -> None:
        named = {"return_sites": self.draw.return_sites or (), "redraw": self.redraw}
        for argument, names in named.items():
            for name in names:
                if name not in sites:
                    raise ValueError(
                        f"The model has no site {name!r}, which {argument} asks for. "
                        f"{suggest(str(name), sites)}"
                    )


@dataclasses.dataclass(frozen=True)
class TracedPrediction:
    """A prediction as a function of one draw, cut down to what is kept."""

    asked: Prediction
    selection: Selection
    function: DrawFunction
    rows: dict[str, Rows]
    sites: ModelTrace

    def mapper(self, job: Job, cache: ProgramCache[CompiledBatch]) -> Mapper:
        return Mapper(
            self.function.in_chunks(self.asked.chunking),
            self.rows,
            budget=job.budget,
            cache=cache,
            device=job.device,
            vectorize=self.asked.vectorize,
        )


# NumPyro's reparameterisers turn a site into a deterministic one, of a latent with such a name.
_ENDINGS = ("_decentered", "_base", "_normal")


class Withholding(Messenger):
    """A guide whose values for some sites do not reach the model, as they have other names."""

    def __init__(self, fn: Model, names: Collection[str]) -> None:
        super().__init__(fn)
        self._names = names

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self._names:
            msg["name"] = f"the guide's {msg['name']}"


def without(samples: Samples, names: Collection[str]) -> Samples:
    arrays = {name: draws for name, draws in samples.arrays.items() if name not in names}
    return dataclasses.replace(samples, arrays=arrays)


def sites_below(
    names: Collection[str], model: Model, samples: Samples, call: Arguments
) -> list[str]:
    """The deterministic sites whose values depend on these latents, which `samples` lacks."""

    def redrawn(draw: dict[str, Any]) -> dict[str, Any]:
        sites = trace_given(model, draw, call).items()
        return {n: site["value"] for n, site in sites if n in names and site["type"] == "sample"}

    shapes = samples.trace(redrawn).shapes
    row = {name: rows.row for name, rows in samples.rows().items()}
    function = DrawFunction.of(
        lambda row: deterministic_values(
            model, samples.of_row(row) | {name: row[input_name(name)] for name in shapes}, call
        ),
        row | {input_name(name): shape for name, shape in shapes.items()},
    )
    inputs = set(map(input_name, shapes))
    return [name for name in function.shapes if inputs & set(function.only_site(name).inputs)]


def latents_to_redraw(
    names: Collection[str], model: Model, samples: Samples, call: Arguments
) -> tuple[str, ...]:
    """Return `names`, and the latents that a reparameteriser has put in the place of any of them.

    Raise for another deterministic site that would still follow the posterior.
    """
    outline = _Outline(model)
    if samples.count == 1:  # stock runs it eagerly, so it may use Python that cannot be traced
        outline.take(call)
    else:
        jax.eval_shape(lambda: outline.take(call))
    found = list(names)
    for name in found:  # it grows, since a reparameteriser's latent may be reparameterised too
        if outline.kinds.get(name) == "deterministic":
            found += [name + end for end in _ENDINGS if name + end in outline.reparameterising]
    if computed := [name for name in names if outline.kinds.get(name) == "deterministic"]:
        below = sites_below(found, outline.model, without(samples, samples.arrays), call)
        if stale := [name for name in computed if name not in below]:
            raise ValueError(
                f"redraw names {listing(stale)}, which is a deterministic site, so it would still "
                "follow the posterior. Name the latents that it is computed from, and that are to "
                "be drawn from their prior."
            )
    return tuple(dict.fromkeys(found))


class _Outline:
    """A model's sites, found without the draws, which may not fit, and without drawing."""

    def __init__(self, model: Model) -> None:
        self.model = handlers.substitute(model, substitute_fn=self._feasible)
        self.kinds: dict[str, str] = {}
        self.reparameterising: set[str] = set()
        """The sites that a `reparam` handler may have made."""

    def take(self, call: Arguments) -> None:
        with handlers.block():
            sites = trace_given(self.model, {}, call)
        self.kinds = {name: site["type"] for name, site in sites.items()}

    def _feasible(self, site: SiteMessage) -> Any:
        if _is_reparameterising(site["name"]):
            self.reparameterising.add(site["name"])
        if site["type"] != "sample" or site["value"] is not None:
            return None
        try:
            support = site["fn"].support
            dtype = int if support.is_discrete else float
            value = support.feasible_like(jnp.zeros(distribution_of(site).shape(), dtype))
        except (AttributeError, NotImplementedError):
            return None
        return jnp.asarray(value, dtype)


def _is_reparameterising(name: str) -> bool:
    """The name alone does not tell: in `mu = mu_base + effect`, "mu_base" is the user's own."""
    configs = (h.config for h in _upstream.active_handlers() if isinstance(h, handlers.reparam))
    return any(
        callable(config)
        or any(name.endswith(key + end) for key in config or () for end in _ENDINGS)
        for config in configs
    )
