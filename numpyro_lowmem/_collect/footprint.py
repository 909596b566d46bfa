"""The memory and the disk that a collection will take, and what to keep if they are too little."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from .._runtime.budget import available_memory
from .._runtime.forecast import SiteForecast
from .._runtime.options import current_options
from .._runtime.sizes import format_bytes
from .._store.errors import NoRoomError
from .._store.protocol import Layout
from .._store.target import Target, require_room
from .._store.temporary import choose_directory
from .._store.writer import bytes_in_flight
from . import moments
from .placement import Placement, fixed_bytes, least_budget, limit_in_words, place
from .rules import DROP, KEEP, MOMENTS, RECOMPUTE
from .selection import Selection

# The headers of a record, and an array's metadata in its own file, the root's and the manifest.
_BYTES_PER_FILE = 1024


@dataclasses.dataclass(frozen=True)
class Intake:
    """A collection that is about to be made."""

    selection: Selection
    num_chains: int
    num_draws: int
    target: Target
    budget: int
    block_size: int | None
    on_disk: bool = False
    """Whether it needs a store even if none was named."""
    prefix: str = ""
    """What comes before a site's name in `collect_fields`."""
    latents: Collection[str] | None = None
    """If given, the other sites can be kept as "recompute"."""

    @property
    def least_budget(self) -> int:
        return least_budget(self.selection.schema, self.num_chains, self.target.lane_width)

    def placement(self) -> Placement:
        """As it will be, or would be under the least budget that works."""
        target = self.target
        return place(
            self.selection.schema,
            self.num_chains,
            self.num_draws,
            target.lane_width,
            max(self.budget, self.least_budget),
            self.block_size,
            on_disk=self.on_disk or target.root is not None,
            in_bucket=target.is_bucket,
        )

    def block_bytes(self, rows: int) -> int:
        return rows * self.selection.schema.nbytes * self.target.lane_width

    def held_bytes(self, producers: int, rows: int | None = None) -> int:
        """With this many threads that each fill a block of `rows` draws."""
        schema, placement, width = self.selection.schema, self.placement(), self.target.lane_width
        rows = rows or placement.block_size
        blocks = min(producers + 1, self.num_chains // width * math.ceil(self.num_draws / rows))
        held = fixed_bytes(schema, self.num_chains, width) + blocks * self.block_bytes(rows)
        if placement.in_memory:
            return held + placement.draws_bytes
        # The store writes a field at a time, and holds about two copies of it.
        largest = max((field.stored_nbytes for field in schema.fields), default=0)
        writing = max(rows * width * largest, bytes_in_flight(self.target.is_bucket))
        return held + 2 * min(writing, self.block_bytes(rows))

    def sites(self) -> dict[str, SiteForecast]:
        count, found = self.num_chains * self.num_draws, {}
        kept = dict(zip(self.selection.kept, self.selection.schema.fields, strict=True))
        for index, leaf in enumerate(self.selection.leaves):
            shape, dtype, field = tuple(leaf.value.shape), leaf.value.dtype, kept.get(index)
            if field is None:
                action = self.selection.actions.get(leaf.name) if leaf.is_site else DROP
                kept_as, nbytes = RECOMPUTE if action == RECOMPUTE else "dropped", 0
            elif field.stored is None:
                kept_as = MOMENTS
                nbytes = field.size * moments.BYTES_PER_ELEMENT * self.num_chains
            else:
                kept_as, nbytes = field.stored, field.stored_nbytes * count
            whole = math.prod(shape) * dtype.itemsize * count
            found[leaf.name] = SiteForecast(shape, str(dtype), kept_as, nbytes, whole)
        return found

    def outlook(self) -> dict[str, Any]:
        """The fields of a `Forecast` that concern the draws."""
        placement, target = self.placement(), self.target
        found: dict[str, Any] = {"sites": self.sites(), "disk_bytes": 0, "problems": ()}
        if self.budget < self.least_budget:
            found["memory_budget"] = budget = math.ceil(1.06 * self.least_budget)
            found["problems"] = (
                f"memory_budget is {format_bytes(self.budget)}, too small for one draw. Pass "
                f"memory_budget={format_bytes(budget)!r}, or drop the large sites.",
            )
        if placement.in_memory:
            return found | {"where": "the draws stay in memory"}
        layout = Layout(self.num_chains, self.num_draws, placement.block_size, target.lane_width)
        manifest = target.plan(self.selection.schema, layout, {})
        files = layout.num_lanes + 2 * len(manifest.arrays) + 4
        found["disk_bytes"] = (
            manifest.disk_bytes + target.checkpoint_bytes + files * _BYTES_PER_FILE
        )
        found["where"] = "a temporary store" if target.root is None else str(target.root)
        try:
            if target.root is not None:
                require_room(target, manifest, resuming=target.if_exists == "resume")
            else:
                choose_directory(target.room_for(manifest), current_options().store_dir)
        except NoRoomError as error:
            found["problems"] += (self.explain(error),)
            return found | {"collect_fields": self.rules_within(error.room)}
        if target.root or self.on_disk or found["problems"]:
            return found
        return found | self._to_stay_in_memory(placement)

    def explain(self, error: NoRoomError) -> str:
        """The refusal of a small disk, with the `collect_fields` that would fit it."""
        rules = self.rules_within(error.room)
        return f"{error} collect_fields={rules} would fit." if rules else str(error)

    def rules_within(self, room: float) -> dict[str, Any] | None:
        """The `collect_fields` that gives up the fewest sites, largest first, to fit `room`."""
        actions, sites = self.selection.actions, self.sites()
        room = 0.95 * room - 2 * self.target.checkpoint_bytes
        drawn = (n for n, action in actions.items() if action not in (DROP, MOMENTS, RECOMPUTE))
        ranked = sorted(drawn, key=lambda name: -sites[name].nbytes)
        trials = [(MOMENTS, ranked), (DROP, ranked)]
        if self.latents is not None and set(self.latents) <= set(ranked):
            trials.insert(0, (RECOMPUTE, [name for name in ranked if name not in self.latents]))
        for action, candidates in trials:
            chosen, total = dict(actions), sum(site.nbytes for site in sites.values())
            if action != RECOMPUTE:  # it may take a latent that they are rebuilt from
                chosen |= {name: DROP for name in actions if actions[name] == RECOMPUTE}
            for name in candidates:
                sums = math.prod(sites[name].shape) * moments.BYTES_PER_ELEMENT * self.num_chains
                chosen[name] = action
                total -= sites[name].nbytes - (2 * sums if action == MOMENTS else 0)
                if total <= room and set(chosen.values()) != {DROP}:
                    changed = {self._path(n): a for n, a in chosen.items() if a != KEEP}
                    return {path: a != DROP and a for path, a in changed.items()}
        return None

    def _path(self, site: str) -> str:
        return site if f"{site}." == self.prefix else self.prefix + site

    def _to_stay_in_memory(self, placement: Placement) -> dict[str, Any]:
        ways, found = [], {}
        budget = math.ceil(1.06 * (placement.draws_bytes + self.least_budget))
        if budget <= available_memory():
            found["memory_budget"] = budget
            ways.append(f"memory_budget={format_bytes(budget)!r}")
        if rules := self.rules_within(min(self.budget, available_memory()) - self.least_budget):
            found["collect_fields"] = rules  # type: ignore[assignment]
            ways.append(f"collect_fields={rules}")
        note = f"The draws do not fit {limit_in_words(self.budget)}. Pass store= to keep them"
        note += f" on disk, or {' or '.join(ways)} to hold them in memory." if ways else "."
        return found | {"notes": (note,)}
