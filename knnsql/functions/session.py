"""What knnsql keeps for a database and for each connection to it.

Each connection has a side cursor, on which Python reads committed rows and stores models.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import duckdb
from duckdb import DuckDBPyConnection

from knnsql.errors import Error, unknown
from knnsql.functions.handles import new_handle
from knnsql.model.appended import Appended
from knnsql.model.model import Model
from knnsql.names import find, folded
from knnsql.notices import Notices
from knnsql.options import METRICS
from knnsql.search.space import MetricFunction
from knnsql.store.files import ReadOptions
from knnsql.store.quoting import Sql, joined, sql

# Settings of a connection that can change what a view holds, and that the side cursor therefore copies.
SHARED_SETTINGS = ("TimeZone", "Calendar", "integer_division", "ieee_floating_point_ops", "file_search_path")
_NO_VARIABLES = t"""CREATE TEMP MACRO getvariable(name) AS
    error('A view of examples cannot use getvariable, as a model belongs to every connection. Write the value in.')"""
SETTINGS_SQL = joined(t"current_setting({name})" for name in SHARED_SETTINGS)
CLOCK = Sql("knn__clock.main.knn__tick()")

type Version = Model | Appended


class Stamp(NamedTuple):
    """A base table's last fingerprint. It need not be hashed again while `read_only` or `writes` is unchanged."""

    fingerprint: str
    read_only: int | None  # the id of its file's attachment, if that is read-only
    writes: int | None  # the value of `Database.writes` before the table was hashed


class Database:
    """What the connections to one database share: registered metrics, and the latest version of each model."""

    def __init__(self) -> None:
        self.metrics: dict[str, MetricFunction] = {}
        self.models: dict[tuple[str, str], Version] = {}
        self.stamps: dict[tuple[str, str], Stamp] = {}
        self.loading: defaultdict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)
        self.writing = threading.Lock()
        # A program that makes every write itself may set this. It counts the writes, and is None during one.
        self.writes: Callable[[], int | None] = lambda: None
        self.ticks, self.ticking = 0, threading.Lock()

    def metric(self, name: str, is_registered: bool = False) -> MetricFunction | None:
        """The function of a registered metric, or None for a built-in one."""
        if (found := find(name, self.metrics)) is not None:
            return self.metrics[found]
        if is_registered or name not in METRICS:
            error = unknown("metric", name, [*(one for one in METRICS if one != name), *self.metrics])
            raise Error(f"{error} A metric of your own needs knnsql.register_metric or --metrics, in each process.")
        return None

    def keep(self, database: str, name: str, model: Version | None) -> None:
        key = (database, folded(name))
        self.stamps.pop(key, None)
        self.models.pop(key, None)
        if model:
            self.models[key] = model

    # DuckDB does not tell a function whether a transaction is open. So the side cursor advances a clock in a hidden
    # database, and the caller reads it: a transaction that BEGIN opened earlier still sees an old time.

    @staticmethod
    def start_clock(side: DuckDBPyConnection) -> None:
        # This makes BEGIN take its snapshot of every database at once. A locked configuration refuses it.
        with contextlib.suppress(duckdb.InvalidInputException):
            side.execute("SET immediate_transaction_mode = true")
        side.execute(sql(t"CREATE MACRO {CLOCK} AS 0"))

    def tick(self, side: DuckDBPyConnection) -> int:
        with self.ticking:
            side.execute(sql(t"CREATE OR REPLACE MACRO {CLOCK} AS {self.ticks + 1}"))
            self.ticks += 1
            return self.ticks


class Session:
    """One connection's state. A UDF of that connection owns it, so closing the connection frees it."""

    def __init__(self, side: DuckDBPyConnection, database: Database) -> None:
        self.side, self.database = side, database
        self.handle = new_handle(self)
        self.reading = ReadOptions()
        self.preferred: str | None = None  # the model for calls that name none, in place of the stored default
        self.progress: Callable[[float], None] = lambda share: None  # told how much of a long fit is done
        self.notices: Notices | None = None  # for all its statements, where they are the parts of one job
        self.file_views: list[str] = []  # each SELECT holds the temporary copies that its view reads
        self.lock = threading.RLock()
        self.stop = threading.Event()
        self.registered_in: int | None = None  # the transaction that was open then, which may be older than the clock
        self.statement: Any = None  # the latest that called a knn function
        self.given_types: dict[tuple[object, ...], str] = {}  # of recent calls: a wide row's type is slow to parse
        [values] = side.execute(sql(t"{_NO_VARIABLES}; SELECT {SETTINGS_SQL}")).fetchall()
        self.settings = dict(zip(SHARED_SETTINGS, values, strict=True))

    def adopt(self, values: Sequence[object]) -> None:
        """Give the side cursor the connection's SHARED_SETTINGS."""
        for name, value in zip(SHARED_SETTINGS, values, strict=True):
            # Only what differs is set, since a locked configuration refuses even the value that it has.
            if value != self.settings[name]:
                with self.lock:
                    self.side.execute(sql(t"SET SESSION {name:id} = {value}"))
                    self.settings[name] = value

    def interrupt(self) -> None:
        stop, self.stop = self.stop, threading.Event()
        stop.set()
        self.side.interrupt()

    def release(self) -> None:
        """Let go of the versions of models that the last statement used."""
        if self.statement:
            self.statement.release()

    __del__ = release
