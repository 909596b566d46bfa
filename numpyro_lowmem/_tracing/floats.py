"""Taking the scalar floats out of a traced function, so that new values need no new program.

A Python float that a model reads, such as an annealed weight, is a literal in its trace. Here each
such literal becomes an input, in the function itself and in the bodies of its scans and branches.
The body of an inner `jit` is left alone: it is a library's, and JAX has cached it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.types import PyTree
from .jaxprs import AnyJaxpr, inner_jaxprs, is_literal, own_constants, scan_layout, variables
from .traced import Traced


def is_float(atom: Any) -> bool:
    return is_literal(atom) and atom.aval.shape == () and atom.aval.dtype.kind == "f"


def is_opened(equation: JaxprEqn) -> bool:
    """Whether the floats in its bodies are taken out too."""
    is_plain_branch = equation.params.get("branches_platforms") is None
    return equation.primitive.name in ("scan", "cond") and is_plain_branch


def floats_of(jaxpr: AnyJaxpr) -> Iterator[float]:
    """Its floats, in the order in which `call_with_floats` takes them."""
    for equation in jaxpr.eqns:
        yield from (float(atom.val) for atom in equation.invars if is_float(atom))
        for body in inner_jaxprs(equation) if is_opened(equation) else ():
            yield from floats_of(body)
    yield from (float(atom.val) for atom in variables(jaxpr)[2] if is_float(atom))


def call_with_floats(traced: Traced, floats: Sequence[jax.Array], *arguments: PyTree) -> PyTree:
    """Call a traced function with other values for its floats."""
    results = _evaluate(traced.jaxpr, floats, traced.operands(*arguments))
    return jax.tree.unflatten(traced.structure, results)


def _evaluate(jaxpr: AnyJaxpr, floats: Sequence[jax.Array], operands: Sequence[Any]) -> list[Any]:
    constants, inputs, outputs = variables(jaxpr)
    known = dict(zip((*constants, *inputs), (*own_constants(jaxpr), *operands), strict=True))
    rest = iter(floats)

    def read(atom: Any) -> Any:
        if is_float(atom):
            return jnp.asarray(next(rest), atom.aval.dtype)
        return atom.val if is_literal(atom) else known[atom]

    for equation in jaxpr.eqns:
        values = [read(atom) for atom in equation.invars]
        bodies = list(inner_jaxprs(equation)) if is_opened(equation) else []
        shares = [[next(rest) for _ in floats_of(body)] for body in bodies]
        if not any(shares):
            results = _upstream.bind(equation, values)
        elif equation.primitive.name == "scan":
            results = _scan(equation, shares[0], values)
        else:
            branches = [
                lambda *xs, body=body, own=own: _evaluate(body, own, xs)
                for body, own in zip(bodies, shares, strict=True)
            ]
            results = jax.lax.switch(values[0], branches, *values[1:])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in outputs]


def _scan(equation: JaxprEqn, floats: Sequence[jax.Array], operands: list[Any]) -> list[Any]:
    fixed, carried = scan_layout(equation)

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluate(equation.params["jaxpr"], floats, [*operands[:fixed], *carry, *row])
        return results[:carried], results[carried:]

    settings = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    first, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
    last, stacked = jax.lax.scan(step, first, rows, **settings)
    return [*last, *stacked]
