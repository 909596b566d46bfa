"""Checking that draws fit a model: every latent must have draws, and large enough ones.

Neither mistake fails by itself. A latent without draws would be drawn from its prior. JAX clamps an
index that is out of bounds, so a new group would get the last fitted group's value.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from numpyro import handlers
from numpyro.primitives import Messenger

from .._arrays.origin import Origin, latest_categories, latest_model_facts, origin_of
from .._rows.categories import require_same_categories
from .._runtime.types import Arguments, Model, ModelTrace, PyTree, SiteMessage
from .._tracing.jaxpr import AnyJaxpr, Traced, inner_jaxprs
from .._tracing.model_trace import log_prob_of, trace_model, unchunked
from .function import Samples

_AxisUse = tuple[str, int]
"""What an operation does along an axis, and the length of that axis."""

# An index past a size of 1 is clamped, and so finds what broadcasting would have put there.
_INDEX = "index"

Sizes = tuple[int, ...]

_REMEDIES = {
    "sample": (
        "Use the sizes that were fitted. To predict for new groups, pass redraw=[{name!r}], which "
        "draws all of them from their prior."
    ),
    "param": "Use the sizes that were fitted.",
    "deterministic": "Leave it out of the draws, and it is computed from the latents.",
}

_ABSENCE_REASONS = {
    "drop": "dropped by collect_fields",
    "extra_fields": 'dropped by a "~" in extra_fields',
    "moments": "kept only as moments by collect_fields",
    "select": "left out by select",
    "map": "not returned by the function given to map",
}


class MissingLatentError(ValueError):
    """A latent has no draws, and must not be drawn from its prior."""


class RequireLatents(Messenger):
    """Runs a model, and raises if a latent has no draws or ones that are too small.

    It also records the model's `sites`.
    """

    def __init__(
        self,
        fn: Model,
        samples: Samples,
        redraw: Collection[str] | None = (),
        *,
        params: Mapping[str, PyTree] | None = None,
        deterministic: bool = False,
        defer: bool = False,
    ) -> None:
        """`redraw` lists the latents that may be drawn. It is `None` where there is no key.

        :param params: the values that the caller gives to the model's params.
        :param deterministic: whether deterministic sites take their values from the draws.
        :param defer: whether to raise nothing for a dropped latent, and record it in `missing`.
        """
        self.sizes = SizeCheck(
            fn,
            shapes_of(params or {}) | samples.shapes,
            fitted=[*(params or {}), *samples.sampled],
            deterministic=deterministic,
            can_draw=redraw is not None,
        )
        super().__init__(self.sizes)
        self.sites: ModelTrace = {}
        self.missing: dict[str, MissingLatentError] = {}
        self.unfitted: list[str] = []
        """The params that still have their initial values."""
        self.trusts_own_key = True
        """Whether a model that seeds itself may draw a latent that no run is known to have had."""
        self._given, self._redraw, self._defer = set(samples.arrays), redraw, defer
        runs = _source_runs(fn, samples)
        self._absent = {name: why for run in runs for name, why in run.absent.items()}
        self.in_float64 = any(run.in_float64 for run in runs)
        """Whether float32 was too coarse for this model's density in the draws' run."""

    def allow(self, names: Collection[str]) -> None:
        """Treat these latents as given, and forget the sites that have been recorded."""
        self._given |= set(names)
        self.sites.clear()
        self.unfitted.clear()

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "control_flow":
            _watch_body(msg, self._require_draws)
        name = msg.get("name")
        if name is None:
            return
        is_new, self.sites[name] = name not in self.sites, msg
        if is_new:
            self._require_draws(msg)
            if msg["type"] == "param" and msg["value"] is None and name not in self._given:
                self.unfitted.append(name)

    def _require_draws(self, site: SiteMessage) -> None:
        if site["type"] != "sample" or site["value"] is not None or site["name"] in self._given:
            return
        name, why = site["name"], self._absent.get(site["name"])
        why = why and _ABSENCE_REASONS.get(why, "dropped in the run")
        if self._redraw is None:
            if why or site["kwargs"].get("rng_key") is None or not self.trusts_own_key:
                raise MissingLatentError(
                    f"There are no draws of {name!r}{f', as it was {why}' if why else ''}. Every "
                    "latent needs draws, and every observed site its data: check the draws and the "
                    "model's arguments."
                )
        elif why and name not in self._redraw:
            self.missing[name] = MissingLatentError(
                f"The latent {name!r} was {why}, so these predictions would draw it from its "
                "prior and not its posterior. Use a run that keeps it, "
                f"or pass redraw=[{name!r}] if the prior is what you want."
            )
            if not self._defer:
                raise self.missing[name]


class SizeCheck(Messenger):
    """Runs a model, and raises if a site is given a value that is too small for it.

    Only the first complete run is checked: in later ones, enumeration adds axes to the sites.
    """

    def __init__(
        self,
        fn: Model,
        shapes: Mapping[str, Sizes],
        *,
        fitted: Collection[str] = (),
        deterministic: bool = False,
        can_draw: bool = True,
    ) -> None:
        """`shapes` are those of the values that the sites are given.

        :param fitted: the sites whose values are known to come from a fit.
        :param deterministic: whether deterministic sites are given their values too.
        :param can_draw: whether there is a key, with which a `scan` can go past its draws.
        """
        super().__init__(fn)
        self.shapes, self.fitted = dict(shapes), set(fitted)
        self._types = {"sample", "param", *(["deterministic"] if deterministic else [])}
        self._can_draw, self._is_done = can_draw, False
        self._size_one_sites: dict[str, tuple[Sizes, str]] = {}
        """The shape and the error message for each site that has a size of 1 for a larger one."""
        self._values: dict[str, PyTree] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        assert self.fn is not None
        if self._is_done:
            return self.fn(*args, **kwargs)
        try:
            returned = super().__call__(*args, **kwargs)
            for name, (shape, refusal) in self._size_one_sites.items():
                # A fit of one group says nothing about a second, though JAX would clamp the index.
                call, may_index = Arguments(args, kwargs), name not in self.fitted
                if not _only_broadcasts(self.fn, call, self._values, name, shape, may_index):
                    raise ValueError(refusal)
        finally:
            self._size_one_sites, self._values = {}, {}
        self._is_done = True
        return returned

    def wrap_guide(self, guide: Model) -> Model:
        """Wrap a guide, so that the shapes of its draws are checked against the model."""
        return _GuideShapeRecorder(guide, self)

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "control_flow":
            can_draw = self._can_draw or msg["kwargs"]["rng_key"] is not None
            _watch_body(
                msg, functools.partial(self._check, steps=_scan_length(msg), can_draw=can_draw)
            )
        elif not msg.get("_control_flow_done"):
            self._check(msg)

    def postprocess_message(self, msg: SiteMessage) -> None:
        is_drawn = msg["type"] == "sample" and msg["name"] not in self.shapes
        if msg["type"] in (*self._types, "mutable") and not is_drawn:
            self._values[msg["name"]] = msg["value"]

    def _check(self, site: SiteMessage, steps: int | None = None, can_draw: bool = True) -> None:
        name, kind = site.get("name", ""), site["type"]
        if kind not in self._types or name not in self.shapes or (own := _site_shape(site)) is None:
            return
        given, lacks_steps = self.shapes[name], False
        if steps is not None and len(given) == len(own) + 1:
            own = (given[0] if can_draw else steps, *own)
            lacks_steps = given[0] < own[0]
        padded = (1,) * (len(own) - len(given)) + given
        short = {a for a, b in zip(padded[::-1], own[::-1], strict=False) if a < b}
        if not short:
            return
        what = "value" if kind == "param" else "draws"
        mismatch = (
            f"The {what} of {name!r} {'has' if kind == 'param' else 'have'} the shape {given}, and "
            f"with these arguments the model's site has the shape {own}."
        )
        remedy = _REMEDIES[kind].format(name=name)
        if short != {1} or lacks_steps:
            raise ValueError(f"{mismatch} {remedy}")
        cause = "A size of 1 may broadcast, but the model indexes, joins or adds along that axis."
        self._size_one_sites[name] = own, f"{mismatch} {cause} {remedy}"


class _GuideShapeRecorder(Messenger):
    """Tells a `SizeCheck` the shapes of a guide's draws."""

    def __init__(self, guide: Model, check: SizeCheck) -> None:
        super().__init__(guide)
        self._check = check

    def postprocess_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "deterministic") and hasattr(msg["value"], "shape"):
            self._check.shapes[msg["name"]] = tuple(msg["value"].shape)
            self._check.fitted.add(msg["name"])


def require_fitted_categories(
    model: Model | None, call: Arguments, samples: Samples, params: PyTree = None
) -> None:
    """Raise if the call's category codes stand for other labels than in the run or the fit."""
    leaves = jax.tree.leaves(params)
    origins = filter(None, [samples.origin, *samples.origins.values(), origin_of(leaves)])
    fitted = [origin.categories for origin in origins if origin.categories or origin.latents]
    while isinstance(model, Messenger):
        model = model.fn
    if not fitted and (samples.arrays or leaves):  # they were sliced or copied
        fitted = [latest_categories(model)]
    for categories in fitted:
        require_same_categories(categories, model, call)


def shapes_of(params: Mapping[str, PyTree]) -> dict[str, Sizes]:
    """Return the shapes of the params that are single arrays."""
    return {name: tuple(x.shape) for name, x in params.items() if hasattr(x, "shape")}


def _source_runs(model: Model | None, samples: Samples) -> list[Origin]:
    """Return the runs that made the draws, or failing that the model's latest run."""
    origins = [samples.origin, *samples.origins.values()]
    if runs := [origin for origin in origins if origin and (origin.latents or origin.absent)]:
        return runs
    while samples.arrays and model is not None:  # they were sliced or copied
        runs[:0] = filter(None, [latest_model_facts(model)])
        model = model.fn if isinstance(model, Messenger) else getattr(model, "func", None)
    return runs


def _watch_body(control_flow: SiteMessage, watch: Callable[[SiteMessage], None]) -> None:
    """Call `watch` on each site in the body of a `scan` or a `cond`, before it gets its draws.

    Handlers see those sites only afterwards. NumPyro does pass substitutions into the body, so
    `watch` poses as one.
    """
    control_flow["kwargs"]["substitute_stack"].append(("substitute", watch))


def _scan_length(control_flow: SiteMessage) -> int | None:
    """Return the length of a `scan`, or `None` for a `cond`."""
    if "history" not in control_flow["kwargs"]:
        return None
    _, _, scanned, length, _ = control_flow["args"]
    return int(np.shape(jax.tree.leaves(scanned)[0])[0] if length is None else length)


def _site_shape(site: SiteMessage) -> Sizes | None:
    """Return the shape that the model itself would give the site's value."""
    if site["type"] == "sample":
        shape = getattr(site["fn"], "shape", None)
        return tuple(shape(site["kwargs"].get("sample_shape", ()))) if callable(shape) else None
    own = site["value"] if site["type"] == "deterministic" else next(iter(site["args"]), None)
    return getattr(own, "shape", None)


def _only_broadcasts(
    model: Model,
    call: Arguments,
    values: Mapping[str, PyTree],
    name: str,
    shape: tuple[int, ...],
    may_index: bool,
) -> bool:
    """Return whether the model treats the value of `name` as if it were broadcast to `shape`.

    The model is traced with the value as it is, and again with the value broadcast. An operation
    along an axis has different lengths in the two traces only if it met the size of 1.
    """

    def uses(value: jax.ShapeDtypeStruct) -> collections.Counter[_AxisUse]:
        def results(value: jax.Array) -> list[PyTree]:
            given = handlers.substitute(handlers.seed(model, 0), {**values, name: value})
            with handlers.block(), unchunked():
                sites = trace_model(given, call).values()
            return [
                log_prob_of(site) if site.get("is_observed") else site["value"]
                for site in sites
                if site["type"] in ("sample", "deterministic")
            ]

        return collections.Counter(_axis_uses(Traced.of(results, value).jaxpr))

    given, dtype = np.shape(values[name]), jnp.result_type(values[name])
    rank = max(len(given), len(shape))
    padded = ((1,) * (rank - len(sizes)) + sizes for sizes in (given, shape))
    try:
        short = uses(jax.ShapeDtypeStruct(given, dtype))
        whole = uses(jax.ShapeDtypeStruct(tuple(map(max, *padded)), dtype))
    except (TypeError, ValueError):  # it cannot be traced, or works only with the size of 1
        return False
    harmless = {_INDEX} if may_index else set()
    return all(kind in harmless for kind, _ in whole - short)


def _axis_uses(jaxpr: AnyJaxpr) -> Iterator[_AxisUse]:
    for equation in jaxpr.eqns:
        yield from _equation_axis_uses(equation)
        for inner in inner_jaxprs(equation):
            yield from _axis_uses(inner)


def _equation_axis_uses(equation: JaxprEqn) -> list[_AxisUse]:
    """Return the axes along which an operation indexes, joins or accumulates."""
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return [(name, params["length"])]
    if not equation.invars or not equation.outvars:
        return []
    before, after = (getattr(x[0].aval, "shape", ()) for x in (equation.invars, equation.outvars))
    if name in ("slice", "dynamic_slice"):
        cut = (pair for pair in zip(before, after, strict=True) if pair[0] != pair[1])
        return [(_INDEX if left == 1 else name, length) for length, left in cut]
    if name in ("concatenate", "pad", "conv_general_dilated"):
        return [(name, new) for old, new in zip(before, after, strict=True) if old != new]
    if name == "gather" or name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        clamps = name == "gather" and params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP
        return [(_INDEX if clamps else name, before[axis]) for axis in axes]
    if name in ("reduce_sum", "reduce_prod"):
        axes = params["axes"]
    elif name.startswith("cum"):
        axes = [params["axis"]]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name == "fft":
        axes = range(-len(params["fft_lengths"]), 0)
    else:
        axes = ()
    return [(name, before[axis]) for axis in axes]
