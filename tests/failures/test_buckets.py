"""A service's errors are told apart by their codes. Nothing here leaves loopback."""

import collections
import contextlib
import itertools
import json
import pickle
import re
import socket

import numpy as np
import pytest

from numpyro_lowmem import SampleCollector, StoreError, open_run
from numpyro_lowmem._cli import main
from numpyro_lowmem._store import backends, location
from tests.failures.calls import DRIVERS, fails_and_resumes, finishes, sample
from tests.support import assert_same_run, walk

REFUSALS = {
    (400, "InvalidRequest"): "rejects the request",
    (400, ""): "rejects the request",
    (400, "ExpiredToken"): "credentials were refused",
    (400, "AuthorizationHeaderMalformed"): "in another region",
    (301, "PermanentRedirect"): "in another region",
    (403, "AccessDenied"): "credentials were refused",
    (403, "RequestTimeTooSkewed"): "clock",
    (404, "NoSuchBucket"): "There is no bucket 'runs'",
    (404, ""): "There is no bucket 'runs'",
    (500, "InternalError"): "does not answer as it should",
    (503, "SlowDown"): "overloaded or unavailable",
    (507, "XMinioStorageFull"): "bucket is full",
}


@contextlib.contextmanager
def refusing(service, refusal):
    before, service.refusal = service.refusal, refusal
    yield
    service.refusal = before


@pytest.mark.full_but("(400, '')")
@pytest.mark.parametrize("refusal", REFUSALS, ids=str)
def test_each_refusal_has_its_own_remedy_and_the_run_then_resumes(refusal, service):
    store, fault = service.spec(), lambda: refusing(service, lambda *_: refusal)
    messages = fails_and_resumes(sample, store, fault())
    draws = open_run(store).get_samples(lazy=True)["a"]
    with fault(), pytest.raises(StoreError) as caught:
        draws.mean(0)
    for text in (*messages, str(caught.value)):
        assert [cause for cause in {*REFUSALS.values()} if cause in text] == [REFUSALS[refusal]]
        assert "overwrite" not in text


@pytest.mark.full
@pytest.mark.parametrize("driver", DRIVERS[1:])
def test_the_other_drivers_resume_after_writes_are_refused(driver, service):
    fault = refusing(service, lambda method, _: method == "PUT" and (403, "AccessDenied"))
    for text in fails_and_resumes(driver, service.spec(), fault):
        assert "credentials were refused" in text


@pytest.mark.full
@pytest.mark.parametrize("driver", DRIVERS)
def test_a_404_to_writes_alone_is_not_taken_for_another_writer(driver, service, monkeypatch):
    monkeypatch.setattr(location, "_SLOW_WRITE_SECONDS", 0.2)
    fault = refusing(service, lambda method, _: method == "PUT" and (404, "NoSuchBucket"))
    for text in fails_and_resumes(driver, service.spec(), fault):
        assert "There is no bucket" in text


@pytest.mark.full
@pytest.mark.parametrize("part", ["/c/", "commit-", "manifest", "zarr.json"])
def test_an_object_that_is_listed_and_not_found_is_no_damage(part, service):
    finishes(sample, service.spec())
    with (
        refusing(service, lambda _, key: part in key and (404, "NoSuchKey")),
        pytest.raises(StoreError, match=r"lists it, and answers 404 for it[^`]*$"),
    ):
        open_run(service.spec()).get_samples()


@pytest.mark.full
@pytest.mark.parametrize("part", ["/c/", "commit-"])
def test_verifying_does_not_call_a_file_damaged_that_it_cannot_reach(part, service, capsys):
    finishes(sample, service.spec())
    with refusing(service, lambda _, key: part in key and (503, "SlowDown")):
        assert main(["info", "--verify", json.dumps(service.spec())]) == 1
    said = "".join(capsys.readouterr())
    assert "overloaded" in said and "damaged" not in said


@pytest.mark.full
@pytest.mark.parametrize("refusal", [(503, "SlowDown"), (404, "NoSuchKey")], ids=str)
def test_a_refusal_that_passes_is_not_noticed(refusal, service):
    finishes(sample, service.spec())
    asked = set()
    with refusing(service, lambda _, key: key and key not in asked and (asked.add(key) or refusal)):
        run = open_run(service.spec())
        run.get_samples(lazy=True)["a"][:40].mean(0)
    assert len(asked) > 4


@pytest.mark.full
@pytest.mark.parametrize("fault", ["its reply is lost", "it gets a 404"])
def test_every_other_conditional_write_may_go_wrong(fault, service):
    turns = collections.defaultdict(lambda: itertools.cycle([True, False]))
    if fault == "its reply is lost":
        service.loses_reply = lambda key: next(turns[key])
    else:

        def refusal(method, key):
            is_swap = "commit-" in key and key in service.objects
            is_conditional = is_swap or re.search("probe-[0-9a-f]|writer", key)
            return method == "PUT" and is_conditional and next(turns[key]) and (404, "")

        service.refusal = refusal
    finishes(sample, service.spec())
    assert len(turns) > 3 and not any("probe" in key for key in service.objects)


@pytest.mark.full
@pytest.mark.parametrize("length", [0, 100])
def test_an_object_that_was_cut_short_is_damage(length, service):
    finishes(sample, service.spec())
    key = "run/posterior/a/c/0/0/0"
    service.objects[key] = service.objects[key][:length]
    with pytest.raises(StoreError, match="damaged"):
        open_run(service.spec()).get_samples()


@pytest.mark.full
def test_a_bucket_in_another_region_than_the_machines_is_found(service):
    service.region = "eu-north-1"
    mcmc = walk(store=service.spec())
    for run in (mcmc, pickle.loads(pickle.dumps(mcmc)), open_run(mcmc.path)):
        assert_same_run(run, walk())


def test_a_draw_that_is_too_large_for_an_object_is_refused_beforehand(service, monkeypatch):
    monkeypatch.setitem(backends.MAX_OBJECT_BYTES, "s3", 2**22)
    with pytest.raises(ValueError, match="'x' takes 4.* MiB.*at most 4.0 MiB.*moments"):
        SampleCollector(1, store=service.spec()).append({"x": np.zeros((1, 2**20), "f4")})
    assert not service.objects


@pytest.mark.full
def test_an_endpoint_that_is_down_is_reported_after_a_few_tries(service):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        spec = service.spec(endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}")
        del spec["s3_request_retries"]
        with pytest.raises(StoreError, match="does not answer.*resume"):
            walk(store=spec)


@pytest.mark.parametrize("says_so", [False, True])
def test_a_service_that_ignores_conditions_is_refused_and_left_empty(says_so, service):
    service.honours_conditions = False
    service.refusal = lambda method, _: says_so and method == "PUT" and (501, "NotImplemented")
    with pytest.raises(StoreError, match="does not honour conditional writes"):
        walk(store=service.spec())
    assert not service.objects
