# Everything runs in a virtual environment that is made on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Python compiles the few modules that are imported, which is quicker than pip compiling them all.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

WEED ?= $(abspath $(VENV))/seaweedfs/bin/weed
export WEED

.PHONY: demo docs test test-full test-slow test-services test-patches test-all test-install test-newest lint s3 bench bench-quick gpu-check clean

demo: $(VENV)/.runtime
	$(BIN)/python examples/prevalence.py

# Most of the tests' time goes into compiling the same small programs.
TESTS := test test-full test-slow test-services
$(TESTS) test-patches: export JAX_COMPILATION_CACHE_DIR = $(abspath $(VENV))/compiled
$(TESTS) test-patches: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0

QUICK_XLA ?= 1
$(TESTS): export QUICK_XLA := $(QUICK_XLA)

test: MARKS = not full and not slow
test-full: MARKS = full and not slow
test-slow: MARKS = slow
test test-full test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m '$(MARKS) and not services' $(ARGS)

test-services: $(VENV)/.dask $(WEED)
	$(BIN)/python -m pytest -q -m services tests/services $(ARGS)

test-patches: $(VENV)/.dev
	$(BIN)/python -m tools.patches

# Each Python with each NumPyro. The oldest pair also gets the oldest of every other dependency.
PYTHONS ?= python3.11 python3.13
NUMPYROS ?= 0.21 0.22
test-all:
	failed=; for python in $(PYTHONS); do for numpyro in $(NUMPYROS); do \
		oldest=$$([ $$python$$numpyro = python3.110.21 ] && $$python tools/oldest.py || true); \
		$(MAKE) test QUICK_XLA=0 PYTHON=$$python VENV=$(VENV)-$$(basename $$python)-$$numpyro \
			PINS="numpyro==$$numpyro.* $$oldest" ARGS="-m 'not services' $(ARGS)" \
			|| failed="$$failed $$python-$$numpyro"; \
	done; done; [ -z "$$failed" ] || { echo "Failed with$$failed"; exit 1; }

s3: $(WEED)
	$(PYTHON) -m tools.s3_server $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build

test-install:
	PYTHON=$(PYTHON) bash tests/install.sh $(ARGS)

test-newest:
	bash tests/newest.sh $(ARGS)

bench: $(VENV)/.dask
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick: $(VENV)/.dask
	$(BIN)/python -m benchmarks --quick $(ARGS)

# It installs nothing: without the virtual environment, it uses the packages that $(PYTHON) has.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-* benchmarks/results docs/_build

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.13 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]' $(foreach pin,$(PINS),'$(pin)')
	@touch $@

$(VENV)/.dask: $(VENV)/.dev
	$(INSTALL) --editable '.[dask]'
	@touch $@

$(WEED):
	@command -v micromamba >/dev/null || { echo "Install micromamba, or set WEED to SeaweedFS's weed."; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/seaweedfs --override-channels --channel conda-forge seaweedfs
