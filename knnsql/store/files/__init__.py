"""The one reader behind every path that knnsql is handed.

Each cell of a text file or a sheet is looked at before its column gets a type, so that no value is bent to a guess.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from knnsql.store.files.digits import NUMBER_TYPE
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import Paths, expand, is_path

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__all__ = ["ReadOptions", "is_path", "select", "wanted_kind"]

_DEFAULTS = ReadOptions()
_KINDS = {
    "number": NUMBER_TYPE,
    "list": NUMBER_TYPE + r"\[\d*\]",
    "date": r"DATE|TIMESTAMP[\w ]*",
    "boolean": "BOOLEAN",
    "text": r"VARCHAR[\w .]*|ENUM\(.*\)|UUID|BLOB",
}


def wanted_kind(sql_type: str) -> str:
    """What `select` should take a file's column for, when it is bound for a column of this type."""
    return next((kind for kind, types in _KINDS.items() if re.fullmatch(types, sql_type, re.DOTALL)), "unused")


def select(
    con: "DuckDBPyConnection",
    paths: Paths,
    options: ReadOptions = _DEFAULTS,
    wanted: Mapping[str, str] | None = None,
    others: str | None = "unused",
) -> str:
    """A SELECT statement that reads files, globs or folders, and that any connection of the database can run.

    `wanted` names the columns that a model uses, each by its `wanted_kind`. It settles what a file
    alone cannot, such as a column that holds only NA. Other columns then stay text wherever they are in doubt,
    unless `others` is None.
    """
    from knnsql.store.files.reading import read_together
    from knnsql.store.files.union import check_names, unite

    readings = read_together(con, expand(con, paths), options, wanted, others)
    check_names(readings)
    return unite(readings, wanted, con)
