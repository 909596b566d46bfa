"""Models as people write them, each a function of one dict that has arrays and a data frame."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import lax
from jax.nn import sigmoid, softmax, softplus
from jax.scipy.special import logsumexp
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import transforms

from tests.chunked import forms
from tests.chunked.forms import FEATURES, GROUPS, TABLE, rows_of, weights

ROWS = 53
DATA = forms.make_data(ROWS)
DATA["frame"] = pd.DataFrame(
    {
        "age": 40 + 10 * DATA["x"][:, 0],
        "wage": DATA["positive"],
        "gaps": np.where(DATA["seen"], DATA["positive"], np.nan),
        "job": np.array(list("abcd"))[DATA["group"]],
        "grade": pd.Categorical(DATA["group"] + 1, [4, 3, 2, 1], ordered=True),
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(ROWS) * 7, "D"),
        "income": (40_000 * DATA["positive"]).astype("i8"),
    },
    index=np.arange(ROWS)[::-1] * 3,
)
KNOTS = np.linspace(-2, 2, FEATURES)

# The mean of a Normal outcome. `f` is the frame, `x` a matrix, `g` a group and `w` the weights.
MEANS = [
    "x @ w",
    "jnp.einsum('ij,j->i', x, w)",
    "(x * w).sum(-1)",
    "w @ x.T",
    "jnp.dot(x[:, 1:], w[1:]) + w[0]",
    "jnp.column_stack([jnp.ones(n), x[:, :2]]) @ w",
    "np.log(f.wage.values) * w[0]",
    "((f.age - f.age.mean()) / f.age.std()).to_numpy() * w[0]",
    "pd.get_dummies(f.job, drop_first=True).to_numpy(float) @ w",
    "w[pd.factorize(f.job)[0] % 3]",
    "w[f.grade.cat.codes.values % 3] * (f.grade > 2).values",
    "f.gaps.fillna(f.gaps.median()).values * w[0] + f.gaps.isna().values * w[1]",
    "f.groupby('job').wage.transform('mean').values * w[0]",
    "f.wage.shift(fill_value=0).values * w[0] + f.wage.rolling(3, 1).mean().values * w[1]",
    "jnp.sin(2 * jnp.pi * f.day.dt.dayofyear.values / 365 + w[0])",
    "(f.day - f.day.min()).dt.total_seconds().values / 1e7 * w[0]",
    "f.income.values**2 / 1e10 * w[0]",
    "f.wage.rank(pct=True).values * w[0]",
    "f.job.map({'a': 0, 'b': 1, 'c': 2, 'd': 2}).values * w[0]",
    "TABLE[g] * w[0] + len(np.unique(g))",
    "np.cumsum(x[:, 0]) * w[0]",
    "np.vander(x[:, 0], 3) @ w",
    "jnp.polyval(w, x[:, 0])",
    "jnp.arange(n) / n * w[0]",
    "jnp.linspace(0, 1, n) * w[0]",
    "jnp.where(jnp.arange(n) < n // 2, w[0], w[1])",
    "jnp.interp(x[:, 0], KNOTS, w)",
    "w[jnp.digitize(x[:, 0], KNOTS[:2])]",
    "jnp.exp(-((x[:, :1] - KNOTS) ** 2)) @ w",
    "jnp.maximum(x[:, :1] - w, 0).sum(1)",
    "jax.nn.one_hot(g % 3, 3) @ w",
    "jnp.take_along_axis(x * w, (g % 3)[:, None], 1)[:, 0]",
    "(x * w)[np.arange(n), g % 3]",
    "jnp.tanh(x @ jnp.outer(w, w)) @ w",
    "jax.vmap(lambda row: jnp.linalg.norm(row - w))(x)",
    "lax.map(lambda row: jnp.cos(row * w).prod(), jnp.asarray(x))",
    "jax.jit(lambda x, w: jax.nn.gelu(x) @ w)(x, w)",
    "jnp.sort(x * w)[:, 0] + jnp.cumsum(x * w, 1)[:, 1]",
    "jnp.sin((x * w).ravel()).reshape(n, 3).mean(1)",
    "jnp.zeros((n, 3)).at[:, 1].set(x @ w).sum(1)",
    "jnp.sinc(x @ w) + jax.scipy.special.ndtri(sigmoid(x @ w))",
    "jnp.linalg.solve(jnp.eye(3) + x[:, :, None] * x[:, None], jnp.tile(w, (n, 1))[..., None])"
    "[:, 0, 0]",
    "lax.fori_loop(0, 4, lambda _, y: y + 0.1 * w[0] * y * (1 - y), sigmoid(x[:, 0]))",
    "lax.cond(w[0] > 0, lambda: x @ w, lambda: x[:, 0] * w[1])",
]
# Rows that depend on the others, but only through sums.
THROUGH_SUMS = [
    "(x - jnp.mean(x, 0)) / jnp.std(x, 0) @ w",
    "x @ w - (x @ w).mean()",
    "x @ w - logsumexp(x @ w)",
    "x @ w / jnp.abs(x @ w).max()",
    "jax.ops.segment_sum(x @ w, g, 4)[g]",
]
SERIES = [
    "jnp.exp(-((x[:, :1] - x[:, 0]) ** 2) * w[0] ** 2) @ x[:, 1]",
    "jnp.cumsum(x @ w)",
    "jnp.roll(x @ w, 1)",
    "jnp.convolve(x[:, 0], w, 'same')",
    "x @ w - jnp.median(x @ w)",
    "lax.scan(lambda y, u: (0.5 * y + u,) * 2, 0.0, x @ w)[1]",
]
# The distribution of an outcome. `m` is a number for each row, `v` three, and `s` a shared scale.
LIKELIHOODS = [
    *("Bernoulli(logits=m)", "Bernoulli(jax.scipy.stats.norm.cdf(m / 3))", "Categorical(logits=v)"),
    *(
        "Categorical(softmax(v))",
        "Binomial(g.astype(int) + 1, logits=m)",
        "BetaBinomial(s, softplus(m), 5)",
    ),
    *("Poisson(jnp.exp(m / 3))", "NegativeBinomial2(softplus(m), s)", "Geometric(logits=m)"),
    *("ZeroInflatedPoisson(sigmoid(m), s)", "Multinomial(4, logits=v)"),
    *("OrderedLogistic(m, jnp.cumsum(jnp.exp(w)))", "DirichletMultinomial(softplus(v), 5)"),
    *("StudentT(2 + s, m, s)", "Cauchy(m, s)", "Laplace(m, s)", "Logistic(m, s)", "Gumbel(m, s)"),
    *("LogNormal(m / 3, s)", "Exponential(softplus(m))", "Gamma(1 + s, softplus(m))"),
    *("Weibull(softplus(m), 1 + s)", "InverseGamma(2 + s, softplus(m))", "HalfNormal(softplus(m))"),
    *("BetaProportion(sigmoid(m / 3), 9 + s)", "Kumaraswamy(1 + s, 1 + softplus(m))"),
    *("TruncatedNormal(m, s, low=-1)", "AsymmetricLaplace(m, s, 2.0)", "Pareto(1.0, 1 + m**2)"),
    *("VonMises(jnp.tanh(m), s)", "Dirichlet(1 + softplus(v))", "Normal(v, s).to_event(1)"),
    "MultivariateNormal(v, s * jnp.eye(3) + jnp.outer(w, w))",
    "MultivariateNormal(v, softplus(m)[:, None, None] * jnp.eye(3) + 0.1)",
    "MultivariateStudentT(4.0, v, s * jnp.eye(3))",
    "LowRankMultivariateNormal(v, w[:, None], s * jnp.ones(3))",
    "MixtureSameFamily(dist.Categorical(logits=v), dist.Normal(w, s))",
    "MixtureGeneral(dist.Categorical(logits=w[:2]), [dist.Normal(m), dist.Cauchy(m, s)])",
    "TransformedDistribution(dist.Normal(m / 3, s), transforms.SigmoidTransform())",
    "FoldedDistribution(dist.Normal(m, s))",
    "GaussianRandomWalk(softplus(m), 4)",
]


def evaluated(text, data, w, **more):
    own = {"f": data["frame"], "x": data["x"], "g": data["group"], "n": ROWS, "w": w}
    return eval(text, globals() | own | more)


def with_mean(text):
    def model(data):
        mean = evaluated(text, data, weights())
        with rows_of(data):
            sample("y", dist.Normal(mean, 1.5), obs=data["y"])

    return model


def with_likelihood(text):
    def outcome(data, w, s):
        return evaluated(f"dist.{text}", data, w, m=data["x"] @ w, v=data["x"] * w, s=s)

    @functools.cache
    def observed():
        with jax.core.eval_context():
            fn = outcome(DATA, jnp.asarray([0.3, -0.2, 0.1]), 1.0)
            return np.asarray(fn.sample(jax.random.key(1)))

    def model(data):
        fn = outcome(data, weights(), sample("s", dist.LogNormal()))
        with rows_of(data):
            sample("y", fn, obs=observed())

    return model


def closes_over_its_data(_):
    sample("y", dist.Normal(DATA["x"] @ weights()), obs=DATA["y"])


def prior_of_the_data(data):
    level = sample("level", dist.Normal(data["y"].mean(), jnp.std(data["y"]) * len(data["y"])))
    sample("y", dist.Normal(level), obs=data["y"])


def holdout(data):
    mean = data["x"] @ weights()
    with numpyro.handlers.mask(mask=np.arange(ROWS) < 40):
        sample("y", dist.Normal(mean), obs=data["y"])


def censored(data):
    fn = dist.Normal(data["x"] @ weights())
    sample("y", fn.mask(data["seen"]), obs=data["y"])
    factor("above", jnp.where(data["seen"], 0, jnp.log1p(-fn.cdf(data["y"] / 9))))


def selected_rows(data):
    w, seen = weights(), data["seen"]
    sample("seen", dist.Normal(data["x"][seen] @ w), obs=data["y"][seen])
    sample("others", dist.Laplace(data["x"][~seen] @ w), obs=data["y"][~seen])


def correlated_effects(data):
    root = sample("root", dist.LKJCholesky(FEATURES))
    with plate("groups", GROUPS):
        slopes = sample("slopes", dist.MultivariateNormal(jnp.zeros(FEATURES), scale_tril=root))
    sample("y", dist.Normal((slopes[data["group"]] * data["x"]).sum(1)), obs=data["y"])


def neural_module(data):
    from flax import linen
    from numpyro.contrib.module import random_flax_module

    layers = [linen.Dense(6), linen.LayerNorm(), linen.tanh, linen.Dense(1)]
    net = random_flax_module("net", linen.Sequential(layers), dist.Normal(), input_shape=(1, 3))
    sample("y", dist.Normal(net(data["x"])[:, 0]), obs=data["y"])


def convolutional_module(data):
    from flax import linen
    from numpyro.contrib.module import random_flax_module

    pool = functools.partial(linen.max_pool, window_shape=(2,))
    layers = linen.Sequential([linen.Conv(2, (2,)), linen.tanh, pool])
    net = random_flax_module("net", layers, dist.Normal(), input_shape=(1, 3, 1))
    sample("y", dist.Normal(net(data["x"][..., None]).sum((1, 2))), obs=data["y"])


def forward_algorithm(data):
    moves = jnp.log(sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event(1)))
    levels = weights()[:2]

    def step(alpha, now):
        return logsumexp(alpha[..., None] + moves, 1) + dist.Normal(levels).log_prob(now), None

    alpha, _ = lax.scan(step, jnp.zeros((ROWS, 2)), data["x"].T[..., None])
    factor("series", logsumexp(alpha, 1))


def a_branch(data):
    mean = data["x"] @ weights()

    def branch(family):
        return lambda mean: sample("y", family(mean), obs=data["y"])

    cond(mean[0] > 0, branch(dist.Normal), branch(lambda m: dist.Normal(m, 2.0)), mean)


def selection_term(data):
    population = dist.Normal(weights()[0], 2)
    sample("y", population, obs=data["y"])
    factor("selection", -ROWS * logsumexp(population.log_prob(data["positive"])))


def shared_enumerated(data):
    mean = data["x"] @ weights()
    kind = sample("kind", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
    with rows_of(data):
        sample("y", dist.Normal(kind * mean), obs=data["y"])


def random_walk(data):
    level = sample("level", dist.GaussianRandomWalk(1.0, ROWS))
    sample("y", dist.Normal(level - level.mean()), obs=data["y"])


def autoregression(data):
    pull = weights()[0]
    scan(lambda y, now: (sample("y", dist.Normal(pull * y), obs=now), None), 0.0, data["y"])


def gaussian_process(data):
    x, length = data["x"][:, 0], sample("length", dist.LogNormal())
    covariance = jnp.exp(-(((x[:, None] - x) / length) ** 2)) + jnp.eye(ROWS)
    sample("y", dist.MultivariateNormal(0.0, covariance), obs=data["y"])


def named(*models):
    return {model.__name__: model for model in models}


INDEPENDENT = {
    **{text: with_mean(text) for text in MEANS},
    **{text: with_likelihood(text) for text in LIKELIHOODS},
    **named(*forms.CONTINUOUS, *forms.ENUMERATED, closes_over_its_data, prior_of_the_data, holdout),
    **named(censored, selected_rows, correlated_effects, neural_module, convolutional_module),
    **named(forward_algorithm),
}
SUMMED = {**{text: with_mean(text) for text in THROUGH_SUMS}, **named(selection_term)}
SUMMED |= named(shared_enumerated)
COUPLED = {text: with_mean(text) for text in SERIES}
COUPLED |= named(random_walk, autoregression, gaussian_process, a_branch)
ENUMERATED = (*forms.ENUMERATED, shared_enumerated)
USED_IN_TEXTS = TABLE, sigmoid, softmax, softplus, transforms
