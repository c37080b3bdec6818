"""Which outputs of an earlier run a job keeps.

A stored score is the record of a decision. Its row may have become an example since, and would then vote on itself. So
in a folder only a changed input, or --rescore, replaces one.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from knnsql.batch.outputs import Output
from knnsql.batch.records import check_origin, is_unchanged, record_in, warn_of_changed_inputs
from knnsql.errors import Error, counted, listed
from knnsql.notices import warn
from knnsql.store.files import objects


@dataclass(frozen=True)
class Reruns:
    """`now` is how this run would describe its model and options in a record."""

    now: dict[str, Any]
    into_folder: bool
    new_only: bool
    rescore: bool
    has_registered_metric: bool

    def check_columns(self, output: Output) -> None:
        """Refuse options that would put outputs with other columns beside one that is kept."""
        if self.new_only or self.rescore or not self.into_folder:
            return
        flags, then = _column_flags(self.now), None
        with suppress(Error):  # An input or a bucket that cannot be read fails its own output.
            earlier = record_in(output.path)
            if earlier and _column_flags(earlier) != flags and is_unchanged(output.inputs[0], earlier["inputs"][0]):
                then = _column_flags(earlier)
        if then is not None:
            raise Error(
                f"{output.name} was written with {then or 'the default columns'}, but this run asks for "
                f"{flags or 'the default columns'}, so the folder's columns would differ. Give the same options, "
                "write to another folder, or replace the earlier scores with --rescore."
            )

    def kept(self, output: Output) -> dict[str, Any] | None:
        """What the summary says of an output that is kept, or None if it is to be written."""
        if not (self.into_folder or self.new_only) or not objects.exists(output.path):
            return None
        earlier = record_in(output.path)
        if earlier == {} and not self.new_only:
            raise Error(f"{output.name} was not written by knnsql score, and is left as it is. Move it away first.")
        if earlier and self.into_folder:
            check_origin(output, earlier["inputs"][0])
        is_outdated = bool(earlier and self._is_outdated(earlier))
        if self.new_only:
            warn_of_changed_inputs(output, earlier or {})
        elif not earlier or not is_unchanged(output.inputs[0], earlier["inputs"][0]):
            return None
        # A registered metric can change through anything that it calls or reads.
        if self.rescore and (is_outdated or self.has_registered_metric):
            return None
        return {"status": "skipped", "outdated": is_outdated}

    def _is_outdated(self, earlier: dict[str, Any]) -> bool:
        then, now = _deciding(earlier), _deciding(self.now)
        # An older record lacks the options that have been added since.
        return any(then[key] != now[key] for key in then.keys() & now.keys())


def _deciding(record: dict[str, Any]) -> dict[object, object]:
    """All that a record says of how its scores came about."""
    found: dict[object, object] = {key: record[key] for key in ("model", "examples_hash", "time_zone")}
    found |= {(part, key): value for part in ("definition", "options") for key, value in record[part].items()}
    found.pop(("options", "max_unscored"), None)
    return found


def _column_flags(record: dict[str, Any]) -> str:
    """The flags that decide which columns a job adds."""
    options = record["options"]
    flags = [f"--{name}" for name in ("proba", "neighbors", "coverage") if options.get(name)]
    if options["prefix"]:
        flags.append(f"--prefix {options['prefix']}")
    return " ".join(flags)


def warn_of_outdated(results: list[dict[str, Any]]) -> None:
    if names := [result["output"] for result in results if result.get("outdated")]:
        warn(
            f"Kept {counted(len(names), 'output')} that an earlier model, or other options, scored: "
            f"{listed(names, 3)}. To replace those scores, give --rescore."
        )
