import gc
import itertools
import os
from importlib.metadata import version
from pathlib import Path

import pytest

# Two devices, so that chain_method="parallel" and `device=` have somewhere to go.
XLA_FLAGS = ["--xla_force_host_platform_device_count=2"]
# These halve the time in compiling. XLA aborts on a flag that it does not know.
if os.environ.get("QUICK_XLA") == "1" and version("jaxlib").startswith("0.10."):
    XLA_FLAGS += [
        "--xla_cpu_use_fusion_emitters=false",
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
    ]
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *XLA_FLAGS])
# JAX's caches grow to millions of objects, which every full collection visits.
gc.set_threshold(50_000)

MAPS, _tests_run = Path("/proc/self/maps"), itertools.count()

import jax  # noqa: E402

import tests.processes  # noqa: E402, F401  (before any test starts its server)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """`full_but(id)` leaves one case of a test in `make test`, and marks the others `full`."""
    for item in items:
        if (mark := item.get_closest_marker("full_but")) and item.callspec.id != mark.args[0]:
            item.add_marker(pytest.mark.full)


def pytest_collection_finish():
    gc.freeze()  # what has been imported is not garbage


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.zarr"


@pytest.fixture
def dummy_credentials(monkeypatch):
    """With an endpoint on loopback, at which nothing listens."""
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    for name, value in {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:2",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy-access-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def no_shared_programs(monkeypatch):
    """Start without the programs that earlier tests have left for other objects."""
    from numpyro_lowmem._tracing import compile

    monkeypatch.setattr(compile._shared, "_programs", type(compile._shared._programs)())


@pytest.fixture
def compilations():
    """The names of the functions that XLA compiles during the test."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _free_compiled_code():
    # A program holds some memory mappings, of which a process may have only 65,530.
    yield
    if next(_tests_run) % 16 == 0 and MAPS.exists() and MAPS.read_bytes().count(b"\n") > 48_000:
        jax.clear_caches()
