"""The commands that need no label: join, outliers and impute."""

from collections.abc import Collection
from typing import Annotated, Any

import typer

from knnsql.cli import flags
from knnsql.cli.common import TRAINED, Job, command
from knnsql.notices import Notices
from knnsql.options import IMPUTE_NAMES, SEARCH_NAMES
from knnsql.store.quoting import call_sql

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A file, a table or view of --db, or a SELECT.")]


def _show(job: Job, con: Any, query: str) -> None:
    """Writing a file binds the query several times, and each warning should come once."""
    from knnsql import api

    api.session_of(con).notices = Notices()
    job.show(con.sql(query))


def _options(names: Collection[str]) -> flags.Group:
    return tuple(flag for flag in flags.OPTIONS if flag.name in names)


def _k(meaning: str) -> Any:
    return typer.Option("--k", metavar="K", help=meaning)


def _paired(value: str | list[str]) -> str | list[str] | dict[str, str]:
    """Names, of which one such as lat=latitude gives the source's column and then the examples'."""
    items = [value] if isinstance(value, str) else value
    if not any("=" in item for item in items):
        return value
    return {item.partition("=")[0].strip(): item.split("=", 1)[-1].strip() for item in items}


@command(
    "knnsql join data/customers.csv data/stores.csv --features lat=latitude,lon=longitude",
    flags.RESULT,
    _options(SEARCH_NAMES),
    flags.METRICS,
    flags.READING,
)
def join(
    job: Job,
    source: Source,
    examples: Annotated[str, typer.Argument(metavar="EXAMPLES", help="The rows to search, given the same way.")],
    k: Annotated[str | None, _k("The neighbours for each row, or all that are --within. Default: 1.")] = None,
    with_ties: Annotated[bool, typer.Option("--with-ties", help="Keep all that tie for the last place.")] = False,
    exclude_self: Annotated[bool, typer.Option("--exclude-self", help="A row is no neighbour of itself.")] = False,
) -> None:
    """Put each row of SOURCE beside its nearest rows in EXAMPLES.

    It needs no model. In --features, --same and --before, A=B pairs the column A of SOURCE with B of EXAMPLES.
    """
    pairs = {name: _paired(job.options[name]) for name in ("features", "same", "before") if name in job.options}
    given = job.options | pairs | {"k": k, "with_ties": with_ties, "exclude_self": exclude_self}
    _show(job, job.connect(memory=True), call_sql("knn_join", source, examples, **given))


@command(
    "knnsql outliers data/sales.csv --features area,price",
    flags.RESULT,
    flags.MODEL,
    _options(SEARCH_NAMES),
    flags.METRICS,
    flags.READING,
)
def outliers(
    job: Job,
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="The rows to score. By default the examples themselves.")
    ] = None,
    examples: Annotated[
        str | None, typer.Option("--train", metavar="FILE", help="The examples, in place of a stored model's.")
    ] = None,
    k: Annotated[str | None, _k("The neighbours that each row is judged by. Default: 20.")] = None,
) -> None:
    """Add each row's local outlier factor, lof, which is near 1 for an ordinary row.

    With --features, each row of SOURCE is judged by the others, or by the rows of --train. Without, the examples
    are those of a model in --db.
    """
    if job.model and (examples or job.options):
        flag = "--train" if examples else flags.spelled(next(iter(job.options)))
        raise typer.BadParameter("a stored model has its own examples and options. Leave out --model.", param_hint=flag)
    if examples or job.options or not (job.db or job.model):
        if not (source or examples):
            raise typer.BadParameter("name the rows to score, or use a model of --db as it is.", param_hint="SOURCE")
        if "features" not in job.options:
            raise typer.BadParameter("name the columns to compare, as in area,price.", param_hint="--features")
        job.train, job.model, source = examples or source, TRAINED, source if examples else None
    _show(job, job.connect(), call_sql("knn_outliers", source=source, k=k, model=job.model))


@command(
    "knnsql impute data/sales.csv --same district -o filled.csv", flags.RESULT, _options(IMPUTE_NAMES), flags.READING
)
def impute(
    job: Job,
    source: Source,
    k: Annotated[str | None, _k("The neighbours that fill each gap. Default: 5.")] = None,
) -> None:
    """Fill each gap of SOURCE from the nearest rows that have that column.

    It needs no model. The columns of --exclude and --same, and identifiers, stay as they are.
    """
    _show(job, job.connect(memory=True), call_sql("knn_impute", source, k=k, **job.options))
