PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo lint gpu-check

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

demo: .venv/installed
	$(BIN)/certens demo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing, so that it runs on a machine with no network.
# It needs torch, torchvision, numpy, scipy, tqdm and pytest, and appends to gpu-check.txt in $OUT or here.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check --out "$${OUT:-.}/gpu-check.txt" $(PARTS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
