PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Why is the sky blue?
export MODEL PROMPT

BIN := $(VENV)/bin
CXX_SOURCES := $(shell find host_ffi tests -name '*.cc' -o -name '*.h')

.PHONY: demo test test-granite test-gpu-compile test-exhaustive gpu-kit lint format

demo: $(VENV)/.built
	@$(BIN)/moejax generate -- "$$MODEL" "$$PROMPT"

test: $(VENV)/.built $(VENV)/.test
	$(BIN)/pytest -n 2

test-granite: $(VENV)/.built $(VENV)/.test
	$(BIN)/pytest -m granite

test-gpu-compile: $(VENV)/.built $(VENV)/.test $(VENV)/.cuda
	PYTHONPATH=$(VENV)/cuda $(BIN)/pytest -n 2 --dist load --confcutdir tests/gpu tests/gpu

test-exhaustive: $(VENV)/.built $(VENV)/.test $(VENV)/.cuda
	$(BIN)/pytest -n 2 --dist load -m exhaustive
	PYTHONPATH=$(VENV)/cuda $(BIN)/pytest -n 2 --dist load -m exhaustive --confcutdir tests/gpu tests/gpu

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

# XLA's GPU compiler and NVIDIA's assembler, kept apart so that nothing else finds them.
$(VENV)/.cuda: | $(VENV)/.built
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/cuda \
	  jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version \
	  'nvidia-cuda-nvcc~=13.5.0' 'nvidia-nvvm~=13.5.0'
	@touch $@
