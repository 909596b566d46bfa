"""A file system's errors, made for real: each has its remedy, and those that pass are retried."""

import contextlib
import ctypes
import errno
import os
import resource
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from numpyro_lowmem import StoreError, open_run
from numpyro_lowmem._cli.info import store_report
from numpyro_lowmem._store import backends, lease, target
from numpyro_lowmem._store.errors import Failure
from numpyro_lowmem._store.location import Location
from tests import processes
from tests.failures.calls import DRIVERS, fails_and_resumes, finishes, sample
from tests.support import assert_same_run, snapshot, stop_after, walk

NOBODY = 65534


@contextlib.contextmanager
def failing(call, part, error, times=10**9, every=1):
    """It works only `on_a_faulty_disk`. The pauses between tries are left out."""
    disk = ctypes.CDLL(None)
    disk.fail(call.encode(), str(part).encode(), error, times, every)
    try:
        with mock.patch.object(backends, "RETRY_DELAYS", (0,) * len(backends.RETRY_DELAYS)):
            yield disk.failed
    finally:
        disk.fail(b"", b"", 0, 0, 1)
        backends._cached_file_system.cache_clear()


@contextlib.contextmanager
def limited(kind, most):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


@contextlib.contextmanager
def not_permitted(store):
    (store / ".lowmem").chmod(0)
    if is_root := os.geteuid() == 0:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        (store / ".lowmem").chmod(0o755)


@contextlib.contextmanager
def replaced_by_a_file(folder):
    aside = folder.rename(folder.with_name("aside"))
    folder.touch()
    yield
    folder.unlink()
    aside.rename(folder)


FAULTS = {
    "lacks the permission": not_permitted,
    "file stands where a directory should": lambda store: replaced_by_a_file(store / ".lowmem"),
    "disk is full": lambda store: failing("write", store, errno.ENOSPC),
    "quota": lambda store: failing("sync", store, errno.EDQUOT),
    "ulimit -f": lambda store: limited(resource.RLIMIT_FSIZE, 100),
    "ulimit -n": lambda store: failing("open", store, errno.ENFILE),
    "read-only": lambda store: failing("rename", store, errno.EROFS),
    "keeps failing": lambda store: failing("read", store, errno.EIO),
    '"mode": "lockfile"': lambda store: failing("lock", store, errno.ENOSYS),
}


def meet_a_lasting_fault(driver, cause):
    # The words of other faults in its path must decide nothing.
    with tempfile.TemporaryDirectory(prefix="DATA_LOSS No space left [os_error_code='28']") as top:
        os.chmod(top, 0o755)
        store = Path(top, "run.zarr")
        return fails_and_resumes(driver, store, FAULTS[cause](store))


@pytest.mark.full_but("sample-ulimit -n")
@pytest.mark.parametrize(
    "driver, cause",
    [*((sample, cause) for cause in FAULTS), *((d, "keeps failing") for d in DRIVERS[1:])],
)
def test_each_error_has_its_own_remedy_and_the_run_then_resumes(driver, cause, on_a_faulty_disk):
    during, before = on_a_faulty_disk(meet_a_lasting_fault, driver, cause)
    assert [other for other in FAULTS if other in during] == [cause]
    assert 'if_exists="resume"' in during
    assert cause in before or "cannot be written" in before


def run_out_of_descriptors(store):
    finishes(sample, store.with_name("first.zarr"))  # so that nothing is left to import
    fault = limited(resource.RLIMIT_NOFILE, 3)
    print(*fails_and_resumes(sample, store, fault), sep="\n")


@pytest.mark.full
def test_running_out_of_descriptors_is_not_a_full_disk(store):
    said = processes.run(run_out_of_descriptors, store)
    assert "Too many open files. No more files can be opened" in said and "full" not in said


@pytest.mark.full
@pytest.mark.parametrize("folder", ["posterior", "posterior/a", "posterior/a/c"])
def test_a_file_in_the_place_of_the_draws_is_named_to_readers_and_writers(folder, store):
    walk(store=store, block_size=10, callback=stop_after(3))
    with replaced_by_a_file(store / folder):
        for use in (open_run(store).to_numpy, lambda: walk(store=store, if_exists="resume")):
            with pytest.raises(StoreError, match="file stands where") as caught:
                use()
            assert "overwrite" not in str(caught.value)
    assert_same_run(walk(store=store, if_exists="resume"), walk())


def meet_passing_faults(driver, store, call, error):
    with failing(call, store, error, every=7 if call == "open" else 3, times=12) as count:
        finishes(driver, store)
        finishes(driver, store)
        assert store_report(store, verify=True)["damaged"] == []
        driver(store=store, if_exists="overwrite")
        return count()


@pytest.mark.full
@pytest.mark.parametrize(
    "call", ["open", "read", "write", "sync", "rename", "lock", "stat", "list"]
)
def test_an_error_that_passes_is_not_noticed(call, store, on_a_faulty_disk):
    error = errno.ESTALE if call in ("open", "read", "stat") else errno.EIO
    assert on_a_faulty_disk(meet_passing_faults, sample, store, call, error) > 3


def fail_after_the_rename(store):
    location = Location(store)
    first = location.write("record", b"1")
    with failing("sync", store, errno.EIO, every=2, times=1) as count:  # the directory's
        second = location.write("record", b"2", if_equal=first)
        assert count() == 1 and location.read_versioned("record") == (b"2", second)
    assert not location.write("record", b"3", if_equal=first)


def test_a_swap_that_is_repeated_after_it_took_effect_succeeds(store, on_a_faulty_disk):
    on_a_faulty_disk(fail_after_the_rename, store)


def verify_and_overwrite_unreadable(store):
    walk(store=store)
    before = snapshot(store)
    for part, use in [
        ("/c/", lambda: store_report(store, verify=True)),
        ("commit-", lambda: store_report(store, verify=True)),
        ("manifest", lambda: walk(store=store, if_exists="overwrite")),
    ]:
        with failing("read", part, errno.EIO), pytest.raises(StoreError, match="keeps failing"):
            use()
    assert snapshot(store) == before


def test_a_file_that_cannot_be_read_is_not_taken_for_damaged(store, on_a_faulty_disk):
    on_a_faulty_disk(verify_and_overwrite_unreadable, store)


def without_locks_or_syncs(store, settings):
    spec = {"driver": "file", "path": str(store), **settings}
    with failing("lock" if "file_io_locking" in settings else "sync", store, errno.ENOSYS) as count:
        for number, driver in enumerate(DRIVERS):
            finishes(driver, spec | {"path": f"{store}/{number}"})
        return count()


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"file_io_locking": {"mode": "lockfile"}},
        {"file_io_locking": {"mode": "none"}},
        {"file_io_sync": False},
    ],
    ids=str,
)
def test_a_spec_avoids_the_calls_that_a_file_system_lacks(settings, store, on_a_faulty_disk):
    assert on_a_faulty_disk(without_locks_or_syncs, store, settings) == 0


def follow_the_advice_on_locks(store):
    spec = {"driver": "file", "path": store, "file_io_locking": {"mode": "lockfile"}}
    with failing("lock", store, errno.ENOLCK), mock.patch.object(target, "LEASE_SECONDS", 0.1):
        with pytest.raises(StoreError, match='"mode": "lockfile"'):
            walk(store=store)
        finishes(sample, spec)


def test_lock_files_work_where_a_first_try_without_them_has_failed(store, on_a_faulty_disk):
    on_a_faulty_disk(follow_the_advice_on_locks, store)


def test_a_store_that_was_moved_away_is_not_damaged(store):
    mcmc = walk(store=store, collect_fields={"z.b": "moments"})
    run = open_run(store)
    store.rename(store.with_name("aside"))
    for read in (mcmc.get_moments, run.get_moments, run.to_numpy, lambda: run.groups):
        with pytest.raises(StoreError, match="moved or deleted") as caught:
            read()
        assert "damaged" not in str(caught.value)


def test_a_copy_that_fails_is_not_said_to_resume(store):
    run = walk().to_run()
    with limited(resource.RLIMIT_FSIZE, 500), pytest.raises(StoreError) as caught:
        run.save(store)
    assert "cannot be resumed: delete" in str(caught.value) and "if_exists" not in str(caught.value)


@pytest.mark.full
def test_a_killed_writers_lock_files_are_broken_and_a_live_one_is_not(store, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    locking = {"mode": "lockfile", "acquire_timeout": "0.1s"}
    spec = {"driver": "file", "path": str(store), "file_io_locking": locking}
    walk(store=spec, block_size=10, callback=stop_after(3))
    dead = [".lowmem/writer.json", ".lowmem/draws/commit-0", "posterior/a/c/0/0/0"]
    for key in (*dead, "notes.txt"):
        (store / f"{key}.__lock").touch()
    live = store / ".lowmem/draws/commit-1.__lock"
    live.touch()
    with (
        mock.patch("numpyro_lowmem._store.lease.log_message", lambda _: os.utime(live, (1, 1))),
        pytest.raises(StoreError, match="commit-1.__lock.*may have left its lock"),
    ):
        walk(store=spec, if_exists="resume")
    assert_same_run(walk(store=spec, if_exists="resume"), walk())
    assert [lock.name for lock in store.rglob("*.__lock")] == ["notes.txt.__lock"]


def test_codes_are_read_from_the_end_of_an_error_alone():
    words = "NOT_FOUND: Failed to open \"a [os_error_code='28']\": gone"
    body = r"[http_response_body='<Code>SlowDown</Code>it\'s [os_error_code=\'5\']']"
    assert Failure.of(ValueError(words)) == Failure(words, "NOT_FOUND")
    found = Failure.of(ValueError(f"{words} {body} [http_response_code='503']"))
    assert found == Failure(words, "NOT_FOUND", None, 503, "SlowDown")
