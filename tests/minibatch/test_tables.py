"""`fit` on data frames, Arrow tables, structured arrays and Parquet files."""

import functools

import h5py
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr
from numpyro.infer import Trace_ELBO, autoguide

from numpyro_lowmem import LowMemSVI, LowMemWarning, ResumeError, open_rows
from numpyro_lowmem._minibatch import scratch_file
from numpyro_lowmem._minibatch.convert import ModelSignature
from numpyro_lowmem._minibatch.loader import make_loader
from numpyro_lowmem._rows import parquet
from numpyro_lowmem._rows.columns import convert_column, raw_columns
from numpyro_lowmem._runtime.types import Arguments
from tests.support import KEY

ROWS = 60
ARRAYS = {"y": np.arange(ROWS) / 16, "group": (np.arange(ROWS) // 20).astype(np.int32)}
FRAME = pd.DataFrame(
    {
        "y": pd.array(ARRAYS["y"], "Float64"),
        "group": pd.Categorical.from_codes(ARRAYS["group"], ["west", "east", "north", "none"]),
        "note": "text",
        "day": pd.date_range("2020", periods=ROWS),
        "serial": 2**40 + np.arange(ROWS),
    }
).set_axis(pd.MultiIndex.from_product([list("ba"), [7] * 30]))
TABLE = pa.Table.from_pandas(FRAME, preserve_index=False)


def model(y, group):
    means = numpyro.sample("means", dist.Normal(jnp.zeros(3)).to_event())
    numpyro.sample("y", dist.Normal(means[group]), obs=y)


def tolerant(y, group, **unused):
    model(y, group)


def make(model):
    return LowMemSVI(model, autoguide.AutoDelta(model), numpyro.optim.SGD(0.01), Trace_ELBO())


def fit(model, batches, steps=10, **settings):
    return make(model).fit(KEY, steps, batches=batches, batch_size=8, **settings)


def taken(batches, model=model, num_rows=None, steps=16):
    signature = ModelSignature.of(make(model), Arguments((), {}))
    loader = make_loader(batches, 8, num_rows, np.zeros(2, int), signature)
    stack, count = loader.stack(0, steps, steps)
    return {name: stack[name][:count].ravel().tolist() for name in ARRAYS}, loader.num_rows


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 80)
    monkeypatch.setattr(scratch_file, "_PIECE_BYTES", 200)
    pq.write_table(TABLE, tmp_path / "rows.parquet", row_group_size=25)
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize("model", [model, tolerant])
def test_every_table_gives_the_batches_of_a_dict_of_arrays(model, path):
    records = np.zeros(ROWS, [("note", "U3"), ("y", ">f8"), ("group", "i4")])
    records["y"], records["group"] = ARRAYS["y"], ARRAYS["group"]
    np.save(path.with_suffix(".npy"), records)
    halves = [path.with_name("a"), path.with_name("b")]
    pq.write_table(TABLE[:7], halves[0])
    pq.write_table(TABLE[7:], halves[1])
    tables = [FRAME, TABLE, TABLE.to_batches()[0], pa.concat_tables([TABLE[:9], TABLE[9:]])]
    tables += [TABLE.to_pandas(types_mapper=pd.ArrowDtype), path, str(path), pq.ParquetFile(path)]
    tables += [halves, np.load(path.with_suffix(".npy"), mmap_mode="r")]
    tables += [pl.from_arrow(TABLE).cast({"group": pl.Enum(FRAME.group.cat.categories.tolist())})]
    tables += [open_rows(path), {name: open_rows(path)[name] for name in ARRAYS}]
    for table in tables:
        assert taken(table, model) == taken(ARRAYS)

    in_order = {name: np.resize(x, 128).tolist() for name, x in ARRAYS.items()}, ROWS
    assert taken(TABLE.to_batches(7), model) == in_order
    assert taken(lambda: pq.ParquetFile(path).iter_batches(7), model, ROWS) == in_order
    assert taken([records[:9], records[9:]], model, ROWS) == in_order
    assert taken(TABLE.to_reader(7), model, ROWS)[0]["y"] == ARRAYS["y"][:56].tolist()


@pytest.mark.full
def test_a_fit_begun_on_a_frame_resumes_on_parquet_and_other_rows_are_refused(path):
    store = {"store": path.with_name("fit.zarr"), "if_exists": "resume"}
    fit(model, FRAME, 4, **store)
    np.testing.assert_array_equal(fit(model, path, **store).losses, fit(model, ARRAYS).losses)
    pq.write_table(TABLE.take(np.arange(ROWS)[::-1]), path)
    with pytest.raises(ResumeError, match="batches"):
        fit(model, path, 12, **store)


def test_columns_become_plain_numbers_or_say_why_not():
    frame = pd.DataFrame(
        {
            "count": pd.array([4, 5], "Int16"),
            "flag": pd.array([True, False], "boolean"),
            "real": pd.array([None, 2], "Float32"),
            "year": pd.Categorical([2021, 2020]),
            "vector": [[1.0, 2.0], [3.0, 4.0]],
            "gap": pd.array([1, None], "Int64"),
            "unknown": pd.Categorical(["a", None]),
            "ragged": [[1], [2, 3]],
        }
    )
    expected = {"count": np.int16([4, 5]), "flag": [True, False], "real": np.float32([np.nan, 2])}
    expected |= {"year": [2021, 2020], "vector": [[1.0, 2.0], [3.0, 4.0]]}
    for table in frame, pa.Table.from_pandas(frame), pl.from_pandas(frame):
        columns = {
            name: convert_column(values, name) for name, values in raw_columns(table).items()
        }
        for name, values in expected.items():
            np.testing.assert_array_equal(columns[name], values, strict=True)
        for name in "gap", "unknown", "ragged":
            with pytest.raises(ValueError, match=f"'{name}' .*missing"):
                np.asarray(columns[name])
    assert np.shares_memory(convert_column(pa.array(ARRAYS["y"]), "y"), ARRAYS["y"])


def test_a_code_means_the_same_in_every_batch(path, capsys):
    parts = [
        pa.table({"y": [1.0] * 4, "group": pa.array(list(labels)).dictionary_encode()})
        for labels in ("bbab", "caac")
    ]
    with pytest.raises(ValueError, match="'group' has the categories 'c', 'a' in one batch"):
        taken(parts)
    with pq.ParquetWriter(path, parts[0].schema) as writer:
        for part in parts:
            writer.write_table(part)
    for whole in path, pa.concat_tables(parts):
        assert taken(whole, steps=1)[0]["group"] == [0, 0, 1, 0, 2, 1, 1, 2]
    assert "as they come: 'b', 'a', 'c'" in capsys.readouterr().err


def test_stored_arrays_of_either_byte_order_give_the_same_batches(tmp_path):
    swapped = {name: x.astype(x.dtype.newbyteorder(">")) for name, x in ARRAYS.items()}
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.update(swapped)
        assert taken(file) == taken(ARRAYS)
        np.testing.assert_array_equal(fit(model, file).losses, fit(model, ARRAYS).losses)
    stored = {n: zarr.create_array(tmp_path / n, data=x, zarr_format=2) for n, x in swapped.items()}
    assert taken(stored) == taken(ARRAYS)


def test_text_of_every_library_gets_codes_in_sorted_order_with_one_line(path, capsys):
    text = np.array(["west", "east", "north"])[ARRAYS["group"]]
    frame = pd.DataFrame({"y": ARRAYS["y"], "group": text}, index=np.arange(ROWS)[::-1])
    expected = taken({**ARRAYS, "group": np.int32([2, 0, 1])[ARRAYS["group"]]})
    frame.to_parquet(folder := path.with_name("folder"), partition_cols=["group"])
    frame.to_parquet(path, index=False)
    np.save(path.with_suffix(".npy"), text)
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        file["text"] = text.tolist()
        columns = [text, text.tolist(), frame.group, pl.Series(text), file["text"]]
        columns += [np.load(path.with_suffix(".npy"), mmap_mode="r"), text.astype("T")]
        tables = [frame, frame.astype({"group": object}), pl.from_pandas(frame), path]
        tables += [pa.Table.from_pandas(frame, preserve_index=False)]
        for table in *tables, *({**ARRAYS, "group": x} for x in columns):
            assert taken(table) == expected
            assert capsys.readouterr().err.count("from 0: 'east', 'north', 'west'") == 1
    assert sorted(zip(*taken(folder, steps=15)[0].values(), strict=True)) == sorted(
        2 * list(zip(ARRAYS["y"], np.int32([2, 0, 1])[ARRAYS["group"]], strict=True))
    )
    with pytest.raises(ValueError, match="'group' holds text, which cannot be coded one batch"):
        fit(model, [frame[:30], frame[30:]])
    with pytest.raises(ValueError, match="'group' has missing values. Give them a category"):
        fit(model, frame.assign(group=frame.group.shift(-1)))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_is_named_as_such(kind):
    with pytest.raises(ValueError, match="'z' is a sparse matrix"):
        fit(lambda y, z: model(y, z @ jnp.ones(2, int)), {"y": ARRAYS["y"], "z": kind((ROWS, 2))})


def test_a_later_fault_matters_only_in_a_column_that_may_be_read():
    frame = FRAME.assign(count=pd.array([1] * 59 + [None], "Int64"))
    parts = [frame[:30], frame[30:]]
    assert taken(parts, tolerant, ROWS) == taken(TABLE.to_batches(7))
    with pytest.raises(ValueError, match="'count' has missing values"):
        taken(parts, lambda y, **others: others["count"], ROWS)


@pytest.mark.parametrize(
    "use", [lambda x: jnp.ones(3)[x], jnp.exp, len, lambda x: x == "a", lambda x: jnp.ones(8) * x]
)
def test_a_column_that_cannot_be_used_is_named_when_the_model_touches_it(use):
    with pytest.raises(ValueError, match="'day' holds dates or times. Turn them"):
        fit(lambda day, **unused: use(day), FRAME)


def test_a_null_anywhere_in_a_file_is_named_before_the_fit(path):
    pq.write_table(pa.table({"y": ARRAYS["y"], "group": [0] * 59 + [None]}), path)
    with pytest.raises(ValueError, match="'group' has missing values"):
        fit(model, path, 1)


def test_missing_integers_are_nan_for_a_model_that_masks_them(capsys):
    def masking(y, group):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", dist.Normal(mean).mask(~jnp.isnan(y)), obs=jnp.nan_to_num(y))

    counts = pd.array([None, *range(1, ROWS)], "Int64")
    frame, floats = FRAME.assign(y=counts), {**ARRAYS, "y": np.r_[np.nan, 1:ROWS]}
    expected = fit(masking, floats).losses
    for batches in frame, {**ARRAYS, "y": frame.y}, pa.Table.from_pandas(frame):
        np.testing.assert_array_equal(fit(masking, batches).losses, expected)
        assert "'y' has missing values, so the model gets floats" in capsys.readouterr().err
    in_order = taken([frame[:30], frame[30:]], num_rows=ROWS)[0]["y"]
    np.testing.assert_array_equal(in_order[:ROWS], floats["y"])
    with pytest.raises(ValueError, match="needs integers, and the column 'group' has missing"):
        fit(model, FRAME.assign(group=pd.array([0] * 59 + [None], "Int64")))


def test_a_column_whose_nan_spoils_the_loss_is_named():
    with pytest.raises((RuntimeError, ValueError), match=r"\(NaN\) in 'y'"):
        fit(model, FRAME.assign(y=FRAME.y.shift(1)))
    with pytest.warns(LowMemWarning, match=r"\(NaN\) in 'y'"):
        assert fit(model, FRAME.assign(y=FRAME.y.shift(-1))).stopped == "non-finite"


def test_a_misspelt_column_does_not_pass_for_one_that_is_not_needed():
    optional = functools.partial(model, y=None)
    with pytest.raises(TypeError, match="column 'Y', and no column fills its 'y'"):
        fit(optional, FRAME.rename(columns={"y": "Y"}))
    with pytest.raises(TypeError, match="needs 'group'.*Did you mean 'groups'"):
        fit(model, FRAME.rename(columns={"group": "groups"}))
    with pytest.raises(TypeError, match="column 'target'.*and no column fills its 'y'"):
        fit(optional, FRAME.rename(columns={"y": "target"}))
    ModelSignature.of(make(optional), Arguments((), {"y": None})).check(["target", "group"])
