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
from ._version import __version__

__all__ = [
    "BatchedPredictive",
    "DrawArray",
    "Loo",
    "LowMemMCMC",
    "LowMemWarning",
    "Moments",
    "Progress",
    "ResumeError",
    "Run",
    "SampleCollector",
    "StoreError",
    "__version__",
    "log_likelihood",
    "loo",
    "open_run",
    "options",
    "print_summary",
    "summary",
    "until_converged",
]
