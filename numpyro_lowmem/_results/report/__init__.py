"""`Run.report`: one HTML page that says whether a run has converged, and shows why."""

import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._collect.collect_fields import Sites
from ..._runtime.messages import require_extra
from ..posterior import Posterior
from ..save import wants_observed
from ..status import RunStatus
from .findings import Report, conclude
from .html import OPENING
from .inspection import Inspection


def write_report(
    posterior: Posterior,
    standing: RunStatus,
    file: str | os.PathLike[str],
    sites: Sites,
    dims: Mapping[str, Sequence[str]],
    coords: Mapping[str, Any],
    observed: bool | None,
) -> Report:
    """A reader of the page sees the old one or the new one, and never a part."""
    require_extra("matplotlib", "report")
    from .html import page

    path = _destination(file)
    run = Inspection(posterior, standing, sites, dims, coords, wants_observed(posterior, observed))
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".report-{uuid.uuid4().hex}")
    try:
        draft.touch()  # a folder that cannot be written to is found out before the long pass
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    try:
        findings = list(run.findings())
        report = conclude(path, findings, run.undecided, not standing.is_complete, posterior.is_fit)
        draft.write_text(page(run, report), encoding="utf-8")
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
    return report


def _destination(file: str | os.PathLike[str]) -> Path:
    """Only a page is replaced, so that a slip in the name costs no script and no data."""
    if "://" in os.fspath(file):
        raise ValueError(f"A report must be a local file, and {file} is not.")
    path = Path(file).expanduser()
    if not path.exists():
        return path
    if path.is_file():
        with path.open("rb") as old:
            is_ours = old.read(len(OPENING)) in (b"", OPENING.encode())
        if is_ours or path.suffix.lower() in (".html", ".htm"):
            return path
    what = "a directory" if path.is_dir() else "not a report"
    raise FileExistsError(
        f"{path} is {what}, so it is left alone. Name a file, such as report.html."
    )
