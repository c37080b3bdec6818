"""The commands that put tables and models into a database, and list and remove models."""

import os
from typing import Annotated

import typer

from knnsql.cli import flags, printing
from knnsql.cli.common import Job, command, log
from knnsql.errors import counted
from knnsql.store.quoting import literal

ModelName = Annotated[str, typer.Argument(metavar="NAME", help="A model's name.")]


@command("knnsql load data/borrowers.csv --table borrowers --db bank.duckdb", flags.READING)
def load(
    job: Job,
    paths: Annotated[list[str], typer.Argument(metavar="FILE...", help="Files, globs or folders.")],
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The table to make. By default it is named after the file.")
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add the rows to the table if it exists.")] = False,
) -> None:
    """Put a file into a table.

    Either every row is loaded or none is.
    """
    import duckdb

    from knnsql.store import files, tables

    table = table or flags.name_from(paths[0])
    if append and job.db and os.path.exists(job.db):
        con = job.connect(write=True)
        select = tables.select_to_append(con, table, paths, job.reading)
    else:
        # Checked before the database is opened, so that a bad file neither makes one nor holds its lock.
        with duckdb.connect() as scratch:
            select = files.select(scratch, paths, job.reading)
        con = job.connect(write=True, create=True)
        files.prepare(con, paths)
    rows = tables.load_atomically(con, table, select, append)
    log.info("Loaded %s into %s.", counted(rows, "row"), table)


@command(
    "knnsql fit data/borrowers.csv --label overdue --name risk --db bank.duckdb",
    flags.OPTIONS,
    flags.FORMAT,
    flags.METRICS,
    flags.READING,
)
def fit(
    job: Job,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The examples: a table, a view or a file.")],
    name: Annotated[
        str | None, typer.Option("--name", "--model", metavar="NAME", help="The model's name. By default the source's.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace a model of that name.")] = False,
) -> None:
    """Store a model, and say what it found.

    A model on a table follows that table. A file is first copied into the table NAME_examples.
    """
    from knnsql.fitting.option_changes import describe_changes, stored_options
    from knnsql.options import Options
    from knnsql.store import files

    if not {"label", "features"} & job.options.keys():
        raise typer.BadParameter("name the column to predict, as in --label overdue.", param_hint="--label")
    Options.checked(job.options)
    is_path = files.is_path(source)
    con = job.connect(write=True, create=is_path)
    name = name or (flags.name_from(source) if is_path else source)
    before = stored_options(con, name) if replace else {}
    found = job.fit(name, source, replace)
    if before and (changes := describe_changes(before, stored_options(con, name))):
        log.info("Replacing %s changed %s. Options that are not given take their defaults.", name, "; ".join(changes))
    if job.format == "table":
        printing.show_facts({name: value for name, value in found.items() if name != "warnings"})
    else:
        job.show(con.sql(f"SELECT unnest({literal(found)})"))


@command("knnsql models --db bank.duckdb", flags.RESULT)
def models(job: Job) -> None:
    """List the stored models."""
    from knnsql import api

    job.show(api.models(job.connect()))


@command("knnsql use risk --db bank.duckdb")
def use(job: Job, name: ModelName) -> None:
    """Make a model the default."""
    [(name,)] = job.connect(write=True).execute(f"CALL knn_use({literal(name)})").fetchall()
    log.info("The default model is now %s.", name)


@command("knnsql drop risk --db bank.duckdb")
def drop(job: Job, name: ModelName) -> None:
    """Remove a model. Its table of examples stays."""
    job.connect(write=True).execute(f"CALL knn_drop({literal(name)})").fetchall()
    log.info("Dropped the model %s. Its table of examples is unchanged.", name)
