# `make demo` and `make test` need only Python 3.11 or later and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard src/gradwire/_kernels/c/*)

.PHONY: demo test lint bench

demo: $(VENV)/built
	$(BIN)/gradwire demo

test: $(VENV)/dev
	@if command -v cargo >/dev/null; then \
		cargo test --quiet --manifest-path spec/rust/Cargo.toml; \
	else \
		echo "cargo is not installed: skipping the Rust tests and the exchange with Rust"; \
	fi
	$(BIN)/python -m pytest -q -rs

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv-bench/built
	.venv-bench/bin/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/built

.venv-bench/built: $(BUILD_INPUTS) benchmarks/install.sh
	benchmarks/install.sh .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable .
	touch $@
