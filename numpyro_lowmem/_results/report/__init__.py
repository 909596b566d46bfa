"""`Run.report`: one HTML page that says whether a run has converged, and shows why."""

import os
import uuid
from pathlib import Path

from ..._collect.collect_fields import Sites
from ..._runtime.messages import require_extra
from ..posterior import Coords, Dims, Posterior
from ..redaction import wants_observed
from ..status import RunStatus
from .findings import Report, build_report
from .inspection import Inspection


def write_report(
    posterior: Posterior,
    status: RunStatus,
    file: str | os.PathLike[str],
    sites: Sites,
    dims: Dims,
    coords: Coords,
    observed: bool | None,
) -> Report:
    """Write the page and return its verdict. An old page is replaced atomically."""
    require_extra("matplotlib", "report")
    from . import html

    path = _check_destination(file, html.OPENING)
    inspection = Inspection(
        posterior, status, sites, dims, coords, wants_observed(posterior, observed)
    )
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".report-{uuid.uuid4().hex}")
    try:
        draft.touch()  # a folder that cannot be written to fails before the long pass
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    try:
        findings = list(inspection.findings())
        report = build_report(
            path, findings, inspection.undecided, not status.is_complete, posterior.is_fit
        )
        draft.write_text(html.render_page(inspection, report), encoding="utf-8")
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
    return report


def _check_destination(file: str | os.PathLike[str], opening: str) -> Path:
    """Check the path. Only a page may be replaced, so that a typo destroys no script or data."""
    if "://" in os.fspath(file):
        raise ValueError(f"A report must be a local file, and {file} is not.")
    path = Path(file).expanduser()
    if not path.exists():
        return path
    if path.is_file():
        with path.open("rb") as old:
            is_ours = old.read(len(opening)) in (b"", opening.encode())
        if is_ours or path.suffix.lower() in (".html", ".htm"):
            return path
    what = "a directory" if path.is_dir() else "not a report"
    raise FileExistsError(
        f"{path} is {what}, so it is left alone. Name a file, such as report.html."
    )
