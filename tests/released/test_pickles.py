"""What a release pickled loads whole, and goes on working."""

import ast
import importlib
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density

import numpyro_lowmem
from numpyro_lowmem import DrawArray, _pickles, open_run, summary
from tests.released import calls
from tests.released.calls import KEY, X, Y
from tests.released.conftest import Release
from tests.support import assert_identical, assert_names_lasting_modules

PACKAGE = Path(numpyro_lowmem.__file__).parent


def assert_released_draws(draws, release, sites=("mean", "noise", "slope")):
    assert sorted(draws) == list(sites)
    for site in sites:
        np.testing.assert_allclose(draws[site], release.json("expected")["draws"][site], 1e-5, 1e-6)


@pytest.mark.full_but("0.2.0")
def test_a_run_in_memory_reads_and_samples_on(release):
    mcmc = release.load("mcmc-in-memory")
    assert_released_draws(mcmc.get_samples(), release, ("noise", "slope"))
    expected = np.mean(release.json("expected")["draws"]["mean"], 0)
    np.testing.assert_allclose(mcmc.get_moments()["mean"].mean, expected, atol=1e-6)
    assert mcmc.to_datatree(log_likelihood=True).log_likelihood["y"].values.shape == (2, 16, 20)
    mcmc.run(KEY, X, Y)
    assert mcmc.last_state.i.tolist() == [44, 44]


@pytest.mark.full
def test_a_stored_run_reads_and_samples_on_into_its_store(release):
    mcmc = release.load("mcmc-stored")
    assert_released_draws(mcmc.get_samples(), release)
    mcmc.run(KEY, X, Y)
    first, second = open_run(
        release.folder / "whole.zarr", model=calls.line, model_args=(X, Y)
    ).segments
    assert_released_draws(first.get_samples(), release)
    assert_identical(second.get_samples(), mcmc.get_samples())
    assert mcmc.last_state.i.tolist() == [44, 44]


def test_a_run_whose_temporary_store_has_gone_reads(release):
    assert_released_draws(release.load("mcmc-temporary").get_samples(), release)


@pytest.mark.parametrize("where", ["stored", "temporary"])
def test_lazy_draws_read_and_reduce(where, release):
    draws = release.load(f"samples-{where}")
    assert all(isinstance(site, DrawArray) for site in draws.values())
    assert_released_draws(draws, release)
    expected = np.mean(release.json("expected")["draws"]["mean"], 0)
    np.testing.assert_allclose(draws["mean"].mean(0), expected, atol=1e-6)
    np.testing.assert_allclose(summary(draws, 0.9, False)["mean"]["mean"], expected, atol=1e-6)


@pytest.mark.full_but("0.2.0")
def test_a_fitter_takes_its_next_step(release):
    svi, state = release.load("svi")
    state, loss = svi.update(state, X, Y)
    assert loss == pytest.approx(release.json("expected")["next loss"], rel=1e-4)
    assert set(svi.guide.median(svi.get_params(state))) == {"mean", "noise", "slope"}


@pytest.mark.full_but("0.2.0")
@pytest.mark.filterwarnings("ignore::numpyro_lowmem.LowMemWarning")
def test_every_other_public_object_works(release):
    found = release.load("others")
    assert_released_draws(found["run"].refresh().get_samples(), release)
    assert found["predictive"](KEY, X)["y"].shape == (24, 20)
    assert found["moments"]["mean"].std.shape == (20,)
    assert found["loo"].elpd == release.json("expected")["elpd"]
    assert len(found["fit"].losses) == 30
    assert "It fits" in str(found["forecast"]) and "steps/s" in str(found["timing"])
    assert found["callback"] == numpyro_lowmem.until_converged(ess=10)
    assert np.isfinite(found["posterior"].log_prob(found["posterior"].mean))
    assert found["neutra"].transform_sample(jax.numpy.zeros(2))["noise"] > 0
    found["collector"].append({"x": np.arange(3, dtype="f4")})
    assert found["collector"].get_samples()["x"].tolist() == [0, 1, 2]
    assert all(value is getattr(numpyro_lowmem, value.__name__) for value in found["names"])


@pytest.mark.parametrize(
    "name", ["mcmc-in-memory", "mcmc-stored", "mcmc-temporary", "samples-stored", "svi", "others"]
)
def test_a_new_pickle_names_only_modules_that_will_stay(name, first_release):
    raw = pickle.dumps(first_release.load(name))
    assert_names_lasting_modules(raw)
    assert type(pickle.loads(raw)) is type(first_release.load(name))


def test_each_stable_name_leads_to_its_own_object():
    for name in _pickles._INNER:
        found = getattr(numpyro_lowmem, f"_{name}")
        assert pickle.loads(pickle.dumps(found)) is found


def test_everything_marked_stable_has_a_name_that_will_stay():
    for file in PACKAGE.rglob("*.py"):
        module = ".".join(file.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.parse(file.read_text()).body:
            if "stable" in map(ast.unparse, getattr(node, "decorator_list", ())):
                found = getattr(importlib.import_module(f"numpyro_lowmem.{module}"), node.name)
                assert pickle.loads(pickle.dumps(found)) is found
                if found.__module__ != "numpyro_lowmem":
                    is_public = node.name in (*numpyro_lowmem.__all__, *_pickles._GUIDES)
                    assert is_public, f"Add {node.name} to _pickles._INNER."
                    assert module in _pickles._MODULES, f"Add {module} to _pickles._MODULES."


def test_each_module_that_pickles_name_forwards_to_what_has_left_it():
    for name in _pickles._MODULES:
        module = importlib.import_module(f"numpyro_lowmem.{name}")
        remedy = f"Set __getattr__ = _pickles.forward in {name}."
        assert getattr(module, "Timing", None) is numpyro_lowmem.Timing, remedy


@pytest.mark.full
def test_pickles_load_after_a_move_and_a_rename(tmp_path):
    def replace(old, new):
        for file in copy.rglob("*.py"):
            file.write_text(re.sub(old, new, file.read_text()))

    timing = numpyro_lowmem.Timing(*range(8), "cpu:0", 1)
    saved = pickle.dumps((timing, numpyro_lowmem._Budget(5, "argument")))
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    table = (copy / "_pickles.py").read_text()
    (copy / "_runtime/timing.py").rename(copy / "_runtime/clock.py")
    replace(r"(?<=_runtime\.)timing\b|(?<=from \.)timing\b", "clock")
    replace(r"\bBudget\b", "Allowance")
    (copy / "_pickles.py").write_text(table.replace('e.budget"', 'e.budget:Allowance"'))
    as_in_first_release = b"cnumpyro_lowmem._runtime.budget\nBudget\n."
    code = (
        f"import pickle; timing, budget = pickle.loads({saved}); "
        f"assert type(budget) is pickle.loads({as_in_first_release}); "
        "print(type(timing).__module__, timing.steps, budget, b'_Budget' in pickle.dumps(budget))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.fullmatch(r"\S+clock 6 \w+\(nbytes=5, .*\) True\n", done.stdout), done.stderr


def test_no_class_shares_its_name_with_another():
    files = PACKAGE.rglob("*.py")
    nodes = (node for file in files for node in ast.parse(file.read_text()).body)
    names = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    assert sorted(names) == sorted(set(names))


def test_what_the_second_release_added_works(tmp_path):
    found = Release("0.2.0", tmp_path).load("others")
    whole = found["run"].get_samples(group_by_chain=True)["slope"]
    assert found["selection"].get_samples()["slope"].tolist() == whole[0].tolist()
    assert str(found["report"]).startswith("Not converged.")


def test_a_closed_collector_of_the_second_release_has_its_draws(tmp_path):
    collector = Release("0.2.0", tmp_path).load("closed-collector")
    assert collector.get_samples()["x"].tolist() == [0, 1, 2]


def test_a_dask_array_of_the_second_release_reads(tmp_path):
    pytest.importorskip("xarray")
    assert Release("0.2.0", tmp_path).load("dask-source")[0, 1:].tolist() == [1, 2]


def test_a_datatree_of_the_second_release_reads(tmp_path):
    indexing = pytest.importorskip("xarray.core.indexing")
    source = Release("0.2.0", tmp_path).load("xarray-source")
    assert np.asarray(indexing.LazilyIndexedArray(source)).tolist() == [[0, 1, 2]]
    assert_names_lasting_modules(pickle.dumps(source))


@pytest.mark.parametrize("name", ["RowDistribution", "_divergence"])
def test_what_the_second_release_registered_with_kl_divergence_loads(name):
    """cloudpickle saves `kl_divergence` by value, with all that is registered with it."""
    found = pickle.loads(f"cnumpyro_lowmem._chunked.distribution\n{name}\n.".encode())
    assert_names_lasting_modules(cloudpickle.dumps(found))


def test_cloudpickle_names_only_modules_that_will_stay(first_release):
    assert_names_lasting_modules(cloudpickle.dumps(first_release.load("mcmc-stored")))


def test_a_low_rank_kernel_starts_a_chain(later_release):
    kernel = later_release.load("low-rank-kernel")
    states = (each.init(KEY, 40, None, (X, Y)) for each in (kernel, calls.low_rank_kernel()))
    assert_identical(*states)


@pytest.mark.full
def test_a_run_of_the_low_rank_kernel_samples_on(later_release):
    mcmc = later_release.load("low-rank-mcmc")
    before = mcmc.get_samples()["weights"]
    mcmc.run(KEY, X, Y)
    assert mcmc.last_state.i == 40 + 2 * 16
    np.testing.assert_allclose(mcmc.get_samples()["weights"].mean(0), before.mean(0), atol=1)


def test_a_chunked_model_has_the_density_of_the_whole(later_release):
    model, point = later_release.load("chunked-model"), {"weights": np.float32([1, 2])}
    ours, whole = (log_density(each, (X, Y), {}, point)[0] for each in (model, calls.plane))
    assert model.size == 8 and float(ours) == pytest.approx(float(whole), rel=1e-6)


def test_a_lazy_expression_computes(later_release):
    lazy = later_release.load("lazy-expression")
    draws = open_run(later_release.folder / "mapped.zarr").get_samples()
    assert isinstance(lazy, DrawArray)
    expected = np.outer(np.exp(draws["slope"] / 2) - draws["noise"], [1, 2])
    np.testing.assert_allclose(lazy, expected, 1e-5, 1e-6)
