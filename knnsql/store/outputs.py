"""Writing results to files, whole or not at all."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation


def write(
    con: "DuckDBPyConnection",
    relation: "DuckDBPyRelation",
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> int:
    """Write a relation in the format that the path's extension names, and return the number of rows."""
    kind = {".parquet": "parquet", ".json": "json, ARRAY", ".jsonl": "json"}.get(Path(path).suffix.lower(), "csv")
    partial = f"{path}.partial"
    [(rows,)] = con.execute(f"COPY ({relation.sql_query()}) TO {literal(partial)} (FORMAT {kind})").fetchall()
    os.replace(partial, path)
    return int(rows)
