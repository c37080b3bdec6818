"""A scoring job from start to end: what to make, what to keep from an earlier run, and what to report."""

import json
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql import api
from knnsql.batch.counts import Counts
from knnsql.batch.executor import Executor, Plan
from knnsql.batch.folder import to_retype, warn_of_orphans
from knnsql.batch.inputs import Inputs
from knnsql.batch.locks import lock_output
from knnsql.batch.outputs import Output, check_targets, is_folder, plan_outputs
from knnsql.batch.progress import Progress, RowProgress
from knnsql.batch.records import record_in
from knnsql.batch.reruns import Reruns, warn_of_outdated
from knnsql.batch.scorer import Scorer
from knnsql.batch.settings import Settings
from knnsql.errors import Error, listed
from knnsql.evaluation.drift import DriftCounts
from knnsql.notices import Notices, warn
from knnsql.parallel import Interrupted, Workers
from knnsql.store.files import ReadOptions
from knnsql.store.files.outputs import atomic_write
from knnsql.store.files.overwrite_guard import protect_views
lazy from knnsql.batch.cluster import cluster_executor

_FAILURES_SHOWN = 10


def score(
    con: DuckDBPyConnection,
    inputs: Any,
    output: str | os.PathLike[str],
    *,
    model: str | None = None,
    k: int | str | None = None,
    proba: bool = False,
    neighbors: bool = False,
    coverage: float | None = None,
    prefix: str = "",
    new_only: bool = False,
    rescore: bool = False,
    max_unscored: float = 0.5,
    summary: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    reading: ReadOptions | Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """Write the rows of `inputs`, with a model's predictions, to a file or a folder, and return the job's summary.

    `inputs` is a file, glob or folder, a list of those, or one table's name, SELECT or data frame.
    """
    options = api.session_of(con).reading if reading is None else ReadOptions.of(reading)
    settings = Settings(k, proba, neighbors, prefix, max_unscored, options, coverage)
    summary = None if summary is None else os.fspath(summary)
    return ScoringJob(inputs, os.fspath(output), settings, model, new_only, summary, cluster, rescore=rescore).run(con)


@dataclass
class ScoringJob:
    """`also_read` are files, besides the inputs and the database, that no output may replace."""

    inputs: Any
    output: str
    settings: Settings
    model: str | None = None
    new_only: bool = False
    summary: str | None = None
    cluster: str | None = None
    also_read: Sequence[str] = ()
    rescore: bool = False
    _executor: Executor | None = field(default=None, init=False)
    _notices: Notices = field(default_factory=Notices, init=False)

    def stop(self) -> None:
        """Make `run` end soon, from another thread."""
        if self._executor:
            self._executor.stop()

    def run(
        self, con: DuckDBPyConnection, release: Callable[[], None] = lambda: None, progress: Progress | None = None
    ) -> dict[str, Any]:
        """`release` is called as soon as the job has no more need of the database."""
        with self._notices.collecting():
            return self._run(con, release, progress)

    def _run(self, con: DuckDBPyConnection, release: Callable[[], None], progress: Progress | None) -> dict[str, Any]:
        if self.rescore and self.new_only:
            raise Error("--rescore replaces earlier scores, and --new-only keeps them all. Give only one of the two.")
        self.output = os.path.expanduser(self.output)
        began, output = time.monotonic(), self.output
        inputs = Inputs(con, self.inputs)
        outputs = plan_outputs(inputs.files, output)
        databases = [path for (path,) in con.sql("SELECT path FROM duckdb_databases() WHERE path <> ''").fetchall()]
        written = [each.name for each in outputs] + ([self.summary] if self.summary else [])
        check_targets(written, [*inputs.names, *databases, *self.also_read])
        # In a folder, only a file that the job itself wrote is ever replaced.
        protect_views(con, written[len(outputs) if is_folder(output) else 0 :])
        if self.summary and not self.summary.lower().endswith(".json"):
            raise Error(f"--summary is {self.summary}, but a summary is JSON. Give it a name that ends in .json.")
        [(threads, zone)] = con.sql("SELECT current_setting('threads'), current_setting('TimeZone')").fetchall()
        scorer = Scorer(con, api.snapshot(con, self.model), self.settings, outputs[0].path.lower().endswith(".csv"))

        with lock_output(output, outputs):
            outputs = inputs.materialize(outputs)
            release()
            plan = Plan(scorer, zone, tuple(file for each in outputs for file in each.inputs), is_folder(output))
            with self._start(plan, Workers(threads), outputs) as self._executor:
                results, total = self._make_all(self._executor, outputs, progress)
                if is_folder(output):
                    results = self._unify_types(self._executor, outputs, results)
                    warn_of_orphans(output, outputs)
                warn_of_outdated(results)
                total.warnings.warn()
                drift = scorer.drift(total.drift, self._executor.workers)
                _warn_of_drift(drift, scorer.model.definition.name)
                report = {**self._executor.record(), **total.as_json(), "drift": drift}
                report |= {**_statuses(results), "outputs": results}
            seconds = round(time.monotonic() - began, 3)
            report |= {"unread_files": len(inputs.unread), "warnings": self._notices.messages, "seconds": seconds}
            if self.summary:
                with atomic_write(self.summary) as partial, open(partial, "w", encoding="utf-8") as file:
                    file.write(json.dumps(report, indent=2) + "\n")
        failures = [result["error"] for result in results if result["status"] == "failed"]
        if failures:
            raise Error(_failed(failures, len(results)) if is_folder(output) else failures[0])
        return report

    def _start(self, plan: Plan, workers: Workers, outputs: list[Output]) -> AbstractContextManager[Executor]:
        if self.cluster is None:
            return closing(Executor(plan, workers, self._notices))
        return cluster_executor(self.cluster, plan, workers, self._notices, outputs)

    def _unify_types(
        self, executor: Executor, outputs: list[Output], results: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Write again the outputs whose types are narrower than another's. Readers use the first file's types."""
        by_name = {result["output"]: result for result in results}
        with executor.cursor() as con:
            again = to_retype(con, [output for output in outputs if by_name[output.name]["status"] != "failed"])
        if kept := [output.name for output in again if self.new_only and by_name[output.name]["status"] == "skipped"]:
            warn(f"{listed(kept, 3)}: the column types differ from the newer outputs'. Run once without --new-only.")

        def widen(output: Output) -> None:
            try:
                executor.widen(output)
            except Error as error:
                by_name[output.name] |= self._failure(executor, output, error)

        self._for_each(executor, widen, [output for output in again if output.name not in kept])
        return results

    def _make_all(
        self, executor: Executor, outputs: list[Output], progress: Progress | None
    ) -> tuple[list[dict[str, Any]], Counts]:
        """What became of each output, and the counts of those that were written."""
        has_metric = executor.scorer.model.function is not None
        reruns = Reruns(executor.describe(), is_folder(self.output), self.new_only, self.rescore, has_metric)
        self._for_each(executor, reruns.check_columns, outputs)
        bar = RowProgress(outputs, progress)
        executor.on_rows = bar.advance
        total, lock = Counts(), threading.Lock()

        def process(output: Output) -> tuple[dict[str, Any], Counts]:
            counts = Counts()
            try:
                if not (result := reruns.kept(output)):
                    counts = executor.make(output)
                    result = {"status": "written", **counts.as_json()}
            except Error as error:
                result = self._failure(executor, output, error)
            bar.advance(output, bar.left[output.name])
            with lock:  # These counts are too many to keep for each output.
                total.drift += counts.drift
            counts = replace(counts, drift=DriftCounts())
            return {"output": output.name, "inputs": [file.name for file in output.inputs], **result}, counts

        done = self._for_each(executor, process, outputs)
        for _, counts in done:
            total.add(counts)
        return [result for result, _ in done], total

    def _failure(self, executor: Executor, output: Output, error: Error) -> dict[str, Any]:
        if executor.workers.stop.is_set():
            raise Interrupted("The job was stopped.") from error
        stale = ""
        with suppress(Error):  # The bucket may be out of reach.
            if is_folder(self.output) and output.name not in str(error) and record_in(output.path):
                stale = f" {output.name} still holds an earlier run's rows."
        return {"status": "failed", "error": f"{error}{stale}"}

    def _for_each[Result](
        self, executor: Executor, work: Callable[[Output], Result], outputs: list[Output]
    ) -> list[Result]:
        # This thread only waits, so Ctrl-C reaches it at once.
        with ThreadPoolExecutor(executor.concurrency, thread_name_prefix="knnsql-output") as pool:
            try:
                futures = [pool.submit(self._notices.during, work, output) for output in outputs]
                return [_awaited(future) for future in futures]
            except BaseException:
                executor.stop()
                pool.shutdown(wait=False, cancel_futures=True)
                raise


def _awaited[Result](future: Future[Result]) -> Result:
    """In short waits: once Polars is imported, Ctrl-C no longer ends an endless one."""
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


def _warn_of_drift(drift: list[dict[str, Any]], model: str) -> None:
    if drifted := [row["feature"] for row in drift if row["drifted"]]:
        warn(
            f"The rows have drifted from the examples of model {model!r}, in {listed(drifted)}. The summary and "
            "knnsql drift have the figures. Check the inputs, or add recent examples."
        )


def _statuses(results: list[dict[str, Any]]) -> dict[str, int]:
    statuses = [result["status"] for result in results]
    counts = {status: statuses.count(status) for status in ("written", "skipped", "failed")}
    return counts | {"outdated": sum(result.get("outdated", False) for result in results)}


def _failed(failures: list[str], count: int) -> str:
    for failure in failures[_FAILURES_SHOWN:]:
        warn(failure)
    shown = " ".join(f"({i}) {failure}" for i, failure in enumerate(failures[:_FAILURES_SHOWN], 1))
    rest = f" The other {len(failures) - _FAILURES_SHOWN:,} are in the log." if failures[_FAILURES_SHOWN:] else ""
    good = "; the others have their outputs" if len(failures) < count else ""
    return f"{len(failures):,} of {count:,} inputs could not be scored{good}. {shown}{rest}"
