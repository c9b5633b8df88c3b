PYTHON ?= python3
GPU_PYTHON ?= python3.12
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Why is the sky blue?
export MODEL PROMPT

BIN := $(VENV)/bin
GPU_ENVIRONMENTS := $(VENV)/jax-0.11.2/.built $(VENV)/jax-0.12.1/.built
CXX_SOURCES := $(shell find host_ffi tests -name '*.cc' -o -name '*.h')

.PHONY: demo test test-granite test-gpu-compile test-exhaustive gpu-kit lint format

demo: $(VENV)/.built
	@$(BIN)/moejax generate -- "$$MODEL" "$$PROMPT"

test: $(VENV)/.built $(VENV)/.test
	$(BIN)/pytest -n 2

test-granite: $(VENV)/.built $(VENV)/.test
	$(BIN)/pytest -m granite

test-gpu-compile: $(GPU_ENVIRONMENTS)
	tests/gpu/run $(VENV)

test-exhaustive: $(VENV)/.built $(VENV)/.test $(GPU_ENVIRONMENTS)
	$(BIN)/pytest -n 2 --dist load -m exhaustive
	tests/gpu/run $(VENV) exhaustive
	PYTHON=$(abspath $(BIN))/python tests/native/run exhaustive

gpu-kit: $(VENV)/.built
	$(BIN)/python experiments/gpu_kit/pack.py

lint: $(VENV)/.built $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.built: pyproject.toml CMakeLists.txt $(CXX_SOURCES) | $(VENV)/.made
	@echo "Building moejax and installing its dependencies into $(VENV)"
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(VENV)/.built
	$(BIN)/pip install --quiet --no-compile --group $*
	@touch $@

# The oldest and the newest JAX that a GPU can use, each with NVIDIA's compiler and disassembler.
$(VENV)/jax-%/.built: pyproject.toml CMakeLists.txt $(CXX_SOURCES)
	$(GPU_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable . jax==$* jaxlib==$* pytest pytest-xdist pytest-timeout
	$(@D)/bin/pip install --quiet --no-deps jax-cuda13-plugin==$* jax-cuda13-pjrt==$* \
	  'nvidia-cuda-nvcc~=13.5.0' 'nvidia-nvvm~=13.5.0' nvidia-cuda-nvdisasm
	@touch $@
