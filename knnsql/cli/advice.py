"""Messages give their way out as SQL's arguments. A command that has flags of those names shows the flags instead."""

import csv
import io
import logging
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from knnsql.cli.flags import spelled
from knnsql.errors import Error, words_of
from knnsql.notices import log

_TEXT = r"'(?:[^']|'')*'"
_ITEM = rf"({_TEXT})(?:: ({_TEXT}))?"
_ARGUMENT = re.compile(rf"\b(\w+) := (\d+(?:\.\d+)?|{_TEXT}|[\[{{](?:{_TEXT}|[:, ])+[\]}}])")


def _flag_value(value: str) -> str:
    """A SQL number, text, list or struct as one word of a command line."""
    items = ["=".join(text[1:-1].replace("''", "'") for text in item if text) for item in re.findall(_ITEM, value)]
    if value[0] not in "[{":
        return shlex.quote(items[0]) if items else value
    csv.writer(line := io.StringIO(), lineterminator="").writerow(items)
    return shlex.quote(line.getvalue())


def with_flags(message: str, names: Collection[str]) -> str:
    """The message with each argument that is among `names` as a flag that can be pasted."""
    return _ARGUMENT.sub(lambda it: f"{spelled(it[1])} {_flag_value(it[2])}" if it[1] in names else it[0], message)


@contextmanager
def advising_flags(names: Collection[str]) -> Iterator[None]:
    """Within the block, warnings and errors give these options as flags."""

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = with_flags(record.getMessage(), names), None
        return True

    log.addFilter(reword)
    try:
        yield
    except Exception as error:
        if (reworded := with_flags(words := words_of(error), names)) != words:
            raise Error(reworded) from error
        raise
    finally:
        log.removeFilter(reword)
