"""Where each input's rows go."""

import os
from dataclasses import dataclass, field

from knnsql.errors import Error
from knnsql.store.files.outputs import extension_of
from knnsql.store.files.overwrite_guard import protect_inputs
from knnsql.store.files.paths import File, has_data_extension, partitions, split_extension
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
