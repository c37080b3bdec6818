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
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.functions.handles import new_handle
from knnsql.neighbors.arrays import combine_chunks, from_numpy, view
from knnsql.neighbors.columns import is_list
from knnsql.notices import Notices
from knnsql.options import check_width
from knnsql.store.checksums import NUMBER
from knnsql.store.memory import check_count
from knnsql.store.quoting import identifier, literal
from knnsql.store.sources import INTEGERS, column_types, element_of

Result = TypeVar("Result")
Kinds = dict[str, DuckDBPyType]

# Casting a map is slow, so probabilities have a field for each usual type of label, and fill only the one that fits.
MAP_KEYS = ("VARCHAR", "BIGINT", "INTEGER", "BOOLEAN")
_NEIGHBOR = "rank BIGINT, distance DOUBLE, example INTEGER"


def explanation_type(prediction: str, label: str, id: str, features: str) -> str:
    voter = (
        f"rank BIGINT, id {id}, label {label}, distance DOUBLE, vote DOUBLE, "
        f"features {features}, parts MAP(VARCHAR, DOUBLE)"
    )
    return f"STRUCT(prediction {prediction}, votes MAP({label}, DOUBLE), voter_count BIGINT, voters STRUCT({voter})[])"


# DuckDB casts what a UDF returns to its type, and a struct's missing fields become NULL.
RETURN_TYPES = {
    "text": "VARCHAR",
    "double": "DOUBLE",
    "integer": "BIGINT",
    "date": "DATE",
    "timestamp": "TIMESTAMP",
    "vector": "DOUBLE[]",
    "probabilities": f"STRUCT({', '.join(f'{identifier(key)} MAP({key}, DOUBLE)' for key in MAP_KEYS)})",
    "explanation": explanation_type("VARCHAR", "VARCHAR", "VARCHAR", "VARIANT"),
    "class": "STRUCT(prediction VARCHAR, confidence DOUBLE, nearest_distance DOUBLE, voter_count BIGINT, "
    "plausible VARCHAR[], label_proba DOUBLE)",
    "value": "STRUCT(prediction DOUBLE, spread DOUBLE, nearest_distance DOUBLE, voter_count BIGINT, "
    "prediction_low DOUBLE, prediction_high DOUBLE, residual DOUBLE)",
    "outlier": "STRUCT(k_distance DOUBLE, lof DOUBLE)",
    "neighbors": f"STRUCT({_NEIGHBOR})[]",
}
# Neighbours with their ids and labels, for the usual carriers of those.
RETURN_TYPES |= {
    f"neighbors_{id}_{label}": f"STRUCT({_NEIGHBOR}, id {RETURN_TYPES[id]}, label {RETURN_TYPES[label]})[]"
    for id in ("integer", "text")
    for label in ("integer", "text", "double")
}

# The names under which a function's SQL knows the rows of its source, and those rows once they are numbered and kept.
SOURCE, KEPT = identifier("knn source"), identifier("knn rows")
# The column that holds Python's answer for each row, as the templates name it.
ANSWER = identifier("knn answer")


def carrier(kind: DuckDBPyType) -> str:
    """The return type that holds a value of this type unchanged. Text holds any."""
    if kind.id in INTEGERS - {"ubigint", "hugeint", "uhugeint"}:
        return "integer"
    if element_of(kind).id in ("float", "double"):
        return "double" if kind.id in ("float", "double") else "vector"
    return kind.id if kind.id in ("date", "timestamp") else "text"


def struct_type(fields: Mapping[str, object]) -> str:
    return f"STRUCT({', '.join(f'{identifier(name)} {kind}' for name, kind in fields.items())})"


def struct_of(fields: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{literal(name)}: {sql}" for name, sql in fields.items()) + "}"


@functools.cache
def template(name: str) -> Template:
    """A file of the macros folder. What fills its $places must be quoted already."""
    return Template((resources.files(__package__) / "macros" / f"{name}.sql").read_text("utf-8"))


class ColumnsOf(NamedTuple):
    """A binder's question for the columns of what follows FROM. Any other question is an expression."""

    source: str


Binder = Generator[str | ColumnsOf, Any, Result]


class Job[Result](NamedTuple):
    """Work that waits until the caller's connection has evaluated some scalar subqueries. It is given their values."""

    inputs: list[str]
    run: Callable[[Sequence[Any]], Result]


class Callback:
    """A Python function that SQL calls by its handle. Its warnings are its statement's."""

    def __init__(self, function: Callable[..., Any], notices: Notices) -> None:
        self.function, self.notices, self.handle = function, notices, new_handle(self)

    def __call__(self, *arguments: Any) -> Any:
        return self.notices.during(self.function, *arguments)


class Deferred[Result]:
    """A job's result, worked out once however often DuckDB asks."""

    def __init__(self, job: Job[Result]) -> None:
        self.job, self._lock, self._results = job, threading.Lock(), list[Result]()

    def run(self, *values: Any) -> Result:
        if not self._results:
            with self._lock:
                if not self._results:
                    self._results.append(self.job.run(values))
        return self._results[0]

    @property
    def value(self) -> Result:
        return self.run()


class Bindings:
    """The callbacks of one statement, and the SQL that calls them."""

    def __init__(self, side: DuckDBPyConnection, lock: threading.RLock, notices: Notices) -> None:
        self.side, self.lock, self.notices = side, lock, notices
        self._callbacks: list[Callback] = []

    def handle(self, function: Callable[..., Any]) -> int:
        self._callbacks.append(callback := Callback(function, self.notices))
        return callback.handle

    def fields(self, struct: str) -> Kinds:
        with self.lock:
            return dict(self.side.sqltype(struct).children)  # type: ignore[arg-type]

    def bind(self, binder: Binder[str], answer: Any = None) -> str:
        """The binder's SQL or, while it has a question, SQL that asks that and comes back here."""
        try:
            question = binder.send(answer)
        except StopIteration as done:
            return str(done.value)
        answers = list[Any]()
        resumed = Deferred(Job([], lambda values: self.bind(binder, *values, *answers)))
        if isinstance(question, str):
            return f"FROM query(knn__call({self.handle(resumed.run)}, {question}))"

        def note(row: str) -> str:
            answers[:] = [self.fields(row)]
            return json.dumps("BOOLEAN")

        return template("columns_of").substitute(
            note=self.handle(note), source=question.source, resume=self.handle(resumed.run)
        )

    def ask(self, con: DuckDBPyConnection, binder: Binder[Job[Result]]) -> Result:
        """Run a binder and its job from Python, which can query the connection itself."""
        try:
            question = next(binder)
            while True:
                if isinstance(question, ColumnsOf):
                    question = binder.send(column_types(con, f"FROM {question.source}"))
                else:
                    question = binder.send(con.execute(f"SELECT {question}").fetchall()[0][0])
        except StopIteration as done:
            job: Job[Result] = done.value
        return job.run(con.execute(f"SELECT {', '.join(job.inputs)}").fetchall()[0] if job.inputs else ())

    def once(self, job: Job[str]) -> str:
        """SQL for a job's text. The job runs when the statement does, and not when it is only planned."""
        return f"knn__run({', '.join([str(self.handle(Deferred(job).run)), *job.inputs])})"

    def after(self, work: Deferred[Any], handle: int) -> str:
        """SQL for a handle, given once the work is done. With no inputs, that is before any thread starts."""

        def finish(*values: Any) -> str:
            work.run(*values)
            return str(handle)

        call = f"knn__call({', '.join([str(self.handle(finish)), *work.job.inputs])})::BIGINT"
        return f"(SELECT {call})" if work.job.inputs else call

    def per_row(
        self, returns: str, answer: Callable[..., pa.Array], *arguments: str, after: Deferred[Any] | None = None
    ) -> str:
        """SQL that gives `answer` an Arrow array of each argument, a batch of rows at a time."""
        handle = self.handle(answer)
        return f"knn__{returns}({self.after(after, handle) if after else handle}, {', '.join(arguments)})"

    def taken(
        self, kind: DuckDBPyType, values: Callable[[], pa.Array], index: str, after: Deferred[Any] | None = None
    ) -> str:
        """SQL for the one of these values that is at an index, as this type."""
        return f"CAST({self.per_row(carrier(kind), lambda at: values().take(at), index, after=after)} AS {kind})"

    def narrowed(self, choose: Callable[[Kinds], Mapping[str, object]]) -> str:
        """SQL for a row of the source with only the columns that `choose` returns, cast to the types that it gives."""
        handle = self.handle(lambda row: json.dumps(struct_type(choose(self.fields(row)))))
        return f"cast_to_type({SOURCE}, json_transform('null', knn__call({handle}, typeof({SOURCE}))))"


class Collector:
    """Brings rows to Python through the caller's own statement. `sql` is the input of a job that wants them."""

    def __init__(self, bindings: Bindings, numbered: str, row: str, features: Iterable[str] = ()) -> None:
        """`row` is a struct of the numbered source's columns. Lists among `features` must keep to the limit."""
        self._batches: dict[int, pa.RecordBatch] = {}
        self._features, self._rows, self._bytes = set(features), 0, 0
        self.sql = f"(SELECT count({bindings.per_row('integer', self._add, NUMBER, row)}) FROM {numbered} AS {SOURCE})"

    def _add(self, numbers: pa.Array, rows: pa.Array) -> pa.Array:
        batch = pa.RecordBatch.from_struct_array(rows)
        if not self._batches:
            lists = (batch[name] for name in self._features if is_list(batch[name].type))
            check_width(sum(int(view(column.value_lengths().drop_null()).max(initial=0)) for column in lists))
        self._batches[numbers[0].as_py()] = batch
        self._rows, self._bytes = self._rows + len(batch), self._bytes + batch.get_total_buffer_size()
        check_count(lambda most: self._rows, max(1, self._bytes // self._rows // 8))
        return numbers

    def table(self) -> pa.Table | None:
        """The rows in order, or None if there were none. The collector lets go of them."""
        batches, self._batches = self._batches, {}
        return pa.Table.from_batches([batches[first] for first in sorted(batches)]) if batches else None


def positions(numbers: pa.Array) -> Any:
    """Row numbers, which count from 1, as indices."""
    return view(numbers) - 1


def rows_of(columns: Callable[[], Mapping[str, pa.Array]]) -> Callable[[pa.Array], pa.Array]:
    """An answer that looks up each numbered row in columns that were worked out beforehand."""

    def answer(numbers: pa.Array) -> pa.Array:
        found, at = columns(), from_numpy(positions(numbers))
        return pa.StructArray.from_arrays([combine_chunks(column.take(at)) for column in found.values()], list(found))

    return answer
