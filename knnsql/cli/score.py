"""knnsql score."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from knnsql.cli import flags, signals
from knnsql.cli.common import Job, command, log
from knnsql.cli.printing import progress
from knnsql.errors import counted

EXAMPLE = "knnsql score data/applicants.csv -o scored.csv --train data/borrowers.csv --label overdue --proba"


@command(EXAMPLE, flags.PREDICTING, uses=["k"])
def score(
    job: Job,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, globs or folders, or one table or SELECT.")],
    output: Annotated[
        str,
        Option("-o", "--output", help="A file, or a folder that gets one Parquet file for each input.", metavar="OUT"),
    ],
    proba: Annotated[bool, Option("--proba", help="Add a column proba_LABEL for each label.")] = False,
    neighbors: Annotated[bool, Option("--neighbors", help="Add the neighbours' ids, labels and distances.")] = False,
    coverage: flags.Coverage = None,
    prefix: Annotated[
        str, Option("--prefix", help="Put this before the name of each added column.", metavar="TEXT")
    ] = "",
    new_only: Annotated[bool, Option("--new-only", help="Skip every output that exists, however it was made.")] = False,
    max_unscored: Annotated[
        float,
        Option(
            "--max-unscored", help="Fail if a larger part of an input gets no prediction.", metavar="PART", min=0, max=1
        ),
    ] = 0.5,
    summary: Annotated[
        str | None, Option("--summary", help="Write the model's identity and the counts here.", metavar="FILE.json")
    ] = None,
    cluster: Annotated[
        str | None, Option("--cluster", help="Run on the Dask scheduler at this address, or local.", metavar="ADDRESS")
    ] = None,
) -> None:
    """Write rows with their predictions. Each output appears whole or not at all."""
    from knnsql.batch.job import ScoringJob
    from knnsql.batch.settings import Settings

    k = None if job.train else job.options.get("k")
    settings = Settings(k, proba, neighbors, prefix, max_unscored, job.reading, coverage)
    also_read = [path for path in (job.train, job.metrics) if path]
    scoring = ScoringJob(inputs, output, settings, job.model, new_only, summary, cluster, also_read)
    signals.interrupters.append(scoring.stop)
    con = job.connect()
    with progress("Scoring", job.quiet) as update:
        report = scoring.run(con, release=job.close, progress=update if sys.stderr.isatty() else None)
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
