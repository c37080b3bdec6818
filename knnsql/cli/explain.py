"""The command that says why one row gets its answer."""

import shutil
import sys
from typing import Annotated, Any

from typer import BadParameter
lazy import numpy as np
lazy import pyarrow as pa

from knnsql.cli import drawing, flags
from knnsql.cli.command import Run, command
from knnsql.cli.flags import argument, option
from knnsql.cli.pairs import picked_sql, typed_sql
from knnsql.cli.printing import plain, progress
from knnsql.errors import counted
lazy from knnsql import api
lazy from knnsql.evaluation.wording import amount, percent
lazy from knnsql.functions.snapshot import snapshot_of
lazy from knnsql.learned.effects import Effects, FeatureEffect
lazy from knnsql.model.explanation import Account, raw_values
lazy from knnsql.model.model import Model
lazy from knnsql.model.predictors import Batch
lazy from knnsql.neighbors.encoding import UNSEEN
lazy from knnsql.store.quoting import Sql, sql

# With more features than this, or than fit the terminal, the table shows those with the largest part in the distances.
MOST_COLUMNS = 20
# A learned distance asks dozens of voters or hundreds, and the nearest count most.
MOST_LEARNED_VOTERS = 10

type Table = list[tuple[object, ...]]


def _value(value: Any) -> str:
    if isinstance(value, tuple):  # an entry of a sparse vector
        return "=".join(map(_value, value))
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value[:3]))}{', ...' if len(value) > 3 else ''}]"
    return "NULL" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def _own_values(model: Model, row: pa.Table, matrix: np.ndarray) -> dict[str, Any]:
    """The row's values as its voters' are shown."""
    own: dict[str, Any] = raw_values(model, matrix, lambda name: row[name].combine_chunks())[0].as_py()
    for feature, at in zip(model.definition.features, model.encoding.slices, strict=False):
        if feature.kind == "category" and UNSEEN in matrix[0, at]:
            own[feature.name] = row[feature.name][0].as_py()
    return own


def _show_voters(model: Model, own: dict[str, Any], found: dict[str, Any], k: int) -> None:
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
        numbers = amount(voter["distance"]), amount(voter["vote"])
        rows.append([voter["rank"], voter["id"], *cells, voter["label"], *numbers])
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
    has_twin = not voters[0]["distance"]
    if has_twin and found["voter_count"] < k and model.options.weights in ("distance", "inverse_square"):
        print(f"With {model.options.weights} weights, examples at distance 0 take the whole vote.")


def _show_effects(effects: Effects, of_row: list[FeatureEffect], own: dict[str, Any], watched: str) -> None:
    scale, main = effects.scale, effects.main
    rows = [
        (name, percent(weight), _value(own[name]), "n/a" if effect is None else scale.text(effect))
        for name, weight, effect in of_row
        if name in main
    ]
    drawing.table([("learned", "weight", "this row", scale.heading(scale.subject(watched))), *rows])
    print("Effects are against an average example. They help to choose the voters, and do not add up to the answer.")


def _result_sql(model: Model, row: Sql, k: int | str, account: Account, learned: object) -> Sql:
    """The row of knn_explain, with the columns that only the command has."""
    cutoff, moves = account.cutoff, [move._asdict() for move in account.without]
    added: dict[str, object] = {"without": moves}
    if cutoff:
        for move in moves:
            move["flagged"] = cutoff.flags(move["probability"])
        added |= {"probability": account.probability, "flagged": cutoff.flags(account.probability)}
    if learned is not None:
        added["learned"] = learned
    call = t'knn_explain("knn row", {k}, model := {model.definition.name})'
    columns = [t"{value} AS {name:id}" for name, value in added.items()]
    return sql(t'SELECT unnest({call}), {columns:list} FROM ({row}) AS "knn row"')


def _of_value(model: Model, account: Account, k: int | str) -> tuple[str, list[Table]]:
    """A regression's answer in words, and how it moves without each feature."""
    prediction, voters = float(account.found["prediction"]), counted(account.found["voter_count"], "voter")
    changes: Table = [("ignoring", "prediction", "change")]
    for name, new, _ in account.without:
        change = "" if new is None else ("+" if new > prediction else "") + amount(new - prediction)
        changes.append((name, amount(new), change))
    return f"{amount(prediction)}, the {model.options.average} of {voters} (k = {k})", [changes]


def _of_class(account: Account, k: int | str, has_own_threshold: bool) -> tuple[str, list[Table]]:
    """A classifier's answer in words, the tally, and how the answer moves without each feature."""
    found, cutoff, watched, probability, without = account
    prediction, voters = found["prediction"], counted(found["voter_count"], "voter")
    votes = dict(sorted((pair for pair in dict(found["votes"]).items() if pair[1]), key=lambda pair: -pair[1]))
    total = sum(votes.values()) or 1
    won = f"{percent(votes.get(watched, 0) / total)} of the vote of {voters} (k = {k})"
    reason = f", with {won}"
    if cutoff:
        side = "reaches" if cutoff.flags(probability) else "is below"
        reason = f". The class {plain(watched)} has {won}, which {side} the threshold of {cutoff.threshold * 100:g}%"
        if has_own_threshold:
            prediction = cutoff.answer(probability)
            without = [move._replace(prediction=cutoff.answer(move.probability)) for move in without]
    tally: Table = [("tally", "votes", "share"), *((one, amount(n), percent(n / total)) for one, n in votes.items())]
    shares: Table = [("ignoring", "prediction", f"share for {watched}", "")]
    for name, new, share in without:
        note = "" if new in (None, prediction) else "changes"
        shares.append((name, "n/a" if new is None else new, percent(share), note))
    return plain(prediction) + reason, [tally, shares]


@command("knnsql explain age=42 income=34 --db bank.duckdb", flags.PREDICTING, flags.RESULT, uses=["k"])
def explain(
    run: Run,
    pairs: Annotated[
        list[str] | None, argument("NAME=VALUE...", "The row's features or, with --from, the values that pick it.")
    ] = None,
    source: Annotated[str | None, option("SOURCE", "Take the row from this table, view or file.", "--from")] = None,
    positive: Annotated[str | None, option("LABEL", "The class that --threshold is for.")] = None,
    threshold: Annotated[
        float | None, option("P", "Answer --positive from this probability up, whatever the majority says.")
    ] = None,
) -> None:
    """Show one row beside the examples that vote on it, and how its answer moves when each feature is ignored.

    With -o or --format, the result is one row: that of knn_explain, and `without`, the answer without each feature.
    A model with a learned distance also shows each main feature's weight and effect, which the row holds as `learned`.
    """
    if not (pairs or source):
        raise BadParameter("give the row's features, as in age=42, or --from SOURCE.", param_hint="NAME=VALUE")
    if (positive is None) != (threshold is None):
        raise BadParameter("give both, as in --positive Yes --threshold 0.2.", param_hint="--positive, --threshold")
    if threshold is not None and not 0 <= threshold <= 1:
        raise BadParameter(f"{threshold:g} is not a probability from 0 to 1, such as 0.2.", param_hint="--threshold")
    con = run.connect()
    with api.statement_of(con) as statement:
        snapshot = snapshot_of(statement, run.model)
        row = picked_sql(con, snapshot, source, pairs or []) if source else typed_sql(con, snapshot, pairs or [])
        model, typed = snapshot.model, con.sql(row).to_arrow_table()
        k = run.arguments.get("k") or model.options.k
        batch = Batch(model.matrix(typed), model.ks(k))
        with progress("Ignoring each feature", run.quiet, total=len(model.definition.features)) as update:
            account = Account.of(model, batch, positive, threshold, statement.workers, lambda: update(advance=1))
    watched, own, count = account.watched, _own_values(model, typed, batch.matrix), int(batch.ks[0])
    effects = Effects.of(model.metric, watched)
    of_row = effects.of_row(batch.matrix, watched) if effects else []
    if run.wants_rows:
        learned = effects.records(of_row, watched) if effects else None
        run.show(con.sql(_result_sql(model, row, "all" if k == "all" else count, account, learned)))
        return
    answer, tables = _of_class(account, k, positive is not None) if model.has_classes else _of_value(model, account, k)
    print(f"{plain(model.options.label)}: {answer}.")
    _show_voters(model, own, account.found, count)
    for table in tables:
        drawing.table(table)
    if effects:
        _show_effects(effects, of_row, own, watched)
