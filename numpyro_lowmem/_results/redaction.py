"""Keeping the observations, and whatever would reveal them, out of a run that is shared."""

from collections.abc import Collection

from .._fingerprint import v1
from .._runtime.messages import format_names, log_message
from .._runtime.types import Json
from .._store.manifest import Catalog
from . import side_tables
from .posterior import Posterior
from .select import select
from .views import site_names

# "the arguments" is a hash of a potential's arguments.
_SAFE_SETTINGS = ("x64", "kernel", "the arguments")

# Of a fingerprint's collections, and of a function's, only these are known to reveal no data.
_SAFE_KEYS = ("arguments", "tracing", "environment", "only_in_steps", "unseen", "program")

_SAFE_FUNCTION_KEYS = ("sites", "dataflow", "tolerances", "in_loop", "closed_over", "data")


def wants_observed(posterior: Posterior, asked: bool | None) -> bool:
    """Whether to share the observations. By default, only if the store was asked to keep them."""
    if asked is None:
        segment = posterior.segment
        return segment is not None and side_tables.OBSERVED_TABLE in Catalog.require(segment).tables
    if asked not in (True, False):
        raise TypeError(f"observed must be True, False or None, not {asked!r}.")
    return bool(asked)


def shareable_tables(posterior: Posterior, asked: bool | None) -> dict[str, Posterior]:
    """Return the tables that go into a copy, by name, beginning with the run's own."""
    tables = {posterior.table_name: posterior, **posterior.siblings()}
    if wants_observed(posterior, asked):
        if (found := side_tables.find_observed(posterior)) is not None:
            return tables | {side_tables.OBSERVED_TABLE: found}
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
        if (
            name == side_tables.OBSERVED_TABLE
            or side_tables.is_loo(name)
            or (sites and sites == _sites(table))
        ):
            if table is posterior:
                raise ValueError(
                    f"All of {name!r} gives the observations away. To save it, pass observed=True."
                )
            left_out += [name] * (name != side_tables.OBSERVED_TABLE)
        elif sites:
            shared[name] = select(table, [f"~{site}" for site in sites], None, None)
            left_out += [f"{name}/{site}" for site in sites]
        else:
            shared[name] = table
    if left_out:
        log_message(
            f"{format_names(left_out)} would give the observations away, so it is left out. To "
            "have it, pass observed=True."
        )
    return shared


def redact_info(info: Json, keeps_values: bool) -> Json:
    """Return the `info` for a copy, with only hashes of the model's data.

    A fingerprint spells out short lists and numbers, and a small array can be solved for from its
    sketch, or from the model's values and gradients. Only those values and gradients help to
    recognise the model, so `keeps_values` retains them where the observations are shared anyway.
    """
    if (original := info.get("fingerprint")) is None:
        return info
    function_keys = (*_SAFE_FUNCTION_KEYS, *["numbers"] * keeps_values)
    result = _clear_except(original, _SAFE_KEYS)
    result["settings"] = {k: x for k, x in original["settings"].items() if k in _SAFE_SETTINGS}
    if v1.is_v1(original):
        result["model"] = _clear_except(original["model"], function_keys)
    else:
        result["data"] = {
            k: x for k, x in original["data"].items() if k.startswith("the closed-over")
        }
        result["functions"] = {
            k: _clear_except(x, function_keys) for k, x in original["functions"].items()
        }
    return info | {"fingerprint": result}


def lacks_numeric_check(info: Json) -> bool:
    """Whether this is a copy whose fingerprint has lost the values that compare models."""
    fingerprint = info["fingerprint"]
    model = fingerprint.get("functions", {}).get("the model") or fingerprint.get("model", {})
    return info.get("kind") == "copy" and not model.get("numbers")


def _clear_except(fields: Json, kept: Collection[str]) -> Json:
    """Empty each dict and list among `fields` whose name is not in `kept`."""
    return {
        name: type(value)() if isinstance(value, dict | list) and name not in kept else value
        for name, value in fields.items()
    }


def _sites(table: Posterior) -> list[str]:
    return [*site_names(table.draws.table.schema).values(), *table.facts.recomputed]


def _observed_sites(table: Posterior) -> list[str]:
    """Return the sites whose draws hold observations.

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
