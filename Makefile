# Each target sets up .venv first, with the tested versions of constraints.txt.
PYTHON ?= python3
BIN = .venv/bin

.PHONY: train test test-slow lint bench

train: .venv/.core
	$(BIN)/python train.py $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

# .venv/.NAME marks the extra NAME as installed; core is no extra.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".$(if $(filter core,$*),,[$*])"
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
