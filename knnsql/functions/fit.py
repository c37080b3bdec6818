"""knn_fit, knn_use and knn_drop. Each commits at once, on the side cursor."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import duckdb
import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions.session import Session, known
from knnsql.functions.udfs import on_constants, over_rows, template
from knnsql.model.definition import Table
from knnsql.options import Options
from knnsql.neighbors.arrays import from_texts
from knnsql.store import features, files, fitting, sources
from knnsql.store.catalog import Catalog
from knnsql.store.checksums import checksum_query
from knnsql.store.quoting import identifier, literal
from knnsql.store.transactions import transaction

_ROWS = "knn__rows"


def fit_parameters() -> dict[str, str]:
    """The pieces of the knn_fit macro that list the options."""
    names = [option.name for option in fields(Options)]
    return {
        "option_parameters": ", ".join(f"{identifier(name)} := NULL" for name in names),
        "option_values": "{" + ", ".join(f"{literal(name)}: {identifier(name)}" for name in names) + "}",
    }


@contextlib.contextmanager
def writing(session: Session, database: str, model: str | None = None) -> Iterator[None]:
    """One change to the models at a time, so that two never conflict."""
    with session.lock, session.database.writing:
        query = f"FROM duckdb_databases() WHERE readonly AND database_name = {literal(database)}"
        if session.side.execute(query).fetchall():
            raise Error(f"The database {database!r} is read-only, so its models cannot change. Open it for writing.")
        try:
            yield
        except duckdb.InterruptException:
            raise
        except duckdb.Error as error:
            raise Error(f"{error}\nNothing was changed.") from error
        except MemoryError:
            raise Error("The examples do not fit in memory. Fit on a view with fewer rows or features.") from None
        session.unpin(model)


def fit(session: Session, request: fitting.Request, source: fitting.Followed | str) -> dict[str, Any]:
    with writing(session, request.database, request.name):
        model, found = fitting.fit(session.side, request, source, session.database.metric, session.workers())
        session.database.keep(request.database, request.name, model)
    return found


def fit_files(session: Session, request: fitting.Request, paths: Any, reading: files.ReadOptions) -> dict[str, Any]:
    """Fit on a copy of files, in which ids, codes and classes keep their spellings."""
    options = request.options()
    codes = {options.id: "id"} if options.id else {}
    codes |= dict.fromkeys([options.label, *(options.features or ())], "any")
    codes |= dict.fromkeys(options.categorical, "category")
    if options.task == "classify":
        codes[options.label] = "class"
    with session.lock:
        return fit(session, request, files.select(session.side, paths, reading, codes, others=None))


def fit_rows(session: Session, request: fitting.Request, rows: object, select: str = "*") -> dict[str, Any]:
    """Fit on a copy of a data frame or an Arrow table."""
    with session.lock:
        session.side.register(_ROWS, rows)
        try:
            return fit(session, request, f"SELECT {select} FROM {_ROWS}")
        finally:
            session.side.unregister(_ROWS)


def followed(
    session: Session, request: fitting.Request, source: str, schemas: list[str]
) -> tuple[Table, bool, str] | None:
    """The committed table of that name, whether it is a view, and SQL for its checksum as the caller sees it."""
    with session.lock:
        if not (table := sources.find_table(session.side, source, request.database, schemas)):
            return None
        is_view = not sources.is_base_table(session.side, table)
        try:
            kinds = sources.column_types(session.side, f"FROM {identifier(*table)}")
        except duckdb.CatalogException as error:
            raise Error(
                f"A model cannot follow the view {table.name!r}: {str(error).splitlines()[0]} A view of examples may "
                "use no temp table, data frame or knn function. Store its rows with CREATE TABLE, and fit on that."
            ) from None
        features.check_room(session.side, table, kinds, request.options())
    parts = [source] if table.name == source else sources.name_parts(source)
    return table, is_view, checksum_query(identifier(*parts), is_view, kinds)


@on_constants("fit_sql")
def fit_sql(
    number: int, _: int, database: str, schemas: list[str], name: str, source: object, given: Any, replace: object
) -> str:
    """The statement that fits. It hands over what only the caller's own transaction can see."""
    session: Session = known(number)
    source = sources.check_text(source)
    if not isinstance(replace, bool):
        raise Error(f"replace is {replace!r}, but it must be true or false.")
    request = fitting.Request(database, name, given, replace)
    request.options()
    parts = sources.name_parts(source)
    if found := followed(session, request, source, schemas):
        table, is_view, checksum = found
        call = f"knn__fit_table({number}, {literal(json.dumps([request, table, is_view]))}, ({checksum}))"
    elif files.is_path(source):
        call = f"knn__fit_file({number}, {literal(json.dumps([request, source]))})"
    else:
        call = template("fit_rows").substitute(
            session=number,
            request=literal(json.dumps([request, source])),
            source=identifier(*parts),
            name=literal(parts[-1]),
            anywhere=len(parts) > 1 and parts[0].lower() != "temp",
        )
    return template("fit").substitute(call=call, findings=literal(json.dumps(fitting.FINDINGS)))


@on_constants("fit_table", side_effects=True)
def _fit_table(number: int, text: str, checksum: str) -> str:
    request, table, is_view = json.loads(text)
    return json.dumps(fit(known(number), fitting.Request(*request), fitting.Followed(Table(*table), is_view, checksum)))


@on_constants("fit_file", side_effects=True)
def _fit_file(number: int, text: str) -> str:
    (request, path), session = json.loads(text), known(number)
    return json.dumps(fit_files(session, fitting.Request(*request), path, session.reading))


@over_rows("fit_rows", "VARCHAR", side_effects=True)
def _fit_rows(number: pa.Array, text: pa.Array, uncommitted: pa.Array, kind: pa.Array, rows: pa.Array) -> pa.Array:
    (request, source), session = json.loads(text[0].as_py()), known(number[0].as_py())
    if uncommitted[0].as_py():
        raise Error(f"The table {source!r} is not committed. {fitting.COMMIT_FIRST}")
    if lossy := re.search(r" (BIT|BIGNUM|UHUGEINT|TIME WITH TIME ZONE)(\[\d*\])*[,)]", kind[0].as_py()):
        raise Error(
            f"{source!r} has a {lossy[1]} column, which cannot be copied whole. Cast it, or fit on a stored table."
        )
    with session.lock:
        # Arrow has no ENUM or HUGEINT, so the rows get their SQL types back.
        select = f"unnest(r::{session.side.sqltype(kind[0].as_py())})"
        found = fit_rows(session, fitting.Request(*request), pa.table({"r": rows.flatten()}), select)
    return from_texts([json.dumps(found)])


@on_constants("change", side_effects=True)
def _change(number: int, database: str, action: str, name: object) -> str:
    session: Session = known(number)
    if not isinstance(name, str):
        raise Error(f"The model's name is {name!r}, but it must be some text, such as 'risk'.")
    with writing(session, database, name):
        catalog = Catalog(session.side, database)
        with transaction(session.side):
            if action == "use":
                return catalog.use(name)
            session.database.keep(database, name, None)
            return catalog.drop(name)
