"""Stock's arguments and methods mean what they mean in stock."""

import gc
import inspect
import pickle
import weakref
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, NUTS

from numpyro_lowmem import LowMemMCMC, open_run, until_converged
from tests.support import (
    KEY,
    Walk,
    X,
    Y,
    aligned,
    assert_identical,
    assert_same_run,
    regression,
    walk,
    walk_start,
)

SHORT = {"num_warmup": 15, "num_samples": 15, "progress_bar": False}


def kernel():
    return HMC(regression, num_steps=3, trajectory_length=None)


def both(make_kernel=kernel, **settings):
    return [cls(make_kernel(), **{**SHORT, **settings}) for cls in (LowMemMCMC, MCMC)]


@pytest.mark.parametrize("method", ["__init__", "run", "warmup", "get_samples", "print_summary"])
def test_every_stock_parameter_is_taken(method):
    ours, stock = (inspect.signature(getattr(c, method)).parameters for c in (LowMemMCMC, MCMC))
    for name, parameter in stock.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)


@pytest.mark.full_but("2")
@pytest.mark.parametrize("seed", range(8))
def test_any_schedule_block_size_and_store_give_stocks_draws(seed, store):
    rng = np.random.default_rng(seed)
    thinning = int(rng.integers(1, 5))
    settings = {
        "num_warmup": int(rng.integers(0, 12)),
        "num_samples": int(rng.integers(thinning, 50)),
        "num_chains": int(rng.integers(1, 4)),
        "thinning": thinning,
        "extra_fields": ("i",),
    }
    ours = walk(block_size=int(rng.integers(1, 20)), store=store if seed % 2 else None, **settings)
    assert_same_run(ours, walk(MCMC, **settings))


@pytest.mark.full
def test_a_chain_method_may_be_a_plain_python_loop():
    def looped(function):
        def over_chains(batch):
            each = [function(jax.tree.map(lambda x, i=i: x[i], batch)) for i in range(2)]
            return jax.tree.map(lambda *rows: jnp.stack(rows), *each)

        return over_chains

    assert_same_run(walk(chain_method=looped), walk(MCMC, chain_method=looped))


@pytest.mark.full
def test_nuts_draws_do_not_depend_on_the_block_size_or_the_store(store):
    stock = MCMC(NUTS(regression), **SHORT)
    stock.run(KEY)
    for settings in ({"block_size": 1}, {"store": store}):
        ours = LowMemMCMC(NUTS(regression), **SHORT, **settings)
        ours.run(KEY)
        assert_same_run(ours, stock)


@pytest.mark.full
def test_warmup_collect_warmup_and_batches_match_stock_and_compile_once(store, compilations):
    ours = LowMemMCMC(kernel(), store=store, num_chains=2, chain_method="sequential", **SHORT)
    stock = MCMC(kernel(), num_chains=2, chain_method="sequential", **SHORT)
    for mcmc in (ours, stock):
        mcmc.warmup(KEY, X, Y, collect_warmup=True)
    assert_same_run(ours, stock)
    assert_identical(ours.post_warmup_state, stock.post_warmup_state)
    batches = []
    for seed in range(3):
        for mcmc in (ours, stock):
            mcmc.run(jax.random.key(seed), X, Y)
            mcmc.post_warmup_state = mcmc.last_state
        assert_same_run(ours, stock)
        batches.append(stock.get_samples())
    run = open_run(store)
    assert_identical([segment.get_samples() for segment in run.segments], batches)
    assert run.segments[0].groups["warmup"].get_samples()["mu"].shape == (30, 12)
    assert sum("advance" in name for name in compilations) == 1


def test_warmup_alone_keeps_no_draws_and_is_not_a_complete_run(store):
    mcmc = walk(store=store, run=False)
    mcmc.warmup(KEY, init_params=walk_start())
    assert mcmc.get_samples()["a"].shape == (0, 3)
    assert mcmc.post_warmup_state.i.tolist() == [10, 10]
    assert not open_run(store).complete


@pytest.mark.full
def test_jit_model_args_compiles_once_and_keeps_no_old_data(compilations):
    ours, stock = both(jit_model_args=True)
    for shift in range(3):
        y = jnp.asarray(Y + shift)
        ours.run(KEY, X, y=y)
        if shift == 1:
            earlier = weakref.ref(y)
    stock.run(KEY, X, y=y)
    assert_same_run(ours, stock)
    assert sum("advance" in name for name in compilations) == 1
    gc.collect()
    assert earlier() is None


@pytest.mark.full_but("float64")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_data_that_was_changed_in_place_is_other_data(dtype):
    ours, stock = both()
    y = Y.astype(dtype)
    ours.run(KEY, X, y)
    y += 5
    ours.run(KEY, X, y)
    stock.run(KEY, X, y.copy())
    assert_same_run(ours, stock)


@pytest.mark.full
def test_a_kept_program_does_not_follow_a_buffer_that_has_been_refilled():
    x, y = np.tile(X, 400), np.tile(Y, 400)  # JAX copies a small array
    mcmc, buffer = LowMemMCMC(kernel(), **SHORT), aligned(y)
    mcmc.run(KEY, x, buffer)
    first = mcmc.get_samples()
    buffer += 5
    mcmc.run(KEY, x, y)
    assert_identical(mcmc.get_samples(), first)


SHIFT = 0.0


@pytest.mark.full
@pytest.mark.parametrize("jit_model_args", [False, True])
def test_a_second_run_sees_a_changed_global_even_where_stock_does_not(jit_model_args, monkeypatch):
    def model(x):
        numpyro.sample("mu", dist.Normal(x + SHIFT))

    def sampler(cls):
        kernel = HMC(model, num_steps=1, trajectory_length=None, adapt_step_size=False)
        return cls(kernel, jit_model_args=jit_model_args, **SHORT)

    ours, fresh, x = sampler(LowMemMCMC), sampler(MCMC), jnp.zeros(())
    ours.run(KEY, x)
    monkeypatch.setitem(globals(), "SHIFT", 20.0)
    ours.run(KEY, x), fresh.run(KEY, x)
    assert_same_run(ours, fresh)


def test_a_second_run_frees_the_first_runs_draws():
    mcmc = walk()
    first = weakref.ref(mcmc._posterior.draws.table)
    gc.disable()  # at once, and not whenever the garbage collector next runs
    try:
        mcmc.run(KEY, init_params=walk_start())
        assert first() is None
    finally:
        gc.enable()


Pair = namedtuple("Pair", ["left", "right"])


@pytest.mark.full
@pytest.mark.parametrize(
    "start",
    [jnp.ones(2), [jnp.ones(2), {"k": Pair(1.0, (jnp.ones((1, 2)),))}]],
    ids=["array", "nested"],
)
def test_a_potential_may_take_any_pytree(start, store):
    def potential(z):
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(z))

    def make():
        return HMC(potential_fn=potential, num_steps=2, trajectory_length=None)

    ours, stock = LowMemMCMC(make(), store=store, **SHORT), MCMC(make(), **SHORT)
    for mcmc in (ours, stock):
        mcmc.run(KEY, init_params=start)
    assert_same_run(ours, stock)
    assert_identical(*(jax.tree.leaves(r.get_samples()) for r in (open_run(store), stock)))


@pytest.mark.full
def test_postprocess_fn_init_params_and_removed_sites_match_stock():
    ours, stock = both(postprocess_fn=lambda z: {**z, "twice": 2 * z["sigma"]})
    for mcmc in (ours, stock):
        start = {"beta": np.zeros(2), "sigma": 0.1}
        mcmc.run(KEY, init_params=start, extra_fields=("~z.beta", "z.beta", "r"))
    assert set(ours.get_samples()) == {"sigma", "twice"}
    assert_same_run(ours, stock)


@pytest.mark.full
def test_extra_fields_reach_sites_named_like_methods_or_with_dots():
    mcmc = walk(num_chains=1, run=False)
    start = {"values": jnp.zeros(2), "a.b": jnp.zeros(())}
    mcmc.run(KEY, init_params=start, extra_fields=("z.values", "z.a.b", "rng_key"))
    extra = mcmc.get_extra_fields()
    assert_identical({"values": extra["z.values"], "a.b": extra["z.a.b"]}, mcmc.get_samples())
    assert extra["rng_key"][-1] == mcmc.last_state.rng_key


@pytest.mark.full
def test_x64_draws_match_stock_and_are_never_narrowed_on_reading(store):
    with jax.enable_x64():
        ours = LowMemMCMC(kernel(), store=store, num_chains=3, **SHORT)
        stock = MCMC(kernel(), num_chains=3, chain_method="sequential", **SHORT)
        for mcmc in (ours, stock):
            mcmc.run(KEY)
        assert_same_run(ours, stock)
        expected = np.asarray(stock.get_samples()["sigma"])
    assert expected.dtype == np.float64
    assert_identical(open_run(store).get_samples()["sigma"], expected)


@pytest.mark.full
@pytest.mark.parametrize("jit_model_args", [False, True])
def test_sharded_data_matches_stock(jit_model_args):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    x, y = jax.device_put((X, Y), jax.NamedSharding(mesh, jax.P("rows")))
    ours, stock = both(jit_model_args=jit_model_args)
    for mcmc in (ours, stock):
        mcmc.run(KEY, x, y)
    assert_same_run(ours, stock)


@pytest.mark.full_but("pmap")
@pytest.mark.parametrize("transform", [lambda f: jax.jit(jax.vmap(f)), jax.vmap, jax.pmap])
def test_run_under_a_transformation_is_stocks(transform):
    def draws(cls):
        def fit(key):
            mcmc = walk(cls, num_chains=1, run=False)
            mcmc.run(key, init_params=walk_start(1))
            return mcmc.get_samples()

        return transform(fit)(jax.random.split(KEY, 2))

    assert_identical(draws(LowMemMCMC), draws(MCMC))


def test_a_store_is_refused_under_jit_and_not_ignored(store):
    mcmc = walk(store=store, run=False)
    with pytest.raises(ValueError, match="cannot honour store"):
        jax.jit(lambda key: mcmc.run(key, init_params=walk_start()))(KEY)


@pytest.mark.full
def test_it_runs_with_compilation_turned_off():
    with numpyro.util.control_flow_prims_disabled():
        eager = walk(num_samples=6, block_size=4)
    assert_identical(eager.get_extra_fields(), walk(num_samples=6).get_extra_fields())
    np.testing.assert_allclose(
        eager.get_samples()["a"], walk(num_samples=6).get_samples()["a"], 1e-5
    )


@pytest.mark.full_but("memory")
@pytest.mark.parametrize("where", ["memory", "store"])
def test_a_pickled_run_reads_and_goes_on(where, store):
    ours = LowMemMCMC(kernel(), store=store if where == "store" else None, **SHORT)
    ours.run(KEY)
    ours.post_warmup_state = ours.last_state
    copy = pickle.loads(pickle.dumps(ours))
    assert_same_run(copy, ours)
    copy.run(KEY)
    assert copy.last_state.i == 45


def test_print_summary_prints_stocks_text(store, capsys):
    ours, stock = both()
    texts = []
    for mcmc in (ours, stock):
        mcmc.run(KEY)
        mcmc.print_summary()
        mcmc.print_summary(0.5, exclude_deterministic=False)
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]


def test_transfer_states_to_host_gives_numpy_arrays():
    mcmc = walk()
    mcmc.transfer_states_to_host()
    assert type(mcmc.get_samples()["a"]) is np.ndarray


@pytest.mark.full
def test_a_model_without_latents_gives_its_deterministic_sites():
    def model():
        numpyro.deterministic("one", jnp.ones(2))
        numpyro.sample("y", dist.Normal(), obs=0.5)

    ours, stock = both(lambda: NUTS(model))
    for mcmc in (ours, stock):
        mcmc.run(KEY)
    assert_same_run(ours, stock)


def test_each_chain_has_a_bar_with_divergences_and_bytes(monkeypatch, capsys):
    for name in ("CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "200")  # tqdm cuts the line at this width
    LowMemMCMC(kernel(), num_warmup=10, num_samples=20, num_chains=3).run(KEY)
    text = capsys.readouterr().err
    for chain in range(3):
        line = text[text.rindex(f"chain {chain} sample") :].split("]")[0]
        assert "30/30" in line and "divergences" in line and "step size" in line
        assert f"{20 * (15 * 4 + 1) / 1024:.1f} KiB stored" in line


@pytest.mark.parametrize(
    "settings, error, text",
    [
        ({"block_size": 0}, ValueError, "block_size must be a whole number"),
        ({"num_chains": 0}, ValueError, "num_chains"),
        ({"if_exists": "append"}, ValueError, '"error", "resume" or "overwrite"'),
        ({"if_exists": "resume"}, ValueError, "needs a store"),
        ({"memory_budget": "plenty"}, ValueError, "Cannot read memory_budget"),
        ({"callback": "print"}, TypeError, "callback must be a function"),
        ({"callback": until_converged}, TypeError, r"callback=until_converged\(\)"),
        ({"store": 3}, TypeError, "store must be a path"),
        ({"store": "ftp://host/run"}, ValueError, "ftp://"),
    ],
)
def test_bad_arguments_are_refused_at_once(settings, error, text):
    with pytest.raises(error, match=text):
        LowMemMCMC(Walk(), **SHORT, **settings)


def test_a_refused_run_keeps_the_earlier_draws():
    mcmc = walk()
    before = mcmc.get_samples()
    with pytest.raises(ValueError, match="Did you mean 'diverging'"):
        mcmc.run(KEY, init_params=walk_start(), extra_fields=("divergin",))
    assert_identical(mcmc.get_samples(), before)
