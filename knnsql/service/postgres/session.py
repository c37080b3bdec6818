"""A client that has signed in: its simple and extended queries, and the commands of its session."""

import re
from contextlib import suppress
from itertools import groupby, zip_longest
from typing import Any

from pygwire import messages as pg

from knnsql.service.calls import BUFFER_BYTES
from knnsql.service.pool import CursorPool
from knnsql.service.postgres import catalog, commands, errors, parameters, rows, types
from knnsql.service.postgres.commands import Command
from knnsql.service.postgres.errors import Fatal, SqlError
from knnsql.service.postgres.portals import Portal, Prepared
from knnsql.service.postgres.settings import Settings
from knnsql.service.postgres.transaction import Transaction
from knnsql.service.postgres.wire import Wire
from knnsql.service.status import StatusError
from knnsql.store import statements

# What one connection may hold: prepared statements and portals, and of those, portals that have begun to run.
MOST_HELD, MOST_RUNNING = 2_000, 16
# SQLAlchemy's last question as it connects, and the savepoint around psycopg's search for the type hstore.
_HANDSHAKE = ("show standard_conforming_strings", 'SAVEPOINT "_pg3_1"', 'RELEASE "_pg3_1"')


class Session:
    def __init__(self, wire: Wire, pool: CursorPool, settings: Settings) -> None:
        self._wire, self._pool, self._settings = wire, pool, settings
        self._transaction = Transaction(pool, wire)
        self._statements: dict[str, Prepared] = {}
        self._portals: dict[str, Portal] = {}
        self._is_busy = False
        self._handshake = 0  # the step of _HANDSHAKE that may come next

    def serve(self) -> None:
        """Until the client leaves."""
        try:
            self._ready()
            while not isinstance(message := self._wire.receive(), pg.Terminate):
                self._answer(message)
        finally:
            self._fail()

    def cancel(self) -> None:
        """Stop the running statement, if there is one. Another thread calls this."""
        self._wire.is_cancelled = self._is_busy

    def _answer(self, message: Any) -> None:
        """After an error, the rest of an extended query is skipped."""
        try:
            self._wire.is_cancelled, self._is_busy = False, True
            self._dispatch(message)
        except Fatal, OSError:
            raise
        except Exception as error:
            self._fail()
            self._wire.send(errors.response(error))
            self._wire.flush()
            while not isinstance(message, pg.Query | pg.Sync):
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
                self._describe_statement(_named(self._statements, name, "26000", "prepared statement"))
            case pg.Describe(_, name) if isinstance(ahead := self._wire.peek(), pg.Execute) and ahead.portal == name:
                # Running it finds the columns of any statement, and saves binding it twice.
                self._execute(self._portal(name), self._wire.receive().max_rows, describes=True)
            case pg.Describe(_, name):
                self._described(self._portal(name)).describe()
            case pg.Execute(name, most):
                self._execute(self._portal(name), most, describes=False)
            case pg.Close(kind, name):
                self._command(Command("deallocate" if kind == "S" else "close", name), all_if_unnamed=False)
                self._wire.send(pg.CloseComplete())
            case pg.Flush():
                self._wire.flush()
            case pg.Sync():
                self._ready()
            case _:
                raise Fatal("0A000", f"This server does not take a {type(message).__name__} message.")

    def _ready(self) -> None:
        if not self._transaction.is_block:
            self._end(commit=True)
        self._wire.send(pg.ReadyForQuery(status=self._transaction.status))
        self._wire.flush()

    def _read(self, text: str) -> Command | str:
        if self._is_handshake(text):
            return Command(text.split()[0].lower())
        source = commands.read(text, self._settings)
        return catalog.rewritten(source) if isinstance(source, str) else source

    def _is_handshake(self, text: str) -> bool:
        """Whether this is the savepoint that SQLAlchemy sets as it connects, or its release. Neither has any effect."""
        step = self._handshake
        if step and text == _HANDSHAKE[step]:
            self._handshake = (step + 1) % len(_HANDSHAKE)
            return True
        if step < 2:
            self._handshake = int(text == _HANDSHAKE[0])
        return False

    def _query(self, text: str) -> None:
        """Statements between two commands are one request, so that they share their temporary objects."""
        if not (parts := commands.split(commands.unguarded(text))):
            self._wire.send(pg.EmptyQueryResponse())
        for is_sql, group in groupby(map(self._read, parts), lambda source: isinstance(source, str)):
            for source in [";\n".join(statements.bare(str(one)) + "\n" for one in group)] if is_sql else group:
                portal = self._new_portal(Prepared(source))
                if isinstance(source, Command):
                    self._execute(portal, 0, describes=source.verb == "fetch")
                    continue
                self._transaction.check()
                if len(parts) > 1:
                    self._transaction.begin()
                portal.run_script()

    def _parse(self, name: str, text: str, oids: list[int]) -> None:
        if len(parts := commands.split(text)) > 1:
            raise SqlError("42601", "A prepared statement must be a single statement. Send them one by one.")
        if name and name in self._statements:
            raise SqlError("42P05", f"The prepared statement {name!r} exists. Close it first.")
        numbers = [int(word[1:]) for word in statements.words(text) if re.fullmatch(r"\$[0-9]{1,4}", word)]
        oids = oids + [0] * (max(numbers, default=0) - len(oids))
        self._hold(self._statements, name, Prepared(self._read(parts[0]) if parts else "", oids, len(text)))
        self._wire.send(pg.ParseComplete())

    def _bind(self, message: pg.Bind) -> None:
        prepared, given = (
            _named(self._statements, message.statement, "26000", "prepared statement"),
            message.param_values,
        )
        formats = rows.formats_of(message.param_formats, len(given))
        if len(given) < len(prepared.oids):
            raise SqlError("08P01", f"The statement has {len(prepared.oids)} parameters, but {len(given)} were bound.")
        oids = [oid for oid, _ in zip_longest(prepared.oids, given, fillvalue=0)]
        values = list(map(parameters.decoded, given, oids, formats, strict=True))
        portal = self._new_portal(prepared, values, message.result_formats)
        portal.size = prepared.size + sum(len(value or b"") for value in given) + 100 * len(given)
        self._hold_portal(message.portal, portal)
        self._wire.send(pg.BindComplete())

    def _describe_statement(self, prepared: Prepared) -> None:
        """DuckDB does not tell a parameter's type, so one that the client left open is text."""
        self._wire.send(pg.ParameterDescription(type_oids=[oid or types.TEXT.oid for oid in prepared.oids]))
        portal = self._new_portal(prepared, list(map(parameters.sample, prepared.oids)))
        self._described(portal).describe(has_values=False)

    def _described(self, portal: Portal) -> Portal:
        """The portal whose columns this one gives."""
        source = portal.prepared.source
        if not (isinstance(source, Command) and source.verb == "fetch"):
            return portal
        cursor = self._portal(source.name)
        if cursor.columns is None:
            cursor.formats = portal.formats
        elif any(cursor.formats) != any(portal.formats):
            raise errors.unsupported("A cursor's rows are all text or all binary. Fetch as you did the first time.")
        return cursor

    def _execute(self, portal: Portal, most: int, describes: bool) -> None:
        source = portal.prepared.source
        if not (isinstance(source, Command) and source.verb in ("commit", "rollback")):
            self._transaction.check()
        if isinstance(source, Command) and source.verb == "fetch":
            self._run(self._described(portal), source.rows, describes, is_fetch=True)
        elif isinstance(source, str) and source:
            if not isinstance(self._wire.peek(), pg.Sync):
                self._transaction.begin()
            self._run(portal, max(most, 0), describes)
        else:
            self._wire.send(*[pg.NoData()] * describes)
            tag = self._command(source, portal) if isinstance(source, Command) else ""
            self._wire.send(pg.CommandComplete(tag=tag) if tag else pg.EmptyQueryResponse())

    def _run(self, portal: Portal, most: int, describes: bool, is_fetch: bool = False) -> None:
        if sum(other.is_running for other in self._portals.values() if other is not portal) >= MOST_RUNNING:
            raise SqlError("54000", f"A connection may have {MOST_RUNNING} results open. Close those you have read.")
        portal.run(describes, most, is_fetch)

    def _command(self, command: Command, portal: Portal | None = None, all_if_unnamed: bool = True) -> str:
        """Returns its tag."""
        verb, name, value, modes, _ = command
        is_all = all_if_unnamed and not name
        match verb:
            case "begin":
                self._transaction.set_modes(modes)
                self._transaction.begin(is_block=True)
            case "set modes":
                self._transaction.set_modes(modes, by_default=name == "characteristics")
            case "commit" | "rollback":
                return "COMMIT" if self._end(verb == "commit") else "ROLLBACK"
            case "set" | "reset" if name:
                self._wire.send(*map(errors.notice, filter(None, [self._settings.set(name, value)])))
            case "reset":
                self._settings.reset()
            case "declare":
                self._declare(name, value or "", portal)
                return "DECLARE CURSOR"
            case "close":
                self._close_portals(list(self._portals) if is_all else [name])
                return "CLOSE CURSOR"
            case "deallocate" | "discard":
                for one in list(self._statements) if is_all else [name]:
                    self._statements.pop(one, None)
                return verb.upper() + " ALL" * is_all
        return verb.split()[0].upper()

    def _declare(self, name: str, query: str, portal: Portal | None) -> None:
        if not self._transaction.is_block:
            raise SqlError("25P01", "A cursor lasts for one transaction. Begin one first, or turn autocommit off.")
        cursor = self._new_portal(Prepared(catalog.rewritten(query)), portal.values if portal else ())
        cursor.size = len(query) + (portal.size if portal else 0)
        self._hold_portal(name, cursor)

    def _end(self, commit: bool) -> bool:
        self._close_portals(list(self._portals))
        return self._transaction.end(commit)

    def _fail(self) -> None:
        self._wire.is_cancelled = False
        self._close_portals(list(self._portals))
        with suppress(StatusError):  # The server may be stopping, which rolls back too.
            self._transaction.fail()

    def _new_portal(self, prepared: Prepared, *bound: Any) -> Portal:
        return Portal(self._pool, self._wire, self._transaction, prepared, *bound)

    def _portal(self, name: str) -> Portal:
        return _named(self._portals, name, "34000", "portal or cursor")

    def _hold_portal(self, name: str, portal: Portal) -> None:
        if name and name in self._portals:
            raise SqlError("42P03", f"The portal or cursor {name!r} exists. Close it first.")
        self._close_portals([name])
        self._hold(self._portals, name, portal)

    def _hold[Held: (Prepared, Portal)](self, held: dict[str, Held], name: str, new: Held) -> None:
        held.pop(name, None)
        new.size += len(name)
        sizes = [
            new.size,
            *(one.size for one in self._statements.values()),
            *(one.size for one in self._portals.values()),
        ]
        if len(sizes) > MOST_HELD or sum(sizes) > BUFFER_BYTES:
            limits = f"{MOST_HELD:,} prepared statements and portals, of {BUFFER_BYTES >> 20} MiB in all"
            raise SqlError("54000", f"A connection may hold {limits}. Close some.")
        held[name] = new

    def _close_portals(self, names: list[str]) -> None:
        for name in names:
            if portal := self._portals.pop(name, None):
                portal.close()


def _named[Held](held: dict[str, Held], name: str, state: str, kind: str) -> Held:
    if name not in held:
        raise SqlError(state, f"There is no {kind} {name!r}. It was closed, or its transaction has ended.")
    return held[name]
