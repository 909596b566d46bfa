"""`install`, `uninstall` and `register`."""

import ast
import copy
import copyreg
import importlib
import pickle
import re
import site
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpyro
import pytest
from numpyro import infer
from numpyro.infer import autoguide

import numpyro_lowmem
from numpyro_lowmem import LowMemMCMC, install, options, register, registry, uninstall
from numpyro_lowmem._runtime.options import Options, current_options
from tests.support import KEY, X, assert_identical, regression, walk, walk_start

MCMC, NUTS, LOW_RANK = infer.MCMC, infer.NUTS, autoguide.AutoLowRankMultivariateNormal


class Subclass(LOW_RANK):
    pass


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    uninstall()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Imports a module with the given source, by default as if from site-packages."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(source, installed=True):
        monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)] * installed)
        names.append(f"library_{len(names)}")
        (tmp_path / f"{names[-1]}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    yield load
    for name in names:
        del sys.modules[name]


def everything():
    modules = {n: m for n, m in sys.modules.items() if n.partition(".")[0] == "numpyro"}
    names = {(n, k): id(getattr(m, k)) for n, m in modules.items() for k in list(vars(m))}
    return names, [type(m) for m in modules.values()], dict(copyreg.dispatch_table)


def test_every_name_is_swapped_and_then_restored():
    before = everything()
    install()
    install()
    for stock, ours in registry.items():
        assert getattr(sys.modules[stock.__module__], stock.__name__) is ours
    assert infer.MCMC is LowMemMCMC and infer.NUTS is NUTS
    uninstall()
    uninstall()
    assert everything() == before


def test_our_own_functions_never_look_up_a_swapped_name_in_numpyro():
    """Under `install` they would get the drop-in. Importing the name binds stock's for good."""
    names = "|".join(stock.__name__ for stock in registry)
    lookup = re.compile(rf"(\w+\.)*(infer|autoguide|diagnostics|util)\.({names})")
    for file in Path(numpyro_lowmem.__file__).parent.rglob("*.py"):
        functions = (x for x in ast.walk(ast.parse(file.read_text())) if type(x) is ast.FunctionDef)
        for node in (node for function in functions for node in ast.walk(function)):
            if isinstance(node, ast.Attribute) and re.fullmatch(names, node.attr):
                assert not lookup.fullmatch(ast.unparse(node)), (file, node.lineno)


@pytest.mark.full
def test_our_modules_hold_the_same_names_if_they_are_imported_under_install():
    code = """
import importlib, pkgutil, numpyro_lowmem
numpyro_lowmem.install()
stock_names = {id(ours): stock.__name__ for stock, ours in numpyro_lowmem.registry.items()}
for found in pkgutil.walk_packages(numpyro_lowmem.__path__, "numpyro_lowmem."):
    if ".infer." not in found.name and "__main__" not in found.name:
        for name, value in vars(importlib.import_module(found.name)).items():
            assert stock_names.get(id(value)) != name or value.__name__ == name, found.name
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_blocks_nest_and_settings_reach_every_thread_beneath_options():
    with install(memory_budget="1MB", jit_updates=False):
        with install(memory_budget="2MB"), ThreadPoolExecutor(1) as pool:
            assert pool.submit(current_options).result() == Options(2_000_000, jit_updates=False)
        with options(memory_budget=5):
            assert current_options() == Options(5, jit_updates=False)
        assert infer.MCMC is LowMemMCMC and current_options().memory_budget == 1_000_000
    assert infer.MCMC is MCMC and current_options() == Options()


@pytest.mark.parametrize("bad", [{"memory_budget": "lots"}, {"packages": "no_such_package"}])
def test_a_bad_setting_installs_nothing(bad):
    with pytest.raises((ValueError, ImportError), match="lots|no_such_package"):
        install(**bad)
    assert infer.MCMC is MCMC


def test_libraries_are_swapped_whenever_they_were_imported(library):
    line = "from numpyro.infer import MCMC as Sampler\n"
    early = library(line)
    deriving = library(line + "class Own(Sampler): pass")
    with install():
        late = library(line + "from numpyro_lowmem import LowMemMCMC")
        by_choice = library("from numpyro_lowmem.infer import MCMC")
        assert early.Sampler is late.Sampler is LowMemMCMC and deriving.Sampler is MCMC
    assert early.Sampler is late.Sampler is MCMC
    assert by_choice.MCMC is late.LowMemMCMC is LowMemMCMC


def test_a_module_of_the_users_is_swapped_only_if_it_is_named(library):
    own = library("from numpyro.infer import MCMC", installed=False)
    with install():
        assert own.MCMC is MCMC
        with install(packages=own.__name__):
            assert own.MCMC is LowMemMCMC
        assert own.MCMC is MCMC


@pytest.mark.full
def test_stock_classes_and_their_subclasses_still_work():
    def losses(guide):
        svi = infer.SVI(regression, guide(regression), numpyro.optim.Adam(0.1), infer.Trace_ELBO())
        return svi.run(KEY, 3, progress_bar=False).losses.tolist()

    with install():
        expected = losses(autoguide.AutoLowRankMultivariateNormal)
        for guide in (LOW_RANK, Subclass):
            assert losses(guide) == pytest.approx(expected, rel=1e-4)


@pytest.mark.full_but("True")
@pytest.mark.parametrize("dump_installed", [False, True])
def test_stocks_objects_are_pickled_and_loaded_under_install(dump_installed, capsys):
    guide = LOW_RANK(regression)
    svi = infer.SVI(regression, guide, numpyro.optim.Adam(0.1), infer.Trace_ELBO())
    state, svi.optim = svi.init(KEY), None  # NumPyro's optimisers hold closures
    stock = (walk(MCMC), infer.Predictive(regression, num_samples=3), svi)
    if dump_installed:
        install()
        assert [type(copy.copy(x)) for x in stock] == [type(x) for x in stock]
    saved = pickle.dumps(stock)
    assert b"numpyro_lowmem" not in saved
    install()
    mcmc, predictive, loaded = pickle.loads(saved)
    assert_identical(mcmc.get_samples(), stock[0].get_samples())
    assert_identical(predictive(KEY, X, None), stock[1](KEY, X, None))
    svi.optim = loaded.optim = numpyro.optim.Adam(0.1)
    assert loaded.update(state)[1] == pytest.approx(float(svi.update(state)[1]), rel=1e-4)
    mcmc.print_summary()
    assert "r_hat" in capsys.readouterr().out
    mcmc.run(KEY, init_params=walk_start())
    assert_identical(mcmc.get_samples(), stock[0].get_samples())
    uninstall()
    assert type(pickle.loads(saved)[0]) is MCMC


def test_a_registered_drop_in_appears_at_once_and_can_be_removed(library):
    with install():
        late = library("from numpyro.infer import MCMC")

        @register(infer.NUTS)
        class Careful(NUTS):
            pass

        try:
            assert infer.NUTS is numpyro_lowmem.infer.NUTS is registry[NUTS] is Careful
            assert late.MCMC is LowMemMCMC
        finally:
            register(NUTS, NUTS)
        assert infer.NUTS is NUTS and NUTS not in registry
    assert late.MCMC is MCMC


@pytest.mark.parametrize(
    "stock, ours, message",
    [
        (NUTS, MCMC, "must be a subclass"),
        ("MCMC", LowMemMCMC, "one of NumPyro's"),
        (Subclass, None, "as in @register"),
        (infer.log_likelihood, 3, "must be callable"),
    ],
)
def test_a_bad_entry_is_refused(stock, ours, message):
    before = dict(registry)
    with install(), pytest.raises(TypeError, match=message):
        register(stock, ours)
    assert registry == before
