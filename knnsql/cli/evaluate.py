"""The commands that say how good a model is: evaluate, tune and report."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnsql.cli import drawing, flags
from knnsql.cli.common import Job, command, log
from knnsql.cli.printing import counted, plain, progress
from knnsql.errors import Error, require
from knnsql.evaluation import DEFAULT_MAX_K
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from knnsql.evaluation.validation import Validation
    from knnsql.functions.session import Pin

MOST_CLASSES_SHOWN = 12
# A report votes on each row hundreds of times. For this few examples that still ends sooner than numba would compile.
FEW_EXAMPLES, COMPILING_SECONDS = 100, 4.0


class Judging:
    """A command's connection, and its model as it is now."""

    def __init__(self, job: Job) -> None:
        from knnsql import api

        # With --train these are the model's own options, which fit has settled.
        self.job, self.given = job, job.judging | ({} if job.train else job.options)
        self.con: DuckDBPyConnection = job.connect()
        query = "SELECT txid_current(), current_database(), current_schemas(false)"
        transaction, self.database, self.schemas = self.con.execute(query).fetchall()[0]
        self.pin: Pin = api.session_of(self.con).pin(transaction, self.database, job.model)

    @contextmanager
    def trial(self, description: str) -> Iterator["Validation"]:
        """The trial that was asked for, with a progress bar."""
        from knnsql.functions import evaluate
        from knnsql.neighbors.arrays import combine_chunks

        test = None
        if self.given.get("test") is not None:
            rows = self.con.sql(evaluate.test_rows_sql(self.pin, self.schemas, self.given["test"]))
            test = combine_chunks(rows.to_arrow_table()[0])
        with progress(description, self.job.quiet, total=1) as update:
            yield replace(evaluate.trial_of(self.pin, self.given, test), advance=lambda part: update(advance=part))

    def shown_as_rows(self, function: str, rows: Sequence[tuple[Any, ...]]) -> bool:
        """Give the SQL function's rows if a file or a format was asked for."""
        from knnsql.functions import evaluate

        if self.job.wants_rows:
            self.job.show(self.con.sql(evaluate.rows_sql(self.pin, function, self.given, literal(json.dumps(rows)))))
        return self.job.wants_rows


@command(
    "knnsql evaluate --train data/borrowers.csv --label overdue",
    flags.JUDGING,
    flags.PREDICTING,
    flags.RESULT,
    uses=["k"],
)
def evaluate(job: Job) -> None:
    """Say how well a model does on rows that it has not seen, beside the baseline of guessing.

    --k tries another k on a stored model. With -o or --format, the result is the rows of knn_evaluate.
    """
    from knnsql.evaluation import metrics, scores, wording
    from knnsql.functions.evaluate import k_of

    run = Judging(job)
    with run.trial("Evaluating") as trial:
        k = k_of(trial.model, run.given.get("k"))
        found = scores.verdicts(trial, k)
        rows = metrics.evaluate(trial, found, k)
    trial.warn_of_copies()
    if run.shown_as_rows("evaluate", rows):
        return
    overall, name = wording.overall(rows), plain(trial.model.definition.name)
    unscored = f", and {overall['unscored']:,.0f} unscored for lack of a label or a number" * bool(overall["unscored"])
    print(f"Model {name}, k = {k}, by {trial}: {counted(int(overall['rows'] or 0), 'row')}{unscored}.")
    drawing.table([("", "model", "baseline"), *wording.beside_baseline(trial, found, overall)])
    if trial.has_classes:
        labels = wording.by_label(rows)
        by_class = [(label, *map(wording.percent, values.values())) for label, values in labels.items()]
        drawing.table([("class", "precision", "recall", "f1"), *by_class])
        if len(labels) <= MOST_CLASSES_SHOWN:
            counts = {cell[:2]: cell.rows for cell in metrics.confusion(trial, found)}
            lines = [(actual, *(f"{counts.get((actual, other), 0):,}" for other in labels)) for actual in labels]
            drawing.table([("actual \\ predicted", *labels), *lines])
    print(f"\n{wording.against_baseline(trial, found, overall)[1]}")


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
    from knnsql.functions import evaluate
    from knnsql.options import checked_k

    if apply and job.train:
        raise typer.BadParameter("a model from --train is not stored. Use knnsql fit --k auto.", param_hint="--apply")
    run = Judging(job)
    definition = run.pin.definition
    objective = scores.objective_of(definition.options, run.given.get("objective"))
    with run.trial("Tuning") as trial:
        candidates = tuning.tune(trial, objective, checked_k("--max-k", max_k))
    best = tuning.best_of(candidates)
    if not run.shown_as_rows("tune", candidates):
        name = wording.objective_name(trial, objective)
        print(f"Model {plain(definition.name)}: {name} by {trial}, {wording.direction(objective)}.\n")
        drawing.curve(candidates, lambda score: wording.shown(objective, score))
        print(f"\nBest: k = {best.k} with {best.weights} weights, {name} {wording.shown(objective, best.score)}.")
        for k, weights, score, _ in candidates:
            if (k, weights) == (definition.options.k, definition.options.weights):
                print(f"Now:  k = {k} with {weights} weights, {name} {wording.shown(objective, score)}.")
    if tuning.is_at_end(candidates, trial):
        log.warning("The best k lies at the end of the range, so a larger one may be better. Raise --max-k.")
    if apply:
        job.close()  # Readers were welcome during the search; only this step needs the file to itself.
        evaluate.adopt(api.session_of(job.connect(write=True)), run.database, definition, best.k, best.weights)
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
    from knnsql.evaluation.scores import objective_of
    from knnsql.functions.evaluate import k_of
    from knnsql.report.page import page
    from knnsql.search.kernels import JIT_THRESHOLD

    run = Judging(job)
    if len(run.pin.model.examples) <= FEW_EXAMPLES:
        JIT_THRESHOLD["cold"] = COMPILING_SECONDS
    with outputs.atomic_write(output) as partial, run.trial("Writing the report") as trial:
        k, objective = k_of(trial.model, run.given.get("k")), run.given.get("objective")
        text = page(trial, k, objective_of(trial.model.options, objective), positive)
        Path(partial).write_text(text, "utf-8")
    log.info("Wrote %s.", output)
