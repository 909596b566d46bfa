"""`Fingerprint`: telling whether a store holds this very call. See docs/long-runs.md.

Where two calls were traced under the same conditions, the dataflow of the user's functions decides.
Where they were not, or a function calls Python, its values and gradients at a few points do.
"""

import dataclasses
import hashlib
from typing import Self

import jax

from .._runtime.devices import uses_x64
from .._runtime.types import Json
from .._tracing.digests import data_digests, differences, is_array, is_array_digest
from . import probing
from .parts import Constants, Examination, Part, step_part
from .probing import Sketch
from .subject import Subject
from .surroundings import environment, tracing_conditions
from .verdict import Verdict

VERSION = 2
"""Release 0.1.0 wrote fingerprints without a version. `released.py` compares those."""

_ORDER = "the order of the sites"
_START_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """A call as plain data. The fields that `Subject` has too mean what they do there."""

    settings: dict[str, str]
    objects: dict[str, str]
    data: dict[str, str]
    arguments: list[str]
    """Digests of the arrays that the model is given, however and in whatever order."""
    functions: dict[str, Part]
    steps: dict[str, Part]
    constants: dict[str, Sketch]
    start: dict[str, Sketch]
    tracing: dict[str, str]
    """Traces can be compared only where this is the same."""
    environment: dict[str, str]
    has_rounded: bool = False
    """Whether it took a constant for one of the stored call's that is the same up to rounding."""
    only_in_steps: list[str] = dataclasses.field(default_factory=list)
    unseen: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def take(cls, subject: Subject, stored: "Fingerprint | None" = None) -> Self:
        """With `stored`, it is only for comparing with that, and skips what is not needed."""
        order = repr([list(function.sites) for function in subject.functions])
        surroundings = {
            **environment(subject.device),
            **subject.surroundings,
            _ORDER: f"#{hashlib.sha256(order.encode()).hexdigest()[:8]}",
        }
        is_elsewhere = stored is not None and stored.environment["device"] != surroundings["device"]
        constants = Constants(stored.constants if stored and is_elsewhere else {})
        examined = {f.name: Examination(f, constants) for f in subject.functions}
        steps = {n: step_part(x, constants, subject.enumerates) for n, x in subject.steps.items()}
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
            steps=steps,
            constants=constants.sketches,
            start={name: probing.sketch(tree) for name, tree in subject.start.items()},
            tracing={
                **tracing_conditions(subject.device),
                **subject.libraries,
                # NumPy computes at once what JAX would record.
                "the arguments' types": ", ".join(sorted({type(x).__name__ for x in arrays})),
            },
            environment=surroundings,
            has_rounded=constants.has_rounded,
            only_in_steps=list(subject.only_in_steps),
            unseen=list(subject.unseen),
        )
        if stored is None or stored._needs_numbers(taken):
            for examination in examined.values():
                examination.take_numbers()
        return taken

    def to_json(self) -> Json:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Raises `KeyError` or `TypeError` if that is not what `to_json` wrote."""
        fields = {name: value for name, value in stored.items() if name != "version"}
        for kind in ("functions", "steps"):
            fields[kind] = {name: Part(**part) for name, part in stored[kind].items()}
        return cls(**fields)

    def compare(self, now: "Fingerprint", partly: bool = False) -> Verdict:
        """How a call differs from this stored one. With `partly`, only in what `now` has."""
        retraced, changed = self._retraced(now), self._changed(now)
        drift = differences(self.environment, now.environment, shared=True)
        verdict = Verdict(
            drift=list(dict.fromkeys(drift + retraced)),
            unchecked=list(now.unseen),
            is_proven=not (changed or now._is_opaque or now.has_rounded),
        )
        verdict.faults += differences(self.settings, now.settings, shared=partly)
        verdict.faults += differences(self.objects, now.objects, shared=partly or bool(retraced))
        if not partly:  # as where a loss of the user's own has taken the place of NumPyro's
            lone = sorted(self.functions.keys() ^ now.functions.keys())
            verdict.faults += [f"{name} is your own in only one of the two" for name in lone]
        for name, part in now.functions.items():
            if part.sites and self.functions.get(name, part).sites:
                verdict.faults += differences(self.functions[name].sites, part.sites)
        if not verdict.is_proven:
            verdict.faults += self._data_differences(now)
        if self._needs_numbers(now):
            self._compare_numbers(now, verdict, bool(changed))
        elif changed:
            verdict.faults += [f"the traced program differs in {label}" for label in changed]
        if now.has_rounded:
            verdict.unchecked.append("changes as small as rounding in arrays made in NumPy")
        if not self._has_same_order(now) and (now.steps or not partly):
            self._compare_orders(now, verdict)
        if not verdict.faults:
            self._compare_starts(now, verdict)
        return verdict

    @property
    def _is_opaque(self) -> bool:
        return any(part.is_opaque for part in self.functions.values())

    def _retraced(self, now: "Fingerprint") -> list[str]:
        return differences(self.tracing, now.tracing, shared=True)

    def _has_same_order(self, now: "Fingerprint") -> bool:
        return self.environment[_ORDER] == now.environment[_ORDER]

    def _changed(self, now: "Fingerprint") -> list[str]:
        """The results whose dataflow differs. A step is named only if none of its functions is."""
        changed = []
        for name, part in now.functions.items():
            was = self.functions.get(name, Part()).dataflow
            labels = {**was, **part.dataflow}
            changed += [label for label in labels if was.get(label) != part.dataflow.get(label)]
        # A step hands out random keys in the order of the sites, which may be that of a set.
        if changed or not self._has_same_order(now):
            return changed
        return [name for name, part in now.steps.items() if part != self.steps.get(name)]

    def _needs_numbers(self, now: "Fingerprint") -> bool:
        if self._changed(now):
            return bool(self._retraced(now))
        return now._is_opaque or now.has_rounded

    def _data_differences(self, now: "Fingerprint") -> list[str]:
        """An array that is in neither call's trace, such as an unused column, is no difference."""
        parts = [(self.functions.get(name, Part()), x) for name, x in now.functions.items()]
        parts += [(self.steps.get(name, Part()), x) for name, x in now.steps.items()]
        has_other_arrays = any(was.arrays != part.arrays for was, part in parts)
        if has_other_arrays or now._is_opaque or now.has_rounded:
            faults = differences(self.data, now.data, shared=True)
            if not faults and self.arguments != now.arguments:
                faults.append("the arrays among the model's arguments differ")
            return faults
        plain = {name: text for name, text in now.data.items() if not is_array_digest(text)}
        return differences(self.data, plain, shared=True)

    def _compare_numbers(self, now: "Fingerprint", verdict: Verdict, is_retraced: bool) -> None:
        loosest = 0.0
        for name, part in now.functions.items():
            was = self.functions.get(name, Part())
            if not (was.numbers and part.numbers):
                if was.dataflow != part.dataflow or part.is_opaque:
                    verdict.unchecked.append(f"{name}, which could not be evaluated")
                continue
            for label in filter(was.numbers.__contains__, part.numbers):
                tolerance = max(was.tolerances[label], part.tolerances[label])
                loosest = max(loosest, tolerance)
                if not probing.readings_agree(was.numbers[label], part.numbers[label], tolerance):
                    verdict.faults.append(f"{label} differs")
        if loosest:
            subject = "the code" if is_retraced else "what no trace shows"
            verdict.unchecked.append(
                f"a change of {subject} that moves no value or gradient by one part in "
                f"{1 / loosest:,.0f} at any of {len(probing.SCALES)} points"
            )
        if is_retraced:
            verdict.unchecked += now.only_in_steps

    def _compare_orders(self, now: "Fingerprint", verdict: Verdict) -> None:
        """Sites get their keys in order. A loop over a set has another order in each process."""
        for name, part in now.functions.items():
            if part.written_order != self.functions.get(name, part).written_order:
                verdict.faults.append(f"{name} has its sites in another order, and so other keys")
        verdict.unchecked += ["the random keys, as the sites come in another order"]
        verdict.unchecked += now.only_in_steps

    def _compare_starts(self, now: "Fingerprint", verdict: Verdict) -> None:
        """A start is random. It differs with the order of the keys, and may with the platform."""
        shared = [name for name in now.start if name in self.start]
        is_same_platform = self.tracing["the platform"] == now.tracing["the platform"]
        if shared and not (is_same_platform and self._has_same_order(now)):
            verdict.unchecked.append("the initial values")
            return
        verdict.faults += [
            f"{name} differs"
            for name in shared
            if not probing.are_close(self.start[name], now.start[name], _START_TOLERANCE, 1e-7)
        ]


def _is_argument(node: object) -> bool:
    """Flattening would load a `DrawArray`, and fail on a dict whose keys cannot be sorted."""
    return is_array(node) or (isinstance(node, dict) and not all(type(k) is str for k in node))
