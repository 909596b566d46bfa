"""`Plan`: which of a model's sites run over the rows, once it is known that chunks are exact."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .._tracing.compiling import ProgramCache
from .._tracing.identity import program_key
from .._tracing.sites import SiteKey
from . import refusals
from .following import Follower, MisalignedError
from .outline import RETURNED, Outline, SitePart, SiteShape
from .roles import SHARED, Cause, Kind, Role, coupled
from .rows import Dress
from .setting import Setting
from .trial import require_same_numbers
from .wiring import wiring

# The numbers of rows for which the model is read. They are close, so that JAX takes the same steps.
COUNTS = (23, 29)
FEW = 2
"""The rows on which the sites that they share are computed."""
FEWEST_COMPARED = 8
"""With fewer rows, JAX may leave out steps that it otherwise takes."""


@dataclasses.dataclass(frozen=True)
class RowSite:
    """A site that depends on the rows."""

    shape: SiteShape
    """With all the rows."""
    roles: dict[str, list[Role]]
    """Those of the arrays of each aspect."""
    value_shapes: list[tuple[int, ...]]

    def is_shared(self, aspect: str) -> bool:
        return all(role.is_shared for role in self.roles.get(aspect, ()))

    def sums(self, aspect: str) -> list[bool]:
        return [role.kind is Kind.SUM for role in self.roles.get(aspect, ())]

    @property
    def value_axes(self) -> list[int | None]:
        """The row axis of each array of its value, from the right: enumerating adds on the left."""
        pairs = zip(self.roles.get("value", ()), self.value_shapes, strict=True)
        return [role.axis - len(shape) if role.has_rows else None for role, shape in pairs]

    def row_axis(self, name: str, shape: tuple[int, ...]) -> int | None:
        """That of a value which the site is given, or `None` if it is the same for all rows."""
        if len(self.value_axes) != 1:
            raise ValueError(
                f"In a chunked model, {name!r} cannot be given one array as its value."
            )
        (axis,), (own,) = self.value_axes, self.value_shapes
        if axis is None or len(shape) < -axis:
            return None
        if shape[axis] not in (1, own[axis]):
            raise ValueError(
                f"The site {name!r} was given a value of shape {shape}, and with these rows it has "
                f"the shape {own}. Leave that value out if it belongs to other rows."
            )
        return axis if shape[axis] == own[axis] else None


@dataclasses.dataclass(frozen=True)
class Plan:
    sites: dict[SiteKey, RowSite]
    plates: dict[str, tuple[int, int | None]]
    """The size and the subsample size of each plate over the rows."""
    returns_rows: list[bool]
    row_bytes: int
    shared_bytes: int


def planned(
    setting: Setting, cache: ProgramCache[Any], lengths: Callable[[Plan], tuple[int, ...]]
) -> tuple[Setting, Plan]:
    """The plan, and the setting in which the model runs on pieces. It raises if there is none.

    :param lengths: those of the chunks.
    """
    try:
        first = _outline(setting, COUNTS[0])
    except (AttributeError, TypeError):
        if not setting.rows.has_series:
            raise
        setting = dataclasses.replace(setting, dress=Dress(series=True))
        first = _outline(setting, COUNTS[0])
    key = "plan", program_key(first.traced), tuple(first.parts), tuple(first.sites.items())
    plan = cache.get((key, setting.rows.count), lambda: _plan(setting, first))
    used = lengths(plan)
    return setting, cache.get(
        (key, setting.rows.count, used), lambda: _checked_for(used, setting, first, plan)
    )


def _outline(setting: Setting, count: int) -> Outline:
    try:
        return Outline.of(setting, count)
    except (TypeError, ValueError, AssertionError, IndexError) as error:
        if refusals.is_refusal(error):
            raise
        failure = error
    Outline.of(setting, setting.rows.count)  # a model that fails anyway has its own error
    raise refusals.of_fixed_length(
        setting.rows.count, setting.rows.unlisted(), failure
    ) from failure


def _plan(setting: Setting, first: Outline) -> Plan:
    count, second = setting.rows.count, _outline(setting, COUNTS[1])
    follower, plates = Follower(COUNTS), []
    for name, sizes in first.plates.items():
        if sizes != second.plates.get(name):
            plates.append(name)
            if sizes[1] not in (None, sizes[0]):
                raise refusals.of_subsampling(name)
    _require_same_sites(first, second)
    roles = _roles(follower, first, second)
    _require_apart(first, roles)
    whole = Outline.of(setting, count)
    _require_same_steps(first, whole, count)
    _require_same_shared(first, _outline(setting, FEW), roles)

    aspects: dict[SiteKey, dict[str, list[Role]]] = {key: {} for key in first.sites}
    shapes: dict[SiteKey, list[tuple[int, ...]]] = {key: [] for key in first.sites}
    for part, role, shape in zip(first.parts, roles, whole.traced.leaf_shapes, strict=True):
        aspects[part.site].setdefault(part.aspect, []).append(role)
        shapes[part.site] += [shape.shape] if part.aspect == "value" else []
    sites = {key: RowSite(whole.sites[key], aspects[key], shapes[key]) for key in first.sites}
    returned = sites.pop(RETURNED).roles.get("value", [])
    by_row = {key: site for key, site in sites.items() if not all(map(site.is_shared, site.roles))}
    return Plan(
        by_row,
        {name: whole.plates[name] for name in plates},
        [not role.is_shared for role in returned],
        follower.widest,
        follower.shared_bytes,
    )


def _checked_for(lengths: Sequence[int], setting: Setting, first: Outline, plan: Plan) -> Plan:
    """A model may do something else for just the number of rows that a chunk has."""
    for count in set(lengths) - {setting.rows.count}:
        _require_same_steps(first, _outline(setting, count), count)
    short = sorted({count for count in lengths if count < FEWEST_COMPARED})
    layouts = {key: _layout(site) for key, site in plan.sites.items()}
    require_same_numbers(setting, layouts, short, COUNTS[0])
    return plan


def _layout(site: RowSite) -> dict[str, list[Role]]:
    return {aspect: site.roles.get(aspect, []) for aspect in ("value", "density")}


def _require_same_sites(one: Outline, other: Outline) -> None:
    counts = collections.Counter(one.parts)
    counts.subtract(other.parts)
    for part, difference in counts.items():
        if difference:
            raise refusals.of_coupling(part.site[1], coupled(Cause.NUMBER))


def _roles(follower: Follower, one: Outline, other: Outline) -> list[Role]:
    try:
        return follower.follow(one.traced, other.traced)
    except MisalignedError:
        pass

    def alone(number: int) -> Role:
        try:
            return follower.follow(one.traced.only([number]), other.traced.only([number]))[0]
        except MisalignedError:
            return coupled(Cause.NUMBER, "it takes other steps for another number")

    return [alone(number) for number in range(len(one.parts))]


def _require_same_steps(first: Outline, whole: Outline, count: int) -> None:
    """A model may do something else above or below some number of rows."""
    _require_same_sites(first, whole)
    if count < FEWEST_COMPARED or count == COUNTS[0]:
        return
    roles = _roles(Follower((COUNTS[0], count)), first, whole)
    for number, role in enumerate(roles):
        if role.operation:
            one, other = first.traced.only([number]), whole.traced.only([number])
            roles[number] = SHARED if wiring(one, COUNTS[0]) == wiring(other, count) else role
    _require_apart(first, roles, [Kind.COUPLED])


def _require_same_shared(first: Outline, few: Outline, roles: Sequence[Role]) -> None:
    """What the rows share is computed beside only a few of them."""
    _require_same_sites(first, few)
    shared = [number for number, role in enumerate(roles) if role.is_shared]
    found = _roles(Follower((COUNTS[0], FEW)), first.only(shared), few.only(shared))
    _require_apart(first.only(shared), found, [Kind.COUPLED])


def _require_apart(
    outline: Outline, roles: Sequence[Role], kinds: Sequence[Kind] = tuple(Kind)
) -> None:
    for part, role, shape in zip(outline.parts, roles, outline.traced.leaf_shapes, strict=True):
        if part.site != RETURNED and role.kind in kinds:
            fault = _fault(part, role.plain(), shape.shape, outline.sites[part.site])
            if fault is not None:
                raise refusals.of_coupling(part.site[1], fault)


def _fault(part: SitePart, role: Role, shape: tuple[int, ...], site: SiteShape) -> Role | None:
    """Why this array cannot be put together from its chunks, if it cannot."""
    kind = part.site[0]
    if role.is_shared:
        return None
    if role.kind is Kind.COUPLED:
        return role
    if kind == "mutable":
        return coupled(Cause.STATISTIC)
    if role.kind is Kind.SUM:
        is_factor = site.event_shape == (0,) and part.aspect == "parameters"
        may_add = part.aspect == "density" or kind == "deterministic" or is_factor
        return None if may_add else coupled(Cause.STATISTIC)
    is_in_order = shape[role.axis] == role.inner * COUNTS[0] or part.aspect == "parameters"
    return None if is_in_order else coupled(Cause.LAYOUT)
