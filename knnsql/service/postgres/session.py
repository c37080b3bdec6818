"""A client that has signed in: the messages of its simple and extended queries."""

import re
from functools import partial
from itertools import groupby
from typing import Any

from pygwire import messages as pg

from knnsql.service.pool import CursorPool
from knnsql.service.postgres import commands, errors, parameters, rows, types
from knnsql.service.postgres.commands import Command
from knnsql.service.postgres.errors import Fatal, SqlError
from knnsql.service.postgres.portals import Portal, Prepared
from knnsql.service.postgres.settings import Settings
from knnsql.service.postgres.state import State
from knnsql.service.postgres.wire import Wire
from knnsql.store import statements

# About what Python needs to hold a parameter's type, and its value apart from the content.
_TYPE_BYTES, _VALUE_BYTES = 40, 300


class Session:
    def __init__(self, wire: Wire, pool: CursorPool, settings: Settings, is_jdbc: bool) -> None:
        self._wire, self._state = wire, State(wire, pool, settings)
        self._transaction, self._held = self._state.transaction, self._state.held
        self._decoded = parameters.from_jdbc if is_jdbc else parameters.decoded
        self._is_busy = False

    def serve(self) -> None:
        """Until the client leaves."""
        self._wire.while_waiting = self._held.release_stopped
        try:
            self._ready()
            while not isinstance(message := self._wire.receive(), pg.Terminate):
                self._answer(message)
        finally:
            self._state.fail()

    def cancel(self) -> None:
        """Stop the running statement, if there is one. Another thread calls this."""
        self._wire.is_cancelled = self._is_busy

    def _answer(self, message: Any) -> None:
        """After an error in an extended query, every message is skipped until Sync."""
        try:
            self._wire.is_cancelled, self._is_busy = False, True
            self._dispatch(message)
        except Fatal, OSError:
            raise
        except Exception as error:
            self._state.fail()
            self._wire.send(errors.response(error))
            if not isinstance(message, pg.Query):
                self._wire.flush()
                while not isinstance(message, pg.Sync):
                    message = self._wire.receive()
            self._ready()
        finally:
            self._is_busy = self._wire.is_cancelled = False

    def _dispatch(self, message: Any) -> None:
        match message:
            case pg.Query(text):
                self._query(text)
                self._ready()
            case pg.Parse(name, text, oids):
                self._parse(name, text, oids)
            case pg.Bind():
                self._bind(message)
            case pg.Describe("S", name):
                self._describe_statement(self._held.statement(name))
            case pg.Describe(_, name) if isinstance(ahead := self._wire.peek(), pg.Execute) and ahead.portal == name:
                # Running it finds the columns of any statement, and saves binding it twice.
                self._execute(self._held.portal(name), self._wire.receive().max_rows, describes=True)
            case pg.Describe(_, name):
                self._described(self._held.portal(name)).describe()
            case pg.Execute(name, most):
                self._execute(self._held.portal(name), most, describes=False)
            case pg.Close(kind, name):
                (self._held.close_statements if kind == "S" else self._held.close_portals)(name)
                self._wire.send(pg.CloseComplete())
            case pg.Flush():
                self._wire.flush()
            case pg.Sync():
                self._ready()
            case _:
                raise Fatal("0A000", f"This server does not take a {type(message).__name__} message.")

    def _ready(self) -> None:
        if not self._transaction.is_block:
            self._state.end(commit=True)
        self._wire.send(pg.ReadyForQuery(status=self._transaction.status))
        self._wire.flush()

    def _query(self, text: str) -> None:
        """Statements between two commands are one request, so that they share their temporary objects."""
        if not (parts := commands.split(commands.unguarded(text))):
            self._wire.send(pg.EmptyQueryResponse())
        for is_sql, group in groupby(map(self._state.read, parts), lambda source: isinstance(source, str)):
            if is_sql:
                script = ";\n".join(statements.bare(str(one)) + "\n" for one in group)
                self._transaction.check()
                self._begin_if_needed(script, is_alone=len(parts) == 1)
                self._state.new_portal(Prepared(script)).run_script()
            else:
                for command in group:
                    self._execute(self._state.new_portal(Prepared(command)), 0, describes=_is(command, "fetch"))

    def _begin_if_needed(self, text: str, is_alone: bool) -> None:
        """A lone statement commits by itself, unless it is a write whose rows might then fail to be sent."""
        if not is_alone or ("returning" in text.lower() and "returning" in statements.words(text)):
            self._transaction.begin()

    def _parse(self, name: str, text: str, oids: list[int]) -> None:
        if not name:
            self._held.close_statements(name)
        if len(parts := commands.split(text)) > 1:
            raise SqlError("42601", "A prepared statement must be a single statement. Send them one by one.")
        words = statements.words(text)
        numbers = [int(word[1:]) for word in words if re.fullmatch(r"\$[0-9]{1,4}", word)]
        oids = oids + [0] * (max(numbers, default=0) - len(oids))
        prepared = Prepared(self._state.read(parts[0]) if parts else "", oids, len(text) + _TYPE_BYTES * len(oids))
        prepared.show = parts[0] if words[:1] == ["show"] else ""
        self._held.add_statement(name, prepared)
        self._wire.send(pg.ParseComplete())

    def _bind(self, message: pg.Bind) -> None:
        prepared, given = self._held.statement(message.statement), message.param_values
        formats = rows.formats_of(message.param_formats, len(given))
        if len(given) < len(prepared.oids):
            raise SqlError("08P01", f"The statement has {len(prepared.oids)} parameters, but {len(given)} were bound.")
        if prepared.show:
            prepared.source = commands.read(prepared.show, self._state.settings)
        oids = [*prepared.oids, *[0] * (len(given) - len(prepared.oids))]
        values = [partial(self._decoded, *one) for one in zip(given, oids, formats, strict=True)]
        portal = self._state.new_portal(prepared, values, message.result_formats)
        portal.size = prepared.size + sum(len(value or b"") + _VALUE_BYTES for value in given)
        self._held.add_portal(message.portal, portal)
        self._wire.send(pg.BindComplete())

    def _describe_statement(self, prepared: Prepared) -> None:
        """DuckDB does not tell a parameter's type, so one that the client left open is text."""
        self._wire.send(pg.ParameterDescription(type_oids=[oid or types.TEXT.oid for oid in prepared.oids]))
        portal = self._state.new_portal(prepared, [partial(parameters.sample, oid) for oid in prepared.oids])
        self._described(portal).describe(has_values=False)

    def _described(self, portal: Portal) -> Portal:
        """The portal whose columns this one gives."""
        source = portal.prepared.source
        if not (isinstance(source, Command) and source.verb == "fetch"):
            return portal
        cursor = self._held.portal(source.name)
        if cursor.columns is None:
            cursor.formats = portal.formats
        elif any(cursor.formats) != any(portal.formats):
            raise errors.unsupported("A cursor's rows are all text or all binary. Fetch as you did the first time.")
        return cursor

    def _execute(self, portal: Portal, most: int, describes: bool) -> None:
        source = portal.prepared.source
        if not _is(source, "commit", "rollback"):
            self._transaction.check()
        match source:
            case Command("fetch"):
                self._held.check_room_to_run(cursor := self._described(portal))
                cursor.run(describes, source.rows, is_fetch=True)
            case Command() | "":
                if describes:
                    self._wire.send(pg.NoData())
                tag = self._state.obey(source, portal) if isinstance(source, Command) else ""
                self._wire.send(pg.CommandComplete(tag=tag) if tag else pg.EmptyQueryResponse())
            case _:
                self._begin_if_needed(source, is_alone=isinstance(self._wire.peek(), pg.Sync))
                self._held.check_room_to_run(portal)
                portal.run(describes, max(most, 0))


def _is(source: Command | str, *verbs: str) -> bool:
    return isinstance(source, Command) and source.verb in verbs
