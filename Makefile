PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark campaign

demo: .venv/.examples
	$(BIN)/resumer train configs/digits.yaml

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks.speed

campaign: .venv/.dev
	$(BIN)/python -m benchmarks.crash_campaign

# The stamp is named for the extra that it installs.
.venv/.examples .venv/.dev: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$(patsubst .%,%,$(@F))]"
	touch $@
