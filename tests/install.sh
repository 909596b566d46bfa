#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and runs it outside the checkout.
# With --tutorial, it also installs the extras as their errors say to, and runs the tutorial.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
with_tutorial=$([ "${1:-}" = --tutorial ] && echo yes || true)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Fails unless the command fails for want of this extra, and says how to install it.
needs_extra() {
    local extra=$1 remedy
    shift
    remedy=$({ "$@" || true; } 2>&1 | sed -n "s/.*the $extra extra. Install it with: //p")
    [ -n "$remedy" ] || { echo "The $extra extra was not named by: $*"; exit 1; }
    [ -z "$with_tutorial" ] || eval "$remedy --quiet"
}

try_out() {
    needs_extra report env/bin/numpyro-lowmem report run.zarr
    needs_extra arviz env/bin/python -c 'import numpyro_lowmem as n; n.open_run("run.zarr").to_datatree()'
    [ -z "$with_tutorial" ] || (cd "$(mktemp -d -p .)" && "$scratch/env/bin/python" "$checkout/tools/tutorial.py")
}

"${PYTHON:-python3}" -m venv env
cp "$checkout/examples/schools.py" .

env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
env/bin/pip install --quiet --no-compile dist/*.whl
env/bin/python -c 'import importlib.resources as r; assert (r.files("numpyro_lowmem") / "py.typed").is_file()'
env/bin/python schools.py run.zarr >/dev/null
try_out

if [ -n "$with_tutorial" ]; then
    "${PYTHON:-python3}" -m venv --clear env
else
    env/bin/pip uninstall --quiet --yes numpyro-lowmem
fi
env/bin/pip install --quiet --no-compile "git+file://$checkout"
env/bin/numpyro-lowmem info --verify run.zarr
try_out
