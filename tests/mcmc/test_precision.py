"""A run that float32 would spoil is done in float64, and any other keeps stock's bits."""

import pickle
import types
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.infer import HMC, MCMC, NUTS, init_to_value
from numpyro.infer.mcmc import MCMCKernel
from scipy import stats

from numpyro_lowmem import (
    LowMemMCMC,
    LowMemWarning,
    LowRankNUTS,
    chunked,
    log_likelihood,
    loo,
    open_run,
)
from numpyro_lowmem._chunked.chunking import Chunking
from numpyro_lowmem._mcmc.rounding import ChainPoint, Potential, roughest_line
from numpyro_lowmem._runtime.types import Arguments
from tests.mcmc.test_kernels import KERNELS
from tests.support import KEY, X, Y, assert_identical, assert_same_run, regression

SHOWN, CLICKED = np.array([30_000_000, 24_000_000]), np.array([12_000_000, 9_000_000])
RATE = CLICKED / SHOWN
SPREAD = np.sqrt(RATE * (1 - RATE) / SHOWN)
SIZE = {"num_warmup": 150, "num_samples": 300, "progress_bar": False}


def clicks(shown=SHOWN, clicked=CLICKED):
    """Its energy is about 20, and a difference of terms of a billion."""
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))
    numpyro.deterministic("odds", rate / (1 - rate))
    numpyro.sample("clicked", dist.Binomial(shown, rate), obs=clicked)


def offset(model, by):
    def shifted(*args):
        model(*args)
        numpyro.factor("many rows", by)

    return shifted


def normal():
    numpyro.sample("x", dist.Normal())


def run(kernel, *args, cls=LowMemMCMC, **settings):
    mcmc = cls(kernel, **SIZE | settings)
    mcmc.run(KEY, *args)
    return mcmc


def assert_right(rates):
    np.testing.assert_array_less(abs(rates.mean(0) - RATE), 0.4 * SPREAD)
    np.testing.assert_allclose(np.std(np.asarray(rates, float), 0), SPREAD, rtol=0.25)


def is_float64(mcmc):
    return {x.dtype.name for x in jax.tree.leaves(mcmc.last_state.z)} >= {"float64"}


@pytest.mark.full_but("NUTS")
@pytest.mark.parametrize("kernel", [NUTS, LowRankNUTS])
def test_large_counts_are_sampled_right_with_one_line_and_the_usual_dtypes(kernel, capsys):
    seen = []
    mcmc = LowMemMCMC(
        kernel(clicks), num_chains=3, callback=lambda _: seen.append(jnp.zeros(1).dtype), **SIZE
    )
    mcmc.run(KEY, extra_fields=("num_steps", "accept_prob", "energy"))
    assert_right(mcmc.get_samples()["rate"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "starts again in float64" in line
    dtypes = {
        name: x.dtype.name for name, x in (mcmc.get_samples() | mcmc.get_extra_fields()).items()
    }
    assert dtypes == dict.fromkeys(("rate", "odds", "accept_prob"), "float32") | {
        "num_steps": "int32",
        "diverging": "bool",
        "energy": "float64",
    }
    assert {*seen, jnp.zeros(1).dtype} == {np.dtype("float32")}


@pytest.mark.full
def test_arrays_that_jax_has_converted_serve_in_either_precision():
    before, after = CLICKED.copy(), CLICKED.copy()
    earlier = jax.make_jaxpr(lambda: jnp.sqrt(before))()  # it keeps the 32-bit copy alive
    runs = [run(NUTS(clicks), SHOWN, clicked) for clicked in (before, after)]
    assert_right(runs[0].get_samples()["rate"])
    assert jnp.add(after, 1).dtype == earlier.consts[0].dtype == np.int32


@pytest.mark.full
def test_the_chain_is_the_one_that_stock_has_with_x64():
    ours = run(NUTS(clicks))
    with jax.enable_x64(True):
        stock = np.asarray(
            run(NUTS(clicks), SHOWN.copy(), CLICKED.copy(), cls=MCMC).get_samples()["rate"]
        )
    assert_identical(ours.get_samples()["rate"], stock.astype("float32"))


@pytest.mark.full
@pytest.mark.parametrize(
    "name, method",
    [
        *((name, "sequential") for name in list(KERNELS)[1:-2]),
        *((name, "vectorized") for name in ("HMC", "AIES")),
        ("BarkerMH", "parallel"),
    ],
)
def test_every_kernel_and_chain_method_changes_over(name, method, monkeypatch):
    sample = numpyro.sample

    def with_noise(site, *args, **kwargs):
        """The factor is 0, but for rounding. So the energy is small, and only measuring tells."""
        value = sample(site, *args, **kwargs)
        if site in ("sigma", "loc", "y" if name == "HMCGibbs" else "x"):
            numpyro.factor("nothing", 1e8 * (jnp.sin(value) ** 2 + jnp.cos(value) ** 2 - 1))
        return value

    monkeypatch.setattr(numpyro, "sample", with_noise)
    chains = 6 if name == "AIES" else 2
    mcmc = run(KERNELS[name](), num_chains=chains, chain_method=method, num_samples=5)
    assert is_float64(mcmc)
    assert {x.dtype.itemsize for x in mcmc.get_samples().values()} == {4}


@pytest.mark.full
def test_float32_starting_values_and_a_potential_fn_are_widened():
    start = init_to_value(values={"rate": RATE.astype("float32")})
    assert_right(run(NUTS(clicks, init_strategy=start)).get_samples()["rate"])

    def potential(z):
        return -dist.Binomial(SHOWN, logits=z).log_prob(CLICKED).sum()

    mcmc = LowMemMCMC(NUTS(potential_fn=potential), **SIZE)
    mcmc.run(KEY, init_params=jnp.zeros(2))
    assert_right(jax.nn.sigmoid(mcmc.get_samples()))


@pytest.mark.full
def test_a_chunked_model_changes_over():
    def model(shown, clicked):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]).to_event())
        with numpyro.plate("days", len(shown)):
            numpyro.sample("clicked", dist.Binomial(shown, rate).to_event(1), obs=clicked)

    days = (np.tile(x // 40, (40, 1)) for x in (SHOWN, CLICKED))
    mcmc = run(NUTS(chunked(model, rows=("shown", "clicked"), size=16)), *days)
    assert_right(mcmc.get_samples()["rate"])


@pytest.mark.full
@pytest.mark.parametrize("stop", [10, 20, 60, 200])
def test_a_run_that_is_resumed_anywhere_has_the_same_draws(stop, store, capsys):
    class Crash(Exception):
        pass

    def crash(progress):
        if progress.num_steps[0] >= stop:
            raise Crash

    kernel = lambda: HMC(offset(normal, -1e8), num_steps=3, trajectory_length=None)  # noqa: E731
    settings = {"store": store, "if_exists": "resume", "block_size": 10}
    with pytest.raises(Crash):
        run(kernel(), callback=crash, **settings)
    resumed = run(kernel(), **settings)
    assert capsys.readouterr().err.count("starts again in float64") == 1
    assert is_float64(resumed) and (stop < 60 or resumed.timing.steps <= 450 - stop)
    assert_same_run(resumed, run(kernel()))


@pytest.mark.full
def test_a_store_keeps_its_other_tables_and_knows_its_model(store):
    kernel, rules = NUTS(clicks), {"z.odds": "recompute"}
    mcmc = LowMemMCMC(kernel, store=store, collect_fields=rules, keep_observed=True, **SIZE)
    mcmc.run(KEY, SHOWN // 100_000, CLICKED // 100_000)
    first = mcmc.get_samples()["rate"]
    mcmc.run(KEY, SHOWN, CLICKED)
    assert_identical(open_run(store, segment=0).get_samples()["rate"], first)
    draws = open_run(store, segment=1, model=clicks, model_args=(SHOWN, CLICKED)).get_samples()
    assert_right(draws["rate"])
    np.testing.assert_allclose(draws["odds"], draws["rate"] / (1 - draws["rate"]), 1e-6)
    assert draws["odds"].dtype == mcmc.get_samples()["odds"].dtype == np.float32


@pytest.mark.full
def test_batches_after_a_warmup_stay_in_float64(capsys):
    mcmc = LowMemMCMC(NUTS(clicks), **SIZE)
    mcmc.warmup(KEY)
    for seed in range(2):
        mcmc.run(jax.random.key(seed))
        mcmc.post_warmup_state = mcmc.last_state
        assert_right(mcmc.get_samples()["rate"])
    assert mcmc.last_state.i == 750 and len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.full
def test_a_state_that_was_tuned_in_the_noise_is_warmed_up_again():
    stock = MCMC(NUTS(clicks), **SIZE)
    stock.warmup(KEY)
    mcmc = LowMemMCMC(NUTS(clicks), **SIZE | {"num_warmup": 0})
    mcmc.post_warmup_state = stock.post_warmup_state
    mcmc.run(KEY)
    assert_right(mcmc.get_samples()["rate"])


@pytest.mark.full
def test_workers_find_the_noise_and_change_over():
    with ThreadPoolExecutor(2) as pool:
        ours = run(NUTS(clicks), num_chains=2, executor=pool)
        local = run(NUTS(clicks), num_chains=2, chain_method="sequential")
        assert_same_run(ours, local)
        for mcmc in (ours, local):
            mcmc.post_warmup_state = pickle.loads(pickle.dumps(mcmc.last_state))
            mcmc.run(KEY)
    assert_same_run(ours, local)
    assert_right(ours.get_samples()["rate"])
    assert ours.last_state.i.tolist() == [750, 750]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_likelihoods_of_such_a_run_are_exact(store):
    mcmc = run(NUTS(clicks), SHOWN, CLICKED, store=store)
    rates = np.asarray(mcmc.get_samples()["rate"], float)
    exact = stats.binom.logpmf(CLICKED, SHOWN, rates)
    for draws, rows in ((open_run(store), slice(None)), ({"rate": rates[::3]}, slice(0, None, 3))):
        found = log_likelihood(clicks, draws, SHOWN, CLICKED)["clicked"]
        np.testing.assert_allclose(found, exact[rows], atol=1e-4)
        assert found.dtype == np.float32
    lazy = mcmc.to_datatree(log_likelihood=True).log_likelihood["clicked"]
    np.testing.assert_allclose(lazy[0], exact, atol=1e-4)
    elpd_i = loo(clicks, mcmc, model_args=(SHOWN, CLICKED)).elpd_i
    np.testing.assert_allclose(elpd_i, exact.mean(0), atol=2)


@pytest.mark.full
def test_timestamps_that_float32_rounds_are_noticed():
    rng = np.random.default_rng(0)
    sent = 1.7e9 + rng.uniform(0, 1e6, 200)
    got = sent + rng.normal(20, 5, 200)

    def model():
        delay = numpyro.sample("delay", dist.Normal(0, 100))
        spread = numpyro.sample("spread", dist.HalfNormal(100))
        numpyro.sample("got", dist.Normal(sent + delay, spread), obs=got)

    draws = run(NUTS(model)).get_samples()
    assert abs(draws["delay"].mean() - (got - sent).mean()) < 0.15
    assert abs(draws["spread"].mean() - (got - sent).std()) < 0.15


@pytest.mark.full
def test_a_run_that_was_refused_is_not_resumed(store):
    kernel = HMC(
        narrow_and_far, num_steps=3, trajectory_length=None, init_strategy=infer.init_to_median
    )
    for text in ("^The posterior of 'x'", "^Cannot resume.*The posterior of 'x'"):
        with pytest.raises(FloatingPointError, match=text):
            run(kernel, num_warmup=50, num_samples=40, store=store, if_exists="resume")
    with pytest.warns(LowMemWarning, match="its draws are wrong"):
        open_run(store)


@pytest.mark.full
@pytest.mark.parametrize("x64", [False, True])
def test_a_chain_that_stands_still_far_out_is_given_time(x64):
    def model():
        numpyro.sample("y", dist.Poisson(jnp.exp(40 * numpyro.sample("b", dist.Normal()))), obs=3)

    def draws(cls):
        return run(NUTS(model, init_strategy=init_to_value(values={"b": 1.9 + 2 * x64})), cls=cls)

    with jax.enable_x64(x64):
        assert_same_run(draws(LowMemMCMC), draws(MCMC))


def product(x):
    b = numpyro.sample("b", dist.Normal().expand([x.shape[1]]).to_event())
    numpyro.sample("y", dist.Normal(x @ b), obs=x[:, 0])


@pytest.mark.full
def test_the_cpus_products_keep_stocks_bits_after_a_trace_in_the_highest_precision():
    x = np.random.default_rng(0).standard_normal((1000, 10), "f4")
    with jax.default_matmul_precision("highest"):
        jax.eval_shape(jnp.matmul, x, x[0])
    size = {"num_warmup": 20, "num_samples": 5}
    assert_same_run(run(NUTS(product), x, **size), run(NUTS(product), x, cls=MCMC, **size))


def test_a_run_leaves_no_trace_of_a_product_to_a_later_setting():
    x = np.random.default_rng(0).standard_normal((13, 7), "f4")
    run(NUTS(product), x, num_warmup=2, num_samples=2)
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in str(jax.make_jaxpr(jnp.matmul)(x, x[0]))


def far_start():
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1e-4), obs=0.0)


def jumps():
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("steps", jnp.floor(40 * x) % 2)


@pytest.mark.full_but("far_start")
@pytest.mark.parametrize(
    "model",
    [
        far_start,
        jumps,
        offset(normal, -1e6),
    ],
)
def test_a_huge_first_energy_a_rough_model_or_mild_noise_keeps_stocks_bits(model, capsys):
    kernel = lambda: HMC(model, num_steps=3, trajectory_length=None)  # noqa: E731
    assert_same_run(run(kernel()), run(kernel(), cls=MCMC))
    assert not capsys.readouterr().err


@pytest.mark.full
def test_a_higher_target_bears_less_noise():
    model = offset(normal, -2e6)
    assert not is_float64(run(NUTS(model)))
    mcmc = run(NUTS(model, target_accept_prob=0.99))
    assert is_float64(mcmc) and mcmc.last_state.adapt_state.step_size > 0.05


def cast_inside():
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2])).astype(jnp.float32)
    numpyro.factor(
        "y", (CLICKED * jnp.log(rate) + (SHOWN - CLICKED) * jnp.log1p(-rate)).sum() + 3.6e7
    )


def only_in_float32():
    x = numpyro.sample("x", dist.Normal())
    total, _ = jax.lax.scan(lambda c, _: (c + x, None), jnp.zeros((), jnp.float32), length=2)
    numpyro.factor("y", 1e8 * (jnp.sin(total) ** 2 + jnp.cos(total) ** 2 - 1))


def own_key():
    clicks()
    feature = jax.random.normal(jax.random.key(1))
    numpyro.sample("y", dist.Normal(feature * numpyro.sample("w", dist.Normal())), obs=1.0)


def nearly_one():
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("passed", dist.Binomial(200_000_000, rate), obs=199_999_996)


def narrow_and_far():
    x = numpyro.sample("x", dist.Normal(1e6, 1))
    numpyro.sample("y", dist.Normal(x, 0.01), obs=1e6)


@pytest.mark.full_but("only_in_float32-fails in float64")
@pytest.mark.parametrize(
    "model, text",
    [
        (offset(normal, -1e17), "Even with float64.*huge constant"),
        (cast_inside, "Even with float64.*casts"),
        (only_in_float32, "fails in float64"),
        (own_key, "other random numbers"),
        (nearly_one, "'rate' is narrower than float32's"),
        (narrow_and_far, "'x' is narrower than float32's"),
    ],
)
def test_what_float64_cannot_help_is_refused(model, text):
    start = infer.init_to_median
    mcmc = LowMemMCMC(HMC(model, num_steps=3, trajectory_length=None, init_strategy=start), **SIZE)
    with pytest.raises(FloatingPointError, match=text):
        mcmc.run(KEY)
    assert mcmc.last_state is None


State = namedtuple("State", ["z", "rng_key", "potential_energy"])


class Settling(MCMCKernel):
    """It shows no potential. A fifth of its energy's way from 1e12 to `level` goes at each step."""

    sample_field = "z"

    def __init__(self, level):
        self.level = level

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return State({"x": jnp.zeros(())}, rng_key, jnp.asarray(1e12))

    def sample(self, state, model_args, model_kwargs):
        energy = self.level + 0.8 * (state.potential_energy - self.level)
        return state._replace(potential_energy=energy)


@pytest.mark.full
def test_a_users_kernel_is_judged_by_its_energy_where_it_has_settled():
    assert not is_float64(run(Settling(1e6)))
    steps = []
    callback = lambda progress: steps.append(progress.num_steps[0]) or len(steps) == 50  # noqa: E731
    assert is_float64(run(Settling(1e8), num_warmup=10**6, block_size=10, callback=callback))
    assert steps.count(10) == 2  # and not only at the end of warmup


@pytest.mark.parametrize("seed", range(6))
def test_the_measured_noise_is_that_of_the_rounding(seed):
    rng = np.random.default_rng(seed)
    step, scales = 2.0 ** rng.integers(-3, 3), 10 ** rng.uniform(-4, 2, 5).astype("f4")
    kernel = HMC(
        potential_fn=lambda z: jnp.square(z / scales).sum() / 2 + jnp.float32(step * 2**23)
    )
    request = types.SimpleNamespace(kernel=kernel, call=Arguments((), {}), chunking=Chunking())
    point = ChainPoint(scales * rng.standard_normal(5, "f4"), None, None, None)
    potential = Potential.of(request, None, point)
    noise = roughest_line(potential, point).roughness
    assert 0.4 < noise / (step / 12**0.5) < 1.7


@pytest.mark.full
def test_a_gaussian_model_is_called_as_often_as_under_stock():
    calls = []

    def counted():
        calls.append(normal())

    counts = [run(NUTS(counted), cls=cls) and len(calls) for cls in (MCMC, LowMemMCMC)]
    assert counts[1] == 2 * counts[0]


@pytest.mark.full_but("None-highest")
@pytest.mark.parametrize("users, seen", [(None, "highest"), ("tensorfloat32", "tensorfloat32")])
def test_products_are_full_unless_the_user_has_set_a_precision(users, seen):
    found = set()

    def model(x, y):
        found.add(jax.config.jax_default_matmul_precision)
        regression(x, y)

    with jax.default_matmul_precision(users):
        run(HMC(model, num_steps=1, trajectory_length=None), X, Y, num_warmup=3, num_samples=3)
        assert found == {seen} and jax.config.jax_default_matmul_precision == users
