"""Reading `collect_fields` into a frozen plan."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._pickles import stable
from .._runtime.messages import suggest

KEEP, DROP, MOMENTS, RECOMPUTE = "keep", "drop", "moments", "recompute"
FLOATS = ("float16", "float32", "float64")

CollectFields = Mapping[str, Any] | list[str] | tuple[str, ...] | set[str] | str | None


@stable
@dataclasses.dataclass(frozen=True)
class Rule:
    """What to do with whatever `name` matches."""

    name: str
    action: str
    listed: bool = False
    """It came from a list. A listed site selects: sites that nothing names are dropped."""

    def pattern(self) -> re.Pattern[str] | None:
        """The name as a pattern, if it is one. Only `*` is special."""
        if "*" not in self.name:
            return None
        return re.compile(".*".join(map(re.escape, self.name.split("*"))), re.DOTALL)


def parse_rules(collect_fields: CollectFields, can_recompute: bool = False) -> tuple[Rule, ...]:
    """Flatten every spelling of `collect_fields` into rules, in the order given."""
    if collect_fields is None:
        return ()
    names = [collect_fields] if isinstance(collect_fields, str) else collect_fields
    if not isinstance(names, Mapping | list | tuple | set | frozenset):
        raise TypeError(
            f"collect_fields must be a list of names or a dict of rules, not {collect_fields!r}."
        )
    rules = tuple(_flatten(names, ""))
    if not can_recompute and any(rule.action == RECOMPUTE for rule in rules):
        raise ValueError(
            '"recompute" rebuilds a site from the latents of a run, so only LowMemMCMC takes it. '
            "Keep the site, or drop it with False."
        )
    return rules


def _flatten(spec: Any, prefix: str) -> Iterator[Rule]:
    for name in sorted(spec, key=str) if isinstance(spec, set | frozenset) else spec:
        if not isinstance(name, str):
            raise TypeError(
                f"Names in collect_fields must be text, not {name!r}. To give rules, make "
                'collect_fields a dict, as in {"z.a": "float16"}.'
            )
        if not isinstance(spec, Mapping):
            action = DROP if name.startswith("~") else KEEP
            yield Rule(prefix + name.removeprefix("~"), action, listed=True)
        elif not isinstance(value := spec[name], Mapping | list | tuple | set | frozenset):
            yield Rule(prefix + name, _action(prefix + name, value))
        elif value or isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:  # a list that selects nothing
            yield Rule(prefix + name, DROP, listed=True)


def _action(name: str, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return KEEP if value else DROP
    if isinstance(value, str) and value in (MOMENTS, RECOMPUTE):
        return value
    try:
        dtype = "" if value is None else np.dtype(value).name
    except (TypeError, ValueError):
        dtype = ""
    if dtype in FLOATS:
        return dtype
    if dtype == "bfloat16":
        hint = "Zarr readers cannot open bfloat16."
    else:
        hint = suggest(str(value), (MOMENTS, RECOMPUTE, *FLOATS[:2]))
    raise ValueError(
        f"Unknown rule {value!r} for {name!r} in collect_fields. {hint} A rule is True, False, "
        f'"moments", "recompute", "float16" or "float32"; to select sites, give a list.'
    )
