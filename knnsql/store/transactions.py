"""All or nothing, on a cursor that must stay usable."""

import contextlib
from collections.abc import Iterator

import duckdb
from duckdb import DuckDBPyConnection


@contextlib.contextmanager
def transaction(con: DuckDBPyConnection, end: str = "COMMIT") -> Iterator[None]:
    try:
        con.execute("BEGIN")
        yield
        con.execute(end)
    except BaseException:
        _roll_back(con)
        raise


def _roll_back(con: DuckDBPyConnection) -> None:
    """Even under a stream of interrupts, or the cursor would stay in an aborted transaction for good."""
    while True:
        with contextlib.suppress(duckdb.InterruptException):
            with contextlib.suppress(duckdb.TransactionException):  # there was none
                con.execute("ROLLBACK")
            return
