"""Draws that are smaller than the model's site are refused, and what is right under stock works."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, infer
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoNormal
from numpyro.infer.reparam import LocScaleReparam

from numpyro_lowmem import BatchedPredictive, chunked, log_likelihood, loo
from tests.support import KEY, X, Y, assert_identical, regression

SHOP = np.arange(12) % 5


def in_plate(count):
    with numpyro.plate("shops", count):
        return numpyro.sample("effect", dist.Normal(0, 3))


def expanded(count):
    return numpyro.sample("effect", dist.Normal().expand([count]))


DECLARATIONS = {
    "plate": in_plate,
    "expand": expanded,
    "event": lambda n: numpyro.sample("effect", dist.Normal(jnp.zeros(n)).to_event()),
    "simplex": lambda n: numpyro.sample("effect", dist.Dirichlet(jnp.ones(n))),
    "sample_shape": lambda n: numpyro.sample("effect", dist.Normal(), sample_shape=(n,)),
    "cond": lambda n: cond(True, lambda _: in_plate(n), lambda _: in_plate(n), None),
    "scan": lambda n: scan(lambda *_: (None, in_plate(n)), None, None, length=1)[1][0],
}


def shops(shop, count, y=None, declare=in_plate, use=lambda effect, shop: effect[shop]):
    effect = declare(count)
    with numpyro.plate("rows", len(shop)):
        numpyro.sample("y", dist.Normal(use(effect, shop), 0.1), obs=y)


def effects(*shape, name="effect"):
    return {name: np.random.default_rng(0).uniform(size=shape).astype("f4")}


def refused(name="effect", given=(3,), own=(5,)):
    sizes = (re.escape(str(shape)) for shape in (given, own))
    return pytest.raises(ValueError, match=".*".join([repr(name), *sizes]))


@pytest.mark.parametrize("declare", DECLARATIONS.values(), ids=DECLARATIONS)
def test_too_few_groups_are_refused_however_the_site_is_declared(declare):
    with refused():
        BatchedPredictive(shops, effects(4, 3))(KEY, SHOP, 5, declare=declare)
    with refused():
        log_likelihood(shops, effects(4, 3), SHOP, 5, Y, declare)
    with refused():
        loo(shops, effects(2, 4, 3), model_args=(SHOP, 5, Y, declare))


CALLS = {
    "one draw": lambda: BatchedPredictive(shops, effects(1, 3))(KEY, SHOP, 5),
    "jit": lambda: jax.jit(lambda z: BatchedPredictive(shops, z)(KEY, SHOP, 5))(effects(4, 3)),
    "parallel": lambda: BatchedPredictive(shops, effects(4, 3), parallel=True)(KEY, SHOP, 5),
    "forecast": lambda: BatchedPredictive(shops, effects(4, 3)).forecast(SHOP, 5),
    "discrete": lambda: BatchedPredictive(shops, effects(4, 3), infer_discrete=True)(KEY, SHOP, 5),
    "chunked": lambda: BatchedPredictive(chunked(shops, "shop"), effects(4, 3))(KEY, SHOP, 5),
    "likelihood of one": lambda: log_likelihood(shops, effects(3), SHOP, 5, Y, batch_ndims=0),
    "likelihood, jit": lambda: jax.jit(lambda z: log_likelihood(shops, z, SHOP, 5, Y))(
        effects(4, 3)
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_too_few_groups_are_refused_however_it_is_called(call):
    with refused():
        call()


def test_an_executor_is_given_no_draws_that_are_too_small(store):
    with ThreadPoolExecutor(1) as pool, refused():
        BatchedPredictive(shops, effects(4, 3), store=store, executor=pool)(KEY, SHOP, 5)
    assert not store.exists()


def test_a_reparameterised_site_is_named_as_it_was_sampled():
    model = handlers.reparam(shops, {"effect": LocScaleReparam(0)})
    with refused("effect_decentered"):
        BatchedPredictive(model, effects(4, 3, name="effect_decentered"))(KEY, SHOP, 5)


def test_a_site_after_an_enumerated_one_is_checked():
    def model(y):
        label = numpyro.sample("label", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        shops(SHOP, 5, y, use=lambda effect, shop: effect[shop] + label)

    with refused():
        loo(model, effects(2, 4, 3), model_args=(Y,))


@pytest.mark.full
@pytest.mark.parametrize("kind", [AutoNormal, AutoDiagonalNormal])
def test_a_guide_that_was_fitted_to_fewer_groups_is_refused(kind):
    guide = kind(shops)
    svi = infer.SVI(shops, guide, numpyro.optim.Adam(0.1), infer.Trace_ELBO())
    settings = {"guide": guide, "params": svi.get_params(svi.init(KEY, SHOP % 3, 3, Y))}
    predictive = BatchedPredictive(shops, num_samples=4, **settings)
    for call in (predictive, jax.jit(predictive, static_argnums=2)):
        with refused():
            call(KEY, SHOP, 5)
    redrawn = BatchedPredictive(shops, num_samples=4, redraw="effect", **settings)(KEY, SHOP, 5)
    assert redrawn["effect"].shape == (4, 5)


def test_a_param_that_was_fitted_to_fewer_groups_is_refused():
    def table(count):
        return numpyro.param("table", jnp.zeros(count))

    def guide(shop, count):
        numpyro.sample("effect", dist.Delta(table(count)[jnp.arange(count)]))

    settings = {"params": {"table": jnp.ones(3)}, "num_samples": 4}
    with refused("table"):
        BatchedPredictive(shops, **settings)(KEY, SHOP, 5, declare=table)
    with refused("table"):
        BatchedPredictive(shops, guide=guide, **settings)(KEY, SHOP, 5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_deterministic_site_counts_only_if_it_is_substituted():
    draws = {**effects(4, 2, name="beta"), **effects(4, name="sigma"), **effects(4, 5, name="mu")}
    assert BatchedPredictive(regression, draws)(KEY, X, None)["y"].shape == (4, 12)
    with refused("mu", (5,), (12,)):
        BatchedPredictive(regression, draws, exclude_deterministic=False)(KEY, X, None)


def assert_as_stock(model, draws, *args, **kwargs):
    ours, stock = (cls(model, draws) for cls in (BatchedPredictive, Predictive))
    assert_identical(ours(KEY, *args, **kwargs), stock(KEY, *args, **kwargs))


def test_more_groups_than_the_plate_has_work():
    assert_as_stock(shops, effects(4, 7), SHOP, 5)


def test_a_subsampled_plate_needs_only_its_subsample():
    def model():
        with numpyro.plate("shops", 100, subsample_size=3):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal())))

    assert_as_stock(model, effects(4, 3))
    with refused(given=(2,), own=(3,)):
        BatchedPredictive(model, effects(4, 2))(KEY)


@pytest.mark.full_but("shape1-<lambda>")
@pytest.mark.parametrize(
    "shape, use",
    [
        ((), lambda effect, shop: effect),
        ((1,), lambda effect, shop: effect * X),
        ((1,), lambda effect, shop: (effect * X).sum()),
        ((1,), lambda effect, shop: effect[shop]),
    ],
)
def test_a_size_of_one_that_broadcasts_works(shape, use):
    draws = effects(4, *shape)
    assert_as_stock(shops, draws, SHOP, 12, use=use)
    ours, stock = (
        f(shops, draws, SHOP, 12, Y, use=use) for f in (log_likelihood, infer.log_likelihood)
    )
    assert_identical(ours, stock)


@pytest.mark.full
def test_a_size_of_one_broadcasts_over_the_rows_of_a_chunked_model():
    def model(x, y):
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal()) * x), obs=y)

    ours = log_likelihood(chunked(model, ("x", "y"), size=4), effects(4, 1), X, Y)
    np.testing.assert_allclose(
        ours["y"], infer.log_likelihood(model, effects(4, 1), X, Y)["y"], 1e-5
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda effect, shop: jnp.take(effect, shop),
        lambda effect, shop: effect.sum(),
        lambda effect, shop: jnp.cumsum(effect)[shop],
        lambda effect, shop: jnp.append(effect, 0.0)[shop],
        lambda effect, shop: effect @ effect,
        lambda effect, shop: jax.nn.softmax(effect)[shop],
    ],
)
def test_a_size_of_one_that_is_taken_for_the_whole_axis_is_refused(use):
    with refused(given=(1,)):
        BatchedPredictive(shops, effects(4, 1))(KEY, SHOP, 5, use=use)


def series(steps, count, y=None):
    def step(level, y):
        with numpyro.plate("shops", count):
            level = numpyro.sample("level", dist.Normal(level))
            return level, numpyro.sample("y", dist.Normal(level), obs=y)

    scan(step, jnp.zeros(count), y, length=steps)


@pytest.mark.full_but("6")
@pytest.mark.parametrize("fitted", [1, 6])
def test_a_scan_forecasts_further_but_not_for_more_groups_nor_without_a_key(fitted):
    draws = effects(4, fitted, 3, name="level")
    assert_as_stock(series, draws, 9, 3)
    with refused("level", (fitted, 3), (fitted, 5)):
        BatchedPredictive(series, draws)(KEY, 9, 5)
    with refused("level", (fitted, 3), (9, 3)):
        log_likelihood(series, draws, 9, 3, jnp.ones((9, 3)))
