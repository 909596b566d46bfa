import tracemalloc
from collections import OrderedDict

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import diagnostics as stock

from numpyro_lowmem._diagnostics.summary import summary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CORRELATIONS = (-0.98, -0.6, 0, 0, 0.3, 0.6, 0.8, 0.9, 0.99, 1)


def assert_same(ours, theirs, rtol=1e-4, atol=1e-6):
    assert list(ours) == list(theirs)
    for site, columns in theirs.items():
        assert list(ours[site]) == list(columns)
        for name, expected in columns.items():
            found = ours[site][name]
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (site, name)
            np.testing.assert_allclose(found, expected, rtol, atol, err_msg=f"{site} {name}")


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_match_numpyro(seed, autoregressive):
    rng = np.random.default_rng(seed)
    chains, draws = rng.integers(1, 5), rng.choice([4, 5, 7, 8, 9, 24, 25, 57, 100, 333, 1000])
    x = autoregressive(rng, chains, draws, CORRELATIONS)
    samples = {"x": x.reshape(chains, draws, 2, 5), "heavy": x**3, "scalar": x[..., 4]}
    prob = rng.uniform(0.05, 0.99)
    ours = summary(samples, prob)
    with np.errstate(divide="ignore"):
        theirs = stock.summary(samples, prob)
        # In a very short chain the autocorrelation time can be zero, give or take rounding.
        for columns in (*ours.values(), *theirs.values()):
            columns["n_eff"] = 1 / columns["n_eff"]
    assert_same(ours, theirs, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("chains", [1, 4])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e5, 1), (0, 1e-25), (0, 1e25)])
def test_single_precision_draws_lose_no_accuracy(chains, shift, scale, autoregressive):
    x = autoregressive(np.random.default_rng(0), chains, 1000, CORRELATIONS * 5)
    x = (shift + scale * x).astype(np.float32)
    ours, exact = summary({"x": x})["x"], stock.summary({"x": x.astype(np.float64)})["x"]
    for name in ("mean", "std", "median", "n_eff", "r_hat"):
        np.testing.assert_allclose(ours[name], exact[name], rtol=3e-5, err_msg=name)


def test_a_real_run_matches_numpyro(robust_fit):
    mcmc, _ = robust_fit
    assert_same(summary(mcmc), stock.summary(mcmc.get_samples(True)))
    flat = stock.summary(mcmc.get_samples(), group_by_chain=False)
    assert_same(summary(mcmc, group_by_chain=False), flat)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int32", "int64"])
def test_dtypes_are_numpyros(dtype):
    x = np.random.default_rng(0).poisson(8, (2, 200, 3)).astype(dtype)
    samples = {"x": x, "scalar": x[..., 0]}
    assert_same(summary(samples), stock.summary(samples))


@pytest.mark.parametrize("dtype", [bool, jnp.float16, jnp.bfloat16])
def test_booleans_and_half_precision_are_summarised_as_numbers(dtype):
    x = np.random.default_rng(0).random((2, 200, 3)) < 0.7
    ours = summary({"x": x.astype(dtype)}, rank_normalized=True)["x"]
    for name, expected in summary({"x": 1.0 * x}, rank_normalized=True)["x"].items():
        np.testing.assert_allclose(ours[name].astype(float), expected, rtol=1e-2)


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize(
    "tree",
    [
        lambda x: x,
        lambda x: jnp.asarray(x),
        lambda x: (x, [x[..., 0], {"a": 2 * x}]),
        lambda x: {"z": x, "a": x + 1},
        lambda x: OrderedDict(z=x, a=x + 1),
    ],
)
def test_pytrees_get_numpyros_names_and_order(tree, grouped):
    samples = tree(np.random.default_rng(0).normal(size=(20, 30, 2)).astype(np.float32))
    assert_same(summary(samples, 0.9, grouped), stock.summary(samples, 0.9, grouped))


def test_a_site_without_chains_is_skipped_and_one_without_elements_is_empty():
    x = np.random.default_rng(0).normal(size=(2, 10))
    samples = {"none": np.zeros((0, 10)), "flat": np.zeros(0), "x": x}
    assert_same(summary(samples), stock.summary(samples))
    assert summary({}) == {}
    assert summary({"x": np.zeros((2, 10, 0, 3))})["x"]["r_hat"].shape == (0, 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("draws", [4, 301])
def test_constant_and_nan_elements_get_nan_and_spoil_no_others(dtype, draws):
    x = np.random.default_rng(0).normal(size=(3, draws, 5)).astype(dtype)
    x[..., 0], x[1, draws // 2, 1], x[..., 2], x[0, 0, 3] = 0.1, np.nan, np.nan, np.inf
    found = summary({"x": x}, rank_normalized=True)["x"]
    for name in ("n_eff", "r_hat", "r_hat_rank", "ess_bulk", "ess_tail"):
        assert np.isnan(found[name][:3]).all(), name
    assert found["std"][0] == 0
    assert np.isnan([found["mean"][1], found["median"][1], found["n_eff"][3]]).all()
    alone = summary({"x": x[..., 4]}, rank_normalized=True)["x"]
    assert {name: column[4] for name, column in found.items()} == alone


@pytest.mark.parametrize("seed", range(24))
def test_rank_statistics_match_arviz(seed, autoregressive, az, old_arviz, arviz_data):
    rng = np.random.default_rng(seed)
    chains, draws = rng.integers(2, 5), (4, 5, 9, 12, 17, 50, 113, 600)[seed % 8]
    x = autoregressive(rng, chains, draws, CORRELATIONS)
    x = np.concatenate([x, x**3, np.round(x), x > np.median(x, axis=(0, 1))], axis=-1)
    x = x[..., np.ptp(x, axis=(0, 1)) > 0].astype(np.float32 if seed % 3 else np.float64)
    assert_ranks_match({"x": x}, az, old_arviz, arviz_data)


def test_rank_statistics_of_a_real_run_match_arviz(robust_fit, az, old_arviz, arviz_data):
    samples = {name: np.asarray(x) for name, x in robust_fit[0].get_samples(True).items()}
    assert_ranks_match(samples, az, old_arviz, arviz_data)


def assert_ranks_match(samples, az, old_arviz, arviz_data):
    data = arviz_data(posterior=samples)
    with np.errstate(all="ignore"):
        expected = {
            "r_hat_rank": az.rhat(data),
            "ess_bulk": az.ess(data, method="bulk"),
            "ess_tail": az.ess(data, method="tail", prob=(1 - 0.89, 0.89) if old_arviz else None),
        }
    for site, found in summary(samples, rank_normalized=True).items():
        for name, theirs in expected.items():
            # Chains that are stuck apart give infinity or 1e16, as the rounding falls.
            ours, wanted = np.minimum(found[name], 1e9), np.minimum(theirs[site].values, 1e9)
            np.testing.assert_allclose(ours, wanted, rtol=1e-6, err_msg=name)


@pytest.mark.full_but("20MiB")
@pytest.mark.parametrize("budget", [1, "300KiB", "3MiB", "20MiB"])
def test_the_budget_changes_no_result(budget, autoregressive, stored):
    x = autoregressive(np.random.default_rng(0), 2, 200, CORRELATIONS * 21)
    x = x.astype(np.float32).reshape(2, 200, 3, 7, 10)
    lazy, _ = stored(x, (1, 64, 2, 3, 10))
    ours = summary({"x": lazy}, rank_normalized=True, memory_budget=budget)
    assert_same(ours, summary({"x": x}, rank_normalized=True), rtol=1e-12, atol=0)


def test_ungrouped_stored_draws_count_as_one_chain(stored):
    x = np.random.default_rng(0).normal(size=(3, 51, 4)) + np.arange(3)[:, None, None]
    lazy, _ = stored(x, (1, 16, 3), merged=True)
    expected = stock.summary([x.reshape(-1, 4)], group_by_chain=False)
    assert_same(summary([lazy], group_by_chain=False), expected)


@pytest.mark.parametrize("budget", ["4MiB", "12MiB", "1TB"])
@pytest.mark.parametrize(("event", "chunk"), [((5000,), (1000,)), ((10, 500), (3, 250))])
def test_a_stored_site_is_read_once(budget, event, chunk, stored):
    x = np.random.default_rng(0).random((2, 200, *event), np.float32)
    lazy, source = stored(x, (1, 64, *chunk))
    summary({"x": lazy}, memory_budget=budget)
    assert source.bytes_read == x.nbytes


@pytest.mark.full
@pytest.mark.parametrize("ranks", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("chains", "draws"), [(1, 2001), (4, 500), (40, 8)])
def test_working_memory_stays_within_the_budget(chains, draws, dtype, ranks, stored):
    walks = np.random.default_rng(0).normal(size=(chains, draws, 600)).cumsum(axis=1)
    lazy, _ = stored(walks.round().astype(dtype), (1, 50, 200))
    tracemalloc.start()
    try:
        summary({"x": lazy}, rank_normalized=ranks, memory_budget=3_000_000)
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("samples", "settings", "message"),
    [
        ({"a": np.ones((2, 9)), "b": np.ones((2, 8))}, {}, "unequal.*'a'.* of 9.*'b'.* of 8"),
        ({"a": np.ones((2, 3))}, {}, "at least 4 draws.*'a'"),
        ({"a": np.ones(0)}, {"group_by_chain": False}, "at least 4 draws"),
        ({"a": np.ones(10)}, {}, "'a' has shape.*group_by_chain=False"),
        *(({}, {"prob": prob}, "prob must be") for prob in (0, 1, 90, np.nan, "0.9", None)),
        ({}, {"memory_budget": "lots"}, "memory_budget"),
    ],
)
def test_bad_input_is_explained(samples, settings, message):
    with pytest.raises(ValueError, match=message):
        summary(samples, **settings)


def test_complex_draws_are_refused():
    with pytest.raises(TypeError, match="'z' holds complex"):
        summary({"z": np.ones((2, 10), complex)})
