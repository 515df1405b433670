PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# One thread for each test process: the processes already fill the cores.
PYTEST = OMP_NUM_THREADS=1 pytest -n auto --maxprocesses 8 --dist loadfile

.PHONY: run test quick lint

run: $(VENV)/.installed
	examples/run.sh

test: $(VENV)/.installed
	$(PYTEST)

quick: $(VENV)/.installed
	$(PYTEST) -m "not slow" tests/core tests/test_config.py

lint: $(VENV)/.installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Smidgen needs Python 3.11 or later: make PYTHON=python3.12")'
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
