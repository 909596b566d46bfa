"""Whatever goes wrong ends in a clear error or a correct resume, never in wrong numbers."""

import itertools
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray

from benchmarks import faults
from numpyro_lowmem import StoreError, open_run
from numpyro_lowmem._cli import main
from numpyro_lowmem._store.location import Location
from tests.support import KEY, assert_identical, assert_same_run, stop_after, walk, walk_start

SETTINGS = {"if_exists": "resume", "block_size": 8, "collect_fields": {"z.b": "moments"}}


def assert_prefix(run, whole):
    count = min(run.num_draws)
    expected = {
        name: np.asarray(draws)[:, :count] for name, draws in whole.get_samples(True).items()
    }
    assert_identical(run.get_samples(True), expected)


@pytest.mark.full_but("predict")
@pytest.mark.parametrize("method", [*faults.METHODS, "predict", "fit"])
def test_a_killed_run_resumes_to_the_same_bits(method, tmp_path):
    assert faults.campaign(tmp_path, faults.Setup(method), kills=2, seed=1).total() == 2


@pytest.mark.full
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
def test_a_write_that_fails_at_each_step_in_turn_loses_nothing(lasting, tmp_path, monkeypatch):
    settings = {**SETTINGS, "num_samples": 16, "num_warmup": 4}
    whole = walk(num_samples=16, num_warmup=4, collect_fields=SETTINGS["collect_fields"])
    plan = {"left": None}

    def failing(function):
        def wrapper(*args, **kwargs):
            if plan["left"] is not None:
                plan["left"] -= 1
                if plan["left"] == -1 or (lasting and plan["left"] < 0):
                    raise StoreError("injected")
            return function(*args, **kwargs)

        return wrapper

    for name in ("write", "write_all", "delete", "wait_for_shards"):
        monkeypatch.setattr(Location, name, failing(getattr(Location, name)))

    store = tmp_path / "run.zarr"
    mcmc = walk(store=store, run=False, **settings)
    fresh = vars(mcmc)["_segments"]
    for step in itertools.count():
        shutil.rmtree(store, ignore_errors=True)
        plan["left"], mcmc._segments = step, fresh  # one object, so that it compiles once
        try:
            mcmc.run(KEY, init_params=walk_start())
        except StoreError as error:
            assert "injected" in str(error)
        was_reached, plan["left"], mcmc._segments = plan["left"] < 0, None, fresh
        if (store / ".lowmem/draws/commit-1").exists() and b'"draws"' in (
            store / "zarr.json"
        ).read_bytes():
            assert_prefix(open_run(store), whole)
        mcmc.run(KEY, init_params=walk_start())
        assert_same_run(open_run(store), whole)
        assert_identical(*(vars(run.get_moments()["b"]) for run in (open_run(store), whole)))
        assert xarray.open_datatree(store, engine="zarr").posterior.sizes["draw"] == 16
        if not was_reached:
            break
    assert step > 20


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("cannot mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.full
def test_a_disk_that_fills_and_is_freed(small_disk):
    store, ballast, is_time = small_disk / "run.zarr", small_disk / "ballast", stop_after(4)

    def fill(progress):
        if is_time(progress):
            ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - 100_000))

    whole = walk(size=10_000, collect_fields=SETTINGS["collect_fields"])
    with pytest.raises(StoreError, match='disk is full.*if_exists="resume"'):
        walk(size=10_000, store=store, callback=fill, **SETTINGS)
    assert open_run(store).num_draws == (16, 16)
    assert_prefix(open_run(store), whole)
    with pytest.raises(StoreError, match="The rest of.*Free some space, or move the store.$"):
        walk(size=10_000, store=store, **SETTINGS)
    ballast.unlink()
    assert_same_run(walk(size=10_000, store=store, **SETTINGS), whole)


@pytest.fixture(scope="module")
def half_done(tmp_path_factory):
    path = tmp_path_factory.mktemp("half") / "run.zarr"
    walk(size=10_000, store=path, callback=stop_after(4), **SETTINGS)
    return path


def flip(file):
    raw = bytearray(file.read_bytes())
    raw[len(raw) // 3] ^= 1
    file.write_bytes(raw)


DAMAGE = {
    "deleted": os.unlink,
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "flipped": flip,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "file",
    [
        "posterior/a/c/1/0/0",
        "sample_stats/diverging/c/0/0",
        ".lowmem/draws/commit-1",
        ".lowmem/draws/manifest.json",
    ],
)
def test_damage_is_an_error_and_never_a_number(file, damage, half_done, store, capsys):
    shutil.copytree(half_done, store)
    DAMAGE[damage](store / file)
    assert main(["info", "--verify", str(store)]) == 1
    assert file in "".join(capsys.readouterr())

    def read(run):
        return run.to_numpy(), run.get_extra_fields(), run.get_moments()

    with pytest.raises(StoreError, match="damaged"):
        read(open_run(store))
    with pytest.raises(StoreError, match="damaged"):
        read(walk(size=10_000, store=store, **SETTINGS))


def test_a_shard_deleted_under_the_writer_does_not_come_back_as_fill(store):
    is_time = stop_after(4)

    def delete(progress):
        if is_time(progress):
            (store / "posterior/a/c/0/0/0").unlink()

    with pytest.raises(StoreError, match="has gone from the store"):
        walk(store=store, callback=delete, **SETTINGS)


@pytest.mark.full
def test_touching_every_file_does_not_stop_the_writer(store):
    def touch(progress):
        for file in store.rglob("*"):
            if not file.name.endswith(".__lock"):
                os.utime(file, (1, 1))

    assert_same_run(walk(store=store, callback=touch, block_size=8), walk())


@pytest.mark.full
def test_a_reader_that_polls_throughout_sees_only_committed_draws(store):
    settings = {"num_samples": 300, "size": 3000}
    whole, seen, done = walk(**settings), [], threading.Event()
    expected = np.asarray(whole.get_samples(True)["a"])

    def poll():
        run = None
        while not done.is_set():
            try:
                run = run.refresh() if run else open_run(store)
            except FileNotFoundError:
                continue
            for draws in (
                np.asarray(run.get_samples(True)["a"]),
                xarray.open_datatree(store, engine="zarr").posterior["a"].values,
            ):
                assert np.array_equal(draws, expected[:, : draws.shape[1]])
            seen.append(min(run.num_draws))

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(poll)
        try:
            walk(store=store, block_size=3, **settings)
        finally:
            done.set()
        reader.result()
    assert seen == sorted(seen) and len(set(seen)) > 2
