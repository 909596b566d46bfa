"""`Chunking`: whether and how a driver cuts the steps of one call into chunks of rows.

A driver cuts each step as one program, so that no site holds a value for each row. It does so
without being asked where a step would not fit.
"""

import contextlib
import contextvars
import dataclasses
import enum
import itertools
import linecache
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar, cast

import jax
from numpyro import distributions

from .. import _upstream
from .._runtime.messages import escape_unprintable, log_message
from .._runtime.options import format_bytes
from .._runtime.types import Arguments, Json, Model, PyTree, SiteMessage
from .._tiling.graph import Frame
from .._tiling.primitive import run_compiled, tiling_of
from .._tiling.repeated_rows import DistinctCache
from .._tiling.transform import Tiling, evaluate, is_faster_cut
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import is_unchunked
from .._tracing.references import reachable
from .arguments import has_files, has_lazy_columns
from .bad_rows import ParameterValidator, explaining_invalid_parameters
from .model import AutoChunked, Chunked, collecting_rows
from .recording import call_in_chunks

T = TypeVar("T")
OptionalModel = TypeVar("OptionalModel", bound=Model | None)

INFO_KEYS = "is_chunked_unasked", "traces_files"
"""The keys of a manifest's `info` that hold the mode."""
_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE_PATH = str(Path(__file__).parents[1])
_DISTRIBUTIONS_PATH = str(Path(distributions.__file__).parent)
_MAX_NOTES = 5

_is_in_step = contextvars.ContextVar("is_in_step", default=False)


class ChunkMode(enum.Enum):
    """Whether a call is chunked, and who decided that."""

    OFF = enum.auto()
    ASKED = enum.auto()
    """The user has called `chunked`."""
    UNASKED = enum.auto()
    """The driver chunks the model, which gets its arguments unchanged."""
    UNASKED_WITH_FILES = enum.auto()
    """The driver chunks the model, which gets traced arrays in place of those in files."""


@dataclasses.dataclass
class Chunking:
    """The chunking of one call: its mode, its chunk sizes, and what could not be cut."""

    mode: ChunkMode | None = ChunkMode.OFF
    """With `None` the first program decides: it is cut if its shapes say that this is faster."""
    size: int | None = None
    """The chunk size that the user gave."""
    on_accelerator: bool | None = None
    """Whether an accelerator computes the steps, if they do not run on this process's device."""
    stored: dict[str, int] = dataclasses.field(default_factory=dict)
    """The `sizes` with which a resumed run began."""
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The step's chunk sizes, by number of rows. They decide the last bits, and so are stored."""
    uncut: dict[str, int] = dataclasses.field(default_factory=dict)
    """A note on each line of the user's code that holds all the rows, with the bytes."""
    announcement: str = ""
    """Why the call is chunked unasked, until `announce` has said it."""
    _rows: set[int] = dataclasses.field(default_factory=set)
    _distinct: DistinctCache = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        *functions: object,
        call: Arguments | None = None,
        info: Json | None = None,
        if_faster: bool = False,
    ) -> Self:
        """Choose the mode: as the user asked, as the data needs, or as the stored `info` says.

        Failing those it is off, or with `if_faster` left to the first program.
        """
        stored = dict((info or {}).get("chunk_sizes", {}))
        if asked := [x for x in reachable(*functions) if type(x) is Chunked]:
            size = min((x.size for x in asked if x.size), default=None)
            return cls(ChunkMode.ASKED, size, stored=stored)
        if call is not None and has_lazy_columns(call):
            return cls(ChunkMode.UNASKED_WITH_FILES, stored=stored)
        if info:
            is_unasked, traces_files = map(info.get, INFO_KEYS)
            unasked = ChunkMode.UNASKED_WITH_FILES if traces_files else ChunkMode.UNASKED
            return cls(unasked if is_unasked else ChunkMode.OFF, stored=stored)
        return cls(None if if_faster and not _upstream.runs_eagerly() else ChunkMode.OFF)

    @classmethod
    def for_kernel(cls, *functions: object) -> Self:
        """Choose the mode for a kernel that cuts its own steps. It is off if a driver chose so."""
        return cls() if _is_in_step.get() else cls.of(*functions, if_faster=True)

    @property
    def is_on(self) -> bool | None:
        """Whether the call is chunked, or `None` if that is not decided yet."""
        return None if self.mode is None else self.mode is not ChunkMode.OFF

    @property
    def is_unasked(self) -> bool:
        return self.mode in (ChunkMode.UNASKED, ChunkMode.UNASKED_WITH_FILES)

    @property
    def traces_files(self) -> bool:
        return self.mode is ChunkMode.UNASKED_WITH_FILES

    @property
    def info(self) -> Json:
        """The entries for a manifest's `info`."""
        sizes = {"chunk_sizes": self.sizes} if self.sizes else {}
        flags = zip(INFO_KEYS, (self.is_unasked, self.traces_files), strict=True)
        return sizes | {key: True for key, flag in flags if flag}

    @property
    def differs_from_stored(self) -> bool:
        """Whether the user's chunk size is not one with which the resumed run began."""
        return bool(self.size and self.stored and self.size not in self.stored.values())

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes on the largest values that could not be cut."""
        return tuple(sorted(self.uncut, key=self.uncut.__getitem__, reverse=True)[:_MAX_NOTES])

    def escalate(self, call: Arguments, needed: int) -> "Chunking | None":
        """Return the chunking to try next, if any, for a call whose `needed` bytes do not fit.

        Files are traced last: JAX copies a 64-bit file whole, but the model may need it in NumPy.
        """
        if not self.is_on:
            mode = ChunkMode.UNASKED
        elif self.mode is ChunkMode.UNASKED and has_files(call):
            mode = ChunkMode.UNASKED_WITH_FILES
        else:
            return None
        announcement = self.announcement or (
            f"a step over all the rows needs {format_bytes(needed)} and does not fit, so it takes "
            "them in chunks. The results are the same, up to rounding."
        )
        return Chunking(mode, announcement=announcement)

    def announce(self) -> None:
        """Tell the user why the call is chunked. Call it once the call is sure to start."""
        if self.announcement:
            log_message(self.announcement)
        self.announcement = ""

    def wrapped(self, function: OptionalModel) -> OptionalModel:
        """Return the user's function for use outside a step: chunked, if the mode is unasked."""
        if function is None or not self.is_unasked:
            return function
        return cast(OptionalModel, AutoChunked(function, self.traces_files))

    @contextlib.contextmanager
    def wrap_attributes(self, attributes: Iterable[tuple[object, str]]) -> Iterator[None]:
        """Temporarily replace the function in each of these attributes by its `wrapped` form."""
        with contextlib.ExitStack() as stack:
            for owner, name in attributes if self.is_unasked else ():
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, self.wrapped(getattr(owner, name)))
            yield

    def cut(self, function: Callable[..., PyTree], is_step: bool = False) -> Callable[..., PyTree]:
        """Cut a function as one program. Its first argument is its state, and any others are data.

        With `is_step`, its chunk sizes go into `sizes`, and a resumed run keeps them.
        """

        def in_chunks(state: PyTree, *data: PyTree) -> PyTree:
            # Under `unchunked`, a fingerprint is being taken or a larger step will be cut.
            if self.mode is ChunkMode.OFF or is_unchunked():
                token = _is_in_step.set(True)
                try:
                    return function(state, *data)
                finally:
                    _is_in_step.reset(token)
            with collecting_rows(self._rows):
                traced = Traced.of(lambda state: function(state, *data), state)
            if self.mode is None:
                is_worth_it = is_faster_cut(traced, state, self._new_tiling()) or self._rows
                self.mode = ChunkMode.UNASKED if is_worth_it else ChunkMode.OFF
            return self._evaluate(traced, state, is_step) if self.is_on else traced(state)

        return in_chunks

    def fuse(self, traced: Traced) -> Traced:
        """Cut a traced function as one program, if it calls a chunked model."""
        if tiling_of(traced) is None:
            return traced
        return traced.trace_alike(lambda arguments: self._evaluate(traced, arguments))

    def first_call(
        self, function: Callable[[], T], model: Model | None, call: Arguments, *roots: object
    ) -> T:
        """Run an eager `init` as one cut program, and fill in the arrays that the `roots` keep."""
        if not self.is_on or is_unchunked():
            return function()
        watch, tiling = ParameterValidator(), self._new_tiling()

        def unchunked_call() -> T:
            with collecting_rows(self._rows), watch:
                result = function()
            tiling.rows |= self._rows
            return result

        def compute(traced: Traced) -> list[jax.Array]:
            return run_compiled(Traced.of(lambda: self._evaluate(traced, ())))

        roots = watch, model, call, *roots
        with explaining_invalid_parameters(model, call):
            result = call_in_chunks(unchunked_call, roots, tiling, _drop_unneeded_values, compute)
        watch.require_valid()
        return result

    def _new_tiling(self) -> Tiling:
        return Tiling(set(self._rows), self.size, self.on_accelerator, distinct=self._distinct)

    def _evaluate(self, traced: Traced, arguments: PyTree, is_step: bool = False) -> PyTree:
        tiling = self._new_tiling()
        if (inner := tiling_of(traced)) is not None:
            tiling.rows, tiling.size = tiling.rows | inner.rows, tiling.size or inner.size
        if is_step and not self.size:
            # Release 0.2.0 stored sizes by site name. They were for another loop, and are ignored.
            known = (self.stored | self.sizes).items()
            tiling.sizes = {int(rows): size for rows, size in known if rows.isdigit()}
        results = evaluate(traced, arguments, tiling)
        if is_step:
            self.sizes.update((str(rows), size) for rows, size in tiling.sizes.items())
        for frames, name, value in tiling.uncut:
            if max(value.shape) > min(tiling.sizes.values()) and (line := _find_user_line(frames)):
                note = f"{line}: its `{name}` holds all the rows at once, in shape {value.shape}."
                self.uncut[note] = value.nbytes
        return results

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_distinct": {}}


def _drop_unneeded_values(sites: list[SiteMessage]) -> None:
    """Keep only the shapes of the values that a guide does not need from its prototype trace."""
    for site in sites:
        is_latent = site["type"] == "sample" and not site["is_observed"]
        is_needed = is_latent or site["type"] in ("param", "mutable")
        is_subsample = site["type"] == "plate" and site["args"][1] not in (None, site["args"][0])
        value = site["value"]
        if not (is_needed or is_subsample) and isinstance(value, jax.core.Tracer) and value.shape:
            site["value"] = jax.ShapeDtypeStruct(value.shape, value.dtype)


def _find_user_line(frames: Sequence[Frame]) -> str | None:
    """Describe the innermost line of a model, or else of a distribution. A kernel has neither."""
    inside = list(itertools.takewhile(lambda x: not x[0].startswith(_PACKAGE_PATH), frames))
    of_user = (x for x in inside if not x[0].startswith(_LIBRARY_PATHS))
    of_distributions = (x for x in inside if x[0].startswith(_DISTRIBUTIONS_PATH))
    for file, number in itertools.chain(of_user, of_distributions):
        return escape_unprintable(f"{file}:{number} ({linecache.getline(file, number).strip()})")
    return None
