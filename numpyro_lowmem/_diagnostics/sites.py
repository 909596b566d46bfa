"""What a user passes as `samples`, as named and checked sources of draws."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._arrays.draw_array import as_source, is_lazy
from .._arrays.tiles import Source
from .._collect.choosing import Sites, choose_sites
from .._map.samples import draws_of
from .._runtime.devices import without_keys

# Each half of a chain needs two draws to have a variance.
LEAST_DRAWS = 4


@dataclasses.dataclass(frozen=True)
class Site:
    """One site's draws, and the chains that they count as, which may be fewer than the source's."""

    name: Any
    source: Source
    chains: int
    draws: int

    @property
    def event(self) -> tuple[int, ...]:
        return self.source.shape[2:]

    @property
    def size(self) -> int:
        return math.prod(self.event)


def find_sites(samples: Any, group_by_chain: bool = True, sites: Sites = None) -> list[Site]:
    """The sites of `samples`, with NumPyro's names and order. Nothing is loaded."""
    samples = draws_of(samples, group_by_chain)
    named = _named(samples, group_by_chain)
    chosen = choose_sites(
        sites, {n: (str(key), str(name)) for n, (key, name, _) in enumerate(named)}
    )
    found = [_site(named[n][1], named[n][2], group_by_chain) for n in chosen]
    found = [site for site in found if site.chains]
    for site in found[1:]:
        if (site.chains, site.draws) != (found[0].chains, found[0].draws):
            raise ValueError(
                f"The sites have unequal numbers of draws: {_count(found[0])}, but {_count(site)}. "
                "Pass sites from different runs separately. If the draws have no chain axis, pass "
                "group_by_chain=False, or get them with get_samples(group_by_chain=True)."
            )
    return found


def require_draws(sites: list[Site]) -> None:
    """Refuse chains that are too short to split."""
    if sites and sites[0].draws < LEAST_DRAWS:
        raise ValueError(
            f"Diagnostics need at least {LEAST_DRAWS} draws per chain, but {_count(sites[0])}. "
            "Draw more. If the draws have no chain axis, pass group_by_chain=False."
        )


def _named(samples: Any, group_by_chain: bool) -> list[tuple[Any, Any, Any]]:
    """Each array, after the key that it is under and its own name."""
    if not isinstance(samples, Mapping):
        leaves = jax.tree.leaves(samples, is_leaf=is_lazy)
        return [(f"Param:{number}", f"Param:{number}", leaf) for number, leaf in enumerate(leaves)]
    # NumPyro adds the chain axis with a tree map, which sorts the keys of a plain dict.
    names = sorted(samples) if type(samples) is dict and not group_by_chain else list(samples)
    return [
        (name, f"{name}{jax.tree_util.keystr(path)}" if path else name, leaf)
        for name in names
        for path, leaf in jax.tree.leaves_with_path(samples[name], is_leaf=is_lazy)
    ]


def _site(name: Any, draws: Any, group_by_chain: bool) -> Site:
    draws = without_keys(draws)
    shape = getattr(draws, "shape", ())
    if group_by_chain and shape == (0,):
        draws = draws.reshape(0, 0)
    elif len(shape) < 1 + group_by_chain:
        raise ValueError(
            f"Site {name!r} has shape {shape}, but draws must be an array shaped (chain, draw, ...)"
            ", or (draw, ...) with group_by_chain=False."
        )
    source = as_source(draws, group_by_chain)
    if source.dtype.kind not in "biu" and not jnp.issubdtype(source.dtype, jnp.floating):
        raise TypeError(
            f"Site {name!r} holds {source.dtype} values, but diagnostics need real numbers. "
            "Leave it out, or convert it."
        )
    chains, count = source.shape[:2]
    if group_by_chain:
        return Site(name, source, chains, count)
    return Site(name, source, 1, chains * count)


def _count(site: Site) -> str:
    return f"{site.name!r} has {site.chains} chain(s) of {site.draws}"
