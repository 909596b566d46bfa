"""Kill unedited scripts under `numpyro-lowmem run --store`, and compare with stock's unbroken run.

    pip install pymc bambi
    python -m tools.unedited [CASE ...]

Each script is killed three times while it samples. It exits with 1 on a difference.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from numpyro_lowmem import open_run

KILLS = 3
DATA = """
import hashlib
import numpy as np

rng = np.random.default_rng(0)
group, x = rng.integers(2000, size=8000), rng.normal(size=8000)
y = x + rng.normal(size=2000)[group] + rng.normal(size=8000)


def show(draws):
    for name in sorted(draws):
        print("result", name, hashlib.sha256(np.asarray(draws[name]).tobytes()).hexdigest())
"""
CASES = {
    "NumPyro": """
import jax, numpyro, numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

def model(y=None):
    effect = numpyro.sample("effect", dist.Normal().expand([2000]))
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * x + effect[group]), obs=y)

mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=5000, num_chains=2, progress_bar=False)
mcmc.run(jax.random.key(0), y)
show(mcmc.get_samples() | Predictive(model, mcmc.get_samples())(jax.random.key(1)))
""",
    "PyMC": """
import pymc

with pymc.Model():
    effect = pymc.Normal("effect", shape=2000)
    pymc.Normal("y", pymc.Normal("slope") * x + effect[group], pymc.HalfNormal("noise"), observed=y)
    tree = pymc.sample(4000, tune=200, chains=2, nuts_sampler="numpyro", random_seed=0,
                       progressbar=False, compute_convergence_checks=False)
show({**tree.posterior.data_vars, **tree.sample_stats.data_vars})
""",
    "Bambi": """
import bambi, pandas

table = pandas.DataFrame({"x": x, "y": y, "group": group % 300})[:1500]
model = bambi.Model("y ~ x + (1|group)", table)
tree = model.fit(6000, 200, chains=2, inference_method="numpyro", random_seed=0, progressbar=False,
                 compute_convergence_checks=False)
show({**tree.posterior.data_vars, **tree.sample_stats.data_vars})
""",
}


def results(command: list[str]) -> list[str]:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return [line for line in done.stdout.splitlines() if line.startswith("result")]


def committed(store: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return sum(open_run(store).num_draws)
    return 0


def kill_after_a_commit(command: list[str], store: Path) -> int:
    """The draws that the store then has."""
    before = committed(store)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while committed(store) == before and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    if open_run(store).complete:
        raise RuntimeError("The script had finished sampling, so that kill shows nothing.")
    return committed(store)


def main() -> int:
    failed = False
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "script.py")).write_text(DATA + CASES[name])
            # The budget makes blocks small, so that there are commits to be killed between.
            flags = [
                "--store",
                folder + "/runs",
                "--if-exists",
                "resume",
                "--memory-budget",
                "20MB",
            ]
            ours = [sys.executable, "-m", "numpyro_lowmem", "run", *flags, str(script)]
            store = Path(folder, "runs", "000-mcmc.zarr")
            kills = [kill_after_a_commit(ours, store) for _ in range(KILLS)]
            found, stock = results(ours), results([sys.executable, str(script)])
        print(f"{name}: killed at {kills} draws; {len(stock)} arrays; identical: {found == stock}")
        failed |= found != stock or not stock
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
