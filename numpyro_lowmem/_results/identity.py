"""Telling whether two runs are of one posterior: of the same model, given the same data."""

import contextlib
import dataclasses
import functools

from .._job.fingerprint import Fingerprint
from .._job.recognising import closed_over_data, predicted_from
from .._job.sites import model_function
from .._job.subject import Subject
from .model_digest import model_digest
from .posterior import Posterior

MIXED = "mixed"
"""The `model_digest` of a join of different posteriors."""

_DENSITIES = ("the model", "potential_fn")
_POTENTIALS_ARGUMENTS = "the arguments"


class Identity:
    """What is known of the model and the data behind a run's draws."""

    def __init__(self, posterior: Posterior) -> None:
        self._posterior, self._digest = posterior, posterior.facts.model_digest
        given = predicted_from(posterior.info)
        self._arrays = posterior.origin.data if given is None else given

    @property
    def is_known(self) -> bool:
        """It is not for the draws of a `SampleCollector`."""
        return self._digest is not None or self._arrays is not None

    def differences(self, other: "Identity") -> list[str]:
        """How they differ, by the best evidence that both have."""
        if MIXED in (self._digest, other._digest):
            return ["one of them is itself a mixture of posteriors"]
        if self._posterior.call is not None and self._posterior.call is other._posterior.call:
            return []
        if (faults := self._traced_differences(other)) is not None:
            return faults
        if None not in (self._arrays, other._arrays) and self._arrays != other._arrays:
            return ["the arrays among the model's arguments differ"]
        if self._digest and other._digest and self._digest != other._digest:
            return ["the model's code differs, or an argument or a value that it reads"]
        return []

    def _traced_differences(self, other: "Identity") -> list[str] | None:
        """`None` where the fingerprints cannot decide."""
        first, second = (other, self) if other._stored and not self._stored else (self, other)
        if not (first._can_be_traced and second._can_be_traced):
            return None
        was = first._fingerprint
        now = second._stored or second._traced(was)
        if was.settings.get("x64") != now.settings.get("x64"):  # every trace differs then
            return None
        if not was.functions.keys() & now.functions.keys():
            return None
        verdict = was.compare(now, partly=True)
        parts = [*was.functions.values(), *now.functions.values()]
        is_decided = verdict.faults or verdict.is_proven or all(part.numbers for part in parts)
        return verdict.faults if is_decided else None

    @functools.cached_property
    def _can_be_traced(self) -> bool:
        """A model in memory speaks for its run only while what it reads is as it was."""
        if self._stored is not None:
            return True
        if (call := self._posterior.call) is None or not self._posterior.is_sampled:
            return False
        if self._digest is None:
            return not call.changes()
        return self._digest == model_digest(call.model, call.arguments)

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        return self._stored or self._traced(None)

    @functools.cached_property
    def _stored(self) -> Fingerprint | None:
        """The part of the run's fingerprint that decides its posterior, and not its chains."""
        # That of release 0.1.0 is of another form, and has no trace of the model.
        with contextlib.suppress(KeyError, TypeError):
            if self._posterior.is_sampled and self._posterior.info["kind"] in ("mcmc", "copy"):
                whole = Fingerprint.from_json(self._posterior.info["fingerprint"])
                kept = ("x64", _POTENTIALS_ARGUMENTS)
                return dataclasses.replace(
                    whole,
                    settings={name: x for name, x in whole.settings.items() if name in kept},
                    functions={
                        name: x for name, x in whole.functions.items() if name in _DENSITIES
                    },
                    objects={},
                    steps={},
                    start={},
                )
        return None

    def _traced(self, compared_with: Fingerprint | None) -> Fingerprint:
        call = self._posterior.call
        assert call is not None
        subject = Subject(
            kind="mcmc",
            device=None,
            settings={},
            call=call.arguments,
            functions=[model_function(_DENSITIES[0], call.model, call.arguments)[0]],
            data=closed_over_data(call.model),
        )
        return Fingerprint.take(subject, compared_with)
