"""Every driver and every way of reading, with results or data of ten times the device's room."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, Predictive, Trace_ELBO

import numpyro_lowmem as lowmem
from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI, chunked, open_run
from numpyro_lowmem._map.mapper import Mapper
from numpyro_lowmem._mcmc.advance import Advance
from numpyro_lowmem._svi import sample_posterior
from numpyro_lowmem._svi.loop import FitLoop
from numpyro_lowmem._tiling import streaming, transform
from numpyro_lowmem.infer.autoguide import AutoNormal
from tests.support import KEY
from tools.stand_in import bytes_on, standing_in, transfers

ROOM, DRAWS = 600_000, 750
X = np.linspace(-1, 1, 2000, dtype="f4")
Y = np.sin(40 * X)
SLOPES = np.random.default_rng(0).normal(0, 0.04, (1, DRAWS)).astype("f4")


def model(x=X, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", slope * x)), obs=y)


@pytest.fixture(params=[True, False], ids=["with a CPU backend", "without"])
def has_cpu(request):
    return request.param


@pytest.fixture
def within_the_room(monkeypatch):
    """In its block, no transfer exceeds a quarter of the room, nor the arrays there the room."""
    monkeypatch.setattr("numpyro_lowmem._store.host.LOADED_SITE_BYTES", ROOM // 4)

    @contextlib.contextmanager
    def block(has_cpu=True):
        held = []

        def measuring(call):
            return lambda *a, **k: (call(*a, **k), held.append(bytes_on(device) - before))[0]

        with monkeypatch.context() as patch, standing_in(ROOM, has_cpu=has_cpu) as device:
            for owner, name in ((Mapper, "call"), (Advance, "__call__"), (FitLoop, "_call")):
                patch.setattr(owner, name, measuring(getattr(owner, name)))
            before = bytes_on(device)
            with transfers() as moved:
                yield
        assert 0 < max(moved) <= ROOM // 4 and 0 < max(held) <= ROOM

    return block


def sample(kernel=None, data=(X, Y), **settings):
    kernel = kernel or HMC(model, num_steps=3, trajectory_length=None)
    settings = {"num_warmup": 20, "num_samples": DRAWS, "progress_bar": False, **settings}
    mcmc = LowMemMCMC(kernel, **settings)
    mcmc.run(KEY, *data)
    return mcmc


@pytest.mark.full_but("without")
def test_a_whole_analysis_moves_no_more_than_a_block(has_cpu, within_the_room):
    with within_the_room(has_cpu):
        mcmc = sample()
        draws = mcmc.get_samples()
        table = lowmem.summary(mcmc.get_samples(group_by_chain=True))
        mean = draws["mu"].mean(0)
        predicted = BatchedPredictive(model, draws, return_sites=["y"])(KEY)["y"]
        spread = predicted.std()
        score = lowmem.loo(model, mcmc, model_args=(X, Y))
    assert draws["mu"].nbytes == predicted.nbytes == 10 * ROOM
    np.testing.assert_allclose(table["mu"]["mean"], mean, 1e-4, 1e-7)
    stock = Predictive(model, {"slope": draws["slope"]})(KEY)["y"]
    np.testing.assert_allclose(spread, stock.std(), 1e-4)
    assert score.elpd == pytest.approx(float(dist.Normal().log_prob(Y).sum()), rel=0.01)


@pytest.mark.full
def test_so_does_every_way_of_working_with_a_run(has_cpu, within_the_room, store, tmp_path):
    with within_the_room(has_cpu):
        sample(lowmem.LowRankNUTS(model, max_tree_depth=3), store=store)
        run = open_run(store)
        lazy = run.get_samples(lazy=True)["mu"]
        found = {
            "lazy": np.exp(lazy).mean(0),
            "product": np.asarray(lazy @ jnp.asarray(X)),
            "hpdi": lowmem.hpdi(run.get_samples()["mu"]),
            "map": run.map(lambda draw: {"e": jnp.exp(draw["mu"])}).get_samples()["e"].mean(0),
        }
        halves = [run.select(draws=slice(first, None, 2)) for first in (0, 1)]
        lowmem.concat(halves).save(tmp_path / "copy.zarr")
        found["copy"] = open_run(tmp_path / "copy.zarr").get_samples()["mu"].mean(0)
    mu = np.asarray(run.get_samples()["slope"])[:, None] * X
    expected = {"lazy": np.exp(mu).mean(0), "product": mu @ X, "copy": mu.mean(0)}
    expected |= {"map": expected["lazy"], "hpdi": numpyro.diagnostics.hpdi(mu)}
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-3, 1e-5, err_msg=name)


@pytest.mark.full
def test_so_do_a_workers_blocks(within_the_room, store):
    with within_the_room(), ThreadPoolExecutor(1) as pool:
        draws = sample(executor=pool, store=store).get_samples()
    np.testing.assert_allclose(draws["mu"][:, -1], draws["slope"], 1e-6)


@pytest.mark.full
def test_so_do_recomputed_sites_and_the_exports(has_cpu, within_the_room, store):
    pytest.importorskip("xarray")
    with within_the_room(has_cpu):
        sample(store=store, collect_fields={"z.mu": "recompute"})
        run = open_run(store, model=model, model_args=(X, Y))
        mean = run.get_samples()["mu"].mean(0)
        frame = run.summary_frame("mu")
        likelihood = run.to_datatree(log_likelihood=True).log_likelihood["y"].values
    mu = np.asarray(run.get_samples()["slope"])[:, None] * X
    np.testing.assert_allclose([mean, frame["mean"]], [mu.mean(0)] * 2, 1e-3, 1e-6)
    np.testing.assert_allclose(likelihood[0], dist.Normal(mu).log_prob(Y), 1e-4)


@pytest.mark.full
def test_so_do_a_fit_on_minibatches_and_its_draws(has_cpu, within_the_room, store, monkeypatch):
    monkeypatch.setattr(sample_posterior, "_ONE_BATCH_BYTES", ROOM // 4)
    rows = {"x": np.tile(X, 375), "y": np.tile(Y + 2 * X, 375)}
    with within_the_room(has_cpu):
        svi = LowMemSVI(model, AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO())
        svi.fit(KEY, 400, batches=rows, batch_size=2000, store=store, progress_bar=False)
        params = open_run(store).get_params()
        drawn = svi.guide.sample_posterior(KEY, params, sample_shape=(DRAWS,))
        predictive = BatchedPredictive(model, guide=svi.guide, params=params, num_samples=DRAWS)
        means = drawn["mu"].mean(0), predictive(KEY)["mu"].mean(0)
    assert rows["x"].nbytes + rows["y"].nbytes == drawn["mu"].nbytes == 10 * ROOM
    assert params["slope_auto_loc"] == pytest.approx(2.05, abs=0.1)
    np.testing.assert_allclose(means[1], params["slope_auto_loc"] * X, 0.01, 1e-4)


def by_rows(x, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(slope * x), obs=y)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_ACCELERATOR_SLAB_BYTES", ROOM // 8)
    monkeypatch.setattr(transform, "_ACCELERATOR_BYTES", ROOM // 64)
    for name, column in {"x": X, "y": Y}.items():
        np.save(tmp_path / name, np.tile(column, 375))
    return tuple(np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xy")


def chunked_kernel():
    model = chunked(by_rows, rows=("x", "y"))
    return HMC(model, step_size=1e-4, num_steps=1, trajectory_length=None, adapt_step_size=False)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::numpyro_lowmem.LowMemWarning")  # of float32's energy
@pytest.mark.parametrize("form", [np.array, np.asarray], ids=["in memory", "in files"])
def test_a_chunked_models_rows_come_a_slab_at_a_time(form, files, within_the_room, store):
    data, short = tuple(map(form, files)), {"num_warmup": 0, "num_samples": 3}
    with within_the_room():
        draws = sample(chunked_kernel(), data, store=store, **short).get_samples()
    whole = HMC(by_rows, step_size=1e-4, num_steps=1, trajectory_length=None, adapt_step_size=False)
    expected = sample(whole, tuple(map(np.array, files)), **short).get_samples()
    np.testing.assert_allclose(draws["slope"], expected["slope"], 1e-3)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::numpyro_lowmem.LowMemWarning")  # of Pareto k
def test_its_loo_takes_tiles_of_rows_that_suit_the_device(files, within_the_room):
    data, draws = tuple(column[:60_000] for column in files), {"slope": SLOPES[:, :30]}
    with within_the_room():
        ours = lowmem.loo(chunked(by_rows, rows=("x", "y")), draws, model_args=data)
    whole = lowmem.loo(by_rows, draws, model_args=tuple(map(np.array, data)))
    assert ours.elpd == pytest.approx(whole.elpd, rel=1e-6)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::numpyro_lowmem.LowMemWarning")
def test_without_a_cpu_backend_rows_in_memory_are_copied_and_files_are_refused(files):
    short = {"num_warmup": 0, "num_samples": 1}
    with standing_in(has_cpu=False):
        assert not any(streaming.streamed([np.array(column) for column in files]))
        with pytest.raises(RuntimeError, match='CPU backend.*"cuda,cpu"'):
            sample(chunked_kernel(), files, **short)
