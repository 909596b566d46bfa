"""The posterior draws that a user hands over."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from .._arrays.origin import Origin, origin_of
from .._runtime.devices import uses_x64
from .._runtime.options import Options, layered
from .._runtime.types import PyTree
from .._tracing import float64
from .function import DrawFunction, Row
from .rows import Rows, Window


@runtime_checkable
class HasSamples(Protocol):
    """An `MCMC` or a `Run`."""

    def get_samples(self, group_by_chain: bool = ...) -> Any: ...


def draws_of(samples: Any, group_by_chain: bool) -> Any:
    """The draws of an `MCMC` or a `Run`. Anything else is taken to be draws already.

    Ours come with nothing loaded, and with the budget that they were opened under.
    """
    if isinstance(samples, HasSamples):
        with layered(Options(lazy=True)):  # stock's method has no such argument
            return samples.get_samples(group_by_chain=group_by_chain)
    return samples


def as_dict(samples: Any, group_by_chain: bool) -> Any:
    """The draws of a `Run` or an `MCMC`, or a dict of draws as it is."""
    samples = draws_of(samples, group_by_chain)
    if not isinstance(samples, Mapping):
        raise TypeError(
            f"The draws must be a dict of arrays by site, a Run or an MCMC, not "
            f"{type(samples).__name__}. For a store, pass open_run(path)."
        )
    return samples


@dataclasses.dataclass(frozen=True)
class Samples:
    """A dict of draws with their batch axes."""

    arrays: Mapping[str, Any]
    batch_shape: tuple[int, ...]
    origin: Origin | None
    windows: Mapping[str, Window] = dataclasses.field(default_factory=dict)
    """For the sites of which only a part is read."""

    @classmethod
    def of(
        cls, arrays: Any, batch_ndims: int, batch_shape: tuple[int, ...] | None = None
    ) -> "Samples":
        """Check that the sites agree. `batch_shape` is for when there is none."""
        shapes = {name: np.shape(draws)[:batch_ndims] for name, draws in arrays.items()}
        first = next(iter(shapes), None)
        for name, shape in shapes.items():
            if shape != shapes[first] or len(shape) < batch_ndims:  # type: ignore[index]
                raise ValueError(
                    f"Batch shapes at site {name} and {first} should be the same {batch_ndims} "
                    f"axes, but are {shape} and {shapes[first]}. Give every site the same number "  # type: ignore[index]
                    "of draws. Draws grouped by chain have two batch axes, and others one."
                )
        found = shapes[first] if first is not None else batch_shape or (1,) * batch_ndims
        if 0 in found:
            raise ValueError(f"There are no draws: the batch shape is {found}. Sample first.")
        return cls(arrays, found, origin_of(arrays.values()))

    @property
    def count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one draw of each site, as it is read."""
        shapes = {
            name: list(np.shape(x)[len(self.batch_shape) :]) for name, x in self.arrays.items()
        }
        for name, (axis, part) in self.windows.items():
            shapes[name][axis] = part.stop - part.start
        return {name: tuple(shape) for name, shape in shapes.items()}

    @property
    def origins(self) -> dict[str, Origin]:
        """By site, where it is known. A dict may mix the results of several calls."""
        return {name: found for name, x in self.arrays.items() if (found := origin_of([x]))}

    @property
    def sampled(self) -> list[str]:
        """The sites that are known to be as a sampler made them."""
        return [name for name, origin in self.origins.items() if origin.latents]

    @property
    def num_chains(self) -> int:
        """The chains to store results in: the run's, even if its draws came flattened."""
        if len(self.batch_shape) == 2:
            return self.batch_shape[0]
        origin = self.origin
        is_whole = origin is not None and origin.num_chains * origin.num_draws == self.count
        return origin.num_chains if origin is not None and is_whole else 1

    def rows(self) -> dict[str, Rows]:
        """Each site as an input of a `DrawFunction`."""
        ndims = len(self.batch_shape)
        sites = self.arrays.items()
        return {input_name(name): Rows(x, ndims, self.windows.get(name)) for name, x in sites}

    def of_row(self, row: Row) -> dict[str, Any]:
        """One draw by site, out of a row of a function's inputs."""
        return {name: row[input_name(name)] for name in self.arrays}

    def trace(
        self, function: Callable[[dict[str, Any]], PyTree], in_float64: bool = False
    ) -> DrawFunction:
        """Trace a function of one of these draws. Its results have their usual dtypes."""
        shapes = {name: rows.row for name, rows in self.rows().items()}
        if not in_float64 or uses_x64():
            return DrawFunction.of(lambda row: function(self.of_row(row)), shapes)

        def wide(row: Row) -> PyTree:
            result = function(float64.widened(self.of_row(row)))
            return float64.narrowed(jax.tree.map(jax.numpy.asarray, result))

        with float64.x64_if(True):
            return dataclasses.replace(DrawFunction.of(wide, shapes), in_float64=True)


def input_name(site: object) -> str:
    return f"the draws of {site!r}"
