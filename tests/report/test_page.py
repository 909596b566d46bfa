"""What the page shows, for each kind of store, and where it is written."""

import signal
import sys

import jax
import matplotlib
import numpy as np
import numpyro
import pandas
import pytest
from numpyro.infer import NUTS, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_lowmem import (
    BatchedPredictive,
    LowMemMCMC,
    LowMemSVI,
    _upstream,
    concat,
    loo,
    open_run,
    summary,
)
from numpyro_lowmem._cli import main
from tests.processes import Child
from tests.report.pages import Page, found, independent, stored, titles
from tests.support import KEY, X, Y, regression, snapshot, stop_after, walk

pytestmark = pytest.mark.filterwarnings("ignore:Pareto k")

HOSTILE = [
    '<script>alert("x")</script>',
    '"><img src=https://example.invalid/x onerror=alert(1)>',
    "</style></title></table><!--",
    r"$\frac{$ & _a_",
    "θ→日本語 🎲",
]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A store with a fit's draws, its data and its predictions."""
    path = tmp_path_factory.mktemp("fitted") / "run.zarr"
    size = {"num_warmup": 200, "num_samples": 2000, "num_chains": 2, "chain_method": "sequential"}
    mcmc = LowMemMCMC(NUTS(regression), store=path, keep_observed=True, **size)
    mcmc.run(KEY, X, Y)
    BatchedPredictive(regression, mcmc, return_sites=["y"], store=path)(KEY, X, None)
    return path


@pytest.fixture
def copy(fitted, store):
    open_run(fitted).save(store)
    return store


def test_the_command_writes_one_page_that_needs_nothing_else(fitted, tmp_path, capsys):
    before, output = snapshot(fitted), tmp_path / "new" / "fit.html"
    assert main(["report", str(fitted), "--output", str(output)]) == 0
    assert capsys.readouterr().out.startswith("Converged.\n- The chains agree.")
    assert snapshot(fitted) == before and list(output.parent.iterdir()) == [output]
    page = Page(output.read_text(encoding="utf-8"))
    assert all(x.startswith("data:") for name, x in page.attributes if name in ("src", "href"))
    assert "script" not in page.tags and "url(" not in page.text
    wanted = {"Histograms of R-hat and of the ESS", "Trace and ranks of sigma"}
    wanted |= {"Divergences, energy and tree depth", "Observed and predicted values"}
    assert wanted <= set(page.pictures)
    assert page.tags.count("path") == sum(name == "d" for name, _ in page.attributes) > 0

    run = open_run(fitted)
    sigma = summary(run, rank_normalized=True)["sigma"]
    least = min(sigma[name] for name in ("n_eff", "ess_bulk", "ess_tail"))
    row = page.row("sigma")
    assert (row[4], row[8]) == (f"{max(sigma['r_hat'], sigma['r_hat_rank']):.3f}", f"{least:,.0f}")
    assert f"90% HPDI {sigma['5.0%']:.4g} to {sigma['95.0%']:.4g}" in page.text
    assert f"Mean {sigma['mean']:.4g}," in page.text and page.row("mu")[1] == "12 rows"
    energy = run.to_datatree().sample_stats["energy"].values[1]
    assert page.row("1")[2] == f"{np.mean(np.diff(energy) ** 2) / energy.var(ddof=1):.2g}"
    assert page.row("total")[1] == f"{run.timing.total:,.2f}"

    predicted = np.asarray(run.groups["posterior_predictive"].get_samples()["y"])
    spreads = predicted[np.linspace(0, 3999, 30).round().astype(int)].std(axis=1)
    assert page.row("standard deviation")[1:] == [
        f"{Y.std():.4g}",
        f"{spreads.min():.4g} to {spreads.max():.4g}",
        f"{(spreads > Y.std()).sum()} of 30",
    ]


def test_a_store_is_read_summarised_and_reported_on_without_jaxs_private_names(
    fitted, tmp_path, monkeypatch
):
    def without_jax(module, name):
        assert not module.startswith("jax"), f"{module}.{name} is needed"
        return look_up(module, name)

    look_up = _upstream.private
    monkeypatch.setattr(_upstream, "private", without_jax)
    run = open_run(fitted)
    assert run.get_samples()["sigma"].shape == (4000,)
    assert run.select(chains=0).summary_frame().loc["sigma", "r_hat"] < 1.01
    assert summary(run)["sigma"]["r_hat"] < 1.01 and "observed_data" in run.to_datatree().children
    assert run.report(tmp_path / "report.html").converged


@pytest.mark.full
def test_the_command_takes_the_latest_segment_and_can_hide_the_data(copy, tmp_path, capsys):
    output, store = tmp_path / "report.html", tmp_path / "two.zarr"
    assert main(["report", str(copy), "-o", str(output), "--no-observed", "--sites", "sigma"]) == 0
    assert "Observed and predicted values" not in Page(output.read_text("utf-8")).pictures
    walk(store=store).run(KEY, init_params={"later": np.ones(2)})
    assert main(["report", str(store), "-o", str(output)]) == 0
    assert "Segment 1 of 0 to 1" in capsys.readouterr().out
    assert "Trace and ranks of later" in Page(output.read_text("utf-8")).pictures


def test_names_and_labels_stay_text_in_the_page_a_notebook_and_a_terminal(tmp_path):
    sites = {name: independent(3, seed=n) for n, name in enumerate([*HOSTILE, "\x1b[2J\u202e\n"])}
    sites[HOSTILE[0]][0, :, 1] += 5
    run = stored(tmp_path / "<b>&.zarr", sites)
    with matplotlib.rc_context({"text.usetex": True}):
        report = run.report(
            tmp_path / "report.html",
            dims={HOSTILE[0]: ["<i>"]},
            coords={"<i>": pandas.Series(HOSTILE[:3], index=[2, 0, 1])},
        )
    assert f"{HOSTILE[0]}[{HOSTILE[1]}]" in found(report, "The chains disagree").text
    assert "\x1b" not in str(report)
    for page in (Page(report), Page(run._repr_html_())):
        assert all(name in page.text for name in [*HOSTILE, r"\x1b[2J\u202e\n", "<b>&.zarr"])
        assert "script" not in page.tags and "onerror" not in dict(page.attributes)
        assert page.tags.count("img") == len(page.pictures)
    assert f"<i> = {HOSTILE[1]} (index 1)" in Page(report).text


@pytest.mark.full
def test_a_run_and_a_forecast_show_as_tables_in_a_notebook(fitted):
    page = Page(open_run(fitted)._repr_html_())
    assert "complete, 2 chains of 2,000 draws" in page.text
    assert page.row("mu") == ["mu", "posterior", "(12,)", "float32", "187.5 KiB"]

    def model():
        numpyro.sample(HOSTILE[0], numpyro.distributions.Normal().expand([5]))

    forecast = LowMemMCMC(NUTS(model), num_warmup=10, num_samples=1024).forecast()
    page = Page(forecast._repr_html_())
    assert page.row(HOSTILE[0])[1:4] == ["(5,)", "float32", "20.0 KiB"]
    assert "It fits." in page.text and "script" not in page.tags


@pytest.mark.full
def test_many_sites_and_chains_make_a_small_page_that_says_what_it_leaves_out(tmp_path):
    x = independent(40, chains=10, draws=120)
    x[9, :, 33] += 4
    report = stored(tmp_path / "run.zarr", {f"s{n}": x[..., n] for n in range(40)}).report(
        tmp_path / "report.html"
    )
    page = Page(report)
    assert page.rows[1][0] == "s33" and page.pictures[1] == "Trace and ranks of s33"
    assert "the worst 20 of 40" in page.text and "6 and 9, with any" in page.text
    assert {f"s{n}" for n in range(40)} <= {row[0] for row in page.rows}
    assert report.path.stat().st_size < 2e6


@pytest.mark.full
def test_loo_is_kept_in_the_store_for_the_report_and_survives_a_copy(copy, tmp_path):
    run = open_run(copy)
    loo(regression, run, model_args=(X, Y), reff=0.1, store=copy)
    result = loo(regression, run, model_args=(X, Y), store=copy)
    assert sorted(run.groups) == ["loo-0", "observed-data", "posterior_predictive"]
    assert "loo-0" not in run.to_datatree().children
    run.save(tmp_path / "again.zarr")
    labels = list("abcdefghijkl")
    report = open_run(tmp_path / "again.zarr").report(tmp_path / "r.html", coords={"rows": labels})
    page, worst = Page(report), result.pareto_k.argmax()
    assert page.row(f"y[{labels[worst]}]")[1] == f"{result.pareto_k[worst]:.2f}"
    assert f"density is {result.elpd:.1f}," in page.text and "Call loo again" not in page.text
    assert ("Influential observations" in titles(report)) == result.warning
    assert main(["info", "--verify", str(copy)]) == 0


def test_loo_is_kept_only_with_its_own_run_and_data(fitted, copy):
    before = snapshot(copy)
    with pytest.raises(ValueError, match="the store that these draws are read from"):
        loo(regression, open_run(fitted), model_args=(X, Y), store=copy)
    with pytest.raises(ValueError, match="the store that these draws are read from"):
        loo(regression, open_run(copy).select(chains=0), model_args=(X, Y), store=copy)
    with pytest.raises(ValueError, match="not those of the run.*cannot be kept"):
        loo(regression, open_run(copy), model_args=(X, Y + 1), store=copy)
    assert snapshot(copy) == before


@pytest.mark.full
def test_an_outlier_is_named_and_results_from_before_a_run_grew_are_marked(store, tmp_path):
    y = Y.astype(float) + 0.1
    y[4] = 40

    def sample(draws):
        size = {"num_warmup": 100, "num_samples": draws, "if_exists": "resume"}
        LowMemMCMC(NUTS(regression), store=store, **size).run(KEY, X, y)
        return open_run(store)

    run = sample(200)
    loo(regression, run, model_args=(X, y), store=store)
    BatchedPredictive(regression, run, return_sites=["y"], store=store)(KEY, X, y)
    report = sample(300).report(tmp_path / "report.html")
    assert "at y[4]" in found(report, "Influential observations").text
    assert "from 200 draws, and the run has 300" in Page(report).text
    assert "keep_observed=True" in Page(report).text
    with_model = open_run(store, model=regression, model_args=(X, y))
    assert "Observed and predicted values" not in Page(with_model.report(report.path)).pictures
    text = Page(with_model.report(report.path, observed=True)).text
    assert "are the observations themselves" in text and "more draws since these" in text


@pytest.mark.full
def test_predictions_for_other_data_are_not_passed_off_as_a_check(copy, tmp_path):
    for group, x in {"moved_predictive": X + 5, "fewer_predictive": X[:5]}.items():
        BatchedPredictive(regression, open_run(copy), store=copy, group=group)(KEY, x, None)
    open_run(copy).save(tmp_path / "again.zarr")
    for path in (copy, tmp_path / "again.zarr"):
        text = Page(open_run(path).report(tmp_path / "report.html", sites="sigma")).text
        assert text.count("arrays for these predictions that the fit was not") == 1
        assert "more draws since" not in text
    assert "y in fewer_predictive has shape (5,)" in text
    report = open_run(copy).groups["moved_predictive"].report(tmp_path / "report.html")
    assert (report.converged, report.headline) == (None, "No verdict")


@pytest.mark.full
def test_a_check_from_a_few_draws_is_stored_under_a_name_of_its_own(copy, fitted, tmp_path):
    few = open_run(copy).select(draws=slice(None, None, 400))
    with pytest.raises(ValueError, match='a selection.*group="check"'):
        BatchedPredictive(regression, few, store=copy, if_exists="overwrite")(KEY, X, None)
    for other in (open_run(fitted).select(chains=0), concat([few])):
        with pytest.raises(ValueError, match="another run"):
            BatchedPredictive(regression, other, store=copy, group="check")(KEY, X, None)
    BatchedPredictive(regression, few, store=copy, group="check")(KEY, X, None)
    text = Page(open_run(copy).report(tmp_path / "report.html", sites="sigma")).text
    assert "y in check" in text and "10 predictions of them all" in text


@pytest.mark.full
def test_a_recomputed_site_is_checked_only_when_it_is_asked_for(tmp_path):
    size = {"num_warmup": 100, "num_samples": 100, "collect_fields": {"z.mu": "recompute"}}
    mcmc = LowMemMCMC(NUTS(regression), **size)
    mcmc.run(KEY, X, Y)
    report = mcmc.to_run().report(tmp_path / "report.html")
    assert "mu (recomputed" in found(report, "Sites that were not checked").text
    assert Page(mcmc.to_run().report(report.path, sites="mu")).row("mu")[1] == "12 rows"


@pytest.mark.full
def test_a_fit_shows_its_loss(store, tmp_path):
    svi = LowMemSVI(regression, AutoNormal(regression), numpyro.optim.Adam(0.003), Trace_ELBO(8))
    for steps, verdict in ((300, ("Not settled", False, False)), (8000, ("Settled", True, None))):
        svi.fit(KEY, steps, store=store, if_exists="resume", progress_bar=False)
        report = open_run(store).report(tmp_path / "report.html")
        assert (report.headline, report.settled, report.converged) == verdict, report
        assert "converge" not in f"{report.findings} {Page(report).text}".lower()
        assert Page(report).pictures == ["The loss by step"]


def test_a_run_in_warmup_is_too_early_to_tell(store, tmp_path):
    walk(store=store, num_warmup=5000, block_size=10, callback=stop_after(2))
    report = open_run(store).report(tmp_path / "report.html")
    assert (report.converged, report.headline) == (None, "Too early to tell")
    assert "20 of 5,000 steps of warmup" in Page(report).text


def sample_for_ever(store):
    walk(store=store, num_samples=10**7, block_size=200)


@pytest.mark.full
def test_a_live_and_then_a_killed_store_are_reported_as_far_as_they_go(store, tmp_path):
    with Child(sample_for_ever, store) as child:
        child.wait_until(lambda: min(open_run(store).num_draws) >= 200)
        live = open_run(store).report(tmp_path / "live.html", sites="b")
        child.send(signal.SIGKILL)
        child.finish()
    assert "The run is still being written" in titles(live, "note")
    run = open_run(store)
    killed = run.report(tmp_path / "killed.html", sites="b")
    assert killed.headline == "Not converged so far"  # this kernel says that it diverges
    assert (
        f"first {min(run.num_draws):,} of 10,000,000" in found(killed, "The run is unfinished").text
    )


@pytest.mark.full
def test_runs_in_memory_selected_joined_and_mapped_have_reports(tmp_path):
    run = walk(num_samples=120).to_run()
    joined = concat([run.select(chains=1), run.select(chains=0)])
    mapped = joined.map(lambda draw: {"positive": draw["b"] > 0})
    assert "2 chains of 120 draws" in Page(joined.report(tmp_path / "a.html", sites="b")).text
    assert "Trace and ranks of positive" in Page(mapped.report(tmp_path / "b.html")).pictures


def test_wrong_draws_of_the_first_release_fail_the_verdict(store, tmp_path):
    run = stored(store, {"x": independent()})
    run._posterior.info["misconstrained"] = {"sites": ["x"], "draws": [5, 5, 5, 5]}
    assert titles(run.report(tmp_path / "report.html")) == {"Wrong draws"}


@pytest.mark.parametrize(
    "settings, error",
    [
        ({"sites": "sigm"}, "Did you mean 'sigma'"),
        ({"coords": {"row": range(12)}}, "Did you mean 'rows'"),
        ({"coords": {"rows": range(11)}}, "11 values, but it has 12"),
        ({"dims": {"mu": "rows"}}, "Give a list"),
        ({"dims": {"nu": ["rows"]}}, "no site"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_file(settings, error, fitted, tmp_path):
    with pytest.raises(ValueError, match=error):
        open_run(fitted).report(tmp_path / "report.html", **settings)
    assert not list(tmp_path.iterdir())


def test_only_a_page_is_replaced(fitted, tmp_path, capsys):
    (tmp_path / "fit.py").write_text("precious")
    for output, said in ((tmp_path / "fit.py", "not a report"), (tmp_path, "a directory")):
        assert main(["report", str(fitted), "-o", str(output)]) == 1
        assert said in capsys.readouterr().err
    assert (tmp_path / "fit.py").read_text() == "precious"
    assert main(["report", str(tmp_path / "none.zarr")]) == 1
    assert "holds no store" in capsys.readouterr().err


def test_a_missing_extra_is_named_with_its_command(fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["report", str(fitted), "-o", str(tmp_path / "report.html")]) == 1
    assert '-m pip install "numpyro-lowmem[report]"' in capsys.readouterr().err


@pytest.mark.full
def test_nested_sites_are_named_as_summary_names_them(tmp_path):
    mcmc = walk(run=False, num_chains=1)
    mcmc.run(jax.random.key(0), init_params={"outer": {"inner": np.zeros(2)}})
    assert "outer['inner']" in Page(mcmc.to_run().report(tmp_path / "report.html")).text
