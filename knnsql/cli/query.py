"""knnsql query: run SQL."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knnsql.cli import flags, printing
from knnsql.cli.app import EXAMPLE
from knnsql.cli.common import Job, command, log
from knnsql.errors import Error

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, Statement

Tables = Annotated[
    list[str] | None,
    typer.Option("--table", metavar="NAME=FILE", help="Give a file a table's name for this run. May be repeated."),
]


@command(EXAMPLE, flags.RESULT, flags.PREDICTING)
def query(
    job: Job,
    sql: Annotated[str | None, typer.Argument(metavar="SQL", help="One or more statements.")] = None,
    file: Annotated[
        str | None, typer.Option("-f", "--file", metavar="FILE.sql", help="Read the SQL from a file, or - for input.")
    ] = None,
    table: Tables = None,
) -> None:
    """Run SQL and print its results.

    Statements run in order and stop at the first error. With -o, the last result goes to the file.
    """
    run_sql(job, read_sql(sql, file), table)


def run_sql(job: Job, sql: str, table: list[str] | None, read_only: bool = False) -> None:
    """Check a script, open the database as the script needs it, and run it."""
    import duckdb

    from knnsql.store import statements

    script = duckdb.extract_statements(sql)
    if not script:
        raise Error("The SQL holds no statement.")
    if job.output:
        if not any(map(statements.gives_rows, script)):
            raise Error(f"No statement gives rows to write to {job.output}. End with a SELECT, or leave out -o.")
        _check_output(job.output, [_named(entry)[1] for entry in table or []], script)
    writes = not read_only and not all(map(statements.only_reads, script))
    if writes and statements.leaves_open(script):
        raise Error("The SQL has a BEGIN with no COMMIT, so its changes would be lost. End it with COMMIT or ROLLBACK.")
    con = job.connect(write=writes, create=writes, memory=True)
    name_tables(job, con, table)
    run_script(job, con, script)
    attaches = any(statement.type == duckdb.StatementType.ATTACH for statement in script)
    if not (job.db or attaches or statements.only_reads(script[-1])):
        log.info("This ran in memory, so nothing was saved. Add --db FILE to keep it.")


def run_script(job: Job, con: "DuckDBPyConnection", script: list["Statement"]) -> None:
    """Run statements in order, and show the result of each that gives rows."""
    from knnsql.store import statements

    last = max((place for place, statement in enumerate(script) if statements.gives_rows(statement)), default=None)
    shown = False
    for place, statement in enumerate(script):
        relation = con.sql(statements.bare(statement.query))
        if place == last and job.output:
            job.show(relation)
        elif statements.gives_rows(statement):
            if shown and job.format in ("table", "csv"):
                print(flush=True)
            printing.show(relation, job.format)
            shown = True


def name_tables(job: Job, con: "DuckDBPyConnection", tables: list[str] | None) -> None:
    """Make a temporary view of each --table."""
    from knnsql.store import files
    from knnsql.store.quoting import identifier

    codes = dict.fromkeys(_codes(job, con), "text") if tables else {}
    for name, path in map(_named, tables or []):
        select = files.select(con, path, job.reading, codes, others=None)
        con.execute(f"CREATE TEMP VIEW {identifier(name)} AS {select}")


def _codes(job: Job, con: "DuckDBPyConnection") -> list[str]:
    """The categorical columns that the run's model holds as text, where 250.10 must not be read as 250.1."""
    import duckdb

    from knnsql import api
    from knnsql.store.files import wanted_kind

    [(transaction, database)] = con.execute("SELECT knn__now(), current_database()").fetchall()
    try:
        pin = api.session_of(con).pin(transaction, database, job.model)
        named = set(pin.definition.options.categorical) & set(pin.definition.feature_names)
        return [name for name in named if wanted_kind(pin.loader.types[name]) == "text"]
    except (Error, duckdb.CatalogException, duckdb.BinderException):
        return []  # There may be no model, and the SQL may need none.


def _named(table: str) -> tuple[str, str]:
    """The name and the path in a --table. A file given without a name goes by its own."""
    name, equals, path = table.partition("=")
    if not equals or os.path.exists(table):
        name, path = flags.name_from(table), table
    if not (name and path):
        raise typer.BadParameter(f"{table!r} must be NAME=FILE, as in loans=loans.csv.", param_hint="--table")
    return name, os.path.expanduser(path)  # A shell leaves the ~ in NAME=~/FILE alone.


def _check_output(output: str, inputs: list[str], script: list["Statement"]) -> None:
    """Refuse a bad -o before any statement has run."""
    from knnsql.store import outputs
    from knnsql.store.files.overwrite_guard import named_in, spare

    outputs.extension_of(output)
    spare(output, [*inputs, *(path for statement in script for path in named_in(statement.query))])


def read_sql(sql: str | None, file: str | None) -> str:
    """The SQL in the argument, in the file or else on standard input."""
    if sql is not None and file is not None:
        raise typer.BadParameter("give either the SQL or -f FILE.sql, not both.", param_hint="SQL")
    if sql is not None:
        if sql.lower().endswith(".sql") and os.path.isfile(sql):
            raise typer.BadParameter(f"{sql} is a file. Run it with -f {sql}.", param_hint="SQL")
        return sql
    if file is None and sys.stdin.isatty():
        raise typer.BadParameter('give a statement in quotes, as in "SELECT 42", or -f FILE.sql.', param_hint="SQL")
    content = sys.stdin.buffer.read() if file in (None, "-") else Path(file or "").expanduser().read_bytes()
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file or 'The input'} is not UTF-8 text ({error}). Save the SQL as UTF-8.") from error
