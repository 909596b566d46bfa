"""Random small models, each changed in one place: whatever changes the meaning is refused.

The fingerprints are compared as a resumed run compares them, but nothing is sampled.
"""

import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats

from numpyro_lowmem._fingerprint import environment
from numpyro_lowmem._fingerprint.compare import Fingerprint, describe_data
from numpyro_lowmem._fingerprint.functions import model_function
from numpyro_lowmem._fingerprint.spec import RunSpec
from numpyro_lowmem._runtime.types import Arguments

_rng = np.random.default_rng(0)
DATA = {"x": _rng.normal(size=(3, 3)).astype("f4"), "y": _rng.normal(size=(3, 3)).astype("f4")}

# An expression is (operation, setting, *operands), and always has the shape (3, 3).
SETTINGS = {
    "leaf": ["a", "b", "x"],
    "index": [0, 1, 2],
    "sum": [0, 1],
    "cumsum": [0, 1],
    "roll": [1, 2],
    "times": [0.5, 0.51, 2.0],
    "pair": ["subtract", "matmul", "hypot"],
}
FAMILIES = {
    dist.Normal: scipy.stats.norm,
    dist.Laplace: scipy.stats.laplace,
    dist.Cauchy: scipy.stats.cauchy,
}
KINDS = {
    "swapped operands": ["pair"],
    "index": ["index", "roll", "leaf"],
    "axis": ["sum", "cumsum"],
    "constant": ["times"],
    "distribution": [],
}


def evaluate(expression, leaves, xp):
    operation, setting, *operands = expression
    if operation == "leaf":
        return leaves[setting]
    x, *rest = (evaluate(operand, leaves, xp) for operand in operands)
    return {
        "index": lambda: xp.broadcast_to(x[:, setting], (3, 3)),
        "sum": lambda: xp.broadcast_to(x.sum(setting), (3, 3)),
        "cumsum": lambda: xp.cumsum(x, setting),
        "roll": lambda: xp.roll(x, setting, 0),
        "times": lambda: setting * x,
        "pair": lambda: getattr(xp, setting)(x, *rest),
    }[operation]()


def grow(rng, depth):
    operation = rng.choice([*list(SETTINGS)[1:], "pair"]) if depth else "leaf"
    count = {"leaf": 0, "pair": 2}.get(operation, 1)
    return operation, rng.choice(SETTINGS[operation]), *(grow(rng, depth - 1) for _ in range(count))


def mutants(expression, operations):
    """Each expression that differs from this one in one of these operations."""
    operation, setting, *operands = expression
    if operation == "pair" and operation in operations:
        yield operation, setting, *operands[::-1]
    elif operation in operations:
        others = (other for other in SETTINGS[operation] if other != setting)
        yield from ((operation, other, *operands) for other in others)
    for n, operand in enumerate(operands):
        for mutant in mutants(operand, operations):
            yield operation, setting, *operands[:n], mutant, *operands[n + 1 :]


def meaning(expression, family):
    """The likelihood at some points, by NumPy and SciPy alone."""
    points = np.random.default_rng(1).normal(size=(4, 2, 3, 3))
    means = [evaluate(expression, {"a": a, "b": b, "x": DATA["x"]}, np) for a, b in points]
    return FAMILIES[family].logpdf(DATA["y"], means)


def run_spec(expression, family):
    def model(x, y):
        a, b = (numpyro.sample(name, dist.Normal().expand([3, 3])) for name in "ab")
        mean = evaluate(expression, {"a": a, "b": b, "x": jnp.asarray(x)}, jnp)
        numpyro.sample("y", family(mean, 1.0), obs=y)

    call = Arguments((), DATA)
    functions, data = [model_function("the model", model, call)[0]], describe_data(call, model)
    return RunSpec(kind="mcmc", device=None, settings={}, call=call, functions=functions, data=data)


def check(seed, changes_version, monkeypatch):
    """Returns the kinds of change that were tried."""
    rng, tried = random.Random(seed), set()
    expression, family = grow(rng, 4), rng.choice(list(FAMILIES))
    written = json.dumps(Fingerprint.take(run_spec(expression, family)).to_json())
    stored = Fingerprint.from_json(json.loads(written))

    def faults(*model):
        with monkeypatch.context() as patch:
            if changes_version:
                patch.setattr(jax, "__version__", "9.9")
            return stored.compare(Fingerprint.take(run_spec(*model), stored)).faults

    assert not faults(expression, family)
    for kind, operations in KINDS.items():
        models = [(mutant, family) for mutant in mutants(expression, operations)]
        if kind == "distribution":
            models = [(expression, other) for other in FAMILIES if other is not family]
        was = meaning(expression, family)
        changed = [m for m in models if not np.allclose(meaning(*m), was, rtol=1e-9, atol=1e-9)]
        for model in rng.sample(changed, min(len(changed), 1 if changes_version else 2)):
            assert faults(*model), (seed, kind, expression, model)
            tried.add(kind)
    return tried


@pytest.mark.full
@pytest.mark.parametrize(
    "seeds, changes_version",
    [
        (range(8), False),
        (range(3), True),
        pytest.param(range(8, 150), False, marks=pytest.mark.slow),
        pytest.param(range(3, 60), True, marks=pytest.mark.slow),
    ],
    ids=["by dataflow", "by numbers", "many by dataflow", "many by numbers"],
)
def test_every_change_of_meaning_is_refused(seeds, changes_version, monkeypatch):
    tried = set().union(*(check(seed, changes_version, monkeypatch) for seed in seeds))
    assert tried == set(KINDS)


PRICES = np.column_stack([_rng.uniform(2e5, 1e6, (500, 20)), _rng.uniform(0, 0.1, 500)])


def with_last_column(values):
    return np.column_stack([PRICES[:, :-1], values])


@pytest.mark.full_but("a small column")
@pytest.mark.parametrize(
    "was, now, is_refused",
    [
        (PRICES, PRICES * (1 + 2e-7 * _rng.normal(size=PRICES.shape)), False),
        (DATA["x"], DATA["x"] + 1e-7 * DATA["y"], False),
        (PRICES, with_last_column(PRICES[::-1, -1]), True),
        (PRICES.T, with_last_column(1.01 * PRICES[:, -1]).T, True),
        (np.array([1e5, 0.01]), np.array([1e5, 0.01001]), True),
    ],
    ids=[
        "relative rounding",
        "absolute rounding",
        "a small column",
        "a small row",
        "a small value",
    ],
)
def test_on_other_cores_an_array_may_differ_only_by_rounding(was, now, is_refused, monkeypatch):
    def run_spec(array):
        def model():
            numpyro.deterministic("scaled", numpyro.sample("a", dist.Normal()) * array)

        call = Arguments((), {})
        functions = [model_function("the model", model, call)[0]]
        return RunSpec(kind="mcmc", device=None, settings={}, call=call, functions=functions)

    stored = Fingerprint.take(run_spec(was))
    assert stored.compare(Fingerprint.take(run_spec(now), stored)).faults
    monkeypatch.setattr(environment, "usable_cores", lambda: 999)
    assert bool(stored.compare(Fingerprint.take(run_spec(now), stored)).faults) == is_refused
