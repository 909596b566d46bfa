"""Kill unedited scripts under `numpyro-lowmem run --store`, and compare with stock's unbroken run.

    pip install pymc bambi
    python -m tools.unedited [--kernel low-rank] [CASE ...]

Each script is killed three times while it samples. It exits with 1 on a difference. With our kernel
the draws must be those of its own unbroken run, and their means and variances agree with stock's.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpyro.diagnostics import effective_sample_size

from numpyro_lowmem import open_run

KILLS = 3
# In standard errors. Chance passes it about once in 200 scripts of 10,000 comparisons.
MAX_ERROR = 5
DATA = """
import hashlib, sys
import numpy as np

rng = np.random.default_rng(0)
group, x = rng.integers(2000, size=8000), rng.normal(size=8000)
y = x + rng.normal(size=2000)[group] + rng.normal(size=8000)


def show(draws):
    for name in sorted(draws):
        print("result", name, hashlib.sha256(np.asarray(draws[name]).tobytes()).hexdigest())


def keep(posterior):
    np.savez(sys.argv[1], **{name: np.asarray(x) for name, x in posterior.items()})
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
keep(mcmc.get_samples(group_by_chain=True))
""",
    "PyMC": """
import pymc

with pymc.Model():
    effect = pymc.Normal("effect", shape=2000)
    pymc.Normal("y", pymc.Normal("slope") * x + effect[group], pymc.HalfNormal("noise"), observed=y)
    tree = pymc.sample(4000, tune=200, chains=2, nuts_sampler="numpyro", random_seed=0,
                       progressbar=False, compute_convergence_checks=False)
show({**tree.posterior.data_vars, **tree.sample_stats.data_vars})
keep(tree.posterior.data_vars)
""",
    "Bambi": """
import bambi, pandas

table = pandas.DataFrame({"x": x, "y": y, "group": group % 300})[:1500]
model = bambi.Model("y ~ x + (1|group)", table)
tree = model.fit(6000, 200, chains=2, inference_method="numpyro", random_seed=0, progressbar=False,
                 compute_convergence_checks=False)
show({**tree.posterior.data_vars, **tree.sample_stats.data_vars})
keep(tree.posterior.data_vars)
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


def largest_error(ours: Path, stock: Path) -> float:
    """The largest difference of an element's mean or variance, in Monte Carlo standard errors."""

    def estimates(draws: np.ndarray) -> np.ndarray:
        """Each moment, and the variance of its estimate."""
        draws = draws.reshape(*draws.shape[:2], -1).astype(float)
        both = np.concatenate([draws, np.square(draws - draws.mean((0, 1)))], axis=2)
        return np.stack([both.mean((0, 1)), both.var((0, 1)) / effective_sample_size(both)])

    errors = []
    with np.load(ours) as one, np.load(stock) as other:
        for name in other:
            (a, a_variance), (b, b_variance) = estimates(one[name]), estimates(other[name])
            errors.append(np.max(np.abs(a - b) / np.sqrt(a_variance + b_variance)))
    return float(np.max(errors))


def check(name: str, kernel: str, folder: Path) -> bool:
    (script := folder / "script.py").write_text(DATA + CASES[name])
    our_draws, stock_draws = folder / "ours.npz", folder / "stock.npz"
    command = [sys.executable, "-m", "numpyro_lowmem", "run", "--kernel", kernel]
    # The budget makes blocks small, so that there are commits to be killed between.
    flags = ["--store", str(folder / "runs"), "--if-exists", "resume", "--memory-budget", "20MB"]
    ours = [*command, *flags, str(script), str(our_draws)]
    store = folder / "runs" / "000-mcmc.zarr"
    kills = [kill_after_a_commit(ours, store) for _ in range(KILLS)]
    found, unbroken = results(ours), results([sys.executable, str(script), str(stock_draws)])
    agrees, comparison = True, ""
    if kernel != "stock":
        error = largest_error(our_draws, stock_draws)
        agrees = error < MAX_ERROR and found != unbroken
        comparison = f"; moments within {error:.1f} standard errors of stock's"
        unbroken = results([*command, str(script), str(our_draws)])
    identical = bool(found) and found == unbroken
    print(
        f"{name}: killed at {kills} draws; {len(found)} arrays; identical: {identical}{comparison}"
    )
    return identical and agrees


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--kernel", choices=["stock", "low-rank"], default="stock")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    arguments = parser.parse_args()
    failed = False
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            failed |= not check(name, arguments.kernel, Path(folder))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
