"""`numpyro-lowmem run`, in real processes."""

import signal
import subprocess
import sys

import pytest


@pytest.fixture
def run(tmp_path):
    def run(source, *line):
        (tmp_path / "script.py").write_text(source)
        command = [sys.executable, "-m", "numpyro_lowmem", "run", *line]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.full_but("import numpyro_lowmem._mcmc.mcmc")
@pytest.mark.parametrize("first", ["", "import numpyro_lowmem._mcmc.mcmc"])
def test_a_script_gets_the_drop_ins_its_arguments_and_its_own_jax_settings(run, first):
    source = f"""
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
{first}
from numpyro.infer import MCMC
import jax, numpyro
from numpyro_lowmem._runtime.options import current_options
numpyro.set_host_device_count(3)
now = current_options()
print(__name__, sys.argv, MCMC.__name__, jax.numpy.zeros(1).dtype, jax.local_device_count("cpu"))
print(now.memory_budget, now.jit_updates, now.device)
sys.exit(7)
"""
    flags = ["--memory-budget", "2 MB", "--no-jit-updates", "--device", "cpu"]
    done = run(source, *flags, "script.py", "--device", "--", "-m")
    assert done.returncode == 7, done.stderr
    assert done.stdout.splitlines() == [
        "__main__ ['script.py', '--device', '--', '-m'] LowMemMCMC float64 3",
        "2000000 False cpu",
    ]


@pytest.mark.parametrize(
    "source",
    [
        "import helper; print(helper.__name__, __file__)",
        "def f(): 1 / 0\nf()",
        "raise SystemExit('why')",
        "def (",
        f"import os; os.kill(os.getpid(), {int(signal.SIGTERM)})",
        "import atexit, pickle\nclass A: pass\natexit.register(lambda: print(pickle.dumps(A)))",
    ],
)
def test_it_ends_as_python_would(run, tmp_path, source):
    (tmp_path / "helper.py").touch()
    ours = run(source, "script.py")
    plain = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


@pytest.mark.full
def test_the_kernel_flag_runs_nuts_as_ours_or_says_why_not(run):
    source = """
import jax, numpyro
from numpyro.infer import MCMC, NUTS
for adapts in (True, False):
    kernel = NUTS(potential_fn=jax.numpy.square, adapt_step_size=adapts)
    mcmc = MCMC(kernel, num_warmup=10, num_samples=10, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=1.0)
    print(type(mcmc.last_state).__name__)
"""
    done = run(source, "--kernel", "low-rank", "script.py")
    assert done.stdout.split() == ["LowRankState", "HMCState"], done.stderr
    assert done.stderr.count("numpyro-lowmem:") == done.stderr.count("adapt_step_size=False") == 1


def test_a_module_runs(run):
    assert run("import sys; print(__name__, sys.argv[1:])", "-m", "script", "a").stdout == (
        "__main__ ['a']\n"
    )


@pytest.mark.parametrize(
    "line, message",
    [
        ([], "name the script"),
        (["other.py"], "no file 'other.py'"),
        (["-m", "other"], "no module 'other'"),
        (["--memory-budget", "lots", "script.py"], "Cannot read memory_budget"),
        (["--kernel", "lowrank", "script.py"], "invalid choice: 'lowrank'"),
    ],
)
def test_a_bad_line_is_refused_before_the_script_starts(run, line, message):
    done = run("print('ran')", *line)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
