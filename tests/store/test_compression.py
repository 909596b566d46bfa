"""Integer and boolean sites are compressed, losslessly, in a format that says so."""

import json
import shutil
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import zarr

from numpyro_lowmem import BatchedPredictive, SampleCollector, StoreError, open_run
from numpyro_lowmem._cli.info import store_report
from numpyro_lowmem._store.location import Location
from numpyro_lowmem._store.manifest import read_manifest
from tests.support import KEY, assert_identical, walk

FIXTURE = Path(__file__).parents[1] / "fixtures/format-3.zarr"


def collect(store, values, **settings):
    with SampleCollector(len(values), store=store, **settings) as collector:
        collector.append({"x": values})
    return np.asarray(open_run(store).get_samples(lazy=True)["x"])


def flips():
    numpyro.sample("heads", dist.Bernoulli(0.3).expand([7, 300]))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64"])
@pytest.mark.parametrize("shape", [(333, 1001), (40, 3, 9001), (30_001, 3)])
def test_any_values_come_back_and_take_no_more_than_was_planned(dtype, shape, store):
    bits = np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    values = np.frombuffer(bits, "uint8" if dtype == "bool" else dtype).reshape(shape)
    values = values > 127 if dtype == "bool" else values
    assert_identical(collect(store, values, block_size=len(values) // 7), values)
    assert_identical(zarr.open_array(store / "posterior/x")[0], values)
    shards = sum(
        file.stat().st_size for file in (store / "posterior/x/c").rglob("*") if file.is_file()
    )
    assert shards <= read_manifest(Location(store), "draws").disk_bytes


def test_zeros_and_ones_take_about_a_bit_each(store):
    predictive = BatchedPredictive(flips, num_samples=400, store=store)
    assert "compressed" in str(predictive.forecast())
    ours = predictive(KEY)
    assert_identical(ours, numpyro.infer.Predictive(flips, num_samples=400)(KEY))
    assert Location(store).used_bytes() < ours["heads"].nbytes / 20
    assert store_report(store)["format_version"] == 3


@pytest.mark.full
def test_a_store_with_nothing_worth_compressing_stays_at_the_first_format(store):
    walk(store=store, num_samples=40_000, size=2)
    assert store_report(store)["format_version"] == 1
    assert "compressed" not in (store / ".lowmem/draws/manifest.json").read_text()


def test_damage_is_noticed_and_overwriting_removes_the_old_files(store):
    values = np.random.default_rng(0).integers(0, 2, (100, 1000), np.int32)
    collect(store, values)
    (file,) = (file for file in (store / "posterior/x/c").rglob("*") if file.is_file())
    raw = bytearray(file.read_bytes())
    raw[100] ^= 1
    file.write_bytes(raw)
    with pytest.raises(StoreError, match="damaged"):
        open_run(store).to_numpy()
    assert_identical(collect(store, values[:3], if_exists="overwrite"), values[:3])
    assert store_report(store, verify=True)["damaged"] == []


def test_the_stored_example_of_format_3_opens_whole_and_resumes(store):
    shutil.copytree(FIXTURE, store)
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    counts = np.arange(40 * 600, dtype=np.int32).reshape(40, 600) % expected["modulus"]
    assert_identical(open_run(store).to_numpy()["counts"], counts[: expected["draws"]])
    with SampleCollector(40, store=store, if_exists="resume", block_size=10) as collector:
        collector.append({"counts": counts[expected["draws"] :]})
    assert_identical(open_run(store).to_numpy()["counts"], counts)
