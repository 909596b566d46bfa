"""Compiling ahead of the first call, and keeping what was compiled for as long as it is of use."""

import collections
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered

from .._runtime.budget import release_freed_memory
from .._runtime.forks import require_own_threads
from .._runtime.hardware import default_device
from .._runtime.sizes import MiB
from .._runtime.types import Device, PyTree, Shape

Program = TypeVar("Program")

AT_ONCE_BYTES = 150 * MiB
"""About what a second compilation takes beside the first."""


def compile_for(
    function: Callable[..., PyTree],
    *examples: PyTree,
    donate: int | None = None,
    quick: bool = False,
) -> Compiled:
    """Compile a function for arrays like `examples`, which may be only shapes.

    :param donate: the position of an argument whose memory the results may take over.
    :param quick: for a function that is called only a few times, spend less on optimising it.
    """
    settings: dict[str, Any] = {"xla_backend_optimization_level": 0} if quick else {}
    return _lower(function, examples, donate).compile(settings)


def compile_for_each(
    function: Callable[..., PyTree],
    calls: Sequence[Sequence[PyTree]],
    *,
    donate: int | None,
    at_once: bool,
) -> list[Compiled]:
    """`compile_for` the examples of several calls.

    `at_once` saves a second or so, and takes `AT_ONCE_BYTES` more.
    """
    *others, last = calls
    with ThreadPoolExecutor(thread_name_prefix="lowmem-compiler") as pool:
        pending = []
        for examples in others:  # NumPyro's handlers are global, so only this thread traces
            pending.append(pool.submit(_lower(function, examples, donate).compile))
            if not at_once:
                wait(pending)
                release_freed_memory()
        compiled = compile_for(function, *last, donate=donate)
        return [*(future.result() for future in pending), compiled]


def _lower(
    function: Callable[..., PyTree], examples: Sequence[PyTree], donate: int | None
) -> Lowered:
    require_own_threads("JAX")
    # With `keep_unused`, JAX 0.12 would keep the program and its constants for ever.
    return jax.jit(function, donate_argnums=() if donate is None else donate).lower(*examples)


def zeros_for(compiled: Compiled, position: int, shapes: list[Shape]) -> Callable[[], list[Any]]:
    """A function that makes zeros for an argument of a compiled function, where it wants them."""

    def zeros() -> list[jax.Array]:
        return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    return jax.jit(zeros, out_shardings=compiled.input_shardings[0][position]).lower().compile()


def shapes_on(device: Device | None, tree: PyTree) -> PyTree:
    """The shapes of a pytree's arrays, for compiling a function that runs on `device`."""
    with jax.ensure_compile_time_eval():  # a forecast compiles inside a trace
        sharding = device and jax.device_put(0, device).sharding
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


class ProgramCache(Generic[Program]):
    """The compiled programs that one object has used most recently. They go when it goes.

    Models are traced afresh at every call, so that they see whatever has changed. The key is the
    identity of that trace, and only compiling is saved.
    """

    def __init__(self, capacity: int = 1) -> None:
        self._capacity = capacity
        self._programs: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()

    def get(
        self,
        key: Hashable,
        build: Callable[[], Program],
        serves: Callable[[Program], bool] = lambda program: True,
    ) -> Program:
        """The program for `key`. It is built unless there is one that `serves`."""
        # These change what a trace is compiled to, and not the trace.
        partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
        key = (key, partitionable, default_device())
        if key not in self._programs or not serves(self._programs[key]):
            self._programs.pop(key, None)
            while len(self._programs) >= self._capacity:  # first, so as not to hold both
                self._programs.popitem(last=False)
            self._programs[key] = build()
        self._programs.move_to_end(key)
        return self._programs[key]


_by_owner: weakref.WeakKeyDictionary[Any, ProgramCache[Any]] = weakref.WeakKeyDictionary()


def cache_of(owner: object) -> ProgramCache[Any]:
    """The cache of an object that is not ours, such as the model of a `log_likelihood` call."""
    try:
        return _by_owner.setdefault(owner, ProgramCache())
    except TypeError:  # it cannot be hashed, or weakly referenced
        return ProgramCache()
