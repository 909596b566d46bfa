"""NumPyro inference in flat memory."""

from ._runtime.messages import LowMemWarning
from ._runtime.options import options
from ._store.draw_array import DrawArray
from ._version import __version__

__all__ = ["DrawArray", "LowMemWarning", "__version__", "options"]
