"""One call of a `BatchedPredictive`, traced into the stages that compute it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .._collect.rules import Rule
from .._collect.selection import Selection, leaves_of, select
from .._runtime.messages import suggest
from .draw import OneDraw
from .mapper import Mapper, Stage
from .rows import Rows
from .samples import Guard, Samples
from .tracing import Traced


@dataclasses.dataclass(frozen=True)
class Request:
    """Everything that decides the predictions. An executor's workers are sent this."""

    draw: OneDraw
    samples: Samples
    rng_key: Any
    redraw: tuple[str, ...]
    rules: tuple[Rule, ...]
    group: str
    vectorize: bool

    def trace(self, is_checked: bool = False) -> "Plan":
        """With `is_checked`, another process has already objected to missing latents."""
        samples = self.samples
        guard = Guard(self.draw.model, samples, self.redraw, objects=not is_checked)
        draw = dataclasses.replace(self.draw, model=guard)
        keys = draw.keys(self.rng_key, samples.count)

        def make_rows() -> dict[Any, Rows]:
            return samples.rows() | {("key", name): Rows(v, 1) for name, v in keys.items()}

        rows = make_rows()
        shapes = {name: source.row for name, source in rows.items()}

        def from_model(row: dict[Any, Any]) -> dict[str, Any]:
            latents = guided.result("guide", row) if guided else samples.of_row(row)
            return draw.from_model(row["key", "model"], latents)

        def single() -> dict[str, Any]:
            row = {name: jax.device_put(r.read(0, 1, 1, 0)[0]) for name, r in rows.items()}
            latents = draw.from_guide(row["key", "guide"]) if draw.guide else samples.of_row(row)
            return jax.tree.map(jax.numpy.asarray, draw.from_model(row["key", "model"], latents))

        guided = None
        if samples.count == 1:
            # Stock runs a lone draw eagerly, so it may use Python that cannot be traced.
            lone = single()
            traced = Traced.of(lambda row: lone, {})
        else:
            if draw.guide is not None:
                guided = Traced.of(lambda row: draw.from_guide(row["key", "guide"]), shapes)
                shapes |= guided.rows("guide")
            traced = Traced.of(from_model, shapes)
        self._check_names(guard)
        selection = select(traced.shapes, leaves_of(traced.shapes, self.group), self.rules)
        stages = [traced.stage("model", {("model", index) for index in selection.kept})]
        if guided is not None:
            stages.insert(0, guided.stage("guide", stages[0].inputs))
        return Plan(selection, stages, make_rows, self.vectorize, guard)

    def _check_names(self, guard: Guard) -> None:
        named = {"return_sites": self.draw.return_sites or (), "redraw": self.redraw}
        for argument, names in named.items():
            for name in names:
                if name not in guard.sites:
                    raise ValueError(
                        f"The model has no site {name!r}, which {argument} asks for. "
                        f"{suggest(str(name), guard.sites)}"
                    )


@dataclasses.dataclass(frozen=True)
class Plan:
    """A request that has been traced."""

    selection: Selection
    stages: list[Stage]
    make_rows: Callable[[], dict[Any, Rows]]
    vectorize: bool
    guard: Guard

    def mapper(self, budget: int, device: Any, executables: dict[Any, Any]) -> Mapper:
        return Mapper(
            self.stages,
            self.make_rows(),
            vectorize=self.vectorize,
            budget=budget,
            device=device,
            executables=executables,
        )
