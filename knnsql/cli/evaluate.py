"""The commands that say how good a model is: evaluate, tune and report."""

import json
from collections.abc import Iterator, Sequence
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
from knnsql.errors import Error, listed, require
from knnsql.options import DEFAULT_MAX_K, checked_coverage, checked_k
lazy from knnsql import api
lazy from knnsql.cli import scorecard
lazy from knnsql.evaluation import scores, tuning, wording
lazy from knnsql.evaluation.hindsight import much_worse_in_order
lazy from knnsql.evaluation.judgement import Judgement, on_the_same_rows
lazy from knnsql.functions.evaluate import (
    TUNE,
    Planned,
    adopt,
    evaluate_columns,
    k_of,
    planned_validation,
    tune_rows,
    typed_rows,
)
lazy from knnsql.functions.judged_columns import JudgedColumns
lazy from knnsql.functions.snapshot import Snapshot, snapshot_of
lazy from knnsql.names import folded
lazy from knnsql.report.page import page
lazy from knnsql.store.files import outputs
lazy from knnsql.store.quoting import call_sql, literal


@contextmanager
def validating(
    run: Run, con: DuckDBPyConnection, description: str, columns: JudgedColumns | None = None
) -> Iterator[tuple[Snapshot, Planned]]:
    """The validation that was asked for, with a progress bar."""
    with api.statement_of(con) as statement, progress(description, run.quiet, total=1) as update:
        planning = planned_validation(statement, run.arguments, columns or JudgedColumns({}))
        snapshot, (validation, segments, rival) = statement.ask(con, planning)
        yield snapshot, (replace(validation, advance=lambda part: update(advance=part)), segments, rival)


@command(
    "knnsql evaluate --train data/borrowers.csv --label overdue",
    flags.JUDGING,
    flags.PREDICTING,
    flags.RESULT,
    uses=["k"],
)
def evaluate(
    run: Run,
    model: Annotated[
        list[str] | None, option("NAME", "The model to use, if not the default one. Repeat it to compare models.")
    ] = None,
    coverage: flags.Coverage = None,
    per: Annotated[
        str | None, option("EXPRESSION", "Give the scores for each value of this column or SQL expression.")
    ] = None,
    baseline: flags.Baseline = None,
    rows_file: Annotated[
        str | None, option("FILE", "Write each row with its held-out prediction here.", "--rows")
    ] = None,
) -> None:
    """Say how well a model does on rows that it has not seen, beside the baseline of guessing.

    --k tries another k on a stored model. With -o or --format, the result is the rows of knn_evaluate, after a column
    `model` if there are several. --rows writes those of knn_cross_predict.
    """
    names, coverage = list(dict.fromkeys(model or [])), checked_coverage(coverage)
    compares = len(names) > 1
    if compares and (run.train or rows_file):
        raise BadParameter("--train and --rows go with one model. Name only one.", param_hint="--model")
    run.model = names[0] if names else run.model
    con, columns = run.connect(), JudgedColumns({"per": per, "baseline": baseline})
    if compares:
        _check_comparable(run, con, names)
    judgements, in_order = [], []
    for name in names if compares else (run.model,):
        run.model = name
        with validating(run, con, "Evaluating", columns) as (_, (validation, segments, rival)):
            judgements.append(Judgement.of(validation, k_of(validation.model, run.arguments), coverage, rival))
            in_order.append(None if run.wants_rows else much_worse_in_order(judgements[-1]))
    if compares:
        judgements = on_the_same_rows(judgements)
        if len(methods := dict.fromkeys(str(one.validation.method) for one in judgements)) > 1:
            log.warning(
                "The models are judged in different ways, by %s, which can favour one. "
                "Give --test, --folds or --order-by to judge them alike.",
                " and by ".join(methods),
            )
    if rows_file:
        given = {name: value for name, value in run.arguments.items() if name in (*run.judging, "k", "model")}
        run.show(con.sql(call_sql("knn_cross_predict", **given, coverage=coverage)), rows_file)
    if run.wants_rows:
        kinds = {"model": "VARCHAR"} | evaluate_columns(columns)
        rows = [(one.validation.model.definition.name, *row) for one in judgements for row in one.table(segments)]
        if not compares:
            kinds, rows = evaluate_columns(columns), [row[1:] for row in rows]
        run.show(con.sql(typed_rows(kinds, literal(json.dumps(rows)))))
        return
    if compares:
        scorecard.print_side_by_side(judgements)
    else:
        scorecard.print_one(judgements[0], coverage)
    if segments:
        scorecard.print_segments(judgements, segments)
    for judgement, worse in zip(judgements, in_order, strict=True):
        scorecard.print_verdict(judgement, worse, is_named=compares)
    if not compares and validation.model.options.metric == "euclidean" and not validation.model.definition.chosen:
        log.info("A model fitted with --metric learned is often more accurate.")


def _check_comparable(run: Run, con: DuckDBPyConnection, names: Sequence[str]) -> None:
    with api.statement_of(con) as statement:
        definitions = [snapshot_of(statement, name).definition for name in names]
    if len({(folded(one.options.label or ""), one.options.task) for one in definitions}) > 1:
        jobs = ", ".join(f"{one.name!r} is to {one.options.task} {one.options.label!r}" for one in definitions)
        raise Error(f"Only models with the same label and task can be compared, but {jobs}. Evaluate them one by one.")
    if not run.judging["test"] and len(tables := dict.fromkeys(one.table for one in definitions)) > 1:
        raise Error(
            f"The models' examples are in different tables, {listed(table.name for table in tables)}, so they would "
            "be judged on different rows. Give them the same labelled rows, with --test."
        )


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
    with validating(run, con, "Tuning") as (snapshot, (validation, _, _)):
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
    coverage: Annotated[
        float | None,
        option("SHARE", "Check ranges that should hold the label this often. Over time, a number has 0.9."),
    ] = None,
    baseline: flags.Baseline = None,
) -> None:
    """Write one self-contained page on how good a model is and what it relies on."""
    if not output.lower().endswith((".html", ".htm")):
        raise Error(f"The report is a web page, but {output} does not end in .html. Name a file such as report.html.")
    require("jinja2", "report")
    require("matplotlib", "report")
    columns, coverage = JudgedColumns({"baseline": baseline}), checked_coverage(coverage)
    with (
        outputs.atomic_write(output) as partial,
        validating(run, run.connect(), "Writing the report", columns) as (_, (validation, _, rival)),
    ):
        k, objective = k_of(validation.model, run.arguments), run.arguments.get("objective")
        text = page(validation, k, objective, positive, coverage, rival)
        Path(partial).write_text(text, "utf-8")
    log.info("Wrote %s.", output)
