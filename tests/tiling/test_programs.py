"""A program that is cut gives what it gave, and holds nothing for all its rows."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import logsumexp

from numpyro_lowmem._tiling import repeated_rows, streaming
from numpyro_lowmem._tiling.transform import Tiling, cut
from numpyro_lowmem._tracing.jaxpr import iter_equations

N, K = 23, 4

# Each takes two N x K values, K numbers and an index below K for each row, and gives N x K.
OPERATIONS = [
    lambda a, b, w, i: jnp.tanh(a) * b + w,
    lambda a, b, w, i: jnp.where(a > 0.3, a, jnp.sin(b)),
    lambda a, b, w, i: a - a.mean(0),
    lambda a, b, w, i: a / (1 + jnp.abs(b).max()),
    lambda a, b, w, i: a - logsumexp(b),
    lambda a, b, w, i: jax.nn.softmax(a * w),
    lambda a, b, w, i: a @ (b.T @ a) / N,
    lambda a, b, w, i: (a @ b.T) @ a / N,
    lambda a, b, w, i: jnp.cumsum(a, 0) / N + jnp.cumsum(b, 1),
    lambda a, b, w, i: jnp.roll(a, 1, 0) - b[::-1],
    lambda a, b, w, i: jnp.sort(a, 0) + jnp.sort(b, 1),
    lambda a, b, w, i: a + w[i][:, None],
    lambda a, b, w, i: a * b[jnp.arange(N), i][:, None],
    lambda a, b, w, i: a + b[i],
    lambda a, b, w, i: jax.ops.segment_sum(a, i, K)[i] / N,
    lambda a, b, w, i: jnp.sin(a.ravel() * b.ravel()).reshape(N, K),
    lambda a, b, w, i: a.T.reshape(N, K) + b,
    lambda a, b, w, i: a + jnp.arange(N)[:, None] / N,
    lambda a, b, w, i: a + jax.random.normal(jax.random.key(3), (N, K)),
    lambda a, b, w, i: a.at[:, 1].set(b[:, 2]).at[3].add(w),
    lambda a, b, w, i: jnp.concatenate([a[:, :1], b[:, 1:]], 1),
    lambda a, b, w, i: lax.scan(lambda c, x: (jnp.tanh(c * w[0] + x),) * 2, b[:, 0], a.T)[1].T,
    lambda a, b, w, i: lax.scan(lambda c, x: (jnp.tanh(c * w + x),) * 2, w, a)[1],
    lambda a, b, w, i: lax.map(lambda row: jnp.sin(row * w), a),
    lambda a, b, w, i: lax.fori_loop(0, 2, lambda _, c: jnp.tanh(c - c.mean() * w) + b, a),
    lambda a, b, w, i: lax.cond(a.sum() > 0, lambda: a * w, lambda: b - w),
    lambda a, b, w, i: lax.cond(w[0] > 0, lambda: a - a.min(0), lambda: b * w),
    lambda a, b, w, i: jax.checkpoint(lambda a: jnp.cos(a * w))(a),
    lambda a, b, w, i: a * jnp.prod(1 + jnp.tanh(b) / N) + (a > 0).any(0),
    lambda a, b, w, i: jax.scipy.linalg.solve_triangular(jnp.diag(2 + w**2), a.T).T,
]


def random_program(seed):
    rng = np.random.default_rng(seed)
    data, index = rng.normal(size=(N, K)), rng.integers(K, size=N)
    choices = [(rng.integers(len(OPERATIONS)), *rng.integers(n + 2, size=2)) for n in range(5)]

    def program(state):
        values = [jnp.asarray(data), state["rows"]]
        for operation, a, b in choices:
            a = -1 if a % 2 else a
            values.append(OPERATIONS[operation](values[a], values[b], state["shared"], index))
        return jnp.sin(values[-1]).sum() + values[-2].mean(), values[-1][:, 0]

    state = {"rows": rng.normal(size=(N, K)), "shared": rng.normal(size=K)}
    return jax.value_and_grad(program, has_aux=True), state, int(rng.choice([1, 4, 5, 8, N, 64]))


def assert_same(got, expected, tolerance=1e-9):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, tolerance, tolerance)


@pytest.mark.full_but("0")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_is_the_same_when_it_is_cut(seed):
    with jax.enable_x64(True):
        program, state, size = random_program(seed)
        got = jax.jit(cut(program, Tiling(size=size)))(state)
        assert_same(got, jax.jit(program)(state))


def made_shapes(function, *arguments):
    equations = iter_equations(jax.make_jaxpr(function)(*arguments).eqns)
    return {var.aval.shape for equation in equations for var in equation.outvars}


def test_a_function_of_sums_takes_more_passes_and_holds_no_rows():
    x = np.random.default_rng(0).normal(size=1000).astype("f4")

    def function(slope):
        return logsumexp(slope * (x - jnp.mean(x)))

    chunked = cut(jax.value_and_grad(function), tiling := Tiling(size=64))
    assert_same(jax.jit(chunked)(0.5), jax.value_and_grad(function)(0.5), 1e-5)
    assert (1000,) not in made_shapes(chunked, 0.5)
    assert not tiling.uncut


def test_an_operation_without_a_rule_is_recorded_with_its_line():
    x = np.arange(100, dtype="f4")
    jax.make_jaxpr(cut(lambda w: jnp.sort(w * x)[7], tiling := Tiling(size=8)))(1.0)
    frames, _, value = next(x for x in tiling.uncut if x.name == "sort")
    assert value.shape == (100,)
    assert __file__ in dict(frames)


def test_many_chunks_keep_the_last_digits_of_a_sum():
    x = np.random.default_rng(0).uniform(1, 2, 400_000).astype("f4")
    got = jax.jit(cut(lambda w: (w * x).sum(), Tiling(size=4)))(1.0)
    assert abs(float(got) - x.sum(dtype="f8")) <= np.spacing(np.float32(got))


def test_an_infinite_term_gives_an_infinite_sum():
    x = np.float32([1, -np.inf, 2, 3, 4])
    assert jax.jit(cut(lambda w: (w + x).sum(), Tiling(size=2)))(1.0) == -np.inf


def test_two_tables_are_two_loops():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=3000).astype("f4"), rng.normal(size=(2, 1500)).astype("f4")
    function = jax.grad(lambda w: jnp.sin(w * a).sum() + jnp.cos(w * b).sum())
    chunked = cut(function, Tiling(size=256))
    assert_same(jax.jit(chunked)(0.3), function(0.3), 1e-4)
    assert not {(3000,), (2, 1500)} & made_shapes(chunked, 0.3)


def mapped(array):
    copy = np.ndarray(array.shape, array.dtype, mmap.mmap(-1, array.nbytes))
    copy[...] = array
    return copy


@pytest.mark.parametrize("rows", [64, 700, 1003])
def test_streamed_rows_are_each_read_once_or_whole(rows, monkeypatch):
    monkeypatch.setattr(streaming, "_CPU_SLAB_BYTES", 3 * 32 * 12)
    x = np.random.default_rng(0).normal(size=(rows, 3)).astype("f4")
    stored = mapped(x)

    def function(w, x):
        return jnp.tanh(x @ w).sum(), jnp.tanh(w @ x.T), jnp.median(w[0] * x)

    for given in (lambda: stored, lambda: streaming.placeholder(stored)):
        chunked = cut(lambda w, given=given: function(w, given()), Tiling(size=32))
        assert_same(jax.jit(chunked)(x[0]), function(x[0], x), 1e-4)
        assert not jax.make_jaxpr(chunked)(x[0]).consts


def answers(rows=20_000):
    rng = np.random.default_rng(0)
    return np.sort(rng.integers(7, size=rows)), rng.integers(2, size=(rows, 3)).astype("f4")


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray, mapped])
def test_repeated_rows_are_computed_once(kind):
    group, x = answers()
    group, x = kind(group.astype("i4")), kind(x)

    def function(effects):
        terms = jnp.sin(effects[group] + x @ effects[:3])
        return terms.sum() + terms.max() + (terms[:, None] * x).ravel().sum()

    effects, chunked = jnp.linspace(0, 1, 7), cut(jax.value_and_grad(function))
    assert_same(jax.jit(chunked)(effects), jax.value_and_grad(function)(effects), 2e-4)
    assert max(max(shape, default=0) for shape in made_shapes(chunked, effects)) == 3 * 7 * 8


@pytest.mark.parametrize(
    "term",
    [
        lambda w, x: w * x * jnp.arange(len(x)),
        lambda w, x: w * x + jax.random.normal(jax.random.key(0), x.shape),
        lambda w, x: jnp.cumsum(w * x),
        lambda w, x: jnp.prod(1 + w * x / len(x)),
    ],
)
def test_equal_rows_that_count_differently_are_all_computed(term):
    x = answers(5000)[1][:, 0]
    got = jax.jit(cut(lambda w: term(w, x).mean(), Tiling(size=512)))(0.5)
    np.testing.assert_allclose(got, term(0.5, x).mean(), 2e-4)


def test_the_search_for_repeated_rows_gives_up_after_one_slab():
    class Column:
        shape, dtype, reads = (10**7,), np.dtype("f4"), 0

        def __getitem__(self, rows):
            self.reads += 1
            return np.arange(rows.start, rows.stop, dtype="f4")

    assert repeated_rows.find_distinct_rows([column := Column()]) is None
    assert column.reads == 1


def test_rows_with_one_hash_are_not_taken_for_the_same(monkeypatch):
    monkeypatch.setattr(repeated_rows, "_hash_rows", lambda words: np.zeros(len(words), np.uint64))
    assert repeated_rows.find_distinct_rows([answers()[1]]) is None
