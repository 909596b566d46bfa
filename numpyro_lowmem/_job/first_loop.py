"""Whether the loop over chunks is still the one that is in the fingerprints of release 0.2.0.

While it is, such a store is compared exactly. Once it is not, the sites that are computed in the
loop are compared by their numbers. A trace tells, so nobody has to remember to say so.
"""

import hashlib
import mmap

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from .. import _upstream
from .._chunked.model import chunked
from .._chunked.sizing import keeping
from .._runtime.precision import highest_products
from .._runtime.types import Arguments, PyTree
from .._tracing.dataflow import dataflow
from .._tracing.traced import Traced
from .sites import model_function

# What `loop_digest` gives for release 0.2.0, under JAX 0.10 and 0.12.
_RELEASED = {"66b62efd1328a815", "50f260ee88103596"}
_ROWS = 11


def is_loop_of_0_2_0() -> bool:
    return loop_digest() in _RELEASED


def loop_digest() -> str:
    """The dataflow of a small model's values, draws and gradient, on held and on streamed rows."""
    held = np.arange(_ROWS, dtype=np.float32)
    streamed = np.ndarray(held.shape, held.dtype, mmap.mmap(-1, held.nbytes))
    with jax.enable_x64(False), highest_products(), keeping(dict), _upstream.only_handlers([]):
        digests = [_digests(x) for x in (held, streamed)]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]


def _model(x: jax.Array) -> None:
    slope = numpyro.sample("slope", dist.Normal(validate_args=False))
    with numpyro.plate("rows", len(x)):
        mean = numpyro.deterministic("mean", slope * x)
        numpyro.sample("z", dist.Normal(mean, validate_args=False))


def _digests(x: np.ndarray) -> list[int]:
    function, _ = model_function(
        "the model", chunked(_model, "x", 4), Arguments((x,), {}), draws=True
    )

    def results(point: PyTree) -> PyTree:
        gradient = jax.grad(lambda point: function.compute(point, None).objective)(point)
        return function.compute(point, None), gradient

    traced = Traced.of(results, function.point(0))
    return [flow.digest for flow in dataflow(traced, ["slope", "z"])]
