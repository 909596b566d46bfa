"""A prediction as a function of one draw, with the random keys that stock gives each draw."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.autoguide import AutoContinuous

from .. import _upstream
from .._chunked.chunking import Chunking
from .._collect.collect_fields import Rule, Selection, name_leaves, select_fields
from .._job.job import Job
from .._map.function import DrawFunction, Row, Rows, Samples, input_name
from .._map.mapper import CompiledBatch, Mapper
from .._map.validation import RequireLatents, SizeCheck, shapes_of
from .._runtime.devices import without_keys
from .._runtime.messages import suggest
from .._runtime.types import Arguments, Model, ModelTrace, PRNGKey, PyTree, Shape
from .._tracing.compile import ProgramCache
from .._tracing.model_trace import trace_model

_MODEL_KEY, _GUIDE_KEY = "the model's keys", "the guide's keys"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrawPredictor:
    """Runs the guide and the model for one draw, as stock's `Predictive` does."""

    model: Model
    guide: Model | None
    params: PyTree
    has_batched_params: bool
    """Whether `params` has a batch axis, which each draw then has too."""
    return_sites: Sequence[str] | None
    infer_discrete: bool
    exclude_deterministic: bool
    call: Arguments

    @property
    def first_params(self) -> PyTree:
        """The params, or their first set if they are batched."""
        return jax.tree.map(lambda x: x[0], self.params) if self.has_batched_params else self.params

    def with_checks(
        self, samples: Samples, redraw: Collection[str], defer: bool = False
    ) -> tuple[RequireLatents, Model | None]:
        """Return the model and the guide, wrapped so that they refuse values that do not fit."""
        checker = RequireLatents(
            self.model,
            samples,
            redraw,
            params=self.params,
            deterministic=not self.exclude_deterministic,
            defer=defer,
        )
        guide = self.guide
        # What is redrawn may have params of any size, and a low-rank factor may have any rank.
        if guide is not None and not redraw and not isinstance(guide, AutoContinuous):
            guide = SizeCheck(guide, shapes_of(self.params), fitted=self.params)
        return checker, None if guide is None else checker.sizes.wrap_guide(guide)

    def split_keys(self, rng_key: PRNGKey, count: int) -> dict[str, np.ndarray]:
        """Return the raw key of every draw, for the model and any guide, split as stock does."""

        def per_draw(key: PRNGKey) -> jax.Array:
            return without_keys(jax.random.split(key, count) if count > 1 else key[None])

        def split(key: PRNGKey) -> dict[str, jax.Array]:
            keys = {}
            if self.guide is not None:
                key, guide_key = jax.random.split(key)
                keys["guide"] = per_draw(guide_key)
            if self.infer_discrete:
                key = jax.random.split(key)[0]
            return {**keys, "model": per_draw(key)}

        with jax.ensure_compile_time_eval():  # memory is estimated inside a trace
            if not self.has_batched_params:
                return jax.device_get(split(rng_key))
            sets = len(jax.tree.leaves(self.params)[0])
            return jax.device_get(jax.vmap(split, out_axes=1)(jax.random.split(rng_key, sets)))

    def sample_guide(self, key: PRNGKey) -> dict[str, PyTree]:
        def one(key: PRNGKey, params: PyTree) -> dict[str, PyTree]:
            guide = handlers.substitute(self.guide, params)
            return self._predict(key, guide, {}, return_sites="")

        return (jax.vmap(one) if self.has_batched_params else one)(key, self.params)

    def sample_model(self, key: PRNGKey, latents: Mapping[str, PyTree]) -> dict[str, PyTree]:
        def one(key: PRNGKey, latents: Mapping[str, PyTree]) -> dict[str, PyTree]:
            model = handlers.substitute(self.model, self.params)
            if self.infer_discrete:
                return self._infer_discrete(key, model, latents)
            return self._predict(key, model, latents, self.return_sites)

        return (jax.vmap(one) if self.has_batched_params else one)(key, latents)

    def _predict(
        self,
        key: PRNGKey,
        model: Model,
        latents: Mapping[str, PyTree],
        return_sites: Sequence[str] | None,
    ) -> dict[str, PyTree]:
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
        self, key: PRNGKey, model: Model, latents: Mapping[str, PyTree]
    ) -> dict[str, PyTree]:
        """Repeat stock's steps for one draw. Its own function splits the key before it maps."""
        from numpyro.contrib.funsor import config_enumerate

        model = handlers.mask(model, mask=True)
        known = handlers.seed(handlers.condition(model, latents), 0)
        sites = trace_model(known, self.call)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """Everything that decides the predictions. An executor's workers are sent this."""

    draw: DrawPredictor
    samples: Samples
    rng_key: PRNGKey
    redraw: tuple[str, ...]
    rules: tuple[Rule, ...]
    group: str
    vectorize: bool
    chunking: Chunking

    def trace(self, is_checked: bool = False) -> "TracedPrediction":
        """Trace and check the prediction. `is_checked` means that the client has checked it."""
        samples = self.samples
        checker, guide = self.draw.with_checks(
            samples, self.redraw, is_checked or samples.count > 1
        )
        draw = dataclasses.replace(self.draw, model=checker, guide=guide)
        keys = draw.split_keys(self.rng_key, samples.count)
        rows = samples.rows() | {f"the {whose}'s keys": Rows(x, 1) for whose, x in keys.items()}
        shapes = {name: source.row for name, source in rows.items()}

        def sample_guide(row: Row) -> dict[str, PyTree]:
            return draw.sample_guide(row[_GUIDE_KEY])

        def sample_model(row: Row, guided: dict[str, PyTree] | None = None) -> dict[str, PyTree]:
            latents = samples.by_site(row) if guided is None else guided
            return draw.sample_model(row[_MODEL_KEY], latents)

        if samples.count == 1:
            # Stock runs a lone draw eagerly, so it may use Python that cannot be traced.
            row = {name: jax.device_put(source.read_one(0)) for name, source in rows.items()}
            lone = self.chunking.first_call(
                lambda: sample_model(row, None if draw.guide is None else sample_guide(row)),
                None,
                draw.call,
                draw,
            )
            function = DrawFunction.constant(jax.tree.map(jnp.asarray, lone))
        elif draw.guide is None:
            function = DrawFunction.of(sample_model, shapes)
        else:
            function = DrawFunction.of(sample_guide, shapes).then(sample_model, shapes)
        self._check_names(checker.sites)
        selection = select_fields(
            function.shapes, name_leaves(function.shapes, self.group), self.rules
        )
        if checker.missing and not is_checked:
            paths = [path for path, _ in jax.tree.leaves_with_path(function.shapes)]
            self._require_missing_unused(
                checker, shapes, {paths[leaf][0].key for leaf in selection.kept}
            )
        return TracedPrediction(self, selection, function.only(selection.kept), rows, checker.sites)

    def _require_missing_unused(
        self, checker: RequireLatents, row: dict[str, Shape], kept: set[str]
    ) -> None:
        """Raise if a site that is kept depends on a latent that its run left out."""
        inputs = {name: input_name(name) for name in checker.missing}
        values = {label: checker.sites[name]["value"] for name, label in inputs.items()}
        row = row | {label: jax.ShapeDtypeStruct(x.shape, x.dtype) for label, x in values.items()}

        def with_missing_given(row: Row) -> dict[str, PyTree]:
            latents = self.samples.by_site(row) | {name: row[at] for name, at in inputs.items()}
            results = self.draw.sample_model(row[_MODEL_KEY], latents)
            return {name: value for name, value in results.items() if name in kept}

        needed = DrawFunction.of(with_missing_given, row)
        read = needed.only(range(len(needed.results))).inputs
        for name, refusal in checker.missing.items():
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
    """A prediction as a function of one draw, pruned to the sites that are kept."""

    prediction: Prediction
    selection: Selection
    function: DrawFunction
    rows: dict[str, Rows]
    sites: ModelTrace

    def mapper(self, job: Job, cache: ProgramCache[CompiledBatch]) -> Mapper:
        return Mapper(
            self.function.in_chunks(self.prediction.chunking),
            self.rows,
            budget=job.budget,
            cache=cache,
            device=job.device,
            vectorize=self.prediction.vectorize,
        )
