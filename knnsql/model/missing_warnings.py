"""Messages about missing values: the rows that are left out, the gaps that are filled and the answers that are NULL."""

from collections import Counter

import numpy as np

from knnsql.errors import Error, counted, listed
from knnsql.model.definition import Definition
from knnsql.model.examples import Examples, Rows
from knnsql.neighbors.encoding import Encoding
from knnsql.notices import RowWarning, by_column, warn, warn_of_rows


def _count_gaps(definition: Definition, gaps: np.ndarray | None, *kinds: str) -> tuple[int, Counter[str]]:
    """How many rows have a gap in a feature whose `missing` is one of these, and how many in each such feature."""
    columns = [j for j, feature in enumerate(definition.features) if feature.missing in kinds]
    if gaps is None or not (rows := int(gaps[:, columns].any(axis=1).sum())):
        return 0, Counter()
    counts = zip(columns, gaps[:, columns].sum(axis=0).tolist(), strict=True)
    return rows, Counter({definition.features[j].name: count for j, count in counts})


def _by_column(definition: Definition, gaps: np.ndarray | None, *kinds: str) -> tuple[int, str]:
    rows, counts = _count_gaps(definition, gaps, *kinds)
    return rows, by_column(counts)


def warn_of_queries(definition: Definition, gaps: np.ndarray | None) -> None:
    """`gaps` are those of one batch."""
    if gaps is None:
        return
    rows, columns = _count_gaps(definition, gaps, "null")
    if rows:
        advice = "Such rows get no answer. Fill them in, or use the option missing := 'impute'."
        warn_of_rows(RowWarning("A number is missing", rows, advice, columns), ("unanswered", definition.name))
    rows, columns = _count_gaps(definition, gaps, "impute", "flag")
    if rows:
        advice = "Use the option missing := 'null' to give such rows no answer."
        warn_of_rows(RowWarning("A gap is filled", rows, advice, columns), ("filled", definition.name))
    if definition.options.before and (rows := int(gaps[:, -1].sum())):
        advice = "No example is before such rows, so they get no answer. Fill it in."
        warn_of_rows(
            RowWarning(f"{definition.options.before!r} is missing", rows, advice), ("undated", definition.name)
        )


def warn_of_unrelated(definition: Definition, encoding: Encoding, matrix: np.ndarray) -> None:
    """Where a label is predicted from texts and sets alone, the queries that are equally far from every example."""
    if not definition.options.label or any(feature.kind not in ("text", "set") for feature in definition.features):
        return
    unrelated = [one.are_unrelated(matrix[:, encoding.slices[j].start]) for j, one in encoding.documents.items()]
    if rows := int(np.all(unrelated, axis=0).sum()):
        fact = f"{' with '.join(map(repr, definition.feature_names))} is blank, or shares no term with any example,"
        advice = "All examples are equally far from such rows, so their answers say little. Add examples like them."
        warn_of_rows(RowWarning(fact, rows, advice), ("unrelated", definition.name))


def warn_of_left_out(definition: Definition, rows: Rows, usable: Examples, examples: Examples) -> None:
    labelled, options = rows.has_label(definition), definition.options
    of_rows = f"of the {counted(len(rows), 'row')} of {definition.table.name!r}"
    if unlabelled := len(rows) - int(labelled.sum()):
        advice = "" if definition.frozen_digest else " Label them to use them."
        warn(f"{unlabelled:,} {of_rows} have no {options.label!r}, and are left out.{advice}")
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
