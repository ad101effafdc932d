# Every target sets up what it needs in .venv. To choose the interpreter: make test PYTHON=python3.13

PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet --disable-pip-version-check

# An editable install compiles no bytecode, and under PYTHONDONTWRITEBYTECODE each trial process would do it afresh.
BYTE_COMPILE := $(BIN)/python -m compileall -q $(wildcard */loopwright*/)

# With no network, the GPU's targets can use PYTHON's own packages, and wheels for the rest: make test-gpu WHEELS=folder
ifdef WHEELS
GPU_SETUP := unpack-wheels
GPU_PYTHON := PYTHONPATH=$(abspath $(VENV)/wheels) $(PYTHON)
else
GPU_SETUP := $(VENV)/installed-cuda
GPU_PYTHON := $(BIN)/python
endif

.PHONY: demo test test-gpu fuzz bench bench-tvm bench-gpu lint format clean unpack-wheels

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# The idle threads of PyTorch and NumPy would spin against the other tests. For the long sweeps: TESTS=--thorough
JOBS ?= 2
test: $(VENV)/installed-dev
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(TESTS)

# The tests that use a GPU, on a real one; `make test` runs most of them on a mock driver.
test-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m pytest --real-gpu $(TESTS)

# Random operators and schedules, checked against the reference: make fuzz SEEDS=0..20000
SEEDS ?= 0..1000
fuzz: $(VENV)/installed-dev
	$(BIN)/python -m tests.fuzz --seeds $(SEEDS)

# Tunes the suite and races it against PyTorch, ONNX Runtime and NumPy: make bench BENCH="--budget 10 softmax"
bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks.race $(or $(BENCH),--chart docs/performance.svg)

bench-tvm: $(VENV)/installed-bench
	$(INSTALL) --editable '.[bench-tvm]'
	$(BIN)/python -m benchmarks.race --tvm $(BENCH)

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m benchmarks.race --target cuda $(BENCH)

# Any other module of benchmarks/: make bench-search BENCH="--budget 30"
bench-%: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks.$* $(BENCH)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache dist tests/gpu/.built

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Loopwright needs Python 3.11 or later; name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	$(BYTE_COMPILE)
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	$(BYTE_COMPILE)
	touch $@ $(VENV)/installed

$(VENV)/installed-bench: $(VENV)/installed
	$(INSTALL) --editable '.[bench]'
	touch $@

$(VENV)/installed-cuda: $(VENV)/installed-dev
	$(INSTALL) --editable '.[bench,cuda]'
	touch $@

UNPACK = $(GPU_PYTHON) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-build-isolation \
	--upgrade --target $(VENV)/wheels
unpack-wheels:
	$(UNPACK) $(WHEELS)/*.whl
	$(UNPACK) .
