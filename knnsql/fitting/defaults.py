"""The defaults that depend on the examples' values, and what fit refuses or warns of once it has seen them."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from knnsql.errors import Error, counted, listed
from knnsql.fitting.text_content import MOST_CLASSES
from knnsql.learned.metric import Learned
from knnsql.model import missing_warnings
from knnsql.model.definition import Definition, metric_class
from knnsql.model.examples import Rows
from knnsql.model.labels import Labels
from knnsql.model.model import Model
from knnsql.neighbors.columns import DAY, is_number, is_text, parsed_numbers
from knnsql.neighbors.features import Feature
from knnsql.neighbors.scaling import ROBUST_RATIO, robust_scale
from knnsql.notices import warn
from knnsql.options import SEARCH_NAMES, Options, checked_objective
from knnsql.parallel import Workers
from knnsql.search.space import MetricFunction
from knnsql.store.loading import among_examples

_GAP_MARKS = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null"}


def first_model(definition: Definition, rows: Rows, function: MetricFunction | None, workers: Workers) -> Model:
    """The model with `missing` settled for each feature."""
    definition = _flagging_gaps(definition, rows)
    with among_examples(definition):
        usable = rows.usable(definition)
    model = Model.of(definition, rows, function, workers, usable)
    _warn_of_robust_scales(model)
    missing_warnings.warn_of_left_out(model.definition, rows, model.usable, model.examples)
    missing_warnings.warn_of_filled(model.definition, rows, model.usable)
    _warn_of_units(model)
    for feature, vocabulary in zip(definition.features, model.encoding.vocabularies, strict=False):
        _warn_of_spellings(repr(feature.name), vocabulary.codes, "categories")
    for feature, at in zip(definition.features, model.encoding.slices, strict=False):
        if isinstance(model.metric, Learned) and feature.kind != "category" and not feature.length:
            warn_if_extreme(feature, model.usable.matrix[:, at.start], "which are learned from as they are")
    return model


def _flagging_gaps(definition: Definition, rows: Rows) -> Definition:
    options = definition.options
    if (
        options.missing != "auto"
        or rows.gaps is None
        or not metric_class(options.metric, definition.registered_metric).flags_gaps
    ):
        return definition
    has_gaps = rows.gaps[rows.has_label(definition)].any(axis=0)
    never_filled = (options.before, options.id, *options.same)
    features = (
        replace(one, missing="flag") if gap and not (one.length or one.has_terms or one.name in never_filled) else one
        for one, gap in zip(definition.features, has_gaps, strict=False)
    )
    return replace(definition, features=tuple(features))


def _warn_of_robust_scales(model: Model) -> None:
    scaler = model.metric.scaler
    for j, (median, _) in scaler.robust.items():
        if scaler.statistics and (feature := model.definition.features[scaler.feature_of[j]]).scale == "auto":
            low, high = scaler.statistics.low[j], scaler.statistics.high[j]
            _warn_of_extremes(feature, low, high, median, "so it is scaled by its interquartile range")


def _warn_of_extremes(feature: Feature, low: float, high: float, median: float, effect: str) -> None:
    extreme = max(low, high, key=lambda value: abs(value - median))
    warn(
        f"{feature.name!r} has extreme values, such as {_shown(feature, extreme)} beside a median of "
        f"{_shown(feature, median)}, {effect}. If such a value marks a gap, name it in missing_values."
    )


def warn_if_extreme(feature: Feature, column: np.ndarray, effect: str) -> None:
    """For a column of numbers that no scaler has measured."""
    median, scale = robust_scale(values := column[np.isfinite(column)])
    if scale and values.std(dtype=np.float64) > ROBUST_RATIO * scale:
        _warn_of_extremes(feature, values.min(), values.max(), median, effect)


def _shown(feature: Feature, value: float) -> str:
    return str(np.datetime64(int(value // DAY), "D")) if feature.kind == "date" else f"{value:.12g}"


def _warn_of_units(model: Model) -> None:
    features, scaler, options = model.definition.features, model.metric.scaler, model.options
    scaled = [
        (feature, at) for feature, at in zip(features, model.encoding.slices, strict=False) if feature.scale != "none"
    ]
    if not scaled or scaler.statistics is None:
        return
    is_constant = scaler.statistics.low == scaler.statistics.high
    if constant := [feature.name for feature, at in scaled if is_constant[at].all()]:
        warn(
            f"{listed(constant)} {'is' if len(constant) == 1 else 'are'} constant among the examples, so a query's "
            "value there counts for nothing, however different. Exclude such a column, or use scale := 'none'."
        )
    if options.within is not None:
        with np.errstate(divide="ignore"):
            steps = [
                (f, options.within / scaler.weights[at.start] / (DAY if f.kind == "date" else 1))
                for f, at in scaled[:3]
            ]
        units = ", or ".join(f"{step:.4g}{' days' if f.kind == 'date' else ''} in {f.name!r}" for f, step in steps)
        warn(
            f"The features are scaled, so within := {options.within:g} is not in their own units: it allows a "
            f"difference of {units}. For their own units, add scale := 'none'."
        )


def _warn_of_spellings(subject: str, texts: Iterable[str | None], plural: str) -> None:
    """Of two values that differ only in letter case, the width of their letters or a last period."""
    first: dict[str, str] = {}
    for text in filter(None, texts):
        if (other := first.setdefault(unicodedata.normalize("NFKC", text).casefold().removesuffix("."), text)) != text:
            warn(f"{subject} has both {other!r} and {text!r}, which are two {plural}. Spell one value one way.")
            return


def _is_amount(labels: Labels) -> bool:
    if len(labels.array[:1000].unique()) > MOST_CLASSES or len(labels.classes) > MOST_CLASSES:
        return True
    values, count = labels.classes.to_pylist(), len(labels.array)
    is_spread = count >= 10 and len(values) > 0.8 * count and values[-1] - values[0] > 10 * count
    return is_spread or any(value % 1 for value in values)


def _task(model: Model) -> str:
    labels, options = model.labels, model.options
    if options.task != "auto":
        return options.task
    if options.label in options.categorical or options.positive is not None:
        return "classify"
    if is_number(labels.array.type):
        return "regress" if _is_amount(labels) else "classify"
    if not is_text(labels.array.type) or not model.rows.types[options.label].startswith("VARCHAR"):
        return "classify"
    if options.missing_values and is_number((parsed := parsed_numbers(labels.array)).type):
        return "regress" if _is_amount(Labels(parsed, labels.name)) else "classify"
    return "classify"


def warn_of_gap_marks(subject: str, texts: Sequence[str], codes: np.ndarray, effect: str) -> None:
    """`codes` has each row's index among the texts."""
    if marks := [code for code, text in enumerate(texts) if len(text) < 8 and text.strip().lower() in _GAP_MARKS]:
        names, rows = [texts[code] for code in marks], int(np.isin(codes, marks).sum())
        warn(
            f"{subject} is {listed(names)} in {counted(rows, 'row')}, which counts as {effect}. "
            f"If that marks a gap, add missing_values := {names}."
        )


def check_without_label(given: Mapping[str, Any]) -> None:
    """A model with no label has nothing to vote on, and nothing to learn from."""
    options = Options.checked(given)
    needing = [name for name, value in given.items() if value is not None and name not in (*SEARCH_NAMES, "label")]
    needing += [name for name in ("k", "significance") if getattr(options, name) == "auto"]
    if options.metric == "learned" or needing:
        option = f"{needing[0]} := {given[needing[0]]!r}" if needing else "metric := 'learned'"
        raise Error(f"{option} needs a label to predict. Fit a model with label := '…', or leave that out.")


def with_task(model: Model, workers: Workers) -> Model:
    """The model with its task settled, once its options are seen to suit its labels."""
    model = model.with_options(workers, task=_task(model))
    options, labels = model.options, model.labels
    if options.objective:
        checked_objective(options.task, options.objective)
    if model.has_classes:
        for label in options.class_weights if isinstance(options.class_weights, dict) else ():
            labels.code_of(label)
        if options.positive is not None:
            labels.code_of(options.positive)
        if is_text(labels.classes.type):
            warn_of_gap_marks(f"The label {labels.name!r}", labels.classes.to_pylist(), labels.codes, "a class")
            _warn_of_spellings(f"The label {labels.name!r}", labels.classes.to_pylist(), "classes")
        return model
    _ = labels.values
    for option in ("class_weights", "threshold"):
        if getattr(options, option) is not None:
            raise Error(
                f"{option} is for classes, but the task for {options.label!r} is regression. "
                "Leave it out, or add task := 'classify'."
            )
    return model
