PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints-dev.txt
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile

.PHONY: demo lint test test-all bench

demo: .venv/core-installed
	$(BIN)/zipfact demo --report demo-report.html

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

bench: .venv/bench-installed
	$(BIN)/python benchmarks/hpf_against_hpfrec.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: pyproject.toml constraints-dev.txt | $(BIN)/python
	$(INSTALL) --editable ".[pyro,dask,dev]"
	touch $@ .venv/core-installed

.venv/bench-installed: .venv/core-installed
	$(INSTALL) hpfrec
	touch $@
