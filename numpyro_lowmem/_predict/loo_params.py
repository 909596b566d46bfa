"""The values of a model's params for `loo`, which must be those that the draws were made with."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from .._job.recognising import recognise_model
from .._map.guard import Guard
from .._map.samples import Samples
from .._results.model_call import ModelCall
from .._results.run import Run
from .._runtime.messages import listing, plain
from .._runtime.types import Arguments, Model, PRNGKey, PyTree
from .._tracing.models import trace_given
from .._tracing.traced import Traced

_ONLY_AS_FITTED = "LOO is valid only for the model that was fitted."


def missing_params(
    model: Model, guard: Guard, source: object, draws: Samples, call: Arguments
) -> dict[str, PyTree]:
    """Return the run's values of the params that have none. Raise if one may not be the run's.

    :param model: the model with the user's params, which `guard` has seen run.
    :param source: what the user gave for the draws.
    """
    sites = guard.sites.items()
    names = [name for name, site in sites if site["type"] == "param" and name not in draws.arrays]
    if not names:
        return {}
    fitted = _params_of_run(source, draws, call)
    if not set(names) <= set(fitted) and _is_stored_model(source, model, call, names):
        return {}
    if unknown := [name for name in guard.unfitted if name not in fitted]:
        raise ValueError(
            f"The param {listing(unknown)} has no fitted value, and the draws do not say which "
            f"they were made with. {_ONLY_AS_FITTED} Pass those values as params=."
        )
    own = _constant_params(model, draws, call)
    given = (name for name in own if name in fitted and name not in guard.unfitted)
    if other := [name for name in given if not _is_same(own[name], fitted[name])]:
        raise ValueError(
            f"The draws were made with another value of the param {listing(other)}. "
            f"{_ONLY_AS_FITTED} Leave it out of params=, or sample again with this value."
        )
    return {name: fitted[name] for name in guard.unfitted}


def _params_of_run(source: object, draws: Samples, call: Arguments) -> dict[str, PyTree]:
    """Those of the model that was sampled, where that is at hand."""
    if (run := ModelCall.behind(draws.origin)) is not None:
        return {} if run.changes() else _constant_params(run.model, draws, run.arguments)
    if (model := getattr(getattr(source, "sampler", None), "model", None)) is not None:
        with contextlib.suppress(TypeError):  # stock's `MCMC` may have run it with other arguments
            return _constant_params(model, draws, call)
    return {}


def _is_stored_model(source: object, model: Model, call: Arguments, names: list[str]) -> bool:
    """Whether a store's fingerprint confirms the model. It raises if that tells of another."""
    if not isinstance(source, Run) or (segment := source._posterior.segment) is None:
        return False
    try:
        faults = recognise_model(segment, source._posterior.info, model, call).faults
    except ValueError:  # it has no record of a model that can be compared
        return False
    if faults:
        raise ValueError(
            f"With these values of the param {listing(names)}, this is not the model that the "
            f"draws were made with: {plain(faults[0])}. {_ONLY_AS_FITTED} Pass the run's values as "
            "params=."
        )
    return True


def _constant_params(model: Model, draws: Samples, call: Arguments) -> dict[str, PyTree]:
    """The values of a model's params, but for those that start at random or from a latent."""

    def params(key: PRNGKey, draw: Mapping[str, Any]) -> dict[str, PyTree]:
        sites = trace_given(handlers.seed(model, key), draw, call).items()
        return {name: site["value"] for name, site in sites if site["type"] == "param"}

    inputs = jax.random.key(0), draws.of_row({n: rows.row for n, rows in draws.rows().items()})
    traced, found = Traced.of(params, *inputs), {}
    for name, tree in jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes))).items():
        leaves, structure = jax.tree.flatten(tree)
        if not any((part := traced.only(leaves)).used):
            found[name] = jax.tree.unflatten(structure, part(*inputs))
    return found


def _is_same(one: PyTree, other: PyTree) -> bool:
    """Up to rounding, since a value may have been through a file or another precision."""
    first, second = jax.tree.leaves(one), jax.tree.leaves(other)
    return len(first) == len(second) and all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, 1e-6, 0, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )
