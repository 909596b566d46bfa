"""What a call changes in JAX, NumPyro and Python is its own thread's, and ends with the call."""

import subprocess
import sys
import threading
import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.extend.core import primitives
from numpyro.infer import NUTS, autoguide

from numpyro_lowmem import LowMemMCMC, _patches, chunked
from numpyro_lowmem._tracing.eager import uncached_conversions
from tests.support import KEY, X, Y, regression


def patchable():
    return (
        dist.Distribution.validate_args,
        autoguide.initialize_model,
        autoguide.AutoNormal.__call__,
        jax._src.dtypes.canonicalize_value,
        jax._src.lax.lax.canonicalize_precision,
        *(getattr(primitives, name).impl for name in _patches.CONTROL_FLOW),
        *warnings.filters,
    )


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_leaves_the_libraries_as_it_found_them(fails):
    def callback(_):
        during.append(patchable())
        if fails:
            raise KeyError

    before, during = patchable(), []
    kernel = NUTS(chunked(regression, size=4), max_tree_depth=2)
    mcmc = LowMemMCMC(kernel, num_warmup=2, num_samples=2, callback=callback, progress_bar=False)
    try:
        mcmc.run(KEY, X, Y)
    except KeyError:
        assert fails
    assert patchable() == before != during[0]


def test_each_hook_finds_its_function():
    hooks = [x for x in vars(_patches).values() if isinstance(x, _patches.Hook)]
    assert all(hook.exists() for hook in (*hooks, *_patches.CONTROL_FLOW.values()))


def test_a_change_in_place_to_a_wide_array_is_seen():
    data = np.zeros(3)
    held = jax.make_jaxpr(lambda x: x + data)(1.0)  # it keeps JAX's conversion alive
    data += 1
    with uncached_conversions():
        assert jax.jit(lambda x: x + data)(1.0).tolist() == [2, 2, 2]
    del held


@pytest.mark.full
def test_importing_and_a_first_run_change_nothing():
    code = f"""
import jax, numpy as np, numpyro, numpyro.distributions as dist, optax, sys

def functions():
    modules = [m for n, m in sys.modules.items() if n.partition(".")[0] in ("jax", "numpyro")]
    owners = [*modules, dist.Distribution, numpyro.plate]
    owners += [getattr(primitives, name) for name in {list(_patches.CONTROL_FLOW)}]
    return {{(id(x), k): v for x in owners for k, v in vars(x).items() if callable(v)}}

from jax.extend.core import primitives
before = functions()
from numpyro_lowmem.infer import MCMC, NUTS

def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)

MCMC(NUTS(model), num_warmup=2, num_samples=2).run(jax.random.key(0), np.zeros(6000))
after = functions()
changed = [key[1] for key, value in before.items() if after.get(key) is not value]
assert not changed, changed
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_wrapper_acts_only_in_its_own_thread():
    def refuses_a_negative_scale():
        try:
            dist.Normal(0, np.float32(-1), validate_args=True)
        except ValueError:
            return True
        return False

    with _patches.VALIDATION.wrapped(lambda _: lambda *args, **kwargs: None):
        assert not refuses_a_negative_scale()
        assert in_another_thread(refuses_a_negative_scale)
    assert refuses_a_negative_scale()


def test_calls_may_end_in_any_order():
    def hold():
        with _patches.VALIDATION.wrapped(lambda usual: usual):
            entered.set()
            may_leave.wait()

    before, entered, may_leave = patchable(), threading.Event(), threading.Event()
    with _patches.VALIDATION.wrapped(lambda usual: usual):
        (thread := threading.Thread(target=hold)).start()
        entered.wait()
    is_kept = patchable() != before
    may_leave.set()
    thread.join()
    assert is_kept and patchable() == before


def test_warnings_are_ignored_only_in_the_thread_that_asks():
    with pytest.warns(UserWarning) as caught, _patches.ignoring_warnings():
        warnings.warn("ours", stacklevel=1)
        in_another_thread(lambda: warnings.warn("theirs", stacklevel=1))
    assert [str(warning.message) for warning in caught] == ["theirs"]
