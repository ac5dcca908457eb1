PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints-dev.txt
# A strict editable install links every file into one tree under build/, where mypy finds the package whole. So it is
# made again whenever a folder gains or loses a file.
EDITABLE := --config-settings editable_mode=strict --editable
SOURCES := $(sort $(shell find src models inference comparisons -name '*.py' -o -name '*.pyi' -o -name '*.html'))
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal

# Compiling every module of the development install takes longer than unpacking it, so each is compiled when imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-all test-installs docs bench always

demo: .venv/core-installed
	$(BIN)/zipfact demo --report demo-report.html

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$$(echo build/__editable__.zipfact-*) $(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

test-installs:
	$(PYTHON) scripts/check_install.py $(OLDEST_PYTHON) wheel --extras pyro,dask --lowest
	$(PYTHON) scripts/check_install.py $(NEWEST_PYTHON) git --extras dask --read-only

docs: .venv/dev-installed
	$(BIN)/mkdocs build --strict

bench: .venv/bench-installed
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/peers.py --small --peers cornac

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/sources: always | $(BIN)/python
	@echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@

.venv/core-installed: pyproject.toml .venv/sources
	$(INSTALL) $(EDITABLE) .
	touch $@

.venv/dev-installed: pyproject.toml constraints-dev.txt .venv/sources
	$(INSTALL) --no-compile $(EDITABLE) ".[pyro,dask,dev]"
	touch $@ .venv/core-installed

.venv/bench-installed: .venv/core-installed
	$(INSTALL) hpfrec cornac implicit scikit-learn bayespy
	touch $@
