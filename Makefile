# Each target does its own set-up, in virtual environments inside this folder.
PYTHON ?= python$(shell cat .python-version)
# Without cached bytecode, each process that a test starts would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
BINDINGS := .venv/tensorrt-bindings
# TensorRT 10.4, the last for the V100, needs this Python. The variable lets pyenv find it.
V100_PYTHON ?= PYENV_VERSION=3.12 python3.12

.PHONY: demo test test-all lint pytest gpu-check

demo: .venv/user
	$(BIN)/streamtse demo

test: .venv/dev $(BINDINGS)/ready
	$(MAKE) -j 2 --output-sync lint pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/dev $(BINDINGS)/ready
	$(BIN)/pytest -n 2 --dist worksteal

# Another name for `test`, which runs every test.
test-all: test

gpu-check: .venv/dev
	$(BIN)/python tools/gpu_check.py

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/user: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile -e ".[cpu,export,eval]"
	touch $@

.venv/dev: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@

# Standard TensorRT's Python interface, without its libraries, to check our calls against.
$(BINDINGS)/ready: pyproject.toml | .venv/pyvenv.cfg
	mkdir -p $(BINDINGS)
ifeq ($(shell uname -sm),Linux x86_64)
	if $(V100_PYTHON) -m venv --without-pip $(BINDINGS)/10 2>/dev/null; then \
	  $(BIN)/pip --python $(BINDINGS)/10 install --quiet --no-compile -e . tensorrt-cu12-bindings==10.4.0; \
	fi
	$(BIN)/pip install --quiet --no-deps --upgrade -t $(BINDINGS)/11 "tensorrt-cu13-bindings==11.4.*"
endif
	touch $@
