PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-slow lint

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py $(ARGS)

test: $(VENV)/.has-test .venv-tosa
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-test .venv-tosa
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy qjax training export

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "qjax needs Python 3.11 or later: try make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# The TOSA reference model pins an old NumPy, so it lives apart. Where it has no build, its tests skip.
.venv-tosa:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet tosa-tools==2026.11.0 || rm -rf $@
