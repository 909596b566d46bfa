"""The report names a funnel that is sampled badly, and no other."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS

from numpyro_lowmem import LowMemMCMC, open_run
from numpyro_lowmem._diagnostics.screening import screen_sites
from numpyro_lowmem._diagnostics.tiled import find_sites
from numpyro_lowmem._results.report.convergence import Remedies
from numpyro_lowmem._results.report.findings import Labeller
from numpyro_lowmem._results.report.funnels import FunnelCheck
from numpyro_lowmem._runtime.budget import Budget
from tests.report.pages import Page, correlated, found, independent, stored, titles
from tests.support import KEY

EFFECT = np.array([28, 8, -3, 7, -1, 1, 18, 12], np.float32)
ERROR = np.array([15, 10, 16, 11, 9, 11, 10, 18], np.float32)


def schools():
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]))
    numpyro.deterministic("offset", theta - mu)
    numpyro.sample("y", dist.Normal(theta, ERROR), obs=EFFECT)


def neal():
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)).expand([9]))


def neal_non_centred():
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.deterministic("x", jnp.exp(v / 2) * numpyro.sample("z", dist.Normal().expand([9])))


def sampled(model, **settings):
    settings = {"chain_method": "sequential", "progress_bar": False, **settings}
    mcmc = LowMemMCMC(NUTS(model), num_warmup=500, num_samples=1000, num_chains=4, **settings)
    mcmc.run(KEY)
    return mcmc


def check(sites, diverging=None, kernels=("NUTS",), budget="1GB"):
    """Screen some draws, and return a function that finds their funnels."""
    diagnostics = list(screen_sites(find_sites(sites), Budget.of(budget)))
    labeller = Labeller({name: x.shape[2:] for name, x in sites.items()}, {}, {}, {})
    funnels = FunnelCheck(diagnostics, None, diverging, Budget.of(budget))
    return lambda: list(funnels.findings(labeller, Remedies(kernels, False, False)))


def texts(*args, **kwargs):
    return [finding.text for finding in check(*args, **kwargs)()]


def planted(rho, size=8, draws=1000):
    """A scale whose chains have this autocorrelation, effects about a mean, and a bystander."""
    scale, mean = np.exp(correlated(rho, draws=draws)), independent(draws=draws, seed=1)
    effect = mean[..., None] + scale[..., None] * independent(size, draws=draws, seed=2)
    other = independent(5, draws=draws, seed=3)
    return {"scale": scale, "mean": mean, "effect": effect, "other": other}


@pytest.mark.full
@pytest.mark.parametrize("model, scale, site", [(schools, "tau", "theta"), (neal, "v", "x")])
def test_stocks_funnel_is_named_on_the_page_and_without_its_divergences(
    model, scale, site, store, tmp_path
):
    mcmc, opening = sampled(model, store=store), f"{scale} governs the spread of {site},"
    report = open_run(store).report(tmp_path / "report.html")
    funnel = found(report, "A funnel")
    assert funnel.text.startswith(opening) and funnel.text in Page(report).text
    assert "LowRankNUTS" in funnel.remedy and f"write {site} non-centred" in funnel.remedy
    draws = mcmc.to_numpy(group_by_chain=True)
    (text,) = texts({name: draws[name] for name in (scale, site)})
    assert text.startswith(opening) and "mixes slowly" in text and "divergence" not in text


@pytest.mark.full
def test_a_funnel_that_is_sampled_well_is_not(store, tmp_path):
    draws = sampled(neal_non_centred).to_numpy(group_by_chain=True)
    centred = stored(store, {"v": draws["v"], "x": draws["x"]})
    assert "A funnel" not in titles(centred.report(tmp_path / "report.html"))


@pytest.mark.parametrize("draws", [60, 1000])
def test_neither_a_funnels_shape_nor_a_short_run_is_enough(draws):
    assert not texts(planted(0.3, draws=draws))


def test_a_scale_that_mixes_slowly_is_named_with_the_site_that_it_governs():
    sites = planted(0.97)
    (text,) = texts(sites)
    assert text.startswith("scale governs the spread of effect,") and "scale is high as" in text
    sites["precision"] = sites.pop("scale") ** -2
    assert "precision is low as" in texts(sites)[0]


def test_divergences_count_only_if_they_gather_in_the_neck():
    sites, some = planted(0.3), independent(draws=1000, seed=4) > 2
    (text,) = texts(sites, diverging := some & (sites["scale"] < 0.3))
    assert f"{diverging.sum()} of the {diverging.sum()} divergences in the lowest third" in text
    assert not texts(sites, some) and not texts(sites, some & (sites["scale"] > 3))


def test_one_scale_of_many_is_found_by_its_own_slice():
    scales = np.exp(independent(40, draws=1000))
    scales[..., 31] = np.exp(correlated(0.97, draws=1000, seed=1))
    effect = scales[..., None, :] * independent(3, 40, draws=1000, seed=2)
    (text,) = texts({"scale": scales, "effect": effect})
    assert text.startswith("scale[31] governs the spread of its part of effect,")


def ridge():
    slow = correlated(0.995, draws=1000)
    return {"a": slow, "b": correlated(0.995, draws=1000, seed=1) - slow}


def unequal_metrics():
    """Chains that have adapted apart, and so take other steps at other levels of a slow site."""
    chain = np.arange(4.0)[:, None]
    level = chain + 0.5 * correlated(0.97, draws=1000)
    return {"a": level, "b": 2**chain * correlated(0.99, draws=1000, seed=1)}


def growth():
    slow = 2 * correlated(0.97, draws=1000)
    return {"a": slow, "b": np.exp(slow[..., None] + independent(4, draws=1000, seed=1))}


def modes():
    is_wide = np.float32([0, 0, 1, 1])[:, None]
    scale = (1 + 9 * is_wide) * np.exp(0.1 * independent(draws=1000))
    return {"scale": scale, "mean": scale * independent(draws=1000, seed=1)}


def odd_values():
    sites = planted(0.97)
    sites["effect"][0, 0] = np.nan
    frozen = np.broadcast_to(np.float32([1, 2, 3, 4])[:, None], (4, 1000))
    return sites | {"frozen": frozen, "zeros": np.zeros((4, 1000, 2)), "count": sites["other"] > 0}


@pytest.mark.parametrize("trouble", [ridge, unequal_metrics, growth, modes, odd_values])
def test_other_troubles_are_not_called_funnels(trouble):
    assert not texts(trouble())


def test_the_advice_follows_the_kernel():
    for kernels in (["LowRankNUTS"], ["HMCGibbs", "NUTS"]):
        (finding,) = check(planted(0.97), kernels=kernels)()
        assert "LowRankNUTS" not in finding.remedy and "target_accept_prob" in finding.remedy


@pytest.mark.full
def test_it_stays_within_the_budget(store):
    run = stored(store, planted(0.995, size=500, draws=5001))
    find = check(run.get_samples(group_by_chain=True, lazy=True), budget="2MB")
    tracemalloc.start()
    try:
        (finding,), peak = find(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "spread of effect" in finding.text and peak < 2e6
