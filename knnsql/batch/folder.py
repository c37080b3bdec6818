"""The outputs of a folder as one table: a column has one type in all of them, and orphans are reported."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from duckdb import DuckDBPyConnection

from knnsql.batch.outputs import Output
from knnsql.batch.records import record_in
from knnsql.errors import Error, listed
from knnsql.names import folded
from knnsql.notices import warn
from knnsql.store.files import objects
from knnsql.store.files.union import common_type
from knnsql.store.files.urls import absolute, check_url, is_url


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


def _is_gone(source: str) -> bool:
    with suppress(Error):  # An earlier run may have read a bucket that this one cannot.
        check_url(source)
        return not objects.exists(source)
    return False


def warn_of_orphans(folder: str, outputs: list[Output]) -> None:
    """Name the outputs of earlier runs whose inputs have been renamed or removed."""
    own = {output.path for output in outputs}
    found = objects.find(folder) if is_url(folder) else map(str, Path(folder).rglob("*.parquet"))
    others = (path for path in sorted(found) if path.endswith(".parquet") and absolute(path) not in own)
    inputs = ((path, each.get("path")) for path in others for each in (record_in(path) or {}).get("inputs", []))
    if left := [path for path, source in inputs if source and _is_gone(source)]:
        warn(f"Still in the folder, though their inputs are gone: {listed(left, 3)}. Remove them if they are stale.")
