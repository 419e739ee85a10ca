PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc src -type f -not -name '*.pyc')

.PHONY: serve test lint bench dev

serve: $(VENV)/installed
	$(BIN)/unmask serve $(ARGS)

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --ignore tests/server/test_replicas.py $(ARGS)
	$(BIN)/pytest tests/server/test_replicas.py  # alone: Ray gives up if its agents start slowly

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno lint
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno fmt --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: dev
	$(BIN)/python -m benchmarks $(ARGS)

dev: $(VENV)/installed $(VENV)/tools

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "unmask needs Python 3.11 or newer; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

$(VENV)/installed: $(VENV)/created $(SOURCES)
	@echo "Building and installing unmask into $(VENV)"
	$(BIN)/python -m pip install --quiet .
	touch $@

$(VENV)/tools: $(VENV)/created pyproject.toml
	$(BIN)/python -m pip install --quiet --no-compile --group dev
	touch $@
