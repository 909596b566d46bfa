"""The snippets in the docs, the docstrings and the examples all run."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpyro
import pytest
import xarray

import numpyro_lowmem
from numpyro_lowmem._cli import main
from tools import tutorial

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
    *sorted((ROOT / "docs/api").glob("*.md")),
    ROOT / "docs/upstream/README.md",
]
TUTORIAL = ROOT / "docs/tutorial.md"


@pytest.mark.full
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {}
    snippets = [] if page == TUTORIAL else re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
    for language, code in snippets:
        if language == "python":
            exec(compile(code, page.name, "exec"), scope)
        for command in re.findall(r"^\$ numpyro-lowmem (.*)", code, re.MULTILINE):
            line = shlex.split(command)
            if line[0] == "run":  # it takes the process over
                subprocess.run([sys.executable, "-m", "numpyro_lowmem", *line], check=True)
            else:
                assert main(line) == 0
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [each.replace(" ", "-") for each in words]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Pareto k", "ignore::UserWarning:arviz")
def test_the_tutorial_runs_and_finds_what_it_says(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    scope = tutorial.run(districts=100)
    printed = capfd.readouterr().out
    assert printed.index("Not converged.\n- Too few draws") < printed.index("\nConverged.\n")
    assert scope["with_trend"].elpd > scope["without"].elpd + 20
    assert (
        (scope["low"] < scope["true_rate"]) & (scope["true_rate"] < scope["high"])
    ).mean() >= 0.8
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Predictive checks" in page and "Pareto k" in page and "log_rate[D000" in page
    assert len((tmp_path / "districts.csv").read_text().splitlines()) == 101
    with xarray.open_datatree(tmp_path / "draws.nc") as tree:
        assert tree.posterior["log_rate"].shape == (4, 100, 100) and "cases" in tree.observed_data


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "LowMemMCMC",
        "LowRankNUTS",
        "SampleCollector",
        "BatchedPredictive",
        "AutoLowRank",
        "LowMemSVI",
        "install",
        "summary",
    ],
)
def test_a_docstrings_example_runs(name):
    example = doctest.DocTestParser().get_doctest(
        getattr(numpyro_lowmem, name).__doc__,
        {name: getattr(numpyro_lowmem, name)},
        name,
        None,
        None,
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.full
@pytest.mark.parametrize(
    "command, printed",
    [
        pytest.param("prevalence.py --cells 20", "Worst R-hat:  1.00", marks=pytest.mark.slow),
        ("cohort.py --people 1500 --warmup 10 --draws 20", "Peak memory"),
        ("analysis.py out", "parabola"),
        pytest.param("areas.py out --areas 50 --draws 40", "thinned_copy", marks=pytest.mark.slow),
        pytest.param("crowd.py --rows 3000 --draws 5", "predicts", marks=pytest.mark.slow),
        pytest.param("ledger.py out --rows 9000 --draws 5", "weights", marks=pytest.mark.slow),
        pytest.param("survey.py --rows 9000 --draws 9", "age_spread", marks=pytest.mark.slow),
        pytest.param("wide.py --latents 300 --steps 3", "step 0: loss", marks=pytest.mark.slow),
        pytest.param(
            "coins.py --coins 50 --steps 20 --draws 10",
            "Predicted (10, 10, 50)",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "spectrum.py --length 40 --steps 50 --warmup 20 --draws 20",
            "std",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_example_runs(command, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", command.split())
    try:
        runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    finally:
        numpyro.enable_x64(False)
    assert printed in capsys.readouterr().out
