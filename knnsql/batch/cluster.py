"""The job on Dask. Workers run the same executor, on whole files or on row groups of large ones."""

import logging
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain, islice, pairwise
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from knnsql import __version__
from knnsql.batch.counts import Counts
from knnsql.batch.executor import Chunk, Executor, Plan, Scored
from knnsql.batch.outputs import Output
from knnsql.errors import Error, require
from knnsql.notices import Notices
from knnsql.parallel import Workers
from knnsql.store.files import objects
from knnsql.store.files.outputs import local_file, partial_beside
from knnsql.store.files.reading import TypedFile, file_errors
from knnsql.store.files.union import Schema

distributed = require("distributed", "cluster")

CHUNK_ROWS = 1_000_000
CONNECT_SECONDS, WORKER_SECONDS = 5, 60


class _JobPlugin(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Dask sends this to each worker once, also to one that joins later. Its executor keeps the index between tasks.

    `marker` is a file beside the outputs, which a worker must see to be sure that it writes to the same storage.
    """

    def __init__(self, plan: Plan, marker: str) -> None:
        self.plan, self.marker = distributed.protocol.pickle.dumps(plan), marker
        self.executor: Executor | None = None
        self.problem = ""

    def setup(self, worker: Any) -> None:
        logging.getLogger("knnsql").addHandler(logging.NullHandler())  # The job logs the warnings that tasks return.
        try:
            self.executor = Executor(pickle.loads(self.plan), Workers(worker.state.nthreads), Notices())
        except (ImportError, AttributeError) as error:
            self.problem = f"cannot load the model: {error}. Install the same packages on every machine"

    def teardown(self, worker: Any) -> None:
        if self.executor:
            self.executor.stop()
            self.executor.close()


def _with_version_check(call: Callable[[], Any]) -> Callable[[], Any]:
    """A closure is sent as code, so it also runs on a worker whose version of knnsql could not unpickle `call`."""
    payload, version = pickle.dumps(call), __version__

    def checked() -> Any:
        from knnsql import __version__ as installed  # Here, or the job's version would be sent with the code.

        if installed != version:
            cause = f"The worker {distributed.get_worker().address} has knnsql {installed}, but this job has {version}"
            raise Error(f"{cause}. Install the same version on every machine.")
        return pickle.loads(payload)()

    return checked


def _on_worker(plugin_name: str, function: Any, output: Output, *arguments: Any) -> tuple[Any, list[str]]:
    """The result of a task, and the worker's warnings so far."""
    worker = distributed.get_worker()
    plugin = worker.plugins[plugin_name]
    if plugin.problem:
        raise Error(f"The worker {worker.address} {plugin.problem}.")
    paths = {file.path: file.path for file in output.inputs} | {plugin.marker: f"the folder of {output.name}"}
    for unseen in (name for path, name in paths.items() if not objects.exists(path)):
        raise Error(f"The worker {worker.address} cannot see {unseen}. Every machine must share it, at the same path.")
    with plugin.executor.notices.collecting() as notices:
        return function(plugin.executor, output, *arguments), notices.messages


def _score_chunk(executor: Executor, output: Output, chunk: Chunk) -> tuple[str | None, list[Counts]]:
    """Leave the scored batches in a hidden file beside the output. Each attempt at a task has a file of its own."""
    path = partial_beside(output.path)
    counts: list[Counts] = []
    written = local_file(path, output.name, executor.workers.check)
    with written as local, closing(executor.score(chunk)) as scored, ExitStack() as stack:
        for table, more in scored:
            if not counts:
                writer = stack.enter_context(
                    pa.ipc.new_stream(stack.enter_context(pa.OSFile(local, "wb")), table.schema)
                )
            writer.write_batch(table.combine_chunks().to_batches()[0])
            counts.append(more)
    return path if counts else None, counts


class ClusterExecutor(Executor):
    """With as many outputs as threads, each is a task. With fewer, workers score chunks, which are joined here."""

    def __init__(self, plan: Plan, workers: Workers, notices: Notices, client: Any, outputs: int) -> None:
        super().__init__(plan, workers, notices)
        self.client, self.plugin_name = client, f"knnsql-{os.urandom(8).hex()}"
        threads = sum(client.nthreads().values())
        self.concurrency = 2 * threads
        self.is_lost = False
        self.in_chunks = outputs < threads

    def make(self, output: Output) -> Counts:
        return super().make(output) if self.in_chunks else self._run_task(output, Executor.make)

    def widen(self, output: Output) -> None:
        self._run_task(output, Executor.widen)

    def score_all(self, output: Output, files: list[TypedFile], schema: Schema) -> Iterator[Scored]:
        """A worker sees one file at a time, so a file that needs the others to be read is scored here."""
        chunks = [[] if typed.needs_others else _chunks(typed, schema) for typed in files]
        score_chunk = partial(self._run_task, output, _score_chunk)
        with (
            ThreadPoolExecutor(self.concurrency, thread_name_prefix="knnsql-task") as waiting,
            closing(waiting.map(score_chunk, chain(*chunks), buffersize=self.concurrency)) as done,  # type: ignore[type-var]
        ):
            for typed, own in zip(files, chunks, strict=True):
                if typed.needs_others:
                    yield self.score(Chunk(typed.file, schema), typed)
                else:
                    yield _collected(islice(done, len(own)))

    def _run_task[Result](self, output: Output, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function on a worker. The wait can be stopped, and ends if the cluster has long had no worker."""
        call = _with_version_check(partial(_on_worker, self.plugin_name, function, output, *arguments))
        with self._cluster_errors(output):
            future = self.client.submit(call, key=f"knnsql-{os.urandom(8).hex()}")
        looked = time.monotonic()
        try:
            while True:
                with self._cluster_errors(output):
                    with suppress(TimeoutError):
                        result, warnings = future.result(timeout=0.5)
                        for message in warnings:
                            self.notices.add(message)
                        return result
                    if time.monotonic() > looked + WORKER_SECONDS:
                        self.client.wait_for_workers(1, timeout=WORKER_SECONDS)
                        looked = time.monotonic()
        finally:
            future.release()

    @contextmanager
    def _cluster_errors(self, output: Output) -> Iterator[None]:
        """Once the scheduler or the last worker has gone, every task that is left fails at once."""
        self.workers.check()
        lost = Error(f"The cluster was lost before {output.name} was made. Start it again, and rerun the job.")
        if self.is_lost or self.client.status != "running":
            raise lost
        try:
            yield
        except distributed.KilledWorker:
            raise Error(f"Every worker that tried to make {output.name} died. Give them more memory.") from None
        except (CancelledError, OSError, distributed.client.ClosedClientError) as error:
            self.is_lost = True
            raise lost from error


def _chunks(typed: TypedFile, schema: Schema) -> list[Chunk]:
    if typed.file.format != "parquet":
        return [Chunk(typed.file, schema)]
    with file_errors(typed.file), objects.open_binary(typed.file.path) as stream:
        metadata = pq.read_metadata(stream)
    ends, rows = [0], 0
    for i in range(metadata.num_row_groups):
        rows += metadata.row_group(i).num_rows
        if rows - ends[-1] >= CHUNK_ROWS or i + 1 == metadata.num_row_groups:
            ends.append(rows)
    return [Chunk(typed.file, schema, range(start, stop)) for start, stop in pairwise(ends)]


def _collected(results: Iterator[tuple[str | None, list[Counts]]]) -> Scored:
    for path, counts in results:
        if path is not None:
            with objects.open_binary(path) as file:
                yield from zip(
                    (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file)), counts, strict=True
                )
            objects.remove(path)


@contextmanager
def cluster_executor(
    address: str, plan: Plan, workers: Workers, notices: Notices, outputs: list[Output]
) -> Iterator[Executor]:
    """An executor on the scheduler at `address`, or on a cluster of local processes that lasts for the block."""
    with ExitStack() as stack:
        if address == "local":
            with _sigint_blocked():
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
        executor = stack.enter_context(closing(ClusterExecutor(plan, workers, notices, client, len(outputs))))
        stack.callback(_unregister, client, executor.plugin_name)
        marker = partial_beside(outputs[0].path)
        with local_file(marker, outputs[0].name) as local:
            Path(local).parent.mkdir(parents=True, exist_ok=True)
            Path(local).touch()
        stack.callback(_remove_marker, marker)
        client.register_plugin(_JobPlugin(plan, marker), name=executor.plugin_name)
        yield executor


def _remove_marker(marker: str) -> None:
    with suppress(Error, FileNotFoundError):
        objects.remove(marker)


def _unregister(client: Any, plugin_name: str) -> None:
    """Free the workers' copies of the model. A cluster that has gone needs no tidying."""
    with suppress(Exception):
        if client.status == "running":
            client.unregister_worker_plugin(plugin_name)


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """A terminal signals every process of a job. Those that start in the block leave it to this one to stop them."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            # The resource tracker would warn of the semaphores that an interrupted job leaves. Starting it unblocks
            # SIGINT, so it goes first.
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
