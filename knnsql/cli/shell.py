"""knnsql shell: SQL at a prompt."""

import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, Annotated

import typer

from knnsql import __version__
from knnsql.cli import flags, printing, signals
from knnsql.cli.common import Job, command
from knnsql.cli.query import Tables, name_tables, read_sql, run_script, run_sql
from knnsql.errors import Error, unknown
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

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
    job: Job,
    table: Tables = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Change nothing, and let other readers open the database too.")
    ] = False,
) -> None:
    """Run SQL at a prompt, with history and completion.

    Without --db it works in memory. With its input redirected, it runs that SQL as knnsql query does.
    """
    if not sys.stdin.isatty():
        run_sql(job, read_sql(None, "-"), table, read_only)
        return
    from knnsql.cli import prompt

    write = not (read_only or job.train)
    con = job.connect(write=write, create=write, memory=True)
    name_tables(job, con, table)
    where = job.db or "in memory, so nothing is saved"
    if job.db and job.train:
        where = f"reading {job.db}, and with --train nothing is saved"
    print(f"knnsql {__version__}, {where}. End each statement with ; or type .help", file=sys.stderr)
    warned = False
    for entry in prompt.entries(con):
        word = entry.rstrip(";").lower()
        if word not in prompt.LEAVING:
            warned = False
            _attempt(job, con, ".help" if word in prompt.ASKING else entry)
        elif warned or not _in_transaction(con):
            return
        else:
            warned = True
            print(
                "A transaction is open. Type COMMIT; to keep its changes, or leave again to lose them.", file=sys.stderr
            )


def _in_transaction(con: DuckDBPyConnection) -> bool:
    """Whether two statements in a row share a transaction. One that has failed has nothing left to lose."""
    import duckdb

    try:
        first, second = (con.execute("SELECT txid_current()").fetchall() for _ in range(2))
    except duckdb.Error:
        return False
    return first == second


def _attempt(job: Job, con: DuckDBPyConnection, entry: str) -> None:
    """Run one entry. An error or Ctrl-C ends that and no more."""
    interrupted, over = threading.Event(), threading.Event()
    turn = threading.Lock()

    def react(number: int) -> None:
        interrupted.set()
        while True:
            with turn:
                if over.is_set():
                    return
                job.interrupt()
            over.wait(0.05)

    began = time.perf_counter()
    with signals.watching({signal.SIGINT: signals.carry_on}, react):
        try:
            if entry.startswith("."):
                _dot_command(job, con, *entry.rstrip(";").split())
                return
            for statement in con.extract_statements(entry):
                if not interrupted.is_set():
                    run_script(job, con, [statement])
            print(f"{time.perf_counter() - began:.3f} s", file=sys.stderr)
        except Exception as error:
            if not interrupted.is_set():
                printing.complain(error)
        finally:
            with turn:
                over.set()
            if interrupted.is_set():
                print("\nStopped.", file=sys.stderr)


def _dot_command(job: Job, con: DuckDBPyConnection, name: str, *arguments: str) -> None:
    from knnsql import api

    if name == ".help":
        print(HELP)
    elif name == ".tables":
        job.show(con.sql("SHOW TABLES"))
    elif name == ".schema":
        job.show(_columns(con, " ".join(arguments)))
    elif name == ".models":
        job.show(api.models(con))
    elif name != ".format":
        raise unknown("command", name, [".help", ".tables", ".schema", ".models", ".format", ".quit"])
    elif (form := " ".join(arguments)) in flags.FORMATS:
        job.format = form
    else:
        raise unknown("format", form, flags.FORMATS)


def _columns(con: DuckDBPyConnection, table: str) -> DuckDBPyRelation:
    if not table:
        raise Error("Name a table, as in .schema borrowers. To list them, type .tables")
    return con.sql(f"SELECT column_name, column_type FROM (DESCRIBE FROM query_table({literal(table)}))")
