"""Naming an element of a site by its coordinates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._runtime.messages import suggest

_LONGEST = 120


class Naming:
    """The axes of each site, and the labels along them."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        plates: Mapping[str, Sequence[str | None]],
        dims: Mapping[str, Sequence[str]],
        coords: Mapping[str, Any],
    ) -> None:
        """`dims` and `coords` are the user's, and are checked against the sites' `shapes`."""
        for name, axes in dims.items():
            if name not in shapes:
                raise ValueError(f"dims names {name!r}, which is no site. {suggest(name, shapes)}")
            if isinstance(axes, str) or len(axes) > len(shapes[name]):
                raise ValueError(
                    f"dims gives {name!r} the axes {axes!r}, but it has shape {shapes[name]}. "
                    "Give a list with at most one name for each axis."
                )
        self._plates = {**plates, **dims}
        # A pandas Series would be indexed by its labels.
        self._coords = {dim: x.array if hasattr(x, "iloc") else x for dim, x in coords.items()}
        sizes = {
            pair
            for name, shape in shapes.items()
            for pair in zip(self.axes(name, shape), shape, strict=True)
        }
        for dim, labels in coords.items():
            if not (fitting := {size for axis, size in sizes if axis == dim}):
                hint = suggest(str(dim), sorted({axis for axis, _ in sizes}))
                raise ValueError(f"coords names {dim!r}, which is no dimension. {hint}")
            if isinstance(labels, Mapping | str) or not hasattr(labels, "__getitem__"):
                raise TypeError(f"coords must give {dim!r} a list or an array of labels.")
            if len(labels) not in fitting:
                raise ValueError(
                    f"coords gives {dim!r} {len(labels)} values, but it has {max(fitting)}."
                )

    def axes(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """As `to_datatree` names them."""
        plates = dict(enumerate(self._plates.get(name, ())))
        return [plates.get(axis) or f"{name}_dim_{axis}" for axis in range(len(shape))]

    def element(self, name: Any, shape: tuple[int, ...], position: int) -> str:
        """As in "mu", "beta[3,1]" and "effect[Cornwall]"."""
        labels = [label for _, _, label in self._along(str(name), shape, position)]
        return f"{short(name)}[{','.join(labels)}]" if shape else short(name)

    def place(self, name: Any, shape: tuple[int, ...], position: int) -> str:
        """As in "area Cornwall (index 12)"."""
        return ", ".join(
            f"{short(axis)} = {label}" + f" (index {index})" * (label != str(index))
            for axis, index, label in self._along(str(name), shape, position)
        )

    def _along(
        self, name: str, shape: tuple[int, ...], position: int
    ) -> list[tuple[str, int, str]]:
        found = []
        indices = map(int, np.unravel_index(position, shape)) if shape else ()
        for axis, index, size in zip(self.axes(name, shape), indices, shape, strict=True):
            labels = self._coords.get(axis, ())
            label = labels[index] if len(labels) == size else index
            found.append((axis, index, short(getattr(label, "values", label))))
        return found


def short(name: Any) -> str:
    """A name, without its middle if it is too long for a page."""
    text = str(name)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 21]}…{text[-20:]}"
