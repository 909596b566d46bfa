"""`map_draws`: a function of one draw, over all draws, into memory or a temporary store."""

import dataclasses

import jax
import numpy as np

from .._arrays.draw_array import is_lazy
from .._collect.output import Output
from .._collect.selection import leaves_of, select
from .._job.job import Job
from .._runtime.budget import Budget
from .._runtime.types import PyTree
from .._store.reading import Draws, delivered
from .._tracing.compiling import cache_of
from .filling import fill
from .function import DrawFunction
from .mapper import Mapper
from .samples import Samples


@dataclasses.dataclass(frozen=True)
class Mapped:
    """The results of a function for every draw."""

    draws: Draws
    batch_shape: tuple[int, ...]

    def tree(self) -> PyTree:
        """The arrays, with the batch axes of the draws that they were made from."""
        if len(self.batch_shape) in (1, 2):
            return self.draws.tree(group_by_chain=len(self.batch_shape) == 2)
        return jax.tree.map(
            lambda x: delivered(np.asarray(x).reshape(self.batch_shape + x.shape[1:])),
            self.draws.tree(group_by_chain=False),
            is_leaf=is_lazy,
        )


def map_draws(
    function: DrawFunction,
    samples: Samples,
    *,
    owner: object,
    group: str,
    label: str,
    site: str | None = None,
    vectorize: bool = False,
    budget: Budget | None = None,
) -> Mapped:
    """Compute a function for each of the samples, under the options in force.

    :param owner: the compiled function is kept for as long as this lives.
    :param group: the results' group, should they go to a temporary store.
    :param label: the name of the progress bar.
    :param site: the only entry to keep of the dict that the function returns.
    """
    shapes = function.shapes if site is None else {site: function.shapes[site]}
    selection = select(shapes, leaves_of(shapes, group), ())
    kept = function.only(selection.kept) if site is None else function.only_site(site)
    with Job(memory_budget=budget) as job:
        output = Output(
            selection=selection,
            num_chains=samples.num_chains,
            num_draws=samples.count // samples.num_chains,
            target=job.target,
            budget=job.budget,
            is_scratch=True,
        )
        mapper = Mapper(
            kept,
            samples.rows(),
            budget=job.budget,
            cache=cache_of(owner),
            device=job.device,
            vectorize=vectorize,
        )
        mapper.fit(job.open(output).block_size)
        job.run(lambda: fill(job, mapper, label), progress=lambda: None)
        return Mapped(job.sink.draws(job.budget), samples.batch_shape)
