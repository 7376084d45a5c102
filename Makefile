PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo lint gpu-check

test: .venv/installed
	$(BIN)/pytest

demo: .venv/installed
	$(BIN)/certens demo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing, so that it runs on a machine with no network: it needs torch, scipy, tqdm and pytest.
gpu-check: RUN = $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	@$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a GPU, and torch sees none.')"
	$(RUN) -m pytest -q tests/sampling/test_cuda.py
	$(RUN) -m benchmarks resnet20 resnet110 resnet50

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
