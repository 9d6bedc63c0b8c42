PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@

demo: install
	$(BIN)/internvl-train demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile

bench: install
	$(BIN)/python -m benchmarks.balance
	$(BIN)/python -m benchmarks.images
	$(BIN)/python -m benchmarks.head
	$(BIN)/python -m benchmarks.throughput

# GPU machines often have no network, so this installs nothing: without .venv it takes $(PYTHON) as it is.
GPU_PYTHON := PYTHONPATH=kernels:$$PYTHONPATH $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA GPU here.")'
	$(GPU_PYTHON) -m pytest -m gpu -k "not zero and not offload" tests/kernels tests/train/test_engines.py tests/train/test_speed.py
	$(GPU_PYTHON) -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
