"""What the shell's .help says of a SQL function, from its declaration."""

from dataclasses import fields

from knnsql.functions.declarations import SCALAR_FUNCTIONS, TABLE_FUNCTIONS
from knnsql.names import resolve
from knnsql.options import Options

# These arguments are no options of a model, or mean something else outside knn_fit.
_MEANINGS = {
    "model": "The model, if not the default one.",
    "replace": "Whether to replace a model of that name.",
    "reading": "How files are read, as in {encoding: 'cp1252'}.",
    "k": "The number of neighbours.",
}


def help_for(function: str) -> str:
    """A call of the function, and a line for each of its optional arguments."""
    known = [f"knn_{name}" for name in (*TABLE_FUNCTIONS, *SCALAR_FUNCTIONS, "distance")]
    function = resolve("function", function, known)
    name = function.removeprefix("knn_")
    if name == "distance":
        return f"SELECT {function}(list, list)"
    if name in SCALAR_FUNCTIONS:
        return f"SELECT {function}(feature, …, k, model := …)\nSELECT {function}(row, k, model := …)"
    declared = TABLE_FUNCTIONS[name]
    options = {option.name: option.metadata["help"] for option in fields(Options)}
    meanings = _MEANINGS | options if name == "fit" else options | _MEANINGS
    arguments = [*declared.required, "argument := …"] if declared.optional else declared.required
    lines = (f"  {each:16}{meanings.get(each, '')}".rstrip() for each in declared.optional)
    return "\n".join([f"FROM {function}({', '.join(arguments)})", *lines])
