# Each target sets up .venv first, with the tested versions of constraints.txt.
PYTHON ?= python3
BIN = .venv/bin

.PHONY: train test test-slow test-gpu lint docs bench

train: .venv/.core
	$(BIN)/python train.py $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/.dev .venv/vision/.ready
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

test-gpu: .venv/.test
	$(BIN)/python -m benchmarks.gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/mkdocs build --strict

bench: .venv/.bench .venv/vision/.ready
	$(BIN)/python -m benchmarks.speed $(ARGS)

# .venv/.NAME marks the extra NAME as installed; core is no extra.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".$(if $(filter core,$*),,[$*])"
	@touch $@

# torchvision is tied to one build of torch, so the tests and the benchmark that need it have their own environment.
.venv/vision/.ready: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv/vision
	.venv/vision/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm==1.0.32 --editable .
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
