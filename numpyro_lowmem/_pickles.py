"""The names under which this package's objects are pickled.

A pickle names each class by its module, so moving a class would break the pickles that users have
saved. Whatever can be pickled is therefore marked `@stable`:

- A function or an inner class is pickled as an attribute of `numpyro_lowmem` itself. One that is
  not public has a leading underscore there, and an entry in `_INNER`.
- A public class is pickled under its real module, since `inspect.getsource` finds its file that
  way. Release 0.1.0 did so for everything. Each such module is listed in `_MODULES`, and forwards
  the names that have left it, even once its file is gone.

To move or rename an inner object, change the value of its entry in `_INNER`. To move a public
class, add its new module to `_MODULES`. The keys, the modules, and the attributes of these classes
are stored data: never remove one.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import TypeVar

_PACKAGE = __name__.partition(".")[0]

Named = TypeVar("Named", bound=Callable[..., object])

# These are public in `infer.autoguide`. Release 0.2.0 pickled them as inner classes.
_GUIDES = (
    *("AutoBNAFNormal", "AutoBatchedLowRankMultivariateNormal", "AutoBatchedMultivariateNormal"),
    *("AutoDAIS", "AutoDelta", "AutoDiagonalNormal", "AutoGuideList", "AutoIAFNormal"),
    *("AutoLaplaceApproximation", "AutoMultivariateNormal", "AutoNormal", "AutoSemiDAIS"),
    "AutoSurrogateLikelihoodDAIS",
)

# Each inner object's stored name, and its present "module" or "module:new_name".
_INNER = {
    **dict.fromkeys(_GUIDES, "_svi.autoguides"),
    "ArraySpec": "_store.schema",
    "AutoChunked": "_chunked.model",
    "Bucket": "_store.backends",
    "Budget": "_runtime.budget",
    "CentringSearch": "_kernels.adaptation",
    "Chunked": "_chunked.model",
    "Commit": "_store.schema",
    "ComputedSource": "_results.recompute",
    "DamageError": "_store.errors",
    "DeniedError": "_store.errors",
    "DiskSource": "_store.reader",
    "DiskTable": "_store.reader",
    "Draws": "_store.host",
    "DualAveraging": "_kernels.adaptation",
    "Elementwise": "_arrays.expressions",
    "Field": "_store.schema",
    "HostTable": "_store.host",
    "Joined": "_arrays.sources",
    "KernelSwap": "_mcmc.kernel_swap",
    "Layout": "_store.schema",
    "Location": "_store.location",
    "LossWatch": "_svi.fit",
    "LowRankAffine": "_lowrank.gaussian",
    "LowRankState": "_kernels.chain_state",
    "Manifest": "_store.manifest",
    "MemorySource": "_arrays.sources",
    "Metric": "_kernels.metric",
    "ModelCall": "_results.recompute",
    "NoRoomError": "_store.errors",
    "OneChain": "_arrays.sources",
    "Options": "_runtime.options",
    "ParquetColumn": "_rows.parquet",
    "ParquetFile": "_rows.parquet",
    "ParquetRows": "_rows.parquet",
    "Picked": "_arrays.sources",
    "Posterior": "_results.posterior",
    "Product": "_arrays.expressions",
    "ReplacedError": "_store.errors",
    "RowDistribution": "_chunked.row_distribution",
    "Rule": "_collect.collect_fields",
    "RunFacts": "_results.posterior",
    "ScaledLowRankNormal": "_lowrank.gaussian",
    "Schema": "_store.schema",
    "Segments": "_mcmc.request",
    "SiteForecast": "_runtime.forecast",
    "Spread": "_centring.welford:WelfordState",
    "Step": "_arrays.expressions",
    "Sums": "_results.views",
    "Supports": "_svi.support_analysis",
    "Surrogate": "_centring.conditional",
    "Target": "_store.target",
    "Tuning": "_kernels.adaptation:AdaptState",
    "UntilConverged": "_mcmc.callbacks",
    "ViewTable": "_results.views",
    "Warmup": "_kernels.adaptation",
    "Window": "_kernels.adaptation",
    "_LazyDraws": "_results.datatree:_XarraySource",
    "_Reader": "_results.datatree:_DaskSource",
    "_constrain_latents": "_svi.guide_supports",
    "_divergence": "_chunked.row_distribution:_kl_of_whole",
    "_labels": "_lowrank.optim",
    "_raise_not_pickled": "_chunked.row_distribution",
    "_revive": "_store.reader",
    "_same": "_store.reader",
    "cast": "_arrays.expressions",
    "new_following_guide": "_svi.guide_supports",
    "one_output": "_arrays.expressions",
}

# The modules that pickles name: first those of earlier releases that are gone, then the homes of
# public classes, then others that 0.1.0 or cloudpickle names.
_MODULES = {
    *("_collect.rules", "_diagnostics.table", "_mcmc.segments", "_predict.loo_result"),
    *("_registry.installing", "_results.computed", "_results.model_call", "_runtime.executors"),
    *("_store.arrays", "_store.disk", "_store.draw_array", "_store.protocol", "_store.reading"),
    *("_store.services", "_store.tiles", "_svi.fitting", "_svi.gaussian", "_svi.guide"),
    *("_svi.losses", "_svi.optim", "_svi.result", "_svi.self_compiling"),
    *("_chunked.distribution", "_collect.selection", "_collect.staging", "_results.dask_arrays"),
    *("_arrays.draw_array", "_cluster.executors", "_collect.collector", "_collect.moments"),
    *("_kernels.nuts", "_mcmc.callbacks", "_mcmc.mcmc", "_predict.loo", "_predict.predictive"),
    *("_results.report.findings", "_results.run", "_runtime.forecast", "_runtime.messages"),
    *("_runtime.timing", "_store.errors", "_svi.autoguides", "_svi.fit", "_svi.low_rank_guide"),
    "_svi.svi",
    *("_chunked.row_distribution", "_diagnostics.summary", "_predict.likelihood"),
    "_results.datatree",
    *("_results.posterior", "_runtime.budget", "_runtime.options", "_store.host"),
    *("_store.location", "_store.manifest", "_store.schema", "_store.target"),
}

# Classes in earlier releases' pickles that nothing reads after loading: an empty cache of an SVI
# object, and parts of a closed `SampleCollector`'s writer.
_UNUSED = {"SelfCompiling", "Leaf", "Selection", "Staging"}


def stable(target: Named) -> Named:
    """Mark a class or a function as pickled, so that its pickles survive a move or a rename."""
    vars(sys.modules[target.__module__]).setdefault("__getattr__", forward)
    name = target.__name__
    stored = next((key for key in _INNER if _locate(key)[1] == name), None)
    if isinstance(target, type) and (stored is None or name in _GUIDES):
        return target
    target.__module__ = _PACKAGE
    if stored is not None:
        target.__qualname__ = f"_{stored}"
    return target


def find(attribute: str) -> object | None:
    """Return the inner object that is pickled as `numpyro_lowmem.<attribute>`, if there is one."""
    if not attribute.startswith("_") or attribute[1:] not in _INNER:
        return None
    return _load(*_locate(attribute[1:]))


def forward(name: str) -> object:
    """Find a pickled name where it is now. This is the `__getattr__` of modules in pickles."""
    if name in _UNUSED:
        return SimpleNamespace
    home = sys.modules[_PACKAGE]._HOMES.get(name)
    found = find(f"_{name}") if home is None else _load(home, name)
    if found is None:
        raise AttributeError(f"This module of {_PACKAGE} has no attribute {name!r}")
    return found


def _locate(stored: str) -> tuple[str, str]:
    """Return the present module and name of an entry in `_INNER`."""
    module, _, renamed = _INNER[stored].partition(":")
    return module, renamed or stored


def _load(module: str, name: str) -> object | None:
    # Not `getattr`: for a stale entry, `forward` would lead back here.
    return vars(importlib.import_module(f"{_PACKAGE}.{module}")).get(name)


class _RemovedModules:
    """The last import finder. It makes a forwarding module for one whose file is gone."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == _PACKAGE and module in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forward


sys.meta_path.append(_RemovedModules())
