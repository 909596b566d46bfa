"""NumPyro inference in flat memory."""

from ._collect.collector import SampleCollector
from ._collect.moments import Moments
from ._diagnostics.summary import summary
from ._diagnostics.table import print_summary
from ._mcmc.callbacks import Progress, until_converged
from ._mcmc.mcmc import LowMemMCMC
from ._results.run import Run, open_run
from ._runtime.messages import LowMemWarning
from ._runtime.options import options
from ._store.draw_array import DrawArray
from ._store.errors import ResumeError, StoreError
from ._version import __version__

__all__ = [
    "DrawArray",
    "LowMemMCMC",
    "LowMemWarning",
    "Moments",
    "Progress",
    "ResumeError",
    "Run",
    "SampleCollector",
    "StoreError",
    "__version__",
    "open_run",
    "options",
    "print_summary",
    "summary",
    "until_converged",
]
