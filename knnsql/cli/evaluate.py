"""The commands that say how good a model is: evaluate, tune and report."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option
lazy from duckdb import DuckDBPyConnection

from knnsql.cli import drawing, flags
from knnsql.cli.command import Run, command, log
from knnsql.cli.flags import option
from knnsql.cli.printing import plain, progress
from knnsql.errors import Error, counted, require
from knnsql.options import DEFAULT_MAX_K, checked_coverage, checked_k
lazy from knnsql import api
lazy from knnsql.evaluation import judgement, scores, summaries, tuning, wording
lazy from knnsql.evaluation.scores import Predictions
lazy from knnsql.evaluation.validation import Validation
lazy from knnsql.functions.evaluate import EVALUATE, TUNE, adopt, k_of, planned_validation, tune_rows
lazy from knnsql.functions.snapshot import Snapshot
lazy from knnsql.report.page import page
lazy from knnsql.store.files import outputs
lazy from knnsql.store.quoting import call_sql, literal

MOST_CLASSES_SHOWN = 12


@contextmanager
def validating(run: Run, con: DuckDBPyConnection, description: str) -> Iterator[tuple[Validation, Snapshot]]:
    """The validation that was asked for, with a progress bar."""
    with api.statement_of(con) as statement, progress(description, run.quiet, total=1) as update:
        validation, snapshot = statement.ask(con, planned_validation(statement, run.arguments))
        yield replace(validation, advance=lambda part: update(advance=part)), snapshot


@command(
    "knnsql evaluate --train data/borrowers.csv --label overdue",
    flags.JUDGING,
    flags.PREDICTING,
    flags.RESULT,
    uses=["k"],
)
def evaluate(
    run: Run,
    coverage: flags.Coverage = None,
    rows_file: Annotated[
        str | None, option("FILE", "Write each row with its held-out prediction here.", "--rows")
    ] = None,
) -> None:
    """Say how well a model does on rows that it has not seen, beside the baseline of guessing.

    --k tries another k on a stored model. With -o or --format, the result is the rows of knn_evaluate.
    --rows writes those of knn_cross_predict.
    """
    con = run.connect()
    with validating(run, con, "Evaluating") as (validation, snapshot):
        k = k_of(validation.model, run.arguments)
        found, rows = judgement.evaluated(validation, k, checked_coverage(coverage))
    if rows_file:
        given = {name: value for name, value in run.arguments.items() if name in (*run.judging, "k", "model")}
        run.show(con.sql(call_sql("knn_cross_predict", **given, coverage=coverage)), rows_file)
    if run.wants_rows:
        run.show(con.sql(EVALUATE.sql(snapshot, run.arguments, literal(json.dumps(rows)))))
    else:
        _print_scores(validation, k, found, rows, coverage)


def _print_scores(
    validation: Validation, k: int | None, found: Predictions, rows: list[summaries.Figure], coverage: float | None
) -> None:
    overall, name = wording.overall(rows), plain(validation.model.definition.name)
    scored = counted(int(overall["rows"] or 0), "row")
    if overall["unscored"]:
        scored += f", and {overall['unscored']:,.0f} unscored for lack of a label or a prediction"
    print(f"Model {name}, k = {k or validation.model.options.k}, by {validation}: {scored}.")
    drawing.table([("", "model", "baseline"), *wording.beside_baseline(validation, found, overall)])
    if validation.has_classes:
        labels = wording.by_label(rows)
        by_class = [(label, *map(wording.percent, values.values())) for label, values in labels.items()]
        drawing.table([("class", "precision", "recall", "f1"), *by_class])
        if len(labels) <= MOST_CLASSES_SHOWN:
            counts = {cell[:2]: cell.rows for cell in summaries.confusion(validation, found)}
            lines = [(actual, *(f"{counts.get((actual, other), 0):,}" for other in labels)) for actual in labels]
            drawing.table([("actual \\ predicted", *labels), *lines])
    if coverage is not None:
        covered, width = wording.percent(overall["coverage"]), wording.amount(overall["width"])
        unit = " labels" if validation.has_classes else ""
        print(f"\nAt a coverage of {coverage:g}, {covered} of the rows are covered. The mean width is {width}{unit}.")
    print(f"\n{wording.against_baseline(validation, found, overall)[1]}")
    if validation.model.options.metric == "euclidean" and not validation.model.definition.chosen:
        log.info("A model fitted with --metric learned is often more accurate.")


@command("knnsql tune --db bank.duckdb --apply", flags.JUDGING, flags.PREDICTING, flags.RESULT, uses=["objective"])
def tune(
    run: Run,
    max_k: Annotated[int, option("K", "The largest k to try.")] = DEFAULT_MAX_K,
    apply: Annotated[bool, Option("--apply", help="Store the best k and weights in the model.")] = False,
) -> None:
    """Score every k and weighting, draw the curve and name the best.

    --objective scores a stored model by another one. With -o or --format, the result is the rows of knn_tune.
    """
    if apply and run.train:
        raise BadParameter("a model from --train is not stored. Use knnsql fit --k auto.", param_hint="--apply")
    con = run.connect()
    with validating(run, con, "Tuning") as (validation, snapshot):
        candidates = tune_rows(validation, run.arguments | {"max_k": checked_k("--max-k", max_k)})
    definition, best = validation.model.definition, tuning.best_of(candidates)
    objective = scores.objective_of(definition.options, run.arguments.get("objective"))
    if run.wants_rows:
        run.show(con.sql(TUNE.sql(snapshot, run.arguments, literal(json.dumps(candidates)))))
    else:
        name = wording.objective_name(validation, objective)
        print(f"Model {plain(definition.name)}: {name} by {validation}, {wording.direction(objective)}.\n")
        drawing.curve(candidates, lambda score: wording.shown(objective, score))
        print(f"\nBest: k = {best.k} with {best.weights} weights, {name} {wording.shown(objective, best.score)}.")
        for k, weights, score, _ in candidates:
            if (k, weights) == (definition.options.k, definition.options.weights):
                print(f"Now:  k = {k} with {weights} weights, {name} {wording.shown(objective, score)}.")
    if tuning.is_at_end(candidates, validation):
        log.warning("The best k lies at the end of the range, so a larger one may be better. Raise --max-k.")
    if apply:
        run.close()  # Readers were welcome during the search; only this step needs the file to itself.
        with api.statement_of(run.connect(write=True)) as statement:
            adopt(statement, definition, best.k, best.weights)
        log.info("Model %s now has k = %d and %s weights.", definition.name, best.k, best.weights)


@command("knnsql report --db bank.duckdb -o risk.html", flags.JUDGING, flags.PREDICTING, uses=["k", "objective"])
def report(
    run: Run,
    output: Annotated[str, option("FILE.html", "The page to write.", "-o", "--output")],
    positive: Annotated[
        str | None, option("LABEL", "The class whose threshold is shown. By default the rarest.")
    ] = None,
) -> None:
    """Write one self-contained page on how good a model is and what it relies on."""
    if not output.lower().endswith((".html", ".htm")):
        raise Error(f"The report is a web page, but {output} does not end in .html. Name a file such as report.html.")
    require("jinja2", "report")
    require("matplotlib", "report")
    with (
        outputs.atomic_write(output) as partial,
        validating(run, run.connect(), "Writing the report") as (validation, _),
    ):
        text = page(validation, k_of(validation.model, run.arguments), run.arguments.get("objective"), positive)
        Path(partial).write_text(text, "utf-8")
    log.info("Wrote %s.", output)
