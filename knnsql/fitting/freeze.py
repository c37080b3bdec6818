"""Freeze: store a copy of a model with its own copy of the examples, all in one transaction."""

from dataclasses import replace
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.fitting.fit import FROZEN_MARK, Followed, copy_table, refuse_unseen
from knnsql.model.definition import Definition
from knnsql.names import find
from knnsql.parallel import Workers
from knnsql.store import sources
from knnsql.store.catalog import Catalog
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.digests import digest
from knnsql.store.loading import Loader, among_examples, way_out
from knnsql.store.memory import check_size
from knnsql.store.quoting import sql
from knnsql.store.transactions import transaction

# The SQL type of each column of the result.
RESULT = {"model": "VARCHAR", "examples_table": "VARCHAR", "rows_copied": "BIGINT"}


def refuse_changed(definition: Definition) -> Error:
    return Error(
        f"Model {definition.name!r} is frozen, but its examples in {definition.table.name!r} have changed. "
        f"Undo the change, {way_out(definition)}."
    )


def freeze(
    con: DuckDBPyConnection, database: str, name: str, new_name: str, seen: str | None, ordered: bool, workers: Workers
) -> dict[str, Any]:
    """`seen` is the checksum of the examples as the caller sees them, if that may not be as they are committed.

    `ordered` is DuckDB's preserve_insertion_order.
    """
    with transaction(con):
        catalog, table = Catalog(con, database), copy_table(database, new_name)
        original = catalog.definition(name)
        if (taken := find(new_name, catalog.rows)) is not None:
            raise Error(f"There is already a model {taken!r}. Choose another name for the frozen copy.")
        if sources.exists(con, table):
            raise Error(
                f"The examples would be copied to {table.name!r}, but that table exists. "
                "Choose another name for the frozen copy, or drop that table yourself."
            )
        source = Loader(con, original)
        refuse_unseen(con, Followed(original.table, seen))
        check_size(con, source.source, source.width)
        in_order = t"SELECT * EXCLUDE ({NUMBER}) FROM {numbered(source.source)} ORDER BY {NUMBER} ASC"
        con.execute(sql(t"CREATE TABLE {table:id} AS {t'FROM {source.source}' if ordered else in_order}"))
        con.execute(sql(t"COMMENT ON TABLE {table:id} IS {FROZEN_MARK}"))

        copy = Loader(con, replace(original, table=table))
        frozen = replace(original, name=new_name, table=table, frozen_digest=digest(copy, ordered))
        if original.frozen_digest not in (None, frozen.frozen_digest):
            raise refuse_changed(original)
        # Examples that cannot be used are refused now, since a frozen copy cannot be mended.
        copy.definition = original  # so that an error names the table to mend
        rows = copy.load(workers, ordered, is_table=True)
        with among_examples(original):
            usable = rows.usable(original)
        if not len(usable):
            raise Error(f"Model {original.name!r} has no usable examples in {original.table.name!r}. Add some first.")
        workers.check()
        catalog.save(frozen, catalog.row(name).fitted_at)
    return {"model": new_name, "examples_table": table.name, "rows_copied": len(rows)}
