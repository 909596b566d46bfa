"""The names under which this package's objects are pickled.

A pickle names each class by its module, so moving a class would break the pickles that users have
saved. `stable` therefore has a class pickled as an attribute of `numpyro_lowmem` itself: a public
one under its own name, and any other with a leading underscore. Release 0.1.0 wrote private paths,
and those of them that have gone are kept alive here.

These names, and the attributes of these classes, are stored data. Never remove one.
"""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_PACKAGE = __name__.partition(".")[0]

# What is pickled without being public: its stored name, and the module that has it now. The name
# that it has there follows a colon, if that is another.
_INNER = {
    **dict.fromkeys(
        (
            "AutoBNAFNormal",
            "AutoBatchedLowRankMultivariateNormal",
            "AutoBatchedMultivariateNormal",
            "AutoDAIS",
            "AutoDelta",
            "AutoDiagonalNormal",
            "AutoGuideList",
            "AutoIAFNormal",
            "AutoLaplaceApproximation",
            "AutoMultivariateNormal",
            "AutoNormal",
            "AutoSemiDAIS",
            "AutoSurrogateLikelihoodDAIS",
        ),
        "_svi.autoguides",
    ),
    "ArraySpec": "_store.schema",
    "Bucket": "_store.backends",
    "Budget": "_runtime.budget",
    "Chunked": "_chunked.model",
    "Unasked": "_chunked.model",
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
    "Rule": "_collect.collect_fields",
    "RunFacts": "_results.posterior",
    "ScaledLowRankNormal": "_lowrank.gaussian",
    "Schema": "_store.schema",
    "Segments": "_mcmc.request",
    "SiteForecast": "_runtime.forecast",
    "Spread": "_kernels.adaptation:WelfordState",
    "Step": "_arrays.expressions",
    "Sums": "_results.views",
    "Supports": "_svi.support_analysis",
    "Target": "_store.target",
    "Tuning": "_kernels.adaptation:AdaptState",
    "UntilConverged": "_mcmc.callbacks",
    "ViewTable": "_results.views",
    "Warmup": "_kernels.adaptation",
    "Window": "_kernels.adaptation",
    "_constrain_latents": "_svi.guide_supports",
    "_labels": "_lowrank.optim",
    "_revive": "_store.reader",
    "_same": "_store.reader",
    "cast": "_arrays.expressions",
    "new_following_guide": "_svi.guide_supports",
    "one_output": "_arrays.expressions",
}

# The modules that pickles of release 0.1.0 name, and that have since moved or gone.
_MOVED = {
    *("_collect.rules", "_diagnostics.table", "_mcmc.segments", "_predict.loo_result"),
    *("_registry.installing", "_results.computed", "_results.model_call", "_runtime.executors"),
    *("_store.arrays", "_store.disk", "_store.draw_array", "_store.protocol", "_store.reading"),
    *("_store.services", "_store.tiles", "_svi.fitting", "_svi.gaussian", "_svi.guide"),
    *("_svi.losses", "_svi.optim", "_svi.result", "_svi.self_compiling"),
}
# An empty cache, which its owner drops on loading.
_UNUSED = {"SelfCompiling": "types:SimpleNamespace"}

Named = TypeVar("Named")


def stable(named: Named) -> Named:
    """Have a class or a function pickled under a name that will not change."""
    target: Any = named
    target.__module__ = _PACKAGE
    for stored, home in _INNER.items():
        if (home.partition(":")[2] or stored) == target.__name__:
            target.__qualname__ = f"_{stored}"
    return named


def find(stable_name: str) -> Any:
    """What `stable` gave this name with a leading underscore, or `None`."""
    name = stable_name[1:]
    if not stable_name.startswith("_") or name not in _INNER:
        return None
    module, _, renamed = _INNER[name].partition(":")
    return pkgutil.resolve_name(f"{_PACKAGE}.{module}:{renamed or name}")


def _released(name: str) -> Any:
    if name in _UNUSED:
        return pkgutil.resolve_name(_UNUSED[name])
    if name.startswith("__"):
        raise AttributeError(name)
    return find(f"_{name}") or getattr(importlib.import_module(_PACKAGE), name)


class _MovedModules:
    """Imports a module that has moved as one that finds each name where it is now."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == _PACKAGE and module in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _released


sys.meta_path.append(_MovedModules())
