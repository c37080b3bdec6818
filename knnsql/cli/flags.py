"""The groups of flags that commands share. Model and reading flags are made from the dataclasses that define them."""

from dataclasses import Field, fields
from inspect import Parameter
from pathlib import PurePath
from typing import Annotated, Any, Literal

import typer

from knnsql.errors import Error
from knnsql.options import Options
from knnsql.store.files.options import ReadOptions

Group = tuple[Parameter, ...]

FORMATS = ("table", "csv", "json", "jsonl")

_METAVARS = {"one": "VALUE", "names": "A,B", "factors": "A=2,B=1"}


def spelled(name: str) -> str:
    """An option's name as a flag."""
    return "--" + name.replace("_", "-")


def _flag(name: str, kind: Any, default: Any, meaning: str, *short: str, **settings: Any) -> Parameter:
    option = typer.Option(*short, spelled(name), help=meaning, **settings)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _model_flag(option: Field[Any]) -> Parameter:
    form, meaning = option.metadata["form"], option.metadata["help"]
    kind = str | None if form == "one" else list[str] | None
    meaning += f" Default: {option.default}." if option.default else ""
    return _flag(option.name, kind, None, meaning, metavar=_METAVARS[form], rich_help_panel="Model options")


def _reading_flag(option: Field[Any]) -> Parameter:
    kind, metavar = (bool, None) if option.default is False else (str | None, "VALUE")
    meaning = option.metadata["help"]
    return _flag(option.name, kind, option.default, meaning, metavar=metavar, rich_help_panel="Reading options")


DATABASE: Group = (
    _flag("db", str | None, None, "The database file.", metavar="FILE", envvar="KNNSQL_DB"),
    _flag("wait", float, 30, "How long to wait for a database that is locked.", metavar="SECONDS", min=0),
    _flag("quiet", bool, False, "Print no notes or progress.", "-q"),
)
METRICS: Group = (
    _flag("metrics", str | None, None, "A Python file whose functions become metrics.", metavar="FILE.py"),
)
MODEL: Group = (_flag("model", str | None, None, "The model to use, if not the default one.", metavar="NAME"),)
OPTIONS: Group = tuple(map(_model_flag, fields(Options)))
TRAIN: Group = (
    _flag("train", str | None, None, "Examples to fit a model on, for this run only. Needs --label.", metavar="FILE"),
    *OPTIONS,
)
READING: Group = tuple(map(_reading_flag, fields(ReadOptions)))
FORMAT: Group = (_flag("format", Literal[FORMATS], "table", "How results are printed."),)
RESULT: Group = (
    *FORMAT,
    _flag(
        "output",
        str | None,
        None,
        "Write the result to this file, in the format of its extension.",
        "-o",
        metavar="FILE",
    ),
)
JUDGING: Group = tuple(
    _flag(name, kind | None, None, meaning, metavar=metavar, rich_help_panel="Evaluation options")
    for name, kind, metavar, meaning in [
        (
            "method",
            str,
            "NAME",
            "How rows are held out: loo, holdout or kfold. Default: loo, or kfold for a tuned or learned model.",
        ),
        ("test", str, "SOURCE", "Judge on these labelled rows: a table, a view or a file."),
        ("train_fraction", float, "FRACTION", "The share that a holdout trains on. Default: 0.7."),
        ("folds", int, "N", "The number of folds. Default: 5."),
        ("seed", int, "N", "The seed of a holdout or of the folds. Default: 0."),
        ("group_by", str, "COLUMN", "Judge no row by rows that share its value in this column."),
        ("order_by", str, "COLUMN", "Judge a holdout or each fold by the rows that are earlier in this column."),
    ]
)
PREDICTING: Group = (*MODEL, *TRAIN, *METRICS, *READING)
"""All that a command needs to work with either a stored model or one fitted on the spot."""


Coverage = Annotated[
    float | None, typer.Option(metavar="SHARE", help="Add ranges that hold the true label this often, such as 0.9.")
]


def model_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The model options that were given, in the form that `Options.checked` takes."""
    readers = {"one": lambda name, value: value, "names": _items, "factors": _factors}
    return {
        option.name: readers[option.metadata["form"]](option.name, flags[option.name])
        for option in fields(Options)
        if flags.get(option.name) is not None
    }


def read_options(flags: dict[str, Any]) -> ReadOptions:
    """The reading options that were given."""
    return ReadOptions(**{option.name: flags[option.name] for option in fields(ReadOptions) if option.name in flags})


def _items(name: str, values: list[str]) -> list[str]:
    """The items of a flag that may be repeated, each time with a line of CSV, so that quotes protect a comma."""
    import csv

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
