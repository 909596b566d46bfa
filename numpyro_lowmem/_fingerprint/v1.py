"""The fingerprints of release 0.1.0, which are needed to resume the stores that it wrote.

Their keys, labels and arithmetic are stored data, and must never change. They count a program's
operations without seeing its dataflow, so a store gets a current fingerprint once it is resumed.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from .. import _patches
from .._runtime.types import Arguments, Array, Json, Model, ModelTrace, PyTree, SiteMessage
from .._tracing.hashing import UNORDERED, array_digest, closure_digests, data_digests, differences
from .._tracing.jaxpr import AnyJaxpr, JaxprStats, Traced
from .._tracing.model_trace import fixed_point, trace_at_fixed_point
from .environment import is_cpu
from .spec import Comparison

# Operations that only move values. Their number varies with weak types and the order of sets.
_PLUMBING = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"}
_PLUMBING |= {"jit", "pjit", "debug_callback", "debug_print"}
# Relative to the summed magnitudes, and far above float32's rounding on any device.
_TOLERANCE = 1e-4


def is_v1(fingerprint: Json) -> bool:
    """Return whether release 0.1.0 wrote this fingerprint."""
    return "version" not in fingerprint


def operation_digests(jaxprs: Sequence[AnyJaxpr], ignored: Iterable[str] = ()) -> dict[str, str]:
    """Return hashes of the jaxprs' operation counts and of their constants."""
    stats, skipped = JaxprStats(*jaxprs), {*_PLUMBING, *ignored}
    operations = sorted(item for item in stats.operations.items() if item[0][0] not in skipped)
    constants = sorted(set(map(array_digest, stats.constants.values())))
    return {
        name: hashlib.sha256(repr(listed).encode()).hexdigest()[:16]
        for name, listed in (("operations", operations), ("constants", constants))
    }


def program_digests(functions: Sequence[Traced]) -> dict[str, str]:
    """Return the `program` entry of a prediction or a fit."""
    data = sorted(array_digest(value) for traced in functions for value in traced.constants)
    return {**operation_digests([traced.jaxpr for traced in functions]), "data": array_digest(data)}


def model_identity(model: Model, call: Arguments) -> Json:
    """Return the `model` entry of a run whose kernel has a model."""
    probe: Json = {"sites": {}, "numbers": {}}
    with contextlib.suppress(Exception):  # a model need not work at our point
        probe = _probe_trace(trace_at_fixed_point(model, call))
    return {**probe, "closed_over": closure_digests(model), "data": data_digests(call)}


def potential_identity(potential: Callable[[PyTree], jax.Array] | None, position: PyTree) -> Json:
    """Return the `model` entry of a run whose kernel has only a potential."""
    numbers = {}
    if potential is not None:
        with contextlib.suppress(Exception):  # a model need not work at our point
            numbers["the potential"] = _weighted_sums(potential(fixed_point(position)))
    return {"sites": {}, "numbers": numbers, "closed_over": closure_digests(potential), "data": []}


def compare_v1(was: Json, now: Json) -> Comparison:
    """Compare two of these fingerprints. Only those of MCMC have a kernel and a model."""
    before, here = was["environment"], now["environment"]
    comparison = Comparison(drift=differences(before, here))
    faults = comparison.faults
    # Sets among the arguments were hashed in the order of their process.
    unordered = {name for name, text in now["settings"].items() if str(text).endswith(UNORDERED)}
    old, new = ({k: v for k, v in x["settings"].items() if k not in unordered} for x in (was, now))
    faults += differences(old, new)
    other_numpyro = before["numpyro"] != here["numpyro"]
    faults += differences(was.get("kernel", {}), now.get("kernel", {}), shared=other_numpyro)
    is_comparable = all(before[name] == here[name] for name in ("numpyro", "jax", "jaxlib"))
    is_comparable &= is_cpu(before) == is_cpu(here)
    if "model" in was:
        faults += _site_differences(was["model"], now["model"])
        if not is_comparable or was["program"]["constants"] != now["program"]["constants"]:
            lines = _closed_over_differences(was["model"], now["model"])
            faults += [f"the closed-over array {line}" for line in lines]
    if not is_comparable:
        small = (
            "a small change of the model" if "model" in was else "the code, or data that it uses"
        )
        comparison.unchecked.append(f"{small}, as release 0.1.0 stored too little for that")
        return comparison
    if not faults and was["program"] != now["program"]:
        faults.append(
            "the traced program differs: the code of the model, the kernel, the guide, the "
            "optimiser, the loss or postprocess_fn has changed, or data or a constant that it uses"
        )
    elif not faults and not comparison.drift and was.get("start") != now.get("start"):
        faults.append("the initial state differs")
    comparison.unchecked.append("swapped operands and indices, which release 0.1.0 did not store")
    return comparison


def model_differences(was: Json, model: Model, call: Arguments) -> list[str]:
    """Return how a model and its data differ from the `model` entry of a stored run."""
    now = model_identity(model, call)
    faults = _site_differences(was, now) + _closed_over_differences(was, now)
    if was["data"] != now["data"]:
        faults.append("the arrays in model_args and model_kwargs differ")
    return faults


def _closed_over_differences(was: Json, now: Json) -> list[str]:
    ordered = {k: v for k, v in now["closed_over"].items() if not v.endswith(UNORDERED)}
    return differences(was["closed_over"], ordered, shared=True)


def _site_differences(was: Json, now: Json) -> list[str]:
    moved = [
        f"{name} differs, so the model or its data has changed"
        for name, (total, size) in was["numbers"].items()
        if name in now["numbers"]
        and abs(total - now["numbers"][name][0])
        > _TOLERANCE * max(size, now["numbers"][name][1], 1)
    ]
    return differences(was["sites"], now["sites"]) + moved


def _probe_trace(trace: ModelTrace) -> Json:
    """Return each site's shape and data, and a digest of its log density or value."""
    sites, numbers = {}, {}
    subsampled = any(site["type"] == "plate" and site["args"][1] for site in trace.values())
    with _patches.ignoring_warnings():
        for name, site in trace.items():
            if site["type"] == "deterministic":
                numbers[f"the value of {name!r}"] = _weighted_sums(site["value"])
            elif site["type"] == "sample":
                kind = "observed" if site["is_observed"] else "latent"
                sites[f"site {name!r}"] = f"{kind}{list(np.shape(site['value']))}"
                numbers[f"the log density of {name!r}"] = _weighted_sums(_log_density(site))
                # Floats may have been computed, and so rounded, inside the model.
                exact = np.asarray(site["value"]).dtype.kind in "biu"
                if site["is_observed"] and exact and not subsampled:
                    sites[f"the data at {name!r}"] = array_digest(site["value"])
    return {"sites": sites, "numbers": numbers}


def _weighted_sums(tree: PyTree) -> list[float]:
    """Return a weighted sum of the finite values, and one of their magnitudes."""
    total = size = 0.0
    for leaf in jax.tree.leaves(tree):
        values = np.asarray(leaf).real.astype(np.float64).ravel()
        values *= np.linspace(1, 2, values.size)
        finite = values[np.isfinite(values)]
        total, size = total + finite.sum(), size + np.abs(finite).sum()
    return [float(total), float(size)]


def _log_density(site: SiteMessage) -> Array:
    density = site["fn"].log_prob(site["value"])
    return density if site["scale"] is None else np.asarray(density) * np.asarray(site["scale"])
