"""The metric, the integrator, the U-turn test and the fit, each against plain linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_lowmem._kernels.adaptation import DualAveraging
from numpyro_lowmem._kernels.metric import (
    FitSamples,
    Metric,
    choose_rank,
    fit_metric,
    identity_metric,
)
from numpyro_lowmem._kernels.trajectory import (
    SKETCH_SIZE,
    Leapfrog,
    Momenta,
    Point,
    UTurnCheckpoints,
    add_leaf,
    evaluator,
    sketch,
)
from tests.support import assert_identical

fit = jax.jit(fit_metric)


def some_metric(rng, latents, stretch):
    directions = np.linalg.qr(rng.normal(size=(latents, len(stretch))))[0].T
    return Metric(*map(np.float32, (np.exp(rng.uniform(-2, 2, latents)), directions, stretch)))


def as_matrix(metric):
    scale, directions, stretch = (np.asarray(x, float) for x in metric)
    return scale[:, None] * (np.eye(len(scale)) + directions.T * (stretch - 1) @ directions)


def gaussian_samples(rng, root, rows):
    """Return draws and gradients of the Gaussian whose covariance has this root."""
    noise = rng.normal(size=(rows, len(root)))
    pair = 3 + noise @ root.T, noise @ np.linalg.inv(root)
    return FitSamples(*map(np.float32, pair), np.ones(rows, bool), np.zeros(len(root), "f4"))


def test_the_metric_applies_its_matrix_and_the_transpose():
    rng = np.random.default_rng(0)
    metric, vector = some_metric(rng, 9, [0.1, 7]), rng.normal(size=9)
    np.testing.assert_allclose(metric.velocity(vector), as_matrix(metric) @ vector, 1e-4)
    np.testing.assert_allclose(metric.whiten_gradient(vector), as_matrix(metric).T @ vector, 1e-4)


def test_the_backward_end_retraces_the_forward_one():
    rng = np.random.default_rng(0)
    leapfrog = Leapfrog(evaluator(lambda x: jnp.cosh(x).sum()), some_metric(rng, 5, [2.0]), 0.02)
    position, momentum = rng.normal(size=(2, 5))

    @jax.jit
    def travel(point, momentum, side):
        end = jax.tree.map(lambda *x: jnp.stack(x)[side], *leapfrog.endpoints(point, momentum))
        for _ in range(4):
            end, point, momentum = leapfrog.step(end)
        return point, momentum

    there = travel(Point(position, np.cosh(position).sum(), np.sinh(position)), momentum, 0)
    back, reversed_momentum = travel(*there, 1)
    assert np.abs(there[0].position - position).max() > 0.05
    np.testing.assert_allclose(back.position, position, atol=1e-5)
    np.testing.assert_allclose(reversed_momentum, -momentum, atol=1e-5)


def test_the_sketch_is_linear_and_keeps_angles():
    a, b = np.random.default_rng(0).normal(size=(2, 40 * SKETCH_SIZE + 7)).astype("f4")
    x, y, both = map(np.asarray, (sketch(a), sketch(b), sketch(a - b)))
    assert x.shape == (SKETCH_SIZE,)
    np.testing.assert_allclose(both, x - y, atol=1e-4)
    assert x @ both / (a @ (a - b)) == pytest.approx(1, abs=0.25)


@pytest.mark.full_but("2")
@pytest.mark.parametrize("latents", [2, 3 * SKETCH_SIZE + 1])
def test_each_subtree_is_tested_as_by_recursion_and_alike_from_either_end(latents):
    @jax.jit
    def turns(momenta):
        def add(carry, leaf):
            *carry, turned = add_leaf(*carry, *leaf)
            return tuple(carry), turned

        sketched = jax.vmap(sketch)(momenta)
        ends = Momenta(*[sketched[0]] * 3)
        leaves = jnp.arange(1, 16), sketched[1:]
        return sketched, jax.lax.scan(add, (ends, UTurnCheckpoints.init(ends, 5)), leaves)[1]

    def by_level(turned):
        return [np.asarray(turned)[2**k - 2 :: 2**k, k - 1].tolist() for k in range(1, 5)]

    def has_turned(p):
        half = len(p) // 2
        runs = p, p[: half + 1], p[half - 1 :]
        return any(min(run[0] @ run.sum(0), run[-1] @ run.sum(0)) <= 0 for run in runs)

    rng, seen = np.random.default_rng(0), []
    for _ in range(50):
        angles = np.arange(16)[:, None] * rng.uniform(0, 1) + rng.uniform(0, 7, latents)
        momenta = np.cos(angles).astype("f4")
        sketched, turned = map(np.asarray, turns(momenta))
        subtrees = [sketched.reshape(-1, 2**k, sketched.shape[1]) for k in range(1, 5)]
        assert by_level(turned) == [list(map(has_turned, level)) for level in subtrees]
        assert by_level(turned) == [level[::-1] for level in by_level(turns(-momenta[::-1])[1])]
        seen.append(turned.any())
    assert 0 < sum(seen) < 50


@pytest.mark.full_but("12-12-2.1")
@pytest.mark.parametrize(("latents", "rank", "within"), [(12, 12, 2.1), (300, 8, 3.0)])
def test_a_gaussian_is_whitened_from_32_draws(latents, rank, within):
    rng = np.random.default_rng(0)
    root = as_matrix(some_metric(rng, latents, [0.02, 0.1, 10, 30]))
    seen = gaussian_samples(rng, root, 32)
    guess = np.sqrt(seen.draws.std(0) / seen.gradients.std(0))
    fitted = fit(seen, guess, identity_metric(guess, rank))
    assert np.linalg.cond(root / guess[:, None]) > 100
    assert np.linalg.cond(np.linalg.solve(as_matrix(fitted), root)) < within


@pytest.mark.parametrize("latents", [12, 300])
def test_masked_rows_change_nothing_and_a_failed_fit_keeps_the_metric(latents):
    rng = np.random.default_rng(0)
    previous = some_metric(rng, latents, [0.5] * (12 if latents == 12 else 8))
    seen = gaussian_samples(rng, as_matrix(previous), 32)._replace(mask=np.arange(32) > 0)

    def with_row(row, value):
        gradients = seen.gradients.copy()
        gradients[row] = value
        return fit(seen._replace(gradients=gradients), previous.scale, previous)

    assert_identical(with_row(0, 1e12), with_row(0, 0))
    assert not np.array_equal(with_row(0, 0).directions, previous.directions)
    for value in (np.nan, np.inf):
        assert_identical(with_row(5, value), previous)


def test_a_search_that_ends_in_failures_keeps_a_step_near_its_last():
    search, update = DualAveraging.init(jnp.float32(0.3)), jax.jit(DualAveraging.update)
    for shortfall in [0.02, -0.02] * 200:
        search = update(search, shortfall)
    assert np.exp(search.log_final) == pytest.approx(0.3, rel=0.05)
    for _ in range(6):
        search = update(search, 0.3)
    assert np.exp(search.log_final) < 0.1 and np.exp(search.log_average) > 0.25


def test_the_default_rank_follows_from_the_latents():
    ranks = {1: 1, 64: 64, 65: 16, 777: 16, 10_000: 8, 40_000: 0}
    assert {latents: choose_rank(latents, None) for latents in ranks} == ranks
    assert [choose_rank(5, asked) for asked in (0, 3, 99)] == [0, 3, 5]
