"""The commands that put tables and models into a database, and list, freeze and remove models."""

import os
from typing import Annotated

from typer import BadParameter, Option
lazy import duckdb

from knnsql.cli import flags, printing
from knnsql.cli.command import Run, command, log
from knnsql.cli.flags import argument, option
from knnsql.errors import counted
from knnsql.options import Options
lazy from knnsql import api
lazy from knnsql.fitting.option_changes import describe_changes, stored_options
lazy from knnsql.store import files, tables
lazy from knnsql.store.quoting import sql

ModelName = Annotated[str, argument("NAME", "A model's name.")]


@command("knnsql load data/borrowers.csv --table borrowers --db bank.duckdb", flags.READING)
def load(
    run: Run,
    paths: Annotated[list[str], argument("FILE...", "Files, globs or folders.")],
    table: Annotated[str | None, option("NAME", "The table to make. By default it is named after the file.")] = None,
    append: Annotated[bool, Option("--append", help="Add the rows to the table if it exists.")] = False,
) -> None:
    """Put a file into a table.

    Either every row is loaded or none is.
    """
    table = table or flags.name_from(paths[0])
    if append and run.db and os.path.exists(run.db):
        con = run.connect(write=True)
        select = tables.select_to_append(con, table, paths, run.reading)
    else:
        # Checked before the database is opened, so that a bad file neither makes one nor holds its lock.
        with duckdb.connect() as scratch:
            select = files.select(scratch, paths, run.reading)
        con = run.connect(write=True, create=True)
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
    run: Run,
    source: Annotated[str, argument("SOURCE", "The examples: a table, a view or a file.")],
    name: Annotated[
        str | None, option("NAME", "The model's name. By default the source's.", "--name", "--model")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Replace a model of that name.")] = False,
) -> None:
    """Store a model, and say what it found.

    A model on a table follows that table. A file is first copied into the table NAME_examples.
    """
    if not {"label", "features"} & run.options.keys():
        raise BadParameter("name the column to predict, as in --label overdue.", param_hint="--label")
    Options.checked(run.options)
    is_path = files.is_path(source)
    con = run.connect(write=True, create=is_path)
    name = name or (flags.name_from(source) if is_path else source)
    before = stored_options(con, name) if replace else {}
    found = run.fit(con, name, source, replace)
    if before and (changes := describe_changes(before, stored_options(con, name))):
        log.info("Replacing %s changed %s. Options that are not given take their defaults.", name, "; ".join(changes))
    if run.format == "table":
        printing.show_facts({name: value for name, value in found.items() if name != "warnings"})
    else:
        run.show(con.sql(sql(t"SELECT unnest({found})")))


@command("knnsql models --db bank.duckdb", flags.RESULT)
def models(run: Run) -> None:
    """List the stored models."""
    con = run.connect()
    run.show(con.from_arrow(api.models(con)))


@command("knnsql freeze risk risk_march --db bank.duckdb")
def freeze(run: Run, name: ModelName, new_name: Annotated[str, argument("NEW_NAME", "The copy's name.")]) -> None:
    """Store a copy of a model that follows no table.

    Its examples are copied into the table NEW_NAME_examples, which must not change.
    """
    [(_, table, rows)] = run.connect(write=True).execute(sql(t"CALL knn_freeze({name}, {new_name})")).fetchall()
    log.info("Froze %s as %s, with %s in %s.", name, new_name, counted(rows, "row"), table)


@command("knnsql use risk --db bank.duckdb")
def use(run: Run, name: ModelName) -> None:
    """Make a model the default."""
    [(name,)] = run.connect(write=True).execute(sql(t"CALL knn_use({name})")).fetchall()
    log.info("The default model is now %s.", name)


@command("knnsql drop risk --db bank.duckdb")
def drop(run: Run, name: ModelName) -> None:
    """Remove a model. Its table of examples stays."""
    run.connect(write=True).execute(sql(t"CALL knn_drop({name})")).fetchall()
    log.info("Dropped the model %s. Its table of examples is unchanged.", name)
