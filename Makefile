PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable
# On all cores, where pip would take one. Some packages ship files for a newer Python, which do not compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib || true
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# A part of each room, on few rank processes.
QUICK := tests/test_internals.py tests/schedule tests/runtime/test_losses.py tests/runtime/test_stand_ins.py \
	tests/planner/test_choosing.py tests/model/test_finding.py tests/checkpoint/test_damage.py tests/data/test_media.py

TESTS_quick = $(QUICK)
TESTS_test := -m 'not slow'

.PHONY: run test test-all quick gpu versions

run: .venv/.installed
	$(BIN)/optimus train experiment=wide_llava_digits

# Under PYTHONDONTWRITEBYTECODE, each process would compile the checkout again. mypy alone would leave a core idle.
test test-all quick: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q optimus_lightning optimus_launcher.py tests
	$(BIN)/mypy > .venv/mypy.log 2>&1 & $(PYTEST) $(TESTS_$@); tests=$$?; wait $$!; types=$$?; \
		cat .venv/mypy.log; exit $$((tests || types))

# It installs nothing, as a machine with GPUs has its own build of torch, and often no network.
gpu:
	PYTHONPATH=. $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) recipes/gpu_report.py

versions:
	$(PYTHON) recipes/versions.py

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
