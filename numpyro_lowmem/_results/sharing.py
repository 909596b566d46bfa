"""What of a run goes into a file for others. Observations may be private, so they need asking."""

from collections.abc import Collection

from .._job import released
from .._runtime.messages import listing, say
from .._runtime.types import Json
from .._store.catalog import Catalog
from . import kept_loo, observed
from .posterior import Posterior
from .selecting import select

# "the arguments" is a hash of those of a potential.
_KEPT_SETTINGS = ("x64", "kernel", "the arguments")
# Of a fingerprint's collections, and of a function's, only these are known to show no data.
_KEPT = ("arguments", "tracing", "environment", "only_in_steps", "unseen", "program")
_KEPT_OF_A_FUNCTION = ("sites", "dataflow", "tolerances", "in_loop", "closed_over", "data")


def wants_observed(posterior: Posterior, asked: bool | None) -> bool:
    """With `None`, whether the store that has the draws was asked to keep them."""
    if asked is None:
        segment = posterior.segment
        return segment is not None and observed.TABLE in Catalog.require(segment).tables
    if asked not in (True, False):
        raise TypeError(f"observed must be True, False or None, not {asked!r}.")
    return bool(asked)


def shared_tables(posterior: Posterior, asked: bool | None) -> dict[str, Posterior]:
    """The run's own table and then the others that go into a file, by name."""
    tables = {posterior.table_name: posterior, **posterior.siblings()}
    if wants_observed(posterior, asked):
        if (found := observed.table_of(posterior)) is not None:
            return tables | {observed.TABLE: found}
        if asked and not any(map(_observed_sites, tables.values())):
            raise ValueError(
                "observed=True needs the observations, and this run does not have them. Give "
                "open_run the model and its data, or sample with keep_observed=True."
            )
        return tables
    shared, left_out = {}, []
    for name, table in tables.items():
        # With the draws, an observation can be worked out from its pointwise density.
        sites = _observed_sites(table)
        if name == observed.TABLE or kept_loo.is_loo(name) or (sites and sites == _sites(table)):
            if table is posterior:
                raise ValueError(
                    f"All of {name!r} gives the observations away. To save it, pass observed=True."
                )
            left_out += [name] * (name != observed.TABLE)
        elif sites:
            shared[name] = select(table, [f"~{site}" for site in sites], None, None)
            left_out += [f"{name}/{site}" for site in sites]
        else:
            shared[name] = table
    if left_out:
        say(
            f"{listing(left_out)} would give the observations away, so it is left out. To have it, "
            "pass observed=True."
        )
    return shared


def lacks_readings(info: Json) -> bool:
    """Whether this is a copy whose fingerprint cannot compare models by their values."""
    fingerprint = info["fingerprint"]
    model = fingerprint.get("functions", {}).get("the model") or fingerprint.get("model", {})
    return info.get("kind") == "copy" and not model.get("numbers")


def redacted(info: Json, keeps_readings: bool) -> Json:
    """A copy's `info`, with only hashes of the model's data.

    A fingerprint spells out short lists and numbers, and a small array can be solved for from its
    sketch, or from the model's values and gradients. Only those last ones help to recognise the
    model, so they stay beside observations that are shared anyway.
    """
    if (was := info.get("fingerprint")) is None:
        return info
    of_a_function = (*_KEPT_OF_A_FUNCTION, *["numbers"] * keeps_readings)
    now = _emptied(was, _KEPT)
    now["settings"] = {k: x for k, x in was["settings"].items() if k in _KEPT_SETTINGS}
    if released.is_released(was):
        now["model"] = _emptied(was["model"], of_a_function)
    else:
        now["data"] = {k: x for k, x in was["data"].items() if k.startswith("the closed-over")}
        now["functions"] = {k: _emptied(x, of_a_function) for k, x in was["functions"].items()}
    return info | {"fingerprint": now}


def _emptied(fields: Json, kept: Collection[str]) -> Json:
    return {
        name: type(value)() if isinstance(value, dict | list) and name not in kept else value
        for name, value in fields.items()
    }


def _sites(table: Posterior) -> list[str]:
    fields = table.draws.table.schema.fields
    stored = [field.name for field in fields if not field.group.endswith("sample_stats")]
    return [*stored, *table.facts.recomputed]


def _observed_sites(table: Posterior) -> list[str]:
    """The sites whose draws hold observations.

    A prediction returns those that its model was given. Where there is no fingerprint to say so,
    a site under `obs_mask` is known by the latent that NumPyro names after it.
    """
    sites, facts = _sites(table), table.facts
    latents = set(facts.latents or ())
    known = {*latents, *sites} if table.is_sampled else set()
    return [
        site
        for site in sites
        if site in facts.observed or (site not in latents and f"{site}_unobserved" in known)
    ]
