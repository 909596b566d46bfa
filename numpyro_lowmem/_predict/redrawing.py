"""Drawing latents afresh from their prior, though a run or a guide has values for them."""

import dataclasses
from collections.abc import Collection
from typing import Any

from numpyro.primitives import Messenger

from .._map.function import DrawFunction
from .._map.samples import Samples, input_name
from .._runtime.messages import warn
from .._runtime.types import Arguments, Model, ModelTrace
from .._tracing.models import deterministic_values, trace_given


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


def warn_if_not_redrawn(
    names: Collection[str], sites: ModelTrace, model: Model, samples: Samples, call: Arguments
) -> None:
    """A reparameterised site keeps its name as a deterministic one, so this slip is easy."""
    if not (computed := [name for name in names if sites[name]["type"] == "deterministic"]):
        return
    below = sites_below(names, model, samples, call)
    for name in computed:
        if name not in below:
            warn(
                f"redraw names {name!r}, which is a deterministic site, so it still follows the "
                "posterior of its latents. Name the latent that it is computed from, such as "
                f"'{name}_decentered' under LocScaleReparam."
            )
