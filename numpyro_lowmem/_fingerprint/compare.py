"""`Fingerprint`: telling whether a store holds this very call. See docs/long-runs.md.

Where two calls were traced under the same conditions, the dataflow of the user's functions decides.
Where they were not, or a function calls Python, its values and gradients at a few points do, and
so does its Python code. Our own code is kept out, so that a later release may rewrite it.
"""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Self

import jax

from .._chunked.chunking import INFO_KEYS, Chunking
from .._runtime.devices import is_accelerator, uses_x64
from .._runtime.types import Arguments, Json, Model
from .._store.errors import StoreError, damaged
from .._store.location import Location
from .._tracing.hashing import (
    closed_over,
    data_digests,
    describe,
    differences,
    is_array,
    is_array_digest,
)
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import trace_at_fixed_point
from .._tracing.references import PYTHON, UserCode
from .._version import __version__
from . import numeric, v1
from .environment import environment, is_cpu, tracing_conditions
from .functions import Constants, FunctionDigest, TracedFunction, model_function, step_part
from .numeric import Sketch
from .spec import Comparison, RunSpec, UserStep

VERSION = 3
"""Release 0.1.0 wrote fingerprints without a version. `released.py` compares those."""
_WITH_OUR_CODE = 2
"""The version of release 0.2.0, whose dataflow has our kernel and our loop over chunks in it."""

_ORDER = "the order of the sites"
_START_TOLERANCE = 1e-4
_EITHER = (
    " (either the model or its data was edited, or the chunks of release 0.2.0 computed it "
    "wrongly, as they could with wide columns or the rows' positions, and then what is stored is "
    "wrong too)"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """A call as plain data. The fields that `RunSpec` has too mean what they do there."""

    settings: dict[str, str]
    objects: dict[str, str]
    data: dict[str, str]
    arguments: list[str]
    """Digests of the arrays that the model is given, however and in whatever order."""
    functions: dict[str, FunctionDigest]
    steps: dict[str, FunctionDigest]
    constants: dict[str, Sketch]
    start: dict[str, Sketch]
    tracing: dict[str, str]
    """Traces can be compared only where this is the same."""
    environment: dict[str, str]
    has_rounded: bool = False
    """Whether it took a constant for one of the stored call's that is the same up to rounding."""
    only_in_steps: list[str] = dataclasses.field(default_factory=list)
    unseen: list[str] = dataclasses.field(default_factory=list)
    version: int = VERSION
    release: str = "0.2.0"
    """That of this package, which release 0.2.0 did not store."""
    python: str = ""
    stripes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    has_our_step: bool = False

    @classmethod
    def take(cls, subject: RunSpec, stored: "Fingerprint | None" = None) -> Self:
        """With `stored`, it is only for comparing with that, and skips what is not needed."""
        order = repr([list(function.sites) for function in subject.functions])
        surroundings = {
            **environment(subject.device),
            **subject.surroundings,
            _ORDER: f"#{hashlib.sha256(order.encode()).hexdigest()[:8]}",
        }
        version = VERSION if stored is None else stored.version
        constants = _constants(subject, stored, surroundings["device"])
        with_ours = version == _WITH_OUR_CODE
        examined = {f.name: TracedFunction(f, constants, with_ours) for f in subject.functions}
        steps = {name: _as_step(step) for name, step in subject.steps.items()}
        step_parts = _step_parts(steps, examined, constants, subject.enumerates, with_ours)
        _attribute_code([*(x.part for x in examined.values()), *step_parts.values()])
        arrays = filter(is_array, jax.tree.leaves(subject.call, is_leaf=_is_argument))
        taken = cls(
            settings={
                "x64": str(uses_x64()),
                "jax_threefry_partitionable": str(jax.config.jax_threefry_partitionable),  # type: ignore[attr-defined]
                **subject.settings,
            },
            objects=dict(subject.objects),
            data=dict(subject.data),
            arguments=data_digests(subject.call),
            functions={name: examination.part for name, examination in examined.items()},
            steps=step_parts,
            constants=constants.sketches,
            start={name: numeric.sketch(tree) for name, tree in subject.start.items()},
            tracing={
                **tracing_conditions(subject.device),
                # NumPy computes at once what JAX would record.
                "the arguments' types": ", ".join(sorted({type(x).__name__ for x in arrays})),
            },
            environment=surroundings,
            has_rounded=constants.has_rounded,
            only_in_steps=list(subject.only_in_steps),
            unseen=list(subject.unseen),
            version=version,
            release=__version__,
            python=PYTHON,
            stripes=constants.stripes,
            has_our_step=any(step.is_ours for step in steps.values()),
        )
        if stored is None or stored._needs_numbers(taken):
            for examination in examined.values():
                examination.take_numbers()
        return taken

    def to_json(self) -> Json:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Raises `KeyError` or `TypeError` if that is not what `to_json` wrote."""
        fields = dict(stored)
        for kind in ("functions", "steps"):
            fields[kind] = {
                name: FunctionDigest.from_json(part) for name, part in stored[kind].items()
            }
        return cls(**fields)

    def compare(self, now: "Fingerprint", partly: bool = False) -> Comparison:
        """How a call differs from this stored one. With `partly`, only in what `now` has."""
        retraced, changed = self._retraced(now), self._changed(now)
        drift = differences(self.environment, now.environment, shared=True)
        is_upgraded = self.release != now.release
        if is_upgraded and now._has_our_code:
            drift.append(f"numpyro-lowmem was {self.release} and is {now.release}")
        # Our own kernel or guide may have other settings in another release, and start elsewhere.
        has_other_step = is_upgraded and now.has_our_step
        verdict = Comparison(
            drift=list(dict.fromkeys(drift + retraced)),
            unchecked=list(now.unseen),
            is_proven=not (changed or self._excused(now) or now._is_opaque or now.has_rounded),
        )
        verdict.faults += differences(self.settings, now.settings, shared=partly)
        may_have_more = partly or bool(retraced) or has_other_step
        verdict.faults += differences(self.objects, now.objects, shared=may_have_more)
        if not partly:  # as where a loss of the user's own has taken the place of NumPyro's
            lone = sorted(self.functions.keys() ^ now.functions.keys())
            verdict.faults += [f"{name} is your own in only one of the two" for name in lone]
        for name, part in now.functions.items():
            was = self.functions.get(name, part)
            if part.sites and was.sites:
                verdict.faults += differences(was.sites, part.sites)
            if not partly and self.version > _WITH_OUR_CODE and was.is_chunked != part.is_chunked:
                verdict.faults.append(f"{name} is chunked in only one of the two")
        if not verdict.is_proven:
            verdict.faults += self._data_differences(now)
        if changed and not retraced:
            verdict.faults += [f"the traced program differs in {label}" for label in changed]
        elif self._needs_numbers(now):
            self._compare_numbers(now, verdict, bool(changed))
        if now.has_rounded:
            verdict.unchecked.append("changes as small as rounding in arrays of floats")
        if not self._has_same_order(now) and (now.steps or not partly):
            self._compare_orders(now, verdict)
        if not (verdict.faults or partly):  # a worker has the client's code, but not its modules
            verdict.faults += self._source_differences(now)
        if not (verdict.faults or has_other_step):
            self._compare_starts(now, verdict)
        return verdict

    @property
    def _is_opaque(self) -> bool:
        return any(part.is_opaque for part in self.functions.values())

    @property
    def _has_our_code(self) -> bool:
        return self.has_our_step or any(part.is_chunked for part in self.functions.values())

    def _retraced(self, now: "Fingerprint") -> list[str]:
        retraced = differences(self.tracing, now.tracing, shared=True)
        # Only two stored runs, which are to be joined, can differ in their versions.
        parts = *self.functions.values(), *now.functions.values()
        if self.version != now.version and any(part.is_chunked for part in parts):
            retraced.append("the loop over chunks is in only one of the traces")
        return retraced

    def _has_same_order(self, now: "Fingerprint") -> bool:
        return self.environment[_ORDER] == now.environment[_ORDER]

    def _differing_labels(self, now: "Fingerprint", name: str) -> list[str]:
        was, flows = (
            self.functions.get(name, FunctionDigest()).dataflow,
            now.functions[name].dataflow,
        )
        return [label for label in {**was, **flows} if was.get(label) != flows.get(label)]

    def _differing_steps(self, now: "Fingerprint") -> list[str]:
        # A step hands out random keys in the order of the sites, which may be that of a set.
        if not self._has_same_order(now):
            return []
        pairs = (
            (name, self.steps.get(name, FunctionDigest()), part) for name, part in now.steps.items()
        )
        return [name for name, a, b in pairs if (a.dataflow, a.arrays) != (b.dataflow, b.arrays)]

    def _excused(self, now: "Fingerprint") -> list[str]:
        """The results and the steps whose dataflow differs where it has code of ours in it."""
        ours = [n for n, x in now.functions.items() if x.is_ours and self._differing_labels(now, n)]
        labels = [
            label
            for name, part in now.functions.items()
            for label in self._differing_labels(now, name)
            if name in ours or part.calls in ours or label in part.in_loop
        ]
        steps = ((name, now.steps[name]) for name in self._differing_steps(now))
        return labels + [n for n, x in steps if x.is_ours or x.in_loop]

    def _changed(self, now: "Fingerprint") -> list[str]:
        """The other results whose dataflow differs. A step is named only if no function is."""
        excused = set(self._excused(now))
        labels = (label for name in now.functions for label in self._differing_labels(now, name))
        changed = [label for label in labels if label not in excused]
        return changed or [name for name in self._differing_steps(now) if name not in excused]

    def _needs_numbers(self, now: "Fingerprint") -> bool:
        if self._changed(now):
            return bool(self._retraced(now))
        return now._is_opaque or now.has_rounded or bool(self._excused(now))

    def _data_differences(self, now: "Fingerprint") -> list[str]:
        """An array that is in neither call's trace, such as an unused column, is no difference."""
        parts = [
            (self.functions.get(name, FunctionDigest()), x) for name, x in now.functions.items()
        ]
        parts += [(self.steps.get(name, FunctionDigest()), x) for name, x in now.steps.items()]
        has_other_arrays = any(was.arrays != part.arrays for was, part in parts)
        # Data that was prepared on a GPU has other last bits each time. Its constants have matched.
        is_scattered = bool(self.stripes) or not is_cpu(self.environment)
        if has_other_arrays or now._is_opaque or (now.has_rounded and not is_scattered):
            faults = differences(self.data, now.data, shared=True)
            if not faults and self.arguments != now.arguments:
                faults.append("the arrays among the model's arguments differ")
            return faults
        plain = {name: text for name, text in now.data.items() if not is_array_digest(text)}
        return differences(self.data, plain, shared=True)

    def _compare_numbers(self, now: "Fingerprint", verdict: Comparison, is_retraced: bool) -> None:
        loosest, excused = 0.0, self._excused(now)
        for name, part in now.functions.items():
            was = self.functions.get(name, FunctionDigest())
            if not (was.numbers and part.numbers):
                if was.dataflow == part.dataflow and not part.is_opaque:
                    continue
                if (is_retraced or excused) and self.python not in ("", now.python):
                    verdict.faults.append(
                        f"{name} could not be evaluated, and its code cannot be compared, as "
                        f"Python was {self.python} and is {now.python}"
                    )
                verdict.unchecked.append(f"{name}, which could not be evaluated")
                continue
            for label in filter(was.numbers.__contains__, part.numbers):
                tolerance = max(was.tolerances[label], part.tolerances[label])
                loosest = max(loosest, tolerance)
                if not numeric.readings_agree(was.numbers[label], part.numbers[label], tolerance):
                    verdict.faults.append(f"{label} differs{_EITHER * (label in part.in_loop)}")
        loose = [label for label in excused if label not in now.steps]
        loose += ["what no trace shows"] * now._is_opaque
        if loosest and (is_retraced or loose):
            verdict.unchecked.append(
                f"a change of {'the code' if is_retraced else ' or '.join(loose[:3])} that moves "
                f"no value or gradient by one part in {1 / loosest:,.0f} at any of "
                f"{len(numeric.SCALES)} points"
            )
        if (is_retraced or any(n in now.steps for n in excused)) and self.python != now.python:
            verdict.unchecked += now.only_in_steps

    def _source_differences(self, now: "Fingerprint") -> list[str]:
        """Numbers pass a small edit, so where dataflow has not decided the code must match."""
        if self.python != now.python:
            return []
        faults, is_any_traced_otherwise = [], bool(self._changed(now))
        for name, part in now.functions.items():
            was = self.functions.get(name, part)
            if self._differing_labels(now, name) or (is_any_traced_otherwise and not part.dataflow):
                faults += _edits(was.source, part.source)
            faults += was.callbacks.edited_functions(part.callbacks)
            if was.numbers != part.numbers:  # or else the float is only a clock or a counter
                faults += was.callbacks.edited_floats(part.callbacks)
        for name in self._differing_steps(now) if self._has_same_order(now) else now.steps:
            faults += _edits(self.steps.get(name, FunctionDigest()).source, now.steps[name].source)
        why = "no trace can show that this is harmless"
        return [f"{fault}, and {why}" for fault in dict.fromkeys(faults)]

    def _compare_orders(self, now: "Fingerprint", verdict: Comparison) -> None:
        """Sites get their keys in order. A loop over a set has another order in each process."""
        for name, part in now.functions.items():
            if part.written_order != self.functions.get(name, part).written_order:
                verdict.faults.append(f"{name} has its sites in another order, and so other keys")
        verdict.unchecked += ["the random keys, as the sites come in another order"]
        if self.python != now.python:
            verdict.unchecked += now.only_in_steps

    def _compare_starts(self, now: "Fingerprint", verdict: Comparison) -> None:
        """A start is random. It differs with the order of the keys, and may with the platform."""
        shared = [name for name in now.start if name in self.start]
        is_same_platform = self.tracing["the platform"] == now.tracing["the platform"]
        if shared and not (is_same_platform and self._has_same_order(now)):
            verdict.unchecked.append("the initial values")
            return
        verdict.faults += [
            f"{name} differs"
            for name in shared
            if not numeric.are_close(self.start[name], now.start[name], _START_TOLERANCE, 1e-7)
        ]


def _constants(subject: RunSpec, stored: Fingerprint | None, device: str) -> Constants:
    """On the CPU that began a run, nothing rounds otherwise, so its constants must be exact."""
    on_accelerator = is_accelerator(subject.device)
    if stored is None or not (on_accelerator or stored.environment["device"] != device):
        return Constants({}, {}, on_accelerator)
    return Constants(stored.constants, stored.stripes, on_accelerator or bool(stored.stripes))


def _as_step(step: UserStep | Traced) -> UserStep:
    return step if isinstance(step, UserStep) else UserStep(trace=lambda: step)


def _step_parts(
    steps: dict[str, UserStep],
    examined: dict[str, TracedFunction],
    constants: Constants,
    enumerates: bool,
    with_ours: bool,
) -> dict[str, FunctionDigest]:
    is_chunked = any(examination.part.is_chunked for examination in examined.values())
    parts = {
        name: step_part(
            step, constants, enumerates=enumerates, is_chunked=is_chunked, with_ours=with_ours
        )
        for name, step in steps.items()
    }
    if not with_ours and any(step.is_ours for step in steps.values()):
        parts |= {f"the gradient of {name}": x.gradient_part() for name, x in examined.items()}
    return {name: part for name, part in parts.items() if part is not None}


def _attribute_code(parts: list[FunctionDigest]) -> None:
    """A kernel or a guide holds the model, whose own dataflow may show that an edit is harmless."""
    for earlier, later in itertools.combinations(parts, 2):
        later.source = later.source.without(earlier.source)


def _edits(was: UserCode, now: UserCode) -> list[str]:
    return was.edited_functions(now) + was.edited_floats(now)


def _is_argument(node: object) -> bool:
    """Flattening would load a `DrawArray`, and fail on a dict whose keys cannot be sorted."""
    return is_array(node) or (isinstance(node, dict) and not all(type(k) is str for k in node))


_MAKERS = {
    "mcmc": "LowMemMCMC",
    "prediction": "BatchedPredictive",
    "svi": "LowMemSVI.fit",
    "map": "Run.map",
}
# A copy keeps the fingerprint of its run, to recognise the model by. It cannot be resumed.
_SAMPLED = ("mcmc", "copy")


def compare_with_stored(location: Location, info: Json, subject: RunSpec) -> Comparison:
    """Whether the table with this `info` was made by the same call."""
    if info.get("kind") != subject.kind:
        return Comparison(faults=[f"it was not made by {_MAKERS[subject.kind]}"])
    if (stored := stored_fingerprint(location, info)) is None:
        now = subject.released()
        with _reading(location):
            return v1.compare_v1(info["fingerprint"], now)
    taken = Fingerprint.take(subject, stored)
    with _reading(location):
        verdict = stored.compare(taken)
        if subject.chunking.differs_from_stored:
            sizes = " and ".join(map(str, sorted(set(subject.chunking.stored.values()))))
            verdict.faults.insert(0, f"the chunks' size was {sizes} and is {subject.chunking.size}")
        return verdict


def compare_model(location: Location, info: Json, model: Model, call: Arguments) -> Comparison:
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
            return Comparison(faults=v1.model_differences(was, model, call))
    if "the model" not in stored.functions:
        raise ValueError(f"{location} was sampled from a potential_fn. Leave out model=.")
    function, trace = model_function(
        "the model", Chunking.of(model, info=info).wrapped(model), call
    )
    if not trace and stored.functions["the model"].sites:
        trace_at_fixed_point(model, call)
    data = closed_over_data(model)
    subject = RunSpec(
        kind="mcmc", device=None, settings={}, call=call, functions=[function], data=data
    )
    taken = Fingerprint.take(subject, stored)
    with _reading(location):
        return stored.compare(taken, partly=True)


def stored_fingerprint(location: Location, info: Json) -> Fingerprint | None:
    """The fingerprint in a manifest, or `None` for one of release 0.1.0."""
    with _reading(location):
        fingerprint = info["fingerprint"]
        if v1.is_v1(fingerprint):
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
    """`RunSpec.data` for a call of these functions."""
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
