"""Resuming the same run, and refusing any other."""

import json
import runpy
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, BarkerMH, init_to_median

from numpyro_lowmem import LowMemMCMC, LowMemWarning, ResumeError, StoreError, open_run
from tests.support import (
    KEY,
    Walk,
    X,
    Y,
    assert_identical,
    assert_same_run,
    snapshot,
    stop_after,
    walk,
    walk_start,
)


def resumable(store, **settings):
    return walk(**{"store": store, "if_exists": "resume", "block_size": 8, **settings})


@pytest.mark.full
@pytest.mark.parametrize("calls", [1, 2, 4])
def test_a_stopped_run_resumes_under_another_block_size_and_path(calls, store, tmp_path):
    settings = {"thinning": 3, "num_samples": 100, "collect_fields": {"z.b": "moments"}}
    resumable(store, callback=stop_after(calls), block_size=2, **settings)
    assert not open_run(store).complete
    moved = shutil.move(store, tmp_path / "elsewhere")
    ours, whole = resumable(moved, block_size=5, memory_budget="1MB", **settings), walk(**settings)
    assert_same_run(ours, whole)
    assert_identical(*(vars(run.get_moments(True)["b"]) for run in (ours, whole)))


def test_a_complete_run_loads_without_compiling_or_writing(store, compilations):
    first = resumable(store)
    before = snapshot(store)
    compilations.clear()
    again = resumable(store)
    assert_same_run(again, first)
    assert_identical(again.last_state, first.last_state)
    assert snapshot(store) == before and not any("advance" in name for name in compilations)


def test_more_samples_extend_a_finished_run(store):
    resumable(store, num_samples=21, thinning=2)
    for wrong in (11, 60):
        with pytest.raises(ResumeError, match="num_samples can only grow"):
            resumable(store, num_samples=wrong, thinning=2)
    assert_same_run(
        resumable(store, num_samples=61, thinning=2), walk(MCMC, num_samples=61, thinning=2)
    )
    assert open_run(store).num_draws == (30, 30)


@pytest.mark.full
@pytest.mark.parametrize("crash_at", [1, 3, 9, 14])
def test_each_call_of_a_script_resumes_from_its_own_segment(crash_at, store):
    def script(**settings):
        mcmc, batches = walk(run=False, **settings), []
        mcmc.warmup(KEY, init_params=walk_start())
        for seed in range(3):
            mcmc.run(jax.random.key(seed), init_params=walk_start())
            mcmc.post_warmup_state = mcmc.last_state
            batches.append(mcmc.get_samples())
        return batches

    is_time = stop_after(crash_at)
    settings = {"store": store, "if_exists": "resume", "block_size": 8}
    with pytest.raises(ZeroDivisionError):
        script(callback=lambda progress: is_time(progress) and 1 / 0, **settings)
    assert_identical(script(**settings), script(cls=MCMC))
    assert [segment.complete for segment in open_run(store).segments] == [True] * 3


def fit(store, key=KEY, y=Y, x=X, scale=2.0, shift=0.0, kernel=BarkerMH, start=None, **settings):
    def model(y):
        slope = numpyro.sample("slope", dist.Normal(0, scale))
        numpyro.deterministic("shifted", slope + shift)
        numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)

    settings = {"num_warmup": 10, "num_samples": 10, "block_size": 5, **settings}
    mcmc = LowMemMCMC(kernel(model), store=store, if_exists="resume", **settings)
    mcmc.run(key, y, init_params=start)
    return mcmc


@pytest.fixture(scope="module")
def half_done(tmp_path_factory):
    path = tmp_path_factory.mktemp("half") / "run.zarr"
    fit(path, callback=stop_after(3))
    return path


def nudged(values):
    changed = values.copy()
    changed[3] = np.nextafter(changed[3], np.float32(9))
    return changed


@pytest.mark.full_but("change10-kernel was BarkerMH and is HMC")
@pytest.mark.parametrize(
    "change, text",
    [
        ({"key": jax.random.key(8)}, "rng_key was"),
        ({"num_warmup": 11}, "num_warmup was 10 and is 11"),
        ({"thinning": 2}, "thinning was 1 and is 2"),
        ({"num_chains": 3}, "num_chains was 1 and is 3"),
        ({"y": nudged(Y)}, r"the model's args\[0\]"),
        ({"x": nudged(X)}, "closed-over array x"),
        ({"scale": 3.0}, "log density of 'slope'"),
        ({"scale": 2.00001}, "traced program differs"),
        ({"shift": 1.0}, "the value of 'shifted'"),
        ({"start": {"slope": 0.5}}, "init_params was None"),
        ({"kernel": HMC}, "kernel was BarkerMH and is HMC"),
        ({"kernel": lambda m: BarkerMH(m, step_size=0.5)}, "step_size was 1.0 and is 0.5"),
        ({"kernel": lambda m: BarkerMH(m, init_strategy=init_to_median)}, "init_to_median"),
        ({"collect_fields": ["z.slope"]}, "'shifted' was float32.* and is not collected"),
        ({"collect_fields": {"z.slope": "float16"}}, "kept as float16"),
        ({"postprocess_fn": lambda z: z}, "postprocess_fn was absent"),
    ],
)
def test_another_run_is_refused_with_what_differs(change, text, half_done):
    before = snapshot(half_done)
    with pytest.raises(ResumeError, match=text):
        fit(half_done, **change)
    assert snapshot(half_done) == before


@pytest.mark.full
def test_another_precision_is_refused(half_done):
    with jax.enable_x64(), pytest.raises(ResumeError, match="x64 was False and is True"):
        fit(half_done)


def test_a_changed_setting_of_a_users_kernel_is_refused(store):
    resumable(store, callback=stop_after(2))
    with pytest.raises(ResumeError, match="scale was 1.0 and is 2.0"):
        resumable(store, kernel=Walk(2.0))


@pytest.mark.full
def test_another_version_resumes_with_a_warning_but_still_checks_the_data(
    half_done, store, tmp_path, monkeypatch
):
    shutil.copytree(half_done, store)
    monkeypatch.setattr(jax, "__version__", "9.9")
    with pytest.raises(ResumeError, match="closed-over array x"):
        fit(store, x=nudged(X))
    with pytest.warns(LowMemWarning, match="jax was .* and is 9.9.*bit-identical"):
        resumed = fit(store)
    assert_same_run(resumed, fit(tmp_path / "whole"))


SCRIPT = """
import sys, jax, numpy as np, numpyro, numpyro.distributions as dist
from numpyro_lowmem import LowMemMCMC
data, tags = np.array([-1.0, 0.5, 2.0]), np.array([{{"red", "green", "blue"}}] * 3)
def {name}(unused):  # {name}
    loc = numpyro.sample("loc", dist.Normal().expand([2]).to_event())
    with numpyro.plate("rows", 3):
        c = numpyro.sample("c", dist.Bernoulli(0.3), infer={{"enumerate": "parallel"}})
        d = numpyro.sample("d", dist.Bernoulli(0.6), infer={{"enumerate": "parallel"}})
        numpyro.sample("y", dist.Normal(loc[c] + d, 1), obs=data)
kernel = numpyro.infer.HMC({name}, num_steps=2, trajectory_length=None)
mcmc = LowMemMCMC(kernel, num_warmup=5, num_samples={draws}, store=sys.argv[1], if_exists="resume")
mcmc.run(jax.random.key(0), tags)
"""


@pytest.mark.full
def test_names_comments_and_hash_seeds_are_no_mismatch(store, tmp_path, monkeypatch):
    first, second = tmp_path / "first.py", tmp_path / "second.py"
    first.write_text(SCRIPT.format(name="first", draws=5))
    second.write_text("\n" + SCRIPT.format(name="second", draws=10))
    monkeypatch.setattr(sys, "argv", [str(first), str(store)])
    runpy.run_path(str(first))
    monkeypatch.setenv("PYTHONHASHSEED", "random")  # and so not that of this process
    subprocess.run([sys.executable, second, store], check=True)
    assert open_run(store).num_draws == (10,)


def test_a_store_of_a_newer_format_is_refused_by_every_door(store):
    resumable(store)
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["numpyro_lowmem"]["format_version"] = 99
    (store / "zarr.json").write_text(json.dumps(root))
    for attempt in (open_run, resumable, lambda s: resumable(s, if_exists="overwrite")):
        with pytest.raises(StoreError, match="format version 99.*Upgrade"):
            attempt(store)


@pytest.mark.full
def test_a_run_whose_site_overflowed_resumes(store):
    settings = {"collect_fields": {"z.a": "float16"}, "kernel": Walk(1e6)}
    with pytest.warns(LowMemWarning, match="overflows float16"):
        resumable(store, callback=stop_after(4), **settings)
    assert_same_run(resumable(store, **settings), walk(kernel=Walk(1e6)))


@pytest.mark.full
def test_a_state_of_bfloat16_and_legacy_keys_round_trips(store):
    class Half(Walk):
        def sample(self, state, model_args, model_kwargs):
            state = super().sample(state, model_args, model_kwargs)
            return state._replace(z=state.z.astype(jnp.bfloat16))

    def run(**settings):
        mcmc = walk(kernel=Half(), num_chains=1, run=False, **settings)
        mcmc.run(jax.random.PRNGKey(0), init_params=jnp.zeros(2, jnp.bfloat16))
        return mcmc

    run(store=store, block_size=8, callback=stop_after(4))
    assert_same_run(run(store=store, if_exists="resume"), run())
