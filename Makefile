PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Some of the pinned versions need Python 3.11, so 3.10 takes the newest that it can.
PINS = $(shell $(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 11))' && echo -c constraints.txt)
PEERS := $(VENV)-interop
SLURM := $(VENV)-slurm
BENCHMARKS := $(filter-out %_support.py %/gpu_trial.py,$(wildcard benchmarks/*.py))

.PHONY: demo test test-slow test-grid test-slurm lint format interop bench gpu-trial docs releases constraints clean

demo: $(VENV)/.train
	$(BIN)/trainwright demo

test: lint
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow --numprocesses 3

test-grid: $(VENV)/.dev
	$(BIN)/pytest -m "not gpu" tests/train/engine/test_model_parallel.py

# As root, on Debian 12. Slurm has no authentication there, so it gets a network of its own.
test-slurm: $(VENV)/.dev $(SLURM)/usr
	SLURM_ROOT="$(abspath $(SLURM))" unshare --net --pid --fork --mount-proc $(BIN)/pytest -m slurm tests/slurm

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

interop: $(PEERS)/.made
	$(PEERS)/bin/python -m pytest -m interop tests/interop tests/stories/test_1_bus_error.py

bench: $(PEERS)/.made
	set -e; for script in $(BENCHMARKS); do echo "== $$script"; $(PEERS)/bin/python $$script; done

# Installs nothing, so that it runs offline and on the torch that the machine has.
gpu-trial:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_trial.py

docs: $(VENV)/.dev
	$(BIN)/python -m trainwright.explain.pages docs
	$(BIN)/python scripts/draw_diagnosis.py

# Reads the libraries' releases from pip's index, which takes about a quarter of an hour.
releases: $(VENV)/.dev
	$(BIN)/python scripts/releases

# Pin what a fresh development environment resolves to today, around the torch that is pinned.
constraints:
	rm -rf $(VENV)-fresh
	$(PYTHON) -m venv $(VENV)-fresh
	$(VENV)-fresh/bin/pip install --quiet "$$(grep '^torch==' constraints.txt)" '.[dev]'
	$(VENV)-fresh/bin/pip freeze --exclude trainwright | sed 's/+.*//' > constraints.txt
	rm -rf $(VENV)-fresh

clean:
	rm -rf .venv* build dist trainwright-demo trainwright-runs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# $(VENV)/.train and $(VENV)/.dev record that those extras are installed. Bytecode is compiled on all
# cores, where pip would use one; a few files in the packages are for newer Pythons, and fail.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(PINS) --editable '.[$*]'
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' src $(VENV)/lib || true
	touch $@

$(SLURM)/usr:
	scripts/slurm-env.sh $(SLURM)

$(PEERS)/.made: scripts/peer-env.sh $(VENV)/.dev
	scripts/peer-env.sh $(VENV) $(PEERS)
	touch $@
