"""What a store says of its run, and whether a stored run is this one."""

import dataclasses
import functools
from typing import Any

from .._results.posterior import RunFacts
from .._runtime.model_probe import plate_dims
from .._store.manifest import Manifest
from .._store.target import field_differences, mismatch
from .fingerprint import compare, take_fingerprint
from .request import Plan
from .schedule import Schedule


class Identity:
    """The fingerprint is taken once, and only for a store on disk."""

    def __init__(self, plan: Plan, facts: RunFacts) -> None:
        self._plan, self._facts = plan, facts
        self.drift: list[str] = []
        """How the surroundings differ from those of the run that is being resumed."""

    @functools.cached_property
    def _taken(self) -> tuple[dict[str, Any], dict[str, Any]]:
        plan = self._plan
        fingerprint, trace = take_fingerprint(
            plan.start, plan.program, plan.schedule, plan.settings.method, plan.state
        )
        return fingerprint, plate_dims(trace)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self._taken[0]

    def describe(self) -> dict[str, Any]:
        schedule = {name: n for name, n in vars(self._plan.schedule).items() if name != "num_draws"}
        return {
            "kind": "mcmc",
            "schedule": schedule,
            "lifted_bytes": self._plan.program.recipe.lifted_bytes,
            "facts": vars(dataclasses.replace(self._facts, dims=self._taken[1])),
            "fingerprint": self.fingerprint,
        }

    def check(self, stored: Manifest) -> None:
        plan = self._plan
        target, schedule = plan.settings.target, plan.schedule
        if stored.info.get("kind") != "mcmc":
            raise mismatch(target, ["it was not made by LowMemMCMC"])
        faults, self.drift = compare(stored.info["fingerprint"], self.fingerprint)
        fields = field_differences(stored.schema, plan.selection.schema)
        if set(stored.info["facts"]["recomputed"]) != set(self._facts.recomputed):
            fields.append('the sites that are kept as "recompute" differ')
        faults = [*(f for f in faults if not (fields and "traced program" in f)), *fields]
        was = Schedule(**stored.info["schedule"], num_draws=stored.layout.num_draws)
        if not faults and (
            was.num_draws > schedule.num_draws or was.first_step != schedule.first_step
        ):
            faults.append(
                f"it is for {was.total_steps} steps and {was.num_draws} draws, and this call for "
                f"{schedule.total_steps} and {schedule.num_draws}; num_samples can only grow, and "
                "by a multiple of thinning"
            )
        if stored.layout.lane_width != plan.start.chains.width and not faults:
            faults.append(
                'its chains advanced together, so it needs chain_method="parallel" and no executor'
            )
        if faults:
            raise mismatch(target, faults)
