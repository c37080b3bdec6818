"""How Python takes part in a statement. A UDF may not query the connection that called it, so these tricks stand in.

- A macro's `query(…)` evaluates its argument while the statement is bound. So Python writes a function's SQL.
- That SQL may itself be a `query(…)` that hands Python the value of an expression. So a function's binder is a
  generator, which yields questions to the caller's connection and returns the SQL.
- `json_transform('null', type)` is a NULL of a type that Python works out, and `cast_to_type` gives a value that type.
- A scalar subquery runs in the caller's transaction, before any row needs its value. So it can hand over rows that
  only the caller sees, and make work wait for them.
- A UDF has one return type, so there is one for each type in RETURN_TYPES. Its first argument is the handle of the
  Python function that does the work.
"""

import functools
import json
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from string.templatelib import Template
from typing import Any, NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.functions.handles import new_handle
from knnsql.functions.hints import with_hints
from knnsql.neighbors.arrays import combine_chunks, from_numpy, view
from knnsql.neighbors.columns import is_list, is_number
from knnsql.notices import Notices
from knnsql.options import check_width
from knnsql.store.checksums import NUMBER
from knnsql.store.memory import check_count
from knnsql.store.quoting import Sql, identifier, joined, sql
from knnsql.store.sources import INTEGERS, columns_of, element_of, value_of

type Kinds = dict[str, DuckDBPyType]

# Casting a map is slow, so probabilities have a field for each usual type of label, and fill only the one that fits.
MAP_KEYS = ("VARCHAR", "BIGINT", "INTEGER", "BOOLEAN")
VARCHAR, DOUBLE = Sql("VARCHAR"), Sql("DOUBLE")
_NEIGHBOR = t"rank BIGINT, distance DOUBLE, example INTEGER"


def struct_type(fields: Mapping[str, Sql | Template | DuckDBPyType]) -> Sql:
    return sql(t"STRUCT({(t'{name:id} {kind}' for name, kind in fields.items()):list})")


def explanation_type(prediction: Sql, label: Sql, id: Sql, features: Sql) -> Sql:
    voter = t"""STRUCT(rank BIGINT, id {id}, label {label}, distance DOUBLE, vote DOUBLE,
        features {features}, parts MAP(VARCHAR, DOUBLE))"""
    return sql(t"STRUCT(prediction {prediction}, votes MAP({label}, DOUBLE), voter_count BIGINT, voters {voter}[])")


# DuckDB casts what a UDF returns to its type, and a struct's missing fields become NULL.
RETURN_TYPES = {
    "text": VARCHAR,
    "double": DOUBLE,
    "integer": Sql("BIGINT"),
    "date": Sql("DATE"),
    "timestamp": Sql("TIMESTAMP"),
    "vector": Sql("DOUBLE[]"),
    "probabilities": struct_type({key: t"MAP({Sql(key)}, DOUBLE)" for key in MAP_KEYS}),
    "explanation": explanation_type(VARCHAR, VARCHAR, VARCHAR, Sql("VARIANT")),
    "class": Sql("""STRUCT(prediction VARCHAR, confidence DOUBLE, nearest_distance DOUBLE, voter_count BIGINT,
        plausible VARCHAR[], label_proba DOUBLE)"""),
    "value": Sql("""STRUCT(prediction DOUBLE, spread DOUBLE, nearest_distance DOUBLE, voter_count BIGINT,
        prediction_low DOUBLE, prediction_high DOUBLE, residual DOUBLE)"""),
    "outlier": Sql("STRUCT(k_distance DOUBLE, lof DOUBLE)"),
    "cluster": Sql("STRUCT(cluster BIGINT, cluster_size BIGINT)"),
    "neighbors": sql(t"STRUCT({_NEIGHBOR})[]"),
}
# Neighbours with their ids and labels, for the usual types of those.
RETURN_TYPES |= {
    f"neighbors_{id}_{label}": sql(t"STRUCT({_NEIGHBOR}, id {RETURN_TYPES[id]}, label {RETURN_TYPES[label]})[]")
    for id in ("integer", "text")
    for label in ("integer", "text", "double")
}

# The names under which a function's SQL knows the rows of its source, and those rows once they are numbered and kept.
SOURCE, KEPT = identifier("knn source"), identifier("knn rows")
# The column that holds Python's answer for each row.
ANSWER = identifier("knn answer")


def return_type_for(kind: DuckDBPyType) -> str:
    """The return type that holds a value of this type unchanged. Text holds any."""
    if kind.id in INTEGERS - {"ubigint", "hugeint", "uhugeint"}:
        return "integer"
    if element_of(kind).id in ("float", "double"):
        return "double" if kind.id in ("float", "double") else "vector"
    return kind.id if kind.id in ("date", "timestamp") else "text"


class ColumnsOf(NamedTuple):
    """A binder's question for the columns of what follows FROM. Any other question is an expression."""

    source: Sql


type Binder[Result] = Generator[Sql | Template | ColumnsOf, Any, Result]


class Deferred[Result]:
    """Work that is done once, however often DuckDB asks for its result.

    It waits until the caller's connection has evaluated `inputs`, which are scalar subqueries, and gets their values.
    """

    def __init__(self, work: Callable[..., Result], *inputs: Sql) -> None:
        self.work, self.inputs = work, inputs
        self._lock, self._results = threading.Lock(), list[Result]()

    def then[Next](self, step: Callable[[Result], Next]) -> Deferred[Next]:
        """This work and one more step, to use in its place. Only the step's result is kept."""
        return Deferred(lambda *values: step(self.work(*values)), *self.inputs)

    def result(self, *values: Any) -> Result:
        """Only the first call needs the values."""
        if not self._results:
            with self._lock:
                if not self._results:
                    self._results.append(self.work(*values))
        return self._results[0]


class Bindings:
    """The Python functions that one statement calls, and the SQL that calls them."""

    def __init__(self, side: DuckDBPyConnection, lock: threading.RLock, notices: Notices) -> None:
        self.side, self.lock, self.notices = side, lock, notices
        self._callbacks: list[Callable[..., Any]] = []
        self.hints: dict[str, str] = {}  # advice to add to its errors

    def handle(self, function: Callable[..., Any]) -> int:
        """The number by which SQL calls a function. Its warnings are this statement's."""
        if self.hints:
            function = with_hints(self.hints)(function)
        self._callbacks.append(callback := functools.partial(self.notices.during, function))
        return new_handle(callback)

    def fields(self, struct: str) -> Kinds:
        with self.lock:
            return dict(self.side.sqltype(struct).children)  # type: ignore[arg-type]

    def bind(self, binder: Binder[Sql], answer: Any = None) -> Sql:
        """The binder's SQL or, while it has a question, SQL that asks that and comes back here."""
        try:
            question = binder.send(answer)
        except StopIteration as done:
            return done.value
        if not isinstance(question, ColumnsOf):
            resume = self.handle(Deferred(functools.partial(self.bind, binder)).result)
            return sql(t"FROM query(knn__call({resume}, {question}))")
        columns = None

        def note(row: str) -> str:
            nonlocal columns
            columns = self.fields(row)
            return json.dumps("BOOLEAN")

        resume = self.handle(Deferred(lambda: self.bind(binder, columns)).result)
        probe = t"SELECT {self._null_typed_by(note)} FROM {question.source} AS {SOURCE}"
        # The first branch has no rows. It is bound first, and only tells Python the columns of the source.
        return sql(t"""SELECT * EXCLUDE ("knn probe") FROM (
            SELECT typeof(({probe})) AS "knn probe" WHERE false UNION ALL BY NAME FROM query(knn__call({resume})))""")

    def _null_typed_by(self, function: Callable[[str], str]) -> Template:
        """A NULL whose type, in JSON, the function works out from that of the source's rows."""
        return t"json_transform('null', knn__call({self.handle(function)}, typeof({SOURCE})))"

    def ask[Result](self, con: DuckDBPyConnection, binder: Binder[Deferred[Result]]) -> Result:
        """Run a binder and its work from Python, which can query the connection itself."""
        try:
            question = next(binder)
            while True:
                if isinstance(question, ColumnsOf):
                    question = binder.send(columns_of(con, question.source))
                else:
                    question = binder.send(value_of(con, t"SELECT {question}"))
        except StopIteration as done:
            work: Deferred[Result] = done.value
        return work.result(*con.execute(sql(t"SELECT {work.inputs:list}")).fetchall()[0] if work.inputs else ())

    def json_result(self, work: Deferred[Any]) -> Sql:
        """SQL for the result as JSON. The work is done when the statement runs, and not when it is only planned."""
        return sql(t"knn__run({[self.handle(work.then(json.dumps).result), *work.inputs]:list})")

    def handle_after(self, work: Deferred[Any], handle: int) -> Sql:
        """SQL for a handle, given once the work is done. With no inputs, that is before any thread starts."""

        def finish(*values: Any) -> str:
            work.result(*values)
            return str(handle)

        call = t"knn__call({[self.handle(finish), *work.inputs]:list})::BIGINT"
        return sql(t"(SELECT {call})" if work.inputs else call)

    def per_row(
        self, returns: str, answer: Callable[..., pa.Array], *arguments: Sql, after: Deferred[Any] | None = None
    ) -> Sql:
        """SQL that gives `answer` an Arrow array of each argument, a batch of rows at a time."""
        udf, handle = f"knn__{returns}", self.handle(answer)
        return sql(t"{udf:id}({self.handle_after(after, handle) if after else handle}, {arguments:list})")

    def value_at(self, index: Sql, kind: DuckDBPyType, values: Callable[[], pa.Array | None]) -> Sql:
        """SQL for the one of these values that is at an index, as this type. With no values, it is NULL."""

        def take(at: pa.Array) -> pa.Array:
            return pa.nulls(len(at), pa.string()) if (found := values()) is None else found.take(at)

        return sql(t"CAST({self.per_row(return_type_for(kind), take, index)} AS {kind})")

    def source_row(self, choose: Callable[[Kinds], Mapping[str, Sql]]) -> Sql:
        """SQL for a row of the source with only the columns that `choose` returns, cast to the types that it gives."""

        def chosen(row: str) -> str:
            own = {name: kind for name, kind in self.fields(row).items() if identifier(name) != NUMBER}
            return json.dumps(struct_type(choose(own)))

        return sql(t"cast_to_type({SOURCE}, {self._null_typed_by(chosen)})")


class Collector:
    """Brings rows to Python through the caller's own statement, as that evaluates the subquery `sql`."""

    def __init__(self, bindings: Bindings, numbered: Sql, row: Sql, features: Iterable[str] = ()) -> None:
        """`row` is a struct of the numbered source's columns. Lists of numbers among `features` have a limit."""
        self._batches: dict[int, pa.RecordBatch] = {}
        self._features, self._rows, self._bytes = set(features), 0, 0
        add = bindings.per_row("integer", self._add, NUMBER, row)
        self.sql = sql(t"(SELECT count({add}) FROM {numbered} AS {SOURCE})")

    def then[Result](self, step: Callable[[pa.Table | None], Result]) -> Deferred[Result]:
        """Work on the rows, once they are all here."""
        return Deferred(lambda *_: step(self.table()), self.sql)

    def _add(self, numbers: pa.Array, rows: pa.Array) -> pa.Array:
        batch = pa.RecordBatch.from_struct_array(rows)
        if not self._batches:
            lists = [batch[name] for name in self._features if is_list(batch[name].type)]
            lists = [column for column in lists if is_number(column.type.value_type)]
            check_width(sum(int(view(column.value_lengths().drop_null()).max(initial=0)) for column in lists))
        self._batches[numbers[0].as_py()] = batch
        self._rows, self._bytes = self._rows + len(batch), self._bytes + batch.get_total_buffer_size()
        check_count(lambda most: self._rows, max(1, self._bytes // self._rows // 8))
        return numbers

    def table(self) -> pa.Table | None:
        """The rows in order, or None if there were none. The collector lets go of them."""
        batches, self._batches = self._batches, {}
        return pa.Table.from_batches([batches[first] for first in sorted(batches)]) if batches else None


def with_answers(source: Sql, answer: Sql, selected: Template, is_kept: bool) -> Sql:
    """A query on the source's rows, each with its ANSWER. A kept source is numbered, and is known as KEPT."""
    rows = t"SELECT {selected} FROM (SELECT *, {answer} AS {ANSWER} FROM {KEPT if is_kept else source} AS {SOURCE})"
    # It is read once, so that a row has the same number here as in Python.
    return sql(t"WITH {KEPT} AS MATERIALIZED {source} {rows}" if is_kept else rows)


def with_columns(source: Sql, answer: Sql, columns: Mapping[str, Sql | Template], is_kept: bool = False) -> Sql:
    """The source's rows, followed by columns that are made from each row's answer."""
    added = joined(t"{column} AS {name:id}" for name, column in columns.items())
    return with_answers(
        source, answer, t"* EXCLUDE ({[NUMBER, ANSWER] if is_kept else [ANSWER]:list}), {added}", is_kept
    )


def from_result(result: Sql, query: Template) -> Sql:
    """A query on the table "knn done", whose one value is `result`."""
    # MATERIALIZED, so that the work is done once however the value is read.
    return sql(t'WITH "knn done" AS MATERIALIZED (SELECT {result} AS result) {query}')


def positions(numbers: pa.Array) -> Any:
    """Row numbers, which count from 1, as indices."""
    return view(numbers) - 1


def rows_of(columns: Deferred[dict[str, pa.Array]]) -> Callable[[pa.Array], pa.Array]:
    """An answer that looks up each numbered row in columns that were worked out beforehand."""

    def answer(numbers: pa.Array) -> pa.Array:
        found, at = columns.result(), from_numpy(positions(numbers))
        return pa.StructArray.from_arrays([combine_chunks(column.take(at)) for column in found.values()], list(found))

    return answer
