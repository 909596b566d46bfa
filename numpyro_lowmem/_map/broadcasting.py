"""Telling a size of 1 that only broadcasts from one that a model takes for the whole axis.

The model is traced with the value as it is, and again with the value broadcast to its site's shape.
An operation that runs along an axis then has another length only if it met the short one.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from numpyro import handlers

from .._runtime.types import Arguments, Model
from .._tracing.jaxprs import AnyJaxpr, inner_jaxprs
from .._tracing.sites import log_prob_of
from .._tracing.traced import Traced
from .._tracing.unchunked import unchunked

_Use = tuple[str, int]
"""What an operation does along an axis, and the length of that axis."""

# An index past a size of 1 is clamped, and so finds what broadcasting would have put there.
_INDEX = "index"


def only_broadcasts(
    model: Model,
    call: Arguments,
    values: Mapping[str, Any],
    name: str,
    shape: tuple[int, ...],
    may_index: bool,
) -> bool:
    """Return whether the model treats the value of `name` as if it were broadcast to `shape`."""

    def uses(value: jax.ShapeDtypeStruct) -> collections.Counter[_Use]:
        def results(value: jax.Array) -> list[Any]:
            given = handlers.substitute(handlers.seed(model, 0), {**values, name: value})
            with handlers.block(), unchunked():
                sites = handlers.trace(given).get_trace(*call.args, **call.kwargs).values()
            return [
                log_prob_of(site) if site.get("is_observed") else site["value"]
                for site in sites
                if site["type"] in ("sample", "deterministic")
            ]

        return collections.Counter(_uses(Traced.of(results, value).jaxpr))

    given, dtype = np.shape(values[name]), jnp.result_type(values[name])
    rank = max(len(given), len(shape))
    padded = ((1,) * (rank - len(sizes)) + sizes for sizes in (given, shape))
    try:
        short = uses(jax.ShapeDtypeStruct(given, dtype))
        whole = uses(jax.ShapeDtypeStruct(tuple(map(max, *padded)), dtype))
    except (TypeError, ValueError):  # it cannot be traced, or works only with the size of 1
        return False
    harmless = {_INDEX} if may_index else set()
    return all(kind in harmless for kind, _ in whole - short)


def _uses(jaxpr: AnyJaxpr) -> Iterator[_Use]:
    for equation in jaxpr.eqns:
        yield from _along_axes(equation)
        for inner in inner_jaxprs(equation):
            yield from _uses(inner)


def _along_axes(equation: JaxprEqn) -> list[_Use]:
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return [(name, params["length"])]
    if not equation.invars or not equation.outvars:
        return []
    before, after = (getattr(x[0].aval, "shape", ()) for x in (equation.invars, equation.outvars))
    if name in ("slice", "dynamic_slice"):
        cut = (pair for pair in zip(before, after, strict=True) if pair[0] != pair[1])
        return [(_INDEX if left == 1 else name, length) for length, left in cut]
    if name in ("concatenate", "pad", "conv_general_dilated"):
        return [(name, new) for old, new in zip(before, after, strict=True) if old != new]
    if name == "gather" or name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        clamps = name == "gather" and params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP
        return [(_INDEX if clamps else name, before[axis]) for axis in axes]
    if name in ("reduce_sum", "reduce_prod"):
        axes = params["axes"]
    elif name.startswith("cum"):
        axes = [params["axis"]]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name == "fft":
        axes = range(-len(params["fft_lengths"]), 0)
    else:
        axes = ()
    return [(name, before[axis]) for axis in axes]
