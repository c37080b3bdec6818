"""Errors and warnings as PostgreSQL's messages, each with a fitting SQLSTATE."""

import re

from pygwire.messages import ErrorResponse, NoticeResponse

from knnsql.service.status import StatusError, status_of


class SqlError(StatusError):
    """An error whose code is a SQLSTATE already."""


class Fatal(SqlError):
    """One that ends the connection."""


def unsupported(message: str) -> SqlError:
    return SqlError("0A000", message)


_CHANGED = "The statement's columns have changed since it was prepared. Prepare it again."


def changed_result() -> SqlError:
    return unsupported(_CHANGED)


# By the start of DuckDB's message, which is all that is left of an error's kind once it has crossed an Arrow stream.
_BY_MESSAGE = {
    "This server is read-only": "25006",
    "Parser Error": "42601",
    "Catalog Error: Table with name .* does not exist": "42P01",
    "Catalog Error: .*Function with name .* does not exist": "42883",
    "Catalog Error: Schema with name .* does not exist": "3F000",
    "Catalog Error: .* already exists": "42P07",
    "Catalog Error": "42704",
    "Binder Error: (Referenced column|.* does not have a column)": "42703",
    "Binder Error: (No function matches|Could not choose)": "42883",
    "Binder Error": "42000",
    "Constraint Error: NOT NULL": "23502",
    "Constraint Error: CHECK": "23514",
    "Constraint Error: .*foreign key": "23503",
    "(Constraint|Transaction\\w*) Error: .*[Dd]uplicate key": "23505",
    "Constraint Error": "23000",
    "Out of Range Error|Conversion Error: .* out of range": "22003",
    "Conversion Error": "22P02",
    "IO Error": "58030",
}
_BY_CODE = {
    "ABORTED": "40001",
    "CANCELLED": "57014",
    "DEADLINE_EXCEEDED": "57014",
    "INTERNAL": "XX000",
    "INVALID_ARGUMENT": "22023",
    "NOT_FOUND": "25P03",
    "PERMISSION_DENIED": "42501",
    "RESOURCE_EXHAUSTED": "53000",
    "UNAVAILABLE": "57P01",
    "UNIMPLEMENTED": "0A000",
}
# What to write instead of a habit from PostgreSQL, by the start of DuckDB's message.
_HINTS = {
    r"Catalog Error: Type with name (small|big)?serial\b": (
        "DuckDB has no SERIAL. Use a sequence and DEFAULT nextval('name'). In SQLAlchemy, give the key a Sequence, or "
        "autoincrement=False."
    ),
    r"Catalog Error: Type with name jsonb\b": "Use JSON.",
    'Catalog Error: .*schema ("public"|with name public) does not exist': "The default schema is main.",
    r"Binder Error: UNNEST\(\) can only be applied to .* not VARCHAR": (
        "A list that is sent without a type is text here. In psycopg, write %b for a list of strings."
    ),
}


def response(error: Exception) -> ErrorResponse:
    status = status_of(error)
    by_message = (state for start, state in _BY_MESSAGE.items() if re.match(start, str(status)))
    state = next(by_message, _BY_CODE.get(status.code, status.code))
    fields = _fields("FATAL" if isinstance(error, Fatal) else "ERROR", state, str(status))
    for start, hint in _HINTS.items():
        if re.match(start, str(status), re.IGNORECASE):
            fields["H"] = hint
    # JDBC prepares a statement again if it sees this routine.
    return ErrorResponse(fields=fields | ({"R": "RevalidateCachedQuery"} if str(status) == _CHANGED else {}))


def notice(message: str) -> NoticeResponse:
    return NoticeResponse(fields=_fields("WARNING", "01000", message))


def _fields(severity: str, state: str, message: str) -> dict[str, str]:
    return {"S": severity, "V": severity, "C": state, "M": message.replace("\0", "\\0")}
