"""We delete only what we wrote, by name and never through a link."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_lowmem import BatchedPredictive, SampleCollector, StoreError, open_run, options
from numpyro_lowmem._store import cleanup
from tests.processes import run
from tests.support import KEY, snapshot


def collect(store, value=1.0, **settings):
    with SampleCollector(4, store=store, **settings) as collector:
        collector.append({"mu": np.full(4, value, "f4")})
    return collector


def first_draw(store):
    return open_run(store).get_samples()["mu"][0]


def predict(store, **settings):
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())))

    draws = {"mu": np.zeros(4, "f4")}
    return BatchedPredictive(model, draws, store=store, group="predictions", **settings)(KEY)


def leave(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")
    return file


@pytest.mark.parametrize(
    "name",
    [
        "notes.txt",
        "plots/trace.png",
        "posterior/notes.txt",
        "posterior/mu/notes.txt",
        "posterior/mu/c/0/notes.txt",
        "posterior/mu/c/2024/12",
        "posterior/mu/c/0/77",
        ".lowmem/draws/commit-9",
        "posterior/mine/zarr.json",
        ".lowmem/notes.txt",
        ".lowmem/draws/notes.txt",
        "segments/1/notes.txt",
    ],
)
def test_overwriting_a_run_leaves_a_users_file(name, store):
    collect(store)
    mine = leave(store / name)
    collect(store, 2.0, if_exists="overwrite")
    assert first_draw(store) == 2 and mine.read_text() == "mine"


@pytest.mark.parametrize("if_exists", ["error", "resume", "overwrite"])
def test_a_users_folder_is_never_taken_for_a_group(if_exists, store):
    collect(store)
    leave(store / "predictions/2024.csv")
    before = snapshot(store)
    with pytest.raises(FileExistsError, match="did not write it"):
        predict(store, if_exists=if_exists)
    assert snapshot(store) == before


@pytest.mark.full
def test_overwriting_predictions_leaves_the_run_and_a_users_file(store):
    collect(store), predict(store)
    mine = leave(store / "predictions/y/checked.txt")
    predict(store, if_exists="overwrite")
    assert first_draw(store) == 1 and mine.exists()


@pytest.mark.parametrize("folder", ["posterior", "posterior/mu", "posterior/mu/c", ".lowmem/draws"])
def test_nothing_is_deleted_through_a_link(folder, store, tmp_path):
    collect(store)
    outside = tmp_path / "outside"
    shutil.move(store / folder, outside)
    (store / folder).symlink_to(outside)
    before = snapshot(outside)
    with pytest.raises(FileExistsError, match="symbolic link"):
        collect(store, 2.0, if_exists="overwrite")
    assert snapshot(outside) == before and first_draw(store) == 1


@pytest.mark.parametrize(
    "spelling",
    [
        "out/run.zarr/",
        "out//run.zarr",
        "./out/./run.zarr",
        "out/absent/../run.zarr",
        "out\\run.zarr",
        "out/run.zarr\\",
        "link/run.zarr",
        "~/out/run.zarr",
        "file://{home}/out/run.zarr",
        {"driver": "file", "path": "out/run.zarr/"},
        {"driver": "file", "path": "out\\run.zarr/"},
    ],
    ids=str,
)
def test_no_spelling_of_a_path_gets_past_if_exists(spelling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    collect("out/run.zarr")
    os.symlink("out", "link")
    before = snapshot(tmp_path)
    with pytest.raises((FileExistsError, ValueError), match="already holds|backslash"):
        collect(spelling.format(home=tmp_path) if isinstance(spelling, str) else spelling, 2.0)
    assert snapshot(tmp_path) == before


def spill(folder):
    with options(store_dir=folder), SampleCollector(100, memory_budget="20kB") as collector:
        collector.append({"mu": np.ones((100, 100), "f4")})
    return collector


SCRIPT = """
import sys, numpy as np, numpyro_lowmem as lowmem
with lowmem.options(store_dir=sys.argv[1], memory_budget="20kB"):
    with lowmem.SampleCollector(100) as held:
        held.append({"mu": np.ones((100, 100), "f4")})
"""


@pytest.mark.full
@pytest.mark.parametrize("ending, stays", [("", False), ("1 / 0", True)], ids=["well", "badly"])
def test_a_temporary_store_outlives_only_a_script_that_fails(ending, stays, tmp_path):
    command = [sys.executable, "-c", SCRIPT + ending, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    code, text = done.returncode, done.stderr
    stores = list(tmp_path.iterdir())
    assert (code, len(stores)) == (stays, stays), text
    for store in stores:
        assert f"its draws stay at {store}" in text and open_run(store).num_draws == (100,)


def test_a_temporary_store_that_an_error_has_named_stays(tmp_path):
    collector = spill(tmp_path)
    (store,) = tmp_path.iterdir()
    next(file for file in (store / "posterior/mu/c").rglob("*") if file.is_file()).write_text("")
    with pytest.raises(StoreError, match=store.name):
        np.asarray(collector.get_samples()["mu"])
    del collector
    assert store.exists()


def test_a_temporary_store_with_a_users_file_in_it_stays(tmp_path):
    collector = spill(tmp_path)
    mine = leave(next(tmp_path.iterdir()) / "notes.txt")
    del collector
    assert mine.exists()


def pickle_without_room(folder):
    cleanup.available_memory = lambda: 0
    (folder / "draws.pkl").write_bytes(pickle.dumps(spill(folder)._table))


def test_a_temporary_store_that_a_pickle_names_outlives_its_process(tmp_path):
    assert "will not be deleted" in run(pickle_without_room, tmp_path)
    assert pickle.loads((tmp_path / "draws.pkl").read_bytes()).counts == (100,)
