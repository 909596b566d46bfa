"""One call of a `BatchedPredictive`, and the function of one draw that computes it."""

import dataclasses
from typing import Any

import jax
from numpyro import handlers

from .._collect.rules import Rule
from .._collect.selection import Selection, leaves_of, select
from .._job.job import Job
from .._map.function import DrawFunction, Row
from .._map.guard import Guard
from .._map.mapper import CompiledBatch, Mapper
from .._map.rows import Rows
from .._map.samples import Samples
from .._runtime.messages import suggest
from .._runtime.types import ModelTrace, PRNGKey
from .._tracing.compiling import ProgramCache
from .draw import OneDraw
from .redrawing import warn_if_not_redrawn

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

    def trace(self, is_checked: bool = False) -> "TracedPrediction":
        """With `is_checked`, another process has already objected to missing latents."""
        samples = self.samples
        guard = Guard(self.draw.model, samples, self.redraw, objects=not is_checked)
        draw = dataclasses.replace(self.draw, model=guard)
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
            lone = from_model(row, None if draw.guide is None else from_guide(row))
            lone = jax.tree.map(jax.numpy.asarray, lone)
            function = DrawFunction.of(lambda _: lone, {})
        elif draw.guide is None:
            function = DrawFunction.of(from_model, shapes)
        else:
            function = DrawFunction.of(from_guide, shapes).then(from_model, shapes)
        self._check_names(guard.sites)
        if not is_checked:
            model = handlers.substitute(self.draw.model, self.draw.first_params)
            warn_if_not_redrawn(self.redraw, guard.sites, model, samples, self.draw.call)
        selection = select(function.shapes, leaves_of(function.shapes, self.group), self.rules)
        return TracedPrediction(self, selection, function.only(selection.kept), rows, guard.sites)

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
            self.function,
            self.rows,
            budget=job.budget,
            cache=cache,
            device=job.device,
            vectorize=self.asked.vectorize,
        )
