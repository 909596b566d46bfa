"""Runs that are selected, joined, mapped and saved."""

import csv
import gc
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpyro.infer import BarkerMH, Predictive

import numpyro_lowmem as lowmem
from numpyro_lowmem import BatchedPredictive, LowMemMCMC, SampleCollector, concat, open_run
from numpyro_lowmem._cli import main
from numpyro_lowmem._map.mapper import Mapper
from numpyro_lowmem._store.reader import DiskSource
from tests.support import (
    KEY,
    X,
    Y,
    assert_identical,
    assert_same_run,
    regression,
    snapshot,
    stop_after,
    walk,
    walk_start,
)


def values(seed, chains=3, draws=40):
    rng = np.random.default_rng(seed)
    return {
        "beta_0": rng.normal(size=(chains, draws, 5)).astype("f4"),
        "beta_1": rng.normal(100, 1, (chains, draws)).astype("f4"),
        "flag": rng.random((chains, draws, 2)) < 0.5,
    }


def collected(path, sites, **settings):
    chains, draws = next(iter(sites.values())).shape[:2]
    with SampleCollector(
        draws, num_chains=chains, store=path, block_size=7, **settings
    ) as collector:
        for chain in range(chains):
            collector.append({name: x[chain] for name, x in sites.items()}, chain)
    return open_run(path)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [collected(tmp_path_factory.mktemp("runs") / "run.zarr", values(n)) for n in range(2)]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """It recomputes "mu"."""
    settings = {"num_warmup": 5, "num_samples": 6, "num_chains": 3}
    store = tmp_path_factory.mktemp("fit") / "run.zarr"
    mcmc = LowMemMCMC(
        BarkerMH(regression), store=store, collect_fields={"z.mu": "recompute"}, **settings
    )
    mcmc.run(KEY, X, Y)
    return mcmc


def test_selections_and_joins_read_nothing_and_are_numpys(runs, monkeypatch):
    rng = np.random.default_rng(0)
    picks = [None, slice(1, None), slice(None, None, -2), -1, [2, 0], np.array([1])]
    for _ in range(20):
        axis, (chains, draws) = rng.integers(2), (picks[n] for n in rng.integers(6, size=2))
        with monkeypatch.context() as patch:
            patch.setattr(DiskSource, "read", None)
            parts = [run.select("beta_*", draws=slice(3, None, 2)) for run in runs]
        run = concat(parts, ("chain", "draw")[axis]).select(chains=chains, draws=draws)
        expected = {}
        for name in ("beta_0", "beta_1"):
            x = np.concatenate([values(n)[name][:, 3::2] for n in range(2)], axis)
            for at, pick in enumerate((chains, draws)):
                x = x.take(np.atleast_1d(np.arange(x.shape[at])[() if pick is None else pick]), at)
            expected[name] = x
        assert_identical(pickle.loads(pickle.dumps(run)).get_samples(True), expected)
        assert run.complete and run.num_draws == (x.shape[1],) * len(x) and run.path is None
        np.testing.assert_allclose(run.get_samples(lazy=True)["beta_1"].mean(), x.mean(), 1e-6)
    assert list(runs[0].select("~beta_0").get_samples()) == ["beta_1", "flag"]


@pytest.mark.parametrize(
    "error, words, call",
    [
        (ValueError, "selects no draw", lambda a, b: a.select(draws=slice(40, None))),
        (ValueError, "selects no chain", lambda a, b: a.select(chains=[])),
        (ValueError, "selects no site", lambda a, b: a.select([])),
        (ValueError, "'beta0' in sites.*'beta_0'", lambda a, b: a.select("beta0")),
        (ValueError, "a chain twice", lambda a, b: a.select(chains=[2, -1])),
        (IndexError, "run's 3 chains", lambda a, b: a.select(chains=3)),
        (TypeError, "draws must be an index", lambda a, b: a.select(draws=0.5)),
        (TypeError, "a list of runs", lambda a, b: concat(a, b)),
        (ValueError, '"chain" or "draw"', lambda a, b: concat([a, b], "chains")),
        (ValueError, "'flag' is bool.* absent in run 1", lambda a, b: concat([a, b.select("b*")])),
        (ValueError, r"draws=slice\(9\)", lambda a, b: concat([a, b.select(draws=slice(9))])),
        (ValueError, "Chain 0 of run 1 .* chain 2", lambda a, b: concat([a, a.select(chains=2)])),
        (ValueError, "same key", lambda a, b: concat([a, b, a], "draw")),
        (TypeError, "must return a dict", lambda a, b: a.map(lambda z: z["beta_1"])),
        (TypeError, "jax.numpy", lambda a, b: a.map(lambda z: {"y": np.exp(z["beta_1"])})),
        (FileExistsError, "exists already", lambda a, b: a.save(b.path)),
        (ValueError, "read from", lambda a, b: concat([a, b]).save(b.path, "overwrite")),
        (ValueError, "read from", lambda a, b: a.map(dict, store=a.path, if_exists="overwrite")),
    ],
)
def test_a_slip_is_refused_with_its_cause(error, words, call, runs):
    with pytest.raises(error, match=words):
        call(*runs)
    assert_identical([run.refresh().get_samples(True) for run in runs], [values(0), values(1)])


def test_segments_join_by_draw_and_a_store_opens_at_the_latest(store, capsys):
    mcmc = walk(store=store)
    first = mcmc.to_run()
    assert "segment " not in repr(open_run(store)) + capsys.readouterr().err
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(mcmc.last_state.rng_key)
    assert "segment 0 of 0 to 1" in repr(open_run(store, 0))
    latest = open_run(store)
    assert not capsys.readouterr().err and repr(latest) == repr(mcmc.to_run())
    assert_same_run(latest, mcmc)
    assert_same_run(latest.segments[0], first)
    assert_same_run(concat(latest.segments, "draw"), walk(num_samples=80))
    with pytest.raises(ValueError, match="no segment 2"):
        open_run(store, 2)
    with pytest.raises(ValueError, match="same key"):
        concat([first, walk()])
    with pytest.raises(lowmem.ResumeError, match="another key.*concat"):
        walk(store=store, num_chains=3, if_exists="resume")


@pytest.mark.full
def test_a_run_follows_its_store_unless_a_segment_was_chosen(store, capsys):
    prior = BatchedPredictive(regression, num_samples=4, store=store)(KEY, X, None)
    mcmc = walk(store=store, block_size=10, callback=stop_after(2))
    first = mcmc.get_samples()
    following = open_run(store)
    chosen = [open_run(store, 0), open_run(store, -1), mcmc.to_run(), following.segments[0]]
    mcmc.run(jax.random.key(1), init_params=walk_start())
    assert_same_run(following.refresh(), mcmc)
    for run in chosen:
        assert_identical(run.refresh().get_samples(), first)
    assert_identical(following.groups["prior_predictive"].get_samples(), prior)
    assert "prior_predictive" in mcmc.to_datatree().children
    assert main(["info", str(store)]) == 0 and f"{store}: complete" in capsys.readouterr().out
    copied = {"beta": np.ones((2, 2), "f4"), "sigma": np.ones(2, "f4")}
    with pytest.raises(ValueError, match="holds several runs"):
        BatchedPredictive(regression, copied, store=store)(KEY, X, None)
    # Earlier draws never stand in for those that are still to come.
    mcmc.warmup(jax.random.key(2), init_params=walk_start())
    for run in (following.refresh(), open_run(store)):
        assert run.num_draws == (0, 0) and not run.complete and "segment 2" in repr(run)
    with pytest.raises(ValueError, match="no draws yet.*segment="):
        run.save(store.with_name("copy.zarr"))


@pytest.mark.full
def test_parts_of_a_chain_join_unless_they_overlap(tmp_path):
    rng = np.random.default_rng(0)
    run = collected(tmp_path / "run.zarr", {"x": rng.normal(size=(1, 140)).astype("f4")})
    parts = [run.select(draws=x) for x in (slice(70), slice(70, None), slice(1, None, 2))]
    assert concat(parts[:2]).num_draws == (70, 70)
    with pytest.raises(ValueError, match="Runs 0 and 1 have 35 draws in common"):
        concat(parts[::2])
    for spacing in (1, 0.1, 0.03, 0.01, 0.003):  # values that repeat by chance
        coarse = (rng.normal(size=(2, 1, 140)) / spacing).round().astype("f4")
        both = [collected(tmp_path / f"{spacing}-{n}", {"x": x}) for n, x in enumerate(coarse)]
        assert concat(both).num_chains == 2


def test_moments_follow_chains_joins_and_copies_and_never_a_part_of_the_draws(tmp_path, capsys):
    rules = {"beta_1": "moments", "beta_0": "float16"}
    runs = [collected(tmp_path / f"{n}.zarr", values(n), collect_fields=rules) for n in range(2)]
    for axis, dim in enumerate(("chain", "draw")):
        run = concat(runs, dim).select(chains=[-1, 0])
        run.save(tmp_path / dim)
        x = np.concatenate([values(n)["beta_1"] for n in range(2)], axis)[[-1, 0]].astype("f8")
        for found in (run, open_run(tmp_path / dim), run.select("beta_1")):
            moments = found.get_moments(True)["beta_1"]
            np.testing.assert_allclose([moments.mean, moments.var], [x.mean(1), x.var(1)], 1e-9)
        assert_identical(open_run(tmp_path / dim).get_samples(), run.get_samples())
    assert not runs[0].select(draws=slice(10)).get_moments()
    assert "'beta_1' is kept only as moments" in capsys.readouterr().err
    with pytest.raises(ValueError, match="only as moments"):
        runs[0].select("beta_1", draws=slice(10))


@pytest.mark.full
def test_a_selection_predicts_and_knows_what_it_lacks(fitted):
    run = fitted.to_run()
    few = run.select(draws=slice(None, None, 3))
    draws = {n: x[:, ::3].reshape(6, *x.shape[2:]) for n, x in fitted.to_numpy(True).items()}
    assert_identical(few.get_samples(), draws)
    assert_identical(run.select("mu", draws=slice(None, None, 3)).to_numpy(), {"mu": draws["mu"]})
    assert_identical(
        BatchedPredictive(regression, few)(KEY, X, None),
        Predictive(regression, draws)(KEY, X, None),
    )
    with pytest.raises(ValueError, match="'sigma' was left out by select"):
        BatchedPredictive(regression, run.select("beta"))(KEY, X, None)
    with pytest.raises(ValueError, match="'sigma' was not returned by the function given to map"):
        BatchedPredictive(regression, run.map(lambda z: {"beta": z["beta"]}))(KEY, X, None)
    with pytest.raises(ValueError, match="'mu' is recomputed.*needs 'sigma'"):
        open_run(fitted.path).select("~sigma")


def test_a_copy_knows_its_model_and_is_never_resumed(fitted, tmp_path):
    thin = {"draws": slice(None, None, 2)}
    open_run(fitted.path).select(**thin).save(copy := tmp_path / "copy.zarr")
    expected = fitted.to_run().select(**thin)
    assert_same_run(open_run(copy, model=regression, model_args=(X, Y)), expected)
    with pytest.raises(ValueError, match="not the model and data"):
        open_run(copy, model=regression, model_args=(X, -Y))
    with pytest.raises(lowmem.ResumeError, match="not made by LowMemMCMC"):
        settings = {"num_warmup": 5, "num_samples": 3, "num_chains": 3, "if_exists": "resume"}
        LowMemMCMC(BarkerMH(regression), store=copy, **settings).run(KEY, X, Y)
    expected.save(copy, if_exists="overwrite")
    assert_same_run(open_run(copy), expected)
    assert main(["info", "--verify", str(copy)]) == 0


@pytest.mark.full
def test_a_copy_of_draws_in_memory_knows_its_data(fitted, store):
    other = LowMemMCMC(BarkerMH(regression), num_warmup=5, num_samples=6)
    other.run(jax.random.key(1), X, -Y)
    other.to_run().save(store)
    with pytest.raises(ValueError, match="different data"):
        concat([fitted, open_run(store)])


def test_netcdf_has_the_tree(fitted, runs, tmp_path):
    for run, observed in ((fitted.to_run(), True), (concat(runs), None)):
        run.save(path := tmp_path / "run.nc", if_exists="overwrite", observed=observed)
        with xarray.open_datatree(path, engine="h5netcdf") as tree:
            xarray.testing.assert_identical(tree.load(), run.to_datatree().load())
    assert tree.posterior["flag"].dtype == bool
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite"):
        runs[0].save(path)
    with pytest.raises(ValueError, match="'mu' is recomputed"):
        open_run(fitted.path).save(path, "overwrite")
    assert snapshot(tmp_path) == before


def test_a_map_is_stored_and_resumes_only_as_itself(runs, store, monkeypatch):
    def ratio(draw, power=2):
        return {"ratio": draw["beta_0"] ** power / draw["beta_1"], "any": draw["flag"].any()}

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return call(*arguments)

    calls, call, run = [], Mapper.call, runs[0]
    expected = jax.vmap(jax.vmap(ratio))(values(0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Mapper, "call", interrupted)
        run.map(ratio, store=store)
    assert 0 < sum(open_run(store).num_draws) < 120
    for other, function in ((runs[1], ratio), (run, lambda draw: ratio(draw, 3))):
        with pytest.raises(lowmem.ResumeError):
            other.map(function, store=store, if_exists="resume")
    mapped = run.map(ratio, store=store, if_exists="resume")
    assert mapped.path == store and mapped.complete
    np.testing.assert_allclose(mapped.get_samples(True)["ratio"], expected["ratio"], 1e-6)
    summed = run.map(ratio, collect_fields={"any": "moments"})
    assert summed.get_moments()["any"].mean == pytest.approx(expected["any"].mean())
    for use in (lambda: summed.summary_frame("any"), lambda: summed.map(lambda d: {"x": d["any"]})):
        with pytest.raises(ValueError, match="'any' is kept only as moments"):
            use()


def test_a_map_narrows_no_draw(store):
    wide = {"x": 1 + np.arange(8).reshape(1, 8) * 1e-12}
    mapped = collected(store, wide).map(lambda draw: {"x": jnp.abs(draw["x"])})
    assert_identical(mapped.to_numpy(True), wide)


@pytest.mark.full
def test_a_run_keeps_its_temporary_store():
    run = walk(size=2000, memory_budget="200kB").to_run().select(chains=1)
    gc.collect()
    assert_identical(run.to_numpy()["a"], walk(size=2000).to_numpy(True)["a"][1])


def test_the_frame_and_the_csv_have_summarys_numbers_and_text_stays_text(store, capsys):
    sites = {
        "=cmd()": values(0)["beta_1"],
        'a,"b"': values(0)["flag"],
        "other": values(0)["beta_0"],
    }
    run, asked = collected(store, sites), ["=*", 'a,"b"']
    frame, table = run.summary_frame(asked), lowmem.summary(run, sites=asked)
    assert list(frame.index) == ["=cmd()", 'a,"b"[0]', 'a,"b"[1]'] and len(table) == 2
    stocks = frame.rename(columns={"hpdi_low": "5.0%", "hpdi_high": "95.0%"})
    assert not [heading for heading in frame if "%" in heading]
    for heading, column in stocks.items():
        np.testing.assert_array_equal(column, np.hstack([own[heading] for own in table.values()]))
    assert main(["summary", str(store), "--csv", "--sites", *asked]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header[1:] == list(frame) and [row[0] for row in rows] == ["'=cmd()", *frame.index[1:]]
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), frame, 1e-6)
    run.print_summary(sites="oth*")
    assert "other[4]" in (printed := capsys.readouterr().out) and "cmd" not in printed
    assert main(["summary", str(store), "--sites", "others"]) == 1


def test_a_column_that_is_named_as_a_percentile_is_one(store, capsys):
    sites = {name: np.exp(x) if name == "beta_0" else x for name, x in values(0).items()}
    sites["beta_0"][1, 3, 2] = np.nan
    run, asked = collected(store, sites, memory_budget="1MB"), [0, 0.001, 0.025, 0.5, 0.95, 1]
    headings = ["0.0%", "0.1%", "2.5%", "50.0%", "95.0%", "100.0%"]
    draws = np.hstack([x.reshape(120, -1) for x in sites.values()]).astype(float)
    with lowmem.options(memory_budget="20kB"):
        frame = run.summary_frame(quantiles=asked)
    assert list(frame) == [
        "mean",
        "std",
        "median",
        "hpdi_low",
        "hpdi_high",
        *headings,
        "n_eff",
        "r_hat",
    ]
    np.testing.assert_allclose(frame[headings].T, np.quantile(draws, asked, axis=0), 1e-6)
    assert frame.loc["beta_0[0]", "hpdi_high"] == lowmem.hpdi(draws[:, 0])[1]
    assert "5.0%" in run.summary_frame(quantiles=np.float32(0.05))

    command = ["summary", str(store), "--quantiles", *map(str, asked)]
    assert main([*command, "--csv"]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header[1:] == list(frame)
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), frame, 1e-6)
    assert main(command) == 0 and capsys.readouterr().out.split()[:13] == list(frame)
    for slip in ([5, 95], [np.nan], "0.5", [[0.5]], True):
        with pytest.raises(ValueError, match="quantiles must be numbers from 0 to 1"):
            run.summary_frame(quantiles=slip)


def test_each_row_of_a_large_frame_has_its_own_label(store):
    means = np.arange(130 * 131, dtype="f4").reshape(130, 131)
    sites = {"a": np.ones((1, 4), "f4"), "b": means + np.zeros((1, 4, 1, 1), "f4")}
    found = collected(store, sites).summary_frame()["mean"]
    expected = [(f"b[{i},{j}]", mean) for (i, j), mean in np.ndenumerate(means)]
    assert list(found.items()) == [("a", 1), *expected]


@pytest.mark.full
def test_a_prior_check_a_fit_and_a_posterior_check_share_a_store(store):
    for if_exists in ("error", "resume"):
        where = {"store": store, "if_exists": if_exists}
        prior = BatchedPredictive(regression, num_samples=4, **where)(KEY, X, None)
        mcmc = LowMemMCMC(BarkerMH(regression), num_warmup=5, num_samples=6, **where)
        mcmc.run(KEY, X, Y)
        BatchedPredictive(regression, mcmc, **where)(KEY, X, None)
    open_run(store).save(copy := store.with_name("copy.zarr"))
    for run in (open_run(store), open_run(copy)):
        assert_same_run(run, mcmc)
        assert_identical(run.groups["prior_predictive"].get_samples(), prior)
        assert {"posterior", "posterior_predictive"} < set(run.to_datatree().children)
