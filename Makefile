PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would otherwise compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

# Each core has a test of its own, so BLAS's spinning threads would only slow the others.
test test-slow test-integrations: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test test-slow test-integrations lint bench

demo: .venv/with-core
	$(BIN)/knnsql query -f sql/quickstart.sql

test: .venv/with-test
	$(BIN)/pytest -n auto --dist worksteal -m "not slow and not browser and not dbt and not spark and not drivers"

# Those that compile many kernels, start many processes or run the manual's examples.
test-slow: .venv/with-test
	$(BIN)/pytest -n auto --dist worksteal -m "slow and not browser and not dbt and not spark and not drivers"

# Those that need Chromium, Java, dbt, or psql and PostgreSQL's JDBC and ODBC drivers.
# One process runs the Spark tests, which share a session.
test-integrations: .venv/with-test .venv/with-dbt .venv/with-spark
	$(BIN)/pytest -n auto -m "browser or dbt or drivers"
	$(BIN)/pytest tests/test_spark.py

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/with-bench .venv/peers
	$(BIN)/knnsql compile
	$(BIN)/python benchmarks/speed.py $(ARGS)

# scikit-learn-intelex cannot be imported on Python 3.15.
.venv/peers: benchmarks/peers.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.14 $@
	$(BIN)/uv pip install --quiet --python $@ --requirements $<

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# Built from source, dbt's parser would download a program from its makers' site.
.venv/with-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --only-binary dbt-core-experimental-parser \
		--editable ".$(if $(filter core,$*),,[$*])"
	touch $@
