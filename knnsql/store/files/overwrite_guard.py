"""Keeping an output from replacing a file that is read."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

import duckdb

from knnsql.errors import Error
from knnsql.store import statements
from knnsql.store.files.paths import is_path, list_files
from knnsql.store.files.urls import absolute, bucket_of, check_url, fixed_part, is_url, lineage


def paths_in(sql: str) -> set[str]:
    """The paths that a statement may read: those in quotes, and a bare one, as in FROM loans.csv."""
    # A stored view has the bare one as loans."csv".
    texts = [*statements.quoted(sql), *re.findall(r"(?i)(?:FROM|JOIN|,)\s+(\w+(?:\.\w+)+)", sql.replace('"', ""))]
    # A lone sign in quotes is a separator or a pattern far more often than the root folder or every file here.
    return {text for text in texts if text.strip("/.*") and is_path(text)}


def protect_inputs(outputs: Iterable[str], inputs: Iterable[str | None], way_out: str = "") -> None:
    """Refuse an output that is one of these files, under any name, or one in these globs and folders."""
    existing = {_inode(path): path for path in map(os.path.expanduser, outputs) if is_url(path) or os.path.isfile(path)}
    # A bucket is asked only about the inputs that could hold an output.
    around = {folder for path in existing.values() if is_url(path) for folder in lineage(path)}
    for name in filter(None, inputs) if existing else ():
        files = []
        if not is_url(name):
            with suppress(Error):
                files = list_files(os.path.expanduser(name))[0]
        elif bucket_of(name) in around and fixed_part(name) in around:
            check_url(name)
            files = list_files(name)[0]
        for output in filter(None, (existing.get(_inode(file.path)) for file in files)):
            raise Error(
                f"{output} is an input, as {name}, and writing would replace it. Choose another output.{way_out}"
            )


def protect_views(con: duckdb.DuckDBPyConnection, outputs: list[str]) -> None:
    """Refuse an output that holds the rows of a view."""
    views = con.sql("SELECT view_name, sql FROM duckdb_views() WHERE NOT internal").fetchall() if outputs else []
    for view, definition in views:
        way_out = f" The view {view!r} reads it; if the file can go, remove it first."
        protect_inputs(outputs, paths_in(definition or ""), way_out)


def _inode(path: str) -> object:
    if is_url(path):
        return absolute(path)
    return (os.stat(path).st_dev, os.stat(path).st_ino) if os.path.exists(path) else None
