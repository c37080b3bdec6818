"""knnsql query: run SQL."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import BadParameter
lazy from duckdb import BinderException, CatalogException, DuckDBPyConnection, Statement

from knnsql.cli import flags, printing
from knnsql.cli.command import Run, command, log
from knnsql.cli.flags import argument, option
from knnsql.errors import Error, words_of
lazy from knnsql import api
lazy from knnsql.functions.file_views import create_view
lazy from knnsql.store import scripts, statements

EXAMPLE = """\
knnsql query "SELECT *, knn_classify(age, income, 3) AS overdue FROM applicants" \\
  --train data/borrowers.csv --label overdue --table applicants=data/applicants.csv"""

Tables = Annotated[
    list[str] | None, option("NAME=FILE", "Give a file a table's name for this run. May be repeated.", "--table")
]


@command(EXAMPLE, flags.RESULT, flags.PREDICTING)
def query(
    run: Run,
    sql: Annotated[str | None, argument("SQL", "One or more statements.")] = None,
    file: Annotated[str | None, option("FILE.sql", "Read the SQL from a file, or - for input.", "-f", "--file")] = None,
    table: Tables = None,
) -> None:
    """Run SQL and print its results.

    Statements run in order and stop at the first error. With -o, the last result goes to the file.
    """
    run_sql(run, read_sql(sql, file), table)


def run_sql(run: Run, sql: str, table: list[str] | None, read_only: bool = False) -> None:
    """Check a script, open the database as the script needs it, and run it."""
    script = scripts.parse(sql)
    if run.output:
        scripts.check_output(script, run.output, map(path_of, table or []))
    writes = not read_only and scripts.needs_write_access(script)
    con = run.connect(write=writes, create=writes, memory=True)
    name_tables(run, con, table)
    run_script(run, con, script)
    if not run.db and scripts.ends_in_local_change(script):
        log.info("This ran in memory, so nothing was saved. Add --db FILE to keep it.")


def run_script(run: Run, con: DuckDBPyConnection, script: list[Statement]) -> None:
    """Run statements in order, and show the result of each that gives rows."""
    with_rows = [position for position, statement in enumerate(script) if statements.gives_rows(statement)]
    for position, statement in enumerate(script):
        try:
            relation = con.sql(statements.bare(statement.query))
        except (BinderException, CatalogException) as error:
            raise Error(words_of(error, statement.query)) from error
        if run.output and position in with_rows[-1:]:
            run.show(relation)
        elif statements.gives_rows(statement):
            if position > with_rows[0] and run.format in ("table", "csv"):
                print(flush=True)
            printing.show(relation, run.format)


def name_tables(run: Run, con: DuckDBPyConnection, tables: list[str] | None) -> None:
    """Make a temporary view of each --table."""
    for name, path in map(_named, tables or []):
        with api.statement_of(con) as statement:
            create_view(con, statement, name, path, run.model)


def path_of(table: str) -> str:
    return _named(table)[1]


def _named(table: str) -> tuple[str, str]:
    """The name and the path in a --table. A file given without a name goes by its own."""
    name, equals, path = table.partition("=")
    if not equals or os.path.exists(table):
        name, path = flags.name_from(table), table
    if not (name and path):
        raise BadParameter(f"{table!r} must be NAME=FILE, as in loans=loans.csv.", param_hint="--table")
    return name, os.path.expanduser(path)  # A shell leaves the ~ in NAME=~/FILE alone.


def read_sql(sql: str | None, file: str | None) -> str:
    """The SQL in the argument, in the file or else on standard input."""
    if sql is not None and file is not None:
        raise BadParameter("give either the SQL or -f FILE.sql, not both.", param_hint="SQL")
    if sql is not None:
        if sql.lower().endswith(".sql") and os.path.isfile(sql):
            raise BadParameter(f"{sql} is a file. Run it with -f {sql}.", param_hint="SQL")
        return sql
    if file is None and sys.stdin.isatty():
        raise BadParameter('give a statement in quotes, as in "SELECT 42", or -f FILE.sql.', param_hint="SQL")
    content = sys.stdin.buffer.read() if file in (None, "-") else Path(file or "").expanduser().read_bytes()
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file or 'The input'} is not UTF-8 text ({error}). Save the SQL as UTF-8.") from error
