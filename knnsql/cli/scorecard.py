"""What knnsql evaluate prints for a reader: one model's scores, or several side by side."""

from collections.abc import Mapping, Sequence

from knnsql.cli import drawing
from knnsql.cli.printing import plain
from knnsql.errors import counted
from knnsql.evaluation import summaries, wording
from knnsql.evaluation.hindsight import InOrder
from knnsql.evaluation.judgement import Judgement, Segments

MOST_CLASSES_SHOWN = 12


def _name(judgement: Judgement) -> str:
    return judgement.validation.model.definition.name


def _print_heading(judgement: Judgement, lacking: str = "a prediction") -> None:
    validation, earliest = judgement.validation, judgement.earliest
    scored, k = counted(judgement.size, "row"), judgement.k or validation.model.options.k
    if unscored := validation.unscored(judgement.size) - earliest:
        scored += f", and {unscored:,} unscored for lack of a label or {lacking}"
    first = f" The earliest {counted(earliest, 'row')} only served as examples for later ones." if earliest else ""
    print(f"Model {plain(_name(judgement))}, k = {k}, by {validation}: {scored}.{first}")


def print_one(judgement: Judgement, coverage: float | None) -> None:
    validation = judgement.validation
    _print_heading(judgement)
    drawing.table([("", "model", judgement.rival or "baseline"), *wording.beside_baseline(judgement)])
    if validation.has_classes:
        labels = wording.by_label(judgement.figures())
        by_class = [(label, *map(wording.percent, values.values())) for label, values in labels.items()]
        drawing.table([("class", "precision", "recall", "f1"), *by_class])
        if len(labels) <= MOST_CLASSES_SHOWN:
            counts = {cell[:2]: cell.rows for cell in summaries.confusion(validation, judgement.found)}
            lines = [(actual, *(f"{counts.get((actual, other), 0):,}" for other in labels)) for actual in labels]
            drawing.table([("actual \\ predicted", *labels), *lines])
    if coverage is not None:
        covered, width = wording.percent(judgement.scores["coverage"]), wording.amount(judgement.scores["width"])
        unit = " labels" if validation.has_classes else ""
        print(f"\nAt a coverage of {coverage:g}, {covered} of the rows are covered. The mean width is {width}{unit}.")


def print_side_by_side(judgements: Sequence[Judgement]) -> None:
    """The models have the same rows. Each guesses from its own examples, so their baselines may differ."""
    for judgement in judgements:
        _print_heading(judgement, "a prediction by every model")
    first = judgements[0]
    metrics = [*first.baseline_scores, *first.range_scores]

    def shown(scores: Mapping[str, float | None]) -> tuple[str, ...]:
        return tuple(wording.shown(metric, scores.get(metric)) for metric in metrics)

    baselines = [(f"baseline of {_name(one)}", *shown(one.baseline_scores)) for one in judgements]
    if len({column[1:] for column in baselines}) == 1:
        baselines = [(first.rival or "baseline", *baselines[0][1:])]
    names = ("", *(metric.replace("_", " ") for metric in metrics))
    drawing.table(list(zip(names, *((_name(one), *shown(one.scores)) for one in judgements), *baselines, strict=True)))


def print_segments(judgements: Sequence[Judgement], segments: Segments) -> None:
    """The main scores of each segment that has judged rows."""
    first = judgements[0]
    metrics = ["error", "brier", "auc"] if first.validation.has_classes else ["mae", "rmse", "bias"]
    metrics += first.range_scores
    lines = [["segment", "model", "rows", *metrics, f"{first.rival or 'baseline'} {metrics[0]}"]]
    for parts in zip(*(_judged_parts(judgement, segments) for judgement in judgements), strict=True):
        for name, part in parts:
            shown = [wording.shown(metric, part.scores[metric]) for metric in metrics]
            baseline = wording.shown(metrics[0], part.baseline_scores[metrics[0]])
            lines.append([name, _name(part), f"{part.size:,}", *shown, baseline])
    drawing.table(lines if len(judgements) > 1 else [[name, *rest] for name, _, *rest in lines])


def _judged_parts(judgement: Judgement, segments: Segments) -> list[tuple[str, Judgement]]:
    return [("NULL" if name is None else name, part) for name, part, _ in judgement.parts(segments) if part]


def print_verdict(judgement: Judgement, in_order: InOrder | None, is_named: bool) -> None:
    name = f"{_name(judgement)}: " if is_named else ""
    print(f"\n{plain(name + wording.against_baseline(judgement)[1])}")
    if in_order:
        print(plain(wording.in_order(in_order)))
