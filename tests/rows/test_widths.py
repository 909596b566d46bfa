"""Arithmetic on a wide column is what NumPy would compute, or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

from numpyro_lowmem._rows import float32_check
from numpyro_lowmem._rows.float32_check import check_downcast

ROWS, ORIGIN = 1000, 1.7e9
RNG = np.random.default_rng(0)
MIDDLE = np.arange(ROWS) == 517
COLUMNS = {
    "time": ORIGIN + np.sort(RNG.uniform(0, 365 * 86400, ROWS)),
    "second": (ORIGIN + np.arange(ROWS)).astype(np.int32),
    "income": np.where(MIDDLE, 50_000, RNG.integers(1, 40_000, ROWS)),
    "serial": np.where(MIDDLE, 2**40, 1),
    "year": RNG.uniform(1990, 2020, ROWS),
    "dose": RNG.integers(0, 10, ROWS) / 10,
    "near": np.where(MIDDLE, 0.3 + 1e-12, 0.1),
    "x": RNG.normal(50, 10, (ROWS, 3)).astype(">f8"),
    "mixed": np.stack([RNG.normal(0, 1e9, ROWS), ORIGIN + RNG.normal(0, 1e3, ROWS)], 1),
    "group": RNG.integers(0, 3, ROWS),
    "small": RNG.normal(size=ROWS).astype(np.float32),
}
SCOPE = {"np": np, "jnp": jnp, "jax": jax, "ORIGIN": ORIGIN, "ROWS": ROWS, "own": COLUMNS}
HARMLESS = [
    "time / 86400",
    "jnp.log(time) + slope * time",
    "time - slope",
    "second - 1_700_000_000",
    "income * 2 + 1 - income // 7",
    "(income / 1e3) ** 2",
    "(year - 2000) / 10",
    "jnp.sin(2 * np.pi * year)",
    "(dose == 0.1) + (dose >= np.float64(0.3)) * slope",
    "((x - own['x'].mean(0)) / own['x'].std(0)) @ jnp.ones(3)",
    "(x - x.mean(0)).sum(1) / x.std() + (x - x.mean()).mean()",
    "x.reshape(-1)[::3] - own['year']",
    "jnp.arange(3.0)[group] * (group - 1)",
    "small * 1e4 + 1e9 - 1e9",
]
HARMFUL = {
    "time - ORIGIN": "time",
    "(time - np.float64(ORIGIN)) / 86400": "time",
    "time - time.min()": "time",
    "time - time[0]": "time",
    "time[1:] - time[:-1]": "time",
    "time % 86400": "time",
    "time - own['time'][::-1]": "time",
    "time.astype(int) % 60": "time",
    "second - 1.7e9": "second",
    "income**2 / 1e9": "income",
    "(income * 1000).sum() / 1e9": "income",
    "serial / 1e9": "serial",
    "near > 0.3": "near",
    "mixed - np.array([0, ORIGIN])": "mixed",
    "jax.lax.scan(lambda c, _: (c * (time - ORIGIN).min(), c), slope, None, 2)[0]": "time",
}


def model_of(expression):
    def model(**columns):
        slope = numpyro.sample("slope", dist.Normal())
        mean = eval(expression, SCOPE | columns | {"slope": slope})
        numpyro.sample("y", dist.Normal(slope * mean), obs=0.0)

    return model


def check(model, columns=COLUMNS):
    check_downcast(lambda arrays: model(**dict(zip(columns, arrays, strict=True))), columns)


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(float32_check, "_SLAB_BYTES", 3000)


@pytest.mark.parametrize("expression", HARMLESS)
def test_harmless_arithmetic_passes_and_gives_numpys_values(expression):
    check(model_of(expression))
    given = {"slope": jnp.float32(0.5)}
    native = {name: x.astype(x.dtype.newbyteorder("=")) for name, x in COLUMNS.items()}
    wide, narrow = (eval(expression, SCOPE | x | given) for x in (native, jax.device_put(native)))
    np.testing.assert_allclose(narrow, wide, 1e-5, 3e-3 if "sin" in expression else 1e-4)


@pytest.mark.parametrize("expression, name", HARMFUL.items())
def test_arithmetic_that_narrowing_changes_in_any_row_is_refused_by_name(expression, name):
    with pytest.raises(ValueError, match=f"column '{name}' .*enable_x64"):
        check(model_of(expression))


def test_x64_is_a_remedy():
    with jax.enable_x64(True):
        for expression in "time - ORIGIN", "income**2 / 1e9", "serial / 1e9":
            check(model_of(expression))
    with pytest.raises(ValueError, match="by up to 64"):
        check(model_of("time - ORIGIN"))


def test_observations_weights_and_deterministic_sites_are_judged_too():
    def observed(time, **_):
        def step(carry, _):
            return carry + numpyro.sample("z", dist.Normal()), None

        mean = scan(step, 0.0, None, 2)[0] + numpyro.param("offset", 0.0)
        numpyro.sample("y", dist.Normal(mean), obs=time - ORIGIN)

    def weighted(time, **_):
        with handlers.scale(scale=time - ORIGIN):
            numpyro.sample("y", dist.Bernoulli(0.5))

    for model in observed, weighted, lambda time, **_: numpyro.deterministic("t", time - ORIGIN):
        with pytest.raises(ValueError, match="'time'"):
            check(model)


def test_it_hides_its_sites_works_inside_a_trace_and_reads_a_column_once(monkeypatch):
    reads, usual = [], float32_check.read_rows
    monkeypatch.setattr(
        float32_check, "read_rows", lambda x, *ends: reads.append(ends) or usual(x, *ends)
    )
    columns = {"year": COLUMNS["year"].copy()}
    before = len(float32_check._passed)
    with handlers.trace() as sites:
        jax.eval_shape(lambda: check(model_of("year - 2000"), columns))
    assert not sites and reads == [(0, 750), (750, 1000)]
    check(model_of("year - 2000"), columns)
    check(model_of("slope * year"), columns)
    assert len(reads) == 2
    check(model_of("year - 2001"), columns)
    assert len(reads) == 4
    columns.clear()
    assert len(float32_check._passed) == before
