"""What knnsql keeps for a database and for each connection to it.

A UDF may not query the connection that called it, so each connection has a side cursor, which sees committed rows.
"""

import secrets
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql.errors import Error, unknown
from knnsql.model.definition import Definition
from knnsql.model.model import Model
from knnsql.options import METRICS
from knnsql.names import find, folded
from knnsql.parallel import Workers
from knnsql.search.space import Metric
from knnsql.store import sources
from knnsql.store.catalog import Catalog
from knnsql.store.files import ReadOptions
from knnsql.store.loading import Loader
from knnsql.store.quoting import literal
from knnsql.store.transactions import transaction

# Settings of a connection that can change what a view holds, and that the side cursor therefore copies.
SHARED_SETTINGS = ("TimeZone", "Calendar", "integer_division", "ieee_floating_point_ops", "file_search_path")
_NO_VARIABLES = """CREATE TEMP MACRO getvariable(name) AS
    error('A view of examples cannot use getvariable, as a model belongs to every connection. Write the value in.')"""

# SQL knows sessions and pins by these numbers. They are random, so that one client cannot guess another's.
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _numbered(thing: object) -> int:
    number = secrets.randbits(60)
    _known[number] = thing
    return number


def known(number: int) -> Any:
    try:
        return _known[number]
    except KeyError:
        raise Error("This statement outlived its connection or transaction. Run it again.") from None


class Database:
    """What the connections to one database share: registered metrics, and the latest version of each model."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}
        self.models: dict[tuple[str, str], Model] = {}
        self.frozen: dict[tuple[str, str], int] = {}  # for models on a read-only table, its database's oid
        self.loading: defaultdict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)
        self.writing = threading.Lock()

    def metric(self, name: str) -> Metric | None:
        """The function of a registered metric, or None for a built-in one."""
        if name in METRICS:
            return None
        if (found := find(name, self.metrics)) is None:
            error = unknown("metric", name, [*METRICS, *self.metrics])
            raise Error(f"{error} A metric of your own needs knnsql.register_metric or --metrics, in each process.")
        return self.metrics[found]

    def keep(self, database: str, name: str, model: Model | None) -> None:
        key = (database, folded(name))
        self.frozen.pop(key, None)
        self.models.pop(key, None)
        if model:
            self.models[key] = model


class Pin:
    """One model as one transaction sees it. Binding needs only its types; the examples are read when first used."""

    def __init__(self, session: "Session", catalog: Catalog, name: str | None) -> None:
        self._session, self.catalog = weakref.ref(session), catalog
        self.loader = Loader(session.side, catalog.definition(name))
        self.orders: dict[str, list[int]] = {}  # how calls with these argument names map to the features
        self.threads = 1
        self._model: Model | None = None
        self.number = _numbered(self)

    @property
    def session(self) -> "Session":
        session = self._session()
        assert session
        return session

    @property
    def definition(self) -> Definition:
        return self.loader.definition

    def workers(self) -> Workers:
        return Workers(self.threads, self.session.stop)

    @property
    def model(self) -> Model:
        if self._model is None:
            with self.session.lock:
                if self._model is None:
                    self.threads = self.session.workers().threads
                    self._model = self._current()
        return self._model

    def _current(self) -> Model:
        side, shared = self.session.side, self.session.database
        database, name = self.catalog.database, self.definition.name
        key, metric = (database, folded(name)), shared.metric(self.definition.options.metric)

        def kept() -> Model | None:
            model = shared.models.get(key)
            if not model or (model.definition, model.metric) != (self.definition, metric):
                return None
            if not set(model.encoding.zones) <= {None, self.session.settings.get("TimeZone")}:
                return None
            if key in shared.frozen and shared.frozen[key] == self._read_only_oid(is_table=True):
                return model
            return model if model.fingerprint == self.loader.fingerprint(model.table_size, self.threads) else None

        seen = shared.models.get(key)
        if model := kept():
            return model
        with shared.loading[key], transaction(side):
            # Another connection may have loaded it while this one waited, or have fitted it anew.
            if shared.models.get(key) is not seen and (model := kept()):
                return model
            del seen
            shared.keep(database, name, None)
            loader = Loader(side, Catalog(side, database).definition(name))
            if (loader.definition.features, loader.types) != (self.definition.features, self.loader.types):
                raise Error(f"Model {name!r} or its columns changed as this statement began. Run it again.")
            model = loader.load(shared.metric(loader.definition.options.metric), self.workers())
            shared.keep(database, name, model)
            if (oid := self._read_only_oid(is_table=False)) is not None:
                shared.frozen[key] = oid
            return model

    def _read_only_oid(self, is_table: bool) -> int | None:
        """Nothing can change a base table in a read-only file, so it needs no fingerprint while that stays attached."""
        side, table = self.session.side, self.definition.table
        rows = side.execute(
            "SELECT database_oid FROM duckdb_databases() "
            f"WHERE readonly AND type = 'duckdb' AND lower(database_name) = lower({literal(table.catalog)})"
        ).fetchall()
        return rows[0][0] if rows and (is_table or sources.is_base_table(side, table)) else None


class Session:
    """One connection's state. A UDF of that connection owns it, so closing the connection frees it."""

    def __init__(self, side: DuckDBPyConnection, database: Database) -> None:
        self.side, self.database = side, database
        self.number = _numbered(self)
        self.reading = ReadOptions()
        self.preferred: str | None = None  # the model for calls that name none, in place of the stored default
        self.lock = threading.RLock()
        self.stop = threading.Event()
        self._transaction: int | None = None
        self._pins: dict[tuple[str, str | None], Pin] = {}
        self._unpinned: list[Pin] = []  # held only so that a statement under way can still find them
        self._catalogs: dict[str, Catalog] = {}
        self.given_types: dict[tuple[object, ...], str] = {}  # of recent calls: a wide row's type is slow to parse
        self.settings: dict[str, object] = {}

    def adopt(self, values: Sequence[object]) -> None:
        """Give the side cursor the connection's SHARED_SETTINGS."""
        settings = dict(zip(SHARED_SETTINGS, values, strict=True))
        with self.lock:
            if settings != self.settings:
                # Only what differs is set, since a locked configuration refuses even the value that it has.
                [own] = self.side.execute("SELECT " + ", ".join(f"current_setting('{n}')" for n in settings)).fetchall()
                pairs = zip(settings.items(), own, strict=True)
                changes = [f"SET SESSION {n} = {literal(v)}" for (n, v), held in pairs if v != held]
                for statement in changes + [_NO_VARIABLES] * (not self.settings):
                    self.side.execute(statement)
                self.settings = settings

    def workers(self) -> Workers:
        """As many threads as DuckDB has, stopped by the next interrupt."""
        with self.lock:
            return Workers(self.side.execute("SELECT current_setting('threads')").fetchall()[0][0], self.stop)

    def interrupt(self) -> None:
        stop, self.stop = self.stop, threading.Event()
        stop.set()
        self.side.interrupt()

    def pin(self, transaction_id: int, database: str, name: str | None) -> Pin:
        name = name or self.preferred
        with self.lock:
            if transaction_id != self._transaction:
                self.release()
                self._transaction = transaction_id
            if (database, name) not in self._pins:
                if database not in self._catalogs:
                    self._catalogs[database] = Catalog(self.side, database)
                catalog = self._catalogs[database]
                own_name = catalog.row(name).name
                if (database, own_name) not in self._pins:
                    self._pins[database, own_name] = Pin(self, catalog, own_name)
                self._pins[database, name] = self._pins[database, own_name]
            return self._pins[database, name]

    def release(self) -> None:
        """Let go of the versions that the last transaction used."""
        self._pins, self._unpinned, self._catalogs = {}, [], {}

    def unpin(self, changed: str | None) -> None:
        """A transaction sees its own fit, use or drop of a model. A statement under way keeps its pins."""
        self._unpinned += self._pins.values()
        kept = [(key, pin) for key, pin in self._pins.items() if key[1]]
        self._pins = {key: pin for key, pin in kept if changed and folded(pin.definition.name) != folded(changed)}
        self._catalogs = {}
