PYTHON ?= python3
BIN := .venv/bin
TORCH ?= .venv-torch/bin/python

.PHONY: demo test lint benchmark campaign

demo: .venv/.examples
	$(BIN)/resumer train configs/digits.yaml

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ONLY="save restore" runs some of its parts. TORCH is the path of a Python that has PyTorch; TORCH= leaves that peer out.
benchmark: .venv/.dev $(TORCH)
	$(BIN)/python -m benchmarks.speed $(if $(TORCH),--torch $(TORCH)) $(if $(ONLY),--only $(ONLY))

campaign: .venv/.dev
	$(BIN)/python -m benchmarks.crash_campaign

# The stamp is named for the extra that it installs.
.venv/.examples .venv/.dev: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$(patsubst .%,%,$(@F))]"
	touch $@

.venv-torch/bin/python:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-torch" --override-channels --channel conda-forge pytorch-cpu numpy
