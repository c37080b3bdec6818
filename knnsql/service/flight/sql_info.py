"""Answers to GetSqlInfo and GetXdbcTypeInfo: the server's capabilities and its SQL types."""

from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql import __version__
from knnsql.service.config import ServerConfig
from knnsql.service.flight import catalog

# The members of the union that holds a value, in the order of their type codes.
_VALUE_TYPES = {
    "string_value": pa.string(),
    "bool_value": pa.bool_(),
    "bigint_value": pa.int64(),
    "int32_bitmask": pa.int32(),
    "string_list": pa.list_(pa.string()),
    "int32_to_int32_list_map": pa.map_(pa.int32(), pa.list_(pa.int32())),
}
_CODES = {str: 0, bool: 1, int: 3, list: 4, dict: 5}
_INT64_CODE = 2
_LIMITS = [*range(541, 556), *range(557, 562)]  # The SQL_MAX_ values, which are int64. 0 means no limit.
_NUMBERS, _TEXTS, _TIMES = [0, 2, 5, 6, 7, 12, 13, 14, 17], [3, 11, 19], [4, 8, 9, 15, 16]  # SqlSupportsConvert

# Each type's code and size in JDBC and ODBC.
_SQL_TYPES = {
    "BOOLEAN": (-7, 1),
    "TINYINT": (-6, 3),
    "BIGINT": (-5, 19),
    "BLOB": (-3, None),
    "DECIMAL": (3, 38),
    "INTEGER": (4, 10),
    "SMALLINT": (5, 5),
    "FLOAT": (7, 7),
    "DOUBLE": (8, 15),
    "VARCHAR": (12, None),
    "DATE": (91, 10),
    "TIME": (92, 15),
    "TIMESTAMP": (93, 26),
}
_TYPE_INFO = catalog.schema(
    "type_name! data_type:int! column_size:int literal_prefix literal_suffix create_params:texts nullable:int! "
    "case_sensitive:bool! searchable:int! unsigned_attribute:bool fixed_prec_scale:bool! auto_increment:bool "
    "local_type_name minimum_scale:int maximum_scale:int sql_data_type:int! datetime_subcode:int num_prec_radix:int "
    "interval_precision:int"
)


def sql_info(con: DuckDBPyConnection, request: Any, config: ServerConfig) -> pa.Table:
    """The facts asked for, or all of them, by their numbers in Flight SQL's SqlInfo."""
    keywords = con.execute("SELECT upper(keyword_name) FROM duckdb_keywords() WHERE keyword_category = 'reserved'")
    facts: dict[int, Any] = {
        0: "knnsql",  # server name
        1: __version__,
        2: pa.__version__,
        3: not config.write,  # read-only
        4: True,  # SQL
        5: False,  # Substrait
        8: 1,  # transactions, but no savepoints
        9: False,  # no action that cancels: a client cancels the call itself
        10: config.write,  # bulk ingest
        11: config.write,  # transactions in ingest
        100: 0,  # prepared statements never expire
        101: min(int(config.transaction_timeout * 1000), 2**31 - 1),
        500: False,  # CREATE CATALOG
        501: config.write,  # CREATE SCHEMA
        502: config.write,  # CREATE TABLE
        503: 1,  # names match in any letter case
        504: '"',  # the quote around names
        505: 1,  # quoted names match in any letter case too
        506: True,  # every listed table can be read
        507: 3,  # NULLs sort last
        508: [word for (word,) in keywords.fetchall()],
        509: ["ABS", "CEILING", "EXP", "FLOOR", "LN", "LOG10", "MOD", "POWER", "ROUND", "SIGN", "SQRT"],
        510: ["CONCAT", "LCASE", "LEFT", "LENGTH", "LTRIM", "REPLACE", "RIGHT", "RTRIM", "SUBSTRING", "UCASE"],
        511: ["IFNULL"],
        512: ["DAYOFMONTH", "HOUR", "MINUTE", "MONTH", "NOW", "QUARTER", "SECOND", "WEEK", "YEAR"],
        513: "\\",  # the escape in a search pattern
        514: "",  # further characters in plain names
        515: True,  # column aliases
        516: True,  # NULL plus a value is NULL
        517: {  # casts
            **dict.fromkeys(_NUMBERS, _NUMBERS + _TEXTS),
            **dict.fromkeys(_TEXTS, _NUMBERS + _TEXTS + _TIMES),
            **dict.fromkeys(_TIMES, _TEXTS),
        },
        # table aliases, expressions and other columns in ORDER BY, LIKE ... ESCAPE, NOT NULL, constraints
        **dict.fromkeys([518, 520, 521, 523, 524, 527], True),
        519: False,  # an alias must differ from its table's name
        522: 0b11,  # GROUP BY columns that are not selected
        525: 0b11,  # ODBC's minimum and core grammars
        526: 0b1,  # entry-level SQL-92
        528: 2,  # full outer joins
        529: "schema",
        530: "macro",
        531: "database",
        532: True,  # the catalog comes first in a name
        **dict.fromkeys([533, 534], 0b11),  # schemas and catalogs in calls and indexes; there are no privileges
        535: 0,  # positioned updates
        **dict.fromkeys([536, 537], False),  # SELECT FOR UPDATE, stored procedures
        538: 0b1111,  # subqueries of every kind
        539: True,  # correlated subqueries
        540: 0b11,  # UNION and UNION ALL
        **dict.fromkeys(_LIMITS, 0),
        556: True,  # the row size counts BLOBs
        562: 3,  # snapshot isolation, which is closest to REPEATABLE READ
        563: True,  # transactions
        564: 1 << 3,  # the one isolation level
        **dict.fromkeys([565, 566], False),  # DDL commits its transaction, or is ignored in one
        **dict.fromkeys([567, 569], 0b10),  # results are forward-only and read-only
        **dict.fromkeys([568, 570, 571], 0),
        572: True,  # batch updates
        **dict.fromkeys([573, 574, 575, 576], False),  # savepoints, callable statements and LOB locators
    }
    facts = {number: value for number, value in facts.items() if not request.info or number in request.info}
    members: list[list[Any]] = [[] for _ in _VALUE_TYPES]
    codes, offsets = [_INT64_CODE if number in _LIMITS else _CODES[type(value)] for number, value in facts.items()], []
    for code, value in zip(codes, facts.values(), strict=True):
        offsets.append(len(members[code]))
        members[code].append(value)
    children = [pa.array(member, kind) for member, kind in zip(members, _VALUE_TYPES.values(), strict=True)]
    values = pa.UnionArray.from_dense(
        pa.array(codes, pa.int8()), pa.array(offsets, pa.int32()), children, list(_VALUE_TYPES)
    )
    columns = pa.schema([pa.field("info_name", pa.uint32(), False), pa.field("value", values.type, False)])
    return pa.table([pa.array(list(facts), pa.uint32()), values], schema=columns)


def type_info(request: Any) -> pa.Table:
    """The main SQL types, or the one asked for."""
    rows = []
    for name, (code, size) in _SQL_TYPES.items():
        is_number, is_datetime, is_decimal = code in (-6, -5, 3, 4, 5, 7, 8), code > 90, name == "DECIMAL"
        quote = None if is_number or name == "BOOLEAN" else "'"
        row = {"type_name": name, "data_type": code, "column_size": size, "nullable": 1, "searchable": 3}
        row |= {"literal_prefix": quote, "literal_suffix": quote, "case_sensitive": name == "VARCHAR"}
        row |= {"fixed_prec_scale": False, "sql_data_type": 9 if is_datetime else code}
        row |= {"unsigned_attribute": False, "auto_increment": False, "num_prec_radix": 10} if is_number else {}
        row |= {"datetime_subcode": code - 90} if is_datetime else {}
        row |= {"create_params": ["precision", "scale"], "minimum_scale": 0, "maximum_scale": 38} if is_decimal else {}
        if not request.HasField("data_type") or request.data_type == code:
            rows.append(row)
    return pa.Table.from_pylist(rows, _TYPE_INFO)
