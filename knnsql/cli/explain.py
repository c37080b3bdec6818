"""The command that says why one row gets its answer."""

import re
import shutil
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnsql.cli import drawing, flags
from knnsql.cli.common import Job, command, log
from knnsql.cli.judge import Judging
from knnsql.cli.printing import counted, plain, progress
from knnsql.errors import Error, listed
from knnsql.store.quoting import identifier, literal

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from knnsql.model.model import Model

# With more features than this, or than fit the terminal, the table shows those with the largest part in the distances.
MOST_COLUMNS = 20


def _row_sql(run: Judging, pairs: list[str]) -> str:
    """The typed row that NAME=VALUE pairs stand for. An empty value is a missing one."""
    from knnsql.model.explanation import raw_type
    from knnsql.model.names import find, resolve

    definition, given = run.pin.definition, {}
    for pair in pairs:
        if "=" not in pair:
            raise typer.BadParameter(
                f"{pair!r} has no value. Write each feature as in age=42.", param_hint="NAME=VALUE"
            )
        cuts = [at for at, letter in enumerate(pair) if letter == "="]
        cut = next((at for at in cuts if find(pair[:at], definition.feature_names)), cuts[0])
        name = resolve("feature", pair[:cut], definition.feature_names, f"model {definition.name!r}")
        if name in given:
            raise Error(f"{name!r} is given twice. Give each feature once.")
        given[name] = pair[cut + 1 :]
    if absent := [name for name in definition.feature_names if name not in given]:
        raise Error(
            f"Model {definition.name!r} also needs {listed(absent)}. "
            f"Add {absent[0]}=VALUE, or {absent[0]}= for a value that is missing."
        )
    fields = []
    for feature in definition.features:
        own, text = run.pin.loader.types[feature.name], given[feature.name]
        # A number is not bent to the column's type, and a category need not be one that its ENUM has.
        rounds = re.match(r"\w*INT(EGER)?\b|DECIMAL", own) and (feature.kind != "category" or "." in text)
        kind = raw_type(feature, own) if rounds or own.startswith("ENUM") else own
        value = f"CAST({literal(text or None)} AS {kind})"
        if text and run.con.execute(f"SELECT TRY_{value} IS NULL").fetchall()[0][0]:
            wanted = f"a list of {feature.length}, as in [1, 2]" if feature.length else f"a {feature.kind}"
            wanted = f"a value of type {own}" if wanted == "a category" else wanted
            raise Error(f"{feature.name!r} is {text!r}, but it must be {wanted}. Correct it, or leave it empty.")
        fields.append(f"{value} AS {identifier(feature.name)}")
    return f"SELECT {', '.join(fields)}"


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value[:3]))}{', ...' * (len(value) > 3)}]"
    return "NULL" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def _own_values(model: "Model", row: "pa.Table", matrix: "np.ndarray") -> dict[str, Any]:
    """The row's values as its voters' are shown. A category that no example has is often a typo, so it is named."""
    from knnsql.model.encoding import UNSEEN
    from knnsql.model.explanation import raw_values

    own: dict[str, Any] = raw_values(model, matrix)[0].as_py()
    for feature, place, codes in zip(model.encoding.features, model.encoding.places, model.encoding.codes, strict=True):
        if feature.kind == "category" and UNSEEN in matrix[0, place]:
            own[feature.name] = row[feature.name][0].as_py()
            known = listed(["NULL" if code is None else code for code in codes])
            note = "No example has %s = %s, so it differs from them all. They have %s."
            log.warning(note, plain(feature.name), plain(_value(own[feature.name])), known)
    return own


def _show_voters(model: "Model", own: dict[str, Any], found: dict[str, Any], k: int) -> None:
    from knnsql.evaluation.wording import amount

    voters, names = found["voters"], model.definition.feature_names
    parts = [dict(voter["parts"] or ()) for voter in voters]
    largest = sorted(names, key=lambda name: -sum(part.get(name, 0) for part in parts))[:MOST_COLUMNS]
    shown = [name for name in names if name in largest]
    rows = [["rank", "id", *shown, model.options.label, "distance", "vote"]]
    rows.append(["this row", "", *(_value(own[name]) for name in shown), "", "", ""])
    for voter in voters:
        cells = (_value(voter["features"][name]) for name in shown)
        rows.append(
            [voter["rank"], voter["id"], *cells, voter["label"], amount(voter["distance"]), amount(voter["vote"])]
        )
    room = shutil.get_terminal_size((sys.maxsize, 0)).columns
    while len(shown) > 1 and drawing.width(rows) > room:
        at = shown.index(largest.pop())
        del shown[at]
        rows = [row[: 2 + at] + row[3 + at :] for row in rows]
    drawing.table(rows)
    if more := found["voter_count"] - len(voters):
        print(f"and {counted(more, 'more voter')}")
    if len(shown) < len(names):
        print(f"The {len(shown)} of {len(names):,} features that differ most are shown. --format json gives them all.")
    if found["voter_count"] < k and voters and not voters[0]["distance"]:
        print(f"With {model.options.weights} weights, examples at distance 0 take the whole vote.")


@command("knnsql explain age=42 income=34 --db bank.duckdb", flags.PREDICTING, flags.RESULT, uses=["k"])
def explain(
    job: Job, pairs: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...", help="The row's features.")]
) -> None:
    """Show one row beside the examples that vote on it, and how its answer moves when each feature is ignored.

    With -o or --format, the result is one row: that of knn_explain, and `without`, the answer without each feature.
    """
    from knnsql.evaluation.wording import amount, percent
    from knnsql.functions.judging import k_of
    from knnsql.model import explanation

    run = Judging(job)
    model, workers, row = run.pin.model, run.pin.workers(), _row_sql(run, pairs)
    typed = run.con.sql(row).to_arrow_table()
    matrix, k = model.matrix(typed), k_of(model, run.given.get("k"))
    own = _own_values(model, typed, matrix)
    (found,) = explanation.explain(model, matrix, model.ks(k), workers).to_pylist()
    if found is None:
        cause = "a missing number" + ", or is a zero vector" * (model.options.metric == "cosine")
        raise Error(f"This row has {cause}, so it gets no answer. Give every number, or fit with --missing impute.")
    names, without = model.definition.feature_names, []
    with progress("Ignoring each feature", job.quiet, total=len(names)) as update:
        for name in names:
            without.append(explanation.without(model, name, matrix, k, found["prediction"], workers))
            update(advance=1)
    if job.wants_rows:
        call = f'knn_explain("knn row", {k}, model := {literal(model.definition.name)})'
        moves = literal([move._asdict() for move in without])
        job.show(run.con.sql(f'SELECT unnest({call}), {moves} AS without FROM ({row}) AS "knn row"'))
        return

    label, prediction, voters = plain(model.options.label), found["prediction"], counted(found["voter_count"], "voter")
    if model.options.task == "regress":
        print(f"{label}: {amount(float(prediction))}, the {model.options.average} of {voters} (k = {k}).")
        _show_voters(model, own, found, k)
        changes = [
            (
                name,
                amount(new),
                "" if new is None else "+" * (new > float(prediction)) + amount(new - float(prediction)),
            )
            for name, new, _ in without
        ]
        drawing.table([("ignoring", "prediction", "change"), *changes])
        return
    votes = dict(sorted((pair for pair in found["votes"] if pair[1]), key=lambda pair: -pair[1]))
    total = sum(votes.values()) or 1
    won = percent(votes.get(prediction, 0) / total)
    print(f"{label}: {plain(prediction)}, with {won} of the vote of {voters} (k = {k}).")
    _show_voters(model, own, found, k)
    drawing.table([("tally", "votes", "share"), *((one, amount(n), percent(n / total)) for one, n in votes.items())])
    shares = [
        (name, "n/a" if new is None else new, percent(share), "changes" * (new not in (None, prediction)))
        for name, new, share in without
    ]
    drawing.table([("ignoring", "prediction", f"share for {prediction}", ""), *shares])
