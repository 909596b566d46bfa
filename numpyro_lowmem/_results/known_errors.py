"""Stored draws that are known to be wrong."""

import contextlib
from collections.abc import Collection, Iterable, Sequence

import jax
import numpy as np
from numpyro.infer.util import initialize_model

from .._fingerprint.v1 import is_v1
from .._runtime.messages import listing, warn
from .._runtime.types import Arguments, Json, Model
from .._store.errors import ResumeError
from .._store.reader import DiskTable
from .._tracing.supports import misconstrained_sites

KEY = "misconstrained"
"""In a manifest's `info`."""
REFUSED = "refused"
"""There too: the error by which rounding ended a run that had committed some steps."""
SPOILT = (
    "rounding in float32 has spoilt its chains, so its draws are wrong. Release 0.2.0 or earlier "
    'stored them. Sample again, into another store or with if_exists="overwrite": such a run is '
    "now done in float64."
)
# From here on float32 moves in steps of 1.
_HOPELESS_ENERGY = 2**23


def flaw(sites: Sequence[str], counts: Sequence[int]) -> Json:
    """The note that these sites are wrong in the first `counts` draws of each chain."""
    return {"sites": list(sites), "draws": list(counts)}


def of_selection(info: Json, chains: Iterable[int], draws: Collection[int]) -> Json:
    """`info` for some chains and draws. Each chain's note reaches to its last wrong draw."""
    if not (note := info.get(KEY)):
        return info
    places = np.asarray(draws)
    wrong = (np.flatnonzero(places < note["draws"][chain]) for chain in chains)
    return info | {KEY: flaw(note["sites"], [int(at.max(initial=-1)) + 1 for at in wrong])}


def of_join(infos: Iterable[Json], chains: int, draws: int) -> Json:
    """The note for joined runs, which covers all their draws."""
    notes = [note for info in infos if (note := info.get(KEY)) and any(note["draws"])]
    sites = sorted({site for note in notes for site in note["sites"]})
    return {KEY: flaw(sites, [draws] * chains) if notes else None}


def refuse_to_resume(note: Json | None, table: DiskTable) -> None:
    if wrong := in_words(note):
        raise ResumeError(
            f"Cannot resume {table.location}: {wrong} It is untouched, and open_run reads it."
        )


def in_words(note: Json | None) -> str | None:
    if not note or not any(note["draws"]):
        return None
    spans = [f"0 to {count - 1}" if count else "none" for count in note["draws"]]
    where = (
        f"{spans[0]} of every chain" if len(set(spans)) == 1 else f"{', '.join(spans)}, by chain"
    )
    return (
        f"the draws of {listing(note['sites'])} are wrong at draws {where}, "
        "and so are any moments of them. Release 0.1.0 stored them, and like stock NumPyro took a "
        "support that depends on another latent for a fixed one. Sample again, into another store "
        'or with if_exists="overwrite".'
    )


def warn_of_flaws(table: DiskTable) -> None:
    """Say so if a table is marked as holding wrong draws."""
    if wrong := in_words(table.manifest.info.get(KEY)):
        warn(f"In {table.location}, {wrong}")
    if cause := table.manifest.info.get(REFUSED):
        warn(f"In {table.location}, the run was refused, and its draws are wrong. {cause}")
    if _had_hopeless_energy(table):
        warn(f"In {table.location}, {SPOILT}")


def _had_hopeless_energy(table: DiskTable) -> bool:
    """Only release 0.2.0 noted the chains' energies. Other noise shows only with the model."""
    settings = table.manifest.info.get("fingerprint", {}).get("settings", {})
    energies = (x for header in table.headers for x in header.notes.get("energy", ()))
    is_float32 = settings.get("x64") == "False" and table.name == "draws" and any(table.counts)
    return is_float32 and any(abs(x or 0) >= _HOPELESS_ENERGY for x in energies)


def warn_if_misconstrained(table: DiskTable, model: Model, call: Arguments) -> None:
    """Say so of a table of release 0.1.0, in which only the model shows the wrong draws."""
    info = table.manifest.info
    was = info["fingerprint"]
    if KEY in info or not is_v1(was) or was["settings"].get("postprocess_fn") != "absent":
        return
    sites: list[str] = []
    with contextlib.suppress(Exception):  # as for a model whose discrete latents Gibbs sampled
        start, _, constrain, _ = initialize_model(
            jax.random.key(0),
            model,
            dynamic_args=True,
            model_args=call.args,
            model_kwargs=call.kwargs,
        )
        stock = constrain(*call.args, **call.kwargs)
        sites = misconstrained_sites(stock, model, call, start.z, may_be_stale=False)
    if sites and (wrong := in_words(flaw(sites, table.layout.by_chain(table.counts)))):
        warn(f"In {table.location}, {wrong}")
