"""The outputs of a folder as one table: a column has one type in all of them, and none is left over unmentioned."""

import logging
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from duckdb import DuckDBPyConnection

from knnsql.batch.outputs import Output
from knnsql.batch.sinks import record_in
from knnsql.errors import listed
from knnsql.names import folded
from knnsql.store.files.union import common_type

log = logging.getLogger("knnsql")


def to_retype(con: DuckDBPyConnection, outputs: list[Output]) -> list[Output]:
    """The outputs whose types are not those that hold every input's values, each with the types that are."""
    records = [record_in(output.path) or {} for output in outputs]
    found: dict[str, set[str | None]] = defaultdict(set)
    for record in records:
        for name, type_ in record.get("types_read", {}).items():
            found[folded(name)].add(type_)
    types = {name: common_type(each) or _united(con, each) for name, each in found.items()}
    return [
        replace(output, types=types)
        for output, record in zip(outputs, records, strict=True)
        if any(types.get(folded(name), type_) != type_ for name, type_ in record.get("types_written", {}).items())
    ]


def _united(con: DuckDBPyConnection, types: set[str | None]) -> str:
    return str(con.sql(" UNION ALL ".join(f"SELECT NULL::{type_}" for type_ in sorted(map(str, types)))).types[0])


def mention_leftovers(folder: str, outputs: list[Output]) -> None:
    """Name the outputs of earlier runs whose inputs have been renamed or removed."""
    own = {output.path for output in outputs}
    others = (path for path in sorted(map(str, Path(folder).rglob("*.parquet"))) if os.path.abspath(path) not in own)
    left = [
        path
        for path in others
        if any(
            each.get("path") and not os.path.exists(each["path"]) for each in (record_in(path) or {}).get("inputs", [])
        )
    ]
    if left:
        log.warning("Still in the folder, though their inputs are gone: %s.", listed(left, 3))
