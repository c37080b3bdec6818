"""Making one output: read, search and write, all at once. A Dask worker runs this same code."""

import datetime
import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa

from knnsql import __version__
from knnsql.batch.counts import Counts
from knnsql.batch.outputs import Output, origin_of, state_of
from knnsql.batch.prefetch import ahead
from knnsql.batch.scorer import Scorer
from knnsql.batch.sinks import write_batches
from knnsql.errors import Error
from knnsql.names import find, folded
from knnsql.parallel import Interrupted, Workers
from knnsql.store.files.paths import File
from knnsql.store.files.reading import Reading, file_errors, read_together
from knnsql.store.files.union import Layout, layout_of, partition_columns, select_one, unite
from knnsql.store.outputs import atomic_write, extension_of
from knnsql.store.quoting import literal

Scored = Generator[tuple[pa.Table, Counts], None, None]


@dataclass(frozen=True)
class Piece:
    """An input, or some `rows` of a Parquet one, to be read in the columns of its output."""

    file: File
    layout: Layout
    rows: range | None = None


def _has_values(name: str, readings: list[Reading]) -> bool:
    return any(column.type for each in readings for own, column in each.columns.items() if folded(own) == folded(name))


class Engine:
    """Scores files with a database of its own, so that it holds no lock on the user's."""

    def __init__(self, scorer: Scorer, workers: Workers, zone: str) -> None:
        self.scorer, self.workers, self.zone = scorer, workers, zone
        self.on_rows: Callable[[Output, int], None] = lambda output, rows: None
        self.width = workers.threads + 1  # Outputs to make at once. One is often waiting for the disk.
        # The cache would keep every input in memory.
        config: Any = {"threads": workers.threads, "enable_external_file_cache": False, "temp_directory": ""}
        self._database = duckdb.connect(config=config)
        self._database.execute(f"SET GLOBAL TimeZone = {literal(zone)}")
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
        """The part of an output's record that must be the same for a rerun to keep it."""
        described = {**self.scorer.identity, "options": asdict(self.scorer.settings), "time_zone": self.zone}
        return dict(json.loads(json.dumps(described)))

    def record(self) -> dict[str, Any]:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        return {"version": __version__, "time": now, **self.describe()}

    def make(self, output: Output) -> Counts:
        """Write an output, whole or not at all."""
        total = Counts()
        with self.cursor() as con, atomic_write(output.path, output.name) as partial:
            states = [state_of(file) for file in output.inputs]
            readings = self._read(con, output.inputs)
            layout = self._layout(con, readings)
            found = {name: type_ for name, type_ in layout.items() if _has_values(name, readings)}
            layout |= {name: output.types[folded(name)] for name in layout if folded(name) in output.types}
            in_folders = [name for name in output.in_folders if name in layout and not find(name, readings[0].columns)]

            def batches() -> Generator[pa.Table, None, None]:
                for reading, state, scored in zip(
                    readings, states, self.score_all(output, readings, layout), strict=True
                ):
                    counts = Counts(empty_rows=reading.empty_rows)
                    with closing(scored):
                        for table, more in scored:
                            counts.add(more)
                            self.on_rows(output, more.rows)
                            yield table.drop_columns(in_folders)
                    if state_of(reading.file) != state:
                        raise Error(f"{reading.file.name} changed while it was being read. Run the job again.")
                    self._check_unscored(reading.file, counts)
                    total.add(counts)
                if not total.rows:
                    others = " Nor has any other input." * (len(readings) > 1)
                    raise Error(f"{output.inputs[0].name} has no rows to score.{others}")

            def record() -> dict[str, Any]:
                inputs = [origin_of(file) | state for file, state in zip(output.inputs, states, strict=True)]
                types = {"types_read": found, "types_written": layout}
                return {**self.record(), "inputs": inputs, **types, **(total.as_json() if total.rows else {})}

            with closing(batches()) as stream:
                write_batches(con, stream, {**layout, **self.scorer.types}, partial, extension_of(output.path), record)
            self.workers.check()
        return total

    def score_all(self, output: Output, readings: list[Reading], layout: Layout) -> Iterator[Scored]:
        """Each input's scored batches. A cluster puts its own way here."""
        return (self.score(Piece(reading.file, layout), reading) for reading in readings)

    def score(self, piece: Piece, reading: Reading | None = None) -> Scored:
        """Batches are searched on other threads, while this one reads the next and its caller writes the last."""
        with self.cursor() as con:
            reading = reading or self._read(con, [piece.file])[0]
            if piece.rows is not None:
                within = f" WHERE file_row_number >= {piece.rows.start} AND file_row_number < {piece.rows.stop}"
                reading = replace(reading, condition=within)
            tables = self._tables(con, piece, select_one(reading, self.scorer.wanted, piece.layout))
            yield from ahead(lambda table: self._searching.submit(self._score, piece.file, table), tables, 3)

    def _tables(self, con: duckdb.DuckDBPyConnection, piece: Piece, select: str) -> Iterator[pa.Table]:
        with file_errors(piece.file):
            for batch in con.sql(select).to_arrow_reader(self.scorer.batch_rows(len(piece.layout))):
                self.workers.check()
                yield pa.Table.from_batches([batch])

    def _score(self, file: File, table: pa.Table) -> tuple[pa.Table, Counts]:
        try:
            return self.scorer.score(table, self.workers)
        except Interrupted:
            raise
        except Error as error:
            raise Error(f"{file.name}: {error}") from error

    def _read(self, con: duckdb.DuckDBPyConnection, files: Iterable[File]) -> list[Reading]:
        """Each file must have the features itself: beside others, it would get NULLs for those that it lacks."""

        def until_stopped() -> Iterator[File]:
            for file in files:
                self.workers.check()
                yield file

        others = "verbatim" if self.scorer.for_csv else "carried"
        readings = read_together(con, until_stopped(), self.scorer.settings.reading, self.scorer.wanted, others)
        for reading in readings:
            self.scorer.check_columns(reading.file.name, [*reading.columns, *partition_columns(reading.file, None)])
        return readings

    def _layout(self, con: duckdb.DuckDBPyConnection, readings: list[Reading]) -> Layout:
        layout = layout_of(readings, self.scorer.wanted)
        if None in layout.values():
            united = con.sql(unite(readings, self.scorer.wanted))
            layout = dict(zip(layout, map(str, united.types), strict=True))
        # A VARIANT would not come back from Arrow as it went in.
        return {name: "JSON" if type_ == "VARIANT" else type_ for name, type_ in layout.items()}

    def _check_unscored(self, file: File, counts: Counts) -> None:
        most = self.scorer.settings.max_unscored
        if counts.unscored > most * counts.rows:
            raise Error(
                f"{file.name}: {counts.unscored:,} of {counts.rows:,} rows have a missing number and got no "
                f"prediction, which is more than --max-unscored {most:g} allows. Mend the input, raise that flag, or "
                "fit the model with --missing impute."
            )
