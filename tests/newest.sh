#!/usr/bin/env bash
# Runs the tests of private names and patches on the newest Python and JAX that install.
# Pythons come from conda-forge, newest first, until one has wheels of every dependency.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba >/dev/null || { echo "Install micromamba."; exit 1; }

prefix=$(mktemp -d)/env
trap 'rm -rf "$(dirname "$prefix")"' EXIT
python=$prefix/bin/python

spec=python
while :; do
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$spec" pip
    "$python" -m pip install --quiet --no-compile --only-binary :all: . funsor pytest && break
    minor=$("$python" -c 'import sys; print(sys.version_info.minor)')
    [ "$minor" -gt 13 ] || exit 1  # 3.13 is supported, so there it is a real failure
    echo "Python 3.$minor lacks a wheel, so an older one is tried."
    spec="python<3.$minor.0a0"
done

"$python" -c 'import sys, jax; print("Python", sys.version.split()[0], "with JAX", jax.__version__)'
"$python" -m pytest -q -p no:cacheprovider tests/test_upstream.py tests/test_patches.py "$@"
