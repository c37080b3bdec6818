"""The outputs of a folder as one table: a column has one type in all of them, and orphans are reported."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from duckdb import DuckDBPyConnection

from knnsql.batch.outputs import Output
from knnsql.batch.sinks import record_in
from knnsql.errors import listed
from knnsql.names import folded
from knnsql.notices import warn
from knnsql.store.files.union import common_type


def to_retype(con: DuckDBPyConnection, outputs: list[Output]) -> list[Output]:
    """The outputs that must be written again so that each column has one type, with the types to use."""
    records = [record_in(output.path) or {} for output in outputs]
    found: dict[str, set[str | None]] = defaultdict(set)
    for record in records:
        for name, type_ in record.get("types_read", {}).items():
            found[folded(name)].add(type_)
    types = {name: common_type(con, each) for name, each in found.items()}
    return [
        replace(output, types=types)
        for output, record in zip(outputs, records, strict=True)
        if any(types.get(folded(name), type_) != type_ for name, type_ in record.get("types_written", {}).items())
    ]


def warn_of_orphans(folder: str, outputs: list[Output]) -> None:
    """Name the outputs of earlier runs whose inputs have been renamed or removed."""
    own = {output.path for output in outputs}
    others = (path for path in sorted(map(str, Path(folder).rglob("*.parquet"))) if os.path.abspath(path) not in own)
    inputs = ((path, each.get("path")) for path in others for each in (record_in(path) or {}).get("inputs", []))
    if left := [path for path, source in inputs if source and not os.path.exists(source)]:
        warn(f"Still in the folder, though their inputs are gone: {listed(left, 3)}. Remove them if they are stale.")
