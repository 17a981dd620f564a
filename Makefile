# The recipes hold nothing of one shell, so that they also run in Windows's cmd.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN = Scripts
else
PYTHON ?= python3
BIN = bin
endif
VENV ?= .venv
RUN = "$(VENV)/$(BIN)/python"
PYTEST = $(RUN) -m pytest -q -n auto --maxprocesses 8 --dist loadfile
WRONG_PYTHON = qjax needs Python 3.11, 3.12 or 3.13: try make PYTHON=python3.13

.PHONY: demo test test-slow lint

demo: $(VENV)/.has-demo
	$(RUN) examples/digits.py $(ARGS)

test: $(VENV)/.has-test .venv-tosa
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-test .venv-tosa
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) .ci/check_types.py

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else '$(WRONG_PYTHON)')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet --editable ".[$*]"
	@$(RUN) -c "import pathlib; pathlib.Path('$@').touch()"

# The TOSA reference model pins an old NumPy, so it lives apart. Where it has no wheel, its tests skip.
.venv-tosa: | $(VENV)/pyvenv.cfg
	$(RUN) -m venv $@
	"$@/$(BIN)/python" -m pip install --quiet --only-binary :all: tosa-tools==2026.11.0 || $(RUN) -c "import shutil; shutil.rmtree('$@')"
