"""A real cluster of worker processes, with its store on a real S3 server, and both failing."""

import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from numpyro.infer import HMC, MCMC, Predictive

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, StoreError
from numpyro_lowmem._store import backends
from tests.executors.slow import (
    WARMUP,
    in_background,
    kill_in_each_phase,
    slow_run,
    steps,
    unbroken,
    wait_until,
)
from tests.support import KEY, X, assert_identical, assert_same_run, regression, walk

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def cluster(server):
    from dask.distributed import LocalCluster

    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", **addresses) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.get_client() as client:
        client.wait_for_workers(2)
        yield client


def pids(cluster):
    return [nanny.pid for nanny in cluster.workers.values() if nanny.pid]


def test_draws_and_predictions_are_stocks_in_the_clients_precision(client, url):
    settings = {"num_warmup": 20, "num_samples": 10, "num_chains": 5, "progress_bar": False}
    with jax.enable_x64(True):
        ours = LowMemMCMC(
            HMC(lambda: regression(), trajectory_length=0.5), executor=client, store=url, **settings
        )
        stock = MCMC(HMC(regression, trajectory_length=0.5), chain_method="sequential", **settings)
        ours.run(KEY), stock.run(KEY)
        assert_same_run(ours, stock)
        assert_identical(
            BatchedPredictive(regression, ours, executor=client, store=url)(KEY, X, None),
            Predictive(regression, stock.get_samples())(KEY, X, None),
        )


def test_workers_killed_in_warmup_and_in_sampling_change_no_draw(client, cluster, url):
    with in_background(lambda: kill_in_each_phase(url, lambda: pids(cluster))):
        ours = slow_run(url, executor=client)
    assert_same_run(ours, unbroken())


def test_a_killed_client_is_started_again_beside_its_old_tasks(client, cluster, url):
    script = (
        "import sys; from dask.distributed import Client;"
        "from tests.executors.slow import slow_run;"
        "slow_run(sys.argv[1], executor=Client(sys.argv[2]))"
    )
    command = [sys.executable, "-c", script, url, cluster.scheduler_address]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as first:
        wait_until(lambda: max(steps(url)) > 0)
        first.kill()
    ours = slow_run(url, executor=client)
    assert ours.timing.steps > 0
    assert_same_run(ours, unbroken())


def test_an_outage_of_thirty_seconds_is_waited_out(client, server, url):
    def outage():
        wait_until(lambda: max(steps(url)) >= WARMUP + 20)
        server.stop()
        time.sleep(30)
        server.start()

    with in_background(outage):
        ours = slow_run(url, executor=client)
    assert ours.timing.total > 30
    assert_same_run(ours, unbroken())


def test_a_longer_outage_ends_in_an_error_and_the_run_resumes(server, url, monkeypatch):
    def stop(progress):
        if min(progress.num_draws) == 20:
            server.stop()

    monkeypatch.setattr(backends, "_PATIENT", backends._QUICK)
    backends._open_bucket.cache_clear()
    try:
        with pytest.raises(StoreError, match="does not answer.*resume"):
            slow_run(url, callback=stop)
    finally:
        monkeypatch.undo()
        backends._open_bucket.cache_clear()
        server.start()
    assert_same_run(slow_run(url), unbroken())


def test_a_closed_client_is_refused(client, url):
    client.close()
    with pytest.raises(ValueError, match="has been closed"):
        slow_run(url, executor=client)


def test_the_example_runs(cluster, url):
    example = Path(__file__).parents[2] / "examples/cluster.py"
    flags = ["--draws", "20", "--scheduler", cluster.scheduler_address]
    done = subprocess.run([sys.executable, example, url, *flags], capture_output=True, text=True)
    assert "Predicted (80, 1000)" in done.stdout, done.stderr


def test_a_tree_of_dask_arrays_computes_here_and_on_the_cluster(client):
    mcmc = walk(size=5000, memory_budget="1MB")
    draws, values = mcmc.to_datatree(chunks="auto").posterior["a"], mcmc.to_numpy(True)["a"]
    assert draws.data.npartitions > 10 and draws.data.blocks[0, 0, 0].nbytes < 1e6 / 8
    for scheduler in ("threads", client):
        found = draws.mean(["chain", "draw"]).compute(scheduler=scheduler)
        np.testing.assert_allclose(found, values.mean((0, 1)), atol=1e-5)
    assert mcmc.to_datatree(chunks={"draw": -1}).posterior["a"].chunks[1] == (40,)
    with pytest.raises(ValueError, match="chunks names 'draws'"):
        mcmc.to_datatree(chunks={"draws": -1})
