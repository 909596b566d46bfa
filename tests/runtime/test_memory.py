"""How much memory there is, and turning the checks of it off."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_lowmem as lowmem
from numpyro_lowmem import options
from numpyro_lowmem._cli import main
from numpyro_lowmem._runtime import budget
from numpyro_lowmem._store import host
from tests import processes
from tests.support import KEY, assert_identical, walk

MiB, GiB = 2**20, 2**30
X = np.linspace(0, 1, 300_000, dtype="f4")


@pytest.fixture
def machine(monkeypatch):
    """It has 16 GiB, no cgroup and no SLURM, and this process holds 1 GiB besides mapped files."""
    state = SimpleNamespace(total=16 * GiB, available=10 * GiB, wired=3 * GiB)
    own = SimpleNamespace(rss=3 * GiB, shared=2 * GiB)
    process = SimpleNamespace(memory_info=lambda: own)
    system = SimpleNamespace(virtual_memory=lambda: state, Process=lambda: process)
    monkeypatch.setattr(budget, "psutil", system)
    monkeypatch.setattr(budget, "cgroup_headroom", lambda: ())
    monkeypatch.setattr(budget, "os", SimpleNamespace(environ={}, cpu_count=os.cpu_count))
    return state


@pytest.mark.parametrize("platform, expected", [("darwin", 10 * GiB), ("linux", GiB)])
def test_what_macos_can_compress_counts_as_available(platform, expected, machine, monkeypatch):
    monkeypatch.setattr(budget, "sys", SimpleNamespace(platform=platform))
    machine.available = GiB
    assert budget.available_memory() == expected


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, 3 * GiB),
        ({"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "3"}, 5 * GiB),
        ({"SLURM_MEM_PER_NODE": "512"}, 0),
        ({"SLURM_MEM_PER_NODE": "999999"}, 10 * GiB),
        ({"SLURM_MEM_PER_NODE": "0"}, 10 * GiB),
        ({"SLURM_MEM_PER_NODE": ""}, 10 * GiB),
    ],
)
def test_a_slurm_job_without_a_cgroup_has_its_own_limit(variables, expected, machine):
    budget.os.environ.update(variables)
    assert budget.available_memory() == expected


@pytest.mark.parametrize(
    "line, mount, files",
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_limit_on_an_enclosing_cgroup_counts_and_its_page_cache_does_not(
    tmp_path, line, mount, files
):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{line}\n")
    for level, limit in (("job", "1000"), ("job/step", "max")):
        group = tmp_path / "sys/fs/cgroup" / mount / level
        group.mkdir(parents=True)
        (group / files[0]).write_text(limit)
        (group / files[1]).write_text("900")
        (group / "memory.stat").write_text(f"{files[2]} 500\n")
    assert list(budget.cgroup_headroom(tmp_path)) == [600]


def line(x=X):
    slope = numpyro.sample("slope", dist.Normal().expand([2]).to_event())
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", slope[0] * x)), obs=x)


def sample(**settings):
    kernel = HMC(line, num_steps=1, trajectory_length=None, adapt_step_size=False)
    mcmc = lowmem.LowMemMCMC(kernel, num_warmup=0, num_samples=2, progress_bar=False, **settings)
    mcmc.run(KEY, X)
    return mcmc.to_numpy()


def on_a_worker():
    with ThreadPoolExecutor(1) as pool:
        return sample(executor=pool)


def fit():
    svi = lowmem.LowMemSVI(line, AutoNormal(line), numpyro.optim.Adam(0.1), Trace_ELBO())
    return svi.fit(KEY, 2, model_args=(X,), progress_bar=False).params


def start_a_low_rank_guide():
    def model():
        numpyro.sample("x", dist.Normal().expand([4000]))

    guide = lowmem.AutoLowRank(model, rank=30)
    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    return svi.get_params(svi.init(KEY))


def collect():
    with lowmem.SampleCollector(2) as collector:
        collector.append({"x": np.stack([X, X])})
    return collector.to_numpy()


SLOPES = {"slope": np.ones((2, 2), "f4")}
CALLS = {
    "sampling": sample,
    "on a worker": on_a_worker,
    "a fit": fit,
    "a rank": start_a_low_rank_guide,
    "prediction": lambda: np.asarray(lowmem.BatchedPredictive(line, SLOPES)(KEY, X)["mu"]),
    "the log-likelihood": lambda: np.asarray(lowmem.log_likelihood(line, SLOPES, X)["y"]),
    "a collector": collect,
}


@pytest.mark.full_but("a collector")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_wrong_refusal_names_the_option_that_turns_it_off(call, machine):
    expected = call()
    machine.available = 1000
    with pytest.raises((MemoryError, ValueError), match=r"options\(check_memory=False\)"):
        call()
    with options(check_memory=False):
        assert_identical(call(), expected)


@pytest.mark.full
def test_loading_is_checked_unless_that_is_off_for_the_block_or_the_process(
    machine, store, monkeypatch
):
    monkeypatch.setattr(host, "LOADED_SITE_BYTES", MiB)
    draws = walk(size=5000, store=store).get_samples()["a"]
    expected, machine.available = np.array(draws), 1000
    with pytest.raises(MemoryError, match=r"options\(check_memory=False\)"):
        np.array(draws)
    for setting in (options, lowmem.install):
        with setting(check_memory=False):
            assert_identical(np.array(draws), expected)
            with options(check_memory=True), pytest.raises(MemoryError):
                np.array(draws)


@pytest.mark.full
def test_an_object_remembers_it_and_a_forecast_still_tells(machine, monkeypatch):
    monkeypatch.setattr(host, "LOADED_SITE_BYTES", MiB)
    with options(check_memory=False):
        mcmc = walk(size=5000, run=False)
    machine.available = 1000
    start = {"a": np.zeros((2, 5000), "f4")}
    assert not mcmc.forecast(init_params=start).fits
    (again := pickle.loads(pickle.dumps(mcmc))).run(KEY, init_params=start)
    assert again.to_numpy()["a"].shape == (80, 5000)


def test_a_budget_that_was_given_is_still_kept():
    with options(check_memory=False), pytest.raises(ValueError, match="too small") as caught:
        walk(size=5000, memory_budget=1000)
    assert "check_memory" not in str(caught.value)


def test_text_is_not_taken_for_true():
    with (
        pytest.raises(ValueError, match="True or False, not 'False'"),
        options(check_memory="False"),
    ):
        pass


def test_the_command_turns_it_off(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import {budget.__name__} as memory; print(memory.checks_memory())")
    assert processes.run(main, ["run", "--no-check-memory", str(script)]) == "False\n"
