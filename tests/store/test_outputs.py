"""An output is whole or absent, and holds the values that it was given."""

import datetime
import os

import duckdb
import openpyxl
import pyarrow.parquet as pq
import pytest

from knnsql import Error
from knnsql.store.outputs import write


@pytest.mark.parametrize("extension", ["parquet", "CSV", "tsv", "json", "jsonl"])
def test_each_format_reads_back(tmp_path, extension):
    con, path = duckdb.connect(), tmp_path / "new" / f"it's.{extension}"
    assert write(con.sql("SELECT range AS n, 'a,\"b' AS t FROM range(2)"), path) == 2
    assert con.execute("FROM query_table(?)", [f'"{path}"']).fetchall() == [(0, 'a,"b'), (1, 'a,"b')]
    assert os.listdir(path.parent) == [path.name]


def test_parquet_carries_metadata(tmp_path):
    con = duckdb.connect()
    write(con.sql("SELECT 1"), tmp_path / "o.parquet", {"key": "it's \\x41 é"})
    assert pq.read_metadata(tmp_path / "o.parquet").metadata[b"key"].decode() == "it's \\x41 é"


def test_a_sheet_keeps_text_as_text(tmp_path):
    con = duckdb.connect()
    values = "'=1+1' AS \"=a\", '0042', '<r>x</r>', 9007199254740993, 2.5, DATE '2024-01-02', [1], NULL, 'nan'::DOUBLE"
    write(con.sql(f"SELECT {values}"), tmp_path / "o.xlsx")
    header, row = openpyxl.load_workbook(tmp_path / "o.xlsx").active.rows
    day = datetime.datetime(2024, 1, 2)
    assert [cell.value for cell in row] == [
        "=1+1",
        "0042",
        "<r>x</r>",
        "9007199254740993",
        2.5,
        day,
        "[1]",
        None,
        "nan",
    ]
    assert header[0].data_type == row[0].data_type == "s"


@pytest.mark.parametrize("name", ["o.csv", "o.parquet", "o.xlsx"])
def test_a_failure_leaves_the_earlier_output(tmp_path, name):
    con = duckdb.connect()
    (tmp_path / name).write_text("earlier")
    with pytest.raises(Exception, match="late"):
        write(con.sql("SELECT if(range < 5000, range, error('late')) FROM range(6000)"), tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_text() == "earlier"


def test_an_unknown_format_and_an_impossible_place_are_named(tmp_path):
    con = duckdb.connect()
    with pytest.raises(Error, match="Did you mean '.parquet'"):
        write(con.sql("SELECT 1"), tmp_path / "o.parqet")
    (tmp_path / "file").touch()
    with pytest.raises(Error, match="Cannot write .*file/o.csv"):
        write(con.sql("SELECT 1"), tmp_path / "file" / "o.csv")


def test_writing_leaves_no_view_behind(tmp_path):
    con = duckdb.connect()
    write(con.sql("SELECT 1"), tmp_path / "o.csv")
    assert con.sql("SHOW ALL TABLES").fetchall() == []
    with pytest.raises(duckdb.Error, match="broken"):
        write(con.sql("SELECT if(range, error('broken'), 0) FROM range(2)"), tmp_path / "o.csv")
    assert con.sql("SHOW ALL TABLES").fetchall() == []
