"""A step that does not fit: a softmax over 200 classes, whose temporaries are 800 bytes a row."""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

CLASSES, FEATURES = 200, 8


def model(x, y=None):
    weights = numpyro.sample("weights", dist.Normal().expand([FEATURES, CLASSES]).to_event())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Categorical(logits=x @ weights), obs=y)


def make_data(rows):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((FEATURES, CLASSES), np.float32)
    x, y = rng.standard_normal((rows, FEATURES), np.float32), np.empty(rows, np.int32)
    for start in range(0, rows, 4096):
        shares = np.exp(x[start : start + 4096] @ weights).cumsum(1)
        below = rng.random((len(shares), 1), np.float32) * shares[:, -1:]
        y[start : start + 4096] = (shares < below).sum(1)
    return x, y
