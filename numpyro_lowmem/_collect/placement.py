"""Deciding where draws go and how many make a block, from the memory budget."""

import dataclasses

from .._runtime.memory import available_memory
from .._runtime.sizes import KiB, MiB, even_split
from .._store.schema import Schema
from .reducers import reduced_bytes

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
