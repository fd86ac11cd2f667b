PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-lowest lint install wheel

demo: install
	$(BIN)/vda demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Installs the oldest release of each direct dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet uv
	.venv-lowest/bin/uv pip compile --quiet --python .venv-lowest/bin/python \
		--resolution lowest-direct pyproject.toml --output-file .venv-lowest/lowest.txt
	.venv-lowest/bin/python -m pip install --quiet --requirement .venv-lowest/lowest.txt
	$(MAKE) test VENV=.venv-lowest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: install
	$(BIN)/python -m build --wheel

install: $(VENV)/.installed

# trackeval checks the tracking metrics. Its own requirements would replace the headless OpenCV.
$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,ray,ultralytics]"
	$(BIN)/python -m pip install --quiet --no-deps trackeval
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
