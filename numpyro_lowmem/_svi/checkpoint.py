"""A fit's store: its losses as draws, and its state in the commit record, as for MCMC."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._collect.collector import SampleCollector
from .._collect.pipeline import Block, restore_state
from .._runtime import digest, pacing
from .._runtime.forecast import tree_bytes
from .._runtime.messages import say, warn
from .._runtime.sizes import MiB
from .._store.location import as_argument
from .._store.manifest import Manifest
from .._store.schema import Field, Schema
from .._store.target import Target, mismatch
from .loop import MOST_STEPS_PER_CALL, Loop

# The loop waits for each commit, as it would overwrite the state, so large ones are rare.
_CHECKPOINT_BYTES_PER_SECOND = 2 * MiB


class Checkpoints:
    """Constructing it opens the store and, on resume, puts the last commit into the loop."""

    def __init__(
        self, target: Target, loop: Loop, num_steps: int, settings: dict[str, str], device: Any
    ) -> None:
        self._loop, self._target, self._num_steps = loop, target, num_steps
        self._nbytes = tree_bytes(loop.shapes)
        program = digest.program_digests([loop.lifted.jaxpr], loop.lifted.constants)
        self._fingerprint = {
            "settings": settings,
            "program": program,
            "environment": digest.environment(device),
        }
        described = dataclasses.replace(
            target,
            describe=lambda: {"kind": "svi", "fingerprint": self._fingerprint},
            check=self._check,
            checkpoint_bytes=self._nbytes,
        )
        self._collector = SampleCollector(
            num_steps, store=described, block_size=MOST_STEPS_PER_CALL
        )
        dtype = loop.lifted.shapes[1].dtype.name
        self._collector._open(Schema((Field("loss", target.table, (), dtype, dtype),), {"loss": 0}))
        self._committed, self._committed_at = 0, time.monotonic()

    def restore(self) -> np.ndarray:
        """The losses so far."""
        commit = self._collector._readable().last_commit(0)
        if commit.count:
            self._loop.carry = restore_state(self._loop.shapes, commit)
        self._committed = commit.count
        return np.array(self._collector.to_numpy()["loss"])

    def commit(self, losses: Callable[[], np.ndarray], now: bool = False) -> None:
        waited, step = time.monotonic() - self._committed_at, self._loop.step
        is_due = self._nbytes <= waited * _CHECKPOINT_BYTES_PER_SECOND or self._nbytes < MiB
        is_late = waited + self._loop.pace.seconds > pacing.COMMIT_SECONDS
        if step > self._committed and (now or is_due or is_late):
            state = jax.tree.leaves(self._loop.carry)
            new = losses()[self._committed :]
            self._collector._submit(Block(0, len(new), [new], state=state))
            self._collector.flush()
            self._committed, self._committed_at = step, time.monotonic()

    def leave(self, cause: str) -> None:
        assert self._target.root is not None
        self._collector._leave()
        say(
            f"stopped by {cause}, with {self._committed} steps committed. To go on, run it again "
            f'with store={as_argument(self._target.root)}, if_exists="resume".'
        )

    def close(self) -> None:
        self._collector.close()

    def _check(self, stored: Manifest) -> None:
        if stored.info.get("kind") != "svi":
            raise mismatch(self._target, ["it was not made by LowMemSVI.fit"])
        changed = "the model, the guide, the optimiser or the loss, or data that they use,"
        faults, drift = digest.compare_programs(
            stored.info["fingerprint"], self._fingerprint, changed
        )
        if stored.layout.num_draws > self._num_steps:
            faults.append(f"it is for {stored.layout.num_draws} steps, and num_steps can only grow")
        if faults:
            raise mismatch(self._target, faults)
        if drift:
            warn(digest.drift_warning(drift))
