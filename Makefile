PYTHON ?= python3
BIN := .venv/bin

unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench chaos

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

demo: .venv/ready
	$(BIN)/nodewise run --simulate-nodes 2 -n 2 examples/char_lm.py

# More workers than cores: many tests spend their time waiting for a node or a time limit.
test: .venv/ready
	$(BIN)/pytest -n 4 --dist worksteal --ignore tests/compat

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/ready
	$(BIN)/python tools/chaos

include compat.mk
