"""Recognising the draws that a stored prediction or map was made from."""

import hashlib
from typing import Any

from .._arrays.origin import origin_of, site_of
from .._arrays.tiles import Source, tile_shape, tiles
from .._tracing.digests import array_digest

_VALUES_PER_READ = 2**22


def describe_draws(draws: Any, source: Source, count: int, with_site: bool = True) -> str:
    """Those of a stored run are known by the run, and are not read."""
    origin = origin_of([draws])
    if origin is None or origin.table_id is None:
        return hashed(source)
    site = f", its site {site_of(draws)}" if with_site else ""
    return f"{count} of run {origin.table_id[:8]}{site}"


def hashed(source: Source) -> str:
    digest = hashlib.sha256()
    for tile in tiles(source.shape, tile_shape(source.shape, source.chunks, _VALUES_PER_READ)):
        digest.update(array_digest(source.read(tile)).encode())
    return f"#{digest.hexdigest()[:16]}"
