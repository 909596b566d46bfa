"""What a traced first call keeps is found, computed and put in its place."""

import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, SVI, Trace_ELBO, autoguide

from numpyro_lowmem._tracing.leaks import call_compiled, leaked_tracers

Pair = collections.namedtuple("Pair", "first second")
KEPT = None


def in_container(container, wrap=lambda x: x, unwrap=lambda x: x):
    def get(make):
        if container[0] is None:
            container[0] = wrap(make())
        return unwrap(container[0])

    return get


def in_attribute(owner):
    def get(make):
        if not hasattr(owner, "kept"):
            owner.kept = make()
        return owner.kept

    return get


def in_global():
    def get(make):
        global KEPT
        KEPT = make() if KEPT is None else KEPT
        return KEPT

    globals()["KEPT"] = None
    return get


def in_module():
    outer = types.ModuleType("outer")
    outer.inner = types.ModuleType("outer.inner")
    source = "def get(make):\n"
    source += "    if not hasattr(outer.inner, 'kept'): outer.inner.kept = make()\n"
    source += "    return outer.inner.kept"
    exec(source, space := {"__name__": "script", "outer": outer})
    return space["get"]


def in_cell():
    kept = None

    def get(make):
        nonlocal kept
        kept = make() if kept is None else kept
        return kept

    return get


def in_default():
    return lambda make, kept=[]: (kept or kept.append(make()) or kept)[0]


def in_cache(*args, maxsize=8, typed=False, **kwargs):
    offset = 0

    @functools.lru_cache(maxsize, typed)
    def cached(make, *args, **kwargs):
        return make(), offset

    cached(int)
    return lambda make: cached(make, *args, **kwargs)[0]


class Slotted:
    __slots__ = ("kept",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    kept: object


MEMOS = {
    "dict": lambda: in_container({0: None}),
    "ordered dict": lambda: in_container(collections.OrderedDict({0: None})),
    "list": lambda: in_container([None]),
    "long list": lambda: in_container([None] * 100_000),
    "records": lambda: in_container(
        [None] + [{"a": 1}] * 2000, lambda x: {"a": x}, lambda x: x["a"]
    ),
    "deque": lambda: in_container(collections.deque([None])),
    "tuples": lambda: in_container([None], lambda x: (Pair(x, x),), lambda x: x[0].second),
    "partial": lambda: in_container([None], lambda x: functools.partial(abs, x), lambda f: f()),
    "method": lambda: in_container([None], lambda x: Pair(x, 0)._asdict, lambda f: f()["first"]),
    "frozen": lambda: in_container([None], Frozen, lambda x: x.kept),
    "distribution": lambda: in_container([None], dist.Delta, lambda x: x.v),
    "namespace": lambda: in_attribute(types.SimpleNamespace()),
    "slot": lambda: in_attribute(Slotted()),
    "class": lambda: in_attribute(type("Owner", (), {})),
    "function": lambda: in_attribute(lambda: None),
    "global": in_global,
    "module": in_module,
    "cell": in_cell,
    "default": in_default,
    "cache": lambda: in_cache(maxsize=None),
    "lru_cache": in_cache,
    "lru_cache with keywords": lambda: in_cache(1, a=2, b=3),
    "typed lru_cache": lambda: in_cache(1, typed=True),
    "typed lru_cache with keywords": lambda: in_cache(1, typed=True, a=2),
}


@pytest.mark.parametrize("memo", MEMOS)
def test_a_memoised_array_is_filled_in_and_not_made_again(memo):
    get, calls = MEMOS[memo](), []

    def make():
        calls.append(None)
        return jnp.arange(3.0) + len(calls)

    np.testing.assert_array_equal(call_compiled(lambda: get(make), get), [1, 2, 3])
    np.testing.assert_array_equal(get(make), [1, 2, 3])
    assert len(calls) == 1


def test_the_tracers_of_other_traces_are_left_alone():
    kept = []
    jax.make_jaxpr(kept.append)(1.0)
    jax.vmap(kept.append)(jnp.ones(2))
    assert call_compiled(lambda: len(leaked_tracers(kept))) == 0


def model(y):
    # A traced `init` sorts the latents of a flat guide by name, and an eager one does not.
    scale = numpyro.sample("scale", dist.Uniform(0.0, jnp.max(y)))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("shift", dist.Normal()), scale), obs=y)


@pytest.mark.parametrize("kind", ["AutoNormal", "AutoDelta", "AutoMultivariateNormal"])
def test_a_guide_that_was_set_up_in_a_trace_steps_as_one_that_was_set_up_eagerly(kind):
    y, key = np.arange(4.0), jax.random.key(0)
    ours, stock = (
        SVI(model, getattr(autoguide, kind)(model), numpyro.optim.Adam(0.1), Trace_ELBO())
        for _ in range(2)
    )
    state = call_compiled(lambda: ours.init(key, y), ours)
    expected = jax.jit(stock.update)(stock.init(key, y), y)[1]
    np.testing.assert_allclose(jax.jit(ours.update)(state, y)[1], expected, rtol=1e-5)


def test_a_kernel_that_was_initialised_in_a_trace_constrains_its_draws():
    y, kernel = np.arange(4.0), NUTS(model)
    state = call_compiled(lambda: kernel.init(jax.random.key(0), 5, None, (y,), {}), kernel)
    scale = kernel.postprocess_fn((y,), {})(state.z)["scale"]
    np.testing.assert_allclose(scale, 3 * jax.nn.sigmoid(state.z["scale"]), rtol=1e-5)
