"""A fit that ends before `num_steps`: by its patience, or because its batches run out."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_lowmem import LowMemSVI, LowMemWarning, open_run
from numpyro_lowmem._cli import main
from tests.support import KEY

Y = np.random.default_rng(0).normal(size=100).astype(np.float32)


def model(y):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mean), obs=y)


def fit(steps, **settings):
    svi = LowMemSVI(model, AutoNormal(model), numpyro.optim.Adam(0.3), Trace_ELBO())
    return svi.fit(KEY, steps, progress_bar=False, **settings)


def stream(epochs):
    rng = np.random.default_rng(1)
    for _ in range(epochs):
        yield from np.split(rng.permutation(Y), 10)


@pytest.mark.full
def test_a_fit_that_patience_stopped_is_finished(store, capsys):
    for steps in (5000, 6000):  # resuming finds it over
        settings = {"smoothing": 5, "patience": 10, "store": store, "if_exists": "resume"}
        result, run = fit(steps, model_args=(Y,), **settings), open_run(store)
        assert result.stopped == "patience"
        assert run.complete and run.total_draws == len(result.losses)
    main(["info", str(store)])
    assert "fit: complete" in capsys.readouterr().out
    verdict = str(run.report(store.with_name("report.html")))
    assert "more patience" in verdict and "so far" not in verdict


@pytest.mark.parametrize("num_rows", [10, 50, 130, 1000])
def test_a_generator_that_runs_out_at_other_than_num_rows_is_refused(num_rows):
    with pytest.raises(ValueError, match="ran out after 100 rows.*num_rows=100.*num_steps=10"):
        fit(50, batches=stream(1), num_rows=num_rows)


def test_a_generator_may_hold_several_epochs_or_a_sample():
    with pytest.warns(LowMemWarning, match="ran out after 30 of 50"):
        assert fit(50, batches=stream(3), num_rows=100).stopped == "batches"
    assert fit(10, batches=stream(1), num_rows=1000).stopped is None
