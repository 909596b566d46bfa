"""Naming a store. Nothing here leaves loopback."""

import json
import pickle
from pathlib import Path

import pytest
import tensorstore as ts

from numpyro_lowmem import LowMemWarning, open_run, options
from numpyro_lowmem._store.location import Location
from tests.support import assert_same_run, walk

SPEC = {"driver": "s3", "bucket": "runs", "endpoint": "http://127.0.0.1:1", "aws_region": "r"}

pytestmark = pytest.mark.usefixtures("dummy_credentials")


@pytest.mark.parametrize("form", [dict, json.dumps, ts.KvStore.Spec])
def test_a_spec_keeps_its_endpoint_through_children_pickles_and_path(form):
    child = Location(form({**SPEC, "path": "/a//é b/"})).child("c")
    assert str(child) == "s3://runs/a/é b/c"
    for again in (pickle.loads(pickle.dumps(child)), Location(child.path)):
        assert again.path == {**SPEC, "path": "a/é b/c"}
    assert b"dummy" not in pickle.dumps(child)


def test_a_url_takes_its_endpoint_from_the_environment():
    location = Location("s3://runs/a/")
    assert location.path == "s3://runs/a" and location.bucket.spec["endpoint"].endswith(":2")
    assert Location("gs://runs/a").bucket.spec == {"driver": "gcs", "bucket": "runs"}


def test_a_spec_for_files_is_a_path(store):
    assert_same_run(walk(store={"driver": "file", "path": str(store)}), open_run(store))


SETTINGS = {"file_io_locking": {"mode": "none"}, "file_io_sync": False}


@pytest.mark.full
@pytest.mark.parametrize(
    "form",
    [
        lambda spec: spec | SETTINGS,
        lambda spec: json.dumps(spec | {"context": SETTINGS}),
        lambda spec: ts.KvStore.Spec(spec | SETTINGS),
        lambda spec: ts.KvStore.open(spec, context=ts.Context(SETTINGS)).result(),
        lambda spec: {
            **spec,
            **SETTINGS,
            "file_io_sync": "file_io_sync#mine",
            "context": {"file_io_sync#mine": False},
        },
    ],
    ids=["direct", "in its context", "a Spec", "an open KvStore", "by name"],
)
def test_a_file_specs_settings_reach_its_files_and_arrays_in_a_pickle_too(form, store):
    mcmc = walk(store=form({"driver": "file", "path": str(store)}))
    assert mcmc.path == store
    table = pickle.loads(pickle.dumps(mcmc.to_run()))._posterior.draws.table
    for kv in (table.array(0).kvstore, table.location.child("posterior")._kv):
        in_use = kv.spec(unbind_context=True).to_json()
        assert {name: in_use[name] for name in SETTINGS} == SETTINGS
    assert "'file_io_sync': False" in table.location.as_argument


@pytest.mark.full
@pytest.mark.parametrize("path", ["./run.zarr", "a/../run.zarr", Path("run.zarr"), "run.zarr//"])
def test_a_file_spec_takes_any_path(path, store, monkeypatch):
    monkeypatch.chdir(store.parent)
    assert Location({"driver": "file", "path": path, **SETTINGS}).path == store
    with options(store={"driver": "file", "path": path}):
        monkeypatch.chdir("/")
        assert walk().path == store / "000-mcmc.zarr"


def test_writes_that_are_not_atomic_are_replaced_with_a_warning(store):
    spec = {"driver": "file", "path": str(store), "file_io_locking": {"mode": "non_atomic"}}
    with pytest.warns(LowMemWarning, match='destroy committed draws. The mode "none"'):
        assert "'mode': 'none'" in Location(spec).as_argument


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_the_store_option_takes_a_spec(form, tmp_path):
    with options(store=form({"driver": "file", "path": str(tmp_path), **SETTINGS})):
        mcmc = walk()
    assert mcmc.path == tmp_path / "000-mcmc.zarr"
    assert "'file_io_sync': False" in mcmc._posterior.draws.table.location.as_argument


@pytest.mark.parametrize(
    "store, message",
    [
        ("https://127.0.0.1/run", "Cannot use a https:// store"),
        ({"driver": "memory"}, "the 'memory' driver"),
        ("s3://", "not a valid name"),
        ("s3://key:hunter2@runs/a", "credentials in the environment"),
        ({**SPEC, "endpoint": "http://key:hunter2@127.0.0.1"}, "no credentials"),
        ({**SPEC, "secret": "hunter2"}, "not a TensorStore kvstore spec"),
        ({**SPEC, "use_conditional_write": False}, "needs conditional writes"),
        ({"driver": "file", "file_io_locking": {"mode": "lockfil"}}, '"lockfile".*"lockfil"'),
        ('{"driver": "file", path: "hunter2"}', "spec in JSON"),
        ("s3://runs/a/../b", "cannot have"),
        (Path("s3://runs/a"), "as a str"),
    ],
)
def test_a_bad_address_is_refused_without_repeating_a_secret(store, message):
    with pytest.raises(ValueError, match=message) as caught:
        Location(store)
    assert "hunter2" not in str(caught.value)
