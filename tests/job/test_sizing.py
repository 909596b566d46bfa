"""A step is sized before anything of it is allocated. What is too large here takes terabytes."""

import functools
import pickle
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, DiscreteHMCGibbs, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoGuideList, AutoMultivariateNormal

from numpyro_lowmem import (
    BatchedPredictive,
    LowMemMCMC,
    LowMemSVI,
    chunked,
    install,
    log_likelihood,
    loo,
)
from numpyro_lowmem._memory import estimate
from numpyro_lowmem._runtime import devices, forecast
from numpyro_lowmem._runtime.forecast import DoesNotFit
from numpyro_lowmem._runtime.options import GiB, MiB
from numpyro_lowmem._svi import loop
from numpyro_lowmem._tracing import numpy_proxy
from numpyro_lowmem._tracing.liveness import EagerMemory
from tests.support import KEY

ROWS, CLASSES = 500_000, 1_000_000
X, Y = np.ones(ROWS, np.float32), np.zeros(ROWS, np.float32)


def crowded(x, y=None, mix=lambda scores: jnp.cumsum(jnp.cumsum(scores, 0), 1)):
    """Chunks do not help it."""
    scores = (numpyro.sample("w", dist.Normal()) * x)[:, None] * jnp.arange(CLASSES)
    numpyro.sample("y", dist.Normal(jax.nn.logsumexp(mix(scores), 1)), obs=y)


def line(x, y=None):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x * numpyro.param("slope", 1.0)), obs=y)


def switched(x, y):
    crowded(x * numpyro.sample("on", dist.Bernoulli(0.5)), y)


def sampler(kernel, cls=LowMemMCMC, **settings):
    return cls(kernel, num_warmup=0, num_samples=2, progress_bar=False, **settings)


def fitter(model, guide=None, cls=LowMemSVI, particles=1):
    return cls(model, guide or AutoDelta(model), numpyro.optim.SGD(1e-4), Trace_ELBO(particles))


def advice(driver, *data):
    """That of the forecast, after checking that the call is refused with the same."""
    (problem,) = driver.forecast(*data).problems
    remedy = problem.partition("is free. ")[2]
    steps = [1] if isinstance(driver, LowMemSVI) else []
    with pytest.raises(DoesNotFit, match="not started") as refusal:
        getattr(driver, "run", driver)(KEY, *steps, *data)
    assert remedy in str(refusal.value) and remedy in refusal.value.forecast.problems[0]
    return remedy


@pytest.mark.full_but("SVI")
@pytest.mark.parametrize(
    "driver",
    [
        lambda: sampler(NUTS(crowded)),
        lambda: sampler(DiscreteHMCGibbs(NUTS(switched))),
        lambda: fitter(crowded),
    ],
    ids=["NUTS", "Gibbs", "SVI"],
)
def test_rows_that_chunks_cannot_part_are_refused_with_the_line(driver):
    assert "all 500,000 rows" in advice(driver(), X, Y)
    assert re.search(r"test_sizing.py:\d+ .*`cumsum` holds all", str(driver().forecast(X, Y)))


@pytest.mark.full
@pytest.mark.parametrize("draws", [1, 2])
def test_so_are_a_prediction_and_a_log_likelihood(draws):
    samples = {"w": np.ones(draws, np.float32)}
    assert "all 500,000 rows" in advice(BatchedPredictive(crowded, samples), X)
    with pytest.raises(DoesNotFit, match="`cumsum` holds all the rows"):
        log_likelihood(crowded, samples, X, y=Y)


@pytest.mark.full
def test_so_are_init_and_a_fit_on_batches():
    with pytest.raises(DoesNotFit, match="all 500,000 rows"):
        fitter(crowded).init(KEY, X, Y)
    with pytest.raises(DoesNotFit, match="all 250,000 rows.*batch_size"):
        fitter(crowded).fit(KEY, 1, batches={"x": X, "y": Y}, batch_size=ROWS // 2)


@pytest.mark.full
def test_so_is_loo():
    with pytest.raises(DoesNotFit, match="`cumsum` holds all the rows"):
        loo(crowded, {"w": np.ones((2, 50), np.float32)}, model_args=(X, Y))


@pytest.mark.full
@pytest.mark.parametrize("method", ["sequential", "vectorized", jax.vmap])
def test_so_is_a_potential_under_install(method, store):
    def potential(w):
        return jnp.sin((w * X)[:, None] * jnp.arange(CLASSES)).cumsum(0).cumsum(1).max()

    with install(store=store), pytest.raises(DoesNotFit, match="TiB"):
        kernel = numpyro.infer.NUTS(potential_fn=potential)
        mcmc = sampler(kernel, numpyro.infer.MCMC, num_chains=2, chain_method=method)
        mcmc.run(KEY, init_params=jnp.ones(2))
    assert kernel._sample_fn is None and not list(store.rglob("*.json"))


def test_a_refusal_leaves_the_guide_unset_and_can_be_sent_by_a_worker():
    with pytest.raises(DoesNotFit) as refusal:
        (svi := fitter(crowded)).run(KEY, 1, X, Y)
    sent = pickle.loads(pickle.dumps(refusal.value))
    assert svi.guide.prototype_trace is None
    assert (str(sent), sent.forecast) == (str(refusal.value), refusal.value.forecast)


def test_a_step_that_is_refused_after_its_start_leaves_no_store(store, monkeypatch):
    monkeypatch.setattr(loop, "available_memory", lambda: MiB)
    svi = fitter(lambda x, y: line(jnp.sort(x), y), lambda x, y: None)
    with pytest.raises(DoesNotFit):
        svi.fit(KEY, 1, model_args=(X, Y), store=store)
    assert not store.exists()


def test_numpy_is_stopped_before_an_array_that_the_system_might_grant(monkeypatch):
    def model(x):
        reached.append(np.subtract.outer(x, x))

    reached = []
    for module in (numpy_proxy, estimate, forecast):
        monkeypatch.setattr(module, "available_memory", lambda: 200 * MiB)
    assert "(6000, 6000)" in advice(fitter(model, lambda x: None), X[:6000]) and not reached


@pytest.mark.full
def test_data_in_float64_is_not_copied_by_a_forecast():
    def model(x):
        numpyro.factor("y", jnp.sum(numpyro.param("w", jnp.ones(())) * x))

    x, svi = np.zeros(50_000_000), fitter(model, lambda x: None)
    tracemalloc.start()
    try:
        found, (_, peak) = svi.forecast(x), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes // 8 and found.step_bytes >= x.nbytes // 2


def test_a_broadcast_is_named_though_numpy_would_compute_it():
    def model(column, flat):
        numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal())), obs=column - flat)

    remedy = advice(fitter(model), X[:, None], Y)
    assert "rows x rows. A column in column" in remedy and "a flat array in flat" in remedy


def test_a_covariance_of_the_rows_is_never_made():
    def model(x):
        factor = numpyro.param("scale", 1.0) * jnp.eye(len(x))
        numpyro.sample("y", dist.MultivariateNormal(scale_tril=factor), obs=x)
        reached.append(True)

    reached = []
    assert "rows x rows" in advice(fitter(model, lambda x: None), X)
    assert reached  # NumPyro's check of the factor did not run out of memory


@pytest.mark.full
def test_the_particles_are_named_where_one_would_fit():
    def model(x):  # the gradient of a sort is a scatter, which XLA may reject at this size
        numpyro.factor("y", jnp.sort(numpyro.sample("w", dist.Normal()) * x)[0])

    def guide(x):
        numpyro.sample("w", dist.Uniform(0, numpyro.param("most", 1.0)))

    assert "1,000,000 particles" in advice(fitter(model, guide, particles=10**6), X)


def test_a_dense_guide_is_named_inside_a_list_of_guides():
    def model():
        numpyro.sample("w", dist.Normal().expand([1000, 1000]).to_event())

    guide = AutoGuideList(model)
    guide.append(AutoMultivariateNormal(model))
    assert "dense guide" in advice(fitter(model, guide))


@pytest.mark.full
def test_a_chunk_that_is_too_large_is_named():
    model = chunked(functools.partial(crowded, mix=jnp.sin), rows=("x", "y"), size=ROWS // 2)
    assert "250,000 rows at once: give chunked a smaller size=" in advice(fitter(model), X, Y)


@pytest.mark.full
def test_rows_that_are_streamed_are_not_counted(tmp_path, monkeypatch):
    for module in (forecast, devices, estimate, numpy_proxy):
        monkeypatch.setattr(module, "available_memory", lambda: GiB)
    rows = np.memmap(tmp_path / "rows", np.float64, "w+", shape=200_000_000)  # a sparse file
    model = chunked(line, rows=("x", "y"))
    found = fitter(lambda x, y: model(x, y), lambda x, y: None).forecast(rows, rows)
    assert found.fits and found.step_bytes < 100 * MiB


def test_an_eager_peak_is_what_is_alive_at_once():
    @jax.custom_jvp
    def double(x):
        return x + x

    def doubled():
        large = jnp.ones((500_000, 500_000))
        for _ in range(20):
            large = double(large)

    double.defjvps(lambda tangent, *_: 2 * tangent)
    memory, terabyte = EagerMemory(jax.make_jaxpr(doubled)()), 4 * 500_000**2
    assert memory.largest.shape == (500_000, 500_000)
    assert memory.peak_bytes(GiB, is_exact=True) == pytest.approx(2 * terabyte, rel=1e-6)


def test_what_a_compiled_function_fuses_is_not_counted():
    fused = jax.jit(lambda x: jnp.sin(x) * jnp.cos(x) + jnp.exp(x))
    memory = EagerMemory(jax.make_jaxpr(lambda: fused(jnp.ones(GiB // 4)))())
    assert memory.peak_bytes(3 * GiB, is_exact=False) == pytest.approx(2 * GiB, rel=0.01)
