"""The digest of a frozen model's examples. It is stored, so its rules are part of the format and must never change.

DuckDB's hash() may differ between releases, and its text for a time depends on the time zone. So each column is cast
to a few plain types, and SHA-256 runs over the values themselves. Each part of a column (which values are NULL, their
lengths, their bytes) has a hash of its own, so that it does not matter how the rows come in batches.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnsql.neighbors.arrays import view
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.loading import Loader
from knnsql.store.quoting import Sql, sql

_PLAIN_TYPES = {
    **dict.fromkeys(["tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger"], "BIGINT"),
    **dict.fromkeys(["float", "double"], "DOUBLE"),
    "timestamp with time zone": "TIMESTAMPTZ",
}
_BATCH_VALUES = 1 << 20


def _plain_type(kind: Any) -> Sql:
    if kind.id in ("list", "array"):
        return sql(t"{_plain_type(dict(kind.children)['child'])}[]")
    if kind.id == "map":
        return sql(t"MAP({(_plain_type(child) for _, child in kind.children):list})")
    if kind.id == "struct":
        fields = (t"{name:id} {_plain_type(child)}" for name, child in kind.children)
        return sql(t"STRUCT({fields:list})")
    return Sql(_PLAIN_TYPES.get(kind.id, "VARCHAR"))


def _integers(array: pa.Array) -> bytes:
    return view(array.cast(pa.int64())).astype("<i8").tobytes()


def _parts(array: pa.Array, path: str) -> Iterator[tuple[str, bytes]]:
    """The name and the bytes of each part of an array of a plain type."""
    yield f"{path}/valid", view(array.is_valid().cast(pa.uint8())).tobytes()
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(array.type.field(0)))
    array, kind = array.drop_null(), array.type
    if pa.types.is_struct(kind):
        for place, field in enumerate(array.flatten()):
            yield from _parts(field, f"{path}/{place}")
    elif pa.types.is_nested(kind):
        yield f"{path}/lengths", _integers(pc.list_value_length(array))
        yield from _parts(array.flatten(), f"{path}/elements")
    elif pa.types.is_floating(kind):
        # Compression may lose the sign of a zero or the bits of a NaN.
        values = view(array)
        yield f"{path}/doubles", np.where(np.isnan(values), np.nan, values + 0.0).astype("<f8").tobytes()
    elif pa.types.is_integer(kind) or pa.types.is_timestamp(kind):
        yield f"{path}/integers", _integers(array)
    else:
        texts = array.cast(pa.large_string())
        yield f"{path}/lengths", _integers(pc.binary_length(texts))
        yield f"{path}/text", "".join(texts.to_pylist()).encode()


def digest(loader: Loader, ordered: bool) -> str:
    """Of the columns that the model reads, in the order of the rows. `ordered` is DuckDB's preserve_insertion_order."""
    names, hashes = loader.definition.columns, defaultdict[str, Any](hashlib.sha256)
    columns = (t"{loader.found[name]:id}::{_plain_type(loader.kinds[name])}" for name in names)
    rows = loader.source if ordered else t"{numbered(loader.source)} ORDER BY {NUMBER} ASC"
    relation = loader.con.sql(sql(t"SELECT {columns:list} FROM {rows}"))
    with relation.to_arrow_reader(_BATCH_VALUES // loader.width + 1) as reader:
        for batch in reader:
            for name, column in zip(names, batch.columns, strict=True):
                for part, content in _parts(column, name):
                    hashes[part].update(content)
    for name in names:
        if (kind := loader.kinds[name]).id == "enum":  # Its order decides a drawn vote.
            hashes[f"{name}/order"].update(json.dumps(dict(kind.children)["values"]).encode())
    whole = "".join(f"{part}={hashes[part].hexdigest()};" for part in sorted(hashes))
    return hashlib.sha256(whole.encode()).hexdigest()
