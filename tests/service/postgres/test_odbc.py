"""PostgreSQL's ODBC driver, through pyodbc."""

from contextlib import closing
from decimal import Decimal

import pytest
from programs import TOKEN

from .catalog_samples import PREDICTION, TABLES

pytestmark = pytest.mark.drivers


def connect(server, password=TOKEN, options=""):
    import pyodbc

    address = f"Server=127.0.0.1;Port={server.pg_port};Database=anything"
    return pyodbc.connect(f"Driver={{PostgreSQL Unicode}};{address};Uid=me;Pwd={password};Protocol=7.4-1;{options}")


@pytest.fixture
def odbc(samples):
    with closing(connect(samples)) as con:
        yield con.cursor()


def test_a_wrong_password(samples):
    import pyodbc

    with pytest.raises(pyodbc.OperationalError, match="password"):
        connect(samples, "guess")


def test_lists_tables(odbc):
    assert [row.table_name for row in odbc.tables(schema="main", tableType="TABLE")] == TABLES
    assert [row.table_name for row in odbc.tables(tableType="VIEW")] == ["large_loans"]
    assert [row.table_schem for row in odbc.tables(schema="%", table=r"old\_%")] == ["archive"]


def test_lists_columns(odbc):
    columns = odbc.columns("loans").fetchall()
    assert [(row.column_name, row.type_name, row.nullable) for row in columns] == [
        ("id", "int8", 0),
        ("branch", "int4", 1),
        ("amount", "numeric", 1),
        ("Paid On", "timestamptz", 1),
        ("rates", "_float8", 1),
    ]
    assert (columns[2].column_size, columns[2].decimal_digits, columns[2].column_def) == (9, 2, "100")


def test_lists_keys(odbc):
    assert [row.column_name for row in odbc.primaryKeys("old_loans", schema="archive")] == ["year", "id"]
    keys = odbc.foreignKeys(foreignTable="loans")
    assert [(row[2], row[3], row[7]) for row in keys] == [("branches", "id", "branch")]


def test_lists_indexes(odbc):
    indexes = [(row.index_name, row.column_name) for row in odbc.statistics("loans")]
    assert indexes == [("loans_id_pkey", "id"), ("by_amount", "amount"), ("by_amount", "Paid On")]


@pytest.mark.parametrize(("age", "income", "expected"), [(42, 34.0, "Yes"), (25, 80, "No")])
def test_predicts_with_parameters(odbc, age, income, expected):
    assert odbc.execute(PREDICTION.format("?::DOUBLE", "?::DOUBLE"), age, income).fetchval() == expected


def test_rolls_back_a_write(odbc):
    assert odbc.execute("INSERT INTO pg_notes VALUES (?)", "naïve").rowcount == 1
    assert odbc.execute("SELECT note FROM pg_notes").fetchval() == "naïve"
    odbc.rollback()
    assert odbc.execute("SELECT count(*) FROM pg_notes").fetchval() == 0


def test_parameters_that_the_driver_writes_into_the_statement(samples):
    with closing(connect(samples, options="UseServerSidePrepare=0")) as con:
        cursor = con.execute("INSERT INTO pg_notes VALUES (?)", "kept")
        assert cursor.execute(PREDICTION.format("?", "?"), 42, 34.0).fetchval() == "Yes"
        assert cursor.execute("SELECT note FROM pg_notes").fetchval() == "kept"
        assert [row.column_name for row in cursor.columns("branches")] == ["id", "city"]


def test_an_error_is_readable(odbc):
    import pyodbc

    with pytest.raises(pyodbc.ProgrammingError, match="42P01.*nowhere does not exist"):
        odbc.execute("SELECT * FROM nowhere")
    assert odbc.execute("SELECT 1").fetchval() == 1


def test_what_the_driver_would_misspell_can_be_written_another_way(odbc):
    query = "SELECT from_hex(?), struct_pack(age := ?::DOUBLE)"
    assert tuple(odbc.execute(query, b"\0ab".hex(), Decimal("1.5")).fetchone()) == (b"\0ab", '{"age":1.5}')


def test_bytes_keep_their_value(odbc):
    assert odbc.execute("SELECT hex(?::BLOB)", b"\0ab").fetchval() == "006162"
