"""The record in a Parquet output of how it was made, from which a rerun decides whether to keep it."""

import hashlib
import json
import os
from typing import Any

import pyarrow.parquet as pq

from knnsql.batch.outputs import Output
from knnsql.errors import Error, listed
from knnsql.notices import warn
from knnsql.store.files import objects
from knnsql.store.files.paths import File
from knnsql.store.files.reading import file_errors
from knnsql.store.files.urls import is_url

KEY = "knnsql"
"""The key of the Parquet metadata that says how a file was made."""


def record_in(path: str) -> dict[str, Any] | None:
    """What a Parquet file says of how it was made: {} if knnsql did not make it, and None if it cannot be read."""
    try:
        if is_url(path) and not objects.exists(path):
            return None
        with objects.open_binary(path) as stream:
            return dict(json.loads((pq.read_metadata(stream).metadata or {}).get(KEY.encode(), "{}")))
    except OSError, ValueError:
        return None


def origin_of(file: File) -> dict[str, object]:
    """An input's name and path. A table has no path of its own."""
    return {"name": file.name, "path": None if file.known_format else file.path}


def state_of(file: File) -> dict[str, object]:
    """Enough to tell that a file has changed, without reading all of it. A Parquet file's end describes the rest."""
    with file_errors(file), objects.open_binary(file.path) as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(size - 65_536, 0))
        end = hashlib.sha256(stream.read()).hexdigest()
        if is_url(file.path):
            told = objects.info(file.path)
            return {"bytes": size, "etag": told.get("ETag") or told.get("etag"), "end_sha256": end}
        return {"bytes": size, "modified_ns": os.fstat(stream.fileno()).st_mtime_ns, "end_sha256": end}


def check_origin(output: Output, then: dict[str, object], now: dict[str, object]) -> None:
    """monday/part.csv and tuesday/part.csv, scored in turn, have one output. A file that has only moved keeps it."""
    if then.get("path", now["path"]) != now["path"] and any(then[key] != now[key] for key in ("bytes", "end_sha256")):
        raise Error(
            f"{output.name} holds the scores of {then['path'] or then['name']}, not of {now['name']}, and is left as "
            "it is. Give each input folder its own output folder, score the folder above them, or remove that output."
        )


def warn_of_changed_inputs(output: Output) -> None:
    """Warn when an output that is kept may lack rows. Only Parquet records its inputs."""
    recorded = (record_in(output.path) or {}).get("inputs", [])

    def is_recorded(file: File) -> bool:
        state = state_of(file)
        if file.known_format:
            state.pop("modified_ns", None)  # A table's copy has a new time in each run.
        return any(state.items() <= then.items() for then in recorded)

    if recorded and (changed := [file.name for file in output.inputs if not is_recorded(file)]):
        cause = f"{listed(changed)} changed after {output.name} was written, and --new-only keeps the old rows"
        warn(f"{cause}. Remove that output, or run without the flag.")
