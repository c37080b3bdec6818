"""One model as one statement sees it.

A statement with a transaction of its own sees the committed rows, which the side cursor reads. In an open
transaction, the statement itself sums their hashes, and hands the rows over unless a model of just those is at hand.
"""

import contextlib
from collections.abc import Sequence
from string.templatelib import Template
from typing import Any

import pyarrow as pa

from knnsql.errors import Error
from knnsql.fitting.fit import COMMIT_FIRST
from knnsql.fitting.freeze import refuse_changed
from knnsql.functions.binding import KEPT, Binder, Collector, Deferred
from knnsql.functions.session import Stamp, Version
from knnsql.functions.statement import Statement
from knnsql.model import missing_warnings
from knnsql.model.appended import Appended, is_worth_appending
from knnsql.model.definition import Definition
from knnsql.model.examples import Rows
from knnsql.model.model import Model
from knnsql.names import folded
from knnsql.notices import warn
from knnsql.store import checksums, files, sources
from knnsql.store.catalog import Catalog
from knnsql.store.checksums import NUMBER
from knnsql.store.digests import digest
from knnsql.store.loading import Loader, among_examples
from knnsql.store.quoting import Sql, sql, struct_of
from knnsql.store.transactions import transaction


def snapshot_of(statement: Statement, name: object) -> Snapshot:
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
        self._version: Version | None = None

    @property
    def label_type(self) -> Sql:
        return Sql(self.loader.types.get(self.definition.options.label, "VARCHAR"))

    @property
    def id_type(self) -> Sql:
        return Sql(self.loader.types.get(self.definition.options.id or "", "BIGINT"))

    def wanted(self, *more: str | None) -> dict[str, str]:
        """The kinds that a file's columns are read as: those of the inputs, and of some more of the model's columns."""
        return {
            name: files.wanted_kind(self.loader.types[name])
            for name in [*self.definition.input_names, *filter(None, more)]
        }

    @property
    def version(self) -> Version:
        """Unless the work of `loading` is done, that of the committed rows."""
        if self._version is None:
            with self.statement.lock:
                if self._version is None:
                    self._use(self._committed())
        assert self._version
        return self._version

    @property
    def model(self) -> Model:
        return self._whole(self.version)

    def _use(self, version: Version) -> None:
        self._version, learned_from = version, self.definition.learned_from
        size = version.size if isinstance(version, Appended) else len(version.examples)
        if learned_from and not self.definition.frozen_digest and not learned_from / 2 < size < 2 * learned_from:
            warn(
                f"Model {self.definition.name!r} learned its distance from {learned_from:,} examples, and now has "
                f"{size:,}. Fit it again with replace := true, to learn from these."
            )

    def needs_own_rows(self) -> Binder[bool]:
        """Whether the statement may see other rows than the committed ones."""
        if (yield from self.statement.transaction_kind()) == "automatic":
            return False
        stamp = self.statement.shared.stamps.get(self.key)
        is_read_only = stamp and self._still_holds(stamp, writes=None)
        return not is_read_only and self.definition.table not in self.statement.transaction.copies

    def loading_version(self) -> Binder[Deferred[Version]]:
        if (yield from self.needs_own_rows()):
            return _Handover(self).of(checksums.numbered(self.loader.source))
        return Deferred(lambda *_: self.version)

    def loading(self) -> Binder[Deferred[Model]]:
        return (yield from self.loading_version()).then(self._whole)

    def kept_rows(self) -> tuple[Sql, Deferred[Model]]:
        """For a function that returns the examples' own rows: a query for them, to name KEPT, and their model."""
        if self.definition.table in self.statement.transaction.copies:
            raise Error(f"This transaction began before {self.definition.table.name!r} was made. {COMMIT_FIRST}")
        return checksums.numbered(self.loader.source), _Handover(self).of(KEPT).then(self._whole)

    def _whole(self, version: Version) -> Model:
        return version.whole(self.statement.workers)

    @property
    def _function(self) -> Any:
        definition = self.definition
        return self.statement.shared.metric(definition.options.metric, True) if definition.registered_metric else None

    def _kept(self) -> Version | None:
        """The version that the connections share, if it is of this definition. Its rows may be others."""
        kept = self.statement.shared.models.get(self.key) if self.is_shared else None
        if not kept or (kept.definition, kept.function) != (self.definition, self._function):
            return None
        if not set(kept.rows.encoding.zones) <= {None, self.statement.session.settings.get("TimeZone")}:
            return None
        return self._keep(kept.built) if isinstance(kept, Appended) and kept.built else kept

    def _matching(self, version: Version | None, checksum: str) -> Version | None:
        return version if version and version.rows.fingerprint == self.loader.fingerprint(checksum) else None

    def _keep(self, version: Version) -> Version:
        if self.is_shared:
            self.statement.shared.keep(*self.key, version)
        return version

    def _check_frozen(self, rows: Rows) -> None:
        """Every version passes here once, as it is made. After that its fingerprint vouches for it.

        The digest is that of the committed rows, so the fingerprint must show that those are the ones that were read.
        """
        if not (stored := self.definition.frozen_digest):
            return
        checksum, _ = self.loader.checksum(len(rows), self.statement.workers.threads)
        is_committed = rows.fingerprint == self.loader.fingerprint(checksum)
        if not is_committed or digest(self.loader, self.statement.context.keeps_order) != stored:
            raise refuse_changed(self.definition)

    def _built(self, rows: Rows) -> Version:
        self._check_frozen(rows)
        with among_examples(self.definition):
            usable = rows.usable(self.definition)
        model = Model.of(self.definition, rows, self._function, self.statement.workers, usable)
        missing_warnings.warn_of_left_out(self.definition, rows, usable, model.examples)
        return self._keep(model)

    def _appended(self, base: Model, tail: Rows) -> Version:
        self._check_frozen(tail)
        with contextlib.suppress(Error):  # With all the rows, the message will name the right one.
            if (appended := Appended(base, tail, self.statement.workers)).is_useful:
                return self._keep(appended)
        return self._built(base.rows.followed_by(tail))

    def _committed(self) -> Version:
        shared, writes = self.statement.shared, self.statement.shared.writes()
        kept, stamp = self._kept(), shared.stamps.get(self.key)
        if kept and stamp and stamp.fingerprint == kept.rows.fingerprint and self._still_holds(stamp, writes):
            return kept
        seen, read_only = shared.models.get(self.key), None
        if not (version := kept and self._checked(kept)):
            with shared.loading[self.key], transaction(self.statement.side):
                # Another connection may have loaded it while this one waited, or have fitted it anew.
                other = self._kept() if shared.models.get(self.key) is not seen else None
                del kept, seen
                version, read_only = (other and self._checked(other)) or self._loaded(), self._read_only()
        if (
            (read_only or writes is not None)
            and self.is_shared
            and sources.is_base_table(self.statement.side, self.definition.table)
        ):
            shared.stamps[self.key] = Stamp(version.rows.fingerprint, read_only or self._read_only(), writes)
        return version

    def _still_holds(self, stamp: Stamp, writes: int | None) -> bool:
        if writes is not None and stamp.writes == writes:
            return True
        return stamp.read_only is not None and stamp.read_only == self._read_only()

    def _checked(self, kept: Version) -> Version | None:
        """The kept version if the table still has its rows, or one with the rows that have been appended since."""
        base, workers = _base_of(kept), self.statement.workers
        checksum, size = self.loader.checksum(len(base.rows), workers.threads)
        if version := self._matching(kept, checksum) or self._matching(base, checksum):
            return version
        with contextlib.suppress(Error):  # A full reading names the row.
            if is_worth_appending(base, size) and (tail := self.loader.tail(base.rows, size, checksum, workers)):
                return self._appended(base, tail)
        return None

    def _loaded(self) -> Version:
        side, name = self.statement.side, self.definition.name
        if self.is_shared:
            self.statement.shared.keep(*self.key, None)
        definition = Catalog(side, self.statement.database).definition(name)
        loader = Loader(side, definition, self.loader.extra)
        if (definition.input_names, loader.types) != (self.definition.input_names, self.loader.types):
            raise Error(f"Model {name!r} or its columns changed as this statement began. Run it again.")
        self.definition = definition
        is_table = sources.is_base_table(side, definition.table)
        return self._built(loader.load(self.statement.workers, self.statement.context.keeps_order, is_table))

    def _read_only(self) -> int | None:
        """The id of the table's file, if that is attached read-only. Nothing can change a base table there."""
        return self.statement.committed(t"""(SELECT database_oid FROM duckdb_databases() WHERE readonly
            AND type = 'duckdb' AND lower(database_name) = lower({self.definition.table.catalog}) LIMIT 1)""")


class _Handover:
    """Gives a snapshot the examples as the caller's transaction sees them, in three steps of the caller's statement.

    The statement sums the rows' hashes. `_rows_at_hand` says from the sums which rows Python lacks. The statement
    hands those over, and `_finish` makes the model.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.statement, self.loader = snapshot, snapshot.statement, snapshot.loader
        kept = snapshot._kept()
        self.base = _base_of(kept) if kept else None  # a model that may have the first rows
        self.extends_base = False  # whether it has, so that only the later rows are handed over
        self.unchanged: Version | None = None  # one of just these rows, so that none is
        self.checksum = "0"

    def of(self, numbered: Sql) -> Deferred[Version]:
        of_base = checksums.total(t"CASE WHEN {NUMBER} <= {len(self.base.rows)} THEN hash END") if self.base else None
        hashes = t"(SELECT {NUMBER}, {self.loader.row_hash} AS hash FROM {numbered})"
        sums = t"(SELECT [{checksums.total(t'hash')}, {of_base}, count(*)::VARCHAR] FROM {hashes})"
        at_hand = t"knn__run({self.statement.handle(self._rows_at_hand)}, {sums}, {self._types(numbered)})::BIGINT"
        # If no row is wanted, the join has nothing on one side, and reads none.
        wanted = sql(t"""(WITH "knn known" AS MATERIALIZED (SELECT {at_hand} AS "knn count")
            SELECT "knn all".* FROM {numbered} AS "knn all", (FROM "knn known" WHERE "knn count" IS NOT NULL)
            WHERE {NUMBER} - "knn count" > 0)""")
        return Collector(self.statement, wanted, struct_of(self.loader.selected)).then(self._finish)

    def _types(self, source: Sql) -> Template:
        types = [t"typeof(any_value({name:id}))" for name in self.loader.found.values()]
        return t"(SELECT [{types:list}] FROM (FROM {source} LIMIT 0))"

    def _rows_at_hand(self, sums: list[str], types: list[str]) -> str | None:
        """How many of the first rows need not be handed over, or None if no row is wanted."""
        snapshot, base = self.snapshot, self.base
        if types != self.statement.committed(self._types(self.loader.source)):
            raise Error(
                f"This transaction has changed the columns of {snapshot.definition.table.name!r}. {COMMIT_FIRST}"
            )
        self.checksum, of_base, size = sums
        self.unchanged = snapshot._version or snapshot._matching(snapshot._kept(), self.checksum)
        if self.unchanged:
            return None
        self.extends_base = bool(base and is_worth_appending(base, int(size)) and snapshot._matching(base, of_base))
        return str(len(base.rows) if base and self.extends_base else 0)

    def _finish(self, table: pa.Table | None) -> Version:
        with self.statement.lock:
            version = self.snapshot._version or self.unchanged or self._version_with(table)
            self.snapshot._use(version)
        return version

    def _version_with(self, table: pa.Table | None) -> Version:
        loader, base = self.loader, self.base if self.extends_base else None
        if table is None:
            table = loader.con.sql(sql(t"SELECT {loader.columns} FROM {loader.source} LIMIT 0")).to_arrow_table()
        after = base.rows if base else None
        rows = loader.rows_from([table.combine_chunks()], len(table), self.statement.workers, self.checksum, after)
        return self.snapshot._appended(base, rows) if base and after else self.snapshot._built(rows)


def _base_of(version: Version) -> Model:
    return version.base if isinstance(version, Appended) else version
