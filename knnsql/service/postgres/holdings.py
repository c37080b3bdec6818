"""The prepared statements and portals that one connection holds by name, and the limits on them."""

from knnsql.service.calls import BUFFER_BYTES
from knnsql.service.postgres.errors import SqlError
from knnsql.service.postgres.portals import Portal, Prepared

# Prepared statements and portals, and of those, portals that have begun to run.
MOST_HELD, MOST_RUNNING = 2_000, 16


class Holdings:
    def __init__(self) -> None:
        self._statements: dict[str, Prepared] = {}
        self._portals: dict[str, Portal] = {}

    def statement(self, name: str) -> Prepared:
        if name not in self._statements:
            raise SqlError("26000", f"There is no prepared statement {name!r}. Prepare it again.")
        return self._statements[name]

    def portal(self, name: str) -> Portal:
        if name not in self._portals:
            problem = f"There is no portal or cursor {name!r}."
            raise SqlError("34000", f"{problem} It was closed, or its transaction has ended.")
        return self._portals[name]

    def add_statement(self, name: str, prepared: Prepared) -> None:
        if name in self._statements:
            raise SqlError("42P05", f"The prepared statement {name!r} exists. Close it first.")
        self._admit(name, prepared)
        self._statements[name] = prepared

    def add_portal(self, name: str, portal: Portal) -> None:
        if name and name in self._portals:
            raise SqlError("42P03", f"The portal or cursor {name!r} exists. Close it first.")
        self.close_portals(name)
        self._admit(name, portal)
        self._portals[name] = portal

    def close_statements(self, name: str | None = None) -> None:
        """The one of this name, or else all."""
        for one in list(self._statements) if name is None else [name]:
            self._statements.pop(one, None)

    def close_portals(self, name: str | None = None) -> None:
        """The one of this name, or else all."""
        for one in list(self._portals) if name is None else [name]:
            if portal := self._portals.pop(one, None):
                portal.close()

    def release_stopped(self) -> None:
        for portal in self._portals.values():
            portal.release_if_stopped()

    def check_room_to_run(self, portal: Portal) -> None:
        if sum(other.is_running for other in self._portals.values() if other is not portal) >= MOST_RUNNING:
            raise SqlError("54000", f"A connection may have {MOST_RUNNING} results open. Close those you have read.")

    def _admit(self, name: str, new: Prepared | Portal) -> None:
        new.size += len(name)
        held: list[Prepared | Portal] = [new, *self._statements.values(), *self._portals.values()]
        if len(held) > MOST_HELD or sum(one.size for one in held) > BUFFER_BYTES:
            limits = f"{MOST_HELD:,} prepared statements and portals, of {BUFFER_BYTES >> 20} MiB in all"
            raise SqlError("54000", f"A connection may hold {limits}. Close some.")
