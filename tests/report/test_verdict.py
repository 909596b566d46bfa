"""The verdict names each planted trouble, and is silent on a healthy run."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS

from numpyro_lowmem import (
    LowMemMCMC,
    LowRankNUTS,
    Run,
    SampleCollector,
    concat,
    open_run,
    options,
    summary,
    until_converged,
)
from numpyro_lowmem._diagnostics.screening import screen_sites
from numpyro_lowmem._diagnostics.tiled import find_sites
from numpyro_lowmem._mcmc.kernels import kernel_names
from numpyro_lowmem._results.report import html
from numpyro_lowmem._results.report.convergence import loss_findings
from numpyro_lowmem._runtime.budget import Budget
from tests.report.pages import correlated, found, independent, stored, titles
from tests.support import KEY, Walk


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    """The report of a run or of planted draws, without the time that its pictures take."""
    monkeypatch.setattr(html, "render_page", lambda *_: "")

    def of(run, **settings):
        if isinstance(run, dict):
            run = stored(tmp_path / f"{len(list(tmp_path.iterdir()))}.zarr", run)
        return run.report(tmp_path / "report.html", **settings)

    return of


def diagnose(sites, budget="1GB"):
    return list(screen_sites(find_sites(sites), Budget.of(budget)))


@pytest.mark.full
def test_one_bad_element_in_100_000_is_named_and_without_it_there_is_no_alarm(verdict):
    x = independent(100_000, draws=150)
    x[..., ::50] = 3
    report = verdict({"x": x})
    assert (report.converged, report.headline, titles(report)) == (True, "Converged", set())
    text = found(report, "The chains agree").text
    assert "98,000 elements" in text and "constant: 2,000 elements" in text
    assert "chance explains that R-hat is above 1.01 for" in text
    x[2, :, 54_321] += 1.5
    report = verdict({"x": x})
    assert report.converged is False
    text = found(report, "The chains disagree").text
    assert "1 of the 100,000 elements of x" in text and "at x[54321]" in text


def rare_events():
    return independent(3000, draws=300) > 2.9


HEALTHY = {
    "correlated": lambda: correlated(0.5, 3000, draws=500),
    "antithetic": lambda: correlated(-0.75, 2000, draws=600),
    "heavy tails": lambda: independent(3000, draws=300) / independent(3000, draws=300, seed=1),
    "skewed": lambda: np.exp(3 * correlated(0.3, 3000, draws=400)),
    "rare events": rare_events,
    "rare events as floats": lambda: rare_events().astype(np.float32),
    "counts": lambda: np.random.default_rng(0).poisson(0.2, (4, 300, 2000)),
    "two chains": lambda: independent(5000, chains=2, draws=301),
    "sixteen chains": lambda: correlated(0.3, 500, chains=16, draws=300),
    "far from zero": lambda: 1e4 + independent(500, draws=300),
    "tiny and huge": lambda: independent(2, 50, draws=300) * np.float32([[1e-25], [1e25]]),
    "half precision": lambda: independent(500, draws=300).astype(np.float16),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_chance_and_odd_distributions_raise_no_alarm(kind, verdict):
    report = verdict({"x": HEALTHY[kind]()})
    assert (report.converged, titles(report)) == (True, set()), report


def test_an_ess_that_numpyro_gives_as_negative_is_not_taken_for_a_low_one():
    x = HEALTHY["antithetic"]()
    assert (summary({"x": x})["x"]["n_eff"] < 0).any() and diagnose({"x": x})[0].min_ess > 0


@pytest.mark.parametrize("chains", [1, 2, 4])
def test_small_sites_keep_the_usual_limits_whatever_is_beside_them(chains):
    x = independent(71, chains=chains, draws=1000)
    x[0, :500, 2] += 0.7
    others = {f"s{n}": x[..., n] for n in range(5, 30)} | {"large": x[..., 30:]}
    small, *scalars, large = diagnose({"beta": x[..., :5], **others})
    assert {(h.thresholds.r_hat, h.ess_limit) for h in (small, *scalars)} == {(1.01, 100 * chains)}
    assert small.high_r_hat == 1 and large.thresholds.r_hat > 1.01


def narrow(x):
    x[1] *= 0.25


def still(x):
    x[3] = 0.1


def drifting(x):
    x += np.linspace(-1, 1, x.shape[1], dtype=np.float32)


def slow(x):
    x[:] = correlated(0.97, draws=x.shape[1])


def slightly_apart(x):
    x[0] += 0.6


def apart_under_heavy_tails(x):
    x /= independent(draws=x.shape[1], seed=3) ** 2
    x[0] += 8


def once_nan(x):
    x[2, 17] = np.nan


def each_at_its_own_value(x):
    x[:] = np.arange(4)[:, None]


@pytest.mark.parametrize(
    "spoil",
    [
        *(narrow, still, drifting, slow, slightly_apart, apart_under_heavy_tails, once_nan),
        each_at_its_own_value,
    ],
)
def test_each_way_that_one_element_goes_wrong_is_named(spoil, verdict):
    x = independent(40, 50, draws=500)
    spoil(x[:, :, 31, 7])
    report = verdict({"x": x, "mu": independent(draws=500, seed=1)})
    faults = [finding.text for finding in report.findings if finding.level == "fault"]
    assert faults and all("x[31,7]" in t and "1 of the 2,000 elements of x" in t for t in faults), (
        report
    )


@pytest.mark.parametrize("chains", [2, 4])
@pytest.mark.parametrize("how", ["from the start", "from the middle", "creeping"])
def test_a_stuck_chain_is_named(how, chains, verdict):
    sites = {"x": independent(60, chains=chains), "mu": independent(chains=chains, seed=1)}
    for x in sites.values():
        if how == "creeping":
            x[1] = x[1, 0] + 1e-3 * x[1].cumsum(0)
        else:
            start = 0 if how == "from the start" else 90
            x[1, start:] = x[1, start]
    assert found(verdict(sites), "A stuck chain").text.startswith("Chain 1 ")


def test_a_run_in_which_nothing_ever_moved_has_not_converged(verdict):
    report = verdict({"x": np.ones((2, 200, 3), np.float32)})
    assert report.converged is False
    assert found(report, "A stuck chain").text.startswith("Chains 0 and 1 never moved")


@pytest.mark.parametrize("distance", [3, 1000])
def test_a_chain_in_another_mode_is_named_and_not_called_still(distance, verdict):
    x = independent(30)
    x[2] += distance
    report = verdict({"x": x, "fine": independent(seed=1)})
    assert found(report, "A chain is stuck apart from the others").text.endswith("chain 2 in x.")
    assert "A stuck chain" not in titles(report)


def test_too_few_draws_are_named_with_about_how_many_it_takes(verdict):
    assert "has 40 draws" in found(verdict({"x": independent(draws=40)}), "Too few draws").text
    assert titles(verdict({"x": independent(draws=3)})) == {"Too few draws"}
    x = correlated(0.7, draws=5000)
    remedy = found(verdict({"x": x[:, :300]}), "Too few effective draws").remedy
    needed = int(remedy.split("about ")[1].split()[0].replace(",", ""))
    assert 400 <= needed <= 1500
    assert verdict({"x": x[:, : 2 * needed]}).converged


def test_one_chain_is_a_caution(verdict):
    report = verdict({"x": independent(chains=1, draws=1000)})
    assert (report.headline, titles(report)) == ("Converged, with a caution", {"Only one chain"})


def test_the_figures_are_those_of_summary_whatever_the_budget():
    x = correlated(0.85, 30, 20, draws=300)
    stock = summary({"x": x})["x"]
    (roomy,), (tight,) = diagnose({"x": x}), diagnose({"x": x}, "300kB")
    assert (roomy.worst, roomy.extremes) == (tight.worst, tight.extremes)
    assert roomy.ess_counts.tolist() == tight.ess_counts.tolist()
    assert roomy.worst_r_hat == stock["r_hat"].max()
    assert roomy.extremes[1].position == stock["n_eff"].argmin()
    assert roomy.low_ess == (stock["n_eff"] < 400).sum() == 600


def test_repeated_elements_count_each_and_one_that_only_begins_alike_is_not_taken_for_a_copy():
    x = independent(3)[..., np.arange(900) % 3]
    x[3, 100:, 700] += 5
    (health,) = diagnose({"x": x})
    assert (health.ess_counts.sum(), health.high_r_hat, health.worst[0].position) == (900, 1, 700)


def funnel():
    scale = numpyro.sample("scale", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(scale / 2)).expand([9]))


def ridge():
    x = numpyro.sample("x", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Normal(x.sum(), 0.01), obs=0.0)


def sampled(kernel, **settings):
    settings = {"num_warmup": 200, "num_samples": 300, "num_chains": 2, **settings}
    mcmc = LowMemMCMC(kernel, progress_bar=False, chain_method="sequential", **settings)
    mcmc.run(KEY)
    return mcmc


@pytest.mark.full
@pytest.mark.parametrize("kept", [None, {"diverging": False}])
def test_divergences_are_counted_as_stock_does_even_if_they_are_not_kept(kept, store, verdict):
    kernel = NUTS(funnel, target_accept_prob=0.5)
    counts = np.sum(sampled(kernel).get_extra_fields(True)["diverging"], axis=1)
    report = verdict(sampled(kernel, store=store, collect_fields=kept).to_run())
    text = found(report, "Divergences").text
    assert text.startswith(f"{counts.sum()} draws")
    for chain, count in enumerate(counts):
        assert (f" {count} in chain {chain}" in text) == (count > 0)
    assert report.converged is False


@pytest.mark.full
def test_divergences_follow_the_draws_through_map_select_concat_and_save(store, verdict, tmp_path):
    kernel = NUTS(funnel, target_accept_prob=0.5)
    whole = sampled(kernel).to_run()
    total = whole.get_extra_fields()["diverging"].sum()
    unrecorded = sampled(kernel, collect_fields={"diverging": False}).to_run()
    assert found(verdict(unrecorded), "Divergences").text.startswith(f"{total} draws")
    whole.map(dict, store=store)
    unrecorded.save(tmp_path / "copy.zarr")
    halves = [whole.select(chains=chain).map(dict) for chain in (0, 1)]
    derived = [open_run(store), open_run(tmp_path / "copy.zarr"), concat(halves)]
    for run in (*derived, unrecorded.select(sites="x"), derived[0].map(dict)):
        assert f"come from had {total} divergences" in found(verdict(run), "Divergences").text


@pytest.mark.full
def test_a_latent_that_never_moves_is_named(verdict):
    def model():
        numpyro.sample("far", dist.Normal(1, 10))
        numpyro.sample("fine", dist.Normal())
        numpyro.deterministic("fixed", jnp.ones(2))

    start = numpyro.infer.init_to_value(values={"far": 1.0, "fine": 0.0})
    kernel = NUTS(model, step_size=1e-10, max_tree_depth=2, init_strategy=start)
    report = verdict(sampled(kernel, num_warmup=0).to_run())
    assert found(report, "A latent never moved").text.startswith("Every draw of far is")


def test_a_spread_that_differs_a_little_in_all_of_a_large_site_is_named(verdict):
    x = independent(100, draws=1000)
    x[3] *= 1.5
    assert titles(verdict({"x": x})) == {"The chains differ in their spread"}


def test_chains_whose_moments_lie_apart_have_not_converged(store, verdict):
    x = independent(50)
    x[3, :, 17] += 4
    with SampleCollector(200, num_chains=4, store=store, collect_fields={"x": "moments"}) as sink:
        for chain in range(4):
            sink.append({"x": x[chain], "y": x[chain, :, 20:]}, chain)
    assert "at x[17]," in found(verdict(open_run(store)), "The chains' means disagree").text


def test_a_small_site_that_is_kept_as_moments_keeps_the_usual_limit(store, verdict):
    x = independent(5, draws=1000)
    x[3, :, 2] += 0.5
    with SampleCollector(1000, num_chains=4, store=store, collect_fields={"x": "moments"}) as sink:
        for chain in range(4):
            sink.append({"x": x[chain], "y": x[chain, :, 0]}, chain)
    text = found(verdict(open_run(store)), "The chains' means disagree").text
    assert text.endswith("at x[2], where the limit is 1.01.")


class OwnNUTS(NUTS):
    pass


@pytest.mark.parametrize(
    "kernel, named",
    [
        (OwnNUTS(ridge), {"LowRankNUTS", "target_accept_prob"}),
        (LowRankNUTS(ridge), {"higher rank", "target_accept_prob"}),
        (numpyro.infer.DiscreteHMCGibbs(NUTS(ridge)), {"target_accept_prob"}),
        (numpyro.infer.SA(ridge), set()),
        (Walk(), set()),
    ],
)
def test_advice_names_only_what_the_kernel_has(kernel, named, store, verdict):
    x = correlated(0.97, 2, draws=300)
    x[3] = 0
    planted = stored(store, {"x": x})._posterior
    facts = dataclasses.replace(
        planted.facts, kernels=kernel_names(kernel), inherited_divergences=1
    )
    report = verdict(Run(dataclasses.replace(planted, facts=facts)))
    assert {"Divergences", "A stuck chain", "The chains disagree"} <= titles(report)
    words = ("LowRankNUTS", "higher rank", "target_accept_prob", "x64", "if_exists")
    assert {word for word in words if word in str(report.findings)} == named


@pytest.mark.full
def test_advice_follows_a_stored_run_and_how_it_was_stopped(store, verdict):
    settings = {"num_samples": 5000, "block_size": 50, "callback": until_converged(100, 1)}
    sampled(LowRankNUTS(funnel, max_tree_depth=2), num_warmup=20, store=store, **settings)
    run = open_run(store)
    for report in (verdict(run), verdict(run.select(sites="x"))):
        assert report.headline == "Not converged" and "higher rank" in str(report)
        assert "unfinished" not in str(report) and "LowRankNUTS" not in str(report)
    assert "until_converged stricter limits" in found(verdict(run), "Too few draws").remedy


@pytest.mark.full
def test_the_draws_of_a_warmup_are_not_judged(store, verdict):
    mcmc = LowMemMCMC(NUTS(funnel), num_warmup=200, num_samples=10, store=store)
    mcmc.warmup(KEY, collect_warmup=True)
    for run in (mcmc.to_run(), open_run(store)):
        report = verdict(run)
        assert (report.converged, report.headline, titles(report)) == (
            None,
            "Too early to tell",
            set(),
        )


@pytest.mark.full
def test_full_trees_are_named_and_what_was_not_recorded_is_said(store, verdict):
    kernel = NUTS(ridge, max_tree_depth=3)
    run = sampled(kernel, store=store).to_run()
    steps = run.to_datatree().sample_stats["n_steps"].values
    assert f"{(steps == 7).mean():.0%} of the draws" in found(verdict(run), "Full trees").text
    assert "tree depth and energy" in found(verdict(sampled(kernel).to_run()), "Not recorded").text


@pytest.mark.full
def test_latents_without_draws_are_said_to_be_unchecked(store, verdict):
    def model():
        x = numpyro.sample("x", dist.Normal().expand([3]))
        numpyro.sample("summed", dist.Normal())
        numpyro.deterministic("turned", jnp.exp(1j * x))

    run = sampled(
        NUTS(model), num_samples=1000, store=store, collect_fields={"z.summed": "moments"}
    ).to_run()
    report = verdict(run)
    assert report.headline == "Converged, with a caution"
    text = found(report, "Sites that were not checked").text
    assert "summed (kept only as moments)" in text and "turned (complex)" in text
    with options(memory_budget="1MB"):
        assert (
            "summed (not in" in found(verdict(run, sites="x"), "Sites that were not checked").text
        )


@pytest.mark.parametrize(
    "trend, title",
    [
        (lambda t: 1000 * np.exp(-t / 100), "The loss has settled"),
        (lambda t: 1000 * np.exp(-t / 900), "The loss is still falling"),
        (lambda t: 6e4 - t / 2000, "The loss is too noisy to judge"),
        (lambda t: t / 20, "The loss is rising"),
    ],
)
def test_the_trend_of_a_noisy_loss_is_told(trend, title):
    for seed in range(5):
        noise = 3 * jax.random.t(jax.random.key(seed), 3, (2000,))
        assert [x.title for x in loss_findings(trend(np.arange(2000)) + np.array(noise))] == [title]


def test_a_loss_that_ends_in_nan_or_is_too_short_is_a_fault():
    bad, short = loss_findings(np.array([3, 2, np.nan, np.nan]))
    assert (bad.level, short.level) == ("fault", "fault") and "first at step 2" in bad.text
