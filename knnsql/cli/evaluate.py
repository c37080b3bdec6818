"""The commands that say how good a model is: evaluate, tune and report."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnsql.cli import drawing, flags, printing
from knnsql.cli.common import Job, command, log
from knnsql.cli.printing import plain, progress
from knnsql.errors import Error, counted, require
from knnsql.evaluation import DEFAULT_MAX_K
from knnsql.store.quoting import call_sql, literal

if TYPE_CHECKING:
    from knnsql.evaluation.validation import Validation
    from knnsql.functions.evaluate import Scoring
    from knnsql.functions.snapshot import Snapshot

MOST_CLASSES_SHOWN = 12


@contextmanager
def validating(job: Job, description: str) -> Iterator[tuple[Validation, Snapshot]]:
    """The validation that was asked for, with a progress bar."""
    from knnsql import api
    from knnsql.functions.evaluate import planned_validation

    con = job.connect()
    with api.statement_of(con) as statement, progress(description, job.quiet, total=1) as update:
        validation, snapshot = statement.ask(con, planned_validation(statement, job.arguments))
        yield replace(validation, advance=lambda part: update(advance=part)), snapshot


def _show_rows(job: Job, function: Scoring, snapshot: Snapshot, rows: Sequence[tuple[Any, ...]]) -> None:
    job.show(job.con.sql(function.sql(snapshot, job.arguments, literal(json.dumps(rows)))))


@command(
    "knnsql evaluate --train data/borrowers.csv --label overdue",
    flags.JUDGING,
    flags.PREDICTING,
    flags.RESULT,
    uses=["k"],
)
def evaluate(
    job: Job,
    coverage: flags.Coverage = None,
    rows_file: Annotated[
        str | None, typer.Option("--rows", metavar="FILE", help="Write each row with its held-out prediction here.")
    ] = None,
) -> None:
    """Say how well a model does on rows that it has not seen, beside the baseline of guessing.

    --k tries another k on a stored model. With -o or --format, the result is the rows of knn_evaluate.
    --rows writes those of knn_cross_predict.
    """
    from knnsql.evaluation import calibration, cautions, summaries, wording
    from knnsql.functions.evaluate import EVALUATE, k_of
    from knnsql.options import checked_coverage

    with validating(job, "Evaluating") as (validation, snapshot):
        k = k_of(validation.model, job.arguments)
        found, rows = calibration.evaluated(validation, k, checked_coverage(coverage))
        cautions.warn_of_copies(validation)
    if rows_file:
        given = {name: value for name, value in job.arguments.items() if name in (*job.judging, "k", "model")}
        count = printing.write(job.con.sql(call_sql("knn_cross_predict", **given, coverage=coverage)), rows_file)
        log.info("Wrote %s to %s.", counted(count, "row"), rows_file)
    if job.wants_rows:
        _show_rows(job, EVALUATE, snapshot, rows)
        return
    overall, name = wording.overall(rows), plain(validation.model.definition.name)
    unscored = f", and {overall['unscored']:,.0f} unscored for lack of a label or a prediction" * bool(
        overall["unscored"]
    )
    scored = counted(int(overall["rows"] or 0), "row")
    print(f"Model {name}, k = {k or validation.model.options.k}, by {validation}: {scored}{unscored}.")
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
        width = f"{wording.amount(overall['width'])}{' labels' * validation.has_classes}"
        print(
            f"\nAt a coverage of {coverage:g}, {wording.percent(overall['coverage'])} of the rows are covered. "
            f"The mean width is {width}."
        )
    print(f"\n{wording.against_baseline(validation, found, overall)[1]}")
    if validation.model.options.metric == "euclidean" and not validation.model.definition.chosen:
        log.info("A model fitted with --metric learned is often more accurate.")


@command("knnsql tune --db bank.duckdb --apply", flags.JUDGING, flags.PREDICTING, flags.RESULT, uses=["objective"])
def tune(
    job: Job,
    max_k: Annotated[int, typer.Option(metavar="K", help="The largest k to try.")] = DEFAULT_MAX_K,
    apply: Annotated[bool, typer.Option("--apply", help="Store the best k and weights in the model.")] = False,
) -> None:
    """Score every k and weighting, draw the curve and name the best.

    --objective scores a stored model by another one. With -o or --format, the result is the rows of knn_tune.
    """
    from knnsql import api
    from knnsql.evaluation import scores, tuning, wording
    from knnsql.functions.evaluate import TUNE, adopt, tune_rows
    from knnsql.options import checked_k

    if apply and job.train:
        raise typer.BadParameter("a model from --train is not stored. Use knnsql fit --k auto.", param_hint="--apply")
    with validating(job, "Tuning") as (validation, snapshot):
        candidates = tune_rows(validation, job.arguments | {"max_k": checked_k("--max-k", max_k)})
    definition, best = validation.model.definition, tuning.best_of(candidates)
    objective = scores.objective_of(definition.options, job.arguments.get("objective"))
    if job.wants_rows:
        _show_rows(job, TUNE, snapshot, candidates)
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
        job.close()  # Readers were welcome during the search; only this step needs the file to itself.
        with api.statement_of(job.connect(write=True)) as statement:
            adopt(statement, definition, best.k, best.weights)
        log.info("Model %s now has k = %d and %s weights.", definition.name, best.k, best.weights)


@command("knnsql report --db bank.duckdb -o risk.html", flags.JUDGING, flags.PREDICTING, uses=["k", "objective"])
def report(
    job: Job,
    output: Annotated[str, typer.Option("-o", "--output", metavar="FILE.html", help="The page to write.")],
    positive: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The class whose threshold is shown. By default the rarest.")
    ] = None,
) -> None:
    """Write one self-contained page on how good a model is and what it relies on."""
    from knnsql.store.files import outputs

    if not output.lower().endswith((".html", ".htm")):
        raise Error(f"The report is a web page, but {output} does not end in .html. Name a file such as report.html.")
    require("jinja2", "report")
    require("matplotlib", "report")
    from knnsql.functions.evaluate import k_of
    from knnsql.report.page import page

    with outputs.atomic_write(output) as partial, validating(job, "Writing the report") as (validation, _):
        text = page(validation, k_of(validation.model, job.arguments), job.arguments.get("objective"), positive)
        Path(partial).write_text(text, "utf-8")
    log.info("Wrote %s.", output)
