"""Trying a model on a few real rows, whole and in parts.

Its program has been read by then. This also sees what no program shows: the model is given NumPy
arrays and data frames here, as it would be without chunks, and may compute otherwise with those.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from .._runtime.devices import is_key
from .._tracing.compiling import compile_for
from .._tracing.models import fixed_value
from .._tracing.sites import (
    OwnSites,
    Site,
    SiteKey,
    arrays_in,
    distribution_of,
    give_state,
    lacks_start,
    log_prob_of,
)
from .._tracing.traced import Traced
from . import refusals
from .reading import read
from .roles import Kind, Role
from .rows import Dress, dtype_of
from .setting import Setting

_FIRST_PART = 7
# The difference that is taken for rounding. A float64 result may come of float32 steps.
_SHARE, _SHARE_IN_FLOAT64 = 1e-3, 1e-5

Roles = Mapping[SiteKey, Mapping[str, Sequence[Role]]]


def require_same_numbers(setting: Setting, roles: Roles, lengths: Sequence[int], most: int) -> None:
    """Try up to `most` of the first and the last rows, with a part of each of these lengths.

    Where the rows, or what the model closes over, are being traced, there is nothing to try.
    """
    columns, count = setting.rows.columns, setting.rows.count
    spans = _spans(lengths or [_FIRST_PART], min(count, most))
    if len(spans) < 2 or any(isinstance(column, jax.core.Tracer) for column in columns):
        return
    first, last = spans[0].stop, spans[-1].stop - spans[0].stop
    with jax.ensure_compile_time_eval():
        ends = [[read(c, 0, first), read(c, count - last, count)] for c in columns]
    rows = [np.concatenate(jax.device_get(pair)) for pair in ends]
    labels: list[tuple[SiteKey, Role]] = []

    def compare(arrays: list[jax.Array]) -> list[Any]:
        given = [x if isinstance(c, jax.Array) else r for c, x, r in zip(columns, arrays, rows)]  # noqa: B905
        whole, found = _run_as_given(setting, given, np.r_[:first, count - last : count]), []
        parts = [_run(setting, [x[s] for x in arrays], _latents(whole, roles, s)) for s in spans]
        for key, aspects in roles.items():
            for aspect, own in aspects.items():
                results = (_arrays(run[key], aspect) for run in (whole, *parts))
                for role, *values in zip(own, *results, strict=False):
                    labels.append((key, role))
                    found.append([jax.random.key_data(x) if is_key(x) else x for x in values])
        return found

    narrowed = [np.asarray(array, dtype_of(array)) for array in rows]
    traced = Traced.of(compare, narrowed)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.constants):
        return
    results = compile_for(lambda arrays: traced(arrays), narrowed, quick=True)(narrowed)
    for (key, role), (whole, *parts) in zip(labels, jax.device_get(results), strict=True):
        if not _agree(role, whole, parts):
            is_narrowed = any(a.dtype != b.dtype for a, b in zip(rows, narrowed, strict=True))
            raise refusals.of_other_numbers(key[1], is_narrowed)


def _spans(lengths: Sequence[int], count: int) -> list[slice]:
    """The rest is one more part, unless it is a single row, which a `squeeze` would take away."""
    ends = [0, *itertools.accumulate(lengths)]
    ends += [count] if count > ends[-1] + 1 else []
    return [slice(*pair) for pair in itertools.pairwise(ends)]


class _GivenSites(OwnSites):
    def __init__(self, setting: Setting, values: Mapping[SiteKey, Any]) -> None:
        super().__init__()
        self._values, self._substituted = values, setting.substituted
        self.seen: dict[SiteKey, Site] = {}

    def before(self, site: Site) -> None:
        give_state(site, self._substituted)
        if site["type"] not in ("sample", "param", "plate") or site["value"] is not None:
            return
        site["value"] = self._values.get((site["type"], site["name"]))
        if site["value"] is None and site["type"] == "param" and lacks_start(site):
            site["value"] = self._substituted.get(site["name"])
        elif site["value"] is None and site["type"] == "sample":
            site["value"] = _some_value(distribution_of(site), site["name"])

    def after(self, key: SiteKey, site: Site) -> None:
        self.seen[key] = dict(site)


def _some_value(distribution: Any, name: str) -> Any:
    """One in the support. Drawing would take far longer to compile."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        return fixed_value(distribution, name)
    return None


def _run(setting: Setting, pieces: list[Any], values: Mapping[SiteKey, Any]) -> dict[SiteKey, Site]:
    given = _GivenSites(setting, values)
    with setting.alone(handlers.seed(rng_seed=0), given), np.errstate(all="ignore"):
        setting.run(pieces)
        for site in given.seen.values():
            with contextlib.suppress(NotImplementedError):
                site["density"] = log_prob_of(site) if site["type"] == "sample" else None
    return given.seen


def _run_as_given(setting: Setting, pieces: list[Any], at: np.ndarray) -> dict[SiteKey, Site]:
    if setting.rows.has_series and setting.rows.is_whole:
        # A model may work on the stand-ins alone, and then has no other meaning.
        with contextlib.suppress(Exception):
            return _run(dataclasses.replace(setting, dress=Dress(own_rows=at)), pieces, {})
    return _run(setting, pieces, {})


def _latents(whole: Mapping[SiteKey, Site], roles: Roles, span: slice) -> dict[SiteKey, Any]:
    """The values of the whole run for one part of the rows."""
    values = {key: site["value"] for key, site in whole.items()}
    if any(kind == "mutable" for kind, _ in whole):  # a module makes its state with its params
        values = {key: value for key, value in values.items() if key[0] != "param"}
    for key, aspects in roles.items():
        if key[0] == "sample" and (role := aspects["value"][0]).has_rows:
            ends = span.start * role.inner, span.stop * role.inner
            values[key] = jax.lax.slice_in_dim(jnp.asarray(values[key]), *ends, axis=role.axis)
        elif key[0] == "param":
            values.pop(key, None)
    return values


def _arrays(site: Site, aspect: str) -> list[Any]:
    return arrays_in(site.get(aspect))


def _agree(role: Role, whole: np.ndarray, parts: Sequence[np.ndarray]) -> bool:
    joined = np.concatenate(parts, role.axis) if role.has_rows else parts[0]
    if role.kind is Kind.SUM:
        joined = np.sum(parts, 0)
    # Rounding goes by the largest terms, which may cancel.
    sizes = np.abs(np.concatenate([np.ravel(x) for x in (whole, *parts)]).astype(complex))
    eps = jnp.finfo(whole.dtype).eps if jnp.issubdtype(whole.dtype, jnp.inexact) else 0
    share = _SHARE_IN_FLOAT64 if eps < 1e-10 else max(_SHARE, 8 * float(eps))
    tolerance = eps and share * (1 + sizes[np.isfinite(sizes)].max(initial=0))
    return whole.shape == joined.shape and bool(
        np.allclose(whole.astype(complex), joined.astype(complex), 0, tolerance, equal_nan=True)
    )
