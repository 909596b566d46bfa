"""Data that does not fit: a logistic regression on memory-mapped files, which are never loaded."""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

FEATURES, GROUPS = 20, 1000


def model(x, group, y=None):
    weights = numpyro.sample("weights", dist.Normal().expand([FEATURES]).to_event())
    spread = numpyro.sample("spread", dist.HalfNormal())
    with numpyro.plate("groups", GROUPS):
        effect = numpyro.sample("effect", dist.Normal(0, spread))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights + effect[group]), obs=y)


def make_data(rows, make=lambda name, shape, dtype: np.empty(shape, dtype)):
    rng = np.random.default_rng(0)
    weights, effect = rng.normal(0, 0.3, FEATURES), rng.normal(0, 0.5, GROUPS)
    x = make("x", (rows, FEATURES), np.float32)
    group, y = make("group", (rows,), np.int32), make("y", (rows,), np.int32)
    for start in range(0, rows, 65536):
        part = slice(start, start + 65536)
        rng.standard_normal(dtype=np.float32, out=x[part])
        group[part] = rng.integers(GROUPS, size=len(x[part]))
        y[part] = rng.logistic(size=len(x[part])) < x[part] @ weights + effect[group[part]]
    return x, group, y
