PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable
# On all cores, where pip would take one. Some packages ship files for a newer Python, which do not compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib || true

.PHONY: run test

run: .venv/.installed
	$(BIN)/optimus train

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) .
	$(COMPILE)
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) '.[dev]'
	$(COMPILE)
	touch $@ .venv/.installed
