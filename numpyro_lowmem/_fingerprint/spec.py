"""What a driver tells the job about its call, for the call's fingerprint."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax

from .._chunked.chunking import Chunking
from .._runtime.messages import joined
from .._runtime.types import Arguments, Device, Json, PyTree
from .._store.reader import DiskTable
from .._tracing.jaxpr import Traced

Kind = Literal["mcmc", "prediction", "svi", "map"]


class Results(NamedTuple):
    """What a user's function computes, under labels for people: "the log density of 'y'"."""

    values: dict[str, PyTree]
    draws: dict[str, PyTree]
    """These depend on a random stream, so their dataflow is compared and not their numbers."""
    objective: jax.Array | None = None
    """The scalar whose gradient is compared."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserFunction:
    """A model, a guide, an optimiser, a loss or a `postprocess_fn`, as a function of arrays."""

    name: str
    """As in a sentence: "the model"."""
    compute: Callable[[dict[str, PyTree], PyTree], Results]
    """Takes a point and `held`."""
    point: Callable[[int], dict[str, PyTree]]
    """Gives the inputs, by name, at each of the points at which versions are compared."""
    held: PyTree = None
    """Inputs that are too large to vary or to differentiate."""
    sites: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The kind and the shape of each sample site, in the order in which they are met."""
    written_order: str = ""
    """A hash of the order in which the code has the sites that it draws, if it draws any."""
    tolerance: float = 1e-4
    """How far rounding may move its values, over their size."""
    is_traced_alike: bool = True
    """False if the same code is traced otherwise in each process, as enumeration is."""
    source: object = None
    """The user's own object, from which its code can be reached."""
    is_ours: bool = False
    """Whether its code is this package's, as that of `AutoLowRank` is, and so may be rewritten."""
    calls: str | None = None
    """The name of another function that is traced as a part of this one."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserStep:
    """The user's functions as a kernel, a prediction or a fit puts them together."""

    trace: Callable[[], Traced]
    """Under `unchunked` it must trace anew."""
    is_ours: bool = False
    """Whether it has our kernel or our guide in it, which a later release may rewrite."""
    trace_without_ours: Callable[[], Traced] | None = None
    """The same with a fixed stand-in for our code, if the user has put code around that."""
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
    """These must match exactly."""
    call: Arguments
    functions: Sequence[UserFunction]
    objects: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The settings of a kernel, a guide or a loss. Another version may have more or fewer."""
    data: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Arguments and closed-over arrays. They may differ where it is proven that they are unused."""
    steps: Mapping[str, UserStep | Traced] = dataclasses.field(default_factory=dict)
    """The functions as NumPyro puts them together, with none of our loop around them.

    A bare `Traced` has no code of ours in it.
    """
    enumerates: bool = False
    """Whether the `steps` sum latents out. Funsor does that in the order of a set."""
    start: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    """Where the work begins."""
    surroundings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """What else may change the last bits of the results."""
    only_in_steps: Sequence[str] = ()
    """Code of the user's that no function above shows, and so goes unchecked in other versions."""
    unseen: Sequence[str] = ()
    """What is never checked."""
    chunking: Chunking = dataclasses.field(default_factory=Chunking)
    info: Json = dataclasses.field(default_factory=dict)
    """What the manifest says of the call, beside its fingerprint."""
    released: Callable[[], Json] = dict
    """Makes the fingerprint that release 0.1.0 would have taken."""
    conflicts: Callable[[DiskTable, bool], list[str]] = _no_conflicts
    """Why a stored table with this fingerprint still cannot be resumed.

    It is also told whether the dataflow has proven the functions to be the same.
    """


@dataclasses.dataclass(kw_only=True)
class Comparison:
    """Whether two calls are the same, and how sure that is."""

    faults: list[str] = dataclasses.field(default_factory=list)
    """How the calls differ. They are the same if there is none."""
    drift: list[str] = dataclasses.field(default_factory=list)
    """How their surroundings differ, which may change the last bits of the results."""
    unchecked: list[str] = dataclasses.field(default_factory=list)
    """What may have changed unseen."""
    is_proven: bool = False
    """Whether the dataflow has shown the user's functions to be the same."""

    @property
    def caveat(self) -> str:
        return f"Not checked: {joined(self.unchecked)}." if self.unchecked else ""

    @property
    def drift_warning(self) -> str:
        checked = self.caveat or "The traced programs were checked, and are the same."
        return (
            f"Resuming in other surroundings ({'; '.join(self.drift)}), so the results may not be "
            f"bit-identical to those of an unbroken run. {checked}"
        )
