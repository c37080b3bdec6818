"""Messages about missing values: the rows that are left out, the gaps that are filled and the answers that are NULL."""

import numpy as np

from knnsql.errors import Error, counted, listed
from knnsql.model.definition import Definition
from knnsql.model.examples import Examples, Rows
from knnsql.notices import warn

# A message gives the counts of this many columns.
MOST_NAMED = 8


def _by_column(definition: Definition, gaps: np.ndarray | None, *kinds: str) -> tuple[int, str]:
    """How many rows have a gap in a feature whose `missing` is one of these, and those features with their counts."""
    columns = [j for j, feature in enumerate(definition.features) if feature.missing in kinds]
    if gaps is None or not (rows := int(gaps[:, columns].any(axis=1).sum())):
        return 0, ""
    counts = sorted(zip(gaps[:, columns].sum(axis=0).tolist(), columns, strict=True), key=lambda pair: -pair[0])
    named = [f"{definition.features[j].name!r} ({count:,})" for count, j in counts if count]
    more = f" and {len(named) - MOST_NAMED:,} more" if len(named) > MOST_NAMED else ""
    return rows, ", ".join(named[:MOST_NAMED]) + more


def warn_of_queries(definition: Definition, gaps: np.ndarray | None) -> None:
    """A statement is answered in batches, so the counts are those of the first batch that has such a row."""
    if gaps is None:
        return
    if (found := _by_column(definition, gaps, "null"))[0]:
        warn(
            f"{found[0]:,} of the {counted(len(gaps), 'row')} read get no answer, for lack of a number in {found[1]}. "
            "Fill those in, or use the option missing := 'impute'.",
            topic=("unanswered", definition.name),
        )
    if (found := _by_column(definition, gaps, "impute", "flag"))[0]:
        warn(
            f"{found[0]:,} of the {counted(len(gaps), 'row')} read have a gap that is filled in, in {found[1]}. "
            "Use the option missing := 'null' to give such rows no answer.",
            topic=("filled", definition.name),
        )
    if definition.options.before and (undated := int(gaps[:, -1].sum())):
        warn(
            f"{undated:,} of the {counted(len(gaps), 'row')} read have no {definition.options.before!r}, so no example "
            "is before them and they get no answer. Fill it in.",
            topic=("undated", definition.name),
        )


def warn_of_left_out(definition: Definition, rows: Rows, usable: Examples, examples: Examples) -> None:
    labelled, options = rows.has_label(definition), definition.options
    of_rows = f"of the {counted(len(rows), 'row')} of {definition.table.name!r}"
    if unlabelled := len(rows) - int(labelled.sum()):
        warn(f"{unlabelled:,} {of_rows} have no {options.label!r}, and are left out. Label them to use them.")
    gaps = None if rows.gaps is None else rows.gaps[labelled]
    if (found := _by_column(definition, gaps, "null"))[0]:
        warn(
            f"{found[0]:,} {of_rows} are left out, for lack of a number in {found[1]}. "
            "Fill those in, or use the option missing := 'impute'."
        )
    if zeros := len(usable) - len(examples):
        warn(f"{zeros:,} {of_rows} are zero vectors, which have no cosine, and are left out. Another metric uses them.")
    if options.before and gaps is not None and (undated := int(gaps[:, -1].sum())):
        warn(f"{undated:,} {of_rows} have no {options.before!r}, so they are never neighbours. Fill it in.")


def warn_of_filled(definition: Definition, rows: Rows, usable: Examples) -> None:
    gaps = rows.gaps if rows.gaps is None or usable.kept is None else rows.gaps[usable.kept]
    if (found := _by_column(definition, gaps, "impute", "flag"))[0]:
        how = "takes the median"
        if definition.options.metric == "learned":
            how = "gets an effect of its own"
        elif definition.options.missing == "auto":
            how += " and a flag, so that being missing counts"
        warn(
            f"{found[0]:,} of the {counted(len(usable), 'example')} have a gap, in {found[1]}. "
            f"A gap {how}. "
            "Use missing := 'null' to leave such rows out."
        )


def no_examples(definition: Definition, rows: Rows) -> Error:
    options, cause = definition.options, "there are no rows. Add some examples."
    if len(rows):
        gaps = _by_column(definition, rows.gaps, "null")[1]
        faults = {
            "lacks a label": not rows.has_label(definition).all(),
            f"lacks a number in {gaps}": gaps,
            f"has 0 in {listed([options.row_weights])}": options.row_weights,
            "is a zero vector": options.metric == "cosine",
        }
        cause = f"each of its {counted(len(rows), 'row')} {' or '.join(text for text in faults if faults[text])}."
        cause += " Exclude the columns with gaps, or use missing := 'impute'." if gaps else " Add some that do not."
    return Error(f"Model {definition.name!r} has no usable examples: in {definition.table.name!r}, {cause}")
