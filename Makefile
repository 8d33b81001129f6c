# Every target makes the environment it needs. Choose an interpreter with `make PYTHON=...`.
# `make test MINDSPORE=2.7.1` uses that release, in an environment of its own.
VENV ?= .venv$(if $(MINDSPORE),-mindspore-$(MINDSPORE))
BIN := $(VENV)/bin
STAMP := $(VENV)/.installed

NEWEST := $(if $(filter 2.7.0 2.7.1,$(MINDSPORE)),11,12)
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, $(NEWEST)))
PYTHON ?= $(shell for python in python3 python3.12 python3.11 python3.10 python; do \
	$$python -c 'import ensurepip; $(SUPPORTED)' 2>/dev/null && echo $$python && break; done)

.PHONY: demo test lint docs bench

demo: $(STAMP)
	$(BIN)/python -m boat_ms demo

# The tests of one file share compiled graphs, so a file stays on one worker.
test: $(STAMP)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(TESTS)

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(STAMP)
	$(BIN)/python -m sphinx -E -W --keep-going -b html docs docs/_build/html

# The script installs the libraries it compares against in .venv-peers. For some of the tables:
# make bench ARGS="--parts compare --workloads lstm resnet"
bench: $(STAMP)
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	@"$(PYTHON)" -c '$(SUPPORTED)' 2>/dev/null || { \
		echo "This needs Python 3.10 to 3.$(NEWEST), with the venv module." >&2; \
		echo "Install one, or name it: make PYTHON=/path/to/python3.$(NEWEST)" >&2; exit 1; }
	"$(PYTHON)" -m venv $(VENV)

$(STAMP): setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]" $(if $(MINDSPORE),mindspore==$(MINDSPORE))
	touch $@
