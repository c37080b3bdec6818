"""knnsql drift."""

from knnsql.cli import flags
from knnsql.cli.command import Run, command
from knnsql.cli.neighbors import Source, show_query
lazy from knnsql.store.quoting import call_sql

EXAMPLE = "knnsql drift data/applicants.csv --train data/borrowers.csv --label overdue"


@command(EXAMPLE, flags.PREDICTING, flags.RESULT)
def drift(run: Run, source: Source) -> None:
    """Show how the rows of SOURCE differ from a model's examples.

    It needs no labels. There is a row for each feature, one for the prediction, and one for the rows as a whole.
    """
    show_query(run, run.connect(), call_sql("knn_drift", source, model=run.model))
