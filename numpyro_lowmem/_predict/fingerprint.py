"""The description of a prediction for its fingerprint. The labels here are stored data."""

from collections.abc import Mapping

from numpyro import handlers

from .._fingerprint import v1
from .._fingerprint.compare import describe_data
from .._fingerprint.functions import ModelInputs, model_function
from .._fingerprint.numeric import SCALES
from .._fingerprint.spec import RunSpec, UserStep
from .._map.function import Rows, describe_draws, hash_source, input_name
from .._runtime.types import Device, Json, PyTree
from .._tracing.hashing import describe
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import is_unchunked
from .draw import TracedPrediction


def run_spec(traced: TracedPrediction, device: Device | None, info: Json | None) -> RunSpec:
    """Describe a prediction. A worker passes no `info`, and skips the draws that it was sent."""
    prediction, draw = traced.prediction, traced.prediction.draw
    params = draw.first_params
    named = {"the model": (draw.model, _PosteriorInputs(traced)), "the guide": (draw.guide, None)}
    functions = [
        model_function(name, handlers.substitute(model, params), draw.call, given, draws=True)[0]
        for name, (model, given) in named.items()
        if model is not None
    ]
    settings = {
        **describe(prediction.rng_key, "the key"),
        **describe(draw.params, "params"),
        "the guide": "absent" if draw.guide is None else "given",
        "infer_discrete": str(draw.infer_discrete),
        "exclude_deterministic": str(draw.exclude_deterministic),
    }
    is_our_guide = any(function.is_ours for function in functions)

    def stage(number: int) -> Traced:
        current = prediction.trace(is_checked=True) if is_unchunked() else traced
        return current.function.stages[number]

    steps = {"the prediction": UserStep(trace=lambda: stage(-1))}
    if len(traced.function.stages) > 1:
        steps["the guide's draw"] = UserStep(trace=lambda: stage(-2), is_ours=is_our_guide)
    return RunSpec(
        kind="prediction",
        device=device,
        settings=settings | ({} if info is None else _describe_inputs(traced, with_sites=True)),
        call=draw.call,
        data=describe_data(draw.call, draw.model, draw.guide),
        functions=functions,
        # Stock computes a lone draw eagerly, so all that its function holds is the result.
        steps=steps if prediction.samples.count > 1 else {},
        enumerates=draw.infer_discrete,
        only_in_steps=[
            "how a distribution of your own draws",
            "the random key that each site gets",
        ],
        chunking=prediction.chunking,
        info=info or {},
        v1_fingerprint=lambda: _v1_fingerprint(traced),
    )


class _PosteriorInputs(ModelInputs):
    """The posterior's draws, a few of which serve as the points of the numeric check."""

    def __init__(self, traced: TracedPrediction) -> None:
        samples, needed = traced.prediction.samples, set(traced.function.inputs)
        is_lone = samples.count == 1  # its function holds the result, and reads nothing
        self._rows: dict[str, Rows] = {
            name: traced.rows[input_name(name)]
            for name in samples.arrays
            if (is_lone or input_name(name) in needed) and name in traced.sites
        }
        self._count = samples.count
        self.known = (
            frozenset(samples.arrays) if traced.prediction.draw.guide is None else frozenset()
        )

    def at(self, point: int) -> dict[str, PyTree]:
        row = point * self._count // len(SCALES)
        return {repr(name): rows.read_one(row) for name, rows in self._rows.items()}

    def substituted(self, point: Mapping[str, PyTree], held: PyTree) -> dict[str, PyTree]:
        return {name: point[repr(name)] for name in self._rows}


def _describe_inputs(traced: TracedPrediction, with_sites: bool) -> dict[str, str]:
    """Identify the draws of each site that the prediction reads."""
    samples, described = traced.prediction.samples, {}
    is_lone = with_sites and samples.count == 1
    for name, draws in samples.arrays.items():
        if (label := input_name(name)) not in traced.function.inputs and not is_lone:
            continue
        source = traced.rows[label].source
        described[label] = describe_draws(draws, source, samples.count, with_sites)
    return described


def _v1_fingerprint(traced: TracedPrediction) -> Json:
    """Return the fingerprint that release 0.1.0 would have taken."""
    prediction, (args, kwargs) = traced.prediction, traced.prediction.draw.call
    call = {
        "key": prediction.rng_key,
        "args": args,
        "kwargs": kwargs,
        "params": prediction.draw.params,
    }
    settings = describe(call, "the call's ") | _describe_inputs(traced, with_sites=False)
    if keys := [name for name in traced.function.inputs if name.endswith("'s keys")]:
        settings["the key of each draw"] = hash_source(traced.rows[keys[-1]].source)
    return {"settings": settings, "program": v1.program_digests(traced.function.stages)}
