"""Recording, and warning of, stored draws that are known to be wrong."""

import contextlib
from collections.abc import Collection, Iterable, Sequence

import jax
import numpy as np
from numpyro.infer.util import initialize_model

from .._fingerprint.v1 import is_v1
from .._runtime.messages import format_names, warn
from .._runtime.types import Arguments, Json, Model
from .._store.errors import ResumeError
from .._store.reader import DiskTable
from .._tracing.supports import misconstrained_sites

MISCONSTRAINED = "misconstrained"
"""The key, in a manifest's `info`, of the note on sites that got a wrong support."""
REFUSED = "refused"
"""The key of the rounding error that ended a run after it had committed some steps."""
ROUNDING_MESSAGE = (
    "rounding in float32 has spoilt its chains, so its draws are wrong. Release 0.2.0 or earlier "
    'stored them. Sample again, into another store or with if_exists="overwrite": such a run is '
    "now done in float64."
)
# From here on float32 moves in steps of 1.
_MAX_FLOAT32_ENERGY = 2**23


def make_note(sites: Sequence[str], counts: Sequence[int]) -> Json:
    """Build the note that these sites are wrong in the first `counts` draws of each chain."""
    return {"sites": list(sites), "draws": list(counts)}


def select_note(info: Json, chains: Iterable[int], draws: Collection[int]) -> Json:
    """Return `info` for some chains and draws. Each chain's note ends at its last wrong draw."""
    if not (note := info.get(MISCONSTRAINED)):
        return info
    places = np.asarray(draws)
    wrong = (np.flatnonzero(places < note["draws"][chain]) for chain in chains)
    return info | {
        MISCONSTRAINED: make_note(note["sites"], [int(at.max(initial=-1)) + 1 for at in wrong])
    }


def join_notes(infos: Iterable[Json], chains: int, draws: int) -> Json:
    """Return the note for joined runs, which covers all their draws."""
    notes = [note for info in infos if (note := info.get(MISCONSTRAINED)) and any(note["draws"])]
    sites = sorted({site for note in notes for site in note["sites"]})
    return {MISCONSTRAINED: make_note(sites, [draws] * chains) if notes else None}


def refuse_to_resume(note: Json | None, table: DiskTable) -> None:
    """Raise `ResumeError` if the note marks any draws as wrong."""
    if wrong := describe_note(note):
        raise ResumeError(
            f"Cannot resume {table.location}: {wrong} It is untouched, and open_run reads it."
        )


def describe_note(note: Json | None) -> str | None:
    """Return the message for a note, or `None` if it marks no draws."""
    if not note or not any(note["draws"]):
        return None
    spans = [f"0 to {count - 1}" if count else "none" for count in note["draws"]]
    where = (
        f"{spans[0]} of every chain" if len(set(spans)) == 1 else f"{', '.join(spans)}, by chain"
    )
    return (
        f"the draws of {format_names(note['sites'])} are wrong at draws {where}, "
        "and so are any moments of them. Release 0.1.0 stored them, and like stock NumPyro took a "
        "support that depends on another latent for a fixed one. Sample again, into another store "
        'or with if_exists="overwrite".'
    )


def warn_if_marked(table: DiskTable) -> None:
    """Warn if a table is known to hold wrong draws."""
    if wrong := describe_note(table.manifest.info.get(MISCONSTRAINED)):
        warn(f"In {table.location}, {wrong}")
    if cause := table.manifest.info.get(REFUSED):
        warn(f"In {table.location}, the run was refused, and its draws are wrong. {cause}")
    if _energy_exceeds_float32(table):
        warn(f"In {table.location}, {ROUNDING_MESSAGE}")


def _energy_exceeds_float32(table: DiskTable) -> bool:
    """Whether float32 could not resolve the chains' energies, which only 0.2.0 stored.

    Other rounding noise shows only with the model.
    """
    settings = table.manifest.info.get("fingerprint", {}).get("settings", {})
    energies = (x for header in table.headers for x in header.notes.get("energy", ()))
    is_float32 = settings.get("x64") == "False" and table.name == "draws" and any(table.counts)
    return is_float32 and any(abs(x or 0) >= _MAX_FLOAT32_ENERGY for x in energies)


def warn_if_misconstrained(table: DiskTable, model: Model, call: Arguments) -> None:
    """Warn of wrong draws in a table of release 0.1.0, which only the model can reveal."""
    info = table.manifest.info
    fingerprint = info["fingerprint"]
    if (
        MISCONSTRAINED in info
        or not is_v1(fingerprint)
        or fingerprint["settings"].get("postprocess_fn") != "absent"
    ):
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
    if sites and (wrong := describe_note(make_note(sites, table.layout.by_chain(table.counts)))):
        warn(f"In {table.location}, {wrong}")
