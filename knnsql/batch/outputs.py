"""Where each input's rows go, and which input an output was made from."""

import hashlib
import os
from dataclasses import dataclass, field

from knnsql.errors import Error
from knnsql.store.files import objects
from knnsql.store.files.outputs import extension_of
from knnsql.store.files.overwrite_guard import protect_inputs
from knnsql.store.files.paths import File, has_data_extension, partitions, split_extension
from knnsql.store.files.reading import file_errors
from knnsql.store.files.urls import absolute, bucket_of, check_url, is_url, resolved


@dataclass(frozen=True)
class Output:
    """A file to write. `in_folders` are the Hive partition columns that its path holds, and so the file does not.

    `types` are those that columns must take, by their folded names, to agree with the other outputs of a folder.
    """

    name: str
    path: str
    inputs: tuple[File, ...]
    in_folders: tuple[str, ...] = ()
    types: dict[str, str] = field(default_factory=dict, compare=False)


def is_folder(output: str) -> bool:
    is_bucket = is_url(output) and output == bucket_of(output)
    return is_bucket or output.endswith(("/", os.sep)) or os.path.isdir(output) or not os.path.splitext(output)[1]


def plan_outputs(files: list[File], output: str) -> list[Output]:
    """One output for all the files or, in a folder, one for each under its path below their common folder."""
    if output in ("", "-"):
        raise Error(f"The output is {output!r}, but it must be a file or a folder. To print rows, use knnsql query.")
    check_url(output)
    if not is_folder(output):
        extension_of(output)
        return [Output(output, absolute(output), tuple(files))]
    if len({bucket_of(file.path) if is_url(file.path) else None for file in files}) > 1:
        raise Error(f"The inputs of the folder {output} must be all local, or all in one bucket. Score them in turn.")
    root = os.path.commonpath([file.root for file in files])
    # Scoring in/day=1 and later in/day=2 must not write one over the other.
    while "=" in os.path.basename(root):
        root = os.path.dirname(root)
    outputs: dict[str, Output] = {}
    for file in files:
        relative = split_extension(os.path.relpath(file.path, root))[0] + ".parquet"
        name = (
            f"{absolute(output)}/{relative.replace(os.sep, '/')}" if is_url(output) else os.path.join(output, relative)
        )
        first = outputs.setdefault(name, Output(name, absolute(name), (file,), tuple(partitions(relative))))
        if first.inputs != (file,):
            raise Error(f"{first.inputs[0].name} and {file.name} would both be written to {name}. Rename one of them.")
    return list(outputs.values())


def check_targets(written: list[str], read: list[str]) -> None:
    """No output may be an input, be named twice, or lie in an input folder, where the next run would read it."""
    for name in written:
        check_url(name)
    protect_inputs(written, read)
    folders = {os.path.realpath(name) + os.sep: name for name in read if os.path.isdir(name)}
    folders |= {absolute(name) + "/": name for name in read if is_url(name) and not has_data_extension(name)}
    seen = set()
    for name in written:
        if (path := resolved(name)) in seen:
            raise Error(f"{name} is named for two outputs. Give each its own name.")
        seen.add(path)
        for folder in filter(path.startswith, folders):
            raise Error(f"The output {name} is inside the input folder {folders[folder]}. Write to a path outside it.")


def origin_of(file: File) -> dict[str, object]:
    """An input's name and path. A table has no path of its own."""
    return {"name": file.name, "path": None if file.known_format else file.path}


def refuse_other_origin(output: Output, then: dict[str, object], now: dict[str, object]) -> None:
    """monday/part.csv and tuesday/part.csv, scored in turn, have one output. A file that has only moved keeps it."""
    if then.get("path", now["path"]) != now["path"] and any(then[key] != now[key] for key in ("bytes", "end_sha256")):
        raise Error(
            f"{output.name} holds the scores of {then['path'] or then['name']}, not of {now['name']}, and is left as "
            "it is. Give each input folder its own output folder, score the folder above them, or remove that output."
        )


def changed_inputs(output: Output, recorded: list[dict[str, object]]) -> list[str]:
    """The names of the inputs that are not as the output records them. A table's copy has a new time in each run."""

    def is_recorded(file: File) -> bool:
        state = state_of(file)
        if file.known_format:
            state.pop("modified_ns", None)
        return any(state.items() <= then.items() for then in recorded)

    return [file.name for file in output.inputs if not is_recorded(file)]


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
