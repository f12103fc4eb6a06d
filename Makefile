PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin/python
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo demo-plant test test-types test-code test-lowest test-peers package benchmarks

demo: .venv/installed
	$(BIN)/tdformer demo

demo-plant: .venv/installed
	$(BIN)/python examples/plant.py

test: .venv/installed
	$(BIN)/ruff check src tests benchmarks examples
	$(BIN)/ruff format --check src tests benchmarks examples
	$(MAKE) --no-print-directory --jobs=2 test-types test-code

test-types: .venv/installed
	$(BIN)/mypy
	$(BIN)/lint-imports

# A file goes whole to one worker, so that its tests can share a fit.
test-code: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

# With the lowest version that pyproject.toml allows of each dependency, but those in KEEP.
test-lowest:
	PYTHON=$(PYTHON) KEEP='$(KEEP)' .ci/check-lowest

# d3rlpy pins another Gymnasium, so it has an environment of its own.
test-peers: .venv-peers/installed
	$(PEERS) -m pytest tests/evaluation/test_other_policies.py -k d3rlpy

package:
	PYTHON=$(PYTHON) .ci/check-package

benchmarks: .venv/installed test-peers
	$(INSTALL) '.[benchmarks]'
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev,dask,metaworld]'
	touch $@

.venv-peers/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS) -m pip install --quiet $(shell grep '^torch==' constraints.txt) d3rlpy==2.8.1 pandas pytest --editable .
	touch $@
