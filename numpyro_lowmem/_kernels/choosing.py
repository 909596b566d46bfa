"""Choosing between two pytrees without a branch."""

from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def either(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Unlike `lax.cond`, it fuses with what is around it and never stops a GPU."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
