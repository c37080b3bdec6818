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

_END_BYTES = 65_536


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
        stream.seek(max(size - _END_BYTES, 0))
        end = hashlib.sha256(stream.read()).hexdigest()
        if is_url(file.path):
            told = objects.info(file.path)
            return {"bytes": size, "etag": told.get("ETag") or told.get("etag"), "end_sha256": end}
        return {"bytes": size, "modified_ns": os.fstat(stream.fileno()).st_mtime_ns, "end_sha256": end}


def checksum_of(file: File) -> dict[str, object]:
    """What tells a file that was only touched, copied or uploaded again from one that has changed.

    An ETag cannot: in Azure and Google Cloud, and in S3 with other part sizes or with KMS, each upload has a new one.
    """
    with file_errors(file), objects.open_binary(file.path) as stream:
        return {"sha256": hashlib.file_digest(stream, "sha256").hexdigest()}  # type: ignore[call-overload]


def _ends_alike(then: dict[str, Any], now: dict[str, object]) -> bool:
    return all(then[key] == now[key] for key in ("bytes", "end_sha256"))


def is_unchanged(file: File, then: dict[str, Any]) -> bool:
    """Whether a file holds what a record says. It is read whole only if just its time or ETag has changed."""
    now = state_of(file)
    if not _ends_alike(then, now):
        return False
    if now.items() <= then.items() or then["bytes"] <= _END_BYTES:
        return True
    if "sha256" in then:
        return checksum_of(file)["sha256"] == then["sha256"]
    return bool(file.known_format)  # A table's copy has a new time in each run.


def check_origin(output: Output, then: dict[str, Any]) -> None:
    """monday/part.csv and tuesday/part.csv, scored in turn, have one output. A file that has only moved keeps it."""
    [file] = output.inputs
    path = origin_of(file)["path"]
    if then.get("path", path) != path and not _ends_alike(then, state_of(file)):
        raise Error(
            f"{output.name} holds the scores of {then['path'] or then['name']}, not of {file.name}, and is left as "
            "it is. Give each input folder its own output folder, score the folder above them, or remove that output."
        )


def warn_of_changed_inputs(output: Output, record: dict[str, Any]) -> None:
    """Warn when an output that is kept may lack rows. Only Parquet records its inputs."""

    def is_recorded(file: File) -> bool:
        state = state_of(file)
        return any(_ends_alike(then, state) and is_unchanged(file, then) for then in record["inputs"])

    if record and (changed := [file.name for file in output.inputs if not is_recorded(file)]):
        cause = f"{listed(changed)} changed after {output.name} was written, and --new-only keeps the old rows"
        warn(f"{cause}. Remove that output, or run without the flag.")
