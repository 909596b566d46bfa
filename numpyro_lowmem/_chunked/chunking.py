"""`Chunking`: how a driver takes the rows of one call. It cuts whole steps, so that no site holds
a value for each row, and it does so unasked where a step would not fit."""

import contextlib
import contextvars
import dataclasses
import itertools
import linecache
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
from numpyro import distributions

from .. import _upstream
from .._runtime.messages import plain, say
from .._runtime.options import format_bytes
from .._runtime.types import Arguments, Json, Model, PyTree, SiteMessage
from .._tiling.primitive import run, tiling_of
from .._tiling.transform import Tiling, evaluate, is_faster_cut
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import is_unchunked, unchunked
from .._tracing.references import reachable
from .arguments import has_files, has_lazy_columns
from .bad_rows import ParameterWatch, naming_rows
from .model import Chunked, Unasked, declared_rows
from .recording import recorded

Function = TypeVar("Function", bound=Callable[..., Any] | None)

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OURS = str(Path(__file__).parents[1])
_DISTRIBUTIONS = str(Path(distributions.__file__).parent)
_MOST_NOTES = 5
INFO_KEYS = "is_chunked_unasked", "traces_files"

_is_in_step = contextvars.ContextVar("is_in_step", default=False)


@dataclasses.dataclass
class Chunking:
    """Whether a call is cut into chunks, and how."""

    is_on: bool | None = False
    """`None` leaves it to the first program: it is cut if its shapes say that this is faster."""
    is_unasked: bool = False
    traces_files: bool = False
    """Whether a model that is chunked unasked gets traced arrays for those in files."""
    size: int | None = None
    """The user's own."""
    on_accelerator: bool | None = None
    """Whether an accelerator computes the steps, where that is not this process's device."""
    stored: dict[str, int] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The step's, by the number of rows. They decide the last bits, and so are stored."""
    held: dict[str, int] = dataclasses.field(default_factory=dict)
    """A sentence on each line of the user's that holds all the rows, with the bytes."""
    announcement: str = ""
    _rows: set[int] = dataclasses.field(default_factory=set)
    _distinct: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        *functions: object,
        call: Arguments | None = None,
        info: Json | None = None,
        if_faster: bool = False,
    ) -> Self:
        """As the user has asked, as the call's data needs, or as the run with this `info` began."""
        stored = dict((info or {}).get("chunk_sizes", {}))
        if asked := [x for x in reachable(*functions) if type(x) is Chunked]:
            return cls(
                True, size=min((x.size for x in asked if x.size), default=None), stored=stored
            )
        if call is not None and has_lazy_columns(call):
            return cls(True, is_unasked=True, traces_files=True, stored=stored)
        if info:
            is_on, traces_files = (bool(info.get(key)) for key in INFO_KEYS)
            return cls(is_on, is_on, traces_files, stored=stored)
        return cls(None if if_faster and not _upstream.runs_eagerly() else False)

    @classmethod
    def within_step(cls, *functions: object) -> Self:
        """For a kernel that cuts its own steps, unless a driver has decided that for it."""
        return cls() if _is_in_step.get() else cls.of(*functions, if_faster=True)

    def stronger(self, call: Arguments, needed: int) -> "Chunking | None":
        """What to try next, if anything, for a call that needs so many bytes and does not fit.

        Files are traced last. JAX copies a 64-bit one whole, but the model may need it in NumPy.
        """
        if self.is_on and (self.traces_files or not self.is_unasked or not has_files(call)):
            return None
        announcement = self.announcement or (
            f"a step over all the rows needs {format_bytes(needed)} and does not fit, so it takes "
            "them in chunks. The results are the same, up to rounding."
        )
        return Chunking(True, True, bool(self.is_on), announcement=announcement)

    def announce(self) -> None:
        """Say why the call is chunked, now that it is known to start."""
        if self.announcement:
            say(self.announcement)
        self.announcement = ""

    @property
    def info(self) -> Json:
        """What a manifest says of it."""
        sizes = {"chunk_sizes": self.sizes} if self.sizes else {}
        flags = zip(INFO_KEYS, (self.is_unasked, self.traces_files), strict=True)
        return sizes | {key: True for key, flag in flags if flag}

    @property
    def differs_from_stored(self) -> bool:
        return bool(self.size and self.stored and self.size not in self.stored.values())

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(sorted(self.held, key=self.held.__getitem__, reverse=True)[:_MOST_NOTES])

    def wrapped(self, function: Function) -> Function:
        """The user's function as it is to be called outside a step. It may be `None`."""
        if function is None or not self.is_unasked:
            return function
        return Unasked(function, self.traces_files)  # type: ignore[return-value]

    @contextlib.contextmanager
    def wrapping(self, attributes: Iterable[tuple[object, str]]) -> Iterator[None]:
        """Have the functions in some objects' attributes `wrapped` for a while."""
        with contextlib.ExitStack() as stack:
            for owner, name in attributes if self.is_unasked else ():
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, self.wrapped(getattr(owner, name)))
            yield

    def cut(self, function: Callable[..., PyTree], is_step: bool = False) -> Callable[..., PyTree]:
        """The function, cut as one. Its first argument is its state, and any others are data."""

        def in_chunks(state: PyTree, *data: PyTree) -> PyTree:
            # A fingerprint is being taken, or a larger step will be cut.
            if self.is_on is False or is_unchunked():
                token = _is_in_step.set(True)
                try:
                    return function(state, *data)
                finally:
                    _is_in_step.reset(token)
            with self._unchunked():
                traced = Traced.of(lambda state: function(state, *data), state)
            if self.is_on is None:
                is_faster = is_faster_cut(traced, state, self._tiling())
                self.is_on = self.is_unasked = is_faster or bool(self._rows)
            return self._evaluate(traced, state, is_step) if self.is_on else traced(state)

        return in_chunks

    def fused(self, traced: Traced) -> Traced:
        """A traced function, cut as one if it calls a chunked model."""
        if tiling_of(traced) is None:
            return traced
        return traced.through(lambda arguments: self._evaluate(traced, arguments, is_step=False))

    def _evaluate(self, traced: Traced, arguments: PyTree, is_step: bool) -> PyTree:
        tiling = self._tiling()
        if (own := tiling_of(traced)) is not None:
            tiling.rows, tiling.size = tiling.rows | own.rows, tiling.size or own.size
        if is_step and not self.size:
            # Release 0.2.0 stored them by the names of the sites, and its loop is gone.
            known = (self.stored | self.sizes).items()
            tiling.sizes = {int(rows): size for rows, size in known if rows.isdigit()}
        results = evaluate(traced, arguments, tiling)
        if is_step:
            self.sizes.update((str(rows), size) for rows, size in tiling.sizes.items())
        for frames, name, value in tiling.held:
            if max(value.shape) > min(tiling.sizes.values()) and (line := _users_line(frames)):
                note = f"{line}: its `{name}` holds all the rows at once, in shape {value.shape}."
                self.held[note] = value.nbytes
        return results

    def first_call(
        self, function: Callable[[], Any], model: Model | None, call: Arguments, *roots: object
    ) -> Any:
        """Call an `init`, which would run eagerly, as one program. The `roots` keep parts of it."""
        if not self.is_on or is_unchunked():
            return function()
        watch, tiling = ParameterWatch(), self._tiling()

        def whole() -> Any:
            with self._unchunked(), watch:
                result = function()
            tiling.rows |= self._rows
            return result

        def compute(traced: Traced) -> Any:
            return run(Traced.of(lambda: self._evaluate(traced, (), is_step=False)))

        with naming_rows(model, call):
            result = recorded(whole, [watch, model, call, *roots], tiling, compute, _only_latents)
        watch.require_valid()
        return result

    def _tiling(self) -> Tiling:
        return Tiling(set(self._rows), self.size, self.on_accelerator, distinct=self._distinct)

    @contextlib.contextmanager
    def _unchunked(self) -> Iterator[None]:
        token = declared_rows.set(self._rows)
        try:
            with unchunked():
                yield
        finally:
            declared_rows.reset(token)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_distinct": {}}


def _only_latents(sites: list[SiteMessage]) -> None:
    """A guide keeps its model's first trace. Of values for the rows it needs only the latents'."""
    for site in sites:
        is_latent = site["type"] == "sample" and not site["is_observed"]
        is_needed = is_latent or site["type"] in ("param", "mutable")
        is_subsample = site["type"] == "plate" and site["args"][1] not in (None, site["args"][0])
        value = site["value"]
        if not (is_needed or is_subsample) and isinstance(value, jax.core.Tracer) and value.shape:
            site["value"] = jax.ShapeDtypeStruct(value.shape, value.dtype)


def _users_line(frames: Sequence[tuple[str, int]]) -> str | None:
    """The innermost line of a model, or else of a distribution. A kernel's own work has neither."""
    inside = list(itertools.takewhile(lambda frame: not frame[0].startswith(_OURS), frames))
    users = (frame for frame in inside if not frame[0].startswith(_LIBRARIES))
    lines = itertools.chain(users, (x for x in inside if x[0].startswith(_DISTRIBUTIONS)))
    for file, number in lines:
        return plain(f"{file}:{number} ({linecache.getline(file, number).strip()})")
    return None
