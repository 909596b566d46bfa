"""A script for stock NumPyro gets from a `DrawArray` what it gets from a JAX array."""

import copy
import operator
import pickle
import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.special
import scipy.stats
from matplotlib.figure import Figure
from numpyro.infer.util import log_density

from numpyro_lowmem import DrawArray, SampleCollector, StoreError, open_run, options
from numpyro_lowmem._arrays import draw_array, expressions
from tests.support import KEY

RNG = np.random.default_rng(0)
# Multiples of a quarter, so that rounding decides no comparison.
SITES = {
    "x": (RNG.integers(1, 12, (12, 3)) / 4).astype("f4"),
    "half": (RNG.integers(1, 12, (12, 3)) / 4).astype("f2"),
    "n": RNG.integers(1, 3, (12, 3)).astype("i4"),
    "small": RNG.integers(1, 3, (12, 3)).astype("i1"),
    "flag": RNG.random((12, 3)) < 0.5,
}


def collect(path, sites=SITES, **settings):
    with SampleCollector(6, num_chains=2, store=path, block_size=4, **settings) as collector:
        for chain in range(2):
            collector.append({n: x[6 * chain : 6 * chain + 6] for n, x in sites.items()}, chain)
    return open_run(path).get_samples(lazy=True)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return collect(tmp_path_factory.mktemp("like_jax") / "run.zarr")


def assert_same(ours, stocks):
    if isinstance(stocks, tuple | list):
        for pair in zip(ours, stocks, strict=True):
            assert_same(*pair)
    elif isinstance(stocks, str):
        assert ours == stocks
    else:
        ours, stocks = np.array(ours), np.array(stocks)
        assert (ours.shape, ours.dtype) == (stocks.shape, stocks.dtype)
        np.testing.assert_allclose(ours * 1.0, stocks * 1.0, 4e-3, 1e-5)


def random_operation(rng):
    """Return a function of an array and of all the sites."""
    dtype, site = rng.choice(["f8", "f4", "i8", "i2"]), rng.choice(list(SITES))
    array = rng.integers(1, 4, [(3,), (12, 1), ()][rng.integers(3)]).astype(dtype)
    others = [2, 0.5, True, array[()], array, jnp.asarray(array), None, None]
    other = others[rng.integers(len(others))]
    binary = rng.choice(
        [operator.add, operator.mul, operator.gt, operator.eq, operator.iadd, np.maximum]
    )
    matrix = rng.integers(0, 3, (3, 3)).astype(dtype)

    def operand(sites):
        return sites[site] if other is None else other

    def reflected(x, sites):
        is_jax = isinstance(other, jax.Array)  # JAX itself then loads the array
        return x if is_jax else operator.sub(2 * operand(sites), x * 1)

    choices = [
        *[lambda x, sites: binary(x + x, operand(sites))] * 3,
        reflected,
        lambda x, sites: x / 4,
        lambda x, sites: x * 0.5,
        lambda x, sites: x * 1 // 2,
        lambda x, sites: divmod(x * 1, 2)[1],
        lambda x, sites: (x * 1 % 3) ** 2,
        lambda x, sites: abs(-(x * 1)),
        lambda x, sites: ~(x > 1) | sites["flag"],
        lambda x, sites: x @ matrix,
        lambda x, sites: x[::-1, [2, 0, 1]],
        lambda x, sites: x.astype(float),
        lambda x, sites: x.astype(int),
        lambda x, sites: np.floor(np.sqrt(abs(x * 1))),
        lambda x, sites: np.where(x > 1, x, operand(sites)),
    ]
    return choices[rng.integers(len(choices))]


@pytest.mark.full_but("0-False")
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_random_arithmetic_is_lazy_and_has_stocks_values_and_dtypes(seed, x64, sites):
    rng = np.random.default_rng(seed)
    with jax.enable_x64(x64), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        stock_sites = {name: jnp.asarray(x) for name, x in SITES.items()}
        for _ in range(40):
            name = rng.choice(list(SITES))
            ours, stocks = sites[name], stock_sites[name]
            for _ in range(rng.integers(1, 5)):
                operation = random_operation(rng)
                ours, stocks = operation(ours, sites), operation(stocks, stock_sites)
                assert isinstance(ours, DrawArray)
                assert_same(ours, stocks)
            reduction = rng.choice([np.sum, np.mean, np.std, np.max, np.any, np.median])
            assert_same(reduction(ours, axis=0), reduction(stocks, axis=0))


def observed(x):
    def model():
        with numpyro.plate("columns", 3):
            numpyro.sample("y", dist.Normal(x.mean(0), 2), obs=x)

    return log_density(model, (), {}, {})[0]


def accumulated(x):
    total = x[0] * 1
    for row in x:
        total += row
    for i in range(len(x)):
        total = total + x[i]
    return total


def incremented(x):
    for y in (x + 0, x.T + 0, x[:, 0] + 0):
        y += 1
        yield y


USES = {
    "at": lambda x: (x * jnp.ones(3)).at[0, 1].add(2),
    "methods": lambda x: [x.T, x.reshape(3, -1), x.ravel(), x.cumsum(0), x.argmax(0), x.copy()],
    "more methods": lambda x: [x.clip(1, 2), x.round(1), x.dot(x.T), x.take(np.arange(2), 0)],
    "+=": lambda x: list(incremented(x)),
    "rows": accumulated,
    "numbers": lambda x: [float(x[0, 0]), int(x.max()), x[:1, 0].item(), x.tolist()[0][0]],
    "bool": lambda x: [bool(x[:1, 0] > 0), bool((x > 9).any()), 9 in x[:, 0]],
    "text": lambda x: [f"{x.max():.2f}", f"{x[:, 0]}", str(x)],
    "jnp": lambda x: [jnp.exp(x), jnp.where(x > 1, x, 0), jnp.stack([x, x]), jnp.zeros_like(x)],
    "more jnp": lambda x: [jnp.percentile(x, 5), jnp.einsum("ij->j", x), jax.nn.softmax(x)],
    "jit": lambda x: [jax.jit(jnp.sin)(x), jax.vmap(jnp.dot)(x, x), jax.lax.map(jnp.sum, x)],
    "tracers": lambda x: jax.grad(lambda w: (x * w + w * x).sum() + (x @ w).sum())(jnp.ones(3)),
    "index": lambda x: [np.arange(12.0, dtype="f4")[x[:, 0] > 1], x[x > 1], x[x[:, 0] > 1]],
    "broadcast": lambda x: [x[:, 0] * np.ones((2, 1)), x[None] - x[:, None], x @ x.T],
    "obs": observed,
    "Normal": lambda x: [dist.Normal(x, x).sample(KEY), dist.Normal(x, x).log_prob(x)],
    "Gamma": lambda x: [dist.Gamma(x, x).log_prob(x), dist.Poisson(x).mean],
    "Dirichlet": lambda x: [dist.Dirichlet(x).mean, dist.Categorical(logits=x).sample(KEY)],
    "Bernoulli": lambda x: dist.Bernoulli(logits=x).log_prob(x > 1),
    "scipy": lambda x: [scipy.special.logsumexp(x, 0), scipy.stats.norm.cdf(x)],
    "numpy": lambda x: [np.corrcoef(x.T), np.histogram(x)[0], np.reshape(x, -1), np.sort(x, 0)],
    "plots": lambda x: [
        Figure().subplots().plot(x[:, 0], x[:, 1])[0].get_xydata(),
        Figure().subplots().scatter(x[:, 0], x[:, 1], c=x[:, 2]).get_offsets(),
        Figure().subplots().imshow(x).get_array(),
    ],
    "copies": lambda x: [pickle.loads(pickle.dumps(x)), copy.copy(x), copy.deepcopy(x)],
    "dlpack": np.from_dlpack,
}
RESULTS = {"site": lambda x: x, "operators": lambda x: x * 2 + np.ones(3), "ufunc": np.square}


@pytest.mark.parametrize("use", USES)
def test_what_a_script_does_with_a_site_or_a_result(use, sites):
    for result in RESULTS.values():
        assert_same(USES[use](result(sites["x"])), USES[use](result(jnp.asarray(SITES["x"]))))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: [x.sort(0), x.ptp(0), round(x), x.T.at[0].set(1), x.reshape(-1).at[0].set(1)],
        lambda x: [str(x.devices()), x.is_deleted(), x.block_until_ready(), operator.eq(x, None)],
        lambda x: jax.vmap(lambda i: x[i, 1:])(jnp.arange(4)),
        lambda x: operator.iadd(x.reshape(-1), 1),
        lambda x: operator.iadd(np.squeeze(x), 1),
        lambda x: operator.iadd(x[0], x[1]),
    ],
)
def test_what_only_a_jax_array_does(use, sites):
    for result in (RESULTS["site"], RESULTS["operators"]):
        assert_same(use(result(sites["x"])), use(result(jnp.asarray(SITES["x"]))))


def test_a_small_result_of_a_large_site_is_a_real_array(sites, monkeypatch):
    monkeypatch.setattr(draw_array, "_LARGE_SITE_BYTES", 100)
    monkeypatch.setattr(draw_array, "_SMALL_RESULT_BYTES", 12 * 4)

    def script(x):
        masks = [x[:, 0] > 1, np.exp(x)[:, 0] > 3, x @ np.ones(3) > 4, (x > 1)[:, 1]]
        picked = [jnp.arange(12)[index] for index in (*masks, (2 * x)[:, 0].astype(int))]
        return [*picked, jax.lax.exp(x[:, 0])]

    assert_same(script(sites["x"]), script(jnp.asarray(SITES["x"])))
    assert isinstance(sites["x"][:, 0], jax.Array) and isinstance(sites["x"][:, :2], DrawArray)


def test_pandas_takes_it_and_keeps_its_own_arithmetic(sites):
    pandas = pytest.importorskip("pandas")
    series = pandas.Series(np.arange(12.0), index=range(5, 17))
    for result in RESULTS.values():
        x, stocks = result(sites["x"]), result(jnp.asarray(SITES["x"]))
        values = np.asarray(stocks)
        assert pandas.DataFrame(x).equals(pandas.DataFrame(values))
        assert pandas.DataFrame({"a": x[:, 0]})["a"].equals(pandas.Series(values[:, 0]))
        assert (x[:, 0] * series).equals(stocks[:, 0] * series)
        assert (series * x[:, 0]).equals(series * stocks[:, 0])


def test_a_numpy_result_can_be_changed_in_place(sites):
    def script(x):
        y = alias = np.square(x)
        before = y + 1
        y *= np.full(3, 2.0)
        y[:, 0] += 1
        y[y > 9] = 0
        y[0][1] = 7
        z = np.square(x)
        z[1:][:, 0] = -1
        z.sort(0)
        np.asarray(w := np.square(x))[0] = 5
        return [alias, before, z, w, x, y.mean(0)]

    assert_same(script(sites["x"]), script(jnp.asarray(SITES["x"])))
    with pytest.raises(ValueError, match="read-only"):  # it would not reach the array
        np.square(sites["x"])[0][1] = 7


CHANGES = {
    "operator": lambda y: operator.imul(y, 2),
    "slice": lambda y: operator.imul(y[1:], 2),
    "assignment": lambda y: operator.setitem(y, y > 4, 0),
    "out": lambda y: np.clip(y, 1, 2, out=y),
    "out of a slice": lambda y: np.cumsum(y[:, 0], out=y[:, 1]),
    "at": lambda y: np.add.at(y, [1, 1], 1),
    "diagonal": lambda y: np.fill_diagonal(y[:3], 0),
    "along an axis": lambda y: np.put_along_axis(y, np.zeros((12, 1), int), 0, 1),
    "nan_to_num": lambda y: np.nan_to_num(operator.imul(y, np.nan), copy=False),
    "reshape": lambda y: operator.isub(np.reshape(y, -1), 1),
    "ravel": lambda y: operator.isub(np.ravel(y), 1),
    "rows": lambda y: [operator.setitem(y, i, y[i - 1]) for i in range(1, 5)],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_reaches_the_slices_that_were_taken_before(change, sites):
    def script(x):
        y = np.square(x)
        column, corner, copied = y[:, 0], y[1:][:4, :2], y[:, [0]]
        CHANGES[change](y)
        return [column.mean(), column, corner, copied, y, pickle.loads(pickle.dumps(y))]

    assert_same(script(sites["x"]), script(jnp.asarray(SITES["x"])))


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_a_shuffle_that_would_repeat_rows_is_refused(sites):
    with pytest.raises(TypeError, match=r"shuffle a copy: np\.array"):
        np.random.default_rng(0).shuffle(np.square(sites["x"]))
    ours, expected = np.square(sites["x"][:, 0]), np.square(SITES["x"][:, 0])
    for values in (ours, expected):
        np.random.default_rng(0).shuffle(values)
    assert_same(ours, expected)


def test_a_64_bit_operand_gives_no_warning(sites):
    x = sites["x"]
    with warnings.catch_warnings(action="error"):
        results = x @ np.ones(3), np.arange(3) * x, x + x.astype("float64")
    assert all(result.dtype == np.float32 for result in results)


@pytest.mark.parametrize(
    "ufunc", [np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.less]
)
@pytest.mark.parametrize(
    "first",
    [
        1.7e9 + np.arange(3) / 7,
        (1.7e9 + np.arange(3)).astype(">f8"),
        -(2**40) + np.arange(3),
        np.int64(2**31 - 1),
    ],
)
def test_numpys_function_keeps_the_64_bits_of_a_large_operand(ufunc, first, sites):
    for name in ("x", "n"):
        ours, stocks = ufunc(first, sites[name]), ufunc(first, jnp.asarray(SITES[name]))
        assert isinstance(ours, DrawArray)
        if name == "x" and ufunc in (np.multiply, np.divide):
            assert ours.dtype == np.float32
            np.testing.assert_allclose(ours, stocks, 2e-7)
        else:
            np.testing.assert_array_equal(np.array(ours), stocks, strict=True)


def test_large_data_equals_its_stored_copy(store):
    y = 1234.56 * np.arange(1, 4)
    assert (y == collect(store, {"y": np.tile(y.astype("f4"), (12, 1))})["y"]).all()


@pytest.mark.parametrize(
    "make",
    [lambda: np.ones(3), lambda: np.ones((12, 3), int), lambda: np.asarray(jnp.ones((12, 3)))],
    ids=["too small", "integers", "read-only"],
)
def test_adding_to_a_numpy_array_that_cannot_hold_the_result_makes_a_new_one(make, sites):
    total = start = make()
    total += sites["x"]
    assert isinstance(total, DrawArray) and (start == 1).all()
    assert_same(total, operator.iadd(make(), jnp.asarray(SITES["x"])))


def test_a_numpy_array_that_is_named_as_the_output_gets_the_result(sites):
    total = np.ones((12, 3))
    np.add(total, sites["x"], out=total)
    np.testing.assert_array_equal(total, 1 + SITES["x"])


def test_warnings_are_those_of_the_line_that_wrote_the_expression(sites):
    zeros = sites["x"] * 0
    with np.errstate(divide="ignore"):
        logarithm = np.log(zeros)
    with warnings.catch_warnings(action="error"):
        assert np.isinf(logarithm).all() and np.isinf(1 / zeros).all()


def test_a_large_array_is_printed_as_numpy_does_without_loading(sites, monkeypatch):
    monkeypatch.setattr(DrawArray, "to_numpy", None)
    with np.printoptions(threshold=5, edgeitems=2):
        assert str(sites["x"]) == str(SITES["x"])


LOOPS = {
    "decay": lambda x: x * 0.999,
    "nested": lambda x: x[::-1] + 1,
    "doubling": lambda x: (x[::-1] + x[:, ::-1]) / 2,
    "product": lambda x: x @ np.eye(3, dtype="f4")[::-1],
    "copies": lambda x: x + np.ones((12, 3), "f4"),
}


@pytest.mark.parametrize("budget", [100, "1MB"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_long_loop_stays_cheap_to_read(loop, budget, sites):
    ours, expected = sites["x"], SITES["x"]
    with options(memory_budget=budget):
        for _ in range(400):
            ours, expected = LOOPS[loop](ours), LOOPS[loop](expected)
    assert len(list(expressions.walk(ours._source))) < (10 if budget == 100 else 1) * 110
    if budget == 100 and loop == "decay":  # beyond the budget, length alone loads nothing
        assert len(ours._source.steps) == 401
    assert_same(pickle.loads(pickle.dumps(ours)), expected)


def test_a_result_of_an_overwritten_store_is_refused_unless_it_was_loaded(store):
    x = collect(store)["x"]
    result, loaded = np.exp(x), np.asarray(np.exp(x))
    collect(store, {"x": -SITES["x"]}, if_exists="overwrite")
    with pytest.raises(StoreError, match=r"overwritten.*np\.asarray"):
        result.mean(0)
    assert_same(loaded, np.exp(SITES["x"]))


def test_a_pickled_result_of_a_temporary_store_holds_only_its_own_values(tmp_path):
    values = RNG.random((200, 500), "f4")
    settings = options(store_dir=tmp_path / "scratch")
    with settings, SampleCollector(200, memory_budget="200kB") as collector:
        collector.append({"x": values})
    saved = pickle.dumps(collector.get_samples(lazy=True)["x"][:, 0] * 2)
    shutil.rmtree(tmp_path / "scratch")
    assert len(saved) < 2000 and b"numpyro_lowmem" not in saved
    assert_same(pickle.loads(saved), values[:, 0] * 2)
