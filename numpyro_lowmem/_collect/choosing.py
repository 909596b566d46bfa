"""Reading a `sites` argument: names and patterns, as in a list of `collect_fields`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .rules import KEEP, Rule
from .selection import matches, unknown_name

Sites = str | Iterable[str] | None


def choose_sites(sites: Sites, known: Mapping[Any, Collection[str]]) -> list[Any]:
    """The keys of `known` that are asked for, in its order. Its values are each one's names."""
    if sites is None:
        return list(known)
    asked = [sites] if isinstance(sites, str) else list(sites)
    if not all(isinstance(name, str) for name in asked):
        raise TypeError(f"sites must be names or patterns, as in ['mu', 'beta_*'], not {sites!r}.")
    paths = list(dict.fromkeys(path for names in known.values() for path in names))
    wanted: set[str] = set()
    unwanted: set[str] = set()
    for name in asked:
        is_dropped = name.startswith("~") and name not in paths
        if not (found := matches(Rule(name[is_dropped:], KEEP), paths)):
            raise unknown_name(name[is_dropped:], paths, "sites")
        (unwanted if is_dropped else wanted).update(found)
    if unwanted and not wanted:
        wanted = set(paths)
    chosen = [key for key, own in known.items() if wanted & {*own} and not unwanted & {*own}]
    if not chosen:
        raise ValueError(f"sites={sites!r} selects no site. Name one, or leave it out for all.")
    return chosen
