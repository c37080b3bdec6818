"""The one reader behind every path that knnsql is given. It checks every cell before it gives a column a type.

1. `paths` lists the files. Those in a bucket are reached through `urls`, `objects` and `mount`.
2. `formats` opens each file as `cells`: column names, and a `scan` that gives the rows.
3. `inference` types the columns of text, as the `kinds` that the caller wants. `reading` runs steps 2 and 3.
4. `union` makes one SELECT of the files.

`outputs`, `xlsx_output` and `overwrite_guard` write files.
"""

lazy from duckdb import DuckDBPyConnection

from knnsql.store.files.inference.shapes import looks_like_number
from knnsql.store.files.kinds import Wanted, wanted_kind
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import Paths, expand, has_data_extension, is_path, prepare
lazy from knnsql.store.files.reading import read_files
lazy from knnsql.store.files.scan import Select
lazy from knnsql.store.files.union import check_names, union_by_name

__all__ = ["ReadOptions", "has_data_extension", "is_path", "looks_like_number", "prepare", "select", "wanted_kind"]

_DEFAULTS = ReadOptions()


def select(
    con: DuckDBPyConnection,
    paths: Paths,
    options: ReadOptions = _DEFAULTS,
    wanted: Wanted = None,
    others: str | None = "unused",
) -> Select:
    """A SELECT statement that reads files, globs or folders. Any connection here can run it while it is held.

    Before it reads URLs, a connection to another database needs `prepare`.

    `wanted` gives the kinds of some columns, and `others` the kind of the rest: see the module `kinds`. Unless
    `others` is None, the wanted columns are a model's features, and no file may lack one that another file has.
    """
    files = read_files(con, expand(con, paths), options, wanted, others)
    check_names(files, required=wanted if wanted and others else ())
    statement = Select(union_by_name(con, files, wanted))
    statement.copies = [each.scan.copy for each in files if each.scan.copy]
    return statement
