"""The table knn_models: a row for each model's definition. docs/storage.md describes the format."""

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, NamedTuple

import duckdb
from duckdb import DuckDBPyConnection

from knnsql.errors import Error, listed
from knnsql.model.definition import Definition, Table
from knnsql.names import find, resolve
from knnsql.neighbors.features import Feature
from knnsql.options import FORMAT_1_METRICS, Options
from knnsql.store.quoting import Sql, identifier, sql

FORMAT_VERSION = 4

# `layout` holds every other field of a definition, and of its features. A row that lacks one gets its default, so the
# default of a new field must keep the answers of stored models.
_IN_COLUMNS = ("name", "table", "options")


class Row(NamedTuple):
    """A row of knn_models, with each column's SQL type."""

    name: Annotated[str, "VARCHAR NOT NULL"]
    is_default: Annotated[bool, "BOOLEAN NOT NULL"]
    table_catalog: Annotated[str | None, "VARCHAR"]  # NULL for the model's own database, whose name follows its file's
    table_schema: Annotated[str, "VARCHAR NOT NULL"]
    table_name: Annotated[str, "VARCHAR NOT NULL"]
    label: Annotated[str, "VARCHAR NOT NULL"]
    features: Annotated[Sequence[str], "VARCHAR[] NOT NULL"]
    layout: Annotated[str, "VARCHAR NOT NULL"]
    options: Annotated[str, "VARCHAR NOT NULL"]
    format_version: Annotated[int, "INTEGER NOT NULL"]
    frozen: Annotated[bool, "BOOLEAN DEFAULT false"] = False
    fitted_at: Annotated[datetime | None, "TIMESTAMP"] = None  # in UTC


_COLUMNS = {name: Sql(hint.__metadata__[0]) for name, hint in Row.__annotations__.items()}
# A table of the formats before 4 lacks these, until a model is saved in it.
_ADDED_IN_4 = list(Row._field_defaults)


@functools.lru_cache(maxsize=64)
def _definition(row: Row, database: str) -> Definition:
    options = Options.checked({**json.loads(row.options), "label": row.label, "features": row.features})
    layout = json.loads(row.layout)
    if row.format_version == 1:  # it had only the features, one rule for their gaps, and labels that match exactly
        layout = {"features": [{**details, "missing": options.missing} for details in layout], "trims_labels": False}
        layout |= {"conditions": [], "chosen": [], "registered_metric": options.metric not in FORMAT_1_METRICS}
    features = tuple(
        Feature(name, **details) for name, details in zip(row.features, layout.pop("features"), strict=True)
    )
    layout["conditions"] = [Feature(**one) for one in layout["conditions"]]
    layout = {name: tuple(value) if isinstance(value, list) else value for name, value in layout.items()}
    table = Table(row.table_catalog or database, row.table_schema, row.table_name)
    return Definition(row.name, table, features, options, **layout)


class Catalog:
    """The models of one database, as they were when it was made. Changes go to the connection's transaction."""

    def __init__(self, con: DuckDBPyConnection, database: str, create: bool = False) -> None:
        self.con, self.database = con, database
        self.table = identifier(database, "main", "knn_models")
        if create:
            columns = (t"{name:id} {kind}" for name, kind in _COLUMNS.items())
            con.execute(sql(t"CREATE TABLE IF NOT EXISTS {self.table} ({columns:list})"))
        try:
            names = [column[0] for column in con.execute(sql(t"FROM {self.table}")).description]
            rows = con.fetchall()
        except duckdb.CatalogException:
            names, rows = list(_COLUMNS), []
        if "format_version" in names:
            newest = max((row[names.index("format_version")] for row in rows), default=0)
            if isinstance(newest, int) and newest > FORMAT_VERSION:
                raise Error(
                    f"knn_models has format version {newest}, but this knnsql knows only versions up to "
                    f"{FORMAT_VERSION}. Upgrade knnsql to use this database. Nothing was changed."
                )
        self._lacking = _ADDED_IN_4 if names + _ADDED_IN_4 == list(_COLUMNS) else []
        if names + self._lacking != list(_COLUMNS):
            raise Error(
                f"The table knn_models has the columns {listed(names)}, so it is not one that knnsql made. "
                "Rename it: knnsql keeps its models under that name."
            )
        self.rows = {row[0]: Row(*row) for row in rows}

    def row(self, name: str | None) -> Row:
        """The model of that name, or the default."""
        if not self.rows:
            raise Error(
                f"There is no model {'' if name is None else f'{name!r} '}in the database {self.database!r}. "
                "Fit one, as in CALL knn_fit('risk', 'borrowers', label := 'overdue'), or with knnsql fit.\n"
                "(In IMPORT DATABASE, take the views that call knn functions out of schema.sql, and create them after.)"
            )
        if name is not None:
            return self.rows[resolve("model", name, self.rows)]
        for row in self.rows.values():
            if row.is_default:
                return row
        raise Error(
            f"No model is the default. Name one of {listed(self.rows)} with model := '…', or CALL knn_use('…')."
        )

    def definition(self, name: str | None) -> Definition:
        row = self.row(name)
        try:
            return _definition(row._replace(features=tuple(row.features), is_default=False), self.database)
        except (TypeError, ValueError, KeyError) as error:
            raise Error(
                f"The row of model {row.name!r} in knn_models is damaged ({error}). Fit it again with replace := true."
            ) from None

    def listing(self) -> Sql:
        """A query with a row for each model, for people to read."""
        # The table is made only by the first fit, and one of an older format lacks some columns.
        nulls = (t"NULL::{Sql(kind.split()[0])} AS {name:id}" for name, kind in _COLUMNS.items())
        stored = t"UNION ALL BY NAME FROM {self.table}" if self.rows else t""
        return sql(t"""
            SELECT name, is_default AS "default",
                CASE WHEN label = '' THEN 'search' ELSE options ->> 'task' END AS task,
                nullif(label, '') AS label, features, TRY_CAST(options ->> 'k' AS INTEGER) AS k,
                options ->> 'metric' AS metric, table_name AS examples_table,
                coalesce(frozen, false) AS frozen, fitted_at AT TIME ZONE 'UTC' AS fitted_at
            FROM ((SELECT {nulls:list} LIMIT 0) {stored})
            ORDER BY lower(name) ASC""")

    def check_not_frozen(self, name: str) -> None:
        if (found := find(name, self.rows)) is not None and self.rows[found].frozen:
            raise Error(
                f"Model {found!r} is frozen, so it cannot be changed or replaced. "
                "Fit a model under another name, or first remove this one with knn_drop."
            )

    def save(self, definition: Definition, fitted_at: datetime | None) -> None:
        """Add a model, or replace the one of its name. The first model becomes the default."""
        self.check_not_frozen(definition.name)
        for column in self._lacking:
            self.con.execute(sql(t"ALTER TABLE {self.table} ADD COLUMN {column:id} {_COLUMNS[column]}"))
        old = find(definition.name, self.rows)
        if old is not None:
            self._delete(old)
        options, table = dict(vars(definition.options)), definition.table
        layout = {name: value for name, value in asdict(definition).items() if name not in _IN_COLUMNS}
        for feature in layout["features"]:
            del feature["name"]
        row = Row(
            definition.name,
            not self.rows or (old is not None and self.rows[old].is_default),
            None if table.catalog.lower() == self.database.lower() else table.catalog,
            table.schema,
            table.name,
            options.pop("label"),
            options.pop("features"),
            json.dumps(layout),
            json.dumps(options, ensure_ascii=False),
            FORMAT_VERSION,
            definition.frozen_digest is not None,
            fitted_at,
        )
        self.con.execute(sql(t"INSERT INTO {self.table} VALUES ({row:list})"))

    def use(self, name: str) -> str:
        name = self.row(name).name
        self.con.execute(sql(t"UPDATE {self.table} SET is_default = (name = {name})"))
        return name

    def drop(self, name: str) -> str:
        row = self.row(name)
        left = [other.format_version for other in self.rows.values() if other is not row]
        if left and max(left) < 4 <= row.format_version:
            # With no row of a newer format to tell it so, an older release would take the table for somebody else's.
            for column in _ADDED_IN_4:
                self.con.execute(sql(t"ALTER TABLE {self.table} DROP COLUMN {column:id}"))
        self._delete(row.name)
        if row.is_default and len(self.rows) == 2:
            self.con.execute(sql(t"UPDATE {self.table} SET is_default = true"))
        return row.name

    def _delete(self, name: str) -> None:
        self.con.execute(sql(t"DELETE FROM {self.table} WHERE name = {name}"))
