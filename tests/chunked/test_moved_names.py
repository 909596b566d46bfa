"""A name that JAX has moved stops only the chunking that needs it."""

import subprocess
import sys

import pytest

SCRIPT = """
import importlib, sys, types
import equinox, jax, numpy as np, numpyro, optax, pytest
import numpyro.distributions as dist

for module, name in (
    ("jax.experimental.buffer_callback", "buffer_callback"),
    ("jax.interpreters.batching", "fancy_primitive_batchers"),
):
    kept = {key: x for key, x in vars(importlib.import_module(module)).items() if key != name}
    sys.modules[module] = types.ModuleType(module)
    vars(sys.modules[module]).update(kept)
    parent, _, child = module.rpartition(".")
    setattr(sys.modules[parent], child, sys.modules[module])

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, chunked

def model(y):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.deterministic("error", y - mean)
    numpyro.sample("y", dist.Normal(mean), obs=y)

mcmc = LowMemMCMC(numpyro.infer.NUTS(model), num_warmup=2, num_samples=3, progress_bar=False)
mcmc.run(jax.random.key(0), np.ones(8))
assert mcmc.get_samples()["mean"].shape == (3,)

with pytest.raises(ImportError, match="fancy_primitive_batchers.*JAX"):
    numpyro.infer.util.log_density(chunked(model, size=2), (np.ones(8),), {}, {"mean": 0.0})
on_disk = np.memmap(sys.argv[1], np.float32, "w+", shape=8)
with pytest.raises(ImportError, match="buffer_callback.*JAX"):
    numpyro.infer.util.log_density(chunked(model), (on_disk,), {}, {"mean": 0.0})
"""


@pytest.mark.full
def test_an_unchunked_model_runs_without_the_names_that_chunking_needs(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "y"], check=True)
