"""A checkpoint that is too large for one object."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from numpyro_lowmem import SampleCollector, StoreError, open_run
from numpyro_lowmem._cli.info import store_report
from numpyro_lowmem._store import records
from numpyro_lowmem._store.location import Location
from tests.failures.calls import fails_and_resumes, fit, sample
from tests.failures.test_buckets import refusing
from tests.support import assert_identical, assert_same_run, stop_after, walk

LARGE = {"size": 2000, "block_size": 10, "collect_fields": {"z.a": "moments"}}
FIXTURE = Path(__file__).parents[1] / "fixtures/format-2.zarr"


def parts_in(service):
    return sorted(key for key in service.objects if ".part-" in key)


def moments(run):
    return vars(run.get_moments(True)["a"])


@pytest.mark.parametrize("seed", range(20))
def test_any_arrays_are_cut_into_full_parts_and_a_rest(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(records, "PART_BYTES", 4)
    payloads = [memoryview(rng.bytes(size)) for size in rng.integers(0, 10, 4)]
    whole = b"".join(payloads)
    assert list(records._cut_into_parts(payloads)) == [
        whole[at : at + 4] for at in range(0, len(whole), 4)
    ]


@pytest.mark.full
@pytest.mark.parametrize("by_workers", [False, True])
def test_it_resumes_and_leaves_only_the_last_parts(by_workers, service, monkeypatch):
    service.most_bytes, store = 20_000, service.spec()
    with pytest.raises(StoreError, match="takes no object of this size"):
        walk(store=store, **LARGE)
    assert store_report(store)["format_version"] == 1

    monkeypatch.setattr(records, "PART_BYTES", 20_000)
    with ThreadPoolExecutor(2) as pool:
        settings = {"store": store, "if_exists": "resume", "executor": pool if by_workers else None}
        walk(callback=stop_after(3), **settings, **LARGE)
        ours, whole = walk(**settings, **LARGE), walk(**LARGE)
    assert 0 < ours.timing.steps < whole.timing.steps
    for run in (ours, open_run(store)):
        assert_same_run(run, whole)
        assert_identical(moments(run), moments(whole))
    report = store_report(store, verify=True)
    assert (report["format_version"], report["damaged"]) == (2, [])
    assert len(parts_in(service)) == 2 * 3

    walk(store=store, if_exists="overwrite")
    assert not parts_in(service) and store_report(store)["format_version"] == 1


@pytest.mark.full_but("('PUT', '-1')-sample")
@pytest.mark.parametrize("driver", [sample, fit])
@pytest.mark.parametrize("step", [("PUT", "-1"), ("PUT", "commit-0"), ("DELETE", "")], ids=str)
def test_a_failure_at_any_step_of_a_commit_loses_nothing(driver, step, service, monkeypatch):
    monkeypatch.setattr(records, "PART_BYTES", 40)

    def refusal(method, key):
        is_step = method == step[0] and "/commit-" in key and key.endswith(step[1])
        return is_step and (403, "AccessDenied")

    fails_and_resumes(driver, service.spec(), refusing(service, refusal))
    commits = {key.rpartition("-")[0] for key in parts_in(service)}
    assert len(commits) == (2 if driver is sample else 1)


def test_a_reader_whose_parts_are_replaced_reads_the_new_ones(service, monkeypatch):
    monkeypatch.setattr(records, "PART_BYTES", 100)
    rows, read = np.arange(40.0).reshape(4, 10), records.read_parts
    with SampleCollector(4, store=service.spec(), collect_fields={"x": "moments"}) as collector:
        collector.append({"x": rows[:2]})
        collector.flush()

        def read_after_a_commit(*arguments):
            monkeypatch.setattr(records, "read_parts", read)
            collector.append({"x": rows[2:]})
            collector.flush()
            return read(*arguments)

        monkeypatch.setattr(records, "read_parts", read_after_a_commit)
        assert_identical(open_run(service.spec()).get_moments()["x"].mean, rows.mean(0))


def test_a_late_cleanup_spares_a_successors_parts(service):
    location, key = Location(service.spec()), "commit-1"
    old, own, later = (records.Parts(serial, "ab", 1) for serial in (9, 10, 11))
    others = [*own.keys(key), *later.keys(key), *old.keys("commit-10"), "commit-1.notes"]
    location.write_all(dict.fromkeys([*old.keys(key), *others], b"1"))
    records.delete_outdated_parts(location, key, 10, own)
    assert sorted(location.keys()) == sorted(others)


@pytest.mark.filterwarnings("ignore::numpyro_lowmem.LowMemWarning")  # of another machine
def test_the_stored_example_of_format_2_opens_whole_and_resumes(store):
    shutil.copytree(FIXTURE, store)
    run, expected = open_run(store), json.loads(FIXTURE.with_suffix(".json").read_text())
    assert run.get_samples(True)["b"].tolist() == expected["b"]
    assert run.get_moments(True)["a"].mean.tolist() == expected["a"]

    settings = {"block_size": 10, "collect_fields": {"z.a": "moments"}}
    ours = walk(store=store, if_exists="resume", **settings)
    assert ours.timing.steps == 40 and not list(store.rglob("*.part-*"))
    np.testing.assert_allclose(moments(ours)["mean"], moments(walk(**settings))["mean"], 1e-4)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(bytes(64))])
def test_a_part_that_is_lost_or_changed_is_damage(harm, store):
    shutil.copytree(FIXTURE, store)
    harm(next(store.rglob("commit-1.part-*-0")))
    assert store_report(store, verify=True)["damaged"] == [".lowmem/draws/commit-1"]
    with pytest.raises(StoreError, match="damaged"):
        open_run(store).get_moments()
