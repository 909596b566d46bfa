"""Models and checks that several test modules share."""

import hashlib
import pickletools
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.mcmc import MCMCKernel

from numpyro_lowmem import LowMemMCMC, _pickles

KEY = jax.random.key(7)
X = np.linspace(-1, 1, 12, dtype=np.float32)
Y = (0.5 + 2 * X + np.sin(np.arange(12))).astype(np.float32)


def regression(x=X, y=Y):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([2]).to_event())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("rows", len(x)):
        mu = numpyro.deterministic("mu", beta[0] + beta[1] * x)
        numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


WalkState = namedtuple("WalkState", ["i", "z", "rng_key", "diverging"])


class Walk(MCMCKernel):
    """A user's own kernel that compiles in a moment: an AR(1) chain on any pytree of floats."""

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(self, scale=1.0):
        self.scale = scale

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return WalkState(0, init_params, rng_key, False)

    def sample(self, state, model_args, model_kwargs):
        key, *keys = jax.random.split(state.rng_key, 1 + len(jax.tree.leaves(state.z)))
        keys = jax.tree.unflatten(jax.tree.structure(state.z), keys)
        z = jax.tree.map(
            lambda x, k: 0.5 * x + self.scale * jax.random.normal(k, x.shape), state.z, keys
        )
        return WalkState(state.i + 1, z, key, state.i % 10 == 0)


def walk(cls=LowMemMCMC, *, size=3, kernel=None, run=True, extra_fields=(), **settings):
    """A quick run with the sites "a", of `size` elements, and "b"."""
    settings = {"num_warmup": 10, "num_samples": 40, "num_chains": 2, **settings}
    settings = {"chain_method": "sequential", "progress_bar": False, **settings}
    mcmc = cls(kernel or Walk(), **settings)
    if run:
        mcmc.run(KEY, init_params=walk_start(mcmc.num_chains, size), extra_fields=extra_fields)
    return mcmc


def walk_start(chains=2, size=3):
    front = (chains,) if chains > 1 else ()
    return {"a": jnp.zeros((*front, size)), "b": jnp.ones(front)}


def assert_identical(ours, theirs):
    """The same structure, dtypes and bits."""
    ours, theirs = (
        jax.tree.map(as_numpy, tree, is_leaf=lambda x: hasattr(x, "shape"))
        for tree in (ours, theirs)
    )
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(a, b, err_msg=jax.tree_util.keystr(path), strict=True)


def as_numpy(x):
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return np.asarray(x)


def assert_same_run(ours, theirs):
    assert_identical(ours.get_samples(True), theirs.get_samples(True))
    assert_identical(ours.get_extra_fields(True), theirs.get_extra_fields(True))


def aligned(values):
    """A copy on a 64-byte boundary, which JAX uses where it is."""
    raw = np.zeros(values.size + 16, values.dtype)
    buffer = raw[-raw.ctypes.data % 64 // raw.itemsize :][: values.size]
    buffer[:] = values
    return buffer


def snapshot(path):
    """A hash of every file under `path`."""
    files = (file for file in sorted(path.rglob("*")) if file.is_file())
    return {str(f.relative_to(path)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def stop_after(calls):
    """A callback that stops the run on its `calls`-th call."""
    seen = []
    return lambda progress: seen.append(progress) or len(seen) == calls


def assert_names_lasting_modules(pickled):
    """Of this package's modules, a pickle may name only those that every release will keep."""
    texts = {value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)}
    lasting = {"numpyro_lowmem", *(f"numpyro_lowmem.{name}" for name in _pickles._MODULES)}
    assert {text for text in texts if text.startswith("numpyro_lowmem")} <= lasting
