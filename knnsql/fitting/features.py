"""Which of a table's columns a new model uses, and as what."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from string.templatelib import Template
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, listed
from knnsql.fitting.text_content import IDENTIFIER_SPREAD, Content, content_of
from knnsql.model.definition import Definition, Table, metric_class
from knnsql.names import find, folded, resolve, words
from knnsql.neighbors.coordinates import find_axes
from knnsql.neighbors.features import Feature
from knnsql.options import SPARSE_METRICS, Options, check_width
from knnsql.store.checksums import NUMBER
from knnsql.store.memory import check_size
from knnsql.store.quoting import Sql, identifier, sql
from knnsql.store.sources import INTEGERS, NUMBERS, TEXTS, element_of, is_date, is_list, value_of

# With fewer rows than this, distinct values are no sign of an identifier.
IDENTIFIER_ROWS = 20
# Text is an identifier, or free text, when more than this share of its values are distinct.
DISTINCT_SHARE = 0.9
# What a column of text holds is judged by this many of its values.
SAMPLE_ROWS = 1000
# What pandas, Polars and R call the row numbers that they save. The second kind could also be a real feature's name.
_ROW_NUMBERS = re.compile(r"unnamed: 0(\.\d+)?|__index_level_\d+__|row[._ ]?names")
_PERHAPS_ROW_NUMBERS = re.compile(r"index|level_0|row_nr|column0+|c0|\.\.\.1|")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# DuckDB also takes 'm' for a minute, 'ms' for a millisecond and 'mil' for a millennium.
_CLEAR_UNIT = re.compile(
    r"(decade|year|yr|quarter|month|mon|week|day|hour|hr|minute|min|(milli|micro|m|u)?sec(ond)?)s?|[ywdhs]"
)
_BY_NAME, _UNIQUE, _DISTINCT = "an identifier by its name", "an identifier: all unique", "text that hardly repeats"
_NAMING_COLUMNS = (
    *("label", "features", "exclude", "id", "categorical", "text", "sets"),
    *("same", "before", "row_weights", "order_by"),
)
_HOW_TO_USE = "name it in text to compare its spelling"


def is_named_as_identifier(name: str) -> bool:
    return words(name)[-1:] == ["id"] or bool(_ROW_NUMBERS.fullmatch(folded(name)))


class Columns:
    """The columns of a table or a query, which follows FROM as `source`."""

    def __init__(
        self, con: DuckDBPyConnection, source: Sql, kinds: dict[str, DuckDBPyType], has_rowids: bool = False
    ) -> None:
        """`has_rowids` says that it is a committed base table, whose rowids start at 0."""
        self.con, self.source, self.kinds, self.has_rowids = con, source, kinds, has_rowids
        self._samples: dict[str, tuple[list[str], int]] = {}
        # By a judged column's name and `text_rows`: why it is an identifier.
        self._reasons: dict[tuple[str, int], str | None] = {}
        self._contents: dict[tuple[str, ...], Content] = {}  # by a column's name and the marks of a gap

    @cached_property
    def _first(self) -> Any:
        """A value, or some repeats, in the first rows settle most columns without a scan."""
        plain = [identifier(name) for name, kind in self.kinds.items() if not is_list(kind)]
        # A LIMIT takes twice as long. Any rows will do, so it is no matter if some have been deleted.
        first = t"WHERE rowid < 500" if self.has_rowids and not find("rowid", self.kinds) else t"LIMIT 500"
        return self.con.sql(sql(t"SELECT {plain or [Sql('0')]:list} FROM {self.source} {first}")).to_arrow_table(500)

    def aggregated(self, names: Collection[str], aggregates: Callable[[Sql], Template]) -> dict[str, list[float]]:
        """For each column, the values of the SQL that `aggregates` writes for it, with commas between."""
        lists = (t"[{aggregates(identifier(name))}]::DOUBLE[]" for name in names)
        values = self.con.execute(sql(t"SELECT {lists:list} FROM {self.source}")).fetchall()[0] if names else []
        return dict(zip(names, values, strict=True))

    def contents(self, names: Collection[str], marks: Collection[str] = ()) -> dict[str, Content]:
        """What each column holds. One of another type than text holds "words", which is to say nothing hidden."""
        texts = [name for name in names if element_of(self.kinds[name]).id == "varchar"]
        if new := [name for name in texts if name not in self._samples]:
            # A hash of the row's number samples the whole table, and the same rows each time.
            parts = (t"min_by({n:id}, hash({NUMBER}), {SAMPLE_ROWS}), count({n:id})" for n in new)
            rows = t"SELECT row_number() OVER () AS {NUMBER}, {new:ids} FROM {self.source}"
            [found] = self.con.execute(sql(t"SELECT {parts:list} FROM ({rows})")).fetchall()
            for name, sample, count in zip(new, found[::2], found[1::2], strict=True):
                values = [*value for value in sample or ()] if is_list(self.kinds[name]) else sample or []
                self._samples[name] = [value for value in values if value is not None][:SAMPLE_ROWS], count
        for name in texts:
            if (name, *marks) not in self._contents:
                self._contents[name, *marks] = content_of(*self._samples[name], marks)
        return {name: self._contents.get((name, *marks), Content()) for name in names}

    def list_length(self, name: str) -> int | None:
        return value_of(self.con, t"SELECT len({name:id}) FROM {self.source} WHERE len({name:id}) > 0 LIMIT 1")

    def _first_values(self, name: str) -> list[Any]:
        return [value for value in self._first[name].to_pylist() if value is not None and value == value]

    def _is_blank_at_first(self, name: str) -> bool:
        column = self._first[name]
        return column.null_count == len(column) or (
            pa.types.is_floating(column.type)
            and not any(value.is_valid and not math.isnan(value.as_py()) for value in column)
        )

    def empty(self, names: Collection[str]) -> list[str]:
        plain = [name for name in names if not is_list(self.kinds[name])]
        floats = [name for name in plain if self.kinds[name].id in ("float", "double")]
        blank = [name for name in plain if self._is_blank_at_first(name)]
        counts = self.aggregated([name for name in blank if name not in floats], lambda c: t"count({c})")
        counts |= self.aggregated([name for name in blank if name in floats], lambda c: t"count(nullif({c}, 'nan'))")
        lists = [name for name in names if name not in plain and self.list_length(name) is None]
        return lists + [name for name, (count,) in counts.items() if not count]

    def identifiers(
        self, names: Collection[str], marks: Collection[str] = (), text_rows: int = IDENTIFIER_ROWS
    ) -> dict[str, str]:
        """Those that tell rows apart and say nothing else, each with the reason. Text needs `text_rows` values."""
        reasons = {name: _BY_NAME for name in names if is_named_as_identifier(name)}

        others = [name for name in names if name not in reasons]
        integers = {name: self._first_values(name) for name in others if self.kinds[name].id in INTEGERS}
        unique_at_first = [name for name, values in integers.items() if len(set(values)) == len(values)]
        spans = self.aggregated(unique_at_first, lambda c: t"count({c}), max({c})::DOUBLE - min({c})::DOUBLE + 1")
        saved = [name for name in spans if _PERHAPS_ROW_NUMBERS.fullmatch(folded(name))]
        dense = [name for name, (count, size) in spans.items() if count and size <= count * IDENTIFIER_SPREAD]
        # Text may repeat in the first rows and hardly at all later, so its estimate is of all the rows.
        texts = [name for name in others if self.kinds[name].id in TEXTS]
        estimates = self.aggregated(texts, lambda c: t"count({c}), approx_count_distinct({c})")
        varied = [name for name, (count, distinct) in estimates.items() if distinct >= DISTINCT_SHARE / 2 * count]
        varied = [name for name, content in self.contents(varied, marks).items() if content.may_be_identifier]
        suspects = self.aggregated(dict.fromkeys(varied + saved + dense), lambda c: t"count({c}), count(DISTINCT {c})")
        for name, (count, distinct) in suspects.items():
            if name in saved and count == distinct:
                reasons[name] = "the row numbers of a data frame"
            elif count >= IDENTIFIER_ROWS and count == distinct:
                reasons[name] = _UNIQUE
            elif count >= text_rows and self.kinds[name].id in TEXTS and distinct > DISTINCT_SHARE * count:
                reasons[name] = _DISTINCT
        self._reasons |= {(name, text_rows): reasons.get(name) for name in names}
        return reasons

    def free_texts(self, names: Collection[str], marks: Collection[str], text_rows: int) -> list[str]:
        """The columns of text whose values hardly repeat, such as names or messages."""
        texts = [name for name in names if self.kinds[name].id == "varchar"]
        self.identifiers([name for name in texts if (name, text_rows) not in self._reasons], marks, text_rows)
        return [name for name in texts if self._reasons[name, text_rows] in (_UNIQUE, _DISTINCT)]

    def natural_id(self, identifiers: Mapping[str, str]) -> str | None:
        """The one identifier whose values are unique. Of several, one with "id" in its name."""
        names = [name for name, reason in identifiers.items() if reason != _DISTINCT and not is_list(self.kinds[name])]
        names = [name for name in names if len(set(map(str, self._first_values(name)))) == len(self._first)]
        repeats = self.aggregated(names, lambda c: t"count(*) - count(DISTINCT {c})")
        unique = [name for name, (count,) in repeats.items() if not count]
        unique = [name for name in unique if words(name)[-1:] == ["id"]] or unique
        return unique[0] if len(unique) == 1 else None

    def are_marked_numbers(self, names: Collection[str], marks: Collection[str]) -> list[str]:
        """The columns that are text only because of their marks for gaps."""
        texts = [name for name in names if marks and self.kinds[name].id == "varchar"]

        def values_and_numbers(column: Sql) -> Template:
            unmarked = t"NOT list_contains({list(marks)}, trim({column}))"
            return t"count_if({unmarked}), count_if({unmarked} AND regexp_full_match(trim({column}), {_NUMBER}))"

        counts = self.aggregated(texts, values_and_numbers)
        return [name for name, (values, numbers) in counts.items() if values and values == numbers]


def likely_features(names: Collection[str], options: Options) -> list[str]:
    """As far as their names tell."""
    others = {find(name, names) for name in (options.label, options.id or "id", *options.exclude)}
    named = [found for name in options.features or () if (found := find(name, names))]
    return [name for name in named or names if name not in others and not is_named_as_identifier(name)]


def check_room(columns: Columns, options: Options, is_copied: bool) -> None:
    """Refuse a view or query that is too wide or too long, before its rows are hashed or copied."""
    names = likely_features(columns.kinds, options)
    check_width(len(names))
    sets = {find(name, names) for name in options.sets}
    lists = [name for name in names if is_list(kind := columns.kinds[name]) and name not in sets and not _is_set(kind)]
    spread = sum(columns.list_length(name) or 0 for name in lists)
    check_width(spread)
    # Any other column may yet be left out as an identifier or as empty, but a copy holds it all the same.
    plain = len(names) - len(lists) if is_copied else 0
    check_size(columns.con, columns.source, max(spread + plain, 1))


def _kind(name: str, kind: DuckDBPyType) -> Any:
    element = element_of(kind)
    if is_date(element):
        return "date"
    if element.id in NUMBERS | {"time", "time_ns", "interval", "null"}:
        return "number"
    if element.id not in TEXTS | {"boolean", "enum"}:
        shown = "GEOMETRY" if element.id == "geometry" else kind  # without its CRS, which can be pages long
        raise Error(f"The column {name!r} has the type {shown}, which cannot be a feature. Exclude it, or cast it.")
    return "category"


def _is_set(kind: DuckDBPyType) -> bool:
    return is_list(kind) and element_of(kind).id in ("varchar", "enum")


def _term_kind(name: str, kind: DuckDBPyType, options: Options, is_free_text: bool) -> Any:
    """The kind of a feature that is compared by its terms, or None."""
    if name in options.categorical:
        return None
    if name in options.text:
        if is_list(kind) or kind.id in ("map", "struct"):
            raise Error(f"text has {name!r}, which is a {kind}. Name columns of single values; a list goes in sets.")
        return "text"
    if name in options.sets:
        if not _is_set(kind) and not (is_list(kind) and element_of(kind).id in INTEGERS):
            raise Error(
                f"sets has {name!r}, which is a {kind}, but a set is a list of text or of integers. "
                f"Make it one, as in string_split({identifier(name)}, ',')."
            )
        return "set"
    if kind.id == "map" and dict(kind.children)["value"].id in NUMBERS:  # type: ignore[union-attr]
        return "sparse"
    if options.metric == "hamming":
        return None
    return "set" if _is_set(kind) else "text" if is_free_text else None


def refusal_of_terms(feature: Feature, subject: str, way_out: str) -> Error:
    otherwise = "" if feature.kind == "sparse" else " To compare it as equal or different, name it in categorical."
    return Error(f"{subject} cannot compare {feature.name!r}, which is {feature.described}. {way_out}{otherwise}")


def _term_feature(name: str, kind: Any, options: Options, registered_metric: bool) -> Feature:
    feature = Feature(name, kind, missing="impute" if kind == "sparse" and options.missing == "impute" else "null")
    if registered_metric or options.metric not in SPARSE_METRICS:
        way_out = "Use the metric 'euclidean' or 'cosine', or exclude that column."
        raise refusal_of_terms(feature, f"The metric {options.metric!r}", way_out)
    return feature


def _feature(
    columns: Columns, name: str, options: Options, content: Content, is_marked: bool, registered_metric: bool
) -> Feature:
    kind: Any = _kind(name, columns.kinds[name])
    metric, length = metric_class(options.metric, registered_metric), content.list_length
    if is_list(columns.kinds[name]):
        if not (length := columns.list_length(name)):
            raise Error(f"The list column {name!r} has no values, so its length is unknown. Exclude it.")
    elif is_marked or length:
        kind = "number"
    if kind == "category" and not content.may_be_category and options.metric != "hamming":
        raise content.refusal("column", name, "If they are codes, name it in categorical or text. Or exclude it.")
    if kind == "category" or name in options.categorical or options.metric == "hamming":
        if not metric.takes_categories:
            raise Error(
                f"The metric {options.metric!r} takes numbers only, but {name!r} is a category. "
                "Exclude that column, or choose another metric."
            )
        return Feature(name, "category", length)
    is_scaled = length is None and options.metric != "cosine" and metric.scales
    scale = options.scale if is_scaled or options.scale != "auto" else "none"
    fills = options.missing == "impute" and name not in (options.before, *options.same)
    return Feature(name, kind, length, scale, "impute" if fills else "null")


def _check_cosine(features: Collection[Feature], options: Options) -> None:
    """A text or a set is a vector of length 1, which any large number beside it would outweigh."""
    texts = [feature for feature in features if feature.kind in ("text", "set")]
    others = [feature.name for feature in features if feature not in texts]
    if options.metric == "cosine" and texts and others:
        raise Error(
            f"The metric 'cosine' cannot compare {texts[0].name!r}, which is {texts[0].described}, beside "
            f"{listed(others)}: the numbers would outweigh it. Use the metric 'euclidean'."
        )


def _check_label(columns: Columns, options: Options) -> None:
    """Refuse amounts that would be taken for classes."""
    label, marks = options.label, options.missing_values
    if not label or options.task == "classify" or label in options.categorical or options.positive is not None:
        return
    content = columns.contents([label], marks)[label]
    is_amount = content.kind != "words" and (content.is_varied(fewest_rows=10) or options.task == "regress")
    if is_amount and not columns.are_marked_numbers([label], marks):
        raise content.refusal("label", label, "If they are classes, add task := 'classify'.")


def _conditions(columns: Columns, options: Options) -> tuple[Feature, ...]:
    kinds = columns.kinds
    for name in options.same:
        if is_list(kinds[name]) or kinds[name].id in ("struct", "map"):
            raise Error(f"same has {name!r}, which is a {kinds[name]}. Name columns of single values.")
    same = tuple(Feature(name, "category") for name in options.same)
    return (*same, Feature(options.before, _time_kind(columns, "before", options.before))) if options.before else same


def _time_kind(columns: Columns, option: str, name: str) -> Any:
    """Whether the column that this option names is a date or a number."""
    if (content := columns.contents([name])[name]).kind != "words":
        raise content.refusal("column", name, f"{option} takes a date or a number.")
    if is_list(column_type := columns.kinds[name]) or (kind := _kind(name, column_type)) == "category":
        raise Error(
            f"{option} is {name!r}, which is a {column_type}. It must be a date or a number. "
            "If a file's dates were read as text, give their pattern with --date-format."
        )
    return kind


def _horizon(columns: Columns, options: Options) -> float | None:
    """In the units of the time column, which for dates are days. As in DuckDB, a month has 30."""
    if not options.order_by:
        return None
    if options.order_by == options.label:
        raise Error(f"order_by is the label {options.label!r}. Name the column that says when a row happened.")
    kind, horizon = _time_kind(columns, "order_by", options.order_by), options.horizon
    if isinstance(horizon, str) and kind != "date":
        raise Error(f"horizon is {horizon!r}, but {options.order_by!r} is a number. Give a number in its units.")
    length: float | None = _days(columns, horizon) if isinstance(horizon, str) else horizon
    if length is not None and length < 1 and columns.kinds[options.order_by].id == "date":
        raise Error(
            f"horizon is {horizon!r}, which is under a day, but {options.order_by!r} is a DATE. "
            "Give at least '1 day', or name a TIMESTAMP column as order_by."
        )
    return length


def _days(columns: Columns, horizon: str) -> float:
    days: float | None = value_of(columns.con, t"SELECT epoch(TRY_CAST({horizon} AS INTERVAL)) / 86400")
    if days is None or days <= 0:
        raise Error(
            f"horizon is {horizon!r}, but it must be an interval above 0, such as '1 month', or a number of days."
        )
    if unclear := [unit for unit in re.findall(r"[a-z]+", horizon.lower()) if not _CLEAR_UNIT.fullmatch(unit)]:
        raise Error(
            f"horizon is {horizon!r}, whose unit {unclear[0]!r} can be read in more than one way. "
            "Spell it out, as in '1 month' or '1 minute'."
        )
    return days


def _spelled_as_in(kinds: Mapping[str, DuckDBPyType], options: Options, where: str) -> Options:
    changes: dict[str, Any] = {}
    for option in _NAMING_COLUMNS:
        if isinstance(value := getattr(options, option), tuple):
            changes[option] = tuple(resolve("column", name, kinds, where) for name in value)
        elif value:
            changes[option] = resolve("column", value, kinds, where)
    return replace(options, **changes)


def _choose_features(
    columns: Columns, options: Options, candidates: Collection[str], where: str
) -> tuple[list[str], str | None, dict[str, str]]:
    """The features, the id column, and the columns that are left out unasked, with the reasons."""
    kinds, label = columns.kinds, options.label
    weighted = options.significance if isinstance(options.significance, dict) else ()
    asked_for = {*options.categorical, *options.text, *(resolve("column", name, kinds, where) for name in weighted)}
    roles = {label, options.before, options.row_weights, *options.same}
    id_column = options.id or find("id", kinds.keys() - {label})
    if options.features is not None:
        names, asked_for = [name for name in options.features if name not in options.exclude], set(options.features)
    else:
        names = [name for name in candidates if name not in roles and name not in options.exclude]
    for role, name in (("label", label), ("row weight", options.row_weights)):
        if name in names:
            raise Error(f"The {role} {name!r} cannot also be a feature. Leave it out of the features.")
    if len(set(names)) < len(names):
        raise Error(f"The feature {max(names, key=names.count)!r} is named twice. Name it once, and use significance.")
    if not names:
        besides = f" besides the label {label!r}" if label else ""
        raise Error(f"The model has no features. It needs a column of {where}{besides}.")
    check_width(len(names))

    optional = [name for name in names if name not in asked_for]
    reasons = columns.identifiers(
        optional if id_column else [n for n in kinds if n not in roles | asked_for], options.missing_values
    )
    ignored = {name: reasons[name] for name in optional if name in reasons}
    ignored |= dict.fromkeys(columns.empty([name for name in optional if name not in ignored]), "empty")
    ignored |= {name: "the id" for name in optional if name == id_column}
    texts = [name for name, why in ignored.items() if why in (_UNIQUE, _DISTINCT) and kinds[name].id == "varchar"]
    texts = [name for name, content in columns.contents(texts).items() if content.kind == "words"]
    if len(ignored) == len(names) and texts:
        ignored, reasons = ({n: why for n, why in found.items() if n not in texts} for found in (ignored, reasons))
    elif len(ignored) == len(names):
        # Consecutive integers, such as years, may be all that there is to go by.
        if not (kept := [name for name in names if ignored[name] == _UNIQUE and kinds[name].id in INTEGERS]):
            left_out = listed(f"{name} ({reason})" for name, reason in ignored.items())
            raise Error(f"No column of {where} is left to be a feature: {left_out}. To use one, name it in features.")
        del ignored[kept[-1]], reasons[kept[-1]]
    ignored |= {name: f"{ignored[name]}; {_HOW_TO_USE}" for name in texts if name in ignored}
    return [name for name in names if name not in ignored], id_column or columns.natural_id(reasons), ignored


def define(
    columns: Columns,
    name: str,
    table: Table,
    given: Mapping[str, Any],
    registered_metric: bool,
    candidates: Collection[str] | None = None,
    declared: Collection[str] = (),
    finds_text: bool = True,
    text_rows: int = IDENTIFIER_ROWS,
) -> tuple[Definition, dict[str, str]]:
    """A definition with the table's own spelling of every column, and the columns left out with the reasons.

    By default any column may be a feature. `declared` are the columns that a data frame holds as categories.
    Without `finds_text`, or with fewer than `text_rows` values, text that hardly repeats is a category like any other.
    """
    kinds, where = columns.kinds, repr(table.name)
    options = _spelled_as_in(kinds, Options.checked(given), where)
    names, id_column, ignored = _choose_features(columns, options, kinds if candidates is None else candidates, where)
    if id_column and is_list(kinds[id_column]):
        raise Error(f"The id {id_column!r} is a list, but it must be a single value. Name another column as id.")
    significance = options.significance
    if isinstance(significance, dict):
        significance = {resolve("feature", key, names, f"model {name!r}"): s for key, s in significance.items()}
    declared = [n for n in declared if n in (*names, options.label) and n not in (*options.categorical, *options.text)]
    categorical = (*options.categorical, *declared)
    options = replace(options, features=tuple(names), id=id_column, categorical=categorical, significance=significance)

    are_numbers = all(kinds[n].id in NUMBERS and n not in (*categorical, *options.text) for n in names)
    is_plain = all(given.get(option) is None for option in ("metric", "p", "scale", "significance", "categorical"))
    if len(names) == 2 and are_numbers and is_plain and find_axes(names):
        options = replace(options, metric="haversine")
    if not metric_class(options.metric, registered_metric).scales:
        for option in ("scale", "significance"):
            if getattr(options, option) not in (None, "none" if option == "scale" else None, getattr(Options, option)):
                raise Error(
                    f"The metric {options.metric!r} sets its own scales, so it takes no {option}. Leave that out."
                )
    marked = columns.are_marked_numbers(names, options.missing_values)
    contents = columns.contents([n for n in names if n not in (*categorical, *options.text)], options.missing_values)
    unsettled = [n for n in contents if finds_text and n not in marked]
    free_texts = columns.free_texts(unsettled, options.missing_values, text_rows)
    features = tuple(
        _term_feature(n, kind, options, registered_metric)
        if (kind := _term_kind(n, kinds[n], options, n in free_texts))
        else _feature(columns, n, options, contents.get(n, Content()), n in marked, registered_metric)
        for n in names
    )
    _check_cosine(features, options)
    _check_label(columns, options)
    check_width(sum(feature.width for feature in features))
    conditions, options = _conditions(columns, options), replace(options, horizon=_horizon(columns, options))
    return Definition(name, table, features, options, conditions, registered_metric=registered_metric), ignored
