"""What a connection keeps between messages, and the commands that change it, such as BEGIN, SET and DECLARE."""

from collections.abc import Sequence
from contextlib import suppress

from knnsql.service.pool import CursorPool
from knnsql.service.postgres import catalog, commands, errors
from knnsql.service.postgres.commands import Command
from knnsql.service.postgres.errors import SqlError
from knnsql.service.postgres.holdings import Holdings
from knnsql.service.postgres.portals import Parameter, Portal, Prepared
from knnsql.service.postgres.settings import Settings
from knnsql.service.postgres.transaction import Transaction
from knnsql.service.postgres.wire import Wire
from knnsql.service.status import StatusError

# SQLAlchemy's last question as it connects, and the savepoint around psycopg's search for the type hstore.
_HANDSHAKE = ("show standard_conforming_strings", 'SAVEPOINT "_pg3_1"', 'RELEASE "_pg3_1"')


class State:
    def __init__(self, wire: Wire, pool: CursorPool, settings: Settings) -> None:
        self._wire, self._pool, self.settings = wire, pool, settings
        self.transaction, self.held = Transaction(pool, wire), Holdings()
        self._handshake = 0  # the step of _HANDSHAKE that may come next

    def read(self, text: str) -> Command | str:
        """One statement as a command, or else as the SQL that DuckDB is to run."""
        if self._is_handshake(text):
            return Command(text.split()[0].lower())
        source = commands.read(text, self.settings)
        return catalog.rewritten(source) if isinstance(source, str) else source

    def new_portal(self, prepared: Prepared, values: Sequence[Parameter] = (), formats: Sequence[int] = ()) -> Portal:
        return Portal(self._pool, self._wire, self.transaction, prepared, values, formats)

    def obey(self, command: Command, portal: Portal) -> str:
        """Carry out a portal's command, which is not FETCH. Returns its tag."""
        verb, name, value, modes, _ = command
        match verb:
            case "begin":
                self.transaction.set_modes(modes)
                self.transaction.begin(is_block=True)
            case "set modes":
                self.transaction.set_modes(modes, by_default=name == "characteristics")
            case "commit" | "rollback":
                return "COMMIT" if self.end(verb == "commit") else "ROLLBACK"
            case "set" | "reset" if name:
                if warning := self.settings.set(name, value):
                    self._wire.send(errors.notice(warning))
            case "reset":
                self.settings.reset()
            case "declare":
                self._declare(name, value or "", portal)
                return "DECLARE CURSOR"
            case "close":
                self.held.close_portals(name or None)
                return "CLOSE CURSOR"
            case "deallocate":
                self.held.close_statements(name or None)
                return "DEALLOCATE" if name else "DEALLOCATE ALL"
            case "discard":
                self._discard()
                return "DISCARD ALL"
        return verb.split()[0].upper()

    def end(self, commit: bool) -> bool:
        """End the transaction and its portals. Returns whether it committed."""
        self.held.close_portals()
        return self.transaction.end(commit)

    def fail(self) -> None:
        self._wire.is_cancelled = False
        self.held.close_portals()
        with suppress(StatusError):  # The server may be stopping, which rolls back too.
            self.transaction.fail()

    def _is_handshake(self, text: str) -> bool:
        """Whether this is the savepoint that SQLAlchemy sets as it connects, or its release. Neither has any effect."""
        step = self._handshake
        if step and text == _HANDSHAKE[step]:
            self._handshake = (step + 1) % len(_HANDSHAKE)
            return True
        if step < 2:
            self._handshake = int(text == _HANDSHAKE[0])
        return False

    def _declare(self, name: str, query: str, portal: Portal) -> None:
        if not self.transaction.is_block:
            raise SqlError("25P01", "A cursor lasts for one transaction. Begin one first, or turn autocommit off.")
        cursor = self.new_portal(Prepared(catalog.rewritten(query)), portal.values)
        cursor.size = len(query) + portal.size
        self.held.add_portal(name, cursor)

    def _discard(self) -> None:
        """A pool sends DISCARD ALL before it lends the connection to its next user."""
        if self.transaction.is_block:
            raise SqlError("25001", "DISCARD ALL cannot run in a transaction. Commit or roll back first.")
        self.held.close_statements()
        self.settings.reset()
        self.transaction.set_modes(("write",), by_default=True)
