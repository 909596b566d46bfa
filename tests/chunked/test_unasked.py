"""A step that does not fit is chunked with no edit, and so is any that `LowRankNUTS` gains by."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import infer
from numpyro.infer import HMC, MCMC, SVI, Predictive, Trace_ELBO, autoguide

import numpyro_lowmem as lm
from numpyro_lowmem._job import job
from numpyro_lowmem._runtime import budget
from numpyro_lowmem._runtime.options import MiB
from numpyro_lowmem._tiling import chunk_loop
from tests.chunked.checks import assert_close
from tests.support import KEY, assert_same_run, stop_after

ROWS, KNOTS = 8000, 2000
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(2, ROWS)).astype("f4")
DRAWS = {"slope": rng.normal(0, 0.01, (2, 25)).astype("f4")}
FLAT = {"slope": DRAWS["slope"][0, :3]}
LINE = "does not fit, so it takes them in chunks"


def mean_of(slope, x):
    """Its temporaries take 61 MiB each."""
    return jnp.sin((slope * x)[:, None] + jnp.linspace(0, 1, KNOTS)).cumsum(1).mean(1) / KNOTS


def wide(x, y=None):
    mean = numpyro.deterministic("mean", mean_of(numpyro.sample("slope", dist.Normal()), x))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(mean, 10), obs=y)


@pytest.fixture
def little_memory(monkeypatch):
    usual = budget.available_memory
    for name, module in list(sys.modules.items()):
        if name.startswith("numpyro_lowmem") and vars(module).get("available_memory") is usual:
            monkeypatch.setattr(module, "available_memory", lambda: 50 * MiB)


@pytest.fixture
def passes(monkeypatch):
    """The rows and the size of each pass that is traced."""
    seen, usual = [], chunk_loop.run_pass

    def noted(own, rows, size, whole):
        seen.append((rows.count, size))
        return usual(own, rows, size, whole)

    monkeypatch.setattr(chunk_loop, "run_pass", noted)
    return seen


def sample(cls, model=wide, data=(X, Y), init_params=None, **settings):
    given = {"potential_fn": model} if init_params is not None else {"model": model}
    kernel = HMC(**given, step_size=0.1, num_steps=2, trajectory_length=None)
    mcmc = cls(kernel, num_warmup=0, num_samples=4, progress_bar=False, **settings)
    mcmc.run(KEY, *data, init_params=init_params)
    return mcmc


def fit(cls, guide=autoguide.AutoDiagonalNormal):
    svi = cls(wide, own := guide(wide), numpyro.optim.Adam(0.1), Trace_ELBO())
    result = svi.run(KEY, 3, X, Y, progress_bar=False)
    assert svi.model is wide
    return result.losses / ROWS, own.median(result.params), svi.evaluate(result.state, X, Y) / ROWS


def potential(slope):
    return jnp.square(Y - mean_of(slope, X)).sum() / 200


CALLS = {
    "MCMC": lambda ours: sample(lm.LowMemMCMC if ours else MCMC).get_samples(),
    "a potential": lambda ours: sample(
        lm.LowMemMCMC if ours else MCMC, potential, (), 0.3
    ).get_samples(),
    "SVI": lambda ours: fit(lm.LowMemSVI if ours else SVI),
    "prediction": lambda ours: (lm.BatchedPredictive if ours else Predictive)(wide, FLAT)(KEY, X),
    "log_likelihood": lambda ours: (lm if ours else infer).log_likelihood(wide, FLAT, X, Y),
    "a lone draw": lambda ours: (lm if ours else infer).log_likelihood(
        wide, {"slope": FLAT["slope"][:1]}, X, Y
    ),
}


@pytest.mark.full_but("log_likelihood")
@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_does_not_fit_gives_stocks_results_in_chunks(name, little_memory, capsys):
    assert_close(CALLS[name](True), CALLS[name](False), 2e-4)
    assert capsys.readouterr().err.count(LINE) == 1


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_so_does_loo(request, capsys):
    whole = lm.loo(wide, DRAWS, model_args=(X, Y), reff=1.0)
    assert LINE not in capsys.readouterr().err
    request.getfixturevalue("little_memory")
    assert_close(lm.loo(wide, DRAWS, model_args=(X, Y), reff=1.0).elpd_i, whole.elpd_i, 1e-5)
    assert LINE in capsys.readouterr().err


@pytest.mark.full
def test_a_forecast_is_of_the_chunks_and_says_so(little_memory):
    found = lm.LowMemMCMC(HMC(wide), num_warmup=1, num_samples=1).forecast(X, Y)
    assert found.step_bytes < 10 * MiB and "takes them in chunks" in str(found)


@pytest.mark.full
def test_a_resumed_run_keeps_the_choice_where_it_would_now_fit(store, monkeypatch, request, passes):
    request.getfixturevalue("little_memory")
    whole = sample(lm.LowMemMCMC, block_size=2)
    sample(lm.LowMemMCMC, store=store, block_size=2, callback=stop_after(1))
    monkeypatch.undo()
    resumed = sample(lm.LowMemMCMC, store=store, block_size=2, if_exists="resume")
    assert_same_run(resumed, whole)
    opened = lm.open_run(store, model=wide, model_args=(X, Y))
    assert opened._posterior.info["chunk_sizes"] == {str(ROWS): 64}


@pytest.mark.full
def test_the_choice_and_the_size_suit_the_workers_device(store, monkeypatch, capsys):
    monkeypatch.setattr(job, "_FITS_ANY_WORKER", 0)
    monkeypatch.setattr(job, "free_bytes", lambda device: 50 * MiB)
    monkeypatch.setattr(job, "is_accelerator", lambda device: True)
    with ThreadPoolExecutor(1) as pool:
        sample(lm.LowMemMCMC, store=store, executor=pool)
    assert LINE in capsys.readouterr().err
    assert lm.open_run(store)._posterior.info["chunk_sizes"] == {str(ROWS): 8192}


def answers(rows=20_000):
    frame = pd.DataFrame({"state": rng.integers(5, size=rows), "yes": rng.integers(2, size=rows)})
    return frame.astype({"state": "category"})


def survey(frame):
    effect = numpyro.sample("effect", dist.Normal().expand([5]).to_event())
    logits = effect[frame.state.cat.codes.values]
    numpyro.sample("yes", dist.Bernoulli(logits=logits), obs=frame.yes.values)


@pytest.mark.full
@pytest.mark.parametrize("cls", [lm.LowMemMCMC, MCMC])
def test_low_rank_nuts_computes_repeated_rows_once(cls, passes, capsys):
    mcmc = cls(lm.LowRankNUTS(survey), num_warmup=150, num_samples=300, progress_bar=False)
    mcmc.run(KEY, frame := answers())
    assert 10 in dict(passes) and LINE not in capsys.readouterr().err
    shares = frame.groupby("state", observed=True).yes.mean().values
    drawn = jax.nn.sigmoid(mcmc.get_samples()["effect"])
    np.testing.assert_allclose(drawn.mean(0), shares, atol=0.002)
    np.testing.assert_allclose(drawn.std(0), 0.5 / np.sqrt(4000), rtol=0.2)


@pytest.mark.full
@pytest.mark.parametrize("rows", [100, ROWS])
def test_low_rank_nuts_takes_chunks_where_the_temporaries_are_large(rows, passes):
    kernel = lm.LowRankNUTS(wide, max_tree_depth=1)
    lm.LowMemMCMC(kernel, num_warmup=0, num_samples=1, progress_bar=False).run(
        KEY, X[:rows], Y[:rows]
    )
    assert set(passes) == ({(ROWS, 64)} if rows == ROWS else set())


def line(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x, 10), obs=y)


@pytest.mark.full
def test_the_columns_of_open_rows_need_no_edit(tmp_path):
    pd.DataFrame({"x": X, "y": Y}).to_parquet(path := tmp_path / "rows.parquet", row_group_size=999)

    def everything(x, y):
        mcmc = sample(lm.LowMemMCMC, line, (x, y))
        svi = lm.LowMemSVI(line, autoguide.AutoNormal(line), numpyro.optim.Adam(0.1), Trace_ELBO())
        state = svi.run(KEY, 2, x, y=y, progress_bar=False).state
        laplace = autoguide.AutoLaplaceApproximation(line)
        params = (
            lm.LowMemSVI(line, laplace, numpyro.optim.Adam(0.1), Trace_ELBO())
            .run(KEY, 1, x, y)
            .params
        )
        assert mcmc.sampler.model is line
        return (
            laplace.sample_posterior(KEY, params),
            *(mcmc.get_samples(), svi.update(state, x, y)[1] / ROWS),
            *(lm.BatchedPredictive(line, FLAT)(KEY, x=x), lm.log_likelihood(line, FLAT, x, y)),
        )

    assert_close(everything(**lm.open_rows(path)), everything(X, Y), 2e-4)
    with pytest.raises(TypeError, match="'x' stays in its file.*chunked"):
        sample(MCMC, line, lm.open_rows(path).values())


@pytest.mark.full
def test_a_memory_map_stays_numpy_unless_only_tracing_it_would_fit(tmp_path, little_memory, store):
    np.save(tmp_path / "x.npy", X)
    in_numpy = sample(
        lm.LowMemMCMC, lambda x: wide(np.abs(x), Y), [np.load(tmp_path / "x.npy", "r")]
    )
    assert_close(in_numpy.get_samples(), sample(MCMC, wide, (np.abs(X), Y)).get_samples(), 2e-4)
    assert_close(in_numpy.to_datatree().observed_data["y"].values, Y)

    doubles = np.memmap(tmp_path / "doubles", np.float64, "w+", shape=20_000_000)  # a sparse file
    sample(lm.LowMemMCMC, lambda x: line(jnp.mean(x), 0.0), [doubles], store=store)
    assert lm.open_run(store)._posterior.info["traces_files"]


@pytest.mark.full
def test_low_rank_nuts_leaves_whole_what_chunks_cannot_spare(passes):
    def model(x):
        scores = (numpyro.sample("slope", dist.Normal()) * x)[:, None] + jnp.arange(KNOTS) / KNOTS
        numpyro.factor("series", -jnp.square(jnp.sin(scores).cumsum(0)).mean())

    mcmc = lm.LowMemMCMC(lm.LowRankNUTS(model, max_tree_depth=1), num_warmup=0, num_samples=1)
    mcmc.run(KEY, X)
    assert not mcmc._chunked_as
