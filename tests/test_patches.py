"""What a call changes in JAX, NumPyro and Python is its own thread's, and ends with the call."""

import threading
import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.extend.core import primitives
from numpyro.infer import NUTS, autoguide

from numpyro_lowmem import LowMemMCMC, _patches, chunked
from tests.support import KEY, X, Y, regression


def patchable():
    return (
        dist.Distribution.validate_args,
        autoguide.initialize_model,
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
