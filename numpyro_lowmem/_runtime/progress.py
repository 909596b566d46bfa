"""Progress bars for terminals and notebooks."""

import os
import warnings
from typing import Any


def bars_allowed() -> bool:
    """False where NumPyro, too, turns its bars off."""
    return "CI" not in os.environ and "PYTEST_XDIST_WORKER" not in os.environ


def progress_bar(total: int, description: str, *, enabled: bool = True, **settings: Any) -> Any:
    """A tqdm bar: a widget in a notebook that has them, text elsewhere."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="IProgress not found")
        from tqdm.auto import tqdm

    return tqdm(total=total, desc=description, disable=not enabled, dynamic_ncols=True, **settings)
