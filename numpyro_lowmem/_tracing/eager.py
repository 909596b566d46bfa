"""Running a model eagerly, as `init` does, without piling up copies of its data."""

import contextlib
from typing import Any

import jax
from numpyro.primitives import Messenger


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
