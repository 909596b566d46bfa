"""What a call is about to write: the memory and the disk that it takes, and what to leave out."""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

from .._runtime.budget import UNLESS_WRONG, Budget, available_memory, checks_memory
from .._runtime.forecast import SiteForecast
from .._runtime.options import KiB, MiB, current_options, even_split, format_bytes
from .._runtime.types import Json
from .._store.cleanup import choose_directory
from .._store.errors import NoRoomError
from .._store.manifest import Manifest
from .._store.schema import Layout, Schema
from .._store.target import Target, disk_needed, require_room
from .._store.writer import bytes_in_flight
from .collect_fields import (
    DROP,
    KEEP,
    MOMENTS,
    RECOMPUTE,
    REDUCERS,
    Selection,
    reduced_bytes,
    reducer_of,
)

BLOCK_BYTES = 32 * MiB
# With fewer draws in a chunk, reading an element's draws takes too many small reads.
_ENOUGH_DRAWS = 16
# Each site's part of a block is a file to write and sync, which costs as much as about 300 kB of
# draws. So with very many sites a block is larger.
_BYTES_PER_SITE = 128 * KiB
_LARGEST_BLOCK = 4 * BLOCK_BYTES
# Blocks alive at once for one producer: the one it fills, the one being written, the store's two
# copies of that, and one that the store's threads have freed and not yet given back.
_LEAST_BLOCKS = 5
# With room for this many, several producers can work at once.
_EASY_BLOCKS = 8


@dataclasses.dataclass(frozen=True)
class Placement:
    """Whether a call's draws stay in memory, and how many make a block."""

    in_memory: bool
    block_size: int
    draws_bytes: int
    spare_blocks: int
    """How many blocks the budget has room for beyond the least that one producer needs."""


def fixed_bytes(schema: Schema, num_chains: int, lane_width: int) -> int:
    """The running sums, their copy in a commit, and the range of each narrowed element."""
    ranges = 2 * sum(field.nbytes for field in schema.fields if field.narrowed)
    return reduced_bytes(schema) * (num_chains + lane_width) + ranges


def least_budget(schema: Schema, num_chains: int, lane_width: int, staged_lanes: int = 1) -> int:
    """The budget that blocks of one draw need."""
    draw = max(schema.nbytes * lane_width, 1)
    return fixed_bytes(schema, num_chains, lane_width) + (_LEAST_BLOCKS + staged_lanes - 1) * draw


def place(
    schema: Schema,
    *,
    num_chains: int,
    num_draws: int,
    lane_width: int,
    budget: int,
    block_size: int | None = None,
    on_disk: bool = False,
    staged_lanes: int = 1,
    in_bucket: bool = False,
) -> Placement:
    """Keep the draws in memory if they fit and no store was asked for, and size the blocks.

    `budget` is at least `least_budget`. `staged_lanes` hold a part-filled block at once.
    """
    draw = max(schema.nbytes * lane_width, 1)
    draws_bytes = schema.stored_nbytes * num_chains * num_draws
    fixed = fixed_bytes(schema, num_chains, lane_width)
    least = least_budget(schema, num_chains, lane_width, staged_lanes)
    # A budget above what the machine has is no licence to be killed.
    in_memory = not on_disk and draws_bytes + least <= min(budget, available_memory())
    room = budget - fixed - (draws_bytes if in_memory else 0)
    # In memory a block is only a buffer. On disk it sets the draws in a chunk, and in a bucket the
    # number of requests too.
    target = BLOCK_BYTES // 2
    if in_bucket and not in_memory:
        target = 2 * BLOCK_BYTES
    elif not in_memory:
        target = min(max(target, _ENOUGH_DRAWS * draw), BLOCK_BYTES)
    if not in_memory:
        target = max(target, min(len(schema.drawn) * _BYTES_PER_SITE, _LARGEST_BLOCK))
    most = max(min(target, room // (_EASY_BLOCKS + staged_lanes - 1)) // draw, 1)
    size = block_size if block_size and block_size <= most else even_split(num_draws, most)
    size = max(min(size, num_draws), 1)
    return Placement(in_memory, size, draws_bytes, room // (size * draw) - _LEAST_BLOCKS)


# The headers of a record, and an array's metadata in its own file, the root's and the manifest.
_BYTES_PER_FILE = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """The draws that a call will make, and where they are to go. A `Sink` is opened for one."""

    selection: Selection
    num_chains: int
    num_draws: int
    target: Target
    budget: Budget
    block_size: int | None = None
    """The most draws in a block, if the user or the driver has a wish."""
    lane_width: int = 1
    state_bytes: int = 0
    """What each lane adds to a commit, in order to go on from it."""
    staged_lanes: int = 1
    """How many lanes hold a part-filled block at once."""
    by_workers: bool = False
    """Whether an executor's workers write it. They need a store even if none was named."""
    shares_lanes: bool = False
    """Whether several workers write one lane, so that no shard may span blocks."""
    is_scratch: bool = False
    """Whether it can easily be computed again, and so is not worth keeping after an error."""
    is_donatable: bool = False
    """Whether a library may donate it to a compiled function."""
    store_dir: str | None = dataclasses.field(default_factory=lambda: current_options().store_dir)
    prefix: str = ""
    """What comes before a site's name in `collect_fields`."""
    latents: Collection[str] | None = None
    """If given, the other sites can be kept as "recompute"."""

    @property
    def schema(self) -> Schema:
        return self.selection.schema

    @property
    def least_budget(self) -> int:
        return least_budget(self.schema, self.num_chains, self.lane_width, self.staged_lanes)

    @functools.cached_property
    def placement(self) -> Placement:
        """As it will be, or would be under the least budget that works."""
        return place(
            self.schema,
            num_chains=self.num_chains,
            num_draws=self.num_draws,
            lane_width=self.lane_width,
            budget=max(self.budget.nbytes, self.least_budget),
            block_size=self.block_size,
            on_disk=self.by_workers or self.target.root is not None,
            staged_lanes=self.staged_lanes,
            in_bucket=self.target.is_bucket,
        )

    @property
    def layout(self) -> Layout:
        return Layout(self.num_chains, self.num_draws, self.placement.block_size, self.lane_width)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of one lane's commit."""
        return self.state_bytes + reduced_bytes(self.schema) * self.lane_width

    @property
    def record_bytes(self) -> int:
        """The size of all lanes' commits."""
        return self.checkpoint_bytes * (self.num_chains // self.lane_width)

    def manifest(self, info: Json) -> Manifest:
        """The manifest of its table in a store."""
        in_bucket = self.target.is_bucket
        return Manifest.plan(self.schema, self.layout, info, in_bucket, self.shares_lanes)

    def require_budget(self) -> None:
        is_guess = not self.budget.is_given  # a share of what seems to be free
        if self.budget.nbytes < self.least_budget and (checks_memory() or not is_guess):
            raise ValueError(
                f"memory_budget is {format_bytes(self.budget.nbytes)}, too small for one draw of "
                f"{format_bytes(self.block_bytes(1))} to be computed, queued and written. Raise it "
                f"to at least {format_bytes(self.least_budget * 1.06)}, or drop the large sites "
                f"with collect_fields.{f' {UNLESS_WRONG}' * is_guess}"
            )

    def block_bytes(self, rows: int) -> int:
        return rows * self.schema.nbytes * self.lane_width

    def held_bytes(self, producers: int, rows: int | None = None) -> int:
        """The memory that is held while this many threads each fill a block of `rows` draws."""
        schema, placement, width = self.schema, self.placement, self.lane_width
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
        """The room that each array of a draw takes, kept or not."""
        count, found = self.num_chains * self.num_draws, {}
        kept = dict(zip(self.selection.kept, self.selection.schema.fields, strict=True))
        for index, leaf in enumerate(self.selection.leaves):
            shape, dtype, field = tuple(leaf.value.shape), leaf.value.dtype, kept.get(index)
            if field is None:
                action = self.selection.actions.get(leaf.name) if leaf.is_site else DROP
                kept_as, nbytes = RECOMPUTE if action == RECOMPUTE else "dropped", 0
            elif field.reducer:
                kept_as = field.reducer
                nbytes = field.size * reducer_of(field).bytes_per_element * self.num_chains
            else:
                kept_as, nbytes = field.kept_as, field.stored_nbytes * count
            whole = math.prod(shape) * dtype.itemsize * count
            found[leaf.name] = SiteForecast(shape, str(dtype), kept_as, nbytes, whole)
        return found

    def outlook(self) -> dict[str, Any]:
        """The fields of a `Forecast` that concern the draws."""
        placement, target = self.placement, self.target
        found: dict[str, Any] = {"sites": self.sites(), "disk_bytes": 0, "problems": ()}
        if self.budget.nbytes < self.least_budget:
            found["memory_budget"] = budget = math.ceil(1.06 * self.least_budget)
            found["problems"] = (
                f"memory_budget is {format_bytes(self.budget.nbytes)}, too small for one draw. "
                f"Pass memory_budget={format_bytes(budget)!r}, or drop the large sites.",
            )
        if placement.in_memory:
            return found | {"where": "the draws stay in memory"}
        manifest = self.manifest({})
        files = self.layout.num_lanes + 2 * len(manifest.arrays) + 4
        found["disk_bytes"] = manifest.disk_bytes + self.record_bytes + files * _BYTES_PER_FILE
        found["where"] = "a temporary store" if target.root is None else str(target.root)
        if manifest.is_compressed:
            found["notes"] = (
                "Integers and booleans are compressed, so the disk may get far less.",
            )
        try:
            if target.root is not None:
                require_room(
                    target, manifest, self.record_bytes, resuming=target.if_exists == "resume"
                )
            else:
                choose_directory(disk_needed(manifest, self.record_bytes), self.store_dir)
        except NoRoomError as error:
            found["problems"] += (self.explain(error),)
            return found | {"collect_fields": self.rules_within(error.room)}
        if target.root or self.by_workers or found["problems"]:
            return found
        ways = self._to_stay_in_memory(placement)
        return found | ways | {"notes": (*ways["notes"], *found.get("notes", ()))}

    def explain(self, error: NoRoomError) -> str:
        """The refusal of a small disk, with the `collect_fields` that would fit it."""
        rules = self.rules_within(error.room)
        return f"{error} collect_fields={rules} would fit." if rules else str(error)

    def rules_within(self, room: float) -> dict[str, Any] | None:
        """The `collect_fields` that gives up the fewest sites, largest first, to fit `room`."""
        actions, sites = self.selection.actions, self.sites()
        room = 0.95 * room - 2 * self.record_bytes
        drawn = (n for n, action in actions.items() if action not in (DROP, RECOMPUTE, *REDUCERS))
        ranked = sorted(drawn, key=lambda name: -sites[name].nbytes)
        trials = [(MOMENTS, ranked), (DROP, ranked)]
        if self.latents is not None and set(self.latents) <= set(ranked):
            trials.insert(0, (RECOMPUTE, [name for name in ranked if name not in self.latents]))
        for action, candidates in trials:
            chosen, total = dict(actions), sum(site.nbytes for site in sites.values())
            if action != RECOMPUTE:  # it may take a latent that they are rebuilt from
                chosen |= {name: DROP for name in actions if actions[name] == RECOMPUTE}
            for name in candidates:
                each = REDUCERS[action].bytes_per_element if action in REDUCERS else 0
                sums = math.prod(sites[name].shape) * each * self.num_chains
                chosen[name] = action
                total -= sites[name].nbytes - 2 * sums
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
        if rules := self.rules_within(
            min(self.budget.nbytes, available_memory()) - self.least_budget
        ):
            found["collect_fields"] = rules  # type: ignore[assignment]
            ways.append(f"collect_fields={rules}")
        note = f"The draws do not fit {self.budget.in_words()}. Pass store= to keep them"
        note += f" on disk, or {' or '.join(ways)} to hold them in memory." if ways else "."
        return found | {"notes": (note,)}
