"""The job on Dask. Workers run the same engine, on whole files or on row groups of large ones."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain, islice, pairwise
from multiprocessing import resource_tracker
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from knnsql import __version__
from knnsql.batch.counts import Counts
from knnsql.batch.engine import Engine, Piece, Scored
from knnsql.batch.outputs import Output
from knnsql.batch.prefetch import ahead
from knnsql.batch.scorer import Scorer
from knnsql.errors import Error, require
from knnsql.parallel import Workers
from knnsql.store.files.reading import Reading, file_errors
from knnsql.store.files.union import Layout
from knnsql.store.outputs import partial_beside, writing

distributed = require("distributed", "cluster")

PIECE_ROWS = 1_000_000
CONNECT_SECONDS, WORKER_SECONDS = 5, 60


class _Snapshot(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Dask gives this to each worker once, also to one that joins later. Its engine keeps the index between tasks."""

    def __init__(self, scorer: Scorer, zone: str) -> None:
        self.scorer, self.zone, self.version = scorer, zone, __version__

    def setup(self, worker: Any) -> None:
        if self.version != __version__:
            raise Error(f"A worker has knnsql {__version__}, but this job has {self.version}. Install the same on all.")
        self.engine = Engine(self.scorer, Workers(worker.state.nthreads), self.zone)

    def teardown(self, worker: Any) -> None:
        self.engine.stop()
        self.engine.close()


def _engine(job: str, inputs: list[str]) -> Engine:
    for path in inputs:
        if not os.path.exists(path):
            raise Error(f"A worker cannot see {path}. Inputs and outputs must have the same path on every machine.")
    engine: Engine = distributed.get_worker().plugins[job].engine
    return engine


def _make(job: str, output: Output) -> Counts:
    return _engine(job, [file.path for file in output.inputs]).make(output)


def _score_piece(job: str, output: Output, piece: Piece) -> tuple[str | None, list[Counts]]:
    """Leave the scored batches in a hidden file beside the output. Each attempt at a task has a file of its own."""
    path = partial_beside(output.path)
    counts: list[Counts] = []
    with writing(output.name), closing(_engine(job, [piece.file.path]).score(piece)) as scored, ExitStack() as stack:
        for table, more in scored:
            if not counts:
                writer = stack.enter_context(
                    pa.ipc.new_stream(stack.enter_context(pa.OSFile(path, "wb")), table.schema)
                )
            writer.write_batch(table.combine_chunks().to_batches()[0])
            counts.append(more)
    return path if counts else None, counts


class ClusterEngine(Engine):
    """With as many outputs as threads, each is a task. With fewer, workers score pieces, which are joined here."""

    def __init__(self, scorer: Scorer, workers: Workers, zone: str, client: Any, outputs: int) -> None:
        super().__init__(scorer, workers, zone)
        self.client, self.job = client, f"knnsql-{os.urandom(8).hex()}"
        threads = sum(client.nthreads().values())
        self.width = 2 * threads
        self.is_lost = False
        self.in_pieces = outputs < threads

    def make(self, output: Output) -> Counts:
        if self.in_pieces:
            return super().make(output)
        counts: Counts = _Task(self, output, _make).result()
        return counts

    def score_all(self, output: Output, readings: list[Reading], layout: Layout) -> Iterator[Scored]:
        """A worker sees one file at a time, so a file that needs the others to be read is scored here."""
        pieces = [[] if reading.helped else _pieces(reading, layout) for reading in readings]
        with closing(ahead(lambda piece: _Task(self, output, _score_piece, piece), chain(*pieces), self.width)) as done:
            for reading, own in zip(readings, pieces, strict=True):
                if reading.helped:
                    yield self.score(Piece(reading.file, layout), reading)
                else:
                    yield _collected(islice(done, len(own)))


class _Task:
    """A Dask future whose wait can be stopped, and whose failures are told in knnsql's words."""

    def __init__(self, engine: ClusterEngine, output: Output, function: Any, *arguments: Any) -> None:
        self.engine, self.output = engine, output
        with self._minding_cluster():
            call = partial(function, engine.job, output, *arguments)
            self.future = engine.client.submit(call, key=f"knnsql-{os.urandom(8).hex()}")

    def cancel(self) -> None:
        self.future.release()

    def result(self) -> Any:
        looked = time.monotonic()
        while True:
            with self._minding_cluster():
                with suppress(TimeoutError):
                    return self.future.result(timeout=0.5)
                if time.monotonic() > looked + WORKER_SECONDS:
                    self.engine.client.wait_for_workers(1, timeout=WORKER_SECONDS)
                    looked = time.monotonic()

    @contextmanager
    def _minding_cluster(self) -> Iterator[None]:
        """Once the scheduler or the last worker has gone, every task that is left fails at once."""
        self.engine.workers.check()
        lost = Error(f"The cluster was lost before {self.output.name} was made. Start it again, and rerun the job.")
        if self.engine.is_lost or self.engine.client.status != "running":
            raise lost
        try:
            yield
        except distributed.KilledWorker:
            raise Error(f"Every worker that tried to make {self.output.name} died. Give them more memory.") from None
        except (CancelledError, OSError, distributed.client.ClosedClientError) as error:
            self.engine.is_lost = True
            raise lost from error


def _pieces(reading: Reading, layout: Layout) -> list[Piece]:
    if reading.file.format != "parquet":
        return [Piece(reading.file, layout)]
    with file_errors(reading.file):
        metadata = pq.read_metadata(reading.file.path)
    ends, rows = [0], 0
    for i in range(metadata.num_row_groups):
        rows += metadata.row_group(i).num_rows
        if rows - ends[-1] >= PIECE_ROWS or i + 1 == metadata.num_row_groups:
            ends.append(rows)
    return [Piece(reading.file, layout, range(start, stop)) for start, stop in pairwise(ends)]


def _collected(results: Iterator[tuple[str | None, list[Counts]]]) -> Scored:
    for path, counts in results:
        if path is not None:
            if not os.path.exists(path):
                raise Error(f"A worker wrote {path}, which is not here. The output must be on storage that all share.")
            with pa.OSFile(path) as file:
                yield from zip(
                    (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file)), counts, strict=True
                )
            os.remove(path)


@contextmanager
def engine_on(address: str, scorer: Scorer, workers: Workers, zone: str, outputs: int) -> Iterator[Engine]:
    """An engine on the scheduler at `address`, or on a cluster of local processes that lasts for the block."""
    with ExitStack() as stack:
        if address == "local":
            with _sheltered_from_ctrl_c():
                address = stack.enter_context(_local_cluster(workers.threads)).scheduler_address
        try:
            client = stack.enter_context(distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise Error(
                f"No Dask scheduler answers at {address} ({error}). Check the address, which looks like "
                "tcp://HOST:8786, or give --cluster local."
            ) from error
        if not client.nthreads():
            logging.getLogger("knnsql").info("Waiting up to %d seconds for a worker.", WORKER_SECONDS)
            try:
                client.wait_for_workers(1, timeout=WORKER_SECONDS)
            except TimeoutError:
                raise Error(f"The scheduler at {address} has no workers. Start one with dask worker.") from None
        engine = stack.enter_context(closing(ClusterEngine(scorer, workers, zone, client, outputs)))
        stack.callback(_withdraw, client, engine.job)
        try:
            client.register_plugin(_Snapshot(scorer, zone), name=engine.job)
        except ImportError as error:
            raise Error(f"The workers cannot load the model: {error}. Install the same packages on them.") from error
        yield engine


def _withdraw(client: Any, job: str) -> None:
    """Free the workers' copies of the model. A cluster that has gone needs no tidying."""
    with suppress(Exception):
        if client.status == "running":
            client.unregister_worker_plugin(job)


@contextmanager
def _sheltered_from_ctrl_c() -> Iterator[None]:
    """A terminal signals every process of a job. Those that start in the block leave it to this one to stop them."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            # The tracker frees the semaphores of a job that ends in haste, and need not say so. Starting it unblocks
            # the signal, so it goes first.
            sys.warnoptions.append("ignore:resource_tracker")
            stack.callback(sys.warnoptions.pop)
            resource_tracker.ensure_running()
            stack.callback(
                signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            )
        yield


def _local_cluster(processes: int) -> Any:
    # Without a host, Dask would open a socket towards a public address to learn its own.
    return distributed.LocalCluster(
        host="127.0.0.1",
        n_workers=processes,
        threads_per_worker=1,
        memory_limit=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
