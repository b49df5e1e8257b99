# Everything installs into the active virtual environment, or else into .venv.
PYTHON ?= python3
VENV ?= $(or $(VIRTUAL_ENV),.venv)
DATA ?= data
RUN := "$(VENV)/bin/python" -m
HAS_TORCH := -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"

.PHONY: demo test lint experiments install dev torch

demo: install
	$(RUN) bqcp demo

test: dev
	$(RUN) pytest -q -n 2 --dist loadfile

lint: dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# Rewrites every table under docs/benchmarks. DATA is a folder of public tables; see docs/benchmarks.md.
experiments: torch
	$(RUN) pip install -q -e ".[dask,peers,example]"
	$(RUN) experiments --data "$(DATA)" --write

install: torch
	$(RUN) pip install -q -e .

dev: torch
	$(RUN) pip install -q -e ".[dev]"

# A torch that is already installed is kept. Otherwise take the CPU build, which is gigabytes smaller:
# from pip's own sources if they have it, or else from PyTorch's.
torch:
	@test -x "$(VENV)/bin/python" || $(PYTHON) -m venv "$(VENV)" $$($(PYTHON) $(HAS_TORCH) && echo --system-site-packages)
	@"$(VENV)/bin/python" $(HAS_TORCH) || { \
		echo "Installing the CPU build of torch"; \
		$(RUN) pip install -q "torch==2.13.0+cpu" 2>/dev/null || \
		$(RUN) pip install -q torch --index-url https://download.pytorch.org/whl/cpu; }
