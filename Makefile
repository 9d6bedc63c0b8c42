PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-quick test-tutorial test-outside lint bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_OPTIONS) -e ".[dev]"
	touch $@

demo: install
	$(BIN)/internvl-train demo

# The variable spares each process that compiles a trial build for every kind of vector instruction.
test: install
	TORCHINDUCTOR_VEC_ISA_OK=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not (tutorial or outside)"

# The parts, and whole runs against the golden curves and the stored formats.
QUICK_TESTS := $(addprefix tests/,config io distributed kernels model data curate infer/test_metrics.py test_docs.py \
	train/test_golden_curves.py train/test_stored_runs.py)
test-quick: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not (slow or gpu or tutorial)" $(QUICK_TESTS)

test-tutorial: install
	$(BIN)/pytest -m tutorial tests/test_docs.py

# transformers 4, vLLM, LMDeploy and llama.cpp read saved models, and TRL trains on pairs. Their environments take about 2 GB.
test-outside: install
	tests/outside/install.sh .outside
	$(BIN)/pytest -n 2 -m outside tests/outside

bench: install
	$(BIN)/python -m benchmarks.balance
	$(BIN)/python -m benchmarks.images
	$(BIN)/python -m benchmarks.head
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.roofline

# GPU machines often have no network, so this installs nothing: without .venv it takes $(PYTHON) as it is.
GPU_PYTHON := PYTHONPATH=kernels:$$PYTHONPATH $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
GPU_PYTEST := timeout 200 env $(GPU_PYTHON) -m pytest -q -m gpu -k "not untied and not offload"

# The tests are not timed, so they run side by side, and the table's blocks compile beside them. Block sizes that were
# tuned on so busy a GPU are then thrown away. The table runs even if a test fails.
gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA GPU here.")'
	@started=$$(date +%s); status=0; export TORCHINDUCTOR_CACHE_DIR=$$(mktemp -d); \
	timeout 200 env $(GPU_PYTHON) -m benchmarks.gpu --compile-only & \
	$(GPU_PYTEST) tests/train/guards/test_fast_path.py & fast_path=$$!; \
	$(GPU_PYTEST) tests/train/engines/test_engines.py & engines=$$!; \
	$(GPU_PYTEST) tests/kernels tests/test_api.py tests/infer/test_generation.py \
		$(addprefix tests/train/test_,speed.py preference.py distillation.py native_resolution.py) || status=1; \
	wait $$fast_path || status=1; wait $$engines || status=1; \
	wait; find $$TORCHINDUCTOR_CACHE_DIR -name '*.best_config' -delete; \
	$(GPU_PYTHON) -m benchmarks.gpu --seconds $$((started + 520 - $$(date +%s))) || status=1; \
	rm -r $$TORCHINDUCTOR_CACHE_DIR; exit $$status

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
