"""`collect_fields` in a run. The grammar itself is in tests/collect."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC

from numpyro_lowmem import LowMemMCMC, open_run
from tests.support import KEY, assert_identical, regression, walk

SHORT = {"num_warmup": 30, "num_samples": 30, "progress_bar": False}


def kernel(model=regression):
    return HMC(model, num_steps=4, trajectory_length=None)


def test_rules_change_what_is_kept_and_never_the_chain(store):
    stock = MCMC(kernel(), **SHORT)
    stock.run(KEY, extra_fields=("adapt_state.step_size", "z.sigma"))
    rules = {"z": {"beta": "float16", "mu": "moments"}, "adapt_state": ["step_size"]}
    ours = LowMemMCMC(kernel(), collect_fields=rules, store=store, block_size=7, **SHORT)
    ours.run(KEY, extra_fields=("z.sigma",))
    full = jax.device_get(stock.get_samples())
    rounded = full["beta"].astype(np.float16).astype(np.float32)
    for reader in (ours, open_run(store)):
        assert_identical(reader.get_samples(), {"beta": rounded, "sigma": full["sigma"]})
        assert_identical(reader.get_extra_fields(), stock.get_extra_fields())
        mu = reader.get_moments()["mu"]
        np.testing.assert_allclose(mu.mean, full["mu"].mean(0, dtype=np.float64), rtol=1e-12)
        np.testing.assert_allclose(mu.var, full["mu"].var(0, dtype=np.float64), rtol=1e-10)
        assert mu.count == 30
    assert_identical(ours.last_state, stock.last_state)


@pytest.mark.full
def test_a_dropped_deterministic_is_never_computed():
    calls = []

    def spy(x):
        calls.append(x)
        return x

    def model():
        x = numpyro.sample("x", dist.Normal())
        still = jax.lax.stop_gradient(x)
        numpyro.deterministic("costly", jax.pure_callback(spy, jax.typeof(still), still))

    counts = {}
    for name, rules in {"kept": None, "dropped": ["~z.costly"]}.items():
        mcmc = LowMemMCMC(kernel(model), collect_fields=rules, **SHORT)
        mcmc.warmup(KEY)
        calls.clear()
        mcmc.run(KEY)
        counts[name] = len(calls)
    assert counts == {"kept": 30, "dropped": 0}


@pytest.mark.full
@pytest.mark.parametrize(
    "rules, sites, extra",
    [
        (["z.a"], {"a"}, {"diverging"}),
        (["i"], {"a", "b"}, {"diverging", "i"}),
        (["~diverging", "~i"], {"a", "b"}, set()),
        (["~z"], set(), {"diverging"}),
        (["z.b", "*_key"], {"b"}, {"diverging", "rng_key"}),
    ],
)
def test_names_are_paths_into_the_state(rules, sites, extra):
    mcmc = walk(collect_fields=rules, num_chains=1)
    assert (set(mcmc.get_samples()), set(mcmc.get_extra_fields())) == (sites, extra)


@pytest.mark.parametrize(
    "rules, text",
    [
        (["a"], "Did you mean 'z.a'"),
        (["z.aa"], "Did you mean 'z.a'"),
        (["~z.c*"], "No site or field matches 'z.c\\*'"),
        ({"i": "float16"}, "it is an integer"),
        ({"z.a": True}, r"collect_fields=\['z.a'\]"),
    ],
)
def test_a_bad_rule_is_refused_before_the_store_is_made(rules, text, store):
    with pytest.raises(ValueError, match=text):
        walk(collect_fields=rules, store=store)
    assert not store.exists()
