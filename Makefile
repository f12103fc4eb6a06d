PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin/python
RESULTS := benchmarks/results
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
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.pretrained > $(RESULTS)/pretrained.md
	$(BIN)/python -m benchmarks.speed > $(RESULTS)/speed.md
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.coverage --updates 2 --only frozenlake taxi wobbly-cartpole
	$(BIN)/python -m benchmarks.off_policy accuracy --seeds 2 --d3rlpy $(PEERS) > $(RESULTS)/off_policy.md
	$(BIN)/python -m benchmarks.off_policy improvement --seeds 2
	$(BIN)/python -m benchmarks.selection accuracy --seeds 1 > $(RESULTS)/selection.md
	$(BIN)/python -m benchmarks.selection speed --only halfcheetah-mixed --d3rlpy $(PEERS) --fqe-steps 2000
	$(BIN)/python -m benchmarks.kept_fits asked kept quick horizon
	$(BIN)/python -m benchmarks.rates
	$(BIN)/python -m benchmarks.plants generated
	$(BIN)/python -m benchmarks.plants cases
	$(BIN)/python -m benchmarks.plants times
	$(BIN)/python -m benchmarks.plants.tuning generated --count 7
	$(BIN)/python -m benchmarks.plants.tuning cases
	$(BIN)/python -m benchmarks.real_logs
	$(BIN)/python -m benchmarks.bands
	$(BIN)/python -m benchmarks.generated --ablate
	$(BIN)/python -m benchmarks.trust coverage --ablate > $(RESULTS)/trust.md
	$(BIN)/python -m benchmarks.trust trials
	$(BIN)/python -m benchmarks.trust no-effect --logs 300
	$(BIN)/python -m benchmarks.outcomes generated --timed 20
	$(BIN)/python -m benchmarks.outcomes snapshots --timed 1
	$(BIN)/python -m benchmarks.outcomes crashes
	$(BIN)/python -m benchmarks.outcomes more-data
	$(BIN)/python -m benchmarks.outcomes memory
	$(BIN)/python -m benchmarks.improving mixed --seeds 2 --d3rlpy $(PEERS)
	$(BIN)/python -m benchmarks.improving random --seeds 1
	$(BIN)/python -m benchmarks.improving plants --only building --seeds 2000
	$(BIN)/python -m benchmarks.improving no-effect
	$(BIN)/python -m benchmarks.learning agent --marks 1 2 > $(RESULTS)/learning.md
	$(BIN)/python -m benchmarks.learning agent --only CartPole-positions --marks 1 --seeds 10 11 12
	$(BIN)/python -m benchmarks.learning agent --only Pendulum-angle --marks 1 --seeds 0
	$(BIN)/python -m benchmarks.plants.trials reactor --seeds 10 11 12 13 14
	$(BIN)/python -m benchmarks.plants.trials exchanger building --seeds 10 11 12
	$(BIN)/python -m benchmarks.plants.trials 2000 2001 2002 2003
	$(BIN)/python -m benchmarks.learning pretrained-kernel --marks 1
	$(BIN)/python -m benchmarks.learning long-run
	$(BIN)/python -m benchmarks.learning peer
	$(BIN)/python -m benchmarks.advantages > $(RESULTS)/advantages.md
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.pretraining
	$(BIN)/python -m benchmarks.parity

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev,dask,metaworld]'
	touch $@

.venv-peers/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS) -m pip install --quiet $(shell grep '^torch==' constraints.txt) d3rlpy==2.8.1 pandas pytest --editable .
	touch $@
