"""`fit`: minibatches, their scaling, the best params, early stopping and resume."""

import itertools
import os
import sys
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
import tensorstore as ts
from flax import linen
from numpyro.contrib.module import flax_module
from numpyro.infer import Trace_ELBO, autoguide

from numpyro_lowmem import LowMemSVI, LowMemWarning, ResumeError, open_run
from numpyro_lowmem._minibatch import loader
from numpyro_lowmem._minibatch.loader import make_loader, permute
from tests.processes import Child
from tests.support import KEY, assert_identical, snapshot

ROWS = 1000
Y = np.random.default_rng(0).normal(3, 1, ROWS).astype(np.float32)


def plain(y):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    for name in "abcd":  # more terms, whose order of addition would show in the last bits
        numpyro.sample(name, dist.Normal(mean, 10 + ord(name) / 7), obs=0.0)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mean), obs=y)


def make(model=plain, guide=None, step_size=0.05):
    guide = guide or autoguide.AutoNormal(model)
    return LowMemSVI(model, guide, optax.adam(step_size), Trace_ELBO())


@pytest.mark.parametrize("total", [1, 2, 3, 64, 65, 1000, 4097])
def test_the_shuffle_is_a_permutation_that_depends_on_its_seed(total):
    orders = [permute(np.arange(total), total, [seed]) for seed in range(2)]
    assert all(sorted(order) == list(range(total)) for order in orders)
    if total >= 1000:
        assert np.abs(np.corrcoef([*orders, np.arange(total)])[np.triu_indices(3, 1)]).max() < 0.1


def test_every_kind_of_array_gives_each_row_once_an_epoch(tmp_path):
    np.save(tmp_path / "rows.npy", rows := np.arange(50))
    columns = {"plain": rows, "mapped": np.load(tmp_path / "rows.npy", mmap_mode="r")}
    columns["stored"] = ts.array(np.arange(-5, 50))[5:]
    stack, count = make_loader(columns, 15, None, np.array([1, 2])).stack(0, 10, 12)
    assert count == 10 and np.bincount(stack["plain"][:10].ravel()).tolist() == [3] * 50
    assert_identical([stack["mapped"], stack["stored"]], [stack["plain"]] * 2)


def test_an_iterable_is_cut_to_one_shape_and_started_again():
    batches = make_loader([np.arange(4), np.arange(4, 7)], None, 7, np.zeros(2))
    assert batches.catch_up(1, None)
    ((stack,), count) = batches.stack(1, 3, 3)
    assert count == 3 and stack.ravel().tolist() == [4, 5, 6, 0, 1, 2, 3, 4, 5, 6, 0, 1]


def subsampled(y):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.plate("rows", ROWS, subsample_size=100):
        numpyro.sample("y", dist.Normal(mean), obs=y)


def weighted(y, w):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.plate("rows", len(y)), numpyro.handlers.scale(scale=w):
        numpyro.sample("y", dist.Normal(mean), obs=y)


def weighted_in_a_subsampled_plate(y, w):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.plate("rows", ROWS, subsample_size=len(y)), numpyro.handlers.scale(scale=w):
        numpyro.sample("y", dist.Normal(mean), obs=y)


def by_scaled_factor(y):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    numpyro.factor("likelihood", ROWS * dist.Normal(mean).log_prob(y).mean())


def indexed(y):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.plate("rows", ROWS, subsample_size=100) as rows:
        numpyro.sample("y", dist.Normal(mean), obs=y[rows])


FRAME = {"batches": pd.DataFrame({"y": Y, "w": np.ones(ROWS)}), "batch_size": 100}


def by_factor(y):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    numpyro.factor("likelihood", dist.Normal(mean).log_prob(y).sum())


@pytest.mark.full_but("weighted-settings5")
@pytest.mark.parametrize(
    "model, settings",
    [
        (plain, {"batches": {"y": Y}, "batch_size": 100}),
        (plain, {"batches": np.array_split(Y, 7), "num_rows": ROWS}),
        (subsampled, {"batches": (Y,), "batch_size": 100}),
        (by_factor, {"batches": Y.astype(">f4"), "batch_size": 100}),
        (by_scaled_factor, {"batches": Y, "batch_size": 100}),
        (weighted, FRAME),
        (weighted_in_a_subsampled_plate, FRAME),
        (lambda y, w: weighted(y, w * ROWS / len(y)), FRAME),
    ],
)
def test_minibatches_give_the_full_datas_posterior_and_compile_once(model, settings, compilations):
    params = (
        make(model, step_size=optax.cosine_decay_schedule(0.05, 4000))
        .fit(KEY, 4000, **settings)
        .params
    )
    assert params["mean_auto_loc"] == pytest.approx(Y.mean(), abs=0.01)
    assert params["mean_auto_scale"] == pytest.approx(ROWS**-0.5, rel=0.15)
    assert sum("svi_steps" in name for name in compilations) == 1


def local(y):
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal())), obs=y)


@pytest.mark.full
def test_an_amortised_guide_may_have_a_latent_per_row_and_is_scaled_with_the_model():
    def guide(y):
        with numpyro.plate("rows", len(y)):
            numpyro.sample("z", dist.Normal(numpyro.param("w", 0.0) * y, 0.5**0.5))

    result = make(local, guide, 0.01).fit(KEY, 1000, batches=Y, batch_size=100)
    assert result.params["w"] == pytest.approx(0.5, abs=0.03)
    evidence = dist.Normal(0, 2**0.5).log_prob(Y).sum()
    assert result.losses[-500:].mean() == pytest.approx(-float(evidence), rel=0.01)


@pytest.mark.full
@pytest.mark.parametrize(
    "model, settings, text",
    [
        (local, {"batches": Y, "batch_size": 10}, "one element for each row.*amortised"),
        (subsampled, {"batches": Y[:500], "batch_size": 100}, "scales 'y' by 10, but.*need 5"),
        (plain, {"batches": iter([Y])}, "Pass num_rows="),
        (plain, {"batches": Y}, "Give a batch_size"),
        (plain, {"batches": Y, "batch_size": 2000}, "at most 1,000"),
        (plain, {"batches": {"y": Y, "x": Y[:5]}, "batch_size": 2}, "same length"),
        (indexed, {"batches": Y, "batch_size": 100}, "already chosen the rows"),
        (
            lambda t: plain(t - 1.7e9),
            {"batches": {"t": 1.7e9 + Y.astype(float)}, "batch_size": 9},
            "Rounding.*column 't'",
        ),
        (lambda y: plain(y + int(y.max())), {"batches": Y, "batch_size": 9}, "in model_kwargs"),
        (plain, {"batches": np.ma.masked_less(Y, 3), "batch_size": 9}, "is masked"),
        (plain, {"batches": []}, "is empty"),
        (plain, {"batch_size": 5}, "need the data in batches"),
        (plain, {"batches": 2**40 + np.arange(9), "batch_size": 3}, "do not fit int32"),
        (lambda y: plain(Y), {"batches": Y, "batch_size": 10}, "No observed site depends"),
    ],
)
def test_a_mistake_with_batches_is_named(model, settings, text):
    with pytest.raises(ValueError, match=text):
        make(model).fit(KEY, 5, **settings)


class Loader:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(np.split(Y, 10))


@pytest.mark.parametrize("num_rows", [200, 2000])
@pytest.mark.parametrize("batches", [np.split(Y, 10), [{"y": Y}], Loader()])
def test_a_wrong_num_rows_is_refused_before_the_first_step(batches, num_rows):
    with pytest.raises(ValueError, match=f"num_rows is {num_rows:,}, but batches holds 1,000"):
        make().fit(KEY, 1, batches=batches, num_rows=num_rows)


def test_a_wrong_num_rows_of_a_stream_is_refused_when_its_epoch_ends():
    with pytest.raises(ValueError, match="holds 1,000 rows.*num_rows=1000"):
        make().fit(KEY, 30, batches=Loader().__iter__, num_rows=200)


@pytest.mark.parametrize("num_rows, expected", [(None, 1000), (1099, 1099), (901, 901)])
def test_a_list_is_counted_and_may_have_its_last_batch_dropped_or_padded(num_rows, expected):
    assert make_loader(np.split(Y, 10), None, num_rows, np.zeros(2)).num_rows == expected


@pytest.mark.full
def test_a_generator_that_runs_out_ends_the_fit_with_a_warning():
    with pytest.warns(LowMemWarning, match="ran out after 10 of 50"):
        result = make().fit(KEY, 50, batches=iter(np.split(Y, 10)), num_rows=ROWS)
    assert (result.stopped, len(result.losses)) == ("batches", 10)


def test_keep_best_and_patience_follow_the_smoothed_loss():
    svi = make(step_size=0.3)
    result = svi.fit(KEY, 10_000, model_args=(Y,), keep_best=True, smoothing=5, patience=20)
    smoothed, history = 0, []
    for step, loss in enumerate(result.losses.tolist()):
        smoothed += (loss - smoothed) / min(step + 1, 5)
        history.append(smoothed)
    assert result.best_step == 4 + np.argmin(history[4:])
    assert (result.stopped, len(result.losses)) == ("patience", result.best_step + 21)
    then = svi.run(KEY, result.best_step, Y).params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4), result.params, then)


def test_a_callback_sees_the_fit_and_can_stop_it():
    seen = []

    def watch(progress):
        seen.append((progress.step, len(progress.losses), progress.get_params()))
        return progress.step == 30

    result = make().fit(KEY, 100, model_args=(Y,), callback=watch, callback_every=10)
    assert [entry[:2] for entry in seen] == [(10, 10), (20, 20), (30, 30)]
    assert (
        result.stopped == "callback" and seen[0][2]["mean_auto_loc"] != seen[2][2]["mean_auto_loc"]
    )
    assert_identical(seen[2][2], result.params)


def resumable(store=None, steps=400, y=Y, step_size=0.05, key=KEY, **settings):
    settings = {"batches": {"y": y}, "batch_size": 30, "keep_best": True, **settings}
    settings |= {"store": store, "if_exists": "resume"} if store else {}
    return make(step_size=step_size).fit(key, steps, **settings)


def fit_slowly(store):
    resumable(store, callback=lambda _: time.sleep(0.1), callback_every=7)


@pytest.mark.full
def test_a_killed_fit_resumes_to_the_same_bits(store):
    code = f"from tests.svi.test_fit import fit_slowly; fit_slowly({str(store)!r})"
    # A new interpreter has another hash seed, and so another order of NumPyro's sums.
    with Child(os.execv, sys.executable, [sys.executable, "-c", code]) as child:
        child.wait_until(lambda: open_run(store).num_draws[0] > 60)
    assert not open_run(store).complete
    whole = resumable()
    assert_identical(resumable(store), whole)
    assert_identical(resumable(store), whole)
    assert_identical(open_run(store).get_samples()["loss"], whole.losses)
    assert_identical(resumable(store, 500), resumable(steps=500))


@pytest.mark.full
def test_a_modules_mutable_state_is_trained_with_minibatches():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.BatchNorm(use_running_average=False, momentum=0.5)(x)[:, 0]

    def model(y):
        net = flax_module("net", Net(), input_shape=(2, 1), mutable=["batch_stats"])
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(net(y[:, None])), obs=y)

    def fitter(cls):
        return cls(model, lambda y: None, numpyro.optim.SGD(1e-4), Trace_ELBO())

    batches, stock = np.split(Y, 4), fitter(numpyro.infer.SVI)
    ours = fitter(LowMemSVI).fit(KEY, 4, batches=batches, num_rows=ROWS, scale_likelihood=False)
    state, update = stock.init(KEY, batches[0]), jax.jit(stock.update)
    for batch in batches:
        state, _ = update(state, batch)
    for pair in (
        (ours.state.mutable_state, state.mutable_state),
        (ours.params, stock.get_params(state)),
    ):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4), *pair)
    assert len(fitter(LowMemSVI).fit(KEY, 4, batches={"y": Y}, batch_size=250).losses) == 4


def test_a_fit_from_a_generator_resumes(store):
    def fit(**settings):
        return resumable(batches=itertools.cycle(np.array_split(Y, 9)), num_rows=ROWS, **settings)

    assert fit(store=store, callback=lambda progress: True).stopped == "callback"
    assert_identical(fit(store=store), fit())


@pytest.mark.full
def test_another_fit_is_refused(store):
    resumable(store, callback=lambda progress: True)
    before = snapshot(store)
    for change, text in [
        ({"key": jax.random.key(1)}, "rng_key"),
        ({"y": Y + 1}, "batches"),
        ({"batch_size": 31}, "batch_size was 30"),
        ({"step_size": 0.04}, "the optimiser"),
    ]:
        with pytest.raises(ResumeError, match=text):
            resumable(store, **change)
    assert snapshot(store) == before


@pytest.mark.full
def test_an_edit_of_any_row_of_a_large_column_is_noticed(store, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_SAMPLED_ABOVE_BYTES", 100)
    monkeypatch.setattr(loader, "_BYTES_PER_READ", 4096)
    y = np.tile(Y, 50)
    edited = np.where(np.arange(len(y)) == 1, 0, y)  # a row that a sample leaves out
    resumable(store, 10, y)
    with pytest.raises(ResumeError, match="batches"):
        resumable(store, 20, edited)

    with monkeypatch.context() as patch:  # as release 0.2.0 began it
        patch.setattr("numpyro_lowmem._svi.svi.began_with_sampled_digests", lambda _: True)
        resumable(older := tmp_path / "older", 10, y)
    assert len(resumable(older, 20, y).losses) == 20
    with pytest.raises(ResumeError, match="batches"):
        resumable(older, 30, y + 1)
