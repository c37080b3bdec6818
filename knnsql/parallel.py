"""One thread pool for the whole process, shared by every search and build."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

# Handing work to another thread costs tens of microseconds, so a smaller piece is not worth it.
SMALLEST_PIECE_SECONDS = 1.5e-4
BETWEEN_BATCHES_SECONDS = 2e-3
# A thread that has no core looks this often whether one has come free.
NAP_SECONDS = 0.02
_CORES = max(2, os.process_cpu_count() or 1)


class Interrupted(Exception):
    """The caller asked the work to stop. It is no `Error`, so code that handles bad input lets it through."""


class _Pool:
    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.executor = ThreadPoolExecutor(max(32, _CORES), thread_name_prefix="knnsql")
        self.busy: set[object] = set()  # the ids of threads, and a token for each that was asked to help
        self.callers: dict[int, float] = {}  # when each thread last finished work of its own

    def submit(self, work: Callable[[], object], times: int) -> list[Future[object]]:
        futures = []
        with contextlib.suppress(RuntimeError):  # the pool has ended with the main thread, or cannot start a thread
            for _ in range(times):
                futures.append(self.executor.submit(work))
        return futures

    def note_caller(self) -> None:
        if (me := threading.get_ident()) not in self.busy:
            self.callers = self.callers if len(self.callers) < 4 * _CORES else {}
            self.callers[me] = time.monotonic()


_pool = _Pool()


@dataclass(frozen=True)
class Workers:
    """How many threads a job may keep busy, and the flag that stops it."""

    threads: int = 1
    stop: threading.Event = field(default_factory=threading.Event)
    # When each thread last left `together`, or infinity while it is there.
    _last_seen: dict[int, float] = field(default_factory=dict, init=False, compare=False, repr=False)

    def check(self) -> None:
        if self.stop.is_set():
            raise Interrupted("The statement was interrupted.")

    def idle(self) -> int:
        """Threads that could help the calling one. DuckDB's own count as busy between their batches too."""
        since = time.monotonic() - BETWEEN_BATCHES_SECONDS
        recent = [thread for thread, when in _pool.callers.copy().items() if when > since]
        return min(self.threads, _CORES) - len(_pool.busy.union(recent, [threading.get_ident()]))

    def _wait_for_core(self, me: int) -> None:
        """With more threads than cores, some would always wait for the GIL, and each release would wake one.

        Only this job's threads count, so that some of them always run.
        """
        self._last_seen.pop(me, None)
        while (
            sum(when > time.monotonic() - BETWEEN_BATCHES_SECONDS for when in self._last_seen.copy().values()) >= _CORES
        ):
            self.check()
            time.sleep(NAP_SECONDS)
        self._last_seen[me] = math.inf

    def spans(self, count: int, seconds_each: float, most: int = 1 << 62) -> list[slice]:
        """range(count) in even pieces of at most `most`: one for each free thread, if there is that much work."""
        pieces = max(1, min(self.idle() + 1, count, int(count * seconds_each / SMALLEST_PIECE_SECONDS)))
        pieces *= -(-count // (most * pieces))
        return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]

    def together(self, work: Callable[[bool], bool], seconds: float) -> int:
        """Run `seconds` of native work that threads divide among themselves. Returns how many were asked to.

        Free threads run `work(False)`, which may find nothing left. The caller runs `work(True)` until that says that
        all is done, so it does not sleep on a future: waking it would take as long as a small batch does.
        """
        self.check()
        me, busy = threading.get_ident(), _pool.busy
        if self.threads > _CORES:
            self._wait_for_core(me)
        helpers = [object() for _ in range(min(self.idle(), int(seconds / SMALLEST_PIECE_SECONDS) - 1))]
        added = helpers if me in busy else [me, *helpers]
        busy.update(added)
        try:
            if helpers:
                _pool.submit(functools.partial(work, False), len(helpers))
            while not work(True):
                time.sleep(1e-4)
        finally:
            busy.difference_update(added)
            self._last_seen[me] = time.monotonic()
            _pool.note_caller()
        return 1 + len(helpers)

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The function's results in order. The caller works too, so a full pool never blocks it."""
        results: list[Any] = [None] * len(items)
        waiting = list(range(len(items)))[::-1]
        assisting: list[None] = []  # an item for each pool thread that is at work here
        failures: list[BaseException] = []

        def work() -> None:
            me, busy = threading.get_ident(), _pool.busy
            nested = me in busy
            busy.add(me)
            try:
                while True:
                    self.check()
                    try:
                        i = waiting.pop()
                    except IndexError:
                        return
                    results[i] = function(items[i])
            finally:
                waiting.clear()
                if not nested:
                    busy.discard(me)

        def assist() -> None:
            assisting.append(None)
            try:
                work()
            except BaseException as failure:
                failures.append(failure)
            finally:
                assisting.pop()

        futures = _pool.submit(assist, min(self.idle(), len(items) - 1)) if len(items) > 1 else []
        try:
            work()
        finally:
            _pool.note_caller()
            for future in futures:
                if not future.cancel():
                    future.result()
            while assisting:  # A submit that cannot start a thread returns no future, but leaves its task queued.
                time.sleep(1e-3)
        if failures:
            raise failures[0]
        return results
