"""How far a job has come."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

import pyarrow.parquet as pq

from knnsql.batch.outputs import Output
from knnsql.errors import Error
from knnsql.store.files.objects import open_binary
from knnsql.store.files.paths import File

type Progress = Callable[..., None]


class RowProgress:
    """Progress in rows. Their number is estimated for text files, and put right as each output is finished."""

    def __init__(self, outputs: list[Output], progress: Progress | None) -> None:
        self.progress, self.lock = progress or (lambda **changes: None), threading.Lock()
        self.left = {each.name: sum(map(_estimated_rows, each.inputs)) if progress else 0 for each in outputs}
        self.progress(total=sum(self.left.values()))

    def advance(self, output: Output, rows: int) -> None:
        with self.lock:
            rows = min(rows, self.left[output.name])
            self.left[output.name] -= rows
        self.progress(advance=rows)


def _estimated_rows(file: File) -> int:
    """Exact for Parquet, and otherwise as the file's first lines suggest."""
    with suppress(Error, OSError, ValueError), open_binary(file.path) as stream:
        if file.format == "parquet":
            return int(pq.read_metadata(stream).num_rows)
        start, size = stream.read(65_536), stream.seek(0, os.SEEK_END)
        is_plain = not file.compression and file.format != "workbook"
        return 1 + (size * start.count(b"\n") // max(len(start), 1) if is_plain else size // 16)
    return 1
