"""The package's imports."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import numpyro_lowmem

LAYERS = [
    *("__main__", "__init__", "_cli", "infer", "_registry"),
    *("_mcmc", "_predict", "_svi", "_minibatch"),
    *("_results", "_diagnostics"),
    *("_map", "_job", "_memory", "_fingerprint", "_cluster", "_collect", "_store", "_arrays"),
    *("_kernels", "_centring", "_chunked", "_rows", "_lowrank"),
    *("_tiling", "_tracing", "_runtime", "_patches", "_upstream", "_pickles", "_version"),
]
PACKAGE = Path(numpyro_lowmem.__file__).parent


def test_imports_point_down_and_the_store_knows_nothing_of_numpyro():
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            names = [getattr(node, "module", None) or alias.name for alias in node.names]
            for top in (name.partition(".")[0] for name in names):
                if getattr(node, "level", 0) == len(parts):
                    assert LAYERS.index(top) > LAYERS.index(parts[0]), f"{file} imports {top}"
                assert (parts[0], top) != ("_store", "numpyro"), file


def test_importing_starts_no_backend_and_loads_no_extra():
    code = (
        "import sys, jax, numpyro, numpyro_lowmem; numpyro.set_host_device_count(3); "
        "assert jax.local_device_count(backend='cpu') == 3; "
        "assert not {'xarray', 'zarr', 'arviz', 'optax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.full
@pytest.mark.parametrize("name", ["LowMemSVI", "infer", "_AutoNormal"])
def test_a_dependency_that_does_not_fit_jax_is_named(name, tmp_path):
    (tmp_path / "equinox.py").write_text("import jax\njax.removed_long_ago")
    command = [sys.executable, "-c", f"from numpyro_lowmem import {name}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "equinox.py" in done.stderr
    assert f"Importing numpyro_lowmem.{name} failed" in done.stderr
    assert "removed_long_ago" in done.stderr.rpartition("ImportError")[2]
