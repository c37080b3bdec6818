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
    from knnsql.store import scripts

    script = scripts.parse(sql)
    if job.output:
        scripts.check_output(script, job.output, [_named(entry)[1] for entry in table or []])
    writes = not read_only and scripts.needs_write_access(script)
    con = job.connect(write=writes, create=writes, memory=True)
    name_tables(job, con, table)
    run_script(job, con, script)
    if not job.db and scripts.ends_in_local_change(script):
        log.info("This ran in memory, so nothing was saved. Add --db FILE to keep it.")


def run_script(job: Job, con: DuckDBPyConnection, script: list[Statement]) -> None:
    """Run statements in order, and show the result of each that gives rows."""
    from knnsql.store import statements

    last = max(
        (position for position, statement in enumerate(script) if statements.gives_rows(statement)), default=None
    )
    shown = False
    for position, statement in enumerate(script):
        relation = con.sql(statements.bare(statement.query))
        if position == last and job.output:
            job.show(relation)
        elif statements.gives_rows(statement):
            if shown and job.format in ("table", "csv"):
                print(flush=True)
            printing.show(relation, job.format)
            shown = True


def name_tables(job: Job, con: DuckDBPyConnection, tables: list[str] | None) -> None:
    """Make a temporary view of each --table."""
    from knnsql import api
    from knnsql.functions.file_views import create_view

    for name, path in map(_named, tables or []):
        with api.statement_of(con) as statement:
            create_view(con, statement, name, path, job.model)


def _named(table: str) -> tuple[str, str]:
    """The name and the path in a --table. A file given without a name goes by its own."""
    name, equals, path = table.partition("=")
    if not equals or os.path.exists(table):
        name, path = flags.name_from(table), table
    if not (name and path):
        raise typer.BadParameter(f"{table!r} must be NAME=FILE, as in loans=loans.csv.", param_hint="--table")
    return name, os.path.expanduser(path)  # A shell leaves the ~ in NAME=~/FILE alone.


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
