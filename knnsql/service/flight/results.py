"""Results that wait for the client to fetch their tickets."""

import secrets
import threading
import time

import pyarrow as pa

from knnsql.service.status import StatusError


class ResultStore:
    """Keeps each result until it is fetched or too old. Past `limit` bytes in all, the oldest are dropped."""

    def __init__(self, limit: int = 256 * 2**20, seconds: float = 60) -> None:
        self._limit, self._seconds, self._size = limit, seconds, 0
        self._results: dict[str, tuple[float, pa.Table]] = {}
        self._lock = threading.RLock()

    def put(self, result: pa.Table) -> str:
        result_id, now = secrets.token_hex(16), time.monotonic()
        with self._lock:
            self._size += result.nbytes
            while self._results:
                oldest, (since, _) = next(iter(self._results.items()))
                if since >= now - self._seconds and self._size <= self._limit:
                    break
                self.take(oldest)
            self._results[result_id] = now, result
        return result_id

    def take(self, result_id: str) -> pa.Table:
        with self._lock:
            if result_id not in self._results:
                advice = f"Fetch it once, within {self._seconds:g} seconds."
                raise StatusError("NOT_FOUND", f"The request ran, but its result is gone. {advice}")
            _, result = self._results.pop(result_id)
            self._size -= result.nbytes
            return result
