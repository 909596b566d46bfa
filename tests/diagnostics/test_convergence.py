import numpy as np
import pytest

from numpyro_lowmem._diagnostics.summary import summary, worst_rhat_ess

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def good():
    return np.random.default_rng(0).normal(size=(4, 500, 6))


def test_the_worst_is_taken_over_all_sites_and_elements(good, autoregressive, stored):
    slow = autoregressive(np.random.default_rng(1), 4, 500, [0, 0.95, 0.5])
    table = summary({"good": good, "slow": slow}, rank_normalized=True).values()
    r_hat = max(site["r_hat_rank"].max() for site in table)
    ess = min(site[name].min() for site in table for name in ("ess_bulk", "ess_tail"))
    samples = {"slow": stored(slow, (1, 100, 2))[0], "good": good}
    assert worst_rhat_ess(samples, "100KiB") == pytest.approx((r_hat, ess))


def test_constant_and_empty_elements_are_ignored(good):
    samples = {"good": good, "fixed": np.full((4, 500, 2), 0.1), "empty": np.ones((4, 500, 0))}
    assert worst_rhat_ess(samples) == worst_rhat_ess({"good": good})


def test_nothing_to_judge_by_gives_nan(good):
    spoilt = good.copy()
    spoilt[2, 7, 3] = np.nan
    for samples in ({}, {"x": 0 * good}, {"x": good[:, :3]}, {"x": good, "y": spoilt}):
        assert np.isnan(worst_rhat_ess(samples)).all()


@pytest.mark.parametrize("levels", [(0, 1, 2, 3), (0, 0, 1, 1), (0.1, 0.1, 0.1, 0.3)])
def test_chains_stuck_apart_have_not_converged(levels, good):
    stuck = np.repeat(np.array(levels)[:, None], 500, axis=1)
    r_hat, ess = worst_rhat_ess({"good": good, "stuck": stuck})
    assert r_hat > 100
    assert ess < 10


def test_one_chain_is_judged_by_its_halves(good):
    r_hat, ess = worst_rhat_ess({"x": good[:1]})
    assert r_hat < 1.02
    assert ess > 200
    assert worst_rhat_ess({"x": good[:1] + np.linspace(0, 5, 500)[:, None]})[0] > 1.2
