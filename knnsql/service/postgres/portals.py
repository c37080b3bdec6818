"""Prepared statements, and the portals that run them: DuckDB's statements as a stream of PostgreSQL's messages."""

import inspect
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyRelation, Statement
from pygwire.messages import CommandComplete, NoData, PortalSuspended

from knnsql.service import execution
from knnsql.service.calls import Call
from knnsql.service.pool import CursorPool
from knnsql.service.postgres import errors, rows, types
from knnsql.service.postgres.commands import Command
from knnsql.service.postgres.errors import SqlError
from knnsql.service.postgres.rows import Column
from knnsql.service.postgres.transaction import Transaction
from knnsql.service.postgres.wire import Wire
from knnsql.store import statements

_COUNTING = {"INSERT": "INSERT 0", "UPDATE": "UPDATE", "DELETE": "DELETE", "MERGE_INTO": "MERGE", "COPY": "COPY"}
_OBJECTS = {"table", "view", "index", "schema", "sequence", "type", "macro", "function"}

# It is decoded only when it is needed, since a value can take far more memory than its bytes.
type Parameter = Callable[[], Any]


@dataclass
class Prepared:
    source: Command | str  # the text may hold several statements, or none
    oids: Sequence[int] = ()  # of the parameters; 0 for a type that the client left open
    size: int = 0  # in bytes
    columns: list[Column] | None = None  # as the client was last told; empty if it was told of no rows
    show: str = ""  # the text of a SHOW, which each Bind reads again for the setting's present value


@dataclass
class Portal:
    """A statement with its parameters. It is also the `Channel` of its call."""

    pool: CursorPool
    wire: Wire
    transaction: Transaction
    prepared: Prepared
    values: Sequence[Parameter] = ()
    formats: Sequence[int] = ()
    size: int = 0  # in bytes
    columns: list[Column] | None = None  # once it has begun to run
    _items: Generator[pa.Array | None] | None = None
    _tag: str = ""
    _unsent: list[pa.Array] = field(default_factory=list)
    _call: Call | None = None
    _is_suspended: bool = False
    _failure: Exception | None = None  # why it was stopped while it was suspended

    @property
    def is_running(self) -> bool:
        return self._items is not None and inspect.getgeneratorstate(self._items) == inspect.GEN_SUSPENDED

    def describe(self, has_values: bool = True) -> None:
        """Tell the client the columns, without running anything."""
        columns, text = self.columns, self.prepared.source
        if columns is None and isinstance(text, str) and text:
            # Binding may fail for lack of the parameters' values, and that must not abort the client's transaction.
            is_complete = has_values or not self.prepared.oids
            with self.pool.call(self.wire, text, self.transaction.id if is_complete else b"", quiet=True) as call:
                script = execution.parse(call, text)
                describe = partial(rows.columns_of, codes=self.formats)
                columns = execution.unrun(call, script, self._values_of(script[0]), is_complete, describe)
        self.prepared.columns = columns or []
        self.wire.send(rows.description(columns) if columns else NoData())

    def run(self, describes: bool, most: int = 0, is_fetch: bool = False) -> None:
        """Send up to `most` more rows, or with 0 all of them."""
        if self._failure:
            raise self._failure
        self._is_suspended = False
        if self._items is None:
            self.prepared.columns = None if describes else self.prepared.columns
            self._items = self._results()
            next(self._items)
        if describes:
            self.prepared.columns = self.columns
            self.wire.send(rows.description(self.columns) if self.columns else NoData())
        sent = self._send_rows(most)
        self._is_suspended = True
        if is_fetch:
            self.wire.send(CommandComplete(tag=f"FETCH {sent}"))
        elif most and sent == most:
            self.wire.send(PortalSuspended())
        else:
            self.close()
            self.wire.send(CommandComplete(tag=self._tag.format(sent)))

    def run_script(self) -> None:
        """Answer each statement in turn, as a simple query does."""
        self._items = self._results()
        with closing(self._items):
            for _ in self._items:
                if self.columns:
                    self.wire.send(rows.description(self.columns))
                sent = self._send_rows(0)
                self.wire.send(CommandComplete(tag=self._tag.format(sent)))

    def close(self) -> None:
        if self._items is not None:
            self._items.close()

    def release_if_stopped(self) -> None:
        """Give back the cursor of a suspended portal that has passed a limit. Its next run tells the client why."""
        if self._call and self._call.stopped:
            self._failure, self._unsent = self._call.stopped, []
            self.close()

    def peer(self) -> str:
        return self.wire.peer()

    def is_active(self) -> bool:
        return self.wire.is_active()

    def cancel(self) -> None:
        """A suspended portal is no reason to hang up: the client may be idle, or busy with another statement."""
        if not self._is_suspended:
            self.wire.cancel()

    def _send_rows(self, most: int) -> int:
        sent = 0
        while not most or sent < most:
            messages = self._unsent.pop() if self._unsent else next(self._items or iter(()), None)
            if messages is None:
                break
            part = messages[: most - sent] if most else messages
            self._unsent += [messages[len(part) :]] if len(part) < len(messages) else []
            self.wire.write(rows.bytes_of(part))
            sent += len(part)
        return sent

    def _results(self) -> Generator[pa.Array | None]:
        """For each statement: None once `columns` is set, its encoded rows, and None again unless it is the last."""
        text = str(self.prepared.source)
        with self.pool.call(self, text, self.transaction.id) as call:
            script = execution.parse(call, text)
            if self.transaction.is_read_only and not all(map(statements.only_reads, script)):
                raise SqlError("25006", "This transaction is read-only. Begin one that is not.")
            self._call = call
            try:
                for statement in script:
                    yield from self._result(call, statement)
                    if statement is not script[-1]:
                        yield None
            finally:
                self._call = None
                self.wire.hold(*map(errors.notice, call.notices.messages))

    def _result(self, call: Call, statement: Statement) -> Generator[pa.Array | None]:
        if self.prepared.columns == [] and statements.gives_rows(statement):
            raise errors.unsupported(
                "This statement's columns are not known until it runs, so it was described as having none. "
                "Send it as a simple query, or without asking for its description first."
            )
        values, before, self.columns = self._values_of(statement), call.rows, None
        if statements.is_plain_query([statement]):
            batches = execution.stream(call, statement, values, self._encodable)
            next(batches)
        else:
            convert = self._encodable if statements.gives_rows(statement) else lambda relation: relation
            result = execution.execute(call, [statement], [values], convert)
            batches = (batch for batch in result.to_batches() if self.columns)
        self._tag = _tag(statement, call.rows - before)
        with closing(batches):
            yield None
            for batch in filter(len, batches):
                yield rows.encoded(batch, self.columns or [])

    def _values_of(self, statement: Statement) -> dict[str, Any] | None:
        given = {str(number): value for number, value in enumerate(self.values, 1)}
        if missing := sorted(statement.named_parameters - given.keys()):
            raise SqlError(
                "42P02", f"There is no value for the parameter ${missing[0]}. Bind one for $1, $2 and so on."
            )
        return {name: given[name]() for name in statement.named_parameters} or None

    def _encodable(self, relation: DuckDBPyRelation) -> DuckDBPyRelation:
        self.columns = rows.columns_of(relation, self.formats)
        if told := self.prepared.columns:
            # The client decodes by the types that it was told, so a NULL or a value that it takes for text is cast.
            if len(told) != len(self.columns) or not all(map(_fits, self.columns, told, strict=True)):
                raise errors.changed_result()
            self.columns = [now._replace(kind=old.kind) for now, old in zip(self.columns, told, strict=True)]
        return rows.encodable(relation, self.columns)


def _fits(now: Column, told: Column) -> bool:
    return now.kind.id == "null" or types.oid_of(told.kind) in (types.oid_of(now.kind), types.TEXT.oid)


def _tag(statement: Statement, changed: int) -> str:
    """What CommandComplete says, with {} for the number of rows that were sent."""
    if counting := _COUNTING.get(statement.type.name):
        return f"{counting} {changed}"
    if statements.gives_rows(statement):
        return "SELECT {}"
    verb, *rest = statements.words(statement.query)
    return " ".join([verb, *[word for word in rest[:5] if word in _OBJECTS][:1]]).upper()
