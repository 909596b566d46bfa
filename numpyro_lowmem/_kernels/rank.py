"""The default rank of a metric. It follows from the number of latents alone."""

from .fisher import WHOLE_SPACE

# The most latents for each rank. Each direction adds four passes over the latents to a leapfrog
# step. Beyond the last, the window is at its fewest rows and grows with the latents, and a
# hierarchical model was quicker without directions.
_RANKS = {4096: 16, 16_384: 8}


def rank_for(latents: int, asked: int | None) -> int:
    """The rank that was asked for, or else the default. Neither is more than `latents`."""
    if asked is not None:
        return min(asked, latents)
    if latents <= WHOLE_SPACE:
        return latents
    return next((rank for most, rank in _RANKS.items() if latents <= most), 0)
