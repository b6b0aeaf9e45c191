PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint backends dashboards bench faults scale smoke

# One stamp per extra: `make demo` need not install the test tools.
$(VENV)/.with-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: $(VENV)/.with-demo
	RANKSCOPE_DESTINATION=console $(BIN)/torchrun --standalone --nproc-per-node 2 examples/train.py

test: $(VENV)/.with-dev
	$(BIN)/pytest -n 2

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
