"""A function of one draw, compiled once and mapped over batches of draws."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _upstream
from .._collect.placement import BLOCK_BYTES
from .._collect.pool import BlockPool
from .._runtime.budget import available_memory, release_freed_memory, usable_cores
from .._runtime.constants import copied_bytes
from .._runtime.devices import computing_on, uses_x64
from .._runtime.digest import ProgramSurvey
from .._runtime.forecast import device_room, temporary_bytes
from .._runtime.messages import warn
from .._runtime.sizes import format_bytes
from .._runtime.timing import Stopwatch, device_names
from .rows import Rows

# Batches of inputs alive at once: in use, read ahead, and the chunk that they are cut from.
_INPUT_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Stage:
    """A traced function, cut down to the outputs that are wanted and the inputs that they need."""

    jaxpr: Any
    constants: list[Any]
    """Passed in, as stock's `lax.map` passes them. Compiled in, they would be copied, and XLA
    would fold them with other rounding."""
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    """The names of the rows that it reads and writes."""
    shapes: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(
        cls,
        closed: Any,
        constants: list[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        wanted: Any,
    ) -> "Stage":
        """`inputs` and `outputs` name the arguments and results of the jaxpr `closed`."""
        keep = [name in wanted for name in outputs]
        jaxpr, constants, used = _upstream.prune_jaxpr(closed, keep, constants)
        return cls(
            jaxpr,
            constants,
            tuple(name for name, is_used in zip(inputs, used, strict=True) if is_used),
            tuple(name for name in outputs if name in wanted),
            tuple(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in jaxpr.outvars),
        )

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(shape.shape) * shape.dtype.itemsize for shape in self.shapes)

    @property
    def intermediate_bytes(self) -> int:
        """Every value that it makes for one draw: more than XLA will ever hold at once."""
        made = (var.aval for equation in self.jaxpr.eqns for var in equation.outvars)
        return sum(aval.size * aval.dtype.itemsize for aval in made if hasattr(aval, "dtype"))


class Mapper:
    """Runs stages, one after the other, over the rows of some inputs.

    `executables` is a cache that outlives it. A model is traced afresh on every call, as in
    stock, so that it sees whatever has changed; an equal trace reuses the compiled code.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        rows: Mapping[Any, Rows],
        *,
        vectorize: bool,
        budget: int,
        device: Any,
        executables: dict[Any, Any],
    ) -> None:
        self.stages = stages
        made = {name for stage in stages[:-1] for name in stage.outputs}
        needed = dict.fromkeys(n for stage in stages for n in stage.inputs if n not in made)
        self.rows = {name: rows[name] for name in needed}
        self.vectorize, self._budget, self._device = vectorize, budget, device
        self._executables = executables
        self._constants = jax.device_put([stage.constants for stage in stages], device)
        self.copied_bytes = copied_bytes(x for stage in stages for x in stage.constants)
        self.survey = ProgramSurvey(*(stage.jaxpr for stage in stages))
        self._size = 0

    @property
    def shapes(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return self.stages[-1].shapes

    def fit(self, most: int, exact: bool = False) -> int:
        """Choose the batch size, at most `most`, and compile. With `exact`, take it on trust."""
        size = most
        if not exact:
            between = sum(stage.row_bytes for stage in self.stages[:-1])
            spread = sum(stage.intermediate_bytes for stage in self.stages) * self.vectorize
            size = min(
                most,
                min(BLOCK_BYTES, self._budget // (2 * _INPUT_COPIES)) // max(self.input_bytes, 1),
                min(2 * BLOCK_BYTES, self._budget // 4) // max(between, 1),
                self._room() // max(spread, 1),
            )
        self._compile(max(size, 1))
        while not exact and self._size > 1 and self._needs() > self._room() + self._least_needs():
            self._compile(self._size // 2)
        return self._size

    @property
    def input_bytes(self) -> int:
        """Of one draw."""
        return sum(rows.row_bytes for rows in self.rows.values())

    @property
    def temporary_bytes(self) -> int:
        return temporary_bytes(self._compiled)

    @property
    def most_threads(self) -> int:
        """How many batches may run at once. Threads share the cores of one CPU device."""
        placed = jax.tree.leaves(self._compiled.output_shardings)
        on_one_cpu = all([d.platform for d in s.device_set] == ["cpu"] for s in placed)
        if not on_one_cpu or self.survey.calls_python:
            return 1
        each = self._needs() + self._size * self.input_bytes
        return max(min(usable_cores(), self._room() // max(each, 1)), 1)

    def batches(
        self,
        spans: Sequence[tuple[int, int]],
        consume: Callable[[int, int, list[Any]], Future[Any]],
        watch: Stopwatch | None = None,
        threads: int = 1,
        is_over: Callable[[], bool] = bool,
    ) -> None:
        """Map over each `(start, stop)` of `spans`, and pass on `(start, count, arrays)`, in order.

        The next batch is read while `threads` are computed, and the one before is consumed. The
        arrays are reused when the future from `consume` is done.
        """
        watch, todo, x64 = watch or Stopwatch(), _cut(spans, self._size), uses_x64()
        watch.workers = threads = max(min(threads, len(todo)), 1)
        under_way: collections.deque[tuple[int, int, Future[Any]]] = collections.deque()

        def compute(reading: Future[Any], count: int) -> list[Any]:
            with watch.measuring("waiting_on_store", shared=True):
                inputs = reading.result()
            with watch.measuring("sampling", shared=True), jax.enable_x64(x64):
                return self._call(inputs, count)

        with (
            ThreadPoolExecutor(1, thread_name_prefix="lowmem-reader") as reader,
            ThreadPoolExecutor(threads, thread_name_prefix="lowmem-batch") as computers,
        ):
            ahead = reader.submit(self._read, *todo[-1]) if todo else None
            while (todo or under_way) and not is_over():
                while ahead is not None and len(under_way) < threads:
                    start, stop = todo.pop()
                    under_way.append((start, stop, computers.submit(compute, ahead, stop - start)))
                    ahead = reader.submit(self._read, *todo[-1]) if todo else None
                start, stop, future = under_way[0]
                try:
                    arrays = future.result()
                except jax.errors.JaxRuntimeError as error:
                    wait([*(future for _, _, future in under_way), *filter(None, [ahead])])
                    self._shrink(error)
                    todo = _cut([*(batch[:2] for batch in under_way), *todo[::-1]], self._size)
                    under_way.clear()
                    ahead = reader.submit(self._read, *todo[-1])
                    continue
                under_way.popleft()
                watch.count(stop - start)
                watch.device = watch.device or device_names(arrays)
                with watch.measuring("waiting_on_store", shared=True):
                    self._pool.give(arrays, consume(start, stop - start, arrays))

    def compute(self, start: int, stop: int) -> Iterator[list[np.ndarray]]:
        """The results for some rows, batch by batch, with nothing overlapped or reused."""
        for first, last in reversed(_cut([(start, stop)], self._size)):
            arrays = self._call(self._read(first, last), last - first)
            yield [np.asarray(array)[: last - first] for array in arrays]

    def _read(self, start: int, stop: int) -> list[np.ndarray]:
        held = self._budget // (2 * _INPUT_COPIES * max(len(self.rows), 1))
        return [rows.read(start, stop - start, self._size, held) for rows in self.rows.values()]

    def _call(self, inputs: list[np.ndarray], count: int) -> list[Any]:
        arrays = self._compiled(self._pool.take(), self._constants, inputs, np.int32(count))
        return jax.block_until_ready(arrays)

    def _shrink(self, error: Exception) -> None:
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise error
        if self._size == 1:
            raise MemoryError(
                f"The device ran out of memory on a single draw, which needs about "
                f"{format_bytes(self._needs())}. Return fewer sites, or pass device='cpu'."
            ) from error
        warn(
            f"The device ran out of memory on {self._size} draws; going on with {self._size // 2}."
        )
        self._compile(self._size // 2)

    def _needs(self) -> int:
        return self.temporary_bytes + 2 * self._size * self.stages[-1].row_bytes

    def _least_needs(self) -> int:
        """The model's own step, which no batch size can shrink."""
        return sum(stage.intermediate_bytes + 2 * stage.row_bytes for stage in self.stages)

    def _room(self) -> int:
        """What a batch may take of the device. On the CPU, that comes out of the budget."""
        if (free := device_room(self._device)) is not None:
            return free // 2
        return min(self._budget // 2, available_memory() // 2, 8 * BLOCK_BYTES)

    def _compile(self, size: int) -> None:
        self._size = size
        key = self._key()
        if key not in self._executables or self.survey.calls_python:
            self._executables.clear()
            self._executables[key] = self._build()
        self._compiled, new_block = self._executables[key]
        self._pool = BlockPool(new_block)
        release_freed_memory()

    def _key(self) -> Any:
        text = "".join(f"{stage.jaxpr}{stage.inputs}{stage.outputs}" for stage in self.stages)
        placed = tuple(leaf.sharding for leaf in jax.tree.leaves(self._constants))
        # The text abbreviates the constants that JAX has left inside.
        inside = self.survey.digests()["constants"]
        digest = hashlib.sha256(text.encode()).digest()
        return digest, inside, placed, self._size, self.vectorize, self._device

    def _build(self) -> tuple[Any, Callable[[], list[Any]]]:
        size, names, vectorize = self._size, list(self.rows), self.vectorize
        # Not the stages' constants: the cache must not keep a user's old data alive.
        stages = [dataclasses.replace(stage, constants=[]) for stage in self.stages]

        def zeros(stage: Stage = stages[-1]) -> list[Any]:
            return [jnp.zeros((size, *shape.shape), shape.dtype) for shape in stage.shapes]

        def predict_batch(block: list[Any], constants: Any, inputs: list[Any], count: Any) -> Any:
            known = dict(zip(names, inputs, strict=True))
            for stage, own in zip(stages, constants, strict=True):
                into = block if stage is stages[-1] else zeros(stage)
                arguments = [known[name] for name in stage.inputs]
                into = _map_stage(
                    stage.jaxpr, own, arguments, into, size if vectorize else None, count
                )
                known.update(zip(stage.outputs, into, strict=True))
            return into

        sharding = self._device and jax.device_put(0, self._device).sharding

        def batch_of(row: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *row.shape), row.dtype, sharding=sharding)

        block, inputs = (
            list(map(batch_of, self.shapes)),
            [batch_of(r.row) for r in self.rows.values()],
        )
        with computing_on(self._device):
            jitted = jax.jit(predict_batch, donate_argnums=0, keep_unused=True)
            compiled = jitted.lower(block, self._constants, inputs, np.int32(0)).compile()
            placed = compiled.input_shardings[0][0]
            return compiled, jax.jit(zeros, out_shardings=placed).lower().compile()


def _map_stage(
    jaxpr: Any,
    constants: list[Any],
    inputs: list[Any],
    into: list[Any],
    width: int | None,
    count: Any,
) -> list[Any]:
    def one(*row: Any) -> list[Any]:
        return _upstream.evaluate_jaxpr(jaxpr, *constants, *row)

    if width is not None and into:
        return (
            jax.vmap(one, axis_size=width)(*inputs)
            if inputs
            else [jnp.broadcast_to(value, (width, *jnp.shape(value))) for value in one()]
        )

    def fill(i: Any, into: list[Any]) -> list[Any]:
        values = one(*(jax.lax.dynamic_index_in_dim(rows, i, keepdims=False) for rows in inputs))
        return [
            jax.lax.dynamic_update_index_in_dim(rows, jnp.asarray(value, rows.dtype), i, 0)
            for rows, value in zip(into, values, strict=True)
        ]

    # A traced trip count skips the padding, and keeps XLA from unrolling a batch of one into
    # code that rounds otherwise.
    return jax.lax.fori_loop(0, count, fill, into)


def _cut(spans: Sequence[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    """The batches of `spans`, the first one last."""
    cuts = [(at, min(at + size, stop)) for start, stop in spans for at in range(start, stop, size)]
    return cuts[::-1]
