"""Refusing to work in a forked child, where JAX would hang and TensorStore would abort.

Both keep pools of threads, and a fork copies their locks but not their threads. A child is safe as
long as its parent had not started the library in question.
"""

import os
import sys
from typing import Literal

Library = Literal["JAX", "TensorStore"]

_started: set[Library] = set()
_inherited: set[Library] = set()


def is_unusable(library: Library) -> bool:
    """Whether this process was forked from one that had started the library."""
    return library in _inherited


def require_own_threads(library: Library) -> None:
    """Call this before using the library."""
    if is_unusable(library):
        raise RuntimeError(
            f"This process was forked from one that had used {library}, which cannot work after a "
            'fork. Start processes with multiprocessing.get_context("spawn"), or use threads.'
        )
    _started.add(library)


def _note_jax() -> None:
    """The parent may have used JAX without this package."""
    if "jax" in sys.modules and "JAX" not in _started:
        from .._upstream import jax_has_started

        if jax_has_started():
            _started.add("JAX")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_jax, after_in_child=lambda: _inherited.update(_started))
