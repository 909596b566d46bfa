"""What differs in resuming a fit that an earlier release began."""

from collections.abc import Callable, Iterable

from .._job.job import Job
from .._runtime.messages import listing
from .._store.manifest import Manifest
from .._store.target import mismatch
from .supports import Supports, auxiliary_name


def began_with_samples(stored: Manifest | None) -> bool:
    """Whether release 0.2.0 knew a large column by a sample. No other fit leaves data unseen."""
    return stored is not None and bool(stored.info.get("fingerprint", {}).get("unseen"))


def coded_from_the_start(stored: Manifest | None) -> Callable[[str], bool]:
    """Whether a column may have codes. Up to 0.2.0, text had none, and was not in the batches."""
    if stored is None:
        return lambda name: True
    known = stored.info.get("fingerprint", {}).get("settings", {})
    return lambda name: any(x.endswith((f"[{name!r}]", f"[{str(name)[1:]}]")) for x in known)


def require_followed_from_the_start(job: Job, supports: Iterable[Supports]) -> None:
    """Refuse a stored fit whose guide took a dependent support for a fixed one."""
    if job.stored is None or job.stored.info.get("kind") != "svi":
        return
    stored = str(job.stored.info.get("fingerprint"))
    if fixed := [n for own in supports for n in own.parents if auxiliary_name(n) not in stored]:
        cause = (
            f"its guide did not follow the support of {listing(fixed)}, which depends on other "
            "sites. Releases up to 0.2.0 never did, and the params that they stored are wrong"
        )
        raise mismatch(job.target, [cause])
