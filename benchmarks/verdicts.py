"""The report's verdict on planted troubles, and on healthy runs, at 100,000 elements."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Session

# What the verdict must then say.
TROUBLES = {
    "a stuck chain": ("A stuck chain", "Chain 2"),
    "one bad element": ("The chains disagree", "x[777]"),
    "divergences": ("Divergences", ""),
    "full trees": ("Full trees", ""),
    "too few draws": ("Too few draws", ""),
}


def sampled(folder: Path, elements: int, draws: int) -> Iterator[Any]:
    """A real run of NUTS. The troubles are planted in its draws, or come from other settings."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC, Run, concat

    def model(has_funnel: bool = False) -> None:
        x = numpyro.sample("x", dist.Normal().expand([elements]))
        numpyro.deterministic("odds", jnp.exp(x[: elements // 10]).at[::2].set(1))
        if has_funnel:
            scale = jnp.exp(numpyro.sample("log_scale", dist.Normal(0, 3)))
            numpyro.sample("neck", dist.Normal(0, scale).expand([9]))

    def run(name: str, count: int, has_funnel: bool = False, **kernel: Any) -> Run:
        size = {"num_warmup": min(count, 300), "num_samples": count, "num_chains": 4}
        mcmc = LowMemMCMC(numpyro.infer.NUTS(model, **kernel), store=folder / name, **size)
        mcmc.run(jax.random.key(0), has_funnel)
        return mcmc.to_run()

    def with_chain_2(change: Any) -> Run:
        chains = [healthy.select(chains=chain) for chain in range(4)]
        return concat(x.map(change if n == 2 else dict) for n, x in enumerate(chains))

    yield
    healthy = run("healthy", draws)
    first = {name: np.asarray(x[2, 0]) for name, x in healthy.get_samples(True).items()}
    shallow = run("shallow", 120, has_funnel=True, max_tree_depth=5, target_accept_prob=0.4)
    runs = {
        "a stuck chain": lambda: with_chain_2(lambda _: first),
        "one bad element": lambda: with_chain_2(lambda d: d | {"x": d["x"].at[777].add(1)}),
        "divergences": lambda: shallow,
        "full trees": lambda: shallow,
        "too few draws": lambda: healthy.select(draws=slice(40)),
    }
    found: dict[str, Any] = {"healthy": healthy.report(folder / "report.html").headline}
    for name, (title, words) in TROUBLES.items():
        findings = runs[name]().report(folder / "report.html").findings
        found[name] = any(x.title == title and words in x.text for x in findings)
    yield found


def simulated(folder: Path, elements: int, runs: int, rho: float, draws: int) -> Iterator[Any]:
    """Sound AR(1) chains, of which only chance can make an element look bad."""
    import scipy.signal

    from numpyro_lowmem._diagnostics.screening import examine
    from numpyro_lowmem._diagnostics.tiled import find_sites
    from numpyro_lowmem._runtime.budget import Budget

    yield
    alarms = past_the_usual = 0
    for seed in range(runs):
        noise = np.random.default_rng(seed).standard_normal((4, draws, elements), np.float32)
        noise[:, 1:] *= np.sqrt(1 - rho**2)
        x = scipy.signal.lfilter(np.float32([1]), np.float32([1, -rho]), noise, axis=1)
        (health,) = examine(find_sites({"x": x}), Budget.of())
        alarms += health.fails
        past_the_usual += bool(health.above_usual_r_hat or health.below_usual_ess)
    yield {"alarms": alarms, "past_the_usual": past_the_usual}


def suite(session: Session) -> None:
    elements, runs = session.size(100_000, 2000), session.size(100, 2)
    own = {"NUTS": {"elements": elements, "draws": 500}}
    found = session.measure("verdicts:sampled", own)["NUTS"].extra
    session.judge("a healthy run: alarms", float(found["healthy"] != "Converged"), 0)
    session.judge("planted troubles that are named", sum(map(found.get, TROUBLES)), None, 5)
    chains = {
        "independent, ESS 600": {"rho": 0.0, "draws": 150},
        "correlated, ESS 530": {"rho": 0.5, "draws": 400},
    }
    for name, result in session.measure(
        "verdicts:simulated", chains, elements=elements, runs=runs
    ).items():
        session.judge(f"{runs} sound runs, {name}: alarms", result.extra["alarms"], runs / 10)
        session.judge("the same: past the usual limits somewhere", result.extra["past_the_usual"])
