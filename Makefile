# `make demo` and `make test` need only Python 3.11 or later and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt tools/bind_kernels.py gradwire/_kernels/sources.py \
	$(shell find gradwire/_kernels/c)

.PHONY: demo test test-integrations test-cuda stubs lint bench

demo: $(VENV)/built
	$(BIN)/gradwire demo

test: $(VENV)/dev
	@if command -v cargo >/dev/null; then \
		cargo test --quiet --manifest-path spec/rust/Cargo.toml; \
	else \
		echo "cargo is not installed: skipping the Rust tests and the exchange with Rust"; \
	fi
	$(BIN)/python -m pytest -q -rs

test-integrations: $(VENV)/integrations
	$(BIN)/python -m pytest -q -rs tests/integrations

# CUDA_PYTHON may name an interpreter that already has gradwire, pytest and a CUDA build of torch.
CUDA_PYTHON ?= $(BIN)/python
test-cuda: $(if $(filter $(BIN)/python,$(CUDA_PYTHON)),$(VENV)/dev)
	@$(CUDA_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"No CUDA test was run: torch {torch.__version__} sees no GPU.")'
	GRADWIRE_TEST_DEVICE=cuda $(CUDA_PYTHON) -m pytest -q -rs tests/torch

stubs: $(VENV)/dev
	$(BIN)/python tools/bind_kernels.py

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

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

$(VENV)/integrations: $(VENV)/dev
	$(BIN)/python -m pip install --quiet --editable ".[dev,integrations]"
	touch $@

.venv-bench/built: $(BUILD_INPUTS) benchmarks/install.sh
	benchmarks/install.sh .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable .
	touch $@
