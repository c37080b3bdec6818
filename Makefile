PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-integrations lint bench

demo: .venv/with-core
	$(BIN)/knnsql query -f sql/quickstart.sql

test: .venv/with-test
	$(BIN)/pytest -n auto -m "not browser and not dbt"

# The tests that `make test` leaves out, which need Chromium on the PATH and dbt.
test-integrations: .venv/with-test .venv/with-dbt
	$(BIN)/pytest -m "browser or dbt"

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
