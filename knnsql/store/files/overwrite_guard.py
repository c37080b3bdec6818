"""Keeping an output from replacing a file that is read."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

import duckdb

from knnsql.errors import Error
from knnsql.store import statements
from knnsql.store.files.paths import expand, is_path


def named_in(sql: str) -> set[str]:
    """The paths that a statement may read: those in quotes, and a bare one, as in FROM loans.csv."""
    # A stored view has the bare one as loans."csv".
    texts = [*statements.quoted(sql), *re.findall(r"(?i)(?:FROM|JOIN|,)\s+(\w+(?:\.\w+)+)", sql.replace('"', ""))]
    # A lone sign in quotes is a separator or a pattern far more often than the root folder or every file here.
    return {text for text in texts if text.strip("/.*") and is_path(text)}


def spare(output: str, inputs: Iterable[str | None]) -> None:
    """Refuse an output that is one of these files, under any name, or one in these globs and folders."""
    if name := _reaching(output, inputs):
        raise Error(f"{output} is an input, as {name}, and writing would replace it. Choose another output.")


def spare_views(con: duckdb.DuckDBPyConnection, output: str) -> None:
    """Refuse an output that holds the rows of a view."""
    if not os.path.isfile(os.path.expanduser(output)):
        return
    for view, sql in con.sql("SELECT view_name, sql FROM duckdb_views() WHERE NOT internal").fetchall():
        if _reaching(output, named_in(sql or "")):
            raise Error(
                f"{output} is an input of the view {view!r}, and writing would replace it. "
                "Choose another output or, if the file can go, remove it first."
            )


def _reaching(output: str, inputs: Iterable[str | None]) -> str | None:
    target, names = os.path.expanduser(output), list(filter(None, inputs))
    if not (names and os.path.isfile(target)):
        return None
    with duckdb.connect() as scratch:
        for name in names:
            with suppress(Error):
                paths = [file.path for file in expand(scratch, name)]
                if any(os.path.exists(path) and os.path.samefile(path, target) for path in paths):
                    return name
    return None
