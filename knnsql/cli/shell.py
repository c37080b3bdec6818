"""knnsql shell: SQL at a prompt."""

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
from knnsql.cli.query import Tables, name_tables, read_sql, run_script, run_sql
from knnsql.errors import Error, unknown
lazy from knnsql import api
lazy from knnsql.cli import prompt
lazy from knnsql.store.quoting import sql

HELP = """\
End a statement with ; and press Enter. Tab completes names, Up and Ctrl-R search the history.
Ctrl-C stops a statement or clears the line.
.tables        List the tables and views.
.schema TABLE  List a table's columns and their types.
.models        List the models.
.format NAME   Print results as table, csv, json or jsonl.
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
    warned = False
    for entry in prompt.entries(con):
        word = entry.rstrip(";").lower()
        if word not in prompt.LEAVING:
            warned = False
            _attempt(run, con, ".help" if word in prompt.ASKING else entry)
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


def _attempt(run: Run, con: DuckDBPyConnection, entry: str) -> None:
    """Run one entry. An error or Ctrl-C ends that and no more."""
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
                _dot_command(run, con, *entry.rstrip(";").split())
                return
            for statement in con.extract_statements(entry):
                if not interrupted.is_set():
                    run_script(run, con, [statement])
            print(f"{time.perf_counter() - began:.3f} s", file=sys.stderr)
        except Exception as error:
            if not interrupted.is_set():
                printing.complain(error)
        finally:
            with turn:
                over.set()
            if interrupted.is_set():
                print("\nStopped.", file=sys.stderr)


def _dot_command(run: Run, con: DuckDBPyConnection, name: str, *arguments: str) -> None:
    match name, " ".join(arguments):
        case ".help", _:
            print(HELP)
        case ".tables", _:
            run.show(con.sql("SHOW TABLES"))
        case ".schema", "":
            raise Error("Name a table, as in .schema borrowers. To list them, type .tables")
        case ".schema", table:
            run.show(con.sql(sql(t"SELECT column_name, column_type FROM (DESCRIBE FROM query_table({table}))")))
        case ".models", _:
            run.show(con.from_arrow(api.models(con)))
        case ".format", form if form in flags.FORMATS:
            run.format = form
        case ".format", form:
            raise unknown("format", form, flags.FORMATS)
        case _:
            raise unknown("command", name, [".help", ".tables", ".schema", ".models", ".format", ".quit"])
