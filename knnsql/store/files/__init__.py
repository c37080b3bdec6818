"""The one reader behind every path that knnsql is handed."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from knnsql.store.files.options import ReadOptions
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__all__ = ["ReadOptions", "is_path", "select"]


def is_path(text: str) -> bool:
    """Whether a source is written like a file, glob or folder, and not like a table's name."""
    ends = (".parquet", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".gz")
    return text.lower().endswith(ends) or "/" in text or "*" in text


def select(
    con: "DuckDBPyConnection",
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    options: ReadOptions = ReadOptions(),  # noqa: B008
) -> str:
    """A SELECT statement that reads files, globs or folders."""
    names = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]
    if names[0].lower().endswith(".parquet"):
        return f"SELECT * FROM read_parquet({literal(names)}, union_by_name = true)"
    if names[0].lower().endswith((".json", ".jsonl")):
        return f"SELECT * FROM read_json({literal(names)}, union_by_name = true, sample_size = -1)"
    return (
        f"SELECT * FROM read_csv({literal(names)}, union_by_name = true, sample_size = -1, "
        "auto_type_candidates = ['BIGINT', 'DOUBLE', 'DATE', 'TIMESTAMP', 'VARCHAR'])"
    )
