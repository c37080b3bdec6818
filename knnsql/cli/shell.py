"""knnsql shell: SQL at a prompt."""

import os
import re
import signal
import sys
import threading
import time
from typing import Annotated

from typer import Option
lazy import duckdb
lazy from duckdb import DuckDBPyConnection

from knnsql import __version__
from knnsql.cli import flags, printing, signals
from knnsql.cli.command import Run, command
from knnsql.cli.query import Tables, name_tables, path_of, read_sql, run_script, run_sql
from knnsql.errors import Error, unknown
lazy from knnsql import api
lazy from knnsql.cli import prompt
lazy from knnsql.cli.function_help import help_for
lazy from knnsql.store import scripts, statements
lazy from knnsql.store.files.outputs import extension_of
lazy from knnsql.store.files.overwrite_guard import protect_views
lazy from knnsql.store.quoting import sql

HELP = """\
End a statement with ; and press Enter. Tab completes names, Up and Ctrl-R search the history.
Ctrl-C stops a statement or clears the line.
.tables        List the tables and views.
.schema TABLE  List a table's columns and their types.
.models        List the models.
.format NAME   Print results as table, csv, json or jsonl.
.read FILE     Run the SQL in a file.
.output FILE   Write the next result to a file, as -o does. With no name, print it.
.help knn_fit  List a function's arguments.
.quit          Leave, as Ctrl-D does."""


@command("knnsql shell --db bank.duckdb", flags.FORMAT, flags.PREDICTING)
def shell(
    run: Run,
    table: Tables = None,
    read_only: Annotated[
        bool, Option("--read-only", help="Change nothing, and let other readers open the database too.")
    ] = False,
) -> None:
    """Run SQL at a prompt, with history and completion.

    Without --db it works in memory. With its input redirected, it runs that SQL as knnsql query does.
    """
    if not sys.stdin.isatty():
        run_sql(run, read_sql(None, "-"), table, read_only)
        return
    write = not (read_only or run.train)
    con = run.connect(write=write, create=write, memory=True)
    name_tables(run, con, table)
    where = run.db or "in memory, so nothing is saved"
    if run.db and run.train:
        where = f"reading {run.db}, and with --train nothing is saved"
    print(f"knnsql {__version__}, {where}. End each statement with ; or type .help", file=sys.stderr)
    inputs = [path for path in (run.db, run.train, run.metrics, *map(path_of, table or [])) if path]
    warned = False
    for entry in prompt.entries(con):
        word = entry.rstrip(";").lower()
        if word not in prompt.LEAVING:
            warned = False
            _attempt(run, con, ".help" if word in prompt.ASKING else entry, inputs)
        elif warned or not _in_transaction(con):
            return
        else:
            warned = True
            print(
                "A transaction is open. Type COMMIT; to keep its changes, or leave again to lose them.", file=sys.stderr
            )


def _in_transaction(con: DuckDBPyConnection) -> bool:
    """Whether two statements in a row share a transaction. One that has failed has nothing left to lose."""
    try:
        first, second = (con.execute("SELECT txid_current()").fetchall() for _ in range(2))
    except duckdb.Error:
        return False
    return first == second


def _attempt(run: Run, con: DuckDBPyConnection, entry: str, inputs: list[str]) -> None:
    """Run one entry. An error or Ctrl-C ends that and no more. `inputs` are files that no result may replace."""
    interrupted, over = threading.Event(), threading.Event()
    turn = threading.Lock()

    def react(number: int) -> None:
        interrupted.set()
        while True:
            with turn:
                if over.is_set():
                    return
                run.interrupt()
            over.wait(0.05)

    began = time.perf_counter()
    with signals.watching({signal.SIGINT: signals.carry_on}, react):
        try:
            if entry.startswith("."):
                name, *rest = entry.rstrip(";").split(maxsplit=1)
                argument = "".join(rest).strip()
                if name != ".read":
                    _dot_command(run, con, name, argument)
                    return
                if not argument:
                    raise Error("Name a file, as in .read setup.sql")
                entry = read_sql(None, _path(argument))
            for statement in con.extract_statements(entry):
                if not interrupted.is_set():
                    _run_statement(run, con, statement, inputs)
            print(f"{time.perf_counter() - began:.3f} s", file=sys.stderr)
        except Exception as error:
            if not interrupted.is_set():
                printing.complain(error)
        finally:
            with turn:
                over.set()
            if interrupted.is_set():
                print("\nStopped.", file=sys.stderr)


def _run_statement(run: Run, con: DuckDBPyConnection, statement: duckdb.Statement, inputs: list[str]) -> None:
    """A file takes one result only, since a second would replace the first."""
    is_written = bool(run.output) and statements.gives_rows(statement)
    if run.output and is_written:
        scripts.check_output([statement], run.output, inputs)
        protect_views(con, [run.output])
    run_script(run, con, [statement])
    if is_written:
        run.output = None


def _path(argument: str) -> str:
    return os.path.expanduser(argument.strip("'\""))


def _dot_command(run: Run, con: DuckDBPyConnection, name: str, argument: str) -> None:
    match name, argument:
        case ".help", "":
            print(HELP)
        case ".help", function:
            print(help_for(function))
        case ".output", "" | "stdout":
            run.output = None
        case ".output", path:
            extension_of(_path(path))
            run.output = _path(path)
        case ".tables", _:
            printing.show(con.sql("SHOW TABLES"), run.format)
        case ".schema", "":
            raise Error("Name a table, as in .schema borrowers. To list them, type .tables")
        case ".schema", table:
            columns = sql(t"SELECT column_name, column_type FROM (DESCRIBE FROM query_table({table}))")
            printing.show(con.sql(columns), run.format)
        case ".models", _:
            printing.show(con.from_arrow(api.models(con)), run.format)
        case ".format", form if form in flags.FORMATS:
            run.format = form
        case ".format", form:
            raise unknown("format", form, flags.FORMATS)
        case _:
            raise unknown("command", name, re.findall(r"(?m)^\.\w+", HELP))
