"""One contract, for the host store and the disk store alike."""

import numpy as np
import pytest

from numpyro_lowmem._arrays.sources import whole_region
from numpyro_lowmem._store.host import HostTable
from numpyro_lowmem._store.location import Location
from numpyro_lowmem._store.manifest import Manifest
from numpyro_lowmem._store.schema import Commit, Field, Layout, Schema
from numpyro_lowmem._store.target import Target, open_table
from tests.support import assert_identical

FIELDS = (
    Field("scalar", "posterior", (), "float64", "float64"),
    Field("wide", "posterior", (3, 9001), "float32", "float32"),
    Field("empty", "posterior", (0, 2), "float32", "float32"),
    Field("count", "posterior", (2,), "int64", "int64"),
    Field("narrow", "posterior", (4,), "float32", "float16"),
    Field("flag", "sample_stats", (), "bool", "bool"),
)
CHAINS, DRAWS = 4, 23
_rng = np.random.default_rng(0)
VALUES = [(_rng.normal(size=(CHAINS, DRAWS, *f.shape)) * 9).astype(f.stored) for f in FIELDS]


@pytest.fixture(params=[("host", 1), ("disk", 1), ("host", 2), ("disk", 2)], ids=str)
def table(request, store):
    kind, width = request.param
    schema, layout = Schema(FIELDS, list(range(len(FIELDS)))), Layout(CHAINS, DRAWS, 5, width)
    table = (
        HostTable(schema, layout)
        if kind == "host"
        else open_table(Target(Location(store)), Manifest.plan(schema, layout, {}))
    )
    yield table
    if kind == "disk":
        table._lease.release()


def write(table, lane, start, stop, commit=True):
    chains = table.layout.chains(lane)
    table.write(lane, start, {n: values[chains, start:stop] for n, values in enumerate(VALUES)})
    if commit:
        table.commit(lane, Commit(stop, {"step": stop}, {"state/0": np.arange(stop)}))


def read(table, field):
    source = table.source(field, min(table.counts))
    return source.read(whole_region(source.shape))


def test_draws_come_back_however_they_were_cut(table):
    rng = np.random.default_rng(1)
    while min(table.counts) < DRAWS:
        lane = int(np.argmin(table.counts))
        start = table.counts[lane]
        write(table, lane, start, table.layout.next_stop(start, int(rng.integers(1, 7))))
    closed = table.close()
    for number, field in enumerate(FIELDS):
        assert_identical(read(closed, number), VALUES[number].astype(field.dtype))


def test_nothing_is_visible_before_its_commit(table):
    for lane in range(table.layout.num_lanes):
        write(table, lane, 0, 3)
        write(table, lane, 3, 5, commit=lane == 0)
    assert table.counts[:2] == (5, 3)
    assert_identical(read(table, 1), VALUES[1][:, :3])
    commit = table.last_commit(1)
    assert (commit.count, commit.notes, commit.arrays["state/0"].tolist()) == (
        3,
        {"step": 3},
        [0, 1, 2],
    )


def test_widening_keeps_what_was_written_and_then_holds_more(table):
    lanes = range(table.layout.num_lanes)
    for lane in lanes:
        write(table, lane, 0, 3, commit=lane == 0)
    table.widen(4)
    large = np.full((table.layout.lane_width, 1, 4), 1e30, np.float32)
    for lane in lanes:
        table.write(lane, 3, {4: large})
        table.commit(lane, Commit(4))
    assert_identical(read(table, 4)[:, :3], VALUES[4][:, :3].astype(np.float32))
    assert (read(table, 4)[:, 3] == np.float32(1e30)).all()
