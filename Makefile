PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.
# With a GPU, the versions that the kernels were measured on. Triton 3.6's interpreter fails on NumPy 2.4.
PINS ?= $(if $(shell command -v nvidia-smi),'torch==2.11.*',torch==2.13.0) 'numpy<2.4'

.PHONY: demo test lint digests

demo: $(VENV)/installed
	$(BIN)/samebits generate --model "$(MODEL)" "$(PROMPT)"

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 12
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --maxprocesses 12 -m "not gpu and not large" tests/ops

digests: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 12 tests/golden --rewrite-digests

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(PINS) -e .
	touch $@

$(VENV)/installed-test: $(VENV)/installed
	$(BIN)/pip install -q $(PINS) -e '.[test]'
	touch $@
