"""`DrawArray` against NumPy, over a real store."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpyro.infer import Predictive

from numpyro_lowmem import DrawArray, SampleCollector, open_run, options
from numpyro_lowmem._arrays.sources import MemorySource
from numpyro_lowmem._store import host
from tests.support import KEY, assert_identical, regression

GROUPED = np.random.default_rng(0).normal(1000, 1, (3, 17, 4, 2500)).astype(np.float32)
FLAT = GROUPED.reshape(51, 4, 2500)


def lazy(values):
    return DrawArray(MemorySource(np.asarray(values)[None]), merged=True)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("array") / "run.zarr"
    with SampleCollector(17, num_chains=3, store=path, block_size=5) as collector:
        for chain, draws in enumerate(GROUPED):
            collector.append({"x": draws}, chain)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "LOADED_SITE_BYTES", 0)
        run = open_run(path)
    return run.get_samples(True)["x"], run.get_samples()["x"]


@pytest.fixture(params=["grouped", "flat"])
def pair(request, stored):
    return (stored[0], GROUPED) if request.param == "grouped" else (stored[1], FLAT)


def random_index(rng, shape):
    items = []
    for size in shape[: rng.integers(0, len(shape) + 1)]:
        ends = [
            None if rng.random() < 0.3 else int(rng.integers(-size - 2, size + 2)) for _ in "ab"
        ]
        choices = [
            int(rng.integers(-size, size)),
            slice(*ends, int(rng.choice([1, 1, 2, 7, -1, -3]))),
            rng.integers(-size, size, 3).tolist(),
            rng.integers(0, size, (2, 1)),
            rng.permutation(size) < 3,
        ]
        items.append(choices[rng.integers(len(choices))])
    for extra in (None, Ellipsis):
        if rng.random() < 0.2:
            items.insert(len(items) if extra else rng.integers(len(items) + 1), extra)
    return tuple(items)


@pytest.mark.full_but("flat")
def test_indexing_is_numpys(pair):
    array, values = pair
    rng = np.random.default_rng(0)
    special = [(..., -1), (0, ..., [1, 0]), [], True, values[..., 0] > 1001, jnp.array([2, 0])]
    for index in [*special, *(random_index(rng, values.shape) for _ in range(150))]:
        assert_identical(array[index], values[index])


@pytest.mark.parametrize(
    "index", [99, (0, 0, 0, 0, 0), 1.5, [0, -99], np.ones(2, bool), (..., ...)]
)
def test_a_bad_index_is_an_index_error(pair, index):
    with pytest.raises(IndexError):
        pair[0][index]


@pytest.mark.parametrize("name", ["mean", "var", "std", "sum", "min", "max", "median"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1), (0, 2)])
def test_reductions_are_numpys_and_load_nothing_whole(pair, name, axis, monkeypatch):
    array, values = pair
    monkeypatch.setattr(DrawArray, "to_numpy", None)
    function = getattr(np, name)
    with options(memory_budget="1.5MB"):
        ours = function(array, axis=axis, keepdims=axis == 0)
    expected = function(values.astype(np.float64), axis=axis, keepdims=axis == 0)
    assert (ours.shape, ours.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(ours, expected, rtol=2e-7)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "uint32"])
@pytest.mark.parametrize("method", ["linear", "lower", "nearest", "midpoint"])
def test_quantiles_of_more_than_fits_are_exact(dtype, method):
    values = (np.random.default_rng(0).standard_t(5, (400, 3)) * 9).astype(np.int64).astype(dtype)
    q = [0, 0.05, 0.5, 0.731, 1]
    with options(memory_budget=1100):
        ours = np.quantile(lazy(values), q, method=method)
    np.testing.assert_allclose(ours, np.quantile(values.astype(float), q, method=method), 1e-12)


@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
@pytest.mark.parametrize("q", [[0, 1], np.linspace(0, 1, 41)], ids=["whole", "fractions"])
def test_quantiles_beside_infinities_do_not_depend_on_the_budget(method, q):
    values = np.random.default_rng(0).normal(size=(51, 8))
    for column in range(8):
        values[:column, column], values[51 - 4 * column :, column] = -np.inf, np.inf
    with options(memory_budget=1100):
        ours, median = np.quantile(lazy(values), q, 0, method=method), np.median(lazy(values), 0)
    np.testing.assert_allclose(ours, np.quantile(values, q, 0, method=method), 1e-12)
    np.testing.assert_array_equal(median, np.median(values, 0))


@pytest.mark.parametrize("method", ["lower", "higher", "nearest"])
def test_a_quantile_that_picks_a_large_integer_keeps_every_digit(method):
    values = 2**62 + np.random.default_rng(0).permutation(400)
    with options(memory_budget=1100):
        ours = np.quantile(lazy(values), [0.05, 0.731, 1], method=method)
    np.testing.assert_array_equal(ours, np.quantile(values, [0.05, 0.731, 1], method=method))


def test_nans_booleans_and_keywords_behave_as_in_numpy():
    values = np.arange(600.0).reshape(200, 3)
    values[7, 1] = np.nan
    with options(memory_budget=500):
        for name in ("mean", "max", "median", "var"):
            np.testing.assert_allclose(
                getattr(np, name)(lazy(values), 0), getattr(np, name)(values, 0)
            )
        flags = values > 100
        assert lazy(flags).sum() == flags.sum() and lazy(flags).mean() == np.float32(flags.mean())
        assert lazy(values).std(0, ddof=1)[0] == pytest.approx(values.std(0, ddof=1)[0])
        assert np.percentile(lazy(values), [10, 90], axis=1).shape == (2, 200)
        assert lazy(values).sum(where=flags) == values.sum(where=flags)


def test_a_reduction_stays_within_the_budget(stored):
    tracemalloc.start()
    with options(memory_budget="400kB"):
        stored[1].var()
        stored[1].quantile(0.5, axis=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000 < FLAT.nbytes / 4


SMALL = np.random.default_rng(1).uniform(size=(20, 3)).astype(np.float32)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: 2 * x - x / 3,
        lambda x: x > 0.5,
        lambda x: jnp.ones(3) + x,
        lambda x: np.eye(2, 20, dtype="f4") @ x,
        lambda x: np.concatenate([x, x]),
        lambda x: np.stack(list(x)),
        lambda x: x.reshape(-1).astype("i4"),
        lambda x: x.T,
        lambda x: np.exp(x),
        lambda x: jnp.exp(x),
        lambda x: jnp.mean(x, 0),
        lambda x: jnp.asarray(x),
        lambda x: jax.jit(jnp.sum)(x),
        lambda x: jax.vmap(jnp.max)(x),
        lambda x: jax.tree.map(lambda a: a[0], {"x": x}),
        lambda x: jax.device_get(x),
        lambda x: Figure().subplots().hist(x)[0],
        lambda x: Predictive(regression, {"sigma": x[:, 0], "beta": x})(KEY, y=None)["y"],
    ],
)
def test_anything_else_works_by_loading(use):
    assert_identical(use(lazy(SMALL)), use(SMALL))


def test_it_is_read_only_and_augmented_assignment_rebinds():
    array = original = lazy(SMALL)
    with pytest.raises(TypeError, match="read-only"):
        array[0] = 1
    array += 1
    assert_identical((array, original), (SMALL + 1, SMALL))
    assert np.array(original).flags.writeable


@pytest.mark.parametrize(
    "use", [np.asarray, jnp.exp, lambda x: np.asarray(np.exp(x)), lambda x: x[None], lambda x: x.T]
)
def test_what_cannot_fit_fails_with_the_size_and_the_alternative(use):
    huge = lazy(np.broadcast_to(np.float32(1), (10**6, 10**6)))
    assert (len(huge), np.shape(huge), huge[5, :3].tolist()) == (10**6, (10**6, 10**6), [1, 1, 1])
    with pytest.raises(MemoryError, match=r"TiB.*Run.map.*Index the part"):
        use(huge)
