"""`numpyro_lowmem.infer` and the signatures of the drop-ins."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import numpyro.infer
import pytest

import numpyro_lowmem
from numpyro_lowmem import LowMemMCMC, registry

SUFFIXES = ["", *(f".{module.name}" for module in pkgutil.iter_modules(numpyro.infer.__path__))]


def declared(module):
    """The names that a type checker sees in a module."""
    tree = ast.parse(Path(module.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    imported = {alias.asname for node in block.body for alias in getattr(node, "names", ())}
    return imported | {node.targets[0].id for node in block.body if isinstance(node, ast.Assign)}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_module_has_every_name_of_stocks_with_the_drop_ins_in_place(suffix):
    stock = importlib.import_module(f"numpyro.infer{suffix}")
    ours = importlib.import_module(f"numpyro_lowmem.infer{suffix}")
    for name, value in vars(stock).items():
        if inspect.ismodule(value) and value.__name__.startswith("numpyro.infer."):
            assert getattr(ours, name).__name__ == value.__name__.replace(
                "numpyro", "numpyro_lowmem"
            )
        elif not name.startswith("__"):
            expected = next((registry[key] for key in registry if key is value), value)
            assert getattr(ours, name) is expected and name in dir(ours)
    starred = [{}, {}]
    for scope, module in zip(starred, (stock, ours), strict=True):
        exec(f"from {module.__name__} import *", scope)
    assert starred[0].keys() == starred[1].keys()
    own = {n for n, v in vars(stock).items() if getattr(v, "__module__", None) == stock.__name__}
    public = {name for name in own if not name.startswith("_")} | set(getattr(stock, "__all__", ()))
    assert public <= declared(ours)


def test_the_swapped_import_lines_of_the_design_work():
    from numpyro_lowmem.infer import MCMC, NUTS
    from numpyro_lowmem.infer.autoguide import AutoLowRankMultivariateNormal

    assert (LowMemMCMC, numpyro.infer.NUTS) == (MCMC, NUTS)
    assert AutoLowRankMultivariateNormal is numpyro_lowmem.AutoLowRank
    assert numpyro_lowmem.infer.util.Predictive is numpyro_lowmem.BatchedPredictive
    with pytest.raises(ImportError, match="MCMX"):
        from numpyro_lowmem.infer import MCMX  # noqa: F401


def test_type_checkers_and_python_see_the_same_exports():
    assert declared(numpyro_lowmem) == set(dir(numpyro_lowmem)) - {"__version__"}
    assert all(hasattr(numpyro_lowmem, name) for name in numpyro_lowmem.__all__)


def callables():
    for stock, ours in registry.items():
        if not inspect.isclass(stock):
            yield pytest.param(stock, ours, id=stock.__name__)
            continue
        for name, member in inspect.getmembers(stock, inspect.isfunction):
            if not name.startswith("_") or name in ("__init__", "__call__"):
                yield pytest.param(member, getattr(ours, name), id=f"{stock.__name__}.{name}")


@pytest.mark.parametrize("stock, ours", list(callables()))
def test_a_drop_in_takes_every_call_that_stock_takes(stock, ours):
    theirs, own = (inspect.signature(function).parameters for function in (stock, ours))

    def shape(parameters):
        return [(p.name, p.kind) for p in parameters.values() if p.kind != p.KEYWORD_ONLY]

    assert [p for p in shape(own) if p[0] != "lazy"] == shape(theirs)
    for name, parameter in theirs.items():
        assert own[name].kind == parameter.kind
        # None stands for whichever default the installed NumPyro has for this one.
        assert own[name].default == parameter.default or name == "exclude_deterministic"
    added = [parameter for name, parameter in own.items() if name not in theirs]
    assert all(parameter.default is not parameter.empty for parameter in added)
    # A keyword of ours would steal the model's argument of that name.
    assert not (added and any(p.kind == p.VAR_KEYWORD for p in theirs.values()))
