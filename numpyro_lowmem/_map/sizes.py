"""Checking that the draws of each site are no smaller than the site is in the model.

JAX clamps an index that is out of bounds, so a new group would get the last fitted one's value.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from .._runtime.types import Arguments, Model
from .._tracing.sites import Site
from .broadcasting import only_broadcasts

Sizes = tuple[int, ...]

_REMEDIES = {
    "sample": (
        "Use the sizes that were fitted. To predict for new groups, pass redraw=[{name!r}], which "
        "draws all of them from their prior."
    ),
    "param": "Use the sizes that were fitted.",
    "deterministic": "Leave it out of the draws, and it is computed from the latents.",
}


class SizeCheck(Messenger):
    """Runs a model, and raises if a site is about to be given a value that is too small for it.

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
        self._stretched: dict[str, tuple[Sizes, str]] = {}
        """Each site that is given a size of 1 for a larger one: its shape, and its refusal."""
        self._values: dict[str, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self.fn is not None
        if self._is_done:
            return self.fn(*args, **kwargs)
        try:
            returned = super().__call__(*args, **kwargs)
            for name, (shape, refusal) in self._stretched.items():
                # A fit of one group says nothing of a second, however alike they are to JAX.
                call, may_index = Arguments(args, kwargs), name not in self.fitted
                if not only_broadcasts(self.fn, call, self._values, name, shape, may_index):
                    raise ValueError(refusal)
        finally:
            self._stretched, self._values = {}, {}
        self._is_done = True
        return returned

    def fed_by(self, guide: Model) -> Model:
        """Wrap a guide, so that what it draws is checked against the model."""
        return _Feeding(guide, self)

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            can_draw = self._can_draw or msg["kwargs"]["rng_key"] is not None
            watch_body(msg, functools.partial(self._check, steps=_steps(msg), can_draw=can_draw))
        elif not msg.get("_control_flow_done"):
            self._check(msg)

    def postprocess_message(self, msg: Site) -> None:
        is_drawn = msg["type"] == "sample" and msg["name"] not in self.shapes
        if msg["type"] in (*self._types, "mutable") and not is_drawn:
            self._values[msg["name"]] = msg["value"]

    def _check(self, site: Site, steps: int | None = None, can_draw: bool = True) -> None:
        name, kind = site.get("name", ""), site["type"]
        if kind not in self._types or name not in self.shapes or (own := _shape(site)) is None:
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
        self._stretched[name] = own, f"{mismatch} {cause} {remedy}"


class _Feeding(Messenger):
    def __init__(self, guide: Model, check: SizeCheck) -> None:
        super().__init__(guide)
        self._check = check

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] in ("sample", "deterministic") and hasattr(msg["value"], "shape"):
            self._check.shapes[msg["name"]] = tuple(msg["value"].shape)
            self._check.fitted.add(msg["name"])


def shapes_of(params: Mapping[str, Any]) -> dict[str, Sizes]:
    """Return the shapes of the params that are single arrays."""
    return {name: tuple(x.shape) for name, x in params.items() if hasattr(x, "shape")}


def watch_body(control_flow: Site, watch: Callable[[Site], None]) -> None:
    """Show `watch` each site in the body of a `scan` or a `cond`, before it has its draws.

    Handlers see those sites only afterwards. NumPyro does pass substitutions in, so this is one.
    """
    control_flow["kwargs"]["substitute_stack"].append(("substitute", watch))


def _steps(control_flow: Site) -> int | None:
    """The length of a `scan`, or `None` for a `cond`."""
    if "history" not in control_flow["kwargs"]:
        return None
    _, _, scanned, length, _ = control_flow["args"]
    return int(np.shape(jax.tree.leaves(scanned)[0])[0] if length is None else length)


def _shape(site: Site) -> Sizes | None:
    """The shape that the model itself would give the site's value."""
    if site["type"] == "sample":
        shape = getattr(site["fn"], "shape", None)
        return tuple(shape(site["kwargs"].get("sample_shape", ()))) if callable(shape) else None
    own = site["value"] if site["type"] == "deterministic" else next(iter(site["args"]), None)
    return getattr(own, "shape", None)
