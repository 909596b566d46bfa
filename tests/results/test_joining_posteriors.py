"""`concat` joins the runs of one posterior, and others only when it is asked to."""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_lowmem import LowMemMCMC, concat, open_run
from numpyro_lowmem._results.recompute import model_digest
from numpyro_lowmem._runtime.types import Arguments
from tests.support import Walk, X, Y

SCALE = 1.0


def line(x, y, centre=0.0):
    slope = numpyro.sample("slope", dist.Normal(centre, SCALE))
    numpyro.sample("y", dist.Normal(slope * x), obs=y)


def robust_line(x, y):
    numpyro.sample("y", dist.Cauchy(numpyro.sample("slope", dist.Normal()) * x), obs=y)


def closing_over(y):
    return lambda: line(X, y)


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """A run of a model under a key of its own. The kernel is quick, and never looks at it."""
    keys = itertools.count()

    def run(where, model, *args, **kwargs):
        store = tmp_path_factory.mktemp("run") / "run.zarr"
        kernel = Walk()
        kernel.model = model
        named = store if "store" in where else None
        mcmc = LowMemMCMC(kernel, num_warmup=0, num_samples=8, store=named, progress_bar=False)
        mcmc.run(jax.random.key(next(keys)), *args, init_params={"slope": 0.0}, **kwargs)
        found = open_run(store) if named else mcmc.to_run()
        if "copy" not in where:
            return found
        found.save(store.with_name("copy.zarr"))
        return open_run(store.with_name("copy.zarr"))

    return run


@pytest.fixture(scope="module")
def firsts(sampled):
    places = ("memory", "store", "copy of memory", "copy of a store")
    return [sampled(where, line, X, Y) for where in places]


@pytest.mark.full_but("another model-memory")
@pytest.mark.parametrize("where", ["memory", "store"])
@pytest.mark.parametrize(
    "call",
    [(line, X, -Y), (line, Y, X), (line, X, Y, 5.0), (robust_line, X, Y)],
    ids=["other data", "swapped data", "another number", "another model"],
)
def test_another_posterior_is_refused_unless_it_is_asked_for(call, where, firsts, sampled):
    other = sampled(where, *call)
    for first in firsts:
        with pytest.raises(ValueError, match="different data.*mix_posteriors=True"):
            concat([first, other], "draw")
    mixed = concat([firsts[1], other], mix_posteriors=True)
    assert mixed.num_draws == (8, 8)
    with pytest.raises(ValueError, match="itself a mixture"):
        concat([mixed, firsts[0]])


@pytest.mark.full
def test_runs_of_one_posterior_join_wherever_they_are_and_however_it_is_spelled(firsts, sampled):
    for runs in itertools.permutations(firsts, 2):
        assert concat(runs).num_chains == 2
    others = (
        sampled("memory", line, y=jnp.array(Y), x=jnp.array(X)),
        sampled("store", closing_over(Y)),
    )
    for first in firsts[:2]:
        assert concat([first, *others]).num_chains == 3


def test_mapped_runs_are_of_the_posteriors_that_they_were_mapped_from(firsts, sampled):
    one, same, other = (x.map(dict) for x in (*firsts[:2], sampled("memory", line, X, Y, 5.0)))
    assert concat([one, same]).num_chains == 2
    with pytest.raises(ValueError, match="different data"):
        concat([one, other])


@pytest.mark.full
def test_what_a_model_reads_from_outside_counts_as_it_was_in_the_run(sampled, monkeypatch):
    before = [sampled("memory", closing_over(y)) for y in (Y, Y.copy(), -Y)]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert concat(before[:2]).num_chains == 2
    for other in (before[2], sampled("memory", closing_over(Y))):
        with pytest.raises(ValueError, match="different data"):
            concat([before[0], other])


def test_the_digest_follows_what_the_code_can_read_and_nothing_else():
    class Estimator:
        def __init__(self, width, seed):
            self.width, self.seed = width, seed

        def model(self, settings):
            return self.prior(settings.centre)

        def prior(self, centre):
            return dist.Normal(centre, self.width)

    def digest(model, *args):
        return model_digest(model, Arguments(args, {}))

    def of(width, centre, seed):
        return digest(Estimator(width, seed).model, argparse.Namespace(centre=centre, seed=seed))

    assert of(1, 0, seed=0) == of(1, 0, seed=1)
    different = [
        of(1, 0, 0),
        of(2, 0, 0),
        of(1, 1, 0),
        digest(line, X, Y),
        digest(line, X, list(Y)),
    ]
    different += [digest(functools.partial(line, centre=c), X, Y) for c in (1, np.float32(2))]
    different += [digest(numpyro.handlers.scale(line, s), X, Y) for s in (2.0, 3.0)]
    different += [digest(line, X, prior) for prior in (dist.Normal(), dist.Cauchy(), jnp.sin)]
    assert list(map(different.index, different)) == list(range(len(different)))
