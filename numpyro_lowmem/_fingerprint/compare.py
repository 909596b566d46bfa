"""`Fingerprint`: deciding whether a store holds the same call. See docs/long-runs.md.

If two calls were traced under the same conditions, the dataflow of the user's functions decides. If
they were not, or a function has a Python callback, its values and gradients at a few points decide,
together with its Python code. Our own code is left out, so that a later release may rewrite it.

The functions at the end read the fingerprint in a manifest's `info`, in any version.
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
from .._store.errors import StoreError, damage_error
from .._store.location import Location
from .._tracing.hashing import (
    closure_digests,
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
from .environment import is_cpu, tracing_conditions
from .functions import ConstantNamer, FunctionDigest, TracedFunction, digest_step, model_function
from .numeric import Sketch
from .spec import Comparison, RunSpec, UserStep

VERSION = 3
"""Release 0.1.0 wrote fingerprints without a version. `v1.py` compares those."""
_WITH_OUR_CODE = 2
"""The version of release 0.2.0, whose dataflow includes our kernel and our loop over chunks."""

_ORDER = "the order of the sites"
_START_TOLERANCE = 1e-4
_MISSING = FunctionDigest()
"""Stands for a function or a step that the stored call does not have."""
_OLD_CHUNKS_NOTE = (
    " (either the model or its data was edited, or the chunks of release 0.2.0 computed it "
    "wrongly, as they could with wide columns or the rows' positions, and then what is stored is "
    "wrong too)"
)

_MADE_BY = {
    "mcmc": "LowMemMCMC",
    "prediction": "BatchedPredictive",
    "svi": "LowMemSVI.fit",
    "map": "Run.map",
}
# A copy cannot be resumed, but keeps its run's fingerprint so that a model can be checked.
_SAMPLED_KINDS = ("mcmc", "copy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """The stored description of a call. Fields named as in `RunSpec` mean the same."""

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
    """The conditions of tracing. Two traces can be compared only if these are equal."""
    environment: dict[str, str]
    has_rounded: bool = False
    """Whether some constant matched one of the stored call's only up to rounding."""
    only_in_steps: list[str] = dataclasses.field(default_factory=list)
    unseen: list[str] = dataclasses.field(default_factory=list)
    version: int = VERSION
    release: str = "0.2.0"
    """The version of this package. Release 0.2.0 did not store it."""
    python: str = ""
    stripes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    has_our_step: bool = False

    @classmethod
    def take(cls, spec: RunSpec, stored: "Fingerprint | None" = None) -> Self:
        """Fingerprint a call. With `stored`, skip whatever a comparison with that does not need."""
        order = repr([list(function.sites) for function in spec.functions])
        current_environment = {
            **spec.full_environment(),
            _ORDER: f"#{hashlib.sha256(order.encode()).hexdigest()[:8]}",
        }
        version = VERSION if stored is None else stored.version
        constants = _constant_namer(spec, stored, current_environment["device"])
        with_ours = version == _WITH_OUR_CODE
        traced = {f.name: TracedFunction(f, constants, with_ours) for f in spec.functions}
        steps = {name: _as_step(step) for name, step in spec.steps.items()}
        step_digests = _digest_steps(steps, traced, constants, spec.enumerates, with_ours)
        _deduplicate_source([*(x.digest for x in traced.values()), *step_digests.values()])
        arrays = filter(is_array, jax.tree.leaves(spec.call, is_leaf=_is_argument))
        current = cls(
            settings={
                "x64": str(uses_x64()),
                "jax_threefry_partitionable": str(jax.config.jax_threefry_partitionable),  # type: ignore[attr-defined]
                **spec.settings,
            },
            objects=dict(spec.objects),
            data=dict(spec.data),
            arguments=data_digests(spec.call),
            functions={name: function.digest for name, function in traced.items()},
            steps=step_digests,
            constants=constants.sketches,
            start={name: numeric.sketch(tree) for name, tree in spec.start.items()},
            tracing={
                **tracing_conditions(spec.device),
                # NumPy computes at once what JAX would record.
                "the arguments' types": ", ".join(sorted({type(x).__name__ for x in arrays})),
            },
            environment=current_environment,
            has_rounded=constants.has_rounded,
            only_in_steps=list(spec.only_in_steps),
            unseen=list(spec.unseen),
            version=version,
            release=__version__,
            python=PYTHON,
            stripes=constants.stripes,
            has_our_step=any(step.is_ours for step in steps.values()),
        )
        if stored is None or stored._needs_numbers(current):
            for function in traced.values():
                function.evaluate()
        return current

    def to_json(self) -> Json:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Parse the output of `to_json`. Anything else raises `KeyError` or `TypeError`."""
        fields = dict(stored)
        for kind in ("functions", "steps"):
            fields[kind] = {
                name: FunctionDigest.from_json(digest) for name, digest in stored[kind].items()
            }
        return cls(**fields)

    def compare(self, now: "Fingerprint", partly: bool = False) -> Comparison:
        """Compare a call with this stored one. With `partly`, compare only what `now` has."""
        retraced, changed = self._tracing_differences(now), self._changed_labels(now)
        excused = self._excused_labels(now)
        drift = differences(self.environment, now.environment, shared=True)
        is_upgraded = self.release != now.release
        if is_upgraded and now._has_our_code:
            drift.append(f"numpyro-lowmem was {self.release} and is {now.release}")
        # Our own kernel or guide may have other settings in another release, and start elsewhere.
        has_other_step = is_upgraded and now.has_our_step
        comparison = Comparison(
            drift=list(dict.fromkeys(drift + retraced)),
            unchecked=list(now.unseen),
            is_proven=not (changed or excused or now._is_opaque or now.has_rounded),
        )
        comparison.faults += differences(self.settings, now.settings, shared=partly)
        may_have_more = partly or bool(retraced) or has_other_step
        comparison.faults += differences(self.objects, now.objects, shared=may_have_more)
        if not partly:  # as when the user's own loss has replaced NumPyro's
            lone = sorted(self.functions.keys() ^ now.functions.keys())
            comparison.faults += [f"{name} is your own in only one of the two" for name in lone]
        for name, digest in now.functions.items():
            was = self.functions.get(name, digest)
            if digest.sites and was.sites:
                comparison.faults += differences(was.sites, digest.sites)
            if not partly and self.version > _WITH_OUR_CODE and was.is_chunked != digest.is_chunked:
                comparison.faults.append(f"{name} is chunked in only one of the two")
        if not comparison.is_proven:
            comparison.faults += self._data_differences(now)
        if changed and not retraced:
            comparison.faults += [f"the traced program differs in {label}" for label in changed]
        elif self._needs_numbers(now):
            self._compare_numbers(now, comparison, bool(changed))
        if now.has_rounded:
            comparison.unchecked.append("changes as small as rounding in arrays of floats")
        if not self._has_same_order(now) and (now.steps or not partly):
            self._compare_orders(now, comparison)
        if not (comparison.faults or partly):  # a worker has the client's code, but not its modules
            comparison.faults += self._source_differences(now)
        if not (comparison.faults or has_other_step):
            self._compare_starts(now, comparison)
        return comparison

    @property
    def _is_opaque(self) -> bool:
        return any(digest.is_opaque for digest in self.functions.values())

    @property
    def _has_our_code(self) -> bool:
        return self.has_our_step or any(digest.is_chunked for digest in self.functions.values())

    def _tracing_differences(self, now: "Fingerprint") -> list[str]:
        """Return the reasons why the same code may have been traced differently."""
        retraced = differences(self.tracing, now.tracing, shared=True)
        # Only two stored runs, which are to be joined, can differ in their versions.
        digests = *self.functions.values(), *now.functions.values()
        if self.version != now.version and any(digest.is_chunked for digest in digests):
            retraced.append("the loop over chunks is in only one of the traces")
        return retraced

    def _has_same_order(self, now: "Fingerprint") -> bool:
        return self.environment[_ORDER] == now.environment[_ORDER]

    def _differing_labels(self, now: "Fingerprint", name: str) -> list[str]:
        """Return the labels of one function's results whose dataflow differs."""
        was, flows = self.functions.get(name, _MISSING).dataflow, now.functions[name].dataflow
        return [label for label in was | flows if was.get(label) != flows.get(label)]

    def _differing_steps(self, now: "Fingerprint") -> list[str]:
        # A step hands out random keys in the order of the sites, which may be that of a set.
        if not self._has_same_order(now):
            return []
        pairs = (
            (name, self.steps.get(name, _MISSING), digest) for name, digest in now.steps.items()
        )
        return [name for name, a, b in pairs if (a.dataflow, a.arrays) != (b.dataflow, b.arrays)]

    def _excused_labels(self, now: "Fingerprint") -> list[str]:
        """Return the results and steps whose dataflow differs but includes our own code."""
        ours = [n for n, x in now.functions.items() if x.is_ours and self._differing_labels(now, n)]
        labels = [
            label
            for name, digest in now.functions.items()
            for label in self._differing_labels(now, name)
            if name in ours or digest.calls in ours or label in digest.in_loop
        ]
        steps = ((name, now.steps[name]) for name in self._differing_steps(now))
        return labels + [n for n, x in steps if x.is_ours or x.in_loop]

    def _changed_labels(self, now: "Fingerprint") -> list[str]:
        """Return the unexcused results whose dataflow differs, or failing that such steps."""
        excused = set(self._excused_labels(now))
        labels = (label for name in now.functions for label in self._differing_labels(now, name))
        changed = [label for label in labels if label not in excused]
        return changed or [name for name in self._differing_steps(now) if name not in excused]

    def _needs_numbers(self, now: "Fingerprint") -> bool:
        """Return whether the dataflow cannot decide, so that the numeric check must."""
        if self._changed_labels(now):
            return bool(self._tracing_differences(now))
        return now._is_opaque or now.has_rounded or bool(self._excused_labels(now))

    def _data_differences(self, now: "Fingerprint") -> list[str]:
        """Return how the data differs, ignoring arrays in neither trace, such as unused columns."""
        digests = [(self.functions.get(name, _MISSING), x) for name, x in now.functions.items()]
        digests += [(self.steps.get(name, _MISSING), x) for name, x in now.steps.items()]
        has_other_arrays = any(was.arrays != digest.arrays for was, digest in digests)
        # Data prepared on a GPU rounds differently each time, and its constants have matched.
        is_nondeterministic = bool(self.stripes) or not is_cpu(self.environment)
        if has_other_arrays or now._is_opaque or (now.has_rounded and not is_nondeterministic):
            faults = differences(self.data, now.data, shared=True)
            if not faults and self.arguments != now.arguments:
                faults.append("the arrays among the model's arguments differ")
            return faults
        plain = {name: text for name, text in now.data.items() if not is_array_digest(text)}
        return differences(self.data, plain, shared=True)

    def _compare_numbers(
        self, now: "Fingerprint", comparison: Comparison, is_retraced: bool
    ) -> None:
        """Add the faults that the numeric check finds, and its limits, to `comparison`."""
        loosest, excused = 0.0, self._excused_labels(now)
        for name, digest in now.functions.items():
            was = self.functions.get(name, _MISSING)
            if not (was.numbers and digest.numbers):
                if was.dataflow == digest.dataflow and not digest.is_opaque:
                    continue
                if (is_retraced or excused) and self.python not in ("", now.python):
                    comparison.faults.append(
                        f"{name} could not be evaluated, and its code cannot be compared, as "
                        f"Python was {self.python} and is {now.python}"
                    )
                comparison.unchecked.append(f"{name}, which could not be evaluated")
                continue
            for label in filter(was.numbers.__contains__, digest.numbers):
                tolerance = max(was.tolerances[label], digest.tolerances[label])
                loosest = max(loosest, tolerance)
                if not numeric.readings_agree(was.numbers[label], digest.numbers[label], tolerance):
                    comparison.faults.append(
                        f"{label} differs{_OLD_CHUNKS_NOTE * (label in digest.in_loop)}"
                    )
        loose = [label for label in excused if label not in now.steps]
        loose += ["what no trace shows"] * now._is_opaque
        if loosest and (is_retraced or loose):
            comparison.unchecked.append(
                f"a change of {'the code' if is_retraced else ' or '.join(loose[:3])} that moves "
                f"no value or gradient by one part in {1 / loosest:,.0f} at any of "
                f"{len(numeric.SCALES)} points"
            )
        if (is_retraced or any(n in now.steps for n in excused)) and self.python != now.python:
            comparison.unchecked += now.only_in_steps

    def _source_differences(self, now: "Fingerprint") -> list[str]:
        """Return edits of the code that the dataflow has not cleared.

        The numeric check would pass a small edit.
        """
        if self.python != now.python:
            return []
        faults, any_changed = [], bool(self._changed_labels(now))
        for name, digest in now.functions.items():
            was = self.functions.get(name, digest)
            if self._differing_labels(now, name) or (any_changed and not digest.dataflow):
                faults += _source_edits(was.source, digest.source)
            faults += was.callbacks.edited_functions(digest.callbacks)
            if was.numbers != digest.numbers:  # or else the float is only a clock or a counter
                faults += was.callbacks.edited_floats(digest.callbacks)
        for name in self._differing_steps(now) if self._has_same_order(now) else now.steps:
            faults += _source_edits(self.steps.get(name, _MISSING).source, now.steps[name].source)
        why = "no trace can show that this is harmless"
        return [f"{fault}, and {why}" for fault in dict.fromkeys(faults)]

    def _compare_orders(self, now: "Fingerprint", comparison: Comparison) -> None:
        """Handle sites that run in another order, and so get other random keys.

        That is a fault if the source code was reordered, but not for a loop over a set, whose order
        differs in each process.
        """
        for name, digest in now.functions.items():
            if digest.written_order != self.functions.get(name, digest).written_order:
                comparison.faults.append(
                    f"{name} has its sites in another order, and so other keys"
                )
        comparison.unchecked += ["the random keys, as the sites come in another order"]
        if self.python != now.python:
            comparison.unchecked += now.only_in_steps

    def _compare_starts(self, now: "Fingerprint", comparison: Comparison) -> None:
        """Compare the initial values, unless the sites' order or the platform has changed them."""
        shared = [name for name in now.start if name in self.start]
        is_same_platform = self.tracing["the platform"] == now.tracing["the platform"]
        if shared and not (is_same_platform and self._has_same_order(now)):
            comparison.unchecked.append("the initial values")
            return
        comparison.faults += [
            f"{name} differs"
            for name in shared
            if not numeric.are_close(self.start[name], now.start[name], _START_TOLERANCE, 1e-7)
        ]


def _constant_namer(spec: RunSpec, stored: Fingerprint | None, device: str) -> ConstantNamer:
    """Return a namer that tolerates rounding, except on the very CPU that began the run."""
    on_accelerator = is_accelerator(spec.device)
    if stored is None or not (on_accelerator or stored.environment["device"] != device):
        return ConstantNamer({}, {}, on_accelerator)
    return ConstantNamer(stored.constants, stored.stripes, on_accelerator or bool(stored.stripes))


def _as_step(step: UserStep | Traced) -> UserStep:
    return step if isinstance(step, UserStep) else UserStep(trace=lambda: step)


def _digest_steps(
    steps: dict[str, UserStep],
    traced: dict[str, TracedFunction],
    constants: ConstantNamer,
    enumerates: bool,
    with_ours: bool,
) -> dict[str, FunctionDigest]:
    is_chunked = any(function.digest.is_chunked for function in traced.values())
    digests = {
        name: digest_step(
            step, constants, enumerates=enumerates, is_chunked=is_chunked, with_ours=with_ours
        )
        for name, step in steps.items()
    }
    if not with_ours and any(step.is_ours for step in steps.values()):
        digests |= {f"the gradient of {name}": x.digest_gradient() for name, x in traced.items()}
    return {name: digest for name, digest in digests.items() if digest is not None}


def _deduplicate_source(digests: list[FunctionDigest]) -> None:
    """Remove from each digest the code that an earlier one covers.

    A kernel or a guide holds the model, whose own dataflow may show that an edit is harmless.
    """
    for earlier, later in itertools.combinations(digests, 2):
        later.source = later.source.without(earlier.source)


def _source_edits(was: UserCode, now: UserCode) -> list[str]:
    return was.edited_functions(now) + was.edited_floats(now)


def _is_argument(node: object) -> bool:
    """Stop flattening where it would load a `DrawArray`, or fail to sort a dict's keys."""
    return is_array(node) or (isinstance(node, dict) and not all(type(k) is str for k in node))


def compare_with_stored(location: Location, info: Json, spec: RunSpec) -> Comparison:
    """Compare a call with the one that made the table with this `info`."""
    if info.get("kind") != spec.kind:
        return Comparison(faults=[f"it was not made by {_MADE_BY[spec.kind]}"])
    if (stored := stored_fingerprint(location, info)) is None:
        now = spec.v1_fingerprint() | {"environment": spec.full_environment()}
        with _parsing(location):
            return v1.compare_v1(info["fingerprint"], now)
    current = Fingerprint.take(spec, stored)
    with _parsing(location):
        comparison = stored.compare(current)
        if spec.chunking.differs_from_stored:
            sizes = " and ".join(map(str, sorted(set(spec.chunking.stored.values()))))
            comparison.faults.insert(0, f"the chunks' size was {sizes} and is {spec.chunking.size}")
        return comparison


def compare_model(location: Location, info: Json, model: Model, call: Arguments) -> Comparison:
    """Compare a model and its data with those of the run with this `info`."""
    if info.get("kind") == "copy" and "fingerprint" not in info:
        raise ValueError(
            f"{location} was saved from draws that had no record of their model, such as draws in "
            "memory. Leave out model=."
        )
    if info.get("kind") not in _SAMPLED_KINDS:
        raise ValueError(f"{location} was not sampled from a model. Leave out model=.")
    # Sites are rebuilt in the run's own precision.
    if str(info.get("fingerprint", {}).get("settings", {}).get("x64")) != str(uses_x64()):
        raise ValueError(
            f"The run at {location} was made with another setting of x64. Set it as it was, with "
            "numpyro.enable_x64, before giving the model."
        )
    stored = stored_fingerprint(location, info)
    if stored is None:
        with _parsing(location):
            was = dict(info["fingerprint"]["model"])
        if was.get("sites"):  # if the arguments do not fit the model, its own error says so best
            trace_at_fixed_point(model, call)
        with _parsing(location):
            return Comparison(faults=v1.model_differences(was, model, call))
    if "the model" not in stored.functions:
        raise ValueError(f"{location} was sampled from a potential_fn. Leave out model=.")
    function, trace = model_function(
        "the model", Chunking.of(model, info=info).wrapped(model), call
    )
    if not trace and stored.functions["the model"].sites:
        trace_at_fixed_point(model, call)
    data = describe_closed_over(model)
    spec = RunSpec(
        kind="mcmc", device=None, settings={}, call=call, functions=[function], data=data
    )
    current = Fingerprint.take(spec, stored)
    with _parsing(location):
        return stored.compare(current, partly=True)


def stored_fingerprint(location: Location, info: Json) -> Fingerprint | None:
    """Return the fingerprint in a manifest's `info`, or `None` if release 0.1.0 wrote it."""
    with _parsing(location):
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
    """Return the digests of the arrays that a stored run's model was given."""
    fingerprint = info.get("fingerprint", {}) if info.get("kind") in _SAMPLED_KINDS else {}
    return fingerprint.get("arguments", fingerprint.get("model", {}).get("data"))


def prediction_arguments(info: Json) -> list[str] | None:
    """Return the digests of the arrays that a stored prediction's model was given."""
    is_prediction = info.get("kind") == "prediction"
    return (info.get("fingerprint", {}) if is_prediction else info).get("arguments")


def info_for_copy(info: Json) -> Json:
    """Return the part of a table's `info` that a copy of some of its draws keeps."""
    if info.get("kind") == "loo":
        return {"kind": "loo", "loo": info["loo"]}
    if (given := prediction_arguments(info)) is not None:
        return {"kind": "copy", "arguments": given}
    has_model = info.get("kind") in _SAMPLED_KINDS and "fingerprint" in info
    kept = {"fingerprint", *INFO_KEYS} & info.keys() if has_model else ()
    return {"kind": "copy"} | {name: info[name] for name in kept}


def describe_data(call: Arguments, *functions: object) -> dict[str, str]:
    """Return `RunSpec.data` for a call of these functions."""
    return {
        **describe(call.args, "the model's args"),
        **describe(call.kwargs, "the model's kwargs"),
        **describe_closed_over(*functions),
    }


def describe_closed_over(*functions: object) -> dict[str, str]:
    """Return the digests of the arrays that these functions close over, by label."""
    found = (item for function in functions for item in closure_digests(function).items())
    return {f"the closed-over array {name}": digest for name, digest in found}


@contextlib.contextmanager
def _parsing(location: Location) -> Iterator[None]:
    """Report any error from a malformed fingerprint as damage to the store."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damage_error(location, f"The fingerprint in {location} cannot be read.") from error
