"""Comparing a call with what a manifest says of a stored one, whichever release wrote it."""

import contextlib
from collections.abc import Iterator

from .._chunked.steps import INFO_KEYS, Chunking
from .._runtime.devices import uses_x64
from .._runtime.types import Arguments, Json, Model
from .._store.errors import StoreError, damaged
from .._store.location import Location
from .._tracing.digests import closed_over, describe
from .._tracing.models import trace_at_fixed_point
from .._version import __version__
from . import released
from .fingerprint import VERSION, Fingerprint
from .sites import model_function
from .subject import Subject
from .verdict import Verdict

_MAKERS = {
    "mcmc": "LowMemMCMC",
    "prediction": "BatchedPredictive",
    "svi": "LowMemSVI.fit",
    "map": "Run.map",
}
# A copy keeps the fingerprint of its run, to recognise the model by. It cannot be resumed.
_SAMPLED = ("mcmc", "copy")


def recognise(location: Location, info: Json, subject: Subject) -> Verdict:
    """Whether the table with this `info` was made by the same call."""
    if info.get("kind") != subject.kind:
        return Verdict(faults=[f"it was not made by {_MAKERS[subject.kind]}"])
    if (stored := stored_fingerprint(location, info)) is None:
        now = subject.released()
        with _reading(location):
            return released.compare_released(info["fingerprint"], now)
    taken = Fingerprint.take(subject, stored)
    with _reading(location):
        verdict = stored.compare(taken)
        if subject.chunking.differs_from_stored:
            sizes = " and ".join(map(str, sorted(set(subject.chunking.stored.values()))))
            verdict.faults.insert(0, f"the chunks' size was {sizes} and is {subject.chunking.size}")
        return verdict


def recognise_model(location: Location, info: Json, model: Model, call: Arguments) -> Verdict:
    """Whether a model and its data are those of the run with this `info`."""
    if info.get("kind") == "copy" and "fingerprint" not in info:
        raise ValueError(
            f"{location} was saved from draws that had no record of their model, such as draws in "
            "memory. Leave out model=."
        )
    if info.get("kind") not in _SAMPLED:
        raise ValueError(f"{location} was not sampled from a model. Leave out model=.")
    # Sites are rebuilt in the run's own precision.
    if str(info.get("fingerprint", {}).get("settings", {}).get("x64")) != str(uses_x64()):
        raise ValueError(
            f"The run at {location} was made with another setting of x64. Set it as it was, with "
            "numpyro.enable_x64, before giving the model."
        )
    stored = stored_fingerprint(location, info)
    if stored is None:
        with _reading(location):
            was = dict(info["fingerprint"]["model"])
        if was.get("sites"):  # if the arguments do not fit the model, its own error says so best
            trace_at_fixed_point(model, call)
        with _reading(location):
            return Verdict(faults=released.model_differences(was, model, call))
    if "the model" not in stored.functions:
        raise ValueError(f"{location} was sampled from a potential_fn. Leave out model=.")
    function, trace = model_function(
        "the model", Chunking.of(model, info=info).wrapped(model), call
    )
    if not trace and stored.functions["the model"].sites:
        trace_at_fixed_point(model, call)
    data = closed_over_data(model)
    subject = Subject(
        kind="mcmc", device=None, settings={}, call=call, functions=[function], data=data
    )
    taken = Fingerprint.take(subject, stored)
    with _reading(location):
        return stored.compare(taken, partly=True)


def stored_fingerprint(location: Location, info: Json) -> Fingerprint | None:
    """The fingerprint in a manifest, or `None` for one of release 0.1.0."""
    with _reading(location):
        fingerprint = info["fingerprint"]
        if released.is_released(fingerprint):
            return None
        if fingerprint["version"] > VERSION:
            raise StoreError(
                f"{location} was begun by a later release than numpyro-lowmem {__version__}, which "
                "can read it but cannot recognise its model. Upgrade numpyro-lowmem."
            )
        stored = Fingerprint.from_json(fingerprint)
        stored.compare(stored)  # whatever is malformed fails here
        return stored


def stored_arguments(info: Json) -> list[str] | None:
    """Digests of the arrays that a stored run's model was given."""
    fingerprint = info.get("fingerprint", {}) if info.get("kind") in _SAMPLED else {}
    return fingerprint.get("arguments", fingerprint.get("model", {}).get("data"))


def predicted_from(info: Json) -> list[str] | None:
    """Digests of the arrays that a stored prediction's model was given."""
    is_prediction = info.get("kind") == "prediction"
    return (info.get("fingerprint", {}) if is_prediction else info).get("arguments")


def info_for_copy(info: Json) -> Json:
    """What a copy of some of a table's draws keeps of its fingerprint."""
    if info.get("kind") == "loo":
        return {"kind": "loo", "loo": info["loo"]}
    if (given := predicted_from(info)) is not None:
        return {"kind": "copy", "arguments": given}
    has_model = info.get("kind") in _SAMPLED and "fingerprint" in info
    kept = {"fingerprint", *INFO_KEYS} & info.keys() if has_model else ()
    return {"kind": "copy"} | {name: info[name] for name in kept}


def described_data(call: Arguments, *functions: object) -> dict[str, str]:
    """`Subject.data` for a call of these functions."""
    return {
        **describe(call.args, "the model's args"),
        **describe(call.kwargs, "the model's kwargs"),
        **closed_over_data(*functions),
    }


def closed_over_data(*functions: object) -> dict[str, str]:
    found = (item for function in functions for item in closed_over(function).items())
    return {f"the closed-over array {name}": digest for name, digest in found}


@contextlib.contextmanager
def _reading(location: Location) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(location, f"The fingerprint in {location} cannot be read.") from error
