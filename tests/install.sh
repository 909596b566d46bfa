#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and runs it outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
cp "$checkout/examples/schools.py" .

env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
env/bin/pip install --quiet --no-compile dist/*.whl
env/bin/python -c 'import importlib.resources as r; assert (r.files("numpyro_lowmem") / "py.typed").is_file()'
env/bin/python schools.py run.zarr >/dev/null

env/bin/pip uninstall --quiet --yes numpyro-lowmem
env/bin/pip install --quiet --no-compile "git+file://$checkout"
env/bin/numpyro-lowmem info --verify run.zarr
