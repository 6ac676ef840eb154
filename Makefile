PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Compiling what the tests import, once, is minutes faster than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-guides lint docs kaldi

demo: $(VENV)/.runtime
	$(BIN)/lengthwise demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test-gpu: $(VENV)/.dev
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "There is no CUDA device.")'
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 tests/gpu
	$(BIN)/python benchmarks/loader.py --workloads short-wav flac --workers 2 --repeats 1
	$(BIN)/python benchmarks/sealing.py --device cuda
	$(BIN)/python benchmarks/tracking.py --device cuda

# The guides exactly as they are written. `make test` runs them with shorter training and a tiny model.
test-guides: $(VENV)/.dev
	LENGTHWISE_FULL_GUIDES=1 $(BIN)/python -m pytest -q tests/test_guides.py

# The manual, in site/. A warning or a broken link fails.
docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

# The real Kaldi programs, which some tests compare with and skip without.
kaldi: .kaldi/bin/copy-feats

.kaldi/bin/copy-feats:
	micromamba create -y -q -p ./.kaldi -c conda-forge 'kaldi=*=cpu*'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e '.[dev]'
	touch $@ $(VENV)/.runtime
