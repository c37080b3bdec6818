"""Reads a model's examples from their table, and tells by a fingerprint whether they have changed."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, unknown
from knnsql.model.definition import Definition
from knnsql.model.model import Model
from knnsql.names import find
from knnsql.neighbors.arrays import view
from knnsql.parallel import Workers
from knnsql.search.space import Metric
from knnsql.store import checksums
from knnsql.store.checksums import NUMBER, hashable, numbered
from knnsql.store.memory import check_size
from knnsql.store.quoting import identifier
from knnsql.store.sources import NUMBERS, column_types, is_base_table

ROW_GROUP = 122_880
# More values than this are read in pieces, or they would be in memory three times over.
WHOLE_VALUES = 10_000_000
# Past this many features, hashing takes long enough to be worth a thread of its own.
WIDE = 64
_HASH = identifier("knn hash")


class Loader:
    """One model's columns in its table as it is now."""

    def __init__(self, con: DuckDBPyConnection, definition: Definition) -> None:
        self.con, self.definition = con, definition
        self.source = identifier(*definition.table)
        try:
            present = column_types(con, f"FROM {self.source}")
        except (duckdb.CatalogException, duckdb.BinderException, duckdb.IOException) as error:
            raise Error(
                f"Model {definition.name!r} cannot read its examples from {definition.table.name!r}: "
                f"{str(error).splitlines()[0]} Restore it, or fit the model again with replace := true."
            ) from None
        self.found: dict[str, str] = {}  # the table's spelling of each column
        for name in definition.columns:
            found = name if name in present else find(name, present)
            if found is None:
                gone = unknown("column", name, present, repr(definition.table.name))
                raise Error(
                    f"{gone} Model {definition.name!r} needs it: restore it, or fit again with replace := true."
                )
            self.found[name] = found
        self.kinds: Mapping[str, DuckDBPyType] = {name: present[found] for name, found in self.found.items()}
        self.types = {name: str(kind) for name, kind in self.kinds.items()}
        used = set(self.found.values())
        hashed = [hashable(name, kind) for name, kind in present.items() if name in used]
        self.row_hash = f"hash({NUMBER}, {', '.join(hashed)})"
        self.width, self.hides_rowid = sum(feature.width for feature in definition.features), find("rowid", present)
        self.checksum: str | None = None  # of what was loaded

    def _fingerprint(self, checksum: str) -> str:
        return f"{int(checksum):016x}{hashlib.sha256(repr(self.types).encode()).hexdigest()[:16]}"

    def fingerprint(self, rows: int, threads: int) -> str:
        """`rows` is a guess at the table's size."""
        query = checksums.summed(self.row_hash, numbered(self.source))
        parts = min(threads, rows * self.width // 2_000_000)
        # DuckDB scans a row group on one thread, so a short, wide table is hashed in parts.
        if parts > 1 and rows < ROW_GROUP * threads and self.width > WIDE and self._rowids_count_up():
            cuts = [*(rows * part // parts for part in range(parts)), 1 << 62]
            sums = " UNION ALL ".join(
                f"SELECT sum({self.row_hash}) AS part FROM (SELECT rowid + 1 AS {NUMBER}, * FROM {self.source} "
                f"WHERE rowid >= {low} AND rowid < {high})"
                for low, high in itertools.pairwise(cuts)
            )
            query = checksums.summed("part", f"({sums})")
        return self._fingerprint(self.con.execute(query).fetchall()[0][0])

    def _rowids_count_up(self) -> bool:
        if self.hides_rowid or not is_base_table(self.con, self.definition.table):
            return False
        return bool(self.con.execute(f"SELECT max(rowid) + 1 = count(*) FROM {self.source}").fetchall()[0][0])

    def _selected(self, name: str) -> str:
        """Labels and ids of the rarer types travel as text, which DuckDB casts back."""
        plain = name in self.definition.feature_names or self.kinds[name].id in NUMBERS | {"varchar", "boolean", "enum"}
        # Arrow has no unsigned 128-bit integer.
        cast = "::DECIMAL(38, 0)" if self.kinds[name].id == "uhugeint" else "" if plain else "::VARCHAR"
        return f"{identifier(self.found[name])}{cast} AS {identifier(name)}"

    def load(self, metric: Metric | None, workers: Workers) -> Model:
        """Call it in a transaction."""
        # Only a base table is sure to have the same rows at each reading in a transaction, and so has a size here.
        size = check_size(self.con, self.definition.table, self.width) or 0
        ordered = self.con.execute("SELECT current_setting('preserve_insertion_order')").fetchall()[0][0]
        columns, rows = ", ".join(map(self._selected, self.found)), numbered(self.source)
        apart = bool(ordered and size) and self.width > WIDE
        if apart:
            # A last row holds the checksum, which another thread works out meanwhile.
            checksum = f"SELECT ({checksums.summed(self.row_hash, rows)})::UBIGINT AS {_HASH}"
            query = f"SELECT {columns}, 0::UBIGINT AS {_HASH} FROM {self.source} UNION ALL BY NAME {checksum}"
        else:
            # One scan gives the rows and their hashes, so they agree even if a file changes meanwhile.
            order = "" if ordered else f"ORDER BY {NUMBER} ASC"
            query = f"SELECT {columns}, {self.row_hash} AS {_HASH} FROM {rows} {order}"
        relation, sums = self.con.sql(query), list[int]()

        def examples(parts: Iterable[pa.Table], left: int) -> Iterator[pa.Table]:
            for part in parts:
                sums.extend(int(view(chunk).sum()) for chunk in part.columns[-1].chunks)
                if left or not size:
                    yield part[:left]
                left -= min(left, len(part))

        # An open reader would keep the transaction from being rolled back.
        with ExitStack() as readers:
            parts: Iterable[pa.Table]
            if size * self.width > WHOLE_VALUES:
                # Small pieces of long lists stay in the cache.
                step = 2048 if self.width > WIDE * len(self.definition.features) else ROW_GROUP
                parts = (pa.Table.from_batches([b]) for b in readers.enter_context(relation.to_arrow_reader(step)))
            else:
                parts = [relation.to_arrow_table(ROW_GROUP)]
                size = len(parts[0]) - apart
            model = Model.load(self.definition, examples(parts, size), size, self.types, metric, workers)
        self.checksum = str(sum(sums) % (1 << 64))
        model.fingerprint = self._fingerprint(self.checksum)
        return model
