"""The commands that need no label: join, clusters, outliers and impute."""

from dataclasses import asdict
from typing import Annotated

from typer import BadParameter, Option
lazy from duckdb import DuckDBPyConnection

from knnsql.cli import flags
from knnsql.cli.advice import advising_flags
from knnsql.cli.command import TRAINED, Run, command
from knnsql.cli.flags import argument, option
from knnsql.notices import Notices
from knnsql.options import CLUSTER_NAMES, IMPUTE_NAMES, SEARCH_NAMES
lazy from knnsql import api
lazy from knnsql.store.quoting import call_sql

Source = Annotated[str, argument("SOURCE", "A file, a table or view of --db, or a SELECT.")]
_SEARCH = (*(flag for flag in flags.OPTIONS if flag.name in SEARCH_NAMES), *flags.METRICS, *flags.READING)
_CLUSTERS = (*(flag for flag in flags.OPTIONS if flag.name in CLUSTER_NAMES), *flags.METRICS, *flags.READING)
_IMPUTE = (*(flag for flag in flags.OPTIONS if flag.name in IMPUTE_NAMES), *flags.READING)


def show_query(run: Run, con: DuckDBPyConnection, query: str) -> None:
    """Writing a file binds the query several times, and each warning should come once."""
    api.session_of(con).notices = Notices()
    run.show(con.sql(query))


def _paired(value: str | list[str]) -> str | list[str] | dict[str, str]:
    """Names, of which one such as lat=latitude gives the source's column and then the examples'."""
    items = [value] if isinstance(value, str) else value
    if not any("=" in item for item in items):
        return value
    return {item.partition("=")[0].strip(): item.split("=", 1)[-1].strip() for item in items}


@command("knnsql join data/customers.csv data/stores.csv --features lat=latitude,lon=longitude", flags.RESULT, _SEARCH)
def join(
    run: Run,
    source: Source,
    examples: Annotated[str, argument("EXAMPLES", "The rows to search, given the same way.")],
    k: Annotated[str | None, option("K", "The neighbours for each row, or all that are --within. Default: 1.")] = None,
    with_ties: Annotated[bool, Option("--with-ties", help="Keep all that tie for the last place.")] = False,
    exclude_self: Annotated[bool, Option("--exclude-self", help="A row is no neighbour of itself.")] = False,
    one_to_one: Annotated[bool, Option("--one-to-one", help="Use each example once, nearest pairs first.")] = False,
    examples_encoding: Annotated[str | None, option("VALUE", "The encoding of EXAMPLES. Default: --encoding.")] = None,
) -> None:
    """Put each row of SOURCE beside its nearest rows in EXAMPLES.

    It needs no model. In --features, --same and --before, A=B pairs the column A of SOURCE with B of EXAMPLES.
    """
    pairs = {name: _paired(run.options[name]) for name in ("features", "same", "before") if name in run.options}
    given = run.options | pairs | {"k": k, "with_ties": with_ties, "exclude_self": exclude_self}
    given["one_to_one"] = one_to_one
    if examples_encoding:
        given["examples_reading"] = asdict(run.reading) | {"encoding": examples_encoding}
    with advising_flags(SEARCH_NAMES):
        show_query(run, run.connect(memory=True), call_sql("knn_join", source, examples, **given))


@command("knnsql clusters data/customers.csv --features lat,lon --within 20 --min-rows 3", flags.RESULT, _CLUSTERS)
def clusters(
    run: Run,
    source: Source,
    min_rows: Annotated[
        str | None, option("N", "The rows that a core has --within, itself included. Default: 1.")
    ] = None,
) -> None:
    """Add each row's cluster and its size, by DBSCAN.

    It needs --within, and no model. By default, rows that are that near each other, directly or through others, are
    one cluster, which finds duplicates.
    """
    with advising_flags(CLUSTER_NAMES):
        show_query(run, run.connect(memory=True), call_sql("knn_clusters", source, min_rows=min_rows, **run.options))


@command("knnsql outliers data/sales.csv --features area,price", flags.RESULT, flags.MODEL, _SEARCH)
def outliers(
    run: Run,
    source: Annotated[str | None, argument("SOURCE", "The rows to score. By default the examples themselves.")] = None,
    examples: Annotated[str | None, option("FILE", "The examples, in place of a stored model's.", "--train")] = None,
    k: Annotated[str | None, option("K", "The neighbours that each row is judged by. Default: 20.")] = None,
) -> None:
    """Add each row's local outlier factor, lof, which is near 1 for an ordinary row.

    With --features, each row of SOURCE is judged by the others, or by the rows of --train. Without, the examples
    are those of a model in --db.
    """
    if run.model and (examples or run.options):
        flag = "--train" if examples else flags.spelled(next(iter(run.options)))
        raise BadParameter("a stored model has its own examples and options. Leave out --model.", param_hint=flag)
    if examples or run.options or not (run.db or run.model):
        if not (source or examples):
            raise BadParameter("name the rows to score, or use a model of --db as it is.", param_hint="SOURCE")
        if "features" not in run.options:
            raise BadParameter("name the columns to compare, as in area,price.", param_hint="--features")
        run.train, run.model, source = examples or source, TRAINED, source if examples else None
    show_query(run, run.connect(), call_sql("knn_outliers", source=source, k=k, model=run.model))


@command("knnsql impute data/sales.csv --same district -o filled.csv", flags.RESULT, _IMPUTE)
def impute(
    run: Run,
    source: Source,
    k: Annotated[str | None, option("K", "The neighbours that fill each gap. Default: 5.")] = None,
) -> None:
    """Fill each gap of SOURCE from the nearest rows that have that column.

    It needs no model. The columns of --exclude and --same, and identifiers, stay as they are.
    """
    show_query(run, run.connect(memory=True), call_sql("knn_impute", source, k=k, **run.options))
