"""Models with every form of row site that `chunked` takes, and data for them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

GROUPS, FEATURES = 4, 3
TABLE = np.linspace(-1, 1, GROUPS)


def make_data(rows, seed=0, dtype=np.float64):
    """Every model takes this dict, and uses what it needs of it."""
    rng = np.random.default_rng(seed)
    seen = rng.random(rows) < 0.7
    return {
        "x": rng.normal(size=(rows, FEATURES)).astype(dtype),
        "y": rng.normal(size=rows).astype(dtype),
        "positive": rng.gamma(2, size=rows).astype(dtype),
        "group": rng.integers(GROUPS, size=rows, dtype=np.int32),
        "seen": seen,
    }


def weights(*shape):
    return sample("w", dist.Normal().expand([FEATURES, *shape]).to_event())


def rows_of(data):
    return plate("rows", len(data["y"]))


def regression(data):
    w, noise = weights(), sample("noise", dist.HalfNormal())
    with rows_of(data):
        sample("y", dist.Normal(data["x"] @ w, noise), obs=data["y"])


def softmax(data):
    logits = data["x"] @ weights(GROUPS)
    with rows_of(data):
        sample("group", dist.Categorical(logits=logits), obs=data["group"])


def without_a_plate(data):
    mean = data["x"] @ weights()
    sample("y", dist.StudentT(4, mean).to_event(1), obs=data["y"])
    sample("log", dist.Normal(mean), obs=jnp.log(data["positive"]))


def factors(data):
    mean = data["x"] @ weights()
    factor("summed", -0.5 * jnp.sum((data["y"] - mean) ** 2))
    with rows_of(data):
        factor("each", -jnp.abs(mean) * data["positive"])


def group_effects(data):
    spread = sample("spread", dist.HalfNormal())
    with plate("groups", GROUPS):
        effect = sample("effect", dist.Normal(0, spread))
    with rows_of(data):
        mean = effect[data["group"]] + jnp.asarray(TABLE)[data["group"]]
        sample("y", dist.Normal(mean), obs=data["y"])


def latent_rows(data):
    mean, spread = data["x"] @ weights(), sample("spread", dist.HalfNormal())
    with rows_of(data):
        own = sample("own", dist.Normal(mean, spread))
        noise = sample("noise", dist.Gamma(2.0, 2.0))
        sample("y", dist.Normal(deterministic("twice", 2 * own), noise), obs=data["y"])


def bounded_by_a_column(data):
    rate = sample("rate", dist.HalfNormal())
    with rows_of(data):
        part = sample("part", dist.Uniform(0, data["positive"]))
        sample("y", dist.Normal(rate * part), obs=data["y"])


def reparametrised(data):
    mean = data["x"] @ weights()
    with rows_of(data), handlers.reparam(config={"own": LocScaleReparam(0)}):
        sample("y", dist.Normal(sample("own", dist.Normal(mean, 2))), obs=data["y"])


def masked_and_scaled(data):
    mean = data["x"] @ weights()
    with rows_of(data):
        with handlers.mask(mask=data["seen"]):
            sample("y", dist.Normal(mean), obs=data["y"])
            sample("own", dist.LogNormal(mean))
        with handlers.scale(scale=data["positive"]):
            sample("weighted", dist.Normal(mean, 2).mask(~data["seen"]), obs=data["y"])
            sample("other", dist.HalfNormal(1 + mean**2))
        with handlers.scale(scale=0.3):
            sample("tempered", dist.Cauchy(mean), obs=data["y"])


def imputed(data):
    mean = data["x"] @ weights()
    with rows_of(data):
        sample("y", dist.Normal(mean), obs=data["y"], obs_mask=data["seen"])


def not_finite_at_zero(data):
    """A row of padding would put NaN into its gradient."""
    power = sample("power", dist.Normal())
    with rows_of(data):
        sample("y", dist.Normal(jnp.log(data["positive"]) * power), obs=data["y"])
        sample("positive", dist.Gamma(1 + power**2, 1), obs=data["positive"])


def two_plates(data):
    with plate("features", FEATURES, dim=-1):
        centre = sample("centre", dist.Normal())
        with plate("rows", len(data["x"]), dim=-2):
            own = sample("own", dist.Normal(centre))
            sample("x", dist.Normal(own), obs=data["x"])


def rows_last(data):
    root = sample("root", dist.LKJCholesky(FEATURES))
    with plate("features", FEATURES, dim=-2):
        centre = sample("centre", dist.Normal())
        with plate("rows", len(data["x"]), dim=-1):
            sample("transposed", dist.Normal(centre), obs=data["x"].T)
    with rows_of(data):
        sample("x", dist.MultivariateNormal(centre[:, 0], scale_tril=root), obs=data["x"])


def picks_its_class(data):
    shares = jax.nn.log_softmax(data["x"] @ weights(GROUPS))
    factor("picked", shares[jnp.arange(len(shares)), data["group"]])


def with_params(data):
    slope = numpyro.param("slope", jnp.full(FEATURES, 0.5))
    noise = numpyro.param("noise", 1.5, constraint=dist.constraints.positive)
    with rows_of(data):
        sample("y", dist.Normal(data["x"] @ (slope + weights_outside), noise), obs=data["y"])


weights_outside = np.array([0.1, -0.2, 0.3])


def series_in_each_row(data):
    pull = sample("pull", dist.Normal())

    def step(before, now):
        with rows_of(data):
            return sample("x", dist.Normal(pull * before), obs=now), None

    scan(step, data["y"], data["x"].T)


def mixture(data):
    shares = sample("shares", dist.Dirichlet(jnp.ones(3)))
    with plate("kinds", 3):
        centres = sample("centres", dist.Normal())
    with rows_of(data):
        kind = sample("kind", dist.Categorical(shares), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(centres[kind]), obs=data["y"])


def two_enumerated(data):
    logit = data["x"] @ weights()
    with rows_of(data):
        first = sample("first", dist.Bernoulli(logits=logit), infer={"enumerate": "parallel"})
        second = sample("second", dist.Bernoulli(0.2 + first / 2), infer={"enumerate": "parallel"})
        with handlers.mask(mask=data["seen"]):
            sample("y", dist.Normal(first - 2.0 * second), obs=data["y"])
        sample("positive", dist.Exponential(jnp.exp(logit)), obs=data["positive"])


CONTINUOUS = [
    *(regression, softmax, without_a_plate, factors, group_effects, latent_rows),
    *(bounded_by_a_column, reparametrised, masked_and_scaled, imputed, not_finite_at_zero),
    *(two_plates, rows_last, picks_its_class, with_params, series_in_each_row),
]
ENUMERATED = [mixture, two_enumerated]
