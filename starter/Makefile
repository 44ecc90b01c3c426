PYTHON ?= python3
BIN = .venv/bin

.PHONY: train test

train: .venv/.installed
	$(BIN)/python train.py $(ARGS)

test: .venv/.installed
	$(BIN)/pytest $(ARGS)

# pip would keep the installed library if another commit of it has the same version number.
.venv/.installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	test ! -e $@ || $(BIN)/pip uninstall --quiet --yes torch-scaffold
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test]"
	@touch $@
