"""Expressions of `DrawArray`s against NumPy, over a real store."""

import operator
import pickle
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.diagnostics import hpdi as stock_hpdi
from scipy.special import expit

from numpyro_lowmem import DrawArray, SampleCollector, hpdi, open_run, options, summary
from numpyro_lowmem._arrays import expressions
from numpyro_lowmem._store.reader import DiskSource

RNG = np.random.default_rng(0)
SITES = {
    "x": RNG.normal(size=(3, 11, 4, 6)).astype("f4"),
    "n": RNG.integers(1, 9, (3, 11, 6)).astype("i4"),
    "s": RNG.uniform(1, 2, (3, 11)).astype("f4"),
}


def collect(path, sites, **settings):
    chains, draws = next(iter(sites.values())).shape[:2]
    with SampleCollector(draws, num_chains=chains, store=path, **settings) as collector:
        for chain in range(chains):
            collector.append({name: x[chain] for name, x in sites.items()}, chain)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return open_run(collect(tmp_path_factory.mktemp("lazy") / "run.zarr", SITES, block_size=4))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    values = RNG.standard_normal((2, 300, 20_000), "f4")
    path = collect(tmp_path_factory.mktemp("lazy") / "large.zarr", {"u": values}, block_size=10)
    return open_run(path, memory_budget="8MiB"), values.reshape(600, -1)


@pytest.fixture
def reads(monkeypatch):
    sizes, read = [], DiskSource.read
    monkeypatch.setattr(DiskSource, "read", lambda *a: sizes.append((x := read(*a)).nbytes) or x)
    return sizes


def random_index(rng, shape, front):
    def a_slice(size):
        start = int(rng.integers(-size, size)) if rng.random() < 0.5 else None
        return slice(start, None, int(rng.choice([1, 1, 2, 3, -1, -2])))

    items = [a_slice(size) for size in shape]
    axis = rng.integers(len(shape))
    kinds = [rng.integers(-shape[axis], shape[axis], 5), rng.permutation(shape[axis]) < 2]
    if axis != front - 1:
        kinds += [int(rng.integers(-shape[axis], shape[axis]))] * 2
    items[axis] = kinds[rng.integers(len(kinds))] if rng.random() < 0.6 else items[axis]
    return (*items, None) if rng.random() < 0.2 else tuple(items)


def random_operation(rng, x, front):
    """A function that takes draws like `x`, lazy or not."""
    other = rng.uniform(1, 2, [n if rng.random() < 0.6 else 1 for n in x.shape])
    other = other[(0,) * rng.integers(x.ndim + 1)].astype(rng.choice(["f4", "f8", "i2"]))
    binary = rng.choice([operator.add, operator.mul, np.maximum, operator.gt, np.hypot])
    index = random_index(rng, x.shape, front)
    right = rng.normal(size=(x.shape[-1], 3)[: rng.integers(1, 3)])
    choices = [
        lambda x: binary(x, other),
        lambda x: binary(other, x),
        lambda x: expit(x * 0.5),
        lambda x: binary(x, x[::-1]),
        lambda x: np.where(x > 0.3, x, other),
        lambda x: (x * 3).astype("i4"),
        lambda x: divmod(x + 1, 2)[1],
        *[lambda x: x[index]] * 3,
    ]
    if x.ndim > front:
        choices += [lambda x: x @ right] * 2
    if x.ndim > front + 1:
        left = rng.normal(size=(2, x.shape[-2])[rng.integers(2) :])
        choices += [lambda x: left @ x] * 2
    return choices[rng.integers(len(choices))]


@pytest.mark.full_but("3")
@pytest.mark.parametrize("seed", range(4))
def test_a_random_expression_loads_nothing_and_has_numpys_values(seed, run, reads, monkeypatch):
    monkeypatch.setattr(expressions, "_TILE_BYTES", 400)
    rng = np.random.default_rng(seed)
    for _ in range(30):
        name, by_chain = rng.choice(list(SITES)), bool(rng.integers(2))
        x = run.get_samples(by_chain, lazy=True)[name]
        values = SITES[name].reshape(x.shape)
        x, values = np.positive(x), np.positive(values)  # a NumPy result follows NumPy's rules
        reads.clear()
        for _ in range(rng.integers(1, 6)):
            operation = random_operation(rng, values, 1 if x._merged else 2)
            x, values = operation(x), operation(values)
            assert isinstance(x, DrawArray) and (x.shape, x.dtype) == (values.shape, values.dtype)
        assert not reads
        close = {"rtol": 2e-3 if x.dtype == "f2" else 1e-4, "atol": 1e-4}
        np.testing.assert_allclose(np.asarray(pickle.loads(pickle.dumps(x))), values, **close)
        axis = int(rng.integers(values.ndim))
        with options(memory_budget=4000):
            for reduction in (np.mean, np.std, np.max, np.any, np.all):
                np.testing.assert_allclose(reduction(x, axis), reduction(values, axis), **close)
        as_floats, expected = x.astype("f8"), x.to_numpy().astype("f8")
        np.testing.assert_allclose(np.median(as_floats, axis), np.median(expected, axis), **close)


def test_sites_combine_whatever_their_chains(run):
    lazy = {name: np.positive(x) for name, x in run.get_samples(lazy=True).items()}
    plain = {name: x.reshape(lazy[name].shape) for name, x in SITES.items()}
    for expression in (
        lambda z: z["x"] * z["s"][:, None, None] + z["n"][:, None],
        lambda z: z["n"][5:30] - z["n"][:25],
        lambda z: z["n"] - z["n"][:1],
        lambda z: z["n"][::-1] * z["s"][:, None] * np.arange(33)[:, None],
        lambda z: z["n"][z["s"] > 1.5],
        lambda z: z["n"][:6] * z["s"][:6],  # NumPy lines these draws up with the columns
    ):
        found = expression(lazy)
        assert isinstance(found, DrawArray)
        np.testing.assert_array_equal(found, expression(plain), strict=True)
    weights = RNG.uniform(size=(2, 33))
    np.testing.assert_allclose(weights @ lazy["n"], weights @ plain["n"])
    assert type(lazy["x"][3]) is np.ndarray and type(next(iter(lazy["x"] + 1))) is np.ndarray


def test_what_numpy_refuses_is_refused_at_once(run, reads):
    x = run.get_samples(lazy=True)["x"]
    for error, expression in (
        (ValueError, lambda: x + np.ones(5)),
        (ValueError, lambda: x @ np.ones(5)),
        (TypeError, lambda: ~x),
        (IndexError, lambda: x[:, 4]),
        (IndexError, lambda: x[np.ones(5, bool)]),
    ):
        with pytest.raises(error):
            expression()
    assert not reads


def test_an_operand_is_copied_and_a_long_expression_is_no_deeper(run):
    x, w = run.get_samples(lazy=True)["x"], np.ones(6)
    made = [x * w, x @ w, x + jnp.ones(6)]
    w[:] = 0
    assert all(np.asarray(y).all() for y in made)
    y = x
    for _ in range(600):
        y = (y + y) / 2
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(y)), x)


def test_arithmetic_is_lazy_by_default_and_loading_beyond_the_budget_says_so(large, capsys, reads):
    run, _ = large
    for u in (run.get_samples()["u"], run.get_samples(lazy=False)["u"]):
        assert type(u[:500] + 1) is type(np.exp(u)) is type(u > 0) is DrawArray
    assert not reads and not capsys.readouterr().err
    u.ravel(), u.ravel()
    (line,) = capsys.readouterr().err.splitlines()
    assert "Run.map" in line and "8.0 MiB" in line


def test_lazy_makes_every_site_a_draw_array_and_an_argument_beats_the_option(run):
    assert isinstance(run.get_samples()["x"], jax.Array)
    with options(lazy=True):
        assert isinstance(run.get_samples()["x"], DrawArray)
        assert isinstance(run.get_samples(lazy=False)["x"], jax.Array)


@pytest.mark.full
@pytest.mark.parametrize(
    "analysis",
    [
        lambda u: np.exp(u).mean(0),
        lambda u: (u > 0).mean(0),
        lambda u: np.where(u > 0, np.exp(u), u * u).std(0),
        lambda u: np.asarray(np.abs(u) @ np.ones(20_000)),
        lambda u: np.asarray(abs(u) @ np.ones(20_000)),
        lambda u: hpdi(np.exp(u)),
    ],
)
def test_an_expression_reads_each_value_once_within_the_budget(analysis, large, reads):
    run, values = large
    u = run.get_samples()["u"]
    tracemalloc.start()
    found = analysis(u)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(reads) == values.nbytes and peak < 1.2 * 8 * 2**20
    np.testing.assert_allclose(found, analysis(values), 1e-4)


@pytest.mark.parametrize("by_chain", [False, True])
def test_hpdi_and_summary_are_stocks(by_chain, run):
    x = run.get_samples(by_chain, lazy=True)["x"] * 2
    values = np.asarray(x)
    for axis in (0, 1, -1):
        with options(memory_budget=2000):
            found = hpdi(x, 0.6, axis)
        np.testing.assert_array_equal(found, stock_hpdi(values, 0.6, axis), strict=True)
    ours, theirs = (summary({"x": draws}, group_by_chain=by_chain)["x"] for draws in (x, values))
    for name, column in theirs.items():
        np.testing.assert_allclose(ours[name], column, 1e-5)


@pytest.mark.parametrize("budget", [10, "1MB"])
def test_a_median_beside_an_infinite_draw_is_numpys(budget, store):
    values = np.array([[[1, -np.inf], [2, -np.inf], [3, 0], [np.inf, 1], [np.inf, 2]]], "f4")
    x = open_run(collect(store, {"x": values}), memory_budget=budget).get_samples(lazy=True)["x"]
    for rows in (slice(5), slice(4)):
        np.testing.assert_array_equal(np.median(x[rows], 0), np.median(values[0, rows], 0))
    assert 3 in x and 4 not in x


def outcome(function, *args, **kwargs):
    """What a call returns or raises, and its warnings."""
    with warnings.catch_warnings(record=True, action="always") as seen:
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            return type(error), str(error)
    values = np.asarray(result)
    described = type(result), values.dtype, values.shape, repr(values.tolist())
    return described, [(x.category, str(x.message)) for x in seen]


def test_a_reduction_of_nothing_gives_numpys_value_warning_or_error(run):
    rng = np.random.default_rng(0)
    expressions = [
        lambda x: x,
        lambda x: x > 1,
        lambda x: 2 * x + x,
        lambda x: np.where(x > 1, x, 0.5),
        lambda x: x.astype("f2"),
        lambda x: x * 1j,
        lambda x: x @ np.ones((x.shape[-1], 2), "f4"),
        lambda x: x[..., None][::-1],
    ]
    names = ["sum", "mean", "var", "std", "min", "max", "any", "all", "median", "prod", "argmax"]
    reductions = [getattr(np, name) for name in (*names, "nanmean", "nanmedian")]
    reductions += [
        lambda x, **kw: np.quantile(x, 0.3, **kw),
        lambda x, **kw: np.quantile(x, [0, 0.3], method="nearest", **kw),
        lambda x, **kw: np.percentile(x, [5, 95], **kw),
        lambda x, **kw: x.std(ddof=1, **kw),
        lambda x, **kw: x.sum(dtype="f8", **kw),
        lambda x, **kw: x.max(initial=0, **kw),
        lambda x, axis, keepdims: hpdi(x, 0.9, axis),
    ]
    for _ in range(120):
        site, is_grouped = rng.choice(["x", "n"]), bool(rng.integers(2))
        values = SITES[site] if is_grouped else SITES[site].reshape(33, *SITES[site].shape[2:])
        emptied = rng.integers(values.ndim)
        nothing = [slice(0), slice(5, 2), [], np.zeros(values.shape[emptied], bool)][
            rng.integers(4)
        ]
        index, expression = (*[slice(None)] * emptied, nothing), rng.choice(expressions)
        ours = expression(np.positive(run.get_samples(is_grouped, lazy=True)[site])[index])
        theirs = expression(values[index])
        assert isinstance(ours, DrawArray)
        np.testing.assert_array_equal(ours.to_numpy(), theirs, strict=True)
        for reduction in reductions if not theirs.size else ():  # a sum over no terms is zeros
            axes = [None, (), *range(-1, theirs.ndim), (0, -1)]
            how = {"axis": axes[rng.integers(len(axes))], "keepdims": bool(rng.integers(2))}
            assert outcome(reduction, ours, **how) == outcome(reduction, theirs, **how)
