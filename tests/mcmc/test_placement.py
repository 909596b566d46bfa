"""Where draws go: memory, a temporary store or a path, and what is refused before warmup."""

import gc
import os
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from numpyro_lowmem import DrawArray, StoreError, open_run, options
from numpyro_lowmem._collect.output import plan_placement
from numpyro_lowmem._store import cleanup, host
from numpyro_lowmem._store.schema import Field, Schema
from tests.support import KEY, assert_identical, assert_same_run, snapshot, walk, walk_start


def never(progress):
    raise AssertionError("sampling began")


@pytest.fixture
def lazy_sites(monkeypatch):
    monkeypatch.setattr(host, "LOADED_SITE_BYTES", 1000)


def test_draws_that_fit_stay_in_memory_and_are_shared_not_copied(capsys):
    mcmc = walk()
    flat, grouped = mcmc.get_samples()["a"], mcmc.get_samples(True)["a"]
    assert mcmc.path is None and capsys.readouterr().err == ""
    assert isinstance(flat, jax.Array) and not flat.committed
    assert flat.unsafe_buffer_pointer() == grouped.unsafe_buffer_pointer()


def test_draws_that_do_not_fit_go_to_a_store_that_lasts_as_long_as_they_do(
    tmp_path, capsys, lazy_sites
):
    with options(memory_budget="20kB", store_dir=tmp_path):
        mcmc = walk(size=200, run=False)
    mcmc.run(KEY, init_params=walk_start(size=200))
    path, draws = mcmc.path, mcmc.get_samples()["a"]
    message = capsys.readouterr().err
    assert path.parent == tmp_path and message.count("\n") == 1 and str(path) in message
    assert isinstance(draws, DrawArray)
    del mcmc
    assert_identical(draws, walk(size=200).get_samples()["a"])
    del draws
    assert not path.exists()


@pytest.mark.full
def test_pickling_a_temporary_store_copies_the_draws_whatever_the_budget(tmp_path, lazy_sites):
    with options(store_dir=tmp_path, memory_budget="20kB"):
        mcmc = walk(size=200)
        whole, site = pickle.dumps(mcmc), pickle.dumps(mcmc.get_samples()["a"])
    shutil.rmtree(mcmc.path)
    assert_same_run(pickle.loads(whole), walk(size=200))
    assert_identical(pickle.loads(site), walk(size=200).get_samples()["a"])


@pytest.mark.full
def test_draws_too_large_to_copy_are_pickled_by_a_path_that_stays(tmp_path, monkeypatch, capsys):
    with options(store_dir=tmp_path):
        mcmc = walk(size=200, memory_budget="20kB")
    monkeypatch.setattr(cleanup, "available_memory", lambda: 1000)
    path, pickled = mcmc.path, pickle.dumps(mcmc)
    del mcmc
    gc.collect()
    assert f"{path}, which will not be deleted" in capsys.readouterr().err
    assert_same_run(pickle.loads(pickled), walk(size=200))


@pytest.mark.full
@pytest.mark.skipif(not cleanup.is_in_memory(Path("/dev/shm")), reason="needs a tmpfs")
def test_a_temporary_store_is_never_put_on_a_tmpfs(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    assert not cleanup.is_in_memory(walk(size=200, memory_budget="20kB").path)


@pytest.mark.full
def test_a_budget_too_small_for_one_draw_names_one_that_works(store):
    with pytest.raises(ValueError, match="too small for one draw") as refusal:
        walk(size=5000, memory_budget="10kB", store=store, callback=never)
    assert not store.exists()
    enough = str(refusal.value).partition("at least ")[2].partition(",")[0]
    assert_same_run(walk(size=5000, memory_budget=enough, store=store), walk(size=5000))


@pytest.mark.full
def test_paths_work_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    expected = walk()
    for typed, meant in [
        ("~/home.zarr", "home.zarr"),
        ("new/folders/relative/", "new/folders/relative"),
        (tmp_path / "résumé des données %20", "résumé des données %20"),
        ((tmp_path / "a url é").as_uri(), "a url é"),
    ]:
        walk(store=typed)
        assert_same_run(open_run(tmp_path / meant), expected)
        assert open_run(typed).complete


def test_an_existing_store_is_kept_unless_overwrite_is_asked_for(store):
    walk(store=store)
    before = snapshot(store)
    with pytest.raises(FileExistsError, match='if_exists="overwrite"'):
        walk(store=store, callback=never)
    with pytest.raises(ValueError, match="No site"):
        walk(store=store, if_exists="overwrite", collect_fields=["z.typo"])
    assert snapshot(store) == before


def test_overwrite_removes_the_old_run_and_nothing_else(store, lazy_sites):
    old = walk(store=store, size=50)
    draws = old.get_samples()["a"]
    old.run(KEY, init_params=walk_start(size=50))
    (store / "notes.txt").write_text("mine")
    walk(store=store, size=50, num_warmup=3, if_exists="overwrite", collect_fields=["z.a"])
    assert len(open_run(store).segments) == 1 and not (store / "posterior" / "b").exists()
    assert (store / "notes.txt").read_text() == "mine"
    with pytest.raises(StoreError, match="was overwritten"):
        draws[0]


@pytest.mark.parametrize("if_exists", ["error", "resume", "overwrite"])
@pytest.mark.parametrize("content", ["thesis.tex", "zarr.json", None])
def test_a_path_that_holds_something_else_is_left_alone(tmp_path, store, if_exists, content):
    if content:
        store.mkdir()
    (store / content if content else store).write_text('{"zarr_format": 3, "attributes": {}}')
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="not a numpyro-lowmem store"):
        walk(store=store, if_exists=if_exists, callback=never)
    assert snapshot(tmp_path) == before


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="Choose another path"):
        walk(store=tmp_path / "file" / "run.zarr", callback=never)
    if os.path.isdir("/proc/self"):
        with pytest.raises(OSError, match="/proc"):
            walk(store="/proc/run.zarr", callback=never)


@pytest.mark.parametrize("given", [True, False])
def test_a_disk_too_small_for_the_run_is_refused(store, given):
    with pytest.raises(StoreError, match=r"TiB.*collect_fields"):
        walk(size=10**6, num_samples=10**8, store=store if given else None, callback=never)
    assert not store.exists()


def test_to_numpy_loads_or_refuses_with_the_size(store, lazy_sites, monkeypatch):
    mcmc = walk(size=5000, store=store)
    assert {type(draws) for draws in mcmc.to_numpy().values()} == {np.ndarray}
    monkeypatch.setattr("numpyro_lowmem._runtime.budget.available_memory", lambda: 10**6)
    with pytest.raises(MemoryError, match="needs 1.5 MiB"):
        mcmc.to_numpy()


def test_the_device_option_moves_the_chain_and_not_the_draws():
    with options(device="cpu:1"):
        mcmc = walk(num_chains=1)
    assert mcmc.last_state.z["a"].devices() == {jax.devices()[1]}
    assert mcmc.get_samples()["a"].devices() == {jax.devices()[0]}


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU")
def test_on_a_gpu_the_draws_come_back_to_the_host(store):
    mcmc = walk(store=store, block_size=7)
    assert {d.platform for d in mcmc.last_state.z["a"].devices()} != {"cpu"}
    assert {d.platform for d in mcmc.get_samples()["a"].devices()} == {"cpu"}
    assert_same_run(mcmc, walk())


def test_very_many_sites_get_larger_blocks_as_far_as_the_budget_allows():
    def block_size(sites, budget):
        fields = tuple(Field(str(n), "", (1000,), "float32", "float32") for n in range(sites))
        sizes = {"num_chains": 1, "num_draws": 3200, "lane_width": 1}
        return plan_placement(Schema(fields, None), budget=budget, on_disk=True, **sizes).block_size

    assert block_size(100, 2**33) == 41
    assert block_size(1000, 2**33) == 32
    assert block_size(1000, 2**27) == 4
