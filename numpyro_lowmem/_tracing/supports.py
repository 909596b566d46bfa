"""Constraining a latent whose support depends on another latent.

Stock replays the model for each draw only if a support is a plain interval or lower bound made of
arrays. For any other form (an upper bound, `to_event`, `ImproperUniform`, ...) it applies the
bounds of the model's first trace to every draw. The chain is right, since the potential always
replays the model, but the draws are wrong. docs/upstream/dependent-support has the patch.
"""

import contextlib
from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
import numpy as np
from numpyro import handlers
from numpyro.distributions.constraints import Constraint
from numpyro.infer.util import constrain_fn
from numpyro.primitives import Messenger

from .. import _patches
from .._runtime.devices import to_host
from .._runtime.stored_arrays import RowSource
from .._runtime.types import Arguments, Model, SiteMessage
from .._upstream import Sites
from .hashing import dataflow
from .jaxpr import Traced

Constrain: TypeAlias = Callable[[Sites], Sites]


class SupportDetector(Messenger):
    """Handler that notes, during a trace, whether any latent's support depends on a tracer."""

    has_run_model = False
    has_computed_support = False

    def process_message(self, msg: SiteMessage) -> None:
        self.has_run_model = True
        if msg["type"] == "sample" and not msg["is_observed"]:
            with contextlib.suppress(AttributeError, NotImplementedError):
                self.has_computed_support |= not _is_fixed(msg["fn"].support)


def misconstrained_sites(
    stock: Constrain, model: Model, call: Arguments, position: Sites, may_be_stale: bool
) -> list[str]:
    """Return the latents that stock's `postprocess_fn` constrains wrongly.

    With `may_be_stale`, the kernel was initialised by an earlier call, and bounds that are plain
    numbers may have changed since.
    """

    def both(position: Sites) -> list[jax.Array]:
        given = stock(position)
        right = _replay_model(given, model, call, position)
        names.extend(name for name in position if name in given and name in right)
        return [x for name in names for x in (given[name], right[name])]

    names: list[str] = []
    traced = Traced.of(both, position)
    flows = dataflow(traced, list(map(str, range(len(traced.used)))), _constant_name)
    wrong = []
    for number, name in enumerate(names):
        if flows[2 * number].digest == flows[2 * number + 1].digest:
            continue
        theirs, ours = (traced.only([2 * number + side]) for side in (0, 1))
        needs_more = any(new and not old for old, new in zip(theirs.used, ours.used, strict=True))
        if needs_more or (may_be_stale and not _are_close(theirs(position), ours(position))):
            wrong.append(name)
    return wrong


def correct_postprocess_fn(
    stock: Constrain, model: Model, call: Arguments, wrong: Collection[str]
) -> Constrain:
    """Wrap stock's function to replay the model for the `wrong` latents and derived sites."""

    def constrain(position: Sites) -> Sites:
        given = stock(position)
        right = _replay_model(given, model, call, position)
        redone = (name for name in given if name in wrong or name not in position)
        return {**given, **{name: right[name] for name in redone if name in right}}

    return constrain


def _replay_model(given: Sites, model: Model, call: Arguments, position: Sites) -> Sites:
    # A value that stock returns unchanged is in its support: a real latent, or a Gibbs site.
    ready = {name: x for name, x in position.items() if given.get(name, x) is x}
    free = {name: x for name, x in position.items() if name not in ready}
    known = handlers.substitute(handlers.seed(model, 0), data=ready)
    with _patches.ignoring_warnings():  # `init` has given the model's warnings
        return constrain_fn(known, call.args, call.kwargs, free, return_deterministic=True)


def _constant_name(constant: RowSource) -> str:
    """Name a constant without hashing it. Within one trace, equal data is the same object."""
    is_number = constant.shape == () and not isinstance(constant, jax.core.Tracer)
    return repr(to_host(constant).tolist()) if is_number else str(id(constant))


def _are_close(one: list[jax.Array], other: list[jax.Array]) -> bool:
    return bool(np.allclose(one[0], other[0], rtol=1e-5, atol=1e-7, equal_nan=True))


def _is_fixed(part: object) -> bool:
    if isinstance(part, Constraint):
        return all(map(_is_fixed, vars(part).values()))
    if isinstance(part, tuple | list):
        return all(map(_is_fixed, part))
    is_plain = isinstance(part, int | float | str | np.ndarray | np.generic | jax.Array | None)
    return is_plain and not isinstance(part, jax.core.Tracer)
