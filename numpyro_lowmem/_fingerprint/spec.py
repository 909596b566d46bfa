"""The types in which a driver describes its call for fingerprinting, and gets the comparison."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax

from .._chunked.chunking import Chunking
from .._runtime.messages import join_phrases
from .._runtime.types import Arguments, Device, Json, PyTree
from .._store.reader import DiskTable
from .._tracing.jaxpr import Traced
from .environment import environment

Kind = Literal["mcmc", "prediction", "svi", "map"]


class Results(NamedTuple):
    """The results of a user's function, by readable labels such as "the log density of 'y'"."""

    values: dict[str, PyTree]
    draws: dict[str, PyTree]
    """Results that depend on a random stream. Only their dataflow is compared, not their values."""
    objective: jax.Array | None = None
    """The scalar whose gradient is compared."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserFunction:
    """A model, a guide, an optimiser, a loss or a `postprocess_fn`, as a function of arrays."""

    name: str
    """The name as messages use it, such as "the model"."""
    compute: Callable[[dict[str, PyTree], PyTree], Results]
    """Computes the results from a point and `held`."""
    point: Callable[[int], dict[str, PyTree]]
    """Returns the inputs, by name, at the numbered point of the numeric check."""
    held: PyTree = None
    """Inputs that are too large to vary or to differentiate."""
    sites: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The kind and the shape of each sample site, in the order in which they are met."""
    written_order: str = ""
    """A hash of the order in which the source code samples its latents, if it draws any."""
    tolerance: float = 1e-4
    """The relative change of its values that rounding may cause."""
    is_traced_alike: bool = True
    """False if the same code gives another trace in each process, as enumeration does."""
    source: object = None
    """The user's own object, from which its code can be reached."""
    is_ours: bool = False
    """Whether this is our own code, such as `AutoLowRank`, which a release may rewrite."""
    calls: str | None = None
    """The name of another function that is traced as a part of this one."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserStep:
    """The user's functions as a kernel, a prediction or a fit composes them."""

    trace: Callable[[], Traced]
    """Traces the step. Under `unchunked` it must not return a cached trace."""
    is_ours: bool = False
    """Whether the step contains our kernel or our guide, which a release may rewrite."""
    trace_without_ours: Callable[[], Traced] | None = None
    """Traces the step with a fixed stub for our code, if the user has wrapped that code."""
    source: object = None
    """As in `UserFunction`."""


def _no_conflicts(table: DiskTable, is_proven: bool) -> list[str]:
    return []


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSpec:
    """Everything that decides the results of a call."""

    kind: Kind
    device: Device | None
    settings: Mapping[str, str]
    """Values that must match exactly."""
    call: Arguments
    functions: Sequence[UserFunction]
    objects: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The settings of a kernel, a guide or a loss. Another version may have more or fewer."""
    data: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Arguments and closed-over arrays. They may differ if the traces prove them unused."""
    steps: Mapping[str, UserStep | Traced] = dataclasses.field(default_factory=dict)
    """The functions as NumPyro composes them, without our loop.

    A bare `Traced` contains none of our code.
    """
    enumerates: bool = False
    """Whether the `steps` sum latents out. Funsor does that in the order of a set."""
    start: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    """The initial values."""
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The driver's additions to the environment, which may change how results round."""
    only_in_steps: Sequence[str] = ()
    """Descriptions of user code that only `steps` show, and so is unchecked in other versions."""
    unseen: Sequence[str] = ()
    """Descriptions of whatever is never checked."""
    chunking: Chunking = dataclasses.field(default_factory=Chunking)
    info: Json = dataclasses.field(default_factory=dict)
    """Entries for the manifest's `info`, beside the fingerprint."""
    v1_fingerprint: Callable[[], Json] = dict
    """Makes the fingerprint that release 0.1.0 would have taken, without its environment."""
    conflicts: Callable[[DiskTable, bool], list[str]] = _no_conflicts
    """Returns the reasons why a stored table with this fingerprint still cannot be resumed.

    Its second argument is whether the dataflow has proven the functions to be the same.
    """

    def full_environment(self) -> dict[str, str]:
        """Return the versions and the device, with the driver's additions."""
        return {**environment(self.device), **self.environment}


@dataclasses.dataclass(kw_only=True)
class Comparison:
    """The differences between two calls, and the limits of the check."""

    faults: list[str] = dataclasses.field(default_factory=list)
    """How the calls differ. They are the same if there is none."""
    drift: list[str] = dataclasses.field(default_factory=list)
    """How their environments differ, which may change the last bits of the results."""
    unchecked: list[str] = dataclasses.field(default_factory=list)
    """Descriptions of the changes that the check could not have detected."""
    is_proven: bool = False
    """Whether the dataflow has shown the user's functions to be the same."""

    @property
    def caveat(self) -> str:
        return f"Not checked: {join_phrases(self.unchecked)}." if self.unchecked else ""

    @property
    def drift_warning(self) -> str:
        checked = self.caveat or "The traced programs were checked, and are the same."
        return (
            f"Resuming in another environment ({'; '.join(self.drift)}), so the results may not "
            f"be bit-identical to those of an unbroken run. {checked}"
        )
