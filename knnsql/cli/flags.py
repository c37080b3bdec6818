"""The groups of flags that commands share. Model and reading flags are made from the dataclasses that define them."""

import csv
from dataclasses import Field, fields
from functools import partial
from inspect import Parameter
from pathlib import PurePath
from typing import Annotated, Any, Literal

import typer

from knnsql.errors import Error
from knnsql.options import Options
from knnsql.store.files.options import ReadOptions

type Group = tuple[Parameter, ...]

FORMATS = ("table", "csv", "json", "jsonl")

_METAVARS = {"one": "VALUE", "names": "A,B", "factors": "A=2,B=1"}


def spelled(name: str) -> str:
    """An option's name as a flag."""
    return "--" + name.replace("_", "-")


def argument(metavar: str, meaning: str) -> Any:
    return typer.Argument(metavar=metavar, help=meaning)


def option(metavar: str | None, meaning: str, *names: str, **settings: Any) -> Any:
    """A flag that takes a value. Without `names`, it is named after its parameter."""
    return typer.Option(*names, metavar=metavar, help=meaning, **settings)


def _flag(
    name: str, kind: Any, metavar: str | None, meaning: str, *short: str, default: Any = None, **settings: Any
) -> Parameter:
    kind = kind | None if default is None else kind
    declared = option(metavar, meaning, *short, spelled(name), **settings)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declared])


def _model_flag(field: Field[Any]) -> Parameter:
    form, meaning = field.metadata["form"], field.metadata["help"]
    meaning += f" Default: {field.default}." if field.default else ""
    kind = str if form == "one" else list[str]
    return _flag(field.name, kind, _METAVARS[form], meaning, rich_help_panel="Model options")


def _reading_flag(field: Field[Any]) -> Parameter:
    kind, meaning = bool if field.default is False else str, field.metadata["help"]
    return _flag(field.name, kind, "VALUE", meaning, default=field.default, rich_help_panel="Reading options")


_judging_flag = partial(_flag, rich_help_panel="Evaluation options")

DATABASE: Group = (
    _flag("db", str, "FILE", "The database file.", envvar="KNNSQL_DB"),
    _flag("wait", float, "SECONDS", "How long to wait for a database that is locked.", default=30, min=0),
    _flag("quiet", bool, None, "Print no notes or progress.", "-q", default=False),
)
METRICS: Group = (_flag("metrics", str, "FILE.py", "A Python file whose functions become metrics."),)
MODEL: Group = (_flag("model", str, "NAME", "The model to use, if not the default one."),)
TRAIN: Group = (_flag("train", str, "FILE", "Examples to fit a model on, for this run only. Needs --label."),)
OPTIONS: Group = tuple(map(_model_flag, fields(Options)))
READING: Group = tuple(map(_reading_flag, fields(ReadOptions)))
FORMAT: Group = (_flag("format", Literal[FORMATS], None, "How results are printed.", default="table"),)
OUTPUT: Group = (_flag("output", str, "FILE", "Write the result to this file, in the format of its extension.", "-o"),)
JUDGING: Group = (
    _judging_flag(
        "method",
        str,
        "NAME",
        "How rows are held out: loo, holdout or kfold. Default: loo, or kfold if tuned, learned or ordered.",
    ),
    _judging_flag("test", str, "SOURCE", "Judge on these labelled rows: a table, a view or a file."),
    _judging_flag("train_fraction", float, "FRACTION", "The share that a holdout trains on. Default: 0.7."),
    _judging_flag("folds", int, "N", "The number of folds. Default: 5."),
    _judging_flag("seed", int, "N", "The seed of a holdout or of the folds. Default: 0."),
    _judging_flag("group_by", str, "COLUMN", "Judge no row by rows that share its value in this column."),
    _judging_flag(
        "order_by", str, "COLUMN", "Judge a holdout or each fold by the rows that are earlier in this column."
    ),
)
RESULT: Group = FORMAT + OUTPUT
PREDICTING: Group = MODEL + TRAIN + OPTIONS + METRICS + READING
"""All that a command needs to work with either a stored model or one fitted on the spot."""

Coverage = Annotated[float | None, option("SHARE", "Add ranges that hold the true label this often, such as 0.9.")]
Baseline = Annotated[str | None, option("COLUMN", "Compare with the predictions in this column, in place of a guess.")]


def model_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The model options that were given, in the form that `Options.checked` takes."""
    readers = {"one": lambda name, value: value, "names": _items, "factors": _factors}
    return {
        field.name: readers[field.metadata["form"]](field.name, flags[field.name])
        for field in fields(Options)
        if flags.get(field.name) is not None
    }


def read_options(flags: dict[str, Any]) -> ReadOptions:
    """The reading options that were given."""
    return ReadOptions(**{field.name: flags[field.name] for field in fields(ReadOptions) if field.name in flags})


def _items(name: str, values: list[str]) -> list[str]:
    """The items of a flag that may be repeated, each time with a line of CSV, so that quotes protect a comma."""
    return [item.strip() for line in csv.reader(values, skipinitialspace=True) for item in line if item.strip()]


def _factors(name: str, values: list[str]) -> str | dict[str, str]:
    items = _items(name, values)
    if len(items) == 1 and "=" not in items[0]:
        return items[0]
    for item in items:
        if "=" not in item:
            raise Error(f"{spelled(name)} has {item!r}, but each item must be NAME=NUMBER, as in age=2,income=0.5.")
    return {key.strip(): factor for key, _, factor in (item.rpartition("=") for item in items)}


def name_from(source: str) -> str:
    """The name that a source suggests for a table or model: loans for data/loans.csv.gz or for loans/*.parquet."""
    parts = [part.partition(".")[0] for part in PurePath(source).parts if not set(part) & set("*?")]
    return next((part for part in reversed(parts) if part.strip("/")), "data")
