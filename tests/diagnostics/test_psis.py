import tracemalloc
import warnings

import numpy as np
import pytest
from scipy.special import logsumexp

from numpyro_lowmem._diagnostics.psis import StreamingPsis, bytes_per_observation, tail_length
from numpyro_lowmem._diagnostics.summary import relative_efficiency

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def streamed(values, block=100, **settings):
    psis = StreamingPsis(*values.shape, dtype=values.dtype, **settings)
    flat = values.reshape(-1, values.shape[-1])
    flat.flags.writeable = False
    for start in range(0, len(flat), block):
        psis.update(flat[start : start + block])
    return psis.finish()


def light_and_heavy(rng, chains, draws):
    z = rng.normal(size=(chains, draws, 6))
    spread = np.array([0.01, 0.3, 1, 2, 5, 9])
    return np.concatenate([-0.5 * (spread * z + 1) ** 2, spread * z - 500, -np.exp(z)], axis=-1)


@pytest.fixture
def assert_matches_arviz(az, old_arviz, arviz_data):
    def check(values, reff=1.0, **settings):
        count = values[..., 0].size
        if old_arviz:  # 0.23 drops from the tail any draws that tie with the cutoff
            ordered, length = np.sort(values.reshape(count, -1), axis=0), tail_length(count, reff)
            values = values[..., ordered[length - 1] < ordered[length]]
        ours = streamed(values, reff=reff, **settings)
        values = values.astype(np.float64)
        if old_arviz:
            # The efficiency at which 0.23, which rounds up, takes the same tail.
            reff = 9 * count / (tail_length(count, reff) - 0.5) ** 2
        data = arviz_data(posterior={"x": values[..., 0]}, log_likelihood={"y": values})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            theirs = az.loo(data, pointwise=True, reff=reff)
        elpd = theirs.loo_i if old_arviz else theirs.elpd_i
        np.testing.assert_allclose(ours.elpd, elpd, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, rtol=1e-6, atol=1e-8)
        lppd = logsumexp(values, axis=(0, 1), b=1 / count)
        np.testing.assert_allclose(ours.lppd, lppd, rtol=1e-6, atol=1e-6)
        return ours

    return check


@pytest.mark.parametrize("seed", range(20))
def test_light_and_heavy_tails_match_arviz_in_blocks_of_any_size(seed, assert_matches_arviz):
    rng = np.random.default_rng(seed)
    values = light_and_heavy(rng, rng.integers(1, 5), rng.choice([40, 101, 500, 1000]))
    assert_matches_arviz(
        values.astype(np.float32 if seed % 2 else np.float64),
        reff=rng.uniform(0.05, 1.5),
        block=(1, 7, 64, 300, 5000)[seed % 5],
        memory_budget=rng.choice(["1KiB", "1GiB"]),
    )


@pytest.mark.full
def test_a_real_run_with_outliers_matches_arviz(robust_fit, assert_matches_arviz):
    mcmc, values = robust_fit
    assert assert_matches_arviz(values, relative_efficiency(mcmc)).pareto_k.max() > 0.7


def test_ties_and_vast_tails_match_arviz(assert_matches_arviz, old_arviz):
    if old_arviz:
        pytest.skip("ArviZ 0.23 shortens a tail that has ties or underflows")
    z = np.random.default_rng(0).normal(size=(4, 250, 5))
    repeated = np.repeat(z[:, ::5], 5, axis=1)
    assert_matches_arviz(np.concatenate([z.round(1), repeated, (2 * z).round(), 2000 * z], axis=-1))


def test_drifting_draws_match_arviz(assert_matches_arviz):
    values = light_and_heavy(np.random.default_rng(0), 1, 1000)
    values.sort(axis=1)
    assert_matches_arviz(values)
    assert_matches_arviz(values[:, ::-1])


def test_constant_and_invalid_observations_spoil_no_others():
    values = np.random.default_rng(0).normal(size=(2, 200, 5))
    values[..., 0], values[1, 5, 1], values[0, 9, 2], values[..., 3] = -3, np.nan, -np.inf, -np.inf
    found, alone = streamed(values), streamed(values[..., 4:])
    assert [found.elpd[0], found.lppd[0]] == pytest.approx([-3, -3])
    assert np.isnan(found.pareto_k[:4]).all()
    assert np.isnan(found.elpd[1:4]).all()
    assert found.lppd[2:4] == pytest.approx(logsumexp(values[..., 2:4], axis=(0, 1), b=1 / 400))
    assert (found.elpd[4], found.pareto_k[4]) == (alone.elpd[0], alone.pareto_k[0])


def test_threads_change_no_result():
    values = np.random.default_rng(0).normal(size=(2, 200, 3000)).astype(np.float32)
    one, many = streamed(values, memory_budget="1MiB"), streamed(values, memory_budget="1GiB")
    np.testing.assert_allclose([*vars(one).values()], [*vars(many).values()], rtol=1e-12)


def test_no_observations_give_empty_results():
    psis = StreamingPsis(1, 100, 0)
    psis.update(np.empty((100, 0)))
    assert psis.finish().elpd.shape == (0,)


def test_it_holds_the_bytes_that_it_says():
    values = np.random.default_rng(0).random((4, 500, 2000), np.float32)
    held = 2000 * bytes_per_observation(4, 500)
    tracemalloc.start()
    try:
        streamed(values, memory_budget=4_000_000)
        assert held < tracemalloc.get_traced_memory()[1] < held + 1_100_000
    finally:
        tracemalloc.stop()


def test_misuse_is_explained():
    psis = StreamingPsis(2, 50, 3)
    with pytest.raises(ValueError, match=r"shaped \(draws, 3\)"):
        psis.update(np.ones((5, 4)))
    with pytest.raises(ValueError, match="101 draws, but 100"):
        psis.update(np.ones((101, 3)))
    with pytest.raises(ValueError, match="Only 0 of 100"):
        psis.finish()
    with pytest.raises(ValueError, match="at least 25"):
        StreamingPsis(2, 12, 3)
    with pytest.raises(ValueError, match="reff must be"):
        StreamingPsis(2, 50, 3, reff=np.nan)


def test_relative_efficiency_matches_arviz(autoregressive, az, arviz_data, stored):
    x = autoregressive(np.random.default_rng(0), 3, 301, [-0.5, 0, 0.5, 0.9, 0.99])
    samples = {"x": x.astype(np.float32), "count": (x > 0).sum(-1), "fixed": np.full((3, 301), 0.1)}
    ess = az.ess(arviz_data(posterior=samples), method="mean")
    expected = np.concatenate([ess[name].values.ravel() for name in samples]).mean() / 903
    samples["x"], source = stored(samples["x"], (1, 100, 2))
    assert relative_efficiency(samples) == pytest.approx(expected, rel=1e-9)
    assert source.bytes_read == 4 * x.size


def test_relative_efficiency_is_one_without_evidence():
    x = np.random.default_rng(0).normal(size=(2, 100)).cumsum(axis=1)
    assert relative_efficiency({"x": x[:1]}) == relative_efficiency({"x": x * np.nan}) == 1
    assert relative_efficiency({"x": x, "y": x * np.nan}) == relative_efficiency({"x": x})
