"""NumPyro inference in flat memory.

Names load on first use, so importing the package imports neither JAX nor NumPyro.
"""

import importlib
from typing import TYPE_CHECKING

from . import _pickles
from ._runtime import signals as _signals  # noqa: F401 (its hooks must see every fork)
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from . import infer as infer
    from ._arrays.draw_array import DrawArray as DrawArray
    from ._chunked.model import chunked as chunked
    from ._cluster.executors import WorkerError as WorkerError
    from ._collect.collector import SampleCollector as SampleCollector
    from ._collect.moments import Moments as Moments
    from ._diagnostics.printing import print_summary as print_summary
    from ._diagnostics.summary import hpdi as hpdi, summary as summary
    from ._kernels.nuts import LowRankNUTS as LowRankNUTS
    from ._lowrank.optim import factored_adam as factored_adam
    from ._mcmc.callbacks import Progress as Progress, until_converged as until_converged
    from ._mcmc.mcmc import LowMemMCMC as LowMemMCMC
    from ._predict.likelihood import log_likelihood as log_likelihood
    from ._predict.loo import Loo as Loo, loo as loo
    from ._predict.predictive import BatchedPredictive as BatchedPredictive
    from ._registry.install import install as install, register as register, uninstall as uninstall
    from ._registry.table import registry as registry
    from ._results.report.findings import Finding as Finding, Report as Report
    from ._results.run import Run as Run, concat as concat, open_run as open_run
    from ._rows.parquet import open_rows as open_rows
    from ._runtime.forecast import Forecast as Forecast
    from ._runtime.messages import LowMemWarning as LowMemWarning
    from ._runtime.options import options as options
    from ._runtime.timing import Timing as Timing
    from ._store.errors import ResumeError as ResumeError, StoreError as StoreError
    from ._svi.fit import FitProgress as FitProgress, FitResult as FitResult
    from ._svi.low_rank_guide import AutoLowRank as AutoLowRank
    from ._svi.svi import LowMemSVI as LowMemSVI

_HOMES = {
    "chunked": "_chunked.model",
    "SampleCollector": "_collect.collector",
    "Moments": "_collect.moments",
    "hpdi": "_diagnostics.summary",
    "summary": "_diagnostics.summary",
    "print_summary": "_diagnostics.printing",
    "LowRankNUTS": "_kernels.nuts",
    "Progress": "_mcmc.callbacks",
    "until_converged": "_mcmc.callbacks",
    "LowMemMCMC": "_mcmc.mcmc",
    "log_likelihood": "_predict.likelihood",
    "loo": "_predict.loo",
    "Loo": "_predict.loo",
    "BatchedPredictive": "_predict.predictive",
    "install": "_registry.install",
    "register": "_registry.install",
    "uninstall": "_registry.install",
    "registry": "_registry.table",
    "Finding": "_results.report.findings",
    "Report": "_results.report.findings",
    "Run": "_results.run",
    "concat": "_results.run",
    "open_run": "_results.run",
    "open_rows": "_rows.parquet",
    "WorkerError": "_cluster.executors",
    "Forecast": "_runtime.forecast",
    "Timing": "_runtime.timing",
    "LowMemWarning": "_runtime.messages",
    "options": "_runtime.options",
    "DrawArray": "_arrays.draw_array",
    "ResumeError": "_store.errors",
    "StoreError": "_store.errors",
    "FitProgress": "_svi.fit",
    "AutoLowRank": "_svi.low_rank_guide",
    "factored_adam": "_lowrank.optim",
    "FitResult": "_svi.fit",
    "LowMemSVI": "_svi.svi",
}

if not TYPE_CHECKING:  # or a misspelt name would pass the type checker
    __all__ = ["__version__", *sorted(_HOMES)]

    def __getattr__(name: str) -> object:
        try:
            if name == "infer":
                return importlib.import_module(".infer", __name__)
            if name in _HOMES:
                home = importlib.import_module(f".{_HOMES[name]}", __name__)
                return globals().setdefault(name, getattr(home, name))
            if (pickled := _pickles.find(name)) is not None:
                return pickled
        except AttributeError as error:
            # Python would report a missing name of ours, and hide the cause.
            raise ImportError(
                f"Importing {__name__}.{name} failed: {error}\n"
                "The installed packages may not fit each other. Upgrade the one that the traceback "
                "above ends in, or install numpyro-lowmem in a fresh environment."
            ) from error
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "infer"]
