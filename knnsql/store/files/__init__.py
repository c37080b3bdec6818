"""The one reader behind every path that knnsql is handed.

Each cell of a text file or a sheet is looked at before its column gets a type, so that no value is bent to a guess.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import Paths, expand, is_path

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__all__ = ["ReadOptions", "is_path", "select"]

_DEFAULTS = ReadOptions()


def select(
    con: "DuckDBPyConnection", paths: Paths, options: ReadOptions = _DEFAULTS, wanted: Mapping[str, str] | None = None
) -> str:
    """A SELECT statement that reads files, globs or folders, and that any connection of the database can run.

    `wanted` names the columns that a model uses, each as "number", "date", "boolean" or "text". It settles what a file
    alone cannot, such as a column that holds only NA. Other columns then stay text wherever they are in doubt.
    """
    from knnsql.store.files.reading import read
    from knnsql.store.files.uniting import unite

    return unite([read(con, file, options, wanted) for file in expand(con, paths)], wanted)
