"""One small script for each driver, with the edits that a user might make to it."""

import dataclasses
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import infer
from numpyro.infer.autoguide import AutoNormal

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI, open_run
from numpyro_lowmem._runtime import timing

_rng = np.random.default_rng(0)
X = _rng.normal(size=(20, 2)).astype("f4")
# Far from zero, so that a change of the model is small beside the log density.
Y = (5000 + 30 * X[:, 0] + _rng.normal(size=20)).astype("f4")
DRAWS = {"level": _rng.normal(5000, 1, 120).astype("f4"), "slope": _rng.normal(30, 1, 120)}
STEPS = 120

PACE = {"seconds": 0.0, "mark": None}
"""How long each evaluation of a `paced` model takes, and a file to which it adds a byte."""


def _pause():
    time.sleep(PACE["seconds"])
    if PACE["mark"]:
        with open(PACE["mark"], "a") as file:
            file.write(".")


@dataclasses.dataclass(frozen=True)
class Script:
    """What a user has written. Each field is something that they might edit."""

    column: int = 0
    is_swapped: bool = False
    prior_scale: float = 1000.0
    noise: float = 10.0
    family: type = dist.Normal
    x: np.ndarray = dataclasses.field(default_factory=X.copy)
    key: int = 0
    is_reordered: bool = False
    has_dead_code: bool = False
    notes: object = None
    budget: str | None = None
    paced: bool = False

    def model(self):
        def model(x, y=None, notes=None):
            level = numpyro.sample("level", dist.Normal(0, 10_000))
            slope = numpyro.sample("slope", dist.Normal(0, self.prior_scale))
            if self.has_dead_code:
                jnp.sin(slope) * np.arange(3)
            if self.paced:
                jax.debug.callback(lambda _: _pause(), slope)
            if self.is_swapped:
                level, slope = slope, level
            effect = slope * x[:, self.column]
            mean = effect + level if self.is_reordered else level + effect
            numpyro.sample("y", self.family(mean, self.noise), obs=y)

        return model

    def sample(self, store=None, kernel=None, **settings):
        kernel = (kernel or _hmc)(self.model())
        settings = {"num_warmup": 0, "num_samples": STEPS, "progress_bar": False, **settings}
        mcmc = LowMemMCMC(kernel, memory_budget=self.budget, **_kept(store), **settings)
        mcmc.run(jax.random.key(self.key), self.x, Y, notes=self.notes)
        return mcmc.get_samples()

    def predict(self, store=None, draws=DRAWS, **settings):
        predictive = BatchedPredictive(
            self.model(), draws, memory_budget=self.budget, **_kept(store), **settings
        )
        return predictive(jax.random.key(self.key), self.x, notes=self.notes)

    def fit(self, store=None, guide=AutoNormal, optimiser=None, loss=None):
        model, optimiser = self.model(), optimiser or numpyro.optim.Adam(0.05)
        svi = LowMemSVI(model, guide(model), optimiser, loss or infer.Trace_ELBO())
        result = svi.fit(
            jax.random.key(self.key),
            STEPS,
            model_args=(self.x, Y),
            model_kwargs={"notes": self.notes},
            progress_bar=False,
            **_kept(store),
        )
        return {"losses": result.losses, **result.params}


def _hmc(model):
    return infer.HMC(model, num_steps=1, trajectory_length=None, adapt_step_size=False)


def _kept(store):
    return {} if store is None else {"store": store, "if_exists": "resume"}


def committed(store):
    return min(open_run(store).num_draws)


def run_slowly(driver, store, commit_seconds):
    """For a child process. It takes seconds, and all its draws would make one block."""
    PACE.update(seconds=0.05, mark=mark_of(store))
    timing.COMMIT_SECONDS, timing.CALL_SECONDS = commit_seconds, 0.05
    getattr(Script(paced=True), driver)(store)


def mark_of(store):
    return Path(store).with_suffix(".mark")
