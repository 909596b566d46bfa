"""Pins for every private name in `_upstream.py`, and what happens when one has moved."""

import ast
import functools
import gc
import inspect
import multiprocessing
import re
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
import pytest
from jax.experimental.buffer_callback import buffer_callback
from numpyro.contrib import funsor
from numpyro.contrib.control_flow import scan
from numpyro.infer import HMC, MCMC, Predictive
from numpyro.infer.util import initialize_model

from numpyro_lowmem import AutoLowRank, BatchedPredictive, LowMemMCMC, _patches, _upstream
from numpyro_lowmem._tracing.hashing import dataflow
from numpyro_lowmem._tracing.jaxpr import Traced
from tests.support import KEY, Walk, X, Y, assert_identical, regression, walk, walk_start

SOURCES = {file: file.read_text() for file in Path(_upstream.__file__).parent.rglob("*.py")}
UNSTABLE = re.compile(r"jax\.(_src|experimental|interpreters)\b|jaxlib\.(?!version|__version__)")
LOOKUP = re.compile(r'(?:private|Hook)\(\s*"(jax[\w.]*)",\s*"(\w+)"')
JAX_NAMES = sorted({name for text in SOURCES.values() for name in LOOKUP.findall(text)})

# JAX, and the libraries that have imported it already, keep the real modules.
WITHOUT_JAX_NAMES = f"""
import importlib, sys, types
import equinox, jax, numpyro, optax

for module, name in {JAX_NAMES}:
    kept = dict(vars(importlib.import_module(module)))
    kept.pop(name, None)
    sys.modules[module] = types.ModuleType(module)
    vars(sys.modules[module]).update(kept)
"""


def test_no_module_imports_a_private_or_experimental_name_of_jax():
    for file, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not any(UNSTABLE.match(prefix + x.name) for x in node.names), file
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                assert not UNSTABLE.match(f"{node.value.id}.{node.attr}"), file


@pytest.mark.parametrize("module, name", JAX_NAMES)
def test_jax_has_each_name_that_is_looked_up(module, name):
    if name != "lower_jaxpr2" or jax.__version_info__ >= (0, 12):
        assert _upstream.private(module, name) is not None


@pytest.mark.full
def test_a_store_is_read_summarised_and_reported_without_any_private_name_of_jax(store):
    settings = {"num_warmup": 5, "num_samples": 20, "progress_bar": False, "keep_observed": True}
    mcmc = LowMemMCMC(HMC(regression, num_steps=2, trajectory_length=None), store=store, **settings)
    mcmc.run(KEY, X, Y)
    BatchedPredictive(regression, mcmc.to_run(), store=store)(KEY, X, None)
    code = f"""{WITHOUT_JAX_NAMES}
import importlib.util, numpyro_lowmem
from numpyro_lowmem._cli import main

for name in numpyro_lowmem.__all__:
    getattr(numpyro_lowmem, name)
run = numpyro_lowmem.open_run(path := {str(store)!r})
assert set(numpyro_lowmem.summary(run.get_samples(True, lazy=True))) >= {{"beta", "sigma"}}
assert run.get_samples(lazy=True)["mu"].mean(0).shape == (12,)
assert main(["info", "--verify", path]) == main(["summary", "--rank-normalized", path]) == 0
if importlib.util.find_spec("matplotlib"):
    assert main(["report", path]) == 0 and "Predictive checks" in open("report.html").read()
try:
    kernel = numpyro.infer.NUTS(print)
    numpyro_lowmem.LowMemMCMC(kernel, num_warmup=1, num_samples=1).run(jax.random.key(0))
except ImportError as error:
    print(error)
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=store.parent, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert f"JAX {jax.__version__} does not have it" in done.stdout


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
    monkeypatch.setattr(mcmc, "run", lambda *a, **k: seen.append(_upstream.pop_run_purpose(mcmc)))
    mcmc.warmup(KEY)
    mcmc.warmup(KEY, collect_warmup=True)
    mcmc._compile(KEY)
    mcmc.run(KEY)
    assert seen == ["warmup", "collect_warmup", "compile", "run"]
    assert _upstream.jits_model_args(mcmc)


@pytest.mark.full
def test_stocks_private_record_of_a_run_is_filled_in():
    ours, stock = walk(run=False), walk(MCMC, run=False)
    for mcmc in (ours, stock):
        mcmc.run(KEY, 1, init_params=walk_start(), k=2)
    assert_identical(ours._states, stock._states)
    assert_identical(ours._get_states_flat(), stock._get_states_flat())
    assert (ours._args, ours._kwargs) == (stock._args, stock._kwargs) == ((1,), {"k": 2})


def test_a_kernels_readiness_and_potential_can_be_seen():
    kernel = HMC(potential_fn=jax.numpy.square)
    assert _upstream.potential_fn(kernel) is jax.numpy.square
    assert _upstream.potential_fn(HMC(regression)) is None
    for _ in range(2):
        assert not _upstream.is_initialised(kernel)
        kernel.init(KEY, 0, 1.0, (), {})
        assert _upstream.is_initialised(kernel)
        _upstream.reset_kernel(kernel)


@pytest.mark.full
def test_a_kernel_of_ours_is_not_initialised_again_for_a_warm_state():
    class Counting(Walk, _upstream.StockKernel):
        can_sample, inits = False, 0

        def init(self, *args, **kwargs):
            self.can_sample, self.inits = True, self.inits + 1
            return super().init(*args, **kwargs)

    mcmc = walk(MCMC, kernel=Counting(), num_chains=1)
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(KEY)
    assert mcmc.sampler.inits == 1


def test_a_potential_of_stocks_leads_to_its_model_and_its_call():
    stock = initialize_model(KEY, regression, dynamic_args=True)
    position = stock.param_info.z
    found = _upstream.constrain(stock.potential_fn(), position)
    assert_identical(found, stock.postprocess_fn()(position))


def test_a_name_that_has_gone_gives_one_error_about_versions(monkeypatch):
    monkeypatch.delattr(numpyro.util, "_is_under_jax_transform")
    with pytest.raises(ImportError, match="needs numpyro.util._is_under.*numpyro>=0.21"):
        walk()


def test_a_missing_name_that_only_saves_memory_or_time_stops_nothing(monkeypatch):
    def without_optional_names(module, path):
        if path.endswith((".impl", "validate_args", "_precision", "_shard_map", "_initialized")):
            path += "_has_moved"
        return private(module, path)

    private, expected = _upstream.private, walk(MCMC).get_samples()
    monkeypatch.setattr(_upstream, "private", without_optional_names)
    assert_identical(walk().get_samples(), expected)
    _upstream.evict_pmap_cache(abs)
    assert not _upstream.jax_has_started()


def test_a_jaxpr_is_pruned_and_its_constants_become_arguments():
    first, second = jax.numpy.arange(300.0), jax.numpy.ones(300)
    closed = jax.make_jaxpr(lambda a, b: (a * first, jax.jit(jax.numpy.exp)(b + second)))(1.0, 2.0)
    jaxpr, constants, used = _upstream.prune_jaxpr(closed, [False, True])
    assert used == [False, True] and len(constants) == 1 and constants[0] is second
    (value,) = _upstream.evaluate_jaxpr(jaxpr, *constants, -1.0)
    assert (value == 1).all()
    add, call = jaxpr.eqns[-2:]
    assert _upstream.called_jaxpr(add) is None and _upstream.called_jaxpr(call).eqns
    assert _upstream.bind(add, [1.0, 2.0]) == [3.0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "condition, exclude, expected", [(None, None, True), (True, None, False), (None, False, False)]
)
def test_both_spellings_of_the_deterministic_switch_reach_predictive(condition, exclude, expected):
    keywords = _upstream.deterministic_keywords(condition, exclude)
    predictive = Predictive(regression, num_samples=3, **keywords)
    assert _upstream.excludes_deterministic(predictive) is expected
    assert _upstream.batch_shape(predictive) == (3,)


@pytest.mark.parametrize(
    "module, name, parameters",
    [
        ("numpyro.infer.util", "_predictive", "rng_key model posterior_samples batch_shape"),
        ("numpyro.infer.util", "_guess_max_plate_nesting", "model_trace"),
        (
            "numpyro.contrib.funsor.discrete",
            "_sample_posterior",
            "model first_available_dim temperature rng_key",
        ),
    ],
)
def test_private_functions_take_what_we_pass(module, name, parameters):
    taken = list(inspect.signature(_upstream.private(module, name)).parameters)
    assert taken[: len(parameters.split())] == parameters.split()


def test_a_continuous_guide_calls_our_hooks():
    guide = AutoLowRank(regression, rank=1, init_scale=0.5)
    trace = numpyro.handlers.trace(numpyro.handlers.seed(guide, 0)).get_trace()
    assert trace["_auto_latent"]["fn"].scale.tolist() == [0.5] * 3
    assert _upstream.constrain_latent(guide, jax.numpy.zeros(3), {})["sigma"] == 1


@pytest.mark.full
def test_a_kernel_whose_first_init_differs_is_recognised():
    kernel = numpyro.infer.HMCGibbs(HMC(regression), lambda **_: {"sigma": 1.0}, ["sigma"])
    first, second = (kernel.init(KEY, 0, None, (), {}).z["beta"] for _ in range(2))
    assert _upstream.remembers_first_init(kernel) == bool((first != second).any())


def test_validation_is_read_set_and_restored():
    before = _upstream.is_validating()
    with _patches.validating(False):
        numpyro.distributions.Normal(0, -1)
    with _patches.validating(True), pytest.raises(ValueError, match="invalid scale"):
        numpyro.distributions.Normal(0, -1)
    assert _upstream.is_validating() == before


def test_a_dense_mass_matrix_is_seen():
    assert [_upstream.dense_mass_setting(HMC(regression, dense_mass=d)) for d in (False, True)] == [
        False,
        True,
    ]


def test_a_process_pool_is_described_and_copied():
    pool = ProcessPoolExecutor(3, multiprocessing.get_context("spawn"), print, ("a",))
    copied = _upstream.copy_pool(pool)
    assert (_upstream.pool_size(copied), _upstream.pool_start_method(copied)) == (3, "spawn")
    assert (copied._initializer, copied._initargs) == (print, ("a",))


@pytest.mark.full
def test_a_model_is_called_as_often_as_by_stock():
    def calls(cls):
        seen = []
        kernel = HMC(lambda: seen.append(regression()))
        cls(kernel, num_warmup=2, num_samples=2, progress_bar=False).run(KEY)
        return len(seen)

    assert calls(LowMemMCMC) == calls(MCMC)


@pytest.mark.full
def test_what_pmap_made_of_a_function_can_be_freed():
    def double(x):
        return 2 * x

    jax.pmap(double)(jax.numpy.ones(1))
    _upstream.evict_pmap_cache(double)
    function = weakref.ref(double)
    del double
    gc.collect()
    assert function() is None


def test_a_kernels_own_potential_and_constraining_can_be_seen():
    kernel = HMC(regression)
    assert not _upstream.has_stock_postprocess_fn(kernel)
    state = kernel.init(KEY, 0, None, (), {})
    assert _upstream.has_stock_postprocess_fn(kernel) and _upstream.jax_has_started()
    potential = _upstream.model_potential(kernel, (), {})
    assert float(potential(state.z)) == pytest.approx(float(state.potential_energy), rel=1e-5)


def test_a_site_in_a_scan_knows_its_step():
    def step(carry, _):
        return carry, numpyro.sample("x", numpyro.distributions.Normal())

    def note(site):
        seen.append(_upstream.scan_index(site))

    seen, model = [], numpyro.handlers.seed(lambda: scan(step, 0, None, length=2), 0)
    jax.eval_shape(numpyro.handlers.substitute(model, substitute_fn=note))
    assert any(index is not None for index in seen)


def test_an_optimiser_with_a_step_of_its_own_is_recognised():
    assert _upstream.has_stock_step(numpyro.optim.Adam(0.1))
    assert not _upstream.has_stock_step(numpyro.optim.Minimize())


def test_the_file_of_a_rule_for_derivatives_is_known():
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda tangent, *_: tangent)
    (equation,) = jax.make_jaxpr(same)(1.0).eqns
    assert _upstream.source_file(equation.params["call_jaxpr"]) == __file__


def test_an_equation_tells_its_line_and_its_callback():
    (equation,) = jax.make_jaxpr(lambda x: jax.pure_callback(abs, x, x))(1.0).eqns
    assert __file__ in dict(_upstream.source_frames(equation))
    assert _upstream.callback_of(equation) is abs
    (equation,) = jax.make_jaxpr(lambda x: buffer_callback(print, x)(x))(1.0).eqns
    assert _upstream.callback_of(equation) is print


def test_the_active_handlers_are_hidden_and_come_back():
    with numpyro.handlers.trace() as sites:
        (outer,) = _upstream.active_handlers()
        with _patches.only_handlers([]):
            numpyro.deterministic("hidden", 1)
        numpyro.deterministic("seen", 1)
    assert isinstance(outer, numpyro.handlers.trace) and list(sites) == ["seen"]


def test_plates_are_plain_while_stock_enumerates():
    with funsor.infer_util.plate_to_enum_plate():
        with _patches.plain_plates():
            assert type(numpyro.plate("rows", 2)) is numpyro.plate
        assert numpyro.plate.__new__ is not object.__new__


def test_an_open_trace_shows_how_its_values_came_about():
    def function(x):
        spread, known = jax.numpy.broadcast_to(x, (3,)), jax.numpy.arange(3).sum()
        name, (operand,) = _upstream.defining_operation(spread)
        assert name == "broadcast_in_dim" and operand is x
        assert Traced.from_tracers([spread]) is None
        found.append(Traced.from_tracers([known]))

    found = []
    jax.make_jaxpr(function)(1.0)
    assert found[0]() == [3]


def test_kernels_keep_their_models_where_they_are_looked_for():
    kernel = numpyro.infer.NUTS(print)
    ((owner, name),) = _upstream.model_attributes([kernel])
    setattr(owner, name, abs)
    assert kernel.model is abs


def test_nuts_keeps_each_argument_under_its_name():
    arguments = _upstream.nuts_arguments(numpyro.infer.NUTS(print, max_tree_depth=(3, 4)))
    assert (arguments["model"], arguments["max_tree_depth"]) == (print, (3, 4))
    # The kernel option has to pass on, ignore or object to each one.
    assert len(arguments) == 15


def test_an_operation_that_hides_its_steps_is_read_through():
    def flow(side):
        traced = Traced.of(lambda x: jax.numpy.searchsorted(np.arange(3.0), x, side), np.ones(2))
        return dataflow(traced, ["x"])

    assert flow("left") == flow("left") != flow("right")


@pytest.mark.parametrize("maxsize", [None, 4])
def test_the_results_in_an_lru_cache_are_read_and_replaced(maxsize):
    cache = functools.lru_cache(maxsize)(lambda x, y=0: x + y)
    cache(1), cache(2, y=3)
    keys, results = zip(*_upstream.cached_results(cache), strict=True)
    assert results == (1, 5)
    _upstream.replace_cached_result(cache, keys[1], "replaced")
    assert (cache(1), cache(2, y=3)) == (1, "replaced")


def test_a_keys_generator_and_one_draw_of_gamma_can_be_reached():
    assert _upstream.prng_impl(KEY).name == "threefry2x32"
    assert _upstream.sample_gamma(KEY, jax.numpy.float32(2), log_space=False) > 0
