# Each target sets up what it needs in .venv. PYTHON names the interpreter: 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs proofs install

demo: .venv/installed
	@$(BIN)/shepherd demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 4 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/cycles.py shepherd

docs: .venv/installed-dev
	$(BIN)/python docs/build.py

proofs: .venv/installed-dev
	PYTHON=$(CURDIR)/$(BIN)/python lean/check

install: .venv/installed-dev

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Shepherd needs Python 3.11 or later. Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	@echo "Installing into .venv, which takes about a minute the first time."
	@$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev,docs]'
	@touch $@ .venv/installed
