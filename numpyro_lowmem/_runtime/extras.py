"""Optional dependencies, imported only when they are used."""

import importlib
from typing import Any


def require_extra(module: str, extra: str = "arviz") -> Any:
    """A module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with the {extra} extra. Install it from the "
            f"numpyro-lowmem checkout with: pip install '.[{extra}]'"
        ) from error
