"""The one error that knnsql raises, and the phrases that its messages share."""

import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
lazy import difflib

NAMED_WITH_COLON = "Name an argument with := and not with =, as in label := 'overdue' or k := 3."


class Error(Exception):
    """Something a user can put right. The message gives the value, what was expected and the way out."""


def listed(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def counted(count: int, thing: str) -> str:
    """A count with its noun: 1 row, 2,000 rows."""
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def unknown(kind: str, name: object, choices: Iterable[str], where: str = "") -> Error:
    """The error for a name that is not among `choices`, with the closest one."""
    by_lower = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[closest[0]]!r}?" if closest else ""
    known = f" Choose from {listed(by_lower.values())}." if by_lower else ""
    return Error(f"There is no {kind} {name!r}{where and ' in ' + where}.{hint}{known}")


def words_of(error: BaseException, statement: str = "") -> str:
    """An error's message in knnsql's own words, without what DuckDB wraps around an error in a knn function.

    DuckDB does not say which argument of a table function it refuses, so that is looked for in the `statement`.
    """
    text = str(error)
    statement = statement or text.partition("\nLINE ")[2]
    if ours := re.search(
        r"(?:UDF|exception occurred[^\n]*?): (?:Bad\w+|Error): (.*?)(?:\n\nAt:\n|\n\nLINE \d+:|$)", text, re.S
    ):
        return ours[1]
    if ours := re.search(
        r"Traceback \(most recent call last\):.*\nknnsql[\w.]*\.(?:Error|Denied): ([^\n]*)", text, re.S
    ):
        return ours[1]  # From the file system through which DuckDB reads buckets.
    if column := re.search(r'Table function "query" does not support lateral .*? column "(.*?)"', text):
        return (
            f"A knn function was given the column {column[1].rpartition('.')[2]!r} where it needs a constant. Write a "
            "model, a source or an option as a constant, as in model := 'risk', with one call for each model."
        )
    if _is_option_with_equals(text):
        first, _, rest = text.partition("\n")
        return f"{first.rstrip('.!')}. {NAMED_WITH_COLON}\n{rest}".rstrip()
    table = re.search(r"Table with name (\w+) does not exist", text)
    if table and re.search(rf"(?i)knn_outliers\(\s*'{table[1]}'", statement):
        return f"There is no table {table[1]!r} to find outliers in. To name a model, write model := {table[1]!r}."
    if call := re.search(
        r"Macro (knn_[a-z_]+)\(\) does not support the supplied.*?Candidate macros:\s*(.*)", text, re.S
    ):
        signature = call[2].partition("\n")[0]
        taken, needed = re.findall(r'(\w+)"? :=', signature), re.findall(r'(?:\(|, )"?(\w+)"?(?=[,)])', signature)
        written = statement.lower()
        given = re.findall(r'(\w+)"?\s*(?::=|=>)', written[max(written.find(call[1]), 0) :])
        strays = [name for name in given if name not in taken + needed]
        # A statement may also name the arguments of other functions.
        wrong = max(strays, key=lambda name: bool(difflib.get_close_matches(name, taken)), default=None)
        taken = [name for name in taken if not re.fullmatch(r"f\d+", name)]
        if wrong:
            return str(unknown("option", wrong, taken, call[1]))
        first = "the features or a row" if needed == ["f1"] else listed(needed)
        takes = filter(None, [first, f"the options {listed(taken, 40)}" if taken else ""])
        return f"{call[1]} takes {', and '.join(takes) or 'no arguments'}. Check the call's names against those."
    return text


def _is_option_with_equals(text: str) -> bool:
    """DuckDB takes k = 3 for a comparison, whose k is a column or, in a table function, the text 'k'."""
    if NAMED_WITH_COLON in text:
        return False
    if re.search(r'Macro "?knn_\w+"?\(\) has positional argument following named', text):
        return True
    name = re.search(r"""(?:Could not convert string '|Referenced column ")(\w+)""", text)
    return bool(name and re.search(rf"knn_\w+\((?:[^()]*,)?\s*{name[1]}\s*=[^>]", text))


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an optional extra, or say which extra is missing."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"This needs knnsql's {extra!r} extra, which is not installed ({error}). "
            f"Install knnsql again with [{extra}] after its path, as in pip install '.[{extra}]' in a clone."
        ) from error
