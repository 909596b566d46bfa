"""One call of a `BatchedPredictive`, and the function of one draw that computes it."""

import dataclasses
from typing import Any

import jax

from .._chunked.steps import Chunking
from .._collect.rules import Rule
from .._collect.selection import Selection, leaves_of, select
from .._job.job import Job
from .._map.function import DrawFunction, Row
from .._map.guard import Guard
from .._map.mapper import CompiledBatch, Mapper
from .._map.rows import Rows
from .._map.samples import Samples, input_name
from .._runtime.messages import suggest
from .._runtime.types import ModelTrace, PRNGKey, Shape
from .._tracing.compiling import ProgramCache
from .draw import OneDraw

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

    def _require_unneeded(self, guard: Guard, row: dict[str, Shape], kept: set[str]) -> None:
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
