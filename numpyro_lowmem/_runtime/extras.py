"""Optional dependencies, imported only when they are used."""

import importlib
import shlex
import sys
from typing import Any


def require_extra(module: str, extra: str = "arviz") -> Any:
    """A module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # For this very Python, pip finds the package installed and fetches only the extra.
        command = f'{shlex.quote(sys.executable)} -m pip install "numpyro-lowmem[{extra}]"'
        raise ImportError(
            f"This needs {module}, which comes with the {extra} extra. Install it with: {command}"
        ) from error
