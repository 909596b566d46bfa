"""Running a model eagerly, as `init` does, without piling up copies of its data or programs."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.core import Primitive, primitives
from numpyro.primitives import Messenger

_loops: ContextVar[dict[Hashable, Any] | None] = ContextVar("numpyro_lowmem_loops", default=None)


class InStep(Messenger):
    """Waits at each observed site until its distribution's parameters are computed.

    An eager operation copies its NumPy operands to the device, and JAX queues the next one
    without waiting. So the backward pass would copy the data while the forward pass still held it.
    """

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or not msg.get("is_observed"):
            return
        leaves = []
        with contextlib.suppress(Exception):  # a user's distribution need not be a sound pytree
            leaves = jax.tree.leaves(msg["fn"])
        # Under `grad` a tracer has its value at hand, and under `jit` it has `None`.
        values = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in leaves]
        for value in values:
            if isinstance(value, jax.Array):
                value.block_until_ready()


@contextlib.contextmanager
def passing_loops() -> Iterator[None]:
    """Loops and branches that run eagerly inside the block are freed at its end.

    JAX compiles each as a program of its own, and keeps the last 4,096. A model's `scan` is a new
    one at every `init`, so each fit would leave megabytes of code behind.
    """
    _take_over_loops()
    token = _loops.set({})
    try:
        yield
    finally:
        _loops.reset(token)


@functools.cache
def _take_over_loops() -> None:
    """Outside `passing_loops`, this changes nothing."""
    for primitive in (primitives.scan_p, primitives.while_p, primitives.cond_p):
        primitive.def_impl(functools.partial(_run_loop, primitive, primitive.impl))


def _run_loop(
    primitive: Primitive, usual: Callable[..., Any], *operands: Any, **params: Any
) -> Any:
    programs = _loops.get()
    if programs is None:
        return usual(*operands, **params)

    def loop(*operands: Any) -> Any:
        return primitive.bind(*operands, **params)

    program = programs.setdefault((primitive, *params.items()), jax.jit(loop))
    with jax.disable_jit(False):
        return program(*operands)
