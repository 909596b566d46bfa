# Everything runs in a virtual environment that is made on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-install bench bench-quick clean

demo: $(VENV)/.runtime
	$(BIN)/python examples/cohort.py

# Most of the tests' time goes into compiling the same small programs.
test: export JAX_COMPILATION_CACHE_DIR = $(abspath $(VENV))/compiled
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-install:
	PYTHON=$(PYTHON) bash tests/install.sh

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick: $(VENV)/.dev
	$(BIN)/python -m benchmarks --quick $(ARGS)

clean:
	rm -rf $(VENV) benchmarks/results

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.13 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@
