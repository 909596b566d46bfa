"""Each rule keeps its promise: the chunks of an operation make up its whole results."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import primitives

from numpyro_lowmem._tiling.control_flow import dimensions_of
from numpyro_lowmem._tiling.graph import Graph, Value
from numpyro_lowmem._tiling.rules import RULES, Chunk, Fold

rng = np.random.default_rng(0)
A, B = rng.uniform(0.1, 0.9, (2, 5, 4, 3)).astype("f4")
WHOLE = rng.integers(1, 9, A.shape).astype("i4")
SQUARE = (A[..., None] * B[..., None, :] / 9 + np.eye(3)).astype("f4")
SQUARE = SQUARE @ SQUARE.swapaxes(-1, -2)
INDEX = np.int32([3, 0, 0, 2, 1])
IMAGES, FILTERS = A.reshape(5, 2, 2, 3), B[:2, :2].reshape(2, 2, 1, 3)
KEYS = jax.random.split(jax.random.key(0), 5)


def recursion(a, b):
    memory = b[0, 0, 0]

    def turn(state, x):
        return jnp.tanh(state * memory + x), state.sum(1)

    return lax.scan(turn, a[:, 0], jnp.moveaxis(a, 1, 0))


def solver(x, rate):
    return lax.while_loop(lambda y: y > 0.05, lambda y: y * rate, x)


def branch(a, b):
    test, slope, level = b[0, 0]
    return lax.cond(test > 0.5, lambda: a * slope, lambda: jnp.sin(a) + level)


def gradient_of(function):
    def total(*arguments):
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(function(*arguments)))

    return jax.grad(total, (0, 1))


EXAMPLES = {
    "broadcasting": lambda a, b: (a + b[:1], lax.clamp(0.2, a, b), jnp.where(a > b, a, 1.0)),
    "integers": lambda a, b: (lax.clz(WHOLE), lax.population_count(WHOLE), ~jnp.asarray(WHOLE)),
    "complex numbers": lambda a, b: (
        lax.conj(z := lax.complex(a, b)),
        z.real,
        z.imag,
        jnp.fft.fft(z),
    ),
    "special": lambda a, b: (
        *(lax.betainc(a, b, a), lax.polygamma(jnp.ones_like(a), b), lax.zeta(a + 1, b), a**3),
        *(lax.reduce_precision(a, 5, 5), lax.bitcast_convert_type(a, jnp.uint8), lax.round(9 * a)),
    ),
    "polynomials": lambda a, b: (jnp.polyval(b[0, 0], a), jax.scipy.special.ndtri(a), jnp.sinc(a)),
    "factors": lambda a, b: (
        *(jnp.linalg.cholesky(SQUARE), jnp.linalg.eigh(SQUARE), jnp.linalg.qr(SQUARE)),
        *(lax.linalg.lu(SQUARE), jnp.linalg.svd(SQUARE), jnp.linalg.solve(SQUARE, a[..., None])),
        lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(SQUARE)[1], 3),
        lax.linalg.triangular_solve(SQUARE[0, 0], a[:, 0], left_side=False, lower=True),
    ),
    "cumulative": lambda a, b: [
        f(a, 1) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
    ],
    "ordering": lambda a, b: (jnp.argsort(a, 1), lax.top_k(a, 2), a[:, ::-1], a.argmin(0)),
    "reductions": lambda a, b: (
        *(f(a, (0, 2)) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min)),
        *((a > 0.2).all(0), (a > 0.8).any(1), a.argmax(1), jnp.bitwise_xor.reduce(WHOLE, 1)),
    ),
    "shapes": lambda a, b: (
        *(a.reshape(20, 3), a.reshape(5, 12), a.reshape(5, 2, 2, 3), a.reshape(4, 5, 3)),
        *(lax.reshape(a, (3, 20), (2, 0, 1)), a.transpose(2, 0, 1), a[:, :1].squeeze(1)),
        *(jnp.stack([a, b], 1), jnp.unstack(a, axis=1), jnp.concatenate([a, b], 2)),
        *(jnp.split(a, 2, 1), jnp.tile(a, (1, 2, 1)), jnp.broadcast_to(a[:, :1], (2, 5, 6, 3))),
    ),
    "slices": lambda a, b: (
        *(a[:, 1::2], jnp.pad(a, ((0, 0), (1, 2), (0, 0))), jnp.arange(5.0)[:, None] * a[:, 0]),
        lax.dynamic_slice(a, (3, 1, 0), (5, 2, 3)),
        lax.dynamic_update_slice(a, b[:, :2], (3, 1, 0)),
        lax.broadcasted_iota(jnp.int32, (5, 4), 1),
    ),
    "products": lambda a, b: (jnp.einsum("nij,nkj->nik", a, b), a[:, 0].T @ b[:, 1], a @ b[0].T),
    "images": gradient_of(
        lambda a, b: [
            lax.reduce_window(x, start, op, (1, 1, 2, 2), (1, 1, 1, 1), "SAME")
            for x in [lax.conv(IMAGES * a[0, 0, 0], FILTERS * b[0, 0, 0], (1, 1), "SAME")]
            for start, op in ((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min))
        ]
    ),
    "indexing": gradient_of(
        lambda a, b: (
            *(a[0][INDEX], a[:, INDEX[:2]], a[jnp.arange(5), INDEX], b[np.arange(5), INDEX, 1]),
            jnp.take_along_axis(a, INDEX[:, None, None], 1),
            jax.vmap(lambda row, n: row[n])(b, INDEX),
        )
    ),
    "scatters": lambda a, b: (
        *(getattr(a[0].at[INDEX], how)(b[:, 0]) for how in ("add", "subtract", "max", "min")),
        *(a[0].at[INDEX].multiply(b[:, 0]), a.at[:, 1].set(b[:, 0])),
        a.at[jnp.arange(5), INDEX].set(b[:, 0]),
    ),
    "random": lambda a, b: (
        *(jax.random.normal(KEYS[0], (5, 4)), jax.random.gamma(KEYS[1], a)),
        jax.vmap(lambda key, n: jax.random.uniform(jax.random.fold_in(key, n), (2,)))(KEYS, INDEX),
        jax.random.key_data(jax.random.clone(jax.vmap(jax.random.key)(INDEX))),
    ),
    "a recursion": lambda a, b: (recursion(a, b), gradient_of(recursion)(a, b)),
    "a solver": lambda a, b: jax.vmap(solver, (0, None))(a[:, 0, 0], b[0, 0, 0]),
    "a branch": lambda a, b: (branch(a, b), gradient_of(branch)(a, b)),
    "a map": gradient_of(lambda a, b: lax.map(lambda row: jnp.tanh(row * b[0]).sum(), a)),
}
COMBINE = {
    **{Fold.SUM: np.add, Fold.PRODUCT: np.multiply, Fold.MAX: np.maximum, Fold.MIN: np.minimum},
    **{Fold.ALL: np.bitwise_and, Fold.ANY: np.bitwise_or},
    **dict.fromkeys((Fold.SAME, Fold.SCATTER), lambda before, part: part),
}


def elementwise(name):
    """An example of a primitive that takes up to three arrays of floats or integers."""
    function = getattr(lax, name, None) or getattr(lax, f"bitwise_{name}", None)
    function = function or getattr(getattr(primitives, f"{name}_p", None), "bind", None)
    for operands in ((A,), (A, B), (WHOLE, WHOLE[::-1]), (A, B, A)) if function else ():
        try:
            jax.eval_shape(function, *operands)
        except (TypeError, ValueError, AssertionError):
            continue
        return lambda a, b, operands=operands: function(*map(jnp.asarray, operands))
    return None


EXAMPLES |= {
    name: example
    for name, rule in RULES.items()
    if rule is RULES["add"] and "random" not in name and (example := elementwise(name))
}


@functools.cache
def graph_of(name):
    closed = jax.make_jaxpr(EXAMPLES[name])(A, B)
    return Graph(closed, [Value(jax.typeof(x), array=x) for x in (A, B)])


def numbers(array):
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def in_chunks(dimension, operands):
    count, parts = dimension.length, []
    for start, stop in itertools.pairwise(sorted({0, count // 3, count})):
        chunk, pieces = Chunk(start, stop - start, count), list(operands)
        for number, axis in enumerate(dimension.operands):
            if axis is not None:
                first, size = chunk.span(operands[number].shape[axis])
                pieces[number] = lax.slice_in_dim(operands[number], first, first + size, axis=axis)
        if parts and dimension.results == [Fold.SCATTER]:
            pieces[0] = parts[-1][0]
        parts.append(list(map(numbers, dimension.compute(pieces, chunk))))
    return [
        functools.reduce(COMBINE[how], own) if isinstance(how, Fold) else np.concatenate(own, how)
        for how, *own in zip(dimension.results, *parts, strict=True)
    ]


@pytest.mark.full_but("indexing")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_chunks_along_each_dimension_make_up_the_whole(name):
    known, tried = {}, set()
    for node in graph_of(name).nodes:
        operands = [known.get(x, x.array) for x in node.operands]
        known.update(zip(node.results, whole := node.apply(operands), strict=True))
        for dimension in dimensions_of(node, [3, 4, 5]):
            tried.add(node.name)
            for got, expected in zip(in_chunks(dimension, operands), whole, strict=True):
                np.testing.assert_allclose(got, numbers(expected), 2e-5, 2e-5, err_msg=node.name)
            if (place := dimension.linear_in) is not None and dimension.results == [Fold.SUM]:
                doubled = [2 * x if n == place else x for n, x in enumerate(operands)]
                np.testing.assert_allclose(node.apply(doubled)[0], 2 * whole[0], 1e-5)
    loops = {"a recursion": "scan", "a solver": "while", "a branch": "cond", "a map": "scan"}
    assert loops[name] in tried if name in loops else tried


def test_every_rule_for_a_public_primitive_has_an_example():
    covered = {node.name for name in EXAMPLES for node in graph_of(name).nodes}
    public = {getattr(primitives, name).name for name in dir(primitives) if name.endswith("_p")}
    assert public & RULES.keys() <= covered
