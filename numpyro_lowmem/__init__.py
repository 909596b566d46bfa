"""NumPyro inference in flat memory."""

from ._collect.collector import SampleCollector
from ._collect.moments import Moments
from ._diagnostics.summary import summary
from ._diagnostics.table import print_summary
from ._mcmc.callbacks import Progress, until_converged
from ._mcmc.mcmc import LowMemMCMC
from ._predict.likelihood import log_likelihood
from ._predict.loo import loo
from ._predict.loo_result import Loo
from ._predict.predictive import BatchedPredictive
from ._results.run import Run, open_run
from ._runtime.messages import LowMemWarning
from ._runtime.options import options
from ._store.draw_array import DrawArray
from ._store.errors import ResumeError, StoreError
from ._svi.fitting import FitProgress
from ._svi.guide import AutoLowRank
from ._svi.optim import factored_adam
from ._svi.result import FitResult
from ._svi.svi import LowMemSVI
from ._version import __version__

__all__ = [
    "AutoLowRank",
    "BatchedPredictive",
    "DrawArray",
    "FitProgress",
    "FitResult",
    "Loo",
    "LowMemMCMC",
    "LowMemSVI",
    "LowMemWarning",
    "Moments",
    "Progress",
    "ResumeError",
    "Run",
    "SampleCollector",
    "StoreError",
    "__version__",
    "factored_adam",
    "log_likelihood",
    "loo",
    "open_run",
    "options",
    "print_summary",
    "summary",
    "until_converged",
]
