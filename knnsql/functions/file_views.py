"""Temporary views over files, read so that their category codes match a model's."""

import duckdb

from knnsql.errors import Error
from knnsql.functions.session import Session
from knnsql.store import files
from knnsql.store.quoting import identifier


def create_view(con: duckdb.DuckDBPyConnection, session: Session, name: str, path: str, model: str | None) -> None:
    codes = dict.fromkeys(_text_categories(con, session, model), "text")
    select = files.select(con, path, session.reading, codes, others=None)
    con.execute(f"CREATE TEMP VIEW {identifier(name)} AS {select}")


def _text_categories(con: duckdb.DuckDBPyConnection, session: Session, model: str | None) -> list[str]:
    """The categorical columns that the model holds as text, where 250.10 must not be read as 250.1."""
    [(transaction, database)] = con.execute("SELECT knn__now(), current_database()").fetchall()
    try:
        pin = session.pin(transaction, database, model)
        named = set(pin.definition.options.categorical) & set(pin.definition.feature_names)
        return [name for name in named if files.wanted_kind(pin.loader.types[name]) == "text"]
    except (Error, duckdb.CatalogException, duckdb.BinderException):
        return []  # There may be no model, and the SQL may need none.
