"""The one reader behind every path that knnsql is given. It checks every cell before it gives a column a type."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import Paths, expand, has_data_extension, is_path, prepare
from knnsql.store.files.shapes import NUMBER_TYPE, looks_like_number

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__all__ = ["ReadOptions", "has_data_extension", "is_path", "looks_like_number", "prepare", "select", "wanted_kind"]

_DEFAULTS = ReadOptions()
_KINDS = {
    "number": NUMBER_TYPE,
    "list": NUMBER_TYPE + r"\[\d*\]",
    "date": r"DATE|TIMESTAMP[\w ]*",
    "boolean": "BOOLEAN",
    "text": r"VARCHAR[\w .]*|ENUM\(.*\)|UUID|BLOB",
}


def wanted_kind(sql_type: str) -> str:
    """The kind that `select` should read a file's column as, when it is bound for a column of this type."""
    return next((kind for kind, types in _KINDS.items() if re.fullmatch(types, sql_type, re.DOTALL)), "unused")


def select(
    con: DuckDBPyConnection,
    paths: Paths,
    options: ReadOptions = _DEFAULTS,
    wanted: Mapping[str, str] | None = None,
    others: str | None = "unused",
) -> str:
    """A SELECT statement that reads files, globs or folders. Any connection in this process can run it, now or later.

    Before it reads URLs, a connection to another database needs `prepare`.

    `wanted` gives the kinds of some columns, and `others` the kind of the rest: see the module `columns`. Unless
    `others` is None, the wanted columns are a model's features, and no file may lack one that another file has.
    """
    from knnsql.store.files.reading import read_files
    from knnsql.store.files.union import check_names, union_by_name

    files = read_files(con, expand(con, paths), options, wanted, others)
    check_names(files, required=wanted if wanted and others else ())
    for each in files:
        each.scan.keep((each.file.path, options, frozenset((wanted or {}).items())))
    return union_by_name(con, files, wanted)
