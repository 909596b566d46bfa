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

# What is pickled without being public, and the module that has it now.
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
    "ArraySpec": "_store.arrays",
    "Bucket": "_store.buckets",
    "Budget": "_runtime.budget",
    "Chunked": "_chunked.model",
    "Unasked": "_chunked.model",
    "Commit": "_store.protocol",
    "ComputedSource": "_results.computed",
    "DamageError": "_store.errors",
    "DeniedError": "_store.errors",
    "DiskSource": "_store.disk",
    "DiskTable": "_store.disk",
    "Draws": "_store.reading",
    "DualAveraging": "_kernels.step_size",
    "Elementwise": "_arrays.expressions",
    "Field": "_store.schema",
    "HostTable": "_store.host",
    "Joined": "_arrays.views",
    "Layout": "_store.protocol",
    "Location": "_store.location",
    "LowRankAffine": "_lowrank.gaussian",
    "LowRankState": "_kernels.state",
    "Manifest": "_store.manifest",
    "MemorySource": "_arrays.tiles",
    "Metric": "_kernels.metric",
    "ModelCall": "_results.model_call",
    "NoRoomError": "_store.errors",
    "OneChain": "_arrays.views",
    "Options": "_runtime.options",
    "ParquetColumn": "_rows.parquet",
    "ParquetFile": "_rows.parquet",
    "ParquetRows": "_rows.parquet",
    "Picked": "_arrays.views",
    "Posterior": "_results.posterior",
    "Product": "_arrays.expressions",
    "ReplacedError": "_store.errors",
    "Rule": "_collect.rules",
    "RunFacts": "_results.posterior",
    "ScaledLowRankNormal": "_lowrank.gaussian",
    "Schema": "_store.schema",
    "Segments": "_mcmc.segments",
    "SiteForecast": "_runtime.forecast",
    "Spread": "_kernels.window",
    "Step": "_arrays.expressions",
    "Sums": "_results.views",
    "Supports": "_svi.supports",
    "Target": "_store.target",
    "Tuning": "_kernels.adaptation",
    "UntilConverged": "_mcmc.callbacks",
    "ViewTable": "_results.views",
    "Warmup": "_kernels.adaptation",
    "Window": "_kernels.window",
    "_constrain_latents": "_svi.following",
    "_labels": "_lowrank.optim",
    "_revive": "_store.disk",
    "_same": "_store.disk",
    "cast": "_arrays.expressions",
    "new_following_guide": "_svi.following",
    "one_output": "_arrays.expressions",
}

# The modules that pickles of release 0.1.0 name, and that have since moved or gone.
_MOVED = {
    *("_runtime.executors", "_store.draw_array", "_store.services", "_store.tiles"),
    *("_svi.gaussian", "_svi.optim", "_svi.self_compiling"),
}
# An empty cache, which its owner drops on loading.
_UNUSED = {"SelfCompiling": "types:SimpleNamespace"}

Named = TypeVar("Named")


def stable(named: Named) -> Named:
    """Have a class or a function pickled under a name that will not change."""
    target: Any = named
    target.__module__ = _PACKAGE
    if target.__name__ in _INNER:
        target.__qualname__ = f"_{target.__name__}"
    return named


def find(stable_name: str) -> Any:
    """What `stable` gave this name with a leading underscore, or `None`."""
    name = stable_name[1:]
    if not stable_name.startswith("_") or name not in _INNER:
        return None
    return pkgutil.resolve_name(f"{_PACKAGE}.{_INNER[name]}:{name}")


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
