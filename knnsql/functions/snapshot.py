"""One model as one statement sees it.

A statement with a transaction of its own sees the committed rows, which the side cursor reads. In an open
transaction, the statement itself sums their hashes, and hands the rows over unless a model of just those is at hand.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from knnsql.errors import Error
from knnsql.functions.binding import KEPT, Binder, Collector, Job, struct_of
from knnsql.functions.statement import Statement
from knnsql.model import gaps
from knnsql.model.definition import Definition
from knnsql.model.examples import Rows
from knnsql.model.model import Model
from knnsql.names import folded
from knnsql.notices import warn
from knnsql.store import checksums, files, sources
from knnsql.store.catalog import Catalog
from knnsql.store.fitting import COMMIT_FIRST
from knnsql.store.loading import Loader, among_examples
from knnsql.store.quoting import identifier, literal
from knnsql.store.transactions import transaction


def snapshot_of(statement: Statement, name: object) -> "Snapshot":
    """The model of that name, or the default. All of a statement's calls share it."""
    if not isinstance(name, str | None):
        raise Error(
            f"model is {name!r}, but it must be a model's name, in quotes. "
            "For more than 16 features, give the table's alias instead of its columns."
        )
    with statement.lock:
        definition = statement.catalog().definition(name or statement.session.preferred)
        if (key := ("snapshot", definition.name)) not in statement.cache:
            statement.cache[key] = Snapshot(statement, definition)
        return statement.cache[key]  # type: ignore[return-value]


class Snapshot:
    """Binding needs only its types; the examples are read when first used. With `extra` columns it is not shared."""

    def __init__(self, statement: Statement, definition: Definition, extra: Sequence[str] = ()) -> None:
        self.statement, self.definition, self.is_shared = statement, definition, not extra
        with statement.lock:
            self.loader = Loader(statement.side, definition, extra)
        self.key = statement.database, folded(definition.name)
        self._model: Model | None = None

    @property
    def label_type(self) -> str:
        return self.loader.types.get(self.definition.options.label, "VARCHAR")

    @property
    def id_type(self) -> str:
        return self.loader.types.get(self.definition.options.id or "", "BIGINT")

    def wanted(self, *more: str | None) -> dict[str, str]:
        """The kinds that a file's columns are read as: those of the inputs, and of some more of the model's columns."""
        return {
            name: files.wanted_kind(self.loader.types[name])
            for name in [*self.definition.input_names, *filter(None, more)]
        }

    @property
    def model(self) -> Model:
        """Unless a job of `loading` has run, that of the committed rows."""
        if self._model is None:
            with self.statement.lock:
                if self._model is None:
                    self._use(self._committed())
        assert self._model
        return self._model

    def _use(self, model: Model) -> None:
        self._model, learned_from = model, self.definition.learned_from
        if learned_from and not learned_from / 2 < len(model.examples) < 2 * learned_from:
            warn(
                f"Model {self.definition.name!r} learned its distance from {learned_from:,} examples, and now has "
                f"{len(model.examples):,}. Fit it again with replace := true, to learn from these."
            )

    def needs_own_rows(self) -> Binder[bool]:
        """Whether the statement may see other rows than the committed ones."""
        if (yield from self.statement.transaction_kind()) == "automatic":
            return False
        is_frozen = (stamp := self.statement.shared.checked_at.get(self.key)) is not None and stamp == self._read_only()
        return not is_frozen and self.definition.table not in self.statement.transaction.copies

    def loading(self) -> Binder[Job[Model]]:
        if (yield from self.needs_own_rows()):
            return self.loading_from(checksums.numbered(self.loader.source))
        return Job([], lambda _: self.model)

    def kept_rows(self) -> tuple[str, Job[Model]]:
        """For a function that returns the examples' own rows: a query for them, to name KEPT, and their model."""
        if self.definition.table in self.statement.transaction.copies:
            raise Error(f"This transaction began before {self.definition.table.name!r} was made. {COMMIT_FIRST}")
        return checksums.numbered(self.loader.source), self.loading_from(KEPT)

    def loading_from(self, numbered: str) -> Job[Model]:
        """The model of these rows, as the caller sees them."""
        loader, found = self.loader, dict[str, Any]()

        def is_new(checksum: str, types: list[str]) -> str:
            if types != self._type_names():
                raise Error(
                    f"This transaction has changed the columns of {self.definition.table.name!r}. {COMMIT_FIRST}"
                )
            found.update(checksum=checksum, model=self._model or self._kept(lambda _: checksum))
            return "" if found["model"] else "new"

        def run(_: Sequence[Any]) -> Model:
            with self.statement.lock:
                table = collector.table()
                if not (model := self._model or found.get("model")):
                    if table is None:
                        table = loader.con.sql(f"SELECT {columns} FROM {loader.source} LIMIT 0").to_arrow_table()
                    rows = loader.rows_from([table.combine_chunks()], len(table), self.statement.workers)
                    rows.fingerprint = loader.fingerprint(found.get("checksum", "0"))
                    model = self._built(rows)
                self._use(model)
            return model

        columns = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in loader.selected.items())
        checksum = checksums.summed(loader.row_hash, numbered)
        check = f"knn__run({self.statement.handle(is_new)}, ({checksum}), ({self._types_query(numbered)}))"
        collector = Collector(
            self.statement, f"(FROM {numbered} WHERE (SELECT {check} <> ''))", struct_of(loader.selected)
        )
        return Job([collector.sql], run)

    def _types_query(self, source: str) -> str:
        types = ", ".join(f"typeof(any_value({identifier(name)}))" for name in self.loader.found.values())
        return f"SELECT [{types}] FROM (FROM {source} LIMIT 0)"

    def _type_names(self) -> list[str]:
        with self.statement.lock:
            return list(self.loader.con.execute(self._types_query(self.loader.source)).fetchall()[0][0])

    @property
    def _function(self) -> Any:
        definition = self.definition
        return self.statement.shared.metric(definition.options.metric, True) if definition.registered_metric else None

    def _kept(self, checksum: Callable[[Model], str | None]) -> Model | None:
        """The shared model, if it is still this one. A checksum of None says that its rows cannot have changed."""
        model = self.statement.shared.models.get(self.key) if self.is_shared else None
        if not model or (model.definition, model.function) != (self.definition, self._function):
            return None
        if not set(model.encoding.zones) <= {None, self.statement.session.settings.get("TimeZone")}:
            return None
        return (
            model
            if (now := checksum(model)) is None or model.rows.fingerprint == self.loader.fingerprint(now)
            else None
        )

    def _built(self, rows: Rows) -> Model:
        with among_examples(self.definition):
            usable = rows.usable(self.definition)
        model = Model.of(self.definition, rows, self._function, self.statement.workers, usable)
        gaps.warn_of_left_out(self.definition, rows, usable, model.examples)
        if self.is_shared:
            self.statement.shared.keep(*self.key, model)
        return model

    def _committed(self) -> Model:
        statement, shared, writes = self.statement, self.statement.shared, self.statement.shared.writes()

        def checksum(model: Model) -> str | None:
            stamp = shared.checked_at.get(self.key)
            if stamp is not None and stamp in (
                ("writes", writes, id(model)),
                self._read_only() if stamp[0] == "oid" else None,
            ):  # type: ignore[index]
                return None
            return self.loader.checksum(len(model.rows), statement.workers.threads)

        seen = shared.models.get(self.key)
        if not (model := self._kept(checksum)):
            with shared.loading[self.key], transaction(statement.side):
                # Another connection may have loaded it while this one waited, or have fitted it anew.
                if shared.models.get(self.key) is seen or not (model := self._kept(checksum)):
                    del seen
                    model = self._loaded()
                    if (stamp := self._read_only()) and self._is_base_table():
                        shared.checked_at[self.key] = stamp
        stamp = ("writes", writes, id(model))
        if writes is not None and shared.checked_at.get(self.key, stamp[:1]) != stamp and self._is_base_table():
            shared.checked_at[self.key] = self._read_only() or stamp
        return model

    def _loaded(self) -> Model:
        side, name = self.statement.side, self.definition.name
        if self.is_shared:
            self.statement.shared.keep(*self.key, None)
        definition = Catalog(side, self.statement.database).definition(name)
        loader = Loader(side, definition, self.loader.extra)
        if (definition.input_names, loader.types) != (self.definition.input_names, self.loader.types):
            raise Error(f"Model {name!r} or its columns changed as this statement began. Run it again.")
        self.definition = definition
        return self._built(loader.load(self.statement.workers))

    def _is_base_table(self) -> bool:
        return self.is_shared and sources.is_base_table(self.statement.side, self.definition.table)

    def _read_only(self) -> Hashable:
        """Nothing can change a base table in a read-only file, so it needs no checksum while that stays attached."""
        with self.statement.lock:
            rows = self.statement.side.execute(
                "SELECT database_oid FROM duckdb_databases() WHERE readonly AND type = 'duckdb' "
                f"AND lower(database_name) = lower({literal(self.definition.table.catalog)})"
            ).fetchall()
        return ("oid", rows[0][0]) if rows else None
