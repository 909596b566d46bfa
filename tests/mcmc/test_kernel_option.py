"""`options(kernel="low-rank")` runs a script's `NUTS` as `LowRankNUTS`, or says why it cannot."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, NUTS, HMCGibbs, init_to_median
from numpyro.infer.hmc import HMCState

from numpyro_lowmem import LowMemMCMC, LowRankNUTS, ResumeError, install, open_run, options
from numpyro_lowmem._runtime.options import Options
from tests.support import (
    KEY,
    assert_identical,
    assert_names_lasting_modules,
    assert_same_run,
    regression,
    snapshot,
    stop_after,
)


@pytest.fixture
def low_rank():
    with options(kernel="low-rank"):
        yield


def make(kernel=None, cls=LowMemMCMC, **settings):
    settings = {"num_warmup": 30, "num_samples": 20, "progress_bar": False, **settings}
    return cls(kernel or NUTS(regression), **settings)


def sampled(*args, extra_fields=(), **settings):
    mcmc = make(*args, **settings)
    mcmc.run(KEY, extra_fields=extra_fields)
    return mcmc


def chosen(kernel, extra_fields=(), **settings):
    """The kernel that a run would take, without the time that running takes."""
    return make(kernel, **settings)._choose_kernel(extra_fields).chosen


class Careful(NUTS):
    def __init__(self, model):
        super().__init__(model, target_accept_prob=0.95)


class Counting(NUTS):
    def sample(self, state, model_args, model_kwargs):
        return super().sample(state, model_args, model_kwargs)


def test_the_draws_are_those_of_low_rank_nuts_with_the_same_arguments(capsys):
    shared = {"target_accept_prob": 0.9, "init_strategy": init_to_median}
    kernel = NUTS(regression, dense_mass=True, step_size=0.1, max_tree_depth=(3, 5), **shared)
    with options(kernel="low-rank"):
        mcmc = make(kernel)
    mcmc.run(KEY)
    assert type(mcmc.sampler) is LowRankNUTS and not capsys.readouterr().err
    assert_same_run(mcmc, sampled(LowRankNUTS(regression, max_tree_depth=5, **shared)))
    assert mcmc.sampler._rank == 64
    # The script's own object still knows the model.
    sites = kernel.postprocess_fn((), {})(mcmc.last_state.z)
    np.testing.assert_allclose(sites["sigma"], mcmc.get_samples()["sigma"][-1], rtol=1e-5)


@pytest.mark.parametrize(
    "kernel",
    [
        NUTS(regression, adapt_step_size=True, adapt_mass_matrix=True, dense_mass=False),
        NUTS(regression, dense_mass=[("beta",)], regularize_mass_matrix=False),
        NUTS(regression, inverse_mass_matrix=jnp.ones(3), find_heuristic_step_size=True),
        NUTS(regression, trajectory_length=3, target_accept_prob=jnp.float32(0.9)),
        NUTS(potential_fn=jnp.square),
        Careful(regression),
    ],
)
def test_what_only_steers_the_adaptation_does_not_prevent_it(kernel, low_rank, capsys):
    fields = ("num_steps", "energy", "adapt_state.step_size", "z.beta", "~z.mu", "z_grad", "i")
    ours = chosen(kernel, fields, collect_fields={"*": "float32"})
    assert type(ours) is LowRankNUTS and not capsys.readouterr().err
    assert ours._target_accept_prob == kernel._target_accept_prob


@pytest.mark.parametrize(
    "kernel, settings, why",
    [
        (NUTS(regression, adapt_step_size=False), {}, "adapt_step_size=False"),
        (NUTS(regression, adapt_mass_matrix=False), {}, "adapt_mass_matrix=False"),
        (NUTS(regression, step_size=0.1), {"num_warmup": 0}, "num_warmup=0"),
        (NUTS(regression, inverse_mass_matrix=jnp.ones(3)), {"num_warmup": 19}, "inverse_mass"),
        (NUTS(regression, forward_mode_differentiation=True), {}, "forward_mode"),
        (NUTS(regression, kinetic_fn=jnp.vdot), {}, "kinetic_fn"),
        (NUTS(regression, max_tree_depth=30), {}, "at most 29"),
        (NUTS(regression), {"extra_fields": ["r"]}, "'r'"),
        (NUTS(regression), {"extra_fields": ["adapt_state"]}, "'adapt_state'"),
        (NUTS(regression), {"collect_fields": ["adapt_state.mass_matrix_sqrt"]}, "matrix_sqrt"),
        (Counting(regression), {}, "its own sample"),
        (HMCGibbs(NUTS(regression), dict, ["sigma"]), {}, "inner kernel"),
        (HMC(regression), {}, "only NUTS"),
    ],
)
def test_what_cannot_be_honoured_stays_and_one_line_says_why(
    kernel, settings, why, low_rank, capsys
):
    assert chosen(kernel, **settings) is kernel
    (line,) = capsys.readouterr().err.splitlines()
    assert why in line and f"leaves {type(kernel).__name__} as it is" in line


def test_stock_turns_it_off_and_our_own_kernel_is_left_alone(capsys):
    ours, stock = LowRankNUTS(regression, rank=1), NUTS(regression)
    with install(kernel="low-rank"):
        assert chosen(ours) is ours and chosen(stock) is not stock
        with options(kernel="stock"):
            assert chosen(stock) is stock
    assert chosen(stock) is stock and not capsys.readouterr().err


@pytest.mark.parametrize("value", ["lowrank", "LowRankNUTS", True, LowRankNUTS])
def test_a_misspelt_value_is_refused_at_once(value):
    for setter in (install, options):
        with pytest.raises(ValueError, match='"low-rank" or "stock"'), setter(kernel=value):
            pass
    assert numpyro.infer.MCMC is MCMC


def test_options_that_were_pickled_without_it_still_layer():
    old = Options(lazy=True)
    del vars(old)["kernel"]
    old = pickle.loads(pickle.dumps(old))
    assert Options().over(old).kernel is None
    assert old.over(Options(kernel="low-rank")) == Options(lazy=True, kernel="low-rank")


@pytest.mark.full
def test_a_field_of_stocks_state_gives_stocks_run_for_that_call_alone(low_rank, capsys):
    fields = ("adapt_state.inverse_mass_matrix",)
    mcmc = sampled(extra_fields=fields)
    assert_same_run(mcmc, sampled(cls=MCMC, extra_fields=fields))
    mcmc.run(KEY, extra_fields=fields)
    assert len(capsys.readouterr().err.splitlines()) == 1
    mcmc.run(KEY)
    assert type(mcmc.sampler) is LowRankNUTS


@pytest.mark.full
def test_a_state_goes_on_under_the_kernel_that_made_it(capsys):
    mcmc, explicit = make(), make(LowRankNUTS(regression))
    with options(kernel="low-rank"):
        mcmc.warmup(KEY)
    explicit.warmup(KEY)
    fresh = make(NUTS(regression, adapt_step_size=False), num_warmup=0)
    fresh.post_warmup_state = mcmc.post_warmup_state
    for each in (mcmc, explicit, fresh):
        each.run(KEY)
        assert_same_run(each, mcmc)
    assert not capsys.readouterr().err

    stock = make(cls=MCMC)
    stock.warmup(KEY)
    mcmc.post_warmup_state = stock.post_warmup_state
    with options(kernel="low-rank"):
        mcmc.run(KEY)
    stock.run(KEY)
    assert_same_run(mcmc, stock)
    assert "post_warmup_state is not of LowRankNUTS" in capsys.readouterr().err


@pytest.mark.full
def test_stock_warms_up_again_if_only_the_run_needs_it(low_rank, capsys):
    mcmc = make()
    mcmc.warmup(KEY)
    with pytest.raises(ValueError, match="cannot warm up again"):
        jax.jit(lambda key: mcmc.run(key, extra_fields=("r",)))(KEY)
    mcmc.run(KEY, extra_fields=("adapt_state.inverse_mass_matrix",))
    assert isinstance(mcmc.last_state, HMCState) and mcmc.last_state.i == 200 + 20
    assert "NUTS warms up again" in capsys.readouterr().err


@pytest.mark.full
def test_it_holds_under_jit_and_vmap(low_rank):
    def draws(kernel, centre):
        mcmc = make(kernel(lambda: numpyro.sample("x", dist.Normal(centre))))
        mcmc.run(KEY)
        return mcmc.get_samples()["x"]

    both = jax.jit(jax.vmap(lambda centre: [draws(k, centre) for k in (NUTS, LowRankNUTS)]))
    assert_identical(*both(jnp.array([0.0, 5.0])))


@pytest.mark.full
def test_a_forecast_is_of_our_kernel_and_changes_nothing(low_rank):
    kernel = NUTS(regression)
    mcmc = make(kernel)
    assert mcmc.forecast().step_bytes == make(LowRankNUTS(regression)).forecast().step_bytes
    assert mcmc.sampler is kernel


@pytest.mark.full
def test_a_pickle_goes_on_as_the_object_does():
    with options(kernel="low-rank"):
        mcmc = sampled()
    assert_names_lasting_modules(pickled := pickle.dumps(mcmc))
    loaded = pickle.loads(pickled)
    for each in (mcmc, loaded):
        each.post_warmup_state = each.last_state
        each.run(KEY)
    assert_same_run(loaded, mcmc)


@pytest.mark.full
def test_workers_run_our_kernel(low_rank, store):
    with ThreadPoolExecutor(2) as pool:
        mcmc = sampled(num_chains=2, executor=pool, store=store)
    assert_same_run(mcmc, sampled(LowRankNUTS(regression), num_chains=2, chain_method="sequential"))


@pytest.mark.full
@pytest.mark.parametrize(
    "began, other, remedy", [("low-rank", None, "set the option"), (None, "low-rank", "leave out")]
)
def test_a_store_resumes_only_as_it_began(began, other, remedy, store):
    settings = {"store": store, "if_exists": "resume", "block_size": 5}
    with options(kernel=began):
        sampled(callback=stop_after(2), **settings)
    before = snapshot(store)
    with options(kernel=other), pytest.raises(ResumeError, match=f"{remedy} kernel="):
        sampled(**settings)
    assert snapshot(store) == before and not open_run(store).complete
    with options(kernel=began):
        assert_identical(sampled(**settings).get_samples(), sampled().get_samples())


@pytest.mark.full
def test_arviz_reads_the_run(low_rank):
    arviz = pytest.importorskip("arviz")
    mcmc = sampled(extra_fields=("num_steps", "energy", "adapt_state.step_size"))
    tree = arviz.from_numpyro(mcmc, log_likelihood=True)
    assert {"diverging", "tree_depth", "energy", "step_size"} <= set(tree.sample_stats.data_vars)
    assert tree.log_likelihood["y"].shape == (1, 20, 12)


@pytest.mark.full
def test_enumerated_latents_stay_summed_out_in_the_scripts_own_kernel(low_rank):
    def model():
        scale = numpyro.sample("scale", dist.HalfNormal())
        side = numpyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(side, scale), obs=0.3)

    state = sampled(kernel := NUTS(model)).last_state
    energy = kernel._potential_fn_gen()(state.z)
    np.testing.assert_allclose(energy, state.potential_energy, rtol=1e-5)
