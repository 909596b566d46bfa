"""`Run.map`: applying the user's function of one draw to all the draws of a run."""

import contextlib
from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np

from .._collect.collect_fields import CollectFields, name_leaves, parse_rules, select_fields
from .._fingerprint.compare import describe_closed_over
from .._fingerprint.numeric import SCALES
from .._fingerprint.spec import Results, RunSpec, UserFunction
from .._job.job import Job
from .._map.function import DrawFunction, Samples, describe_draws, input_name
from .._map.map_draws import map_into, output_for
from .._map.mapper import Mapper
from .._runtime.types import Arguments, Device, PyTree
from .._store.target import Target
from .._tracing.compile import ProgramCache
from .posterior import Posterior, RunFacts
from .save import refuse_own_store

DrawMap = Callable[[dict[str, jax.Array]], Mapping[str, PyTree]]


def map_run(
    posterior: Posterior, function: DrawMap, collect_fields: CollectFields, target: Target
) -> Posterior:
    """Compute `function` of each draw, and return the results with the same chains and draws."""
    rules, arrays = parse_rules(collect_fields), posterior.lazy_samples()
    if not isinstance(arrays, Mapping) or not all(hasattr(x, "shape") for x in arrays.values()):
        raise TypeError("map needs a run whose draws are a dict of arrays by site.")
    refuse_own_store(posterior.as_view()[0], target)
    batch_shape = posterior.num_chains, posterior.draws.count
    samples, budget = Samples.of(arrays, 2, batch_shape), posterior.draws.budget.in_force()
    # Without x64, JAX would narrow the draws of a run that had it.
    is_wide = any(x.dtype in (np.float64, np.int64, np.complex128) for x in arrays.values())
    with (
        jax.enable_x64(True) if is_wide else contextlib.nullcontext(),
        Job(target=target, memory_budget=budget) as job,
    ):
        _ = job.stored  # a path that is taken is refused before any work
        try:
            traced = _trace(function, samples)
        except KeyError as error:
            posterior.require_draws_of(error.args)
            raise
        selection = select_fields(traced.shapes, name_leaves(traced.shapes, "posterior"), rules)
        kept = traced.only(selection.kept)
        output = output_for(job, samples, selection)
        rows = samples.rows()
        mapper = Mapper(kept, rows, budget=budget, cache=ProgramCache(), device=job.device)
        facts = _result_facts(posterior, [field.name for field in selection.schema.drawn.values()])
        sink = job.open(output, lambda: _run_spec(function, kept, samples, facts, job.device))
        map_into(job, mapper, "mapping")
        return Posterior(sink.draws(budget), facts)


def _result_facts(mapped: Posterior, results: Collection[str]) -> RunFacts:
    """Return the results' facts. Other latents are absent, so that no prediction redraws them."""
    absent = dict.fromkeys(mapped.facts.latents or mapped.lazy_samples(), "map")
    absent |= mapped.facts.absent_latents
    return RunFacts(
        absent={str(name): why for name, why in absent.items() if name not in results},
        data=mapped.origin.data,
        categories=mapped.facts.categories,
        kernels=mapped.facts.kernels,
        model_digest=mapped.facts.model_digest,
        numpyro_version=mapped.facts.numpyro_version,
        inherited_divergences=mapped.all_divergences(),
    )


def _trace(function: DrawMap, samples: Samples) -> DrawFunction:
    def checked(draw: dict[str, jax.Array]) -> PyTree:
        result = function(draw)
        if not isinstance(result, Mapping) or not result:
            found = "an empty one" if isinstance(result, Mapping) else "something else"
            raise TypeError(
                f"map's function must return a dict of arrays by name, and it returned {found}. "
                'For one result, write lambda draw: {"total": draw["x"].sum()}.'
            )
        return dict(result)

    try:
        return samples.trace(checked)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "map compiles its function, so write it with jax.numpy in place of NumPy, and with "
            "jnp.where in place of an `if` on a draw."
        ) from error


def _run_spec(
    function: DrawMap, kept: DrawFunction, samples: Samples, facts: RunFacts, device: Device | None
) -> RunSpec:
    """Describe the call for its fingerprint, by which a store is resumed."""
    rows = samples.rows()
    read = [name for name in samples.arrays if input_name(name) in kept.inputs]

    def point(number: int) -> dict[str, PyTree]:
        row = number * samples.count // len(SCALES)
        return {repr(name): rows[input_name(name)].read(row, 1, 1, 0)[0] for name in read}

    def compute(point: dict[str, PyTree], _: PyTree) -> Results:
        (stage,), (names,) = kept.stages, kept.reads
        inputs = {input_name(name): point[repr(name)] for name in read}
        return Results({"the results": stage([inputs[name] for name in names])}, {})

    return RunSpec(
        kind="map",
        device=device,
        settings={
            label: describe_draws(samples.arrays[name], rows[label].source, samples.count)
            for name in read
            for label in [input_name(name)]
        },
        call=Arguments((), {}),
        data=describe_closed_over(function),
        functions=[
            UserFunction(name="the function", compute=compute, point=point, source=function)
        ],
        steps={"the function": kept.stages[0]},
        info={"facts": vars(facts)},
    )
