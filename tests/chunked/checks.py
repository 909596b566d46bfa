"""Comparing a chunked model with the whole one."""

import functools
import zlib

import jax
import numpy as np
from numpyro import handlers
from numpyro.contrib import funsor
from numpyro.distributions import biject_to
from numpyro.infer.util import potential_energy


def some_point(model, *args):
    """A random value, unconstrained, for each continuous latent and each param."""
    shapes = {}

    def look():
        for name, site in handlers.trace(handlers.seed(model, 0)).get_trace(*args).items():
            if site["type"] == "param" and "$" not in name:
                shapes[name] = jax.tree.map(np.shape, site["value"])
            elif site["type"] != "sample" or site["is_observed"]:
                continue
            elif not (support := site["fn"].support).is_discrete:
                shapes[name] = biject_to(support).inverse_shape(site["value"].shape)

    jax.eval_shape(look)
    rng = np.random.default_rng(zlib.crc32(repr(shapes).encode()))
    is_shape = lambda x: isinstance(x, tuple)  # noqa: E731
    return jax.tree.map(lambda shape: rng.uniform(-1, 1, shape), shapes, is_leaf=is_shape)


def potential(model, *args, enumerate=False):
    """The function that NUTS differentiates."""
    model = funsor.enum(model, -2) if enumerate else model
    return functools.partial(potential_energy, handlers.seed(model, 0), args, {}, enum=enumerate)


def value_and_gradient(model, point, *args, enumerate=False):
    return jax.jit(jax.value_and_grad(potential(model, *args, enumerate=enumerate)))(point)


def assert_close(ours, theirs, tolerance=1e-10):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        assert np.shape(a) == np.shape(b) and np.isfinite(b).all(), path
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=jax.tree_util.keystr(path))


def assert_same_density(ours, whole, *args, given=None, enumerate=False, tolerance=1e-10):
    """:param given: the arguments of `ours`, where they are in another form."""
    point = some_point(whole, *args)
    assert_close(
        value_and_gradient(ours, point, *(given or args), enumerate=enumerate),
        value_and_gradient(whole, point, *args, enumerate=enumerate),
        tolerance,
    )
