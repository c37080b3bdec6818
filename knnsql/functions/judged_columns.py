"""`per` and `baseline`: what knn_evaluate reads from the judged rows, besides the model's own columns."""

from collections.abc import Mapping
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import KEPT, VARCHAR, Binder, Collector, ColumnsOf, Kinds
from knnsql.functions.own_changes import plan_of
from knnsql.functions.statement import Statement
from knnsql.names import find, resolve
from knnsql.neighbors.arrays import combine_chunks, from_numpy, view
from knnsql.store import sources
from knnsql.store.checksums import NUMBER
from knnsql.store.quoting import Sql, identifier, sql, struct_of
lazy from knnsql.evaluation.judgement import Segments
lazy from knnsql.evaluation.rival import Rival
lazy from knnsql.evaluation.validation import Validation

_WHERE = "the judged rows"


def _not_one_value(per: str | None) -> Error:
    return Error(
        f"per is {per!r}, but it must be a column, or one expression that has one value for each row, changes "
        "nothing and runs no other SQL text, such as year(sold)."
    )


def segment_sql(per: str, kinds: Kinds) -> Sql:
    """A column, or else an expression as DuckDB's parser writes it back. It may do only what a source may."""
    if find(per, kinds) or per.isidentifier():
        return identifier(resolve("column", per, kinds, _WHERE))
    try:
        expression = Sql(duckdb.SQLExpression(per))
        sources.query_sql(sql(t"SELECT {expression}"))
    except duckdb.Error as error:
        raise Error(f"{_not_one_value(per)} {str(error).splitlines()[0]}") from None
    except Error:
        raise _not_one_value(per) from None
    return expression


def _is_aggregate(segment: Sql, kinds: Kinds) -> Sql:
    """SQL for whether DuckDB would want a GROUP BY to select the expression beside a column."""
    row = (t"NULL::{kind} AS {name:id}" for name, kind in kinds.items())
    plan = plan_of(t"SELECT {NUMBER}, {segment} FROM (SELECT 1 AS {NUMBER}, {row:list})")
    return sql(t"""{plan} LIKE '{{"error":true,%must appear in the GROUP BY%'""")


class JudgedColumns:
    """Call `collect` while binding, and `read` once its subquery has been evaluated."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name in ("per", "baseline"):
            if not isinstance(given.get(name), str | None):
                raise Error(f"{name} is {given[name]!r}, but it must be a column's name, in quotes.")
        self.per, self.baseline = given.get("per"), given.get("baseline")
        self.segment_type: Sql | None = None

    @property
    def is_wanted(self) -> bool:
        return self.per is not None or self.baseline is not None

    def collect(self, statement: Statement, judged: Sql, has_classes: bool) -> Binder[Sql]:
        """A subquery that hands the columns over from KEPT, whose rows are those of `judged`."""
        unnumbered = sql(t"(SELECT * EXCLUDE ({NUMBER}) FROM {judged})")
        kinds = yield ColumnsOf(unnumbered)
        segment = rival = Sql("NULL::INTEGER")
        if self.baseline is not None:
            self.baseline = resolve("column", self.baseline, kinds, _WHERE)
            rival = sql(t"{self.baseline:id}::{VARCHAR if has_classes else comparable_type(kinds[self.baseline])}")
        if self.per is not None:
            segment = segment_sql(self.per, kinds)
            if not find(self.per, kinds) and (yield _is_aggregate(segment, kinds)):
                raise Error(f"{_not_one_value(self.per)} An aggregate has one value for all the rows.")
            kind, *others = (yield ColumnsOf(sql(t"(SELECT {segment} FROM {unnumbered})"))).values()
            if others:
                raise _not_one_value(self.per)
            self.segment_type = Sql(kind)
        # DuckDB says which values are equal, and in what order they come.
        rows = sql(t"""(SELECT *, dense_rank() OVER (ORDER BY segment ASC NULLS LAST) - 1 AS code
            FROM (SELECT {NUMBER}, {segment}, {rival} FROM {KEPT}) AS "knn judged"({NUMBER}, segment, rival))""")
        row = struct_of({"number": NUMBER, "code": t"code", "name": t"segment::VARCHAR", "rival": t"rival"})
        self._collector = Collector(statement, rows, row)
        return self._collector.sql

    def read(self, validation: Validation) -> tuple[Segments | None, Rival | None]:
        if not self.is_wanted:
            return None, None
        table = self._collector.table()
        if table is None or len(table) != validation.source_size:  # as after unnest
            raise _not_one_value(self.per)
        order = from_numpy(np.argsort(view(combine_chunks(table["number"]))))

        def column(name: str) -> pa.Array:
            return combine_chunks(table[name]).take(order)

        codes = view(column("code"))
        names = column("name").take(from_numpy(np.unique(codes, return_index=True)[1])).to_pylist()
        rival = None if self.baseline is None else Rival.of(validation, self.baseline, column("rival"))
        return None if self.per is None else Segments(codes, names), rival
