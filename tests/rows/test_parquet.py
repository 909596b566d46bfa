"""`open_rows`, and reading stored columns of every kind."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore as ts
import zarr

from numpyro_lowmem import open_rows
from numpyro_lowmem._rows import parquet
from numpyro_lowmem._runtime.stored_arrays import is_stored, native_dtype, read_rows, take_rows

ROWS = 100
FRAME = pd.DataFrame(
    {
        "y": np.linspace(0, 1, ROWS),
        "count": np.arange(ROWS, dtype=np.int16),
        "x": list(np.arange(3 * ROWS, dtype=np.float32).reshape(-1, 3)),
        "state": np.resize(["WY", "AL", "OH"], ROWS),
        "year": 2020 + np.arange(ROWS) // 40,
    }
)
EXPECTED = {name: np.stack(FRAME[name].to_numpy()) for name in ("y", "count", "x", "year")}
EXPECTED["state"] = np.resize(np.int32([2, 0, 1]), ROWS)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 56)
    FRAME.to_parquet(tmp_path / "rows.parquet", row_group_size=30)
    return tmp_path / "rows.parquet"


def test_files_folders_and_lists_give_the_same_columns(path):
    FRAME.to_parquet(by_pandas := path.with_name("pandas"), partition_cols=["year"])
    (by_pandas / "_SUCCESS").touch()
    pl.from_pandas(FRAME).write_parquet(by_polars := path.with_name("polars"), partition_by="year")
    FRAME[:40].to_parquet(first := path.with_name("first.parquet"))
    FRAME[40:].to_parquet(rest := path.with_name("a=b"), partition_cols=["year"])
    for source in path, str(by_pandas), by_polars, [first, rest]:
        data = pickle.loads(pickle.dumps(open_rows(source)))
        assert set(data) == set(EXPECTED) and data["state"].categories == ["AL", "OH", "WY"]
        for name, values in EXPECTED.items():
            assert is_stored(data[name]) and data[name].shape == values.shape
            np.testing.assert_array_equal(np.asarray(data[name]), values, strict=True)


def test_any_range_is_read_from_any_thread(path):
    column = open_rows(path)["x"]
    ranges = np.sort(np.random.default_rng(0).integers(0, ROWS + 9, (300, 2))).tolist()
    with ThreadPoolExecutor(4) as pool:
        for (start, stop), rows in zip(
            ranges, pool.map(lambda ends: read_rows(column, *ends), ranges), strict=True
        ):
            np.testing.assert_array_equal(rows, EXPECTED["x"][start:stop])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(column))[-5:], EXPECTED["x"][-5:])
    with pytest.raises(TypeError, match="'x' is read by ranges"):
        column[::2]


def test_passes_side_by_side_each_decode_a_row_once(path, monkeypatch):
    column, decoded, usual = open_rows(path)["y"], [], parquet.to_numeric
    monkeypatch.setattr(parquet, "to_numeric", lambda x: decoded.append(len(x)) or usual(x))
    for start in range(0, ROWS + 50, 5):
        for at in start, start - 50:
            if 0 <= at < ROWS:
                read_rows(column, at, at + 5)
    assert sum(decoded) == 2 * ROWS


def test_text_is_coded_with_one_line_or_by_the_categories_given(path, capsys):
    data = open_rows(path)
    assert data["state"] is data["state"]
    assert capsys.readouterr().err.count("codes, which count from 0: 'AL', 'OH', 'WY'") == 1
    given = {"state": ["WY", "TX", "OH", "AL"]}
    assert open_rows(path, categories=given)["state"][:3].tolist() == [0, 3, 2]
    FRAME.astype({"state": "category"}).to_parquet(path)
    assert open_rows(path, categories=given)["state"][:3].tolist() == [0, 3, 2]
    with pytest.raises(ValueError, match="'state' holds 'OH', which is not among its categories"):
        np.asarray(open_rows(path, categories={"state": ["AL", "WY"]})["state"])


def test_partitions_keep_their_types(tmp_path):
    frame = pd.DataFrame({"dose": [0.5, 1.5], "city": ["Ulm/Do", "Bonn"], "y": [1.0, 2.0]})
    frame.to_parquet(tmp_path, partition_cols=["dose", "city"])
    data = open_rows(tmp_path)
    assert data["dose"][:].tolist() == [0.5, 1.5] and data["city"][:].tolist() == [1, 0]
    assert data["city"].categories == ["Bonn", "Ulm/Do"]


@pytest.mark.parametrize(
    "last, text",
    [
        ({"v": [1, None]}, "has missing values"),
        ({"v": ["a", None]}, "has missing values"),
        ({"v": [[1], [1, 2]]}, "holds lists"),
        ({"v": pd.date_range("2020", periods=2)}, "holds dates"),
    ],
)
def test_a_fault_in_the_last_row_is_named_when_the_column_is_used(path, last, text):
    pq.write_table(pa.table(last), path, row_group_size=1)
    column = open_rows(path)["v"]
    with pytest.raises(ValueError, match=f"'v' ({text}|changes)"):
        column * 2


def test_bad_input_is_named(path):
    (other := path.with_name("rows.csv")).write_text("a,b\n1,2\n")
    FRAME[["y"]].to_parquet(narrow := path.with_name("y.parquet"))
    (empty := path.with_name("empty")).mkdir()
    for source, error, text in [
        (other, ValueError, "must be a Parquet file"),
        ([path, narrow], ValueError, "Only some of the Parquet files have 'count'"),
        (empty, ValueError, "no rows"),
        (path.with_name("absent"), FileNotFoundError, "absent"),
        (FRAME, TypeError, "takes a path"),
    ]:
        with pytest.raises(error, match=text):
            open_rows(source)
    with pytest.raises(KeyError, match="Did you mean 'year'"):
        open_rows(path)["years"]
    column = open_rows(path)["y"]
    FRAME[:50].to_parquet(path)
    with pytest.raises(ValueError, match="has changed since"):
        column[:]


@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">i4"])
def test_stored_arrays_are_read_in_the_native_byte_order(dtype, tmp_path):
    values = np.arange(40).reshape(20, 2).astype(dtype)
    np.save(tmp_path / "x.npy", values)
    zarr.create_array(tmp_path / "x.zarr", data=values, zarr_format=2)
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(tmp_path / "x.zarr")}}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = values
        stored = np.load(tmp_path / "x.npy", mmap_mode="r"), zarr.open(tmp_path / "x.zarr")
        for array in *stored, file["x"], ts.open(spec).result():
            native, rows = values.astype(dtype[1:]), np.array([7, 2, 7])
            assert is_stored(array) and native_dtype(array) == native.dtype
            np.testing.assert_array_equal(read_rows(array, 15, 30), native[15:], strict=True)
            np.testing.assert_array_equal(take_rows(array, rows), native[rows], strict=True)
