"""Appending files to a table changes no value."""

from decimal import Decimal

import duckdb
import pytest
from sample_files import save, save_parts

import knnsql
from knnsql import Error
from knnsql.store import files, tables

LONG = 2**53 + 1

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize("texts", [[f"x\n{LONG}\n0.5\n"], [f"x\n{LONG}\n", "x\n0.5\n"]])
def test_appending_rounds_no_whole_number(texts):
    con = duckdb.connect()
    con.execute("CREATE TABLE t(x BIGINT)")
    with pytest.raises(Error, match=f"would change or reject the new value '{LONG}'"):
        tables.select_to_append(con, "t", [save_parts(*texts)], files.ReadOptions())


@pytest.mark.usefixtures("tiny_model")
def test_appending_to_a_decimal_keeps_every_digit(con):
    con.execute("CREATE TABLE t(id INT, amount DECIMAL(20, 2))")
    save("a.csv", "id,amount\n1,123456789012345678.91\n2,1.5\n")
    tables.load(con, "t", tables.select_to_append(con, "t", ["a.csv"], files.ReadOptions()), True)
    assert con.sql("SELECT amount FROM t").fetchall() == [(Decimal("123456789012345678.91"),), (Decimal("1.5"),)]


@pytest.mark.usefixtures("tiny_model")
def test_an_append_does_not_respell_an_id(con, tmp_path):
    con.execute("CREATE TABLE t AS SELECT 1.1::DOUBLE AS id, 1.5::DOUBLE AS x")
    path = tmp_path / "more.csv"
    path.write_text("id,x\n1.10,2.50\n")
    with pytest.raises(knnsql.Error, match=r"'1\.10'.*TYPE VARCHAR"):
        tables.select_to_append(con, "t", [str(path)], files.ReadOptions())
    path.write_text("id,x\n1.2,2.50\n")
    assert con.sql(tables.select_to_append(con, "t", [str(path)], files.ReadOptions())).fetchall() == [(1.2, 2.5)]


@pytest.mark.usefixtures("tiny_model")
def test_appending_makes_no_whole_number_of_a_code(con):
    con.execute("CREATE TABLE t(sku BIGINT, size DOUBLE)")
    select = tables.select_to_append(con, "t", [save("a.csv", "sku,size\n7,1E5\n")], files.ReadOptions())
    assert con.sql(select).fetchall() == [(7, 100_000)]
    with pytest.raises(Error, match="'sku'.*'1E5'"):
        tables.select_to_append(con, "t", [save("a.csv", "sku,size\n1E5,7\n")], files.ReadOptions())
