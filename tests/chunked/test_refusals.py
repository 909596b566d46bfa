"""A model whose rows are coupled is refused, and one whose rows are apart is not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS

from numpyro_lowmem import LowMemMCMC, chunked
from tests.chunked import forms
from tests.chunked.checks import assert_same_density
from tests.support import KEY

ROWS, SIZE = 45, 16
DATA = forms.make_data(ROWS)
X, GROUP, Y = DATA["x"], DATA["group"], DATA["y"]


def with_mean(expression):
    """A model whose mean is this text, of the column `x`, the matrix `m` and the groups `g`."""

    def model(m, g, y):
        names = {"x": m[:, 0], "m": m, "g": g, "n": len(y), "b": numpyro.sample("b", dist.Normal())}
        mean = eval(expression, {"jax": jax, "jnp": jnp, "np": np, **names})
        with numpyro.plate("rows", len(y)):
            numpyro.sample("outcome", dist.Normal(names["b"] * mean), obs=y)

    return model


def call(model, *args, rows=("m", "g", "y"), size=SIZE):
    return handlers.trace(handlers.seed(chunked(model, rows, size), 0)).get_trace(*args)


COUPLED = {
    "statistic": [
        *("x - x.max()", "x / x.sum()", "jax.nn.softmax(x)", "m @ (m.T @ x)", "x * (x > 9).any()"),
        "jax.ops.segment_sum(x, g, 4)[g]",
    ],
    "other rows": ["jnp.cumsum(x)", "jnp.roll(x, 1)", "jnp.sort(x)", "x[::-1]", "x - x[0]"],
    "positions": ["jnp.arange(n) * x"],
    "number of rows": [
        *("x / n", "x * (n % 2)", "x if n < 40 else 2 * x", "x if n > 20 else -x"),
        *("x if n != 16 else -x", "x if n != 13 else -x", "x if n < 40 else b * x"),
        *("x - b if n < 40 else b - x", "m[:, 1] * x if n < 40 else m[:, 1] * g"),
        "m @ np.ones(3) if n < 40 else m @ np.ones(3) * x.sum()",
    ],
    "pairs every row": ["(x[:, None] - x).sum(1)"],
    "NumPy or in Python": ["x - np.median(x)", "x * len(np.unique(g))", "x if x.max() > 9 else -x"],
    "random numbers": ["jax.random.normal(jax.random.key(0), x.shape)"],
    "": [
        *("x - x.mean()", "x / x.std()", "x[g]", "jnp.diff(x, prepend=0)", "np.arange(n) * x"),
        *("jnp.linspace(0, 1, n)", "jnp.convolve(x, jnp.ones(3), 'same')", "jnp.fft.fft(x).real"),
        *("m.reshape(3, n).sum(0)", "jnp.asarray(x).at[3].set(0)", "x + 1e-30 * x.sum()"),
        "jax.lax.scan(lambda a, b: (a + b, a), 0.0, x)[1]",
        "jax.lax.cond(b > 99, jnp.cumsum, jnp.abs, x)",
    ],
}


@pytest.mark.parametrize("cause, text", [(c, text) for c in COUPLED for text in COUPLED[c]])
def test_coupled_rows_are_refused_by_site_and_cause(cause, text):
    with pytest.raises(ValueError, match=f"site 'outcome' .*{cause}.*[Pp]recompute"):
        call(with_mean(text), X, GROUP, Y)


@pytest.mark.full
def test_rows_that_are_apart_are_accepted(x64):
    texts = [
        *("m.mean(1)", "jnp.cumsum(m, 1)[:, -1]", "jax.nn.softmax(m)[:, 0]", "jnp.sort(m)[:, 1]"),
        *("jax.vmap(jnp.linalg.norm)(m)", "jnp.einsum('ij,ik->i', m, m)", "jnp.full(n, b)"),
        *("jax.nn.one_hot(g, 4)[:, 2]", "jnp.take_along_axis(m, g[:, None] % 3, 1)[:, 0]"),
        *("jnp.interp(x, jnp.arange(3.0), jnp.arange(3.0) ** 2)", "m.T.sum(0)", "np.ones(n)"),
        *("m.reshape(-1).reshape(n, 3)[:, 1]", "jax.lax.cond(b > 0, jnp.sin, jnp.cos, x)"),
    ]
    model = with_mean(" + ".join(texts))
    assert_same_density(chunked(model, ("m", "g", "y"), SIZE), model, X, GROUP, Y)


def test_an_einsum_may_take_its_products_in_another_order_for_more_rows(x64):
    def model(m, g, y):
        left, right = (numpyro.sample(n, dist.Normal().expand([60, 60]).to_event()) for n in "ab")
        mean = jnp.einsum("ij,jk,kl->il", jnp.tile(m, 20), left, right).mean(1)
        numpyro.sample("y", dist.Normal(mean), obs=y)

    data = forms.make_data(200)
    ours = chunked(model, ("m", "g", "y"), SIZE)
    assert_same_density(ours, model, data["x"], data["group"], data["y"])


@pytest.mark.parametrize("limit", [3, 6])
def test_another_meaning_for_a_short_last_chunk_is_refused(limit):
    model = with_mean(f"x if n != {limit} else -x")
    with pytest.raises(ValueError, match="site 'outcome'"):
        call(model, X, GROUP, Y, size=ROWS - limit)


def prior_of_the_count(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(0, len(y)))), obs=y)


def prior_of_few_rows(y):
    b = numpyro.sample("b", dist.Normal(0, 1.0 if len(y) > 5 else 2.0))
    numpyro.sample("y", dist.Normal(b), obs=y)


def another_latent_for_many_rows(y):
    few, many = (numpyro.sample(name, dist.Normal()) for name in ("few", "many"))
    numpyro.sample("y", dist.Normal(many if len(y) > 40 else few), obs=y)


def prior_of_the_data(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(jnp.max(y)))), obs=y)


def random_walk(y):
    numpyro.sample("y", dist.GaussianRandomWalk(1.0, len(y)), obs=y)


def series(y):
    scan(lambda before, now: (numpyro.sample("y", dist.Normal(before), obs=now), None), 0.0, y)


def centred_latents(y):
    with numpyro.plate("rows", len(y)):
        own = numpyro.sample("own", dist.Normal())
        numpyro.sample("y", dist.Normal(own - own.sum()), obs=y)


def subsampled(y):
    with numpyro.plate("rows", len(y), subsample_size=10):
        numpyro.sample("y", dist.Normal(), obs=numpyro.subsample(y, 0))


def closes_over_a_column(y):
    numpyro.sample("y", dist.Normal(Y), obs=y)


def shared_enumerated(y):
    kind = numpyro.sample("kind", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(kind * numpyro.sample("b", dist.Normal())), obs=y)


@pytest.mark.parametrize(
    "model, message",
    [
        (prior_of_the_count, "site 'b' uses the number of rows"),
        (prior_of_few_rows, "site 'b' uses the number of rows"),
        (another_latent_for_many_rows, "site 'y' uses the number of rows"),
        (prior_of_the_data, "site 'b' uses a sum, a mean or another statistic"),
        (random_walk, "site 'y' .* rows"),
        (series, "site 'y' takes values from other rows"),
        (centred_latents, "site 'y' .* statistic .*\n.*test_refusals.py.*own - own.sum()"),
        (subsampled, "'rows' subsamples the rows"),
        (closes_over_a_column, "runs on all 45 rows, but not on another number"),
        (shared_enumerated, "site 'y' depends on the enumerated latent 'kind'"),
    ],
)
def test_a_run_is_refused_before_anything_is_stored(model, message, store):
    mcmc = LowMemMCMC(NUTS(chunked(model, "y", SIZE)), num_warmup=1, num_samples=1, store=store)
    with pytest.raises(ValueError, match=message):
        mcmc.run(KEY, Y)
    assert not store.exists()


def test_digits_that_float32_would_lose_are_refused():
    with pytest.raises(ValueError, match="64-bit rows are narrowed"):
        call(with_mean("x - 1e9"), X + 1e9, GROUP, Y)


def test_digits_that_jaxs_division_of_integers_would_lose_are_refused(x64):
    with pytest.raises(ValueError, match="JAX divides 32-bit integers in float32"):
        call(with_mean("g / 3600 - 472222.2"), X, GROUP + 1_700_000_000, Y)


def test_a_choice_between_traced_arguments_is_refused():
    def model(y, few, many):
        numpyro.sample("y", dist.Normal(many if len(y) > 40 else few), obs=y)

    with pytest.raises(ValueError, match="site 'y' uses the number of rows"):
        jax.eval_shape(lambda *means: call(model, Y, *means, rows="y"), 0.0, 1.0)


@pytest.mark.parametrize(
    "settings, args, error, message",
    [
        ({"rows": ("m", "yy")}, (), ValueError, "'yy', which is no argument.*'y'"),
        ({"rows": ()}, (), ValueError, "rows must name the arguments"),
        ({"size": 0}, (), ValueError, "size"),
        ({"size": 2.5}, (), (TypeError, ValueError), "size"),
        ({}, (X, GROUP[:-1], Y), ValueError, "differ in length: g has 44 and m has 45"),
        ({}, (X[:0], GROUP[:0], Y[:0]), ValueError, "no rows: m is empty"),
        ({"rows": "y"}, (X, GROUP, None), ValueError, "no rows: 'y' held no array"),
        ({"rows": ("g", "y")}, (X, GROUP, Y), ValueError, "'m' has that length.*add it to rows"),
    ],
)
def test_bad_arguments_are_named(settings, args, error, message):
    with pytest.raises(error, match=message):
        call(with_mean("x"), *args, **settings)
