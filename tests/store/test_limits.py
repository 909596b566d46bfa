"""A store is someone else's input: it is held to stated limits, and its names stay text."""

import json
import os
import zlib

import numpy as np
import pytest

from numpyro_lowmem import SampleCollector, StoreError, open_run, print_summary
from numpyro_lowmem._cli import main
from numpyro_lowmem._store import manifest

MANIFEST = ".lowmem/draws/manifest.json"


def collect(store, name="mu", **settings):
    with SampleCollector(8, store=store, **settings) as collector:
        collector.append({name: np.arange(16.0).reshape(8, 2)})


def assert_refused(store, text, capsys):
    for attempt in (open_run, lambda store: collect(store, if_exists="resume")):
        with pytest.raises(StoreError, match=text):
            attempt(store)
    assert main(["info", str(store)]) == 1 and "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "path, value",
    [
        ("layout.num_chains", 10**12),
        ("layout.num_chains", 0),
        ("layout.num_draws", -1),
        ("layout.num_draws", 10**30),
        ("layout.num_draws", 8.5),
        ("layout.lane_width", 0),
        ("layout.block_size", "8"),
        ("fields.0.shape", [10**9, 10**9]),
        ("fields.0.shape", [1] * 100),
        ("fields.0.dtype", "object"),
        ("fields.0.name", ["mu"]),
        ("fields.0.group", "../elsewhere"),
        ("fields.0.array.name", ".."),
        ("fields.0.array.chunk", [0, 0, 0]),
        ("fields.0.array.shard", [1, 10**11, 2]),
        ("tree", 7),
        ("info", []),
    ],
    ids=str,
)
def test_an_absurd_manifest_is_refused_at_once(path, value, store, capsys):
    collect(store)
    body = place = json.loads((store / MANIFEST).read_text())
    *outer, last = path.split(".")
    for key in outer:
        place = place[int(key) if key.isdigit() else key]
    place[last] = value
    del body["crc32"]
    body["crc32"] = zlib.crc32(json.dumps(body).encode())
    (store / MANIFEST).write_text(json.dumps(body))
    assert_refused(store, "Cannot read .*manifest.json", capsys)


@pytest.mark.parametrize("file", [MANIFEST, "zarr.json"])
def test_metadata_that_is_too_deep_or_too_large_is_refused(file, store, capsys):
    collect(store)
    (store / file).write_text("[" * 200_000)
    assert_refused(store, "nested more than|unreadable", capsys)
    os.truncate(store / file, manifest.MAX_JSON_BYTES + 1)
    assert_refused(store, "the limit is 256", capsys)


def test_what_could_not_be_read_back_is_not_written(store, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_VALUES_IN_A_DRAW", 1)
    with pytest.raises(ValueError, match="exceed a limit"):
        collect(store)
    assert not store.exists()


@pytest.mark.parametrize("sign", ["\x1b[2J", "\r", "\n", "\x9b", "\u202e", "\x07"], ids=ascii)
def test_a_name_cannot_drive_the_terminal(sign, store, capsys):
    collect(store, f"a{sign}b")
    main(["info", str(store)]), main(["summary", str(store)])
    run = open_run(store)
    print_summary(run), print(run)
    printed = "".join(capsys.readouterr())
    assert f"a{sign}b" not in printed and printed.count(ascii(f"a{sign}b")[1:-1]) >= 3
    assert list(run.get_samples()) == [f"a{sign}b"]
