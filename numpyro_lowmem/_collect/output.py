"""Planning a call's output: memory or disk, the block size, and what to drop if it does not fit."""

import dataclasses
import functools
import math
from collections.abc import Collection

from .._runtime.budget import CHECK_MEMORY_HINT, Budget, available_memory, checks_memory
from .._runtime.forecast import SiteForecast
from .._runtime.options import KiB, MiB, current_options, even_split, format_bytes
from .._runtime.types import Json
from .._store.cleanup import choose_directory
from .._store.errors import NoRoomError
from .._store.manifest import Manifest
from .._store.schema import Layout, Schema
from .._store.target import Target, disk_needed, require_room
from .._store.writer import bytes_in_flight
from .collect_fields import DROP, KEEP, MOMENTS, RECOMPUTE, Selection, moments_bytes
from .moments import BYTES_PER_ELEMENT

BLOCK_BYTES = 32 * MiB
# With fewer draws in a chunk, reading an element's draws takes too many small reads.
_MIN_CHUNK_DRAWS = 16
# Each site's part of a block is a file to write and sync, which costs as much as about 300 kB of
# draws. So with very many sites a block is larger.
_BYTES_PER_SITE = 128 * KiB
_MAX_BLOCK_BYTES = 4 * BLOCK_BYTES
# Blocks alive at once for one producer: the one it fills, the one being written, the store's two
# copies of that, and one that the store's threads have freed and not yet given back.
_MIN_BLOCKS = 5
# With room for this many, several producers can work at once.
_PARALLEL_BLOCKS = 8

# A suggested budget must still be enough after it has been rounded for printing.
_BUDGET_MARGIN = 1.06

# The headers of a record, and an array's metadata in its own file, the root's and the manifest.
_BYTES_PER_FILE = 1024


@dataclasses.dataclass(frozen=True)
class Placement:
    """The decision whether a call's draws stay in memory, and how many draws make a block."""

    in_memory: bool
    block_size: int
    draws_bytes: int
    spare_blocks: int
    """The blocks that the budget has room for, beyond the minimum that one producer needs."""


def _fixed_bytes(schema: Schema, num_chains: int, lane_width: int) -> int:
    """Return the size of the running moments, their copy in a commit, and the downcast checks."""
    ranges = 2 * sum(field.nbytes for field in schema.fields if field.narrowed)
    return moments_bytes(schema) * (num_chains + lane_width) + ranges


def least_budget(schema: Schema, num_chains: int, lane_width: int, staged_lanes: int = 1) -> int:
    """Return the smallest budget that works, which is that for blocks of one draw."""
    draw = max(schema.nbytes * lane_width, 1)
    return _fixed_bytes(schema, num_chains, lane_width) + (_MIN_BLOCKS + staged_lanes - 1) * draw


def plan_placement(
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
    fixed = _fixed_bytes(schema, num_chains, lane_width)
    least = least_budget(schema, num_chains, lane_width, staged_lanes)
    # A budget above what the machine has must not get the process killed.
    in_memory = not on_disk and draws_bytes + least <= min(budget, available_memory())
    room = budget - fixed - (draws_bytes if in_memory else 0)
    # In memory a block is only a buffer. On disk it sets the draws in a chunk, and in a bucket the
    # number of requests too.
    target = BLOCK_BYTES // 2
    if in_bucket and not in_memory:
        target = 2 * BLOCK_BYTES
    elif not in_memory:
        target = min(max(target, _MIN_CHUNK_DRAWS * draw), BLOCK_BYTES)
    if not in_memory:
        target = max(target, min(len(schema.drawn) * _BYTES_PER_SITE, _MAX_BLOCK_BYTES))
    most = max(min(target, room // (_PARALLEL_BLOCKS + staged_lanes - 1)) // draw, 1)
    size = block_size if block_size and block_size <= most else even_split(num_draws, most)
    size = max(min(size, num_draws), 1)
    return Placement(in_memory, size, draws_bytes, room // (size * draw) - _MIN_BLOCKS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """The plan for a call's draws: their schema, number and destination. `Sink.open` takes one."""

    selection: Selection
    num_chains: int
    num_draws: int
    target: Target
    budget: Budget
    block_size: int | None = None
    """The most draws in a block, if the user or the driver sets a limit."""
    lane_width: int = 1
    state_bytes: int = 0
    """The size of the state that each lane adds to a commit, in order to resume from it."""
    staged_lanes: int = 1
    """How many lanes hold a part-filled block at once."""
    by_workers: bool = False
    """Whether an executor's workers write it. They need a store even if none was named."""
    shares_lanes: bool = False
    """Whether several workers write one lane, so that no shard may span blocks."""
    is_scratch: bool = False
    """Whether the draws are cheap to compute again, and so not worth keeping after an error."""
    is_donatable: bool = False
    """Whether a library may donate the draws to a compiled function."""
    store_dir: str | None = dataclasses.field(default_factory=lambda: current_options().store_dir)
    prefix: str = ""
    """The prefix of a site's name in `collect_fields`, such as `"z."`."""
    latents: Collection[str] | None = None
    """The latent sites. If they are given, "recompute" may be suggested for the others."""

    @property
    def schema(self) -> Schema:
        return self.selection.schema

    @property
    def least_budget(self) -> int:
        return least_budget(self.schema, self.num_chains, self.lane_width, self.staged_lanes)

    @functools.cached_property
    def placement(self) -> Placement:
        """The placement under the budget, or under the minimum budget if that is larger."""
        return plan_placement(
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
        return self.state_bytes + moments_bytes(self.schema) * self.lane_width

    @property
    def record_bytes(self) -> int:
        """The size of all lanes' commits."""
        return self.checkpoint_bytes * (self.num_chains // self.lane_width)

    def manifest(self, info: Json) -> Manifest:
        """Build the manifest of the output's table."""
        in_bucket = self.target.is_bucket
        return Manifest.plan(self.schema, self.layout, info, in_bucket, self.shares_lanes)

    def require_budget(self) -> None:
        """Raise `ValueError` if the budget is too small for blocks of one draw."""
        is_guess = not self.budget.is_given  # a share of what seems to be free
        if self.budget.nbytes < self.least_budget and (checks_memory() or not is_guess):
            raise ValueError(
                f"memory_budget is {format_bytes(self.budget.nbytes)}, too small for one draw of "
                f"{format_bytes(self.block_bytes(1))} to be computed, queued and written. Raise it "
                f"to at least {format_bytes(self.least_budget * _BUDGET_MARGIN)}, or drop the "
                f"large sites with collect_fields.{f' {CHECK_MEMORY_HINT}' * is_guess}"
            )

    def block_bytes(self, rows: int) -> int:
        """Return the size of a block of `rows` draws."""
        return rows * self.schema.nbytes * self.lane_width

    def held_bytes(self, producers: int, rows: int | None = None) -> int:
        """Return the memory held while `producers` threads each fill a block of `rows` draws."""
        schema, placement, width = self.schema, self.placement, self.lane_width
        rows = rows or placement.block_size
        blocks = min(producers + 1, self.num_chains // width * math.ceil(self.num_draws / rows))
        held = _fixed_bytes(schema, self.num_chains, width) + blocks * self.block_bytes(rows)
        if placement.in_memory:
            return held + placement.draws_bytes
        # The store writes a field at a time, and holds about two copies of it.
        largest = max((field.stored_nbytes for field in schema.fields), default=0)
        writing = max(rows * width * largest, bytes_in_flight(self.target.is_bucket))
        return held + 2 * min(writing, self.block_bytes(rows))

    def sites(self) -> dict[str, SiteForecast]:
        """Return the size of each array of a draw, kept or not."""
        count, found = self.num_chains * self.num_draws, {}
        kept = dict(zip(self.selection.kept, self.selection.schema.fields, strict=True))
        for index, leaf in enumerate(self.selection.leaves):
            shape, dtype, field = tuple(leaf.value.shape), leaf.value.dtype, kept.get(index)
            if field is None:
                action = self.selection.actions.get(leaf.name) if leaf.is_site else DROP
                kept_as, nbytes = RECOMPUTE if action == RECOMPUTE else "dropped", 0
            elif field.reducer:
                kept_as, nbytes = MOMENTS, field.size * BYTES_PER_ELEMENT * self.num_chains
            else:
                kept_as, nbytes = field.kept_as, field.stored_nbytes * count
            whole = math.prod(shape) * dtype.itemsize * count
            found[leaf.name] = SiteForecast(shape, str(dtype), kept_as, nbytes, whole)
        return found

    def forecast_fields(self) -> Json:
        """Return the fields of a `Forecast` that concern the draws."""
        placement, target = self.placement, self.target
        found: Json = {"sites": self.sites(), "disk_bytes": 0, "problems": ()}
        if self.budget.nbytes < self.least_budget:
            found["memory_budget"] = budget = math.ceil(_BUDGET_MARGIN * self.least_budget)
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
            found["problems"] += (self.no_room_message(error),)
            return found | {"collect_fields": self._suggest_rules(error.room)}
        if target.root or self.by_workers or found["problems"]:
            return found
        remedies = self._suggest_in_memory(placement)
        return found | remedies | {"notes": (*remedies["notes"], *found.get("notes", ()))}

    def no_room_message(self, error: NoRoomError) -> str:
        """Return the message for a full disk, with the `collect_fields` that would fit."""
        rules = self._suggest_rules(error.room)
        return f"{error} collect_fields={rules} would fit." if rules else str(error)

    def _suggest_rules(self, room: float) -> dict[str, str | bool] | None:
        """Suggest the `collect_fields` that fits `room` by giving up the fewest, largest sites."""
        actions, sites = self.selection.actions, self.sites()
        room = 0.95 * room - 2 * self.record_bytes
        drawn = (n for n, action in actions.items() if action not in (DROP, RECOMPUTE, MOMENTS))
        ranked = sorted(drawn, key=lambda name: -sites[name].nbytes)
        trials = [(MOMENTS, ranked), (DROP, ranked)]
        if self.latents is not None and set(self.latents) <= set(ranked):
            trials.insert(0, (RECOMPUTE, [name for name in ranked if name not in self.latents]))
        for action, candidates in trials:
            chosen, total = dict(actions), sum(site.nbytes for site in sites.values())
            if action != RECOMPUTE:  # it may take a latent that they are rebuilt from
                chosen |= {name: DROP for name in actions if actions[name] == RECOMPUTE}
            for name in candidates:
                each = BYTES_PER_ELEMENT if action == MOMENTS else 0
                sums = math.prod(sites[name].shape) * each * self.num_chains
                chosen[name] = action
                total -= sites[name].nbytes - 2 * sums
                if total <= room and set(chosen.values()) != {DROP}:
                    changed = {self._path(n): a for n, a in chosen.items() if a != KEEP}
                    return {path: a != DROP and a for path, a in changed.items()}
        return None

    def _path(self, site: str) -> str:
        return site if f"{site}." == self.prefix else self.prefix + site

    def _suggest_in_memory(self, placement: Placement) -> Json:
        """Suggest the budget, or the `collect_fields`, that would keep the draws in memory."""
        remedies = []
        found: Json = {}
        budget = math.ceil(_BUDGET_MARGIN * (placement.draws_bytes + self.least_budget))
        if budget <= available_memory():
            found["memory_budget"] = budget
            remedies.append(f"memory_budget={format_bytes(budget)!r}")
        if rules := self._suggest_rules(
            min(self.budget.nbytes, available_memory()) - self.least_budget
        ):
            found["collect_fields"] = rules
            remedies.append(f"collect_fields={rules}")
        note = f"The draws do not fit {self.budget.in_words()}. Pass store= to keep them"
        note += f" on disk, or {' or '.join(remedies)} to hold them in memory." if remedies else "."
        return found | {"notes": (note,)}
