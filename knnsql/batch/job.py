"""A scoring job from start to end: what to make, what to keep from an earlier run, and what to report."""

import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql import api
from knnsql.batch.counts import Counts
from knnsql.batch.engine import Engine
from knnsql.batch.folder import mention_leftovers, to_retype
from knnsql.batch.inputs import Inputs
from knnsql.batch.locks import claimed
from knnsql.batch.outputs import (
    Output,
    changed_inputs,
    is_folder,
    origin_of,
    place,
    refuse_other_origin,
    refuse_overlap,
    state_of,
)
from knnsql.batch.progress import Bar, Progress
from knnsql.batch.scorer import Scorer
from knnsql.batch.settings import Settings
from knnsql.batch.sinks import record_in
from knnsql.errors import Error, listed
from knnsql.parallel import Interrupted, Workers
from knnsql.store.files import ReadOptions
from knnsql.store.files.overwrite_guard import spare_views
from knnsql.store.outputs import atomic_write

_FAILURES_SHOWN = 10


def score(
    con: DuckDBPyConnection,
    inputs: Any,
    output: str | os.PathLike[str],
    *,
    model: str | None = None,
    k: int | None = None,
    proba: bool = False,
    neighbors: bool = False,
    prefix: str = "",
    new_only: bool = False,
    max_unscored: float = 0.5,
    summary: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    reading: ReadOptions | None = None,
) -> dict[str, Any]:
    """Write the rows of `inputs`, with a model's predictions, to a file or a folder, and return the job's summary.

    `inputs` is a file, glob or folder, a list of those, or one table's name or data frame.
    """
    settings = Settings(k, proba, neighbors, prefix, max_unscored, reading or api.session_of(con).reading)
    summary = None if summary is None else os.fspath(summary)
    return Job(inputs, os.fspath(output), settings, model, new_only, summary, cluster).run(con)


@dataclass
class Job:
    """`also_read` are files, besides the inputs and the database, that no output may replace."""

    inputs: Any
    output: str
    settings: Settings
    model: str | None = None
    new_only: bool = False
    summary: str | None = None
    cluster: str | None = None
    also_read: Sequence[str] = ()
    _engine: Engine | None = field(default=None, init=False)

    def stop(self) -> None:
        """Make `run` end soon, from another thread."""
        if self._engine:
            self._engine.stop()

    def run(
        self, con: DuckDBPyConnection, release: Callable[[], None] = lambda: None, progress: Progress | None = None
    ) -> dict[str, Any]:
        """`release` is called as soon as the job has no more need of the database."""
        self.output = os.path.expanduser(self.output)
        began, output = time.monotonic(), self.output
        inputs = Inputs(con, self.inputs)
        outputs = place(inputs.files, output)
        databases = [path for (path,) in con.sql("SELECT path FROM duckdb_databases() WHERE path <> ''").fetchall()]
        written = [each.name for each in outputs] + ([self.summary] if self.summary else [])
        refuse_overlap(written, [*inputs.names, *databases, *self.also_read])
        # In a folder, only a file that the job itself wrote is ever replaced.
        for name in written[len(outputs) if is_folder(output) else 0 :]:
            spare_views(con, name)
        if self.summary and not self.summary.lower().endswith(".json"):
            raise Error(f"--summary is {self.summary}, but a summary is JSON. Give it a name that ends in .json.")
        [(threads, zone)] = con.sql("SELECT current_setting('threads'), current_setting('TimeZone')").fetchall()
        scorer = Scorer(con, api.snapshot(con, self.model), self.settings, outputs[0].path.lower().endswith(".csv"))

        with claimed(output, outputs):
            outputs = inputs.saved(outputs)
            release()
            with self._start(scorer, Workers(threads), zone, outputs) as self._engine:
                results = self._make_all(self._engine, outputs, progress)
                if is_folder(output):
                    results = self._in_one_type(self._engine, outputs, results)
                    mention_leftovers(output, outputs)
                report = {**self._engine.record(), **_totals(results), "outputs": results}
            report["seconds"] = round(time.monotonic() - began, 3)
            if self.summary:
                with atomic_write(self.summary) as partial, open(partial, "w", encoding="utf-8") as file:
                    file.write(json.dumps(report, indent=2) + "\n")
        failures = [result["error"] for result in results if result["status"] == "failed"]
        if failures:
            raise Error(_failed(failures, len(results)) if is_folder(output) else failures[0])
        return report

    def _start(
        self, scorer: Scorer, workers: Workers, zone: str, outputs: list[Output]
    ) -> AbstractContextManager[Engine]:
        if self.cluster is None:
            return closing(Engine(scorer, workers, zone))
        from knnsql.batch.cluster import engine_on

        return engine_on(self.cluster, scorer, workers, zone, len(outputs))

    def _in_one_type(
        self, engine: Engine, outputs: list[Output], results: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Write again the outputs whose types are narrower than another's. A reader goes by the first file's."""
        by_name = {result["output"]: result for result in results}
        with engine.cursor() as con:
            again = to_retype(con, [output for output in outputs if by_name[output.name]["status"] != "failed"])
        if kept := [output.name for output in again if self.new_only and by_name[output.name]["status"] == "skipped"]:
            logging.getLogger("knnsql").warning(
                "%s: the column types differ from the newer outputs'. Run once without --new-only.", listed(kept, 3)
            )
        rewritten = self._make_all(engine, [output for output in again if output.name not in kept], None)
        return list((by_name | {result["output"]: result for result in rewritten}).values())

    def _make_all(self, engine: Engine, outputs: list[Output], progress: Progress | None) -> list[dict[str, Any]]:
        bar = Bar(outputs, progress)
        engine.on_rows = bar.advance

        def settle(output: Output) -> dict[str, Any]:
            result: dict[str, Any] = {"output": output.name, "inputs": [file.name for file in output.inputs]}
            try:
                if not output.types and self._can_stay(engine, output):
                    result["status"] = "skipped"
                    if self.new_only:
                        _mention_changes(output)
                else:
                    result |= {"status": "written", **engine.make(output).as_json()}
            except Error as error:
                if engine.workers.stop.is_set():
                    raise Interrupted("The job was stopped.") from error
                is_stale = is_folder(self.output) and record_in(output.path) and output.name not in str(error)
                stale = f" {output.name} still holds an earlier run's rows." if is_stale else ""
                result |= {"status": "failed", "error": f"{error}{stale}"}
            bar.advance(output, bar.left[output.name])
            return result

        # This thread only waits, so Ctrl-C reaches it at once.
        with ThreadPoolExecutor(engine.width, thread_name_prefix="knnsql-output") as pool:
            try:
                return [_awaited(future) for future in [pool.submit(settle, output) for output in outputs]]
            except BaseException:
                engine.stop()
                pool.shutdown(wait=False, cancel_futures=True)
                raise

    def _can_stay(self, engine: Engine, output: Output) -> bool:
        """Whether an earlier run has made this output from the same input, options and examples."""
        if not os.path.exists(output.path):
            return False
        if not is_folder(self.output):
            return self.new_only
        earlier, [file] = record_in(output.path), output.inputs
        if earlier == {} and not self.new_only:
            raise Error(f"{output.name} was not written by knnsql score, and is left as it is. Move it away first.")
        if not earlier:
            return self.new_only
        state = state_of(file)
        refuse_other_origin(output, earlier["inputs"][0], origin_of(file) | state)
        then, now = earlier | earlier["inputs"][0], engine.describe() | state
        # A registered metric can change through anything that it calls or reads.
        is_same = engine.scorer.model.metric is None and all(then.get(key) == value for key, value in now.items())
        return self.new_only or is_same


def _mention_changes(output: Output) -> None:
    """Warn when an output that is kept may lack rows. Only Parquet records its inputs."""
    recorded = (record_in(output.path) or {}).get("inputs")
    if recorded and (changed := changed_inputs(output, recorded)):
        logging.getLogger("knnsql").warning(
            "%s changed after %s was written, and --new-only keeps the old rows. Remove that output, or run without "
            "the flag.",
            listed(changed),
            output.name,
        )


def _awaited(future: Future[dict[str, Any]]) -> dict[str, Any]:
    """In short waits: once Polars is imported, Ctrl-C no longer ends an endless one."""
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


def _totals(results: list[dict[str, Any]]) -> dict[str, Any]:
    """The counts of this run: the outputs by status, and the rows of those that it wrote."""
    total = Counts()
    for result in results:
        if result["status"] == "written":
            total.add(Counts(**{name: result[name] for name in vars(total)}))
    statuses = [result["status"] for result in results]
    return {**total.as_json(), **{status: statuses.count(status) for status in ("written", "skipped", "failed")}}


def _failed(failures: list[str], count: int) -> str:
    for failure in failures[_FAILURES_SHOWN:]:
        logging.getLogger("knnsql").warning("%s", failure)
    shown = " ".join(f"({i}) {failure}" for i, failure in enumerate(failures[:_FAILURES_SHOWN], 1))
    rest = f" The other {len(failures) - _FAILURES_SHOWN:,} are in the log." * (len(failures) > _FAILURES_SHOWN)
    good = "; the others have their outputs" * (len(failures) < count)
    return f"{len(failures):,} of {count:,} inputs could not be scored{good}. {shown}{rest}"
