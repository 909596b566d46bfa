"""Which sites `fit` scales, and which models it refuses, as their traced programs tell."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import linen
from jax.experimental.ode import odeint
from numpyro import handlers
from numpyro.contrib.module import flax_module, nnx_module
from numpyro.infer import Trace_ELBO, autoguide, init_to_median
from numpyro.infer.util import log_density

from numpyro_lowmem import LowMemSVI
from numpyro_lowmem._minibatch.scaling import ScaleSites, row_scales
from tests.support import KEY

ROWS, SIZE = 1000, 10
RNG = np.random.default_rng(0)
DATA = {
    "x": RNG.normal(size=(ROWS, SIZE)).astype(np.float32),
    "y": RNG.normal(size=ROWS).astype(np.float32),
    "g": RNG.integers(0, 3, ROWS).astype(np.int32),
}


def model_of(code):
    def model(x, y, g):
        w = numpyro.sample("w", dist.Normal().expand([SIZE]).to_event())
        scope = {"jax": jax, "jnp": jnp, "np": np, "dist": dist, "handlers": handlers, "N": ROWS}
        scope |= {"x": x, "y": y, "g": g, "w": w, "n": len(y), "sample": numpyro.sample}
        scope |= {"plate": numpyro.plate, "lp": dist.Normal(x @ w).log_prob(y)}
        scope["factor"] = lambda value: numpyro.factor("y", value)
        scope["observe"] = lambda mean, obs=y: numpyro.sample("y", dist.Normal(mean), obs=obs)
        scope["total"] = lambda terms: jax.lax.scan(lambda c, t: (c + t, None), 0.0, terms)[0]
        scope["other"] = lambda value: numpyro.factor("z", value)
        scope["s"] = numpyro.param("s", 0.0)
        scope["solve"] = lambda k: odeint(lambda z, t: -k * z, jnp.ones(len(k)), jnp.arange(2.0))[1]
        exec(code, scope)

    return model


def scales(model, size=SIZE, rescale=True, num_rows=ROWS, guide=lambda **_: None):
    batch = {name: x[:size] for name, x in DATA.items()}
    functions = (lambda rows: model(**rows)), (lambda rows: guide(**rows))
    return row_scales(*functions, batch, size, num_rows, rescale)[0]


UNSCALED = [
    "observe(x @ w)",
    "observe(jnp.exp(1e4 * w[0] * y))",
    "observe((x / x.max(1, keepdims=True) - x.mean(1)[:, None]) @ w)",
    "observe(jax.nn.log_softmax(x * w)[jnp.arange(n), g])",
    "observe(jnp.zeros((n, 3)).at[np.arange(n), g].add(1) @ w[:3])",
    "observe(jnp.cumsum(x @ w))",
    "observe(w / w.max() @ x.T * jnp.ones(n).sum() / n)",
    "sample('y', dist.Normal(x @ w).to_event(1), obs=y)",
    "sample('y', dist.MultivariateNormal(w, jnp.eye(10)), obs=x)",
    "sample('y', dist.Categorical(logits=x * w).mask(y > 0), obs=g)",
    "factor(lp.sum())",
    "factor(0 * lp.sum())",
    "factor(-((y - x @ w) ** 2).sum() / w[0] ** 2 - n * jnp.log(w[0] ** 2))",
    "factor((y > 0).sum() * w[0] + y @ x @ w)",
    "factor(jax.ops.segment_sum(lp, g, 3).sum())",
    "factor(total(lp))",
    "factor(sum(lp[i] for i in range(n)))",
    "observe(x @ w - y[0] + y[-1])",
    "observe(jnp.diff(x @ w), y[1:])",
    "observe(x @ w, g[jnp.arange(n)])",
    "observe(jax.scipy.sparse.linalg.cg(lambda v: 2 * v, x @ w)[0])",
    "observe(x @ w * jax.random.bernoulli(jax.random.key(0), 0.5, (n,)))",
    "sample('y', dist.OrderedLogistic(x @ w, jnp.arange(2.0)), obs=g)",
    "with handlers.scale(scale=jnp.abs(y)): observe(x @ w)",
]
SCALED = [
    "factor(N * lp.mean())",
    "factor(N / n * lp.sum() + w.sum())",
    "factor(N / n * lp)",
    "factor(N * total(lp) / n)",
    "factor(N * jnp.where(y > 0, lp, 0).sum() / (y > 0).sum())",
    "factor(N * jax.nn.log_softmax(x * w)[jnp.arange(n), g].mean())",
    "factor(np.full(n, N / n) @ lp)",
    "with handlers.scale(scale=jnp.abs(y) * N / n), handlers.mask(mask=y > 0): observe(x @ w)",
    "with handlers.scale(scale=N / n): observe(x @ w)",
    "with plate('rows', N, subsample_size=n): observe(x @ w)",
]
COUPLED = {
    "observe(x @ w / x.max())": "'y' depends on a maximum",
    "observe((x - x.mean(0)) @ w)": "'y' depends on a sum or mean",
    "observe(x @ w, y / y.std())": "'y' depends on a sum or mean",
    "observe(x @ w - jnp.median(y))": "'y' depends on a",
    "observe(jax.nn.softmax(x @ w))": "'y' depends on a",
    "observe(x @ x.T @ y * w[0])": "'y' depends on a sum or mean",
    "observe(jax.ops.segment_sum(y, g, 3)[g] * w[0])": "'y' depends on a total by group",
    "observe((x / x.reshape(-1).min()) @ w)": "'y' depends on a minimum",
    "observe(sample('a', dist.Normal(y.mean())))": "'a' depends on a sum or mean",
    "with plate('rows', 10): observe(x @ w / x.max())": "'y' depends on a maximum",
    "with handlers.scale(scale=y**2 / (y**2).sum()): observe(x @ w)": "'y' depends on a sum",
    "observe(solve(x @ w / y.max()))": "'y' depends on a maximum",
    "factor(N * ((y - y.mean()) * lp).mean())": "'y' depends on a sum or mean",
}


@pytest.mark.parametrize("code", UNSCALED)
def test_a_sum_over_the_rows_is_scaled(code):
    assert scales(model_of(code)) == {"y": ROWS / SIZE}


@pytest.mark.parametrize("code", SCALED)
def test_a_model_that_divides_by_the_batchs_size_is_left_alone(code):
    assert scales(model_of(code)) == {"y": 1}


@pytest.mark.parametrize("code, text", COUPLED.items())
def test_a_statistic_of_the_batch_in_a_rows_density_or_a_prior_is_refused(code, text):
    for rescale in True, False:
        with pytest.raises(ValueError, match=f"{text}.*whole data set"):
            scales(model_of(code), rescale=rescale)
    assert scales(model_of(code), num_rows=SIZE).get("y") == 1


@pytest.mark.parametrize(
    "code",
    [
        "other(-n * jnp.log(1 + s)); factor(-((y - x @ w) ** 2).sum() / (1 + s) ** 2)",
        "factor(-n * jnp.log(1 + s) - 0.5 * ((y - x @ w) ** 2).sum() / (1 + s) ** 2)",
        "factor((s + 0 * y).sum()); other(-100 * jnp.exp(s))",
        "observe(x @ w); other(jnp.full(n, s).sum())",
        "observe(x @ w); other(np.full(10, n) @ w)",
        "observe(x @ w)\nwith handlers.scale(scale=n / N): other(w @ w)",
        "with handlers.scale(scale=N // n): observe(x @ w)",
        "with plate('rows', n): observe(x[np.arange(n)] @ w + s)",
        "factor(N * lp.mean() - 100 * s)",
        "observe(solve(jnp.exp(x @ w)))",
    ],
)
def test_the_batches_average_to_stocks_density_of_all_the_rows(code):
    model, size = model_of(code), 200
    at = {"w": jnp.linspace(-0.1, 0.2, SIZE), "s": 0.3}

    def of(model, rows):
        return jax.value_and_grad(lambda at: log_density(model, (), rows, at)[0])(at)

    scaled = ScaleSites(model, scales(model, size))
    batches = {name: x.reshape(-1, size, *x.shape[1:]) for name, x in DATA.items()}
    parts = jax.jit(lambda: jax.lax.map(lambda rows: of(scaled, rows), batches))()
    whole = jax.jit(lambda rows: of(model, rows))(DATA)
    for part, expected in zip(jax.tree.leaves(parts), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(part.mean(0), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    "name, code",
    [
        ("y", "factor((s + 0 * y).sum() - 100 * jnp.exp(s))"),
        ("y", "factor(lp.sum() - 100 * s)"),
        ("y", "factor(total(lp) + w @ w)"),
        ("y", "factor(lp.sum() - y[-1] * s)"),
        ("y", "factor(lp.sum() + lp.mean())"),
        ("y", "factor(n * lp.sum())"),
        ("y", "factor((lp[:, None] * y).sum())"),
        ("y", "factor(jax.lax.map(lambda term: term / n, lp))"),
        ("y", "observe(x @ w / n)"),
        ("y", "with handlers.scale(scale=N / n): factor(lp.sum() - s)"),
        ("y", "factor(lp.reshape(10).sum() - 100 * s)"),
        ("z", "observe(x @ w); sample('z', dist.Normal(0, n**-0.5))"),
        ("z", "observe(x @ w); sample('z', dist.Normal(0, 1 / jnp.sqrt(n)))"),
        ("z", "observe(x @ w); sample('z', dist.Normal(np.ones(3) / n))"),
        ("z", "observe(x @ w); other(-(n + 2) * s)"),
        ("z", "observe(x @ w); other(s if n > 15 else jnp.exp(s))"),
    ],
)
def test_a_site_that_does_not_grow_in_step_with_the_rows_is_refused(name, code):
    with pytest.raises(ValueError, match=f"'{name}' does not grow in step.*model_kwargs"):
        scales(model_of(code))
    assert scales(model_of(code), rescale=False) == {}
    assert scales(model_of(code.replace("N / n", "1")), num_rows=SIZE)["y"] == 1


@pytest.mark.parametrize("plate", ["plate('rows', 10)", "plate('rows', N, subsample_size=10)"])
def test_a_length_is_refused_where_the_batchs_size_is_also_written_out(plate):
    code = f"with {plate}: observe(x @ w)\n"
    assert scales(model_of(code + "other(lp.sum())"))["z"] == ROWS / SIZE
    for term in "-n * s", "N * lp.mean()":
        with pytest.raises(ValueError, match="'z' uses the batch's length.*len"):
            scales(model_of(f"{code}other({term})"))


def test_a_guide_that_uses_the_batchs_length_is_refused():
    def guide(y, **_):
        numpyro.sample("w", dist.Normal(jnp.zeros(SIZE), 1 / len(y)).to_event())

    with pytest.raises(ValueError, match="'w' does not grow in step"):
        scales(model_of("observe(x @ w)"), guide=guide)


def test_batches_of_one_row_are_analysed_too():
    assert scales(model_of("observe(x @ w)"), 1) == {"y": ROWS}
    assert scales(model_of("factor(N * lp.mean())"), 1) == {"y": 1}
    with pytest.raises(ValueError, match="depends on a maximum"):
        scales(model_of("observe(x @ w / y.max())"), 1)


@pytest.mark.parametrize("code", ["observe((x @ w).sum(), 3.0)", "factor(lp.max())"])
def test_a_function_of_a_fold_is_not_scaled(code):
    with pytest.raises(ValueError, match="'y' is a function of a .*scale_likelihood=False"):
        scales(model_of(code))
    assert scales(model_of(code), rescale=False) == {}


def test_a_latent_for_each_row_is_found_where_the_batchs_size_is_written_out():
    model = model_of("observe(sample('z', dist.Normal(jnp.zeros(10)).to_event(1)) + x @ w)")

    def guide(y, **_):
        numpyro.sample("z", dist.Normal(y).to_event(1))

    assert scales(model, guide=guide) == {"z": ROWS / SIZE, "y": ROWS / SIZE}


def by_linen(x):
    norm = linen.BatchNorm(use_running_average=False)
    return flax_module("net", norm, input_shape=(2, SIZE), mutable=["batch_stats"])(x)


def by_nnx(x):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind JAX
    return nnx_module("net", nnx.BatchNorm(SIZE, rngs=nnx.Rngs(0)))(x)


@pytest.mark.full
@pytest.mark.parametrize("net", [by_linen, by_nnx])
def test_a_modules_batch_statistics_are_let_pass_and_no_others(net):
    def fit(prepare):
        def model(x, y, g):
            numpyro.sample("y", dist.Normal(net(prepare(x)).sum(1)), obs=y)

        svi = LowMemSVI(model, lambda **_: None, numpyro.optim.SGD(1e-5), Trace_ELBO())
        return svi.fit(KEY, 3, batches=DATA, batch_size=50)

    assert np.isfinite(fit(lambda x: x).losses).sum() == 3
    with pytest.raises(ValueError, match="depends on a maximum"):
        fit(lambda x: x / x.max())


def test_a_likelihood_that_overflows_at_most_points_is_scaled(capsys):
    def model(day, size):
        rate = numpyro.sample("rate", dist.HalfNormal(0.02))
        numpyro.sample("size", dist.Normal(jnp.exp(rate * day)), obs=size)

    day = np.linspace(0, 100, ROWS, dtype=np.float32)[::-1]
    guide = autoguide.AutoDelta(model, init_loc_fn=init_to_median)
    svi = LowMemSVI(model, guide, numpyro.optim.Adam(1e-3), Trace_ELBO())
    svi.fit(KEY, 1, batches={"day": day, "size": np.exp(day / 100)}, batch_size=100)
    assert "'size' is scaled by 10." in capsys.readouterr().err


def fit_on(arithmetic, batches, **settings):
    def model(v):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=arithmetic(v))

    svi = LowMemSVI(model, autoguide.AutoDelta(model), numpyro.optim.SGD(1e-4), Trace_ELBO())
    return svi.fit(KEY, 100, batches=batches, batch_size=30, **settings).losses


@pytest.mark.parametrize(
    "arithmetic, usual, odd",
    [
        (lambda v: v**2 / 1e9, 40_000, 50_000),
        (lambda v: v / 1e9, 1, 2**40),
        (lambda v: v - 1.7e9, 1.7e9 + 128, 1.7e9 + 130),
    ],
)
def test_one_row_that_narrowing_would_change_is_refused(arithmetic, usual, odd, monkeypatch):
    monkeypatch.setattr("numpyro_lowmem._minibatch.loader._STACK_BYTES", 5000)
    monkeypatch.setattr("numpyro_lowmem._minibatch.convert._SAMPLED_ROWS", 2)
    monkeypatch.setattr("numpyro_lowmem._rows.float32_check._SLAB_BYTES", 1000)
    values = np.full(ROWS, usual)
    expected = fit_on(lambda v: v, {"v": arithmetic(values)})
    np.testing.assert_allclose(fit_on(arithmetic, {"v": values}), expected, 1e-5)
    values[-1] = odd
    for batches in {"v": values}, [{"v": part} for part in np.split(values, 10)]:
        with pytest.raises(ValueError, match="column 'v' .*enable_x64"):
            fit_on(arithmetic, batches)


def test_an_overflow_that_spoils_the_first_batch_is_named():
    def model(v):
        numpyro.sample("y", dist.Normal(numpyro.param("a", 1.0) * jnp.sqrt(v**2)), obs=0.0)

    svi = LowMemSVI(model, lambda v: None, numpyro.optim.SGD(1e-4), Trace_ELBO())
    with pytest.raises(ValueError, match="column 'v' .*enable_x64"):
        svi.fit(KEY, 1, batches={"v": np.full(ROWS, 50_000)}, batch_size=30)
