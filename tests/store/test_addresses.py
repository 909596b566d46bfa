"""Naming an object store, and refusing one that is unsafe. Nothing here leaves loopback."""

import hashlib
import http.server
import json
import pickle
import socket
import threading
from pathlib import Path

import pytest
import tensorstore as ts

from numpyro_lowmem import StoreError, open_run
from numpyro_lowmem._store.location import Location
from tests.support import assert_same_run, walk

SPEC = {"driver": "s3", "bucket": "runs", "endpoint": "http://127.0.0.1:1", "aws_region": "r"}


@pytest.fixture(autouse=True)
def _dummy_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    for name, value in {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:2",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy-access-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)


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
        ("s3://runs/a/../b", "cannot have"),
        (Path("s3://runs/a"), "as a str"),
    ],
)
def test_a_bad_address_is_refused_without_repeating_a_secret(store, message):
    with pytest.raises(ValueError, match=message) as caught:
        Location(store)
    assert "hunter2" not in str(caught.value)


def test_an_endpoint_that_is_down_is_reported_after_a_few_tries():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        spec = {**SPEC, "endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}", "path": "a"}
        with pytest.raises(StoreError, match="does not answer.*resume"):
            walk(store=spec)


def test_a_service_that_ignores_conditions_is_refused_and_left_empty():
    objects = {}

    class Careless(http.server.BaseHTTPRequestHandler):
        def reply(self, status, body=b"", tagged=b""):
            self.send_response(status)
            self.send_header("ETag", f'"{hashlib.md5(tagged).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            if "list-type" in self.path:
                return self.reply(200, b"<ListBucketResult></ListBucketResult>")
            body = objects.get(self.path)
            return self.reply(404) if body is None else self.reply(200, body, body)

        def do_PUT(self):
            objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(200, tagged=objects[self.path])

        def do_DELETE(self):
            del objects[self.path]
            self.reply(204)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(StoreError, match="does not honour conditional writes"):
                walk(store={**SPEC, "endpoint": f"http://127.0.0.1:{server.server_port}"})
        finally:
            server.shutdown()
    assert not objects
