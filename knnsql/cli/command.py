"""What every command is built from.

    @command("knnsql tune --db bank.duckdb", flags.PREDICTING, flags.RESULT, uses=["objective"])
    def tune(run: Run, max_k: Annotated[int, option("K", "...")] = 50) -> None:
        con = run.connect()
        run.show(con.sql(...))

A command reports a failure by raising `knnsql.Error`, and wrong usage by raising `typer.BadParameter`. Ctrl-C
interrupts its connection and reaches it as KeyboardInterrupt or as a DuckDB error. Its module imports anything heavy
lazily, because every run imports every command.
"""

import inspect
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from os.path import exists, expanduser, isfile, lexists
from typing import Any

import typer
lazy from duckdb import DuckDBPyConnection, DuckDBPyRelation

from knnsql.cli import flags, printing, signals
from knnsql.errors import Error, counted
lazy from knnsql import api
lazy from knnsql.cli import database
lazy from knnsql.metric_files import register_metrics
lazy from knnsql.store.files.overwrite_guard import protect_inputs, protect_views

TRAINED = "model"
"""The name of the model that --train fits."""

log = logging.getLogger("knnsql")


class Run:
    """One run of a command: its shared flags, its connection and its output."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.db: str | None = given.get("db") or None
        self.wait: float = given.get("wait", 0)
        self.quiet: bool = given.get("quiet", False)
        self.metrics: str | None = given.get("metrics")
        self.train: str | None = given.get("train")
        self.format: str = given.get("format", "table")
        self.output: str | None = given.get("output")
        self.options = flags.model_options(given)
        self.judging = {flag.name: given.get(flag.name) for flag in flags.JUDGING}
        if self.train and (self.judging["test"] or self.judging["method"] == "loo"):
            self.judging["order_by"] = None  # it is the model's own, which these methods ignore
        self.reading = flags.read_options(given)
        # None stands for the default model.
        self.model: str | None = given.get("model") or (TRAINED if self.train else None)
        self._con: DuckDBPyConnection | None = None
        self._made: str | None = None
        self._replaced: list[str] = []

    @property
    def wants_rows(self) -> bool:
        """Whether a file or a format was asked for, in place of what the command prints for a reader."""
        return bool(self.output) or self.format != "table"

    @property
    def arguments(self) -> dict[str, Any]:
        """As the evaluation functions take them. With --train, fit has already made the options the model's own."""
        return self.judging | ({} if self.train else self.options) | {"model": self.model}

    def protect(self, given: dict[str, Any]) -> None:
        """Refuse an output that would replace an input. `given` are the command's own parameters."""
        outputs = self.output, given.get("output"), given.get("summary"), given.get("rows_file")
        inputs = self.train, self.judging["test"], given.get("source"), given.get("examples"), self.metrics, self.db
        self._replaced = [path for path in outputs if path and ("://" in path or isfile(expanduser(path)))]
        protect_inputs(self._replaced, inputs)

    def connect(self, write: bool = False, create: bool = False, memory: bool = False) -> DuckDBPyConnection:
        """Open the database, with --metrics registered and any --train model fitted as the default.

        The file is opened read-only unless `write`, and made only if `create`. With `memory`, naming no database
        is no error. With --train the connection is in memory, and sees the tables of any --db without changing them.
        """
        if self.train and self.db == os.environ.get("KNNSQL_DB") and not exists(self.db or ""):
            self.db = None
        if self.train and self.db and write:
            raise Error(
                f"A model from --train lasts for one run, so this cannot also write to {self.db}. "
                "Store the model with knnsql fit, and leave out --train."
            )
        if not (self.db or self.train or memory):
            raise typer.BadParameter("name the database file, or set KNNSQL_DB.", param_hint="--db")

        stored = self.db if self.db and not self.train else ":memory:"
        if create and stored != ":memory:" and not lexists(path := expanduser(stored)):
            self._made = path
        con = self._con = database.opened(stored, self.wait, write, create)
        signals.interrupters.append(self.interrupt)
        session = api.session_of(con)
        session.reading = self.reading
        if self.metrics:
            register_metrics(con, self.metrics)
        if self.train:
            source = database.attach(con, self.db, self.wait, self.train) if self.db else self.train
            self.fit(con, self.model or TRAINED, source)
        elif self.model:
            session.preferred = self.model
        protect_views(con, self._replaced)
        return con

    def fit(self, con: DuckDBPyConnection, name: str, source: str, replace: bool = False) -> dict[str, Any]:
        """Fit a model with the options that were given, and show the progress of a long fit."""
        with printing.progress("Fitting", self.quiet, total=1) as update:
            api.session_of(con).progress = lambda share: update(completed=share)
            return api.fit(con, name, source, replace=replace, reading=self.reading, **self.options)

    def interrupt(self) -> None:
        """Stop the statement that is running, from another thread."""
        if con := self._con:
            api.interrupt(con)

    def close(self) -> None:
        """Let go of the database. This happens anyway when the command ends."""
        con, self._con = self._con, None
        if con:
            con.close()

    def remove_empty_database(self) -> None:
        """After a failure, remove a database that this run made and that holds nothing. The lock is still ours."""
        if self._made and self._con:
            # The failure itself is the one to report. A cursor sees only what was committed, and is not interrupted.
            with suppress(Exception), self._con.cursor() as cursor:
                if database.is_empty(cursor):
                    os.remove(self._made)
                    os.remove(f"{self._made}.wal")

    def show(self, relation: DuckDBPyRelation, output: str | None = None) -> None:
        """Write a result to `output` or to -o. With neither, print it as --format says."""
        if output := output or self.output:
            log.info("Wrote %s to %s.", counted(printing.write(relation, output), "row"), output)
        else:
            printing.show(relation, self.format)


def command(example: str, *groups: flags.Group, uses: Sequence[str] = ()) -> Callable[[Callable[..., None]], Any]:
    """Make a command of a function that takes a `Run` and then its own Typer parameters.

    It gains the flags of `flags.DATABASE` and of `groups`, except where it has a parameter of the same name. Model
    options are wrong usage without --train, other than those that the command `uses` itself, from `run.options`.
    """

    def decorate(function: Callable[..., None]) -> Any:
        own = list(inspect.signature(function).parameters.values())[1:]
        taken = {parameter.name for parameter in own}
        shared = {flag.name: flag for flag in chain(*groups, flags.DATABASE) if flag.name not in taken}

        def invoke(**given: Any) -> None:
            run = Run({name: given.pop(name) for name in shared})
            if "train" in shared:
                _check_training(run, [*uses, *(run.judging if flags.JUDGING in groups else ())])
            printing.print_notes(run.quiet)
            try:
                run.protect(given)
                function(run, **given)
            except BaseException:
                run.remove_empty_database()
                raise
            finally:
                run.close()

        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]
        invoke.__name__, invoke.__doc__ = function.__name__, function.__doc__
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(invoke).update(__signature__=inspect.Signature(parameters), example=example)
        return invoke

    return decorate


def _check_training(run: Run, uses: Sequence[str]) -> None:
    if run.train and not {"label", "features"} & run.options.keys():
        raise typer.BadParameter("add --label COLUMN, the column to predict.", param_hint="--train")
    unused = [name for name in run.options if name not in uses]
    if unused and not run.train:
        raise typer.BadParameter(
            "it goes with --train FILE. To change a stored model, run knnsql fit --replace.",
            param_hint=flags.spelled(unused[0]),
        )
