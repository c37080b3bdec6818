"""knn_impute: a source's own rows and columns, with each gap filled from the nearest rows. It needs no model."""

from collections.abc import Mapping, Sequence
from string.templatelib import Template
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, counted, listed
from knnsql.fitting import defaults, features
from knnsql.functions.binding import ANSWER, KEPT, Binder, ColumnsOf, Kinds, positions, with_answers
from knnsql.functions.join import codes_of, collected
from knnsql.functions.statement import Statement
from knnsql.model.definition import Definition, Table
from knnsql.names import resolve
from knnsql.neighbors.arrays import combine_chunks, from_numpy
from knnsql.neighbors.columns import without_marks
from knnsql.neighbors.features import Feature
from knnsql.neighbors.scaling import ROBUST_RATIO
from knnsql.notices import warn
from knnsql.options import IMPUTE_NAMES, Options, checked_k, one_of
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.quoting import Sql, identifier
from knnsql.store.sources import INTEGERS, NUMBERS, TEXTS, is_date
lazy from knnsql.unsupervised.fillable import Fillable, sorted_codes
lazy from knnsql.unsupervised.imputation import WEIGHTINGS, Imputer


def _is_fillable(kind: DuckDBPyType) -> bool:
    return is_date(kind) or kind.id in NUMBERS | TEXTS | {"boolean", "enum", "time", "time_ns", "interval"}


def _no_values(name: str) -> Error:
    return Error(
        f"The column {name!r} has no value in any row, so there is nothing to fill its gaps from. "
        f"Leave it as it is with exclude := {[name]}."
    )


def _settled(
    statement: Statement, source: str, table: pa.Table, kinds: Kinds, given: Mapping[str, Any], wanted: Sequence[str]
) -> tuple[Definition, list[Feature], dict[str, str]]:
    """What is compared, the other wanted columns that can be filled, and the identifiers with their reasons."""
    given = {**given, "metric": "euclidean"}
    with statement.registered(table) as rows:
        columns, where = features.Columns(statement.side, rows, kinds), Table("", "", source)
        identifiers = columns.identifiers(wanted) | {n: "the id" for n in wanted if n.lower() == "id"}
        if empty := columns.empty([name for name in wanted if name not in identifiers]):
            raise _no_values(empty[0])
        definition, _ = features.define(columns, source, where, given, False, finds_text=False)
        for feature in definition.features:
            if feature.has_terms:
                raise features.refusal_of_terms(feature, "knn_impute", "Exclude that column, and it stays as it is.")
        identifiers = {name: why for name, why in identifiers.items() if name not in definition.feature_names}
        for name in definition.options.categorical:
            identifiers.pop(name, None)
        if not (others := [name for name in wanted if name not in (*definition.feature_names, *identifiers)]):
            return definition, [], identifiers
        # Text that is filled but not compared is filled as it is written, whatever it holds.
        marked = columns.are_marked_numbers(others, definition.options.missing_values)
        texts = [name for name in others if kinds[name].id == "varchar" and name not in marked]
        filled = {"features": others, "significance": None, "categorical": [*definition.options.categorical, *texts]}
        more, _ = features.define(columns, source, where, given | filled, False)
    return definition, list(more.features), identifiers


def _groups(table: pa.Table, options: Options) -> np.ndarray:
    groups = np.zeros(len(table), np.int64)
    for name in options.same:
        codes, _ = sorted_codes(without_marks(combine_chunks(table[name]), options.missing_values))
        groups = np.unique(groups << 32 | np.nan_to_num(codes + 1).astype(np.int64), return_inverse=True)[1]
    return groups


def _check(column: Fillable, kind: DuckDBPyType, definition: Definition) -> None:
    name = column.feature.name
    if np.isnan(column.values).all() and column.is_gap.any() and name not in definition.options.same:
        raise _no_values(name)
    if column.categories is None and not column.feature.length:
        defaults.warn_if_extreme(column.feature, column.values[0], "which count in the means that fill its gaps")
    elif column.categories is not None and kind.id in ("varchar", "enum") and not column.feature.length:
        defaults.warn_of_gap_marks(repr(name), column.categories.to_pylist(), column.values[0], "a value and stays")


def _fills(
    statement: Statement, source: str, table: pa.Table, kinds: Kinds, given: Mapping[str, Any], wanted: Sequence[str]
) -> dict[str, pa.Array]:
    """For each column that has gaps, a value for each row that is NULL unless it fills one."""
    definition, others, identifiers = _settled(statement, source, table, kinds, given, wanted)
    options = definition.options
    for name, reason in identifiers.items():
        if count := table[name].null_count:
            warn(
                f"{name!r} is {reason}, so its gaps stay, in {counted(count, 'row')}. "
                "To fill them, name it in features."
            )
    columns = [
        Fillable.of(feature, combine_chunks(table[feature.name]), options.missing_values)
        for feature in (*definition.features, *others)
    ]
    for column in columns:
        _check(column, kinds[column.feature.name], definition)
        if column.feature.length and (count := int(column.is_gap.sum())):
            warn(
                f"{column.feature.name!r} is a list, so its gaps stay, in {counted(count, 'row')}. "
                "To fill them, make a column of each element."
            )
    targets = [one for one in columns if one.feature.name in wanted and one.is_gap.any() and not one.feature.length]
    if not targets:
        return {}

    spread = [column.feature for column in columns for _ in column.values]
    imputer = Imputer(
        np.concatenate([column.values for column in columns]),
        spread,
        dict.fromkeys(definition.feature_names, 1.0) | (options.significance or {}),
        _groups(table, options),
        ROBUST_RATIO if options.scale == "auto" else np.inf,
        statement.workers,
    )
    fills, counts = {}, {}
    for column in targets:
        name = column.feature.name
        target = column.integers(kinds[name].id in INTEGERS or str(kinds[name]).endswith(",0)"))  # or a DECIMAL(n,0)
        found = imputer.values(spread.index(column.feature), target, target.circle(list(kinds)), options)
        fills[name] = target.decoded(found)
        counts[name] = len(found) - fills[name].null_count
        if left := int(column.is_gap.sum()) - counts[name]:
            group, way_out = (" of the same group", ", or leave out same") if options.same else ("", "")
            unused = f" Identifiers are compared only if features names them: {listed(identifiers)}."
            warn(
                f"{name!r} keeps {counted(left, 'gap')}: no row{group} has both that column and a feature to compare. "
                f"Add features{way_out}.{unused if identifiers else ''}"
            )
    if filled := [f"{count:,} in {name!r}" for name, count in counts.items() if count]:
        rest = f", and more in {counted(len(filled) - 12, 'column')}" if len(filled) > 12 else ""
        warn(f"Filled gaps: {', '.join(filled[:12])}{rest}. To leave a column as it is, name it in exclude.")
    return fills


def bind_impute(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    named = {name: given[name] for name in IMPUTE_NAMES}
    if named["k"] is not None:
        checked_k("k", named["k"])
    if named["weights"] is not None:
        one_of(*WEIGHTINGS)("weights", named["weights"])
    options = Options.checked(named)
    defaults.check_without_label({"significance": named["significance"]})
    source = statement.source_sql(given["source"], given["reading"], codes_of(options), None)
    kinds: Kinds = yield ColumnsOf(source)
    untouched = {resolve("column", name, kinds, "the source") for name in (*options.exclude, *options.same)}
    if untyped := [name for name, kind in kinds.items() if name not in untouched and kind.id in ("null", '"null"')]:
        raise _no_values(untyped[0])
    wanted = [name for name, kind in kinds.items() if name not in untouched and _is_fillable(kind)]
    compared = {resolve("column", name, kinds, "the source") for name in (*(options.features or kinds), *options.same)}
    collector = collected(statement, KEPT, kinds, {*wanted, *compared})

    def prepare(table: pa.Table | None) -> dict[str, pa.Array]:
        return {} if table is None else _fills(statement, given["source"], table.combine_chunks(), kinds, named, wanted)

    def column(name: str) -> Sql | Template:
        if name not in wanted:
            return identifier(name)
        fill = statement.value_at(ANSWER, kinds[name], lambda: fills.result().get(name))
        return t"coalesce({fill}, {name:id}) AS {name:id}"

    fills = collector.then(prepare)
    position = statement.per_row("integer", lambda numbers: from_numpy(positions(numbers)), NUMBER, after=fills)
    return with_answers(numbered(source), position, t"{[column(name) for name in kinds]:list}", is_kept=True)
