"""The store as other programs, and later releases, see it."""

import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
import zarr

from numpyro_lowmem import BatchedPredictive, SampleCollector, StoreError, open_run
from numpyro_lowmem._cli import main
from numpyro_lowmem._store import schema
from numpyro_lowmem._store.location import Location
from numpyro_lowmem._store.manifest import _checksum, read_manifest
from tests.support import assert_identical, regression, stop_after, walk

NAMES = [
    *("a/b", "a%2Fb", "a\\b", "../x", "/etc", ".", "..", "", " ", "θ[1]", "*", "x", "X", "x~1"),
    *("chain", "draw", "zarr.json", "x.__lock", "__x", "x_dim_0", "c", "a\nb", "é", "e\u0301"),
    *("long" * 200, "long" * 201),
]


def open_tree(path, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return xarray.open_datatree(path, engine="zarr", **settings)


def test_any_site_name_round_trips_and_stays_inside_the_store(store, tmp_path):
    block = {name: np.full((4, 2), n, np.float32) for n, name in enumerate(NAMES)}
    with SampleCollector(4, store=store) as collector:
        collector.append(block)
    assert_identical(open_run(store).get_samples(), block)
    assert list(tmp_path.iterdir()) == [store]
    folders = [path.name.casefold() for path in (store / "posterior").iterdir() if path.is_dir()]
    assert len(set(folders)) == len(NAMES)
    posterior = open_tree(store).posterior
    seen = {v.attrs.get("long_name", name): v.values[0] for name, v in posterior.data_vars.items()}
    assert_identical(seen, block)
    assert {"θ[1]", "x"} <= set(posterior.data_vars)


@pytest.mark.parametrize("platform", ["win32", "linux"])
def test_the_names_of_windows_devices_are_escaped_there_alone(platform, store, monkeypatch):
    monkeypatch.setattr(schema, "sys", SimpleNamespace(platform=platform))
    devices = {"aux": "%61ux", "CON": "%43ON", "nul.x": "%6Eul.x", "com1": "%63om1"}
    block = {name: np.full(4, n) for n, name in enumerate([*devices, "auxiliary", "com10"])}
    with SampleCollector(4, store=store) as collector:
        collector.append(block)
    folders = {path.name for path in (store / "posterior").iterdir() if path.is_dir()}
    assert folders == {
        *(devices.values() if platform == "win32" else devices),
        "auxiliary",
        "com10",
    }
    assert_identical(open_run(store).get_samples(), block)
    if platform == "win32":
        with pytest.raises(ValueError, match="a device on Windows"):
            BatchedPredictive(regression, num_samples=1, group="aux")


def test_every_kind_of_site_round_trips_and_opens_in_xarray(store):
    block = {
        "scalar": np.array([np.nan, np.inf, -0.0], np.float32),
        "empty": np.zeros((3, 0), np.float32),
        "flag": np.zeros((3, 2), bool),
        "count": np.array([0, 2**40, -1]),
        "complex": np.full(3, 1j, np.complex64),
        "bfloat": jnp.arange(3, dtype=jnp.bfloat16),
    }
    with SampleCollector(3, store=store) as collector:
        collector.append(block)
    assert_identical(open_run(store).get_samples(), block)
    posterior = open_tree(store).posterior
    for name, values in block.items():
        np.testing.assert_array_equal(
            posterior[name].values[0], np.asarray(values).astype(posterior[name].dtype)
        )


def test_arviz_opens_a_run_with_no_help(store):
    draws = walk(store=store).get_samples()
    data = az.from_zarr(store) if az.__version__ >= "1" else az.from_datatree(open_tree(store))
    table = az.summary(data, round_to=6)
    assert table.loc["b", "mean"] == pytest.approx(float(draws["b"].mean()), abs=1e-5)
    assert data.sample_stats["diverging"].sum() == 8


def test_zarr_readers_see_only_the_real_draws_of_an_unfinished_run(store):
    draws = walk(store=store, block_size=8, callback=stop_after(4)).get_samples(True)["a"]
    assert draws.shape == (2, 16, 3)
    assert_identical(open_tree(store).posterior["a"].values, draws)
    assert_identical(zarr.open_array(store / "posterior/a")[:], draws)


def test_chains_of_unequal_length_are_reported_and_not_padded(store):
    with SampleCollector(10, num_chains=2, store=store) as collector:
        collector.append({"x": np.arange(7.0)}, chain=0)
        collector.append({"x": np.arange(4.0)}, chain=1)
    run = open_run(store)
    assert (run.num_draws, run.complete) == ((7, 4), False)
    assert run.get_samples(True)["x"].tolist() == [[0, 1, 2, 3]] * 2
    assert open_tree(store).posterior["x"].shape == (2, 4)


@pytest.mark.full
def test_the_planned_size_is_the_size_on_disk(store):
    walk(store=store, size=20_011, block_size=7)
    planned = read_manifest(Location(store), "draws").disk_bytes
    assert Location(store).used_bytes("posterior") == pytest.approx(planned, rel=0.01)


def test_a_manifest_cannot_lead_a_reader_out_of_the_store(store):
    walk(store=store)
    file = store / ".lowmem/draws/manifest.json"
    body = json.loads(file.read_text())
    del body["crc32"]
    body["fields"][0]["group"] = "../elsewhere"
    file.write_text(json.dumps({**body, "crc32": _checksum(body)}))
    with pytest.raises(StoreError, match="not a valid name"):
        open_run(store)


def test_the_stored_example_of_format_1_opens_whole():
    """tests/fixtures/README.md says what it holds."""
    path = Path(__file__).parents[1] / "fixtures/format-1.zarr"
    expected = json.loads(path.with_suffix(".json").read_text())
    first, second = open_run(path).segments
    assert (first.complete, second.complete, second.num_draws) == (True, False, (4, 4))
    for name, run in {"first": first, "second": second, "warmup": first.groups["warmup"]}.items():
        seen = {
            **run.get_samples(True),
            **run.get_extra_fields(True),
            "moments": run.get_moments(True)["summed"].mean,
        }
        assert seen.pop("again").shape[2:] == (2,)
        assert {site: np.asarray(values).tolist() for site, values in seen.items()} == expected[
            name
        ]
    assert open_tree(path).posterior["a%2Fb"].values.tolist() == expected["first"]["a/b"]
    predicted = first.groups["posterior_predictive"].get_samples()["again"]
    assert predicted.tolist() == expected["predicted"]
    assert main(["info", "--verify", str(path)]) == 0
