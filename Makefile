# Each target sets up what it needs in a virtual environment. `make test PYTHON=python3.8 VENV=.venv-sdk
# TENSORFLOW='tensorflow==2.6.3 protobuf==3.19.6'` tests on the versions that Graphcore's SDK is built on.
PYTHON ?= python3
VENV ?= .venv
TENSORFLOW ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-rest test-all lint docs bench fidelity stubs

# With no GPU, TensorFlow logs its search for one as an error.
demo: $(VENV)/extra-examples
	TF_CPP_MIN_LOG_LEVEL=3 TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python examples/digits.py $(ARGS)

# tests/short_suite.py says which cases these are.
test: $(VENV)/extra-test
	$(PYTEST) -m short $(ARGS)

test-rest: $(VENV)/extra-test
	$(PYTEST) -m 'not short' $(ARGS)

test-all: $(VENV)/extra-test
	$(PYTEST) $(ARGS)

lint: $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/extra-docs
	$(BIN)/mkdocs build

bench: $(VENV)/extra-plot
	$(BIN)/python -m benchmarks $(ARGS)

# Graphcore's own tests and programs, on TensorFlow 2.6. docs/project/checks.md says what SOURCES must hold.
fidelity: $(VENV)/extra-test
	$(BIN)/python -m fidelity $(or $(SOURCES),$(error Set SOURCES to the folder of Graphcore's checkouts)) $(ARGS)

stubs: $(VENV)/extra-test
	$(BIN)/python -m tests.test_stubs
	$(BIN)/python -m tests.test_api_page

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/extra-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TENSORFLOW) --editable '.[$*]'
	@touch $@
