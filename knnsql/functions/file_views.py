"""Temporary views over files, read so that their category codes match a model's."""

import duckdb

from knnsql.errors import Error
from knnsql.functions.snapshot import snapshot_of
from knnsql.functions.statement import Statement
from knnsql.store import files
from knnsql.store.quoting import sql


def create_view(con: duckdb.DuckDBPyConnection, statement: Statement, name: str, path: str, model: str | None) -> None:
    codes = dict.fromkeys(_text_categories(statement, model), "text")
    select = files.select(con, path, statement.session.reading, codes, others=None)
    con.execute(sql(t"CREATE TEMP VIEW {name:id} AS {select}"))
    statement.session.file_views.append(select)


def _text_categories(statement: Statement, model: str | None) -> list[str]:
    """The categorical columns that the model holds as text, where 250.10 must not be read as 250.1."""
    try:
        snapshot = snapshot_of(statement, model)
    except Error:
        return []  # There may be no model, and the SQL may need none.
    options = snapshot.definition.options
    categories = options.categorical + options.text + options.same
    return [name for name, kind in snapshot.wanted().items() if name in categories and kind == "text"]
