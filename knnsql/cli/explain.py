"""The command that says why one row gets its answer."""

import shutil
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnsql.cli import drawing, flags
from knnsql.cli.common import Job, command
from knnsql.cli.pairs import picked_sql, typed_sql
from knnsql.cli.printing import plain, progress
from knnsql.errors import counted
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from knnsql.learned.effects import Effects, FeatureEffect
    from knnsql.model.model import Model

# With more features than this, or than fit the terminal, the table shows those with the largest part in the distances.
MOST_COLUMNS = 20
# A learned distance asks dozens of voters or hundreds, and the nearest count most.
MOST_LEARNED_VOTERS = 10


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value[:3]))}{', ...' * (len(value) > 3)}]"
    return "NULL" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def _own_values(model: Model, row: pa.Table, matrix: np.ndarray) -> dict[str, Any]:
    """The row's values as its voters' are shown."""
    from knnsql.model.explanation import raw_values
    from knnsql.neighbors.encoding import UNSEEN

    own: dict[str, Any] = raw_values(model, matrix)[0].as_py()
    for feature, at in zip(model.definition.features, model.encoding.slices, strict=False):
        if feature.kind == "category" and UNSEEN in matrix[0, at]:
            own[feature.name] = row[feature.name][0].as_py()
    return own


def _show_voters(model: Model, own: dict[str, Any], found: dict[str, Any], k: int) -> None:
    from knnsql.evaluation.wording import amount

    voters, names = found["voters"], model.definition.feature_names
    if model.definition.learned:
        voters = voters[:MOST_LEARNED_VOTERS]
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
    if (
        found["voter_count"] < k
        and not voters[0]["distance"]
        and model.options.weights in ("distance", "inverse_square")
    ):
        print(f"With {model.options.weights} weights, examples at distance 0 take the whole vote.")


def _show_effects(effects: Effects, of_row: list[FeatureEffect], own: dict[str, Any], watched: str) -> None:
    from knnsql.evaluation.wording import percent

    scale, main = effects.scale, effects.main
    rows = [
        (name, percent(weight), _value(own[name]), "n/a" if effect is None else scale.text(effect))
        for name, weight, effect in of_row
        if name in main
    ]
    drawing.table([("learned", "weight", "this row", scale.heading(scale.subject(watched))), *rows])
    print("Effects are against an average example. They help to choose the voters, and do not add up to the answer.")


@command("knnsql explain age=42 income=34 --db bank.duckdb", flags.PREDICTING, flags.RESULT, uses=["k"])
def explain(
    job: Job,
    pairs: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME=VALUE...", help="The row's features or, with --from, the values that pick it."),
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="SOURCE", help="Take the row from this table, view or file.")
    ] = None,
    positive: Annotated[str | None, typer.Option(metavar="LABEL", help="The class that --threshold is for.")] = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="P", help="Answer --positive from this probability up, whatever the majority says."),
    ] = None,
) -> None:
    """Show one row beside the examples that vote on it, and how its answer moves when each feature is ignored.

    With -o or --format, the result is one row: that of knn_explain, and `without`, the answer without each feature.
    A model with a learned distance also shows each main feature's weight and effect, which the row holds as `learned`.
    """
    from knnsql import api
    from knnsql.evaluation.wording import amount, percent
    from knnsql.functions.snapshot import snapshot_of
    from knnsql.learned.effects import Effects
    from knnsql.model.explanation import Account
    from knnsql.model.predictors import Batch

    if not (pairs or source):
        raise typer.BadParameter("give the row's features, as in age=42, or --from SOURCE.", param_hint="NAME=VALUE")
    if (positive is None) != (threshold is None):
        raise typer.BadParameter(
            "give both, as in --positive Yes --threshold 0.2.", param_hint="--positive, --threshold"
        )
    if threshold is not None and not 0 <= threshold <= 1:
        raise typer.BadParameter(
            f"{threshold:g} is not a probability from 0 to 1, such as 0.2.", param_hint="--threshold"
        )
    con = job.connect()
    with api.statement_of(con) as statement:
        snapshot = snapshot_of(statement, job.model)
        row = picked_sql(con, snapshot, source, pairs or []) if source else typed_sql(con, snapshot, pairs or [])
        model, typed = snapshot.model, con.sql(row).to_arrow_table()
        k = job.arguments.get("k") or model.options.k
        batch = Batch(model.matrix(typed), model.ks(k))
        with progress("Ignoring each feature", job.quiet, total=len(model.definition.features)) as update:
            account = Account.of(model, batch, positive, threshold, statement.workers, lambda: update(advance=1))
    found, without, cutoff, watched = account.found, account.without, account.cutoff, account.watched
    own, risk = _own_values(model, typed, batch.matrix), account.probability
    effects = Effects.of(model.metric, watched)
    of_row = effects.of_row(batch.matrix, watched) if effects else []
    if job.wants_rows:
        asked = literal(k if k == "all" else int(batch.ks[0]))
        call = f'knn_explain("knn row", {asked}, model := {literal(model.definition.name)})'
        moves = [move._asdict() | ({"flagged": cutoff.flags(move.probability)} if cutoff else {}) for move in without]
        added = f"{literal(moves)} AS without"
        if cutoff:
            added += f", {literal(risk)} AS probability, {literal(cutoff.flags(risk))} AS flagged"
        if effects:
            added += f", {literal(effects.records(of_row, watched))} AS learned"
        job.show(con.sql(f'SELECT unnest({call}), {added} FROM ({row}) AS "knn row"'))
        return

    label, prediction, voters = plain(model.options.label), found["prediction"], counted(found["voter_count"], "voter")
    if not model.has_classes:
        print(f"{label}: {amount(float(prediction))}, the {model.options.average} of {voters} (k = {k}).")
        _show_voters(model, own, found, int(batch.ks[0]))
        changes = [
            (
                name,
                amount(new),
                "" if new is None else "+" * (new > float(prediction)) + amount(new - float(prediction)),
            )
            for name, new, _ in without
        ]
        drawing.table([("ignoring", "prediction", "change"), *changes])
        if effects:
            _show_effects(effects, of_row, own, watched)
        return
    votes = dict(sorted((pair for pair in dict(found["votes"]).items() if pair[1]), key=lambda pair: -pair[1]))
    total = sum(votes.values()) or 1
    won = f"{percent(votes.get(watched, 0) / total)} of the vote of {voters} (k = {k})"
    if cutoff:
        side = "reaches" if cutoff.flags(risk) else "is below"
        if positive is not None:
            prediction = cutoff.answer(risk)
            without = [move._replace(prediction=cutoff.answer(move.probability)) for move in without]
        reason = f"The class {plain(watched)} has {won}, which {side} the threshold of {cutoff.threshold * 100:g}%"
        print(f"{label}: {plain(prediction)}. {reason}.")
    else:
        print(f"{label}: {plain(prediction)}, with {won}.")
    _show_voters(model, own, found, int(batch.ks[0]))
    drawing.table([("tally", "votes", "share"), *((one, amount(n), percent(n / total)) for one, n in votes.items())])
    shares = [
        (name, "n/a" if new is None else new, percent(share), "changes" * (new not in (None, prediction)))
        for name, new, share in without
    ]
    drawing.table([("ignoring", "prediction", f"share for {watched}", ""), *shares])
    if effects:
        _show_effects(effects, of_row, own, watched)
