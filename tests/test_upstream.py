"""Pins for every private name in `_upstream.py`."""

import jax
import numpyro
import pytest
from numpyro.infer import HMC, MCMC

from numpyro_lowmem import _upstream
from tests.support import KEY, assert_identical, regression, walk, walk_start


def test_tracing_is_recognised():
    seen = [_upstream.is_tracing()]
    for transform in (jax.jit, jax.vmap):
        transform(lambda x: seen.append(_upstream.is_tracing()))(jax.numpy.zeros(1))
    assert seen == [False, True, True]


def test_turning_compilation_off_is_recognised():
    assert not _upstream.runs_eagerly()
    for context in (jax.disable_jit, numpyro.util.control_flow_prims_disabled):
        with context():
            assert _upstream.runs_eagerly()


def test_stocks_callers_of_run_are_told_apart(monkeypatch):
    mcmc, seen = walk(MCMC, run=False, jit_model_args=True), []
    monkeypatch.setattr(mcmc, "run", lambda *a, **k: seen.append(_upstream.take_request(mcmc)))
    mcmc.warmup(KEY)
    mcmc.warmup(KEY, collect_warmup=True)
    mcmc._compile(KEY)
    mcmc.run(KEY)
    assert seen == ["warmup", "collect_warmup", "compile", "run"]
    assert _upstream.jits_model_args(mcmc)


def test_stocks_private_record_of_a_run_is_filled_in():
    ours, stock = walk(run=False), walk(MCMC, run=False)
    for mcmc in (ours, stock):
        mcmc.run(KEY, 1, init_params=walk_start(), k=2)
    assert_identical(ours._states, stock._states)
    assert_identical(ours._get_states_flat(), stock._get_states_flat())
    assert _upstream.last_call(ours) == _upstream.last_call(stock) == ((1,), {"k": 2})


def test_a_kernels_readiness_and_potential_can_be_seen():
    kernel = HMC(potential_fn=jax.numpy.square)
    assert _upstream.potential_fn(kernel) is jax.numpy.square
    assert _upstream.potential_fn(HMC(regression)) is None
    for _ in range(2):
        assert not _upstream.is_initialised(kernel)
        kernel.init(KEY, 0, 1.0, (), {})
        assert _upstream.is_initialised(kernel)
        _upstream.forget_sample_fn(kernel)


def test_a_name_that_has_gone_gives_one_error_about_versions(monkeypatch):
    monkeypatch.delattr(numpyro.util, "_is_under_jax_transform")
    with pytest.raises(ImportError, match="needs numpyro.util._is_under.*numpyro>=0.21"):
        walk()
