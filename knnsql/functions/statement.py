"""One statement that calls knn functions: its transaction, the models that it uses and the sources that it names."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from string.templatelib import Template
from typing import Any, Literal, NamedTuple

from knnsql.functions.binding import Binder, Bindings
from knnsql.functions.session import CLOCK, Session
from knnsql.model.definition import Table
from knnsql.notices import Notices
from knnsql.parallel import Workers
from knnsql.store import files, sources
from knnsql.store.catalog import Catalog
from knnsql.store.quoting import Sql, identifier, sql


class Context(NamedTuple):
    """What the caller's connection says of a statement, in the order of the macro knn__statement."""

    transaction_id: int
    query_id: int
    text: str | None  # None in the pass of con.sql() that only binds
    database: str
    schemas: list[str]
    threads: int
    has_clock: bool
    keeps_order: bool


@dataclass
class Transaction:
    id: int
    kind: Literal["automatic", "open", "unknown"] | None = None
    tick: int | None = None  # the clock as it sees it
    catalogs: dict[str, Catalog] = field(default_factory=dict)
    # Fit commits its copies at once, too late for the transaction that asked for them to see them.
    copies: set[Table] = field(default_factory=set)


class Statement(Bindings):
    def __init__(self, session: Session, context: Context) -> None:
        previous: Statement | None = session.statement
        # con.sql() binds a statement once before it runs it, and no warning should come twice.
        super().__init__(
            session.side,
            session.lock,
            session.notices or (previous.notices if previous and previous.only_binds else Notices()),
        )
        self._session, self.shared, self.context = weakref.ref(session), session.database, context
        is_same = previous and previous.transaction.id == context.transaction_id
        self.transaction: Transaction = (
            previous.transaction if previous and is_same else Transaction(context.transaction_id)
        )
        if previous and is_same and not (context.has_clock or previous.only_binds or self.only_binds):
            self.transaction.kind = "open"  # it has outlasted a statement
        self.database, self.workers = context.database, Workers(context.threads, session.stop)
        self.cache: dict[object, object] = {}  # its snapshots, and what else its calls share
        self.is_run_by_python = False  # which goes on to run other statements on its behalf, and then releases it

    @classmethod
    def begin(cls, session: Session, context: Context) -> Statement:
        previous: Statement | None = session.statement
        if not previous or previous.context != context or previous.only_binds and not previous.cache:
            session.statement = cls(session, context)
            if previous and not previous.is_run_by_python:
                previous.release()
        statement: Statement = session.statement
        return statement

    def release(self) -> None:
        self._callbacks, self.cache = [], {}

    @property
    def session(self) -> Session:
        session = self._session()
        assert session
        return session

    @property
    def only_binds(self) -> bool:
        """Whether this is the pass in which con.sql() binds a statement without running it."""
        return self.context.text is None

    def transaction_kind(self) -> Binder[str]:
        """Whether BEGIN has opened a transaction, or the statement has one of its own, or that cannot be told."""
        transaction = self.transaction
        if self.only_binds:
            return "automatic"
        if transaction.kind is None and transaction.id == self.session.registered_in:
            transaction.kind = "open"
        elif transaction.kind is None and not self.context.has_clock:
            transaction.kind = "unknown"
        elif transaction.kind is None:
            with self.lock:
                now = self.shared.tick(self.side)
            transaction.tick = seen = yield CLOCK
            transaction.kind = "open" if seen < now else "automatic"
        return transaction.kind

    def catalog(self) -> Catalog:
        """The models as they were when the transaction first used one, or last changed one."""
        with self.lock:
            if self.database not in self.transaction.catalogs:
                self.transaction.catalogs[self.database] = Catalog(self.side, self.database)
            return self.transaction.catalogs[self.database]

    def committed(self, expression: Sql | Template) -> Any:
        """An expression's value on the side cursor, which sees what is committed."""
        with self.lock:
            return sources.value_of(self.side, t"SELECT {expression}")

    @contextlib.contextmanager
    def registered(self, rows: object) -> Iterator[Sql]:
        """The name under which the side cursor can read a data frame or an Arrow table meanwhile."""
        with self.lock:
            self.side.register("knn__rows", rows)
            try:
                yield identifier("knn__rows")
            finally:
                self.side.unregister("knn__rows")

    def table_named(self, source: str) -> Table | None:
        with self.lock:
            return sources.find_table(self.side, source, self.database, self.context.schemas)

    def reading(self, given: object) -> files.ReadOptions:
        return self.session.reading if given is None else files.ReadOptions.of(given)  # type: ignore[arg-type]

    def source_sql(
        self, source: object, reading: object, wanted: Mapping[str, str], others: str | None = "unused"
    ) -> Sql:
        """What follows FROM. A name that is no committed table or file is left to the caller: it may be a CTE."""
        source, options = sources.check_text(source), self.reading(reading)
        parts = sources.name_parts(source)
        if len(parts) == 1 and not files.is_path(source) and not sources.is_query(source):
            return identifier(*parts)
        if table := self.table_named(source):
            return identifier(*table)
        if sources.is_query(source):
            return sources.query_sql(source)
        if not files.is_path(source):
            return identifier(*parts)
        with self.lock:
            select = files.select(self.side, source, options, wanted, others)
        self.cache[id(select)] = select  # Its temporary copies go when the statement is released.
        return sql(t"({select})")
