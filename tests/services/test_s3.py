"""Stores on a real S3 server."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import numpyro
import pytest
from numpyro.infer import NUTS, Predictive, Trace_ELBO, autoguide

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI, StoreError, open_run
from numpyro_lowmem._cli import main
from numpyro_lowmem._store.location import Location
from tests.support import KEY, X, assert_identical, assert_same_run, regression, stop_after, walk

pytestmark = pytest.mark.services


def test_a_run_is_stopped_resumed_read_and_overwritten(url, capsys):
    settings = {"store": url, "block_size": 10, "collect_fields": {"z.b": "moments"}}
    walk(callback=stop_after(3), **settings)
    assert open_run(url).num_draws == (20, 20)
    with pytest.raises(FileExistsError, match="already holds a run"):
        walk(**settings)
    ours = walk(if_exists="resume", **settings)
    local = walk(collect_fields={"z.b": "moments"})
    assert ours.path == url
    for run in (ours, open_run(url), pickle.loads(pickle.dumps(ours))):
        assert_same_run(run, local)
        assert_identical(vars(run.get_moments()["b"]), vars(local.get_moments()["b"]))
    assert ours.to_datatree().posterior["a"].shape == (2, 40, 3)
    assert main(["info", "--verify", url]) == main(["summary", url]) == 0
    assert "complete" in capsys.readouterr().out
    assert_same_run(walk(store=url, if_exists="overwrite", size=5), walk(size=5))
    location = Location(url)
    assert not any(b"dummy" in location.read(key) for key in location.keys(""))


def test_a_spec_needs_no_endpoint_in_the_environment(url, monkeypatch):
    spec = Location(url).bucket.spec | {"path": "by-spec"}
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    ours = walk(store=spec)
    assert_same_run(open_run(ours.path), walk())
    assert main(["info", json.dumps(spec)]) == 0


def test_predictions_and_fits_go_to_a_bucket(url):
    mcmc = LowMemMCMC(NUTS(regression), num_warmup=5, num_samples=8, store=url)
    mcmc.run(KEY)
    mcmc.run(KEY)
    run = open_run(url).segments[1]
    expected = Predictive(regression, mcmc.get_samples())(KEY, X, None)
    assert_identical(BatchedPredictive(regression, run, store=url)(KEY, X, None), expected)
    assert_identical(run.refresh().groups["posterior_predictive"].get_samples(), expected)

    def fit(**settings):
        guide = autoguide.AutoNormal(regression)
        svi = LowMemSVI(regression, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
        return svi.fit(KEY, 30, callback_every=10, **settings)

    assert fit(store=f"{url}-fit", callback=stop_after(1)).stopped == "callback"
    assert_identical(fit(store=f"{url}-fit", if_exists="resume").params, fit().params)


def test_objects_are_few_and_large(url):
    ours = walk(store=url, size=50_000, num_samples=400, memory_budget="2GB")
    location = Location(url)
    sizes = [len(location.read(key)) for key in location.keys("posterior/a/c/")]
    assert len(sizes) == 4 and min(sizes) > 32 * 2**20
    assert len(location.keys()) < 25
    local = walk(size=50_000, num_samples=400).get_samples()["a"]
    np.testing.assert_array_equal(ours.get_samples()["a"][:, 7], local[:, 7])


def test_a_live_store_refuses_a_second_writer_and_a_replaced_one_cannot_commit(url):
    def intrude(_):
        with pytest.raises(StoreError, match="one writer at a time"):
            walk(store=url, if_exists="resume", block_size=10)
        Location(url).write(".lowmem/writer.json", None)
        walk(store=url, if_exists="resume", block_size=10)

    with pytest.raises(StoreError, match="no longer the writer"):
        walk(store=url, block_size=10, callback=intrude)
    assert_same_run(open_run(url), walk())


def test_other_objects_and_damage_are_noticed(url):
    Location(url).write("notes.txt", b"mine")
    with pytest.raises(FileExistsError, match="not a numpyro-lowmem store"):
        walk(store=url, if_exists="overwrite")
    walk(store=f"{url}-2")
    damaged = Location(f"{url}-2")
    damaged.delete(damaged.keys("posterior/a/c/0"))
    with pytest.raises(StoreError, match="damaged"):
        open_run(f"{url}-2").get_samples()
    with pytest.raises(FileNotFoundError, match="holds no store"):
        open_run(f"{url}-3")


@pytest.mark.parametrize("use", [lambda url: walk(store=url), open_run])
def test_a_missing_bucket_is_named(server, use):
    with pytest.raises(StoreError, match="There is no bucket 'absent'"):
        use("s3://absent/run")


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_refused_credentials_are_named_and_not_printed(url, name):
    command = [sys.executable, "-m", "numpyro_lowmem", "info", url]
    done = subprocess.run(command, env=os.environ | {name: "dummy-wrong"}, capture_output=True)
    assert done.returncode == 1 and b"credentials were refused" in done.stderr
    assert b"dummy" not in done.stderr + done.stdout
