PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint gpu-test

serve: .venv/installed
	$(BIN)/passlens serve

test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n auto --dist worksteal

lint: .venv/installed-dev node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/api_types.py
	npm run --silent check

# In the environment at hand, which needs the extra `cuda` but no web library.
gpu-test:
	$(PYTHON) -m pytest -m gpu tests/compiler/runtime/cuda tests/compiler/dialects/test_*.py tests/compiler/driver/test_verdict.py

node_modules: package.json
	npm install --silent --no-package-lock
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
