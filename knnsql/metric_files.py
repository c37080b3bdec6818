"""Metrics from a user's Python file, for the command line and dbt."""

import inspect
import runpy

from duckdb import DuckDBPyConnection

from knnsql import api
from knnsql.errors import Error


def register_metrics(con: DuckDBPyConnection, path: str) -> None:
    """Run a Python file, and register under its own name each public function that it defines or lists in __all__."""
    try:
        names = runpy.run_path(path, run_name="knnsql_metrics")
    except Exception as error:
        raise Error(f"The metrics file {path} could not be run. {type(error).__name__}: {error}") from error
    defined = [
        name
        for name, value in names.items()
        if callable(value) and not inspect.isclass(value) and getattr(value, "__module__", None) == "knnsql_metrics"
    ]
    metrics = names.get("__all__", [name for name in defined if not name.startswith("_")])
    if not metrics:
        raise Error(f"The metrics file {path} defines no function. Write each metric as def NAME(queries, examples).")
    for name in metrics:
        api.register_metric(con, name, names[name])
