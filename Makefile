# Each target sets up .venv first, with the tested versions of constraints.txt.
PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin

.PHONY: train test test-slow test-gpu lint docs bench

train: $(VENV)/.core
	$(BIN)/python train.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# Many of these wait for a server, a timeout or a download, so three keep two cores busy.
test-slow: $(VENV)/.dev .venv/vision/.ready
	$(BIN)/pytest -n 3 --dist worksteal -m slow $(ARGS)

test-gpu: $(VENV)/.test
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/python -m docs.generate
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench .venv/vision/.ready
	$(BIN)/python -m benchmarks.speed $(ARGS)

# .venv/.NAME marks the extra NAME as installed; core is no extra. The extra dev contains test and docs.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".$(if $(filter core,$*),,[$*])"
	@touch $@ $(VENV)/.core $(if $(filter dev,$*),$(VENV)/.test $(VENV)/.docs)

# torchvision is tied to one build of torch, so the tests and the benchmark that need it have their own environment.
.venv/vision/.ready: pyproject.toml
	$(PYTHON) -m venv .venv/vision
	.venv/vision/bin/pip install --quiet --no-compile torch==2.14.1 torchvision==0.29.1 timm==1.0.32 --editable .
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
