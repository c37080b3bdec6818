"""Exact k-nearest-neighbour classification and regression in DuckDB SQL."""

from knnsql.errors import Error

# Loaded on first use, so that `knnsql --help` does not wait for DuckDB and Arrow.
lazy from knnsql.api import connect, fit, register, register_metric
lazy from knnsql.batch.job import score

__version__ = "0.5.0"
__all__ = ["Error", "connect", "fit", "register", "register_metric", "score"]
