"""knnsql score."""

import sys
from typing import Annotated, Any

from typer import Option

from knnsql.cli import flags, signals
from knnsql.cli.command import Run, command, log
from knnsql.cli.flags import argument, option
from knnsql.cli.printing import progress
from knnsql.errors import counted
lazy from knnsql.batch.job import ScoringJob
lazy from knnsql.batch.settings import Settings

EXAMPLE = "knnsql score data/applicants.csv -o scored.csv --train data/borrowers.csv --label overdue --proba"


@command(EXAMPLE, flags.PREDICTING, uses=["k"])
def score(
    run: Run,
    inputs: Annotated[list[str], argument("INPUT...", "Files, globs or folders, or one table or SELECT.")],
    output: Annotated[
        str, option("OUT", "A file, or a folder that gets one Parquet file for each input.", "-o", "--output")
    ],
    proba: Annotated[bool, Option("--proba", help="Add a column proba_LABEL for each label.")] = False,
    neighbors: Annotated[bool, Option("--neighbors", help="Add the neighbours' ids, labels and distances.")] = False,
    coverage: flags.Coverage = None,
    prefix: Annotated[str, option("TEXT", "Put this before the name of each added column.")] = "",
    new_only: Annotated[bool, Option("--new-only", help="Skip every output that exists, however it was made.")] = False,
    rescore: Annotated[
        bool, Option("--rescore", help="In a folder, replace the scores of an earlier model or of other options.")
    ] = False,
    max_unscored: Annotated[
        float, option("PART", "Fail if a larger part of an input gets no prediction.", min=0, max=1)
    ] = 0.5,
    summary: Annotated[str | None, option("FILE.json", "Write the model's identity and the counts here.")] = None,
    cluster: Annotated[str | None, option("ADDRESS", "Run on the Dask scheduler at this address, or local.")] = None,
) -> None:
    """Write rows with their predictions. Each output appears whole or not at all."""
    k = None if run.train else run.options.get("k")
    settings = Settings(k, proba, neighbors, prefix, max_unscored, run.reading, coverage)
    also_read = [path for path in (run.train, run.metrics) if path]
    scoring = ScoringJob(inputs, output, settings, run.model, new_only, summary, cluster, also_read, rescore)
    signals.interrupters.append(scoring.stop)
    con = run.connect()
    with progress("Scoring", run.quiet) as update:
        report = scoring.run(con, release=run.close, progress=update if sys.stderr.isatty() else None)
    log.info("%s", _line(report, output))


def _line(report: dict[str, Any], output: str) -> str:
    details = [
        (report["unscored"], "with no prediction"),
        (report["empty_rows"] + report["ragged_rows"], "rows left out"),
        (report["unread_files"], "files left out"),
        (sum(report["out_of_range"].values()), "values outside the examples' range"),
        (sum(report["unseen_categories"].values()), "unseen categories"),
        (report["skipped"], "outputs kept from an earlier run"),
    ]
    notes = "".join(f"; {words}: {count:,}" for count, words in details if count)
    return (
        f"Scored {counted(report['rows'], 'row')} into {output} in {report['seconds']:.1f} s "
        f"(model {report['model']!r}, examples {report['examples_hash'][:12]}){notes}."
    )
