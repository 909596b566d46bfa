"""Rows that stay in their files."""

import pickle
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import tensorstore as ts
from numpyro.infer import HMC
from numpyro.infer.util import log_density

from numpyro_lowmem import LowMemMCMC, ResumeError, chunked
from numpyro_lowmem._cluster import executors
from numpyro_lowmem._tiling import streaming
from tests.chunked import forms
from tests.chunked.checks import assert_close, assert_same_density
from tests.processes import CONTEXT
from tests.support import KEY, stop_after

MODEL = forms.regression


def mapped(path, values):
    np.save(path, values)
    return np.load(path, mmap_mode="r")


def in_tensorstore(path, values):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    layout = ts.ChunkLayout(chunk_shape=[len(values) // 20, *values.shape[1:]])
    made = ts.open(spec, create=True, dtype=values.dtype, shape=values.shape, chunk_layout=layout)
    made.result()[...] = values
    return made.result()


def test_rows_are_read_a_slab_at_a_time_and_give_the_same_density(tmp_path, monkeypatch, x64):
    data, lengths, read = forms.make_data(203), [], streaming.read_rows

    def counted(array, start, stop):
        lengths.append(stop - start)
        return read(array, start, stop)

    # The stored rows are a part of what the files hold, and one file is big-endian.
    x = mapped(tmp_path / "x.npy", np.r_[data["x"], data["x"]].astype(">f8"))[203:]
    y = in_tensorstore(tmp_path / "y", np.r_[np.zeros(7), data["y"]])[7:]
    monkeypatch.setattr(streaming, "_CPU_SLAB_BYTES", 1024)
    monkeypatch.setattr(streaming, "read_rows", counted)
    assert_same_density(chunked(MODEL, "data", 8), MODEL, data, given=({"x": x, "y": y},))
    assert max(lengths) == 32


@pytest.mark.parametrize("is_accelerator", [False, True])
def test_a_program_gets_the_rows_as_jax_would_convert_them(tmp_path, monkeypatch, is_accelerator):
    monkeypatch.setattr(streaming, "is_accelerator", lambda _: is_accelerator)
    values = np.random.default_rng(0).uniform(0, 9, (12, 3)) * [0, 1, 1]
    kinds = "?", "u1", "i8", ">i4", "f2", "f8", "c16"
    columns = [mapped(tmp_path / f"{n}.npy", values.astype(kind)) for n, kind in enumerate(kinds)]
    columns += [values.astype(jnp.bfloat16), np.asfortranarray(values), values[::-1], values[:, :0]]
    reader = streaming.SlabReader(tuple(columns), 4, 12)
    for got, column in zip(
        jax.jit(jax.vmap(reader.read_at))(jnp.arange(3) * 4), columns, strict=True
    ):
        expected = jnp.asarray(column.astype(column.dtype.newbyteorder("=")))
        np.testing.assert_array_equal(got.reshape(column.shape), expected, strict=True)


def test_a_read_that_comes_short_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="size 1"):
        jax.block_until_ready(jax.jit(streaming.SlabReader((np.ones(5),), 4, 5).read_at)(4))


def test_float64_files_are_read_under_a_context_that_enables_x64(tmp_path):
    data = forms.make_data(41)
    given = {name: mapped(tmp_path / f"{name}.npy", data[name]) for name in "xy"}
    with jax.enable_x64(True):
        assert_same_density(chunked(MODEL, "data", 8), MODEL, data, given=(given,))


def run(data, **settings):
    model = chunked(MODEL, "data", 512)
    kernel = HMC(model, step_size=0.001, num_steps=2, trajectory_length=None)
    settings = {"num_warmup": 0, "num_samples": 6, "num_chains": 2, "block_size": 2, **settings}
    mcmc = LowMemMCMC(kernel, progress_bar=False, **settings)
    mcmc.run(KEY, data)
    return mcmc.get_samples(True)


@pytest.fixture(scope="module")
def in_memory():
    data = {name: forms.make_data(20_000, dtype=np.float32)[name] for name in "xy"}
    return data, run(data, chain_method="sequential")


@pytest.fixture
def files(in_memory, tmp_path):
    data, _ = in_memory
    x, y = mapped(tmp_path / "x.npy", data["x"]), in_tensorstore(tmp_path / "y", data["y"])
    return {"x": x, "y": y}


@pytest.mark.full
def test_a_run_resumes_on_the_same_files_and_not_on_changed_ones(in_memory, files, store):
    settings = {"store": store, "if_exists": "resume", "chain_method": "parallel"}
    run(files, callback=stop_after(1), **settings)
    files["y"][12_345] = in_memory[0]["y"][12_345] + np.float32(1e-3)
    with pytest.raises(ResumeError, match="'y'"):
        run(files, **settings)
    files["y"][12_345] = in_memory[0]["y"][12_345]
    assert_close(run(files, **settings), in_memory[1], 1e-5)


@pytest.mark.full
def test_files_go_to_workers_by_their_paths(in_memory, files, store, monkeypatch):
    sent, dump = [], executors._MapsByPath.dump

    class Measured(executors._MapsByPath):
        def __init__(self, file, protocol=pickle.HIGHEST_PROTOCOL):
            super().__init__(file, protocol)
            self.file = file

        def dump(self, value):
            dump(self, value)
            sent.append(self.file.tell())

    monkeypatch.setattr(executors, "_MapsByPath", Measured)
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        assert_close(run(files, executor=pool, store=store), in_memory[1], 1e-5)
    assert max(sent) < in_memory[0]["y"].nbytes / 2


def radon(county, y, uranium, convert=lambda county: county):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * uranium[convert(county)]), obs=y)


def test_a_column_in_a_file_indexes_a_table_as_in_numpy(tmp_path):
    data = forms.make_data(41, dtype=np.float32)
    county, y = mapped(tmp_path / "county.npy", data["group"]), data["y"]

    def density(model, *args):
        return log_density(model, (county, y, forms.TABLE, *args), {}, {"slope": 1.0})[0]

    assert_close(density(chunked(radon, size=8)), density(radon), 1e-6)
    with pytest.raises(IndexError, match="index 4 is out of bounds for axis 0 with size 4"):
        density(chunked(radon, size=8), lambda county: county + 1)
    with pytest.raises(ValueError, match="traced array: 'county'. Use jax.numpy"):
        density(chunked(radon, size=8), np.asarray)


def test_the_fields_of_a_mapped_table_are_columns(tmp_path):
    def model(table):
        with numpyro.plate("rows", len(table)):
            radon(table["county"], table["y"], jnp.asarray(forms.TABLE))

    data = forms.make_data(41, dtype=np.float32)
    table = np.rec.fromarrays([data["group"], data["y"]], names="county, y").view(np.ndarray)
    table = mapped(tmp_path / "table.npy", table)
    ours, whole = (log_density(m, (table,), {}, {"slope": 1.0})[0] for m in (chunked(model), model))
    assert_close(ours, whole, 1e-6)


def test_arithmetic_that_needs_a_files_digits_is_refused_by_name(tmp_path):
    def model(time):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=time - 1.7e9)

    time = mapped(tmp_path / "time.npy", 1.7e9 + np.linspace(0, 9, 41))
    with pytest.raises(ValueError, match="column 'time'"):
        log_density(chunked(model), (time,), {}, {"mean": 0.0})
