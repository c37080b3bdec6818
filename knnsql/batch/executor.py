"""Making one output, with reading, searching and writing overlapped. A Dask worker runs this same code."""

import datetime
import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

import duckdb
import pyarrow as pa

from knnsql import __version__
from knnsql.batch.counts import Counts
from knnsql.batch.outputs import Output
from knnsql.batch.records import checksum_of, origin_of, record_in, state_of
from knnsql.batch.scorer import Scorer
from knnsql.batch.sinks import write_batches
from knnsql.batch.widening import widen
from knnsql.errors import Error
from knnsql.names import find, folded
from knnsql.notices import Notices
from knnsql.parallel import Interrupted, Workers
from knnsql.store.files import ReadOptions
from knnsql.store.files.outputs import atomic_write, extension_of
from knnsql.store.files.paths import File
from knnsql.store.files.reading import TypedFile, file_errors, inspect_file, read_files
from knnsql.store.files.union import Schema, check_names, columns_of, schema_of, select_one
from knnsql.store.quoting import sql

type Scored = Generator[tuple[pa.Table, Counts]]


@dataclass(frozen=True)
class Plan:
    """What every process of a job needs to know. `inputs` are those of all its outputs."""

    scorer: Scorer
    zone: str
    inputs: tuple[File, ...]
    into_folder: bool


@dataclass(frozen=True)
class Chunk:
    """An input, or some `rows` of a Parquet one, to be read in the columns of its output."""

    file: File
    schema: Schema
    rows: range | None = None


def _has_values(name: str, files: list[TypedFile]) -> bool:
    return any(column.type for each in files for own, column in each.columns.items() if folded(own) == folded(name))


class Executor:
    """Scores files with a database of its own, so that it holds no lock on the user's."""

    def __init__(self, plan: Plan, workers: Workers, notices: Notices) -> None:
        self.plan, self.scorer, self.workers, self.notices = plan, plan.scorer, workers, notices
        self._comma_file = cache(self._find_comma_file)
        self.on_rows: Callable[[Output, int], None] = lambda output, rows: None
        self.concurrency = workers.threads + 1  # Outputs to make at once. One is often waiting for the disk.
        # The cache would keep every input in memory.
        config: Any = {"threads": workers.threads, "enable_external_file_cache": False, "temp_directory": ""}
        self._database = duckdb.connect(config=config)
        self._database.execute(sql(t"SET GLOBAL TimeZone = {plan.zone}"))
        self._cursors: set[duckdb.DuckDBPyConnection] = set()
        self._lock = threading.Lock()
        self._searching = ThreadPoolExecutor(max(2, workers.threads), thread_name_prefix="knnsql-score")

    def stop(self) -> None:
        """Make all work end soon, from any thread."""
        self.workers.stop.set()
        with self._lock:
            for cursor in self._cursors:
                cursor.interrupt()

    def close(self) -> None:
        self._searching.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        self.workers.check()
        with self._lock:
            cursor = self._database.cursor()
            self._cursors.add(cursor)
        try:
            yield cursor
        finally:
            with self._lock:
                self._cursors.remove(cursor)
            cursor.close()

    def describe(self) -> dict[str, Any]:
        """The part of an output's record that says which model and options scored it."""
        described = {**self.scorer.identity, "options": asdict(self.scorer.settings), "time_zone": self.plan.zone}
        return dict(json.loads(json.dumps(described)))

    def record(self) -> dict[str, Any]:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        return {"version": __version__, "time": now, **self.describe()}

    def make(self, output: Output) -> Counts:
        """Write an output, whole or not at all."""
        total = Counts()
        written = atomic_write(output.path, output.name, self.workers.check)
        with self.notices.collecting(), self.cursor() as con, written as path:
            states = [state_of(file) for file in output.inputs]
            inputs = [origin_of(file) | checksum_of(file) for file in output.inputs]
            files = self._read(con, output.inputs)
            check_names(files)
            # A VARIANT would not come back from Arrow as it went in.
            types = schema_of(con, files, self.scorer.wanted)
            schema = {name: "JSON" if type_ == "VARIANT" else type_ for name, type_ in types.items()}
            found = {name: type_ for name, type_ in schema.items() if _has_values(name, files)}
            in_folders = [name for name in output.in_folders if name in schema and not find(name, files[0].columns)]

            def batches() -> Generator[pa.Table]:
                for typed, state, scored in zip(files, states, self.score_all(output, files, schema), strict=True):
                    counts = Counts(empty_rows=typed.empty_rows, ragged_rows=typed.ragged_rows)
                    with closing(scored):
                        for table, more in scored:
                            counts.add(more)
                            self.on_rows(output, more.rows)
                            yield table.drop_columns(in_folders)
                    if state_of(typed.file) != state:
                        raise Error(f"{typed.file.name} changed while it was being read. Run the job again.")
                    self._check_unscored(typed.file, counts)
                    total.add(counts)
                if not total.rows:
                    if not self.plan.into_folder:
                        others = " Nor has any other input." if len(files) > 1 else ""
                        raise Error(f"{output.inputs[0].name} has no rows to score.{others}")
                    self.notices.add(f"{output.inputs[0].name} has no rows, so {output.name} has none either.")
                    empty = con.sql(select_one(con, files[0], self.scorer.wanted, schema)).to_arrow_table()
                    yield self._score(files[0].file, empty)[0].drop_columns(in_folders)

            def record() -> dict[str, Any]:
                read = {"inputs": [origin | state for origin, state in zip(inputs, states, strict=True)]}
                types = {"kinds": self.scorer.wanted, "types_read": found, "types_written": schema}
                return {**self.record(), **read, **types, **(total.as_json() if total.rows else {})}

            with closing(batches()) as stream:
                write_batches(con, stream, {**schema, **self.scorer.types}, path, extension_of(output.path), record)
            self.workers.check()
        return total

    def widen(self, output: Output) -> None:
        """Give an output its `types`. Its input is read as it was for the scores, whatever this run's options are."""
        record: dict[str, Any] = {"kinds": self.scorer.wanted} | (record_in(output.path) or {})
        reading = ReadOptions.of(record["options"]["reading"])
        with self.notices.collecting(), self.cursor() as con:
            con.execute(sql(t"SET SESSION TimeZone = {record['time_zone']}"))
            [typed] = read_files(con, output.inputs, reading, record["kinds"], "copied")
            widen(con, output, record, typed, self.scorer.batch_rows, self.workers.check)

    def score_all(self, output: Output, files: list[TypedFile], schema: Schema) -> Iterator[Scored]:
        """Each input's scored batches. ClusterExecutor overrides this."""
        return (self.score(Chunk(typed.file, schema), typed) for typed in files)

    def score(self, chunk: Chunk, typed: TypedFile | None = None) -> Scored:
        """Batches are searched on other threads, while this one reads the next and its caller writes the last."""
        with self.cursor() as con:
            typed = typed or self._read(con, [chunk.file])[0]
            if chunk.rows is not None:
                within = sql(t" WHERE file_row_number >= {chunk.rows.start} AND file_row_number < {chunk.rows.stop}")
                typed = replace(typed, condition=within)
            tables = self._tables(con, chunk, select_one(con, typed, self.scorer.wanted, chunk.schema))
            yield from self._searching.map(partial(self._score, chunk.file), tables, buffersize=2)

    def _tables(self, con: duckdb.DuckDBPyConnection, chunk: Chunk, select: str) -> Iterator[pa.Table]:
        with file_errors(chunk.file):
            for batch in con.sql(select).to_arrow_reader(self.scorer.batch_rows(len(chunk.schema))):
                self.workers.check()
                yield pa.Table.from_batches([batch])

    def _score(self, file: File, table: pa.Table) -> tuple[pa.Table, Counts]:
        try:
            with self.notices.collecting():
                return self.scorer.score(table, self.workers)
        except Interrupted:
            raise
        except Error as error:
            raise Error(f"{file.name}: {error}") from error

    def _read(self, con: duckdb.DuckDBPyConnection, inputs: Iterable[File]) -> list[TypedFile]:
        """Each file must have the features itself: beside others, it would get NULLs for those that it lacks."""

        def until_stopped() -> Iterator[File]:
            for file in inputs:
                self.workers.check()
                yield file

        others = "verbatim" if self.scorer.for_csv else "copied"
        files = read_files(
            con, until_stopped(), self.scorer.settings.reading, self.scorer.wanted, others, self._comma_file
        )
        for typed in files:
            self.scorer.check_columns(typed.file.name, [name for name, _ in columns_of(typed).values()])
        return files

    def _find_comma_file(self) -> str | None:
        """An input with decimal commas, beside which 1.234 is ambiguous, whichever output it goes to."""
        with self.cursor() as con:
            for file in self.plan.inputs:
                self.workers.check()
                with suppress(Error):  # It fails its own output.
                    typed = inspect_file(con, file, self.scorer.settings.reading, self.scorer.wanted, "copied")
                    if typed.marks == {","}:
                        return file.name
        return None

    def _check_unscored(self, file: File, counts: Counts) -> None:
        most = self.scorer.settings.max_unscored
        if counts.unscored > most * counts.rows:
            raise Error(
                f"{file.name}: {counts.unscored:,} of {counts.rows:,} rows have a missing number and got no "
                f"prediction, which is more than --max-unscored {most:g} allows. Mend the input, raise that flag, or "
                "fit the model with --missing impute."
            )
