"""Optional dependencies, imported only when they are used."""

import importlib
from typing import Any


def require_extra(module: str) -> Any:
    """A module of the `arviz` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with the arviz extra. Install it from the "
            "numpyro-lowmem checkout with: pip install '.[arviz]'"
        ) from error
