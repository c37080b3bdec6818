"""An output is complete or absent, and holds the values that it was given."""

import datetime
import json
import os
import resource
import stat
import subprocess
from pathlib import Path

import duckdb
import openpyxl
import psutil
import pyarrow.parquet as pq
import pytest
from programs import KNNSQL, run

from knnsql import Error, score
from knnsql.store.files.outputs import atomic_write, write

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.usefixtures("tiny_model")
def test_json_has_null_for_nan_and_parquet_keeps_a_sum(con):
    write(con.sql("SELECT 'nan'::DOUBLE AS a, [{'b': 'inf'::DOUBLE, 'c': 1.5::DOUBLE}] AS d"), "o.json")
    assert json.loads(Path("o.json").read_text()) == [{"a": None, "d": [{"b": None, "c": 1.5}]}]
    write(con.sql(f"SELECT sum({2**62 + 1}) FROM range(3)"), "o.parquet")
    assert con.sql("FROM 'o.parquet'").fetchall() == [(3 * (2**62 + 1),)]


@pytest.mark.usefixtures("tiny_model")
def test_a_failed_query_is_not_taken_for_a_failed_write(con):
    with pytest.raises(duckdb.ConversionException):
        write(con.sql("SELECT ('a.partial' || range)::INT FROM range(1)"), "o.csv")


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


@pytest.mark.parametrize("url", ["http://127.0.0.1/x.parquet", "ftp://127.0.0.1/out/", Path("http://127.0.0.1/x.csv")])
@pytest.mark.usefixtures("tiny_model")
def test_another_kind_of_url_is_refused(con, url):
    for attempt in (
        lambda: write(con.sql("SELECT 1"), url),
        lambda: score(con, "train.csv", url),
        lambda: score(con, "train.csv", "out.csv", summary=f"{url}.json"),
    ):
        with pytest.raises(Error, match="is a URL, but knnsql takes only s3://"):
            attempt()
    assert os.listdir() == ["train.csv"]


def test_query_refuses_another_kind_of_url():
    assert "is a URL" in run("query", "SELECT 1", "-o", "http://127.0.0.1/x.parquet", status=1).stderr
    assert os.listdir() == []


def test_the_partial_file_is_closed_while_it_is_written_and_the_folder_is_flushed(monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append((stat.S_ISDIR(os.fstat(fd).st_mode), os.listdir())))
    with atomic_write("o.csv") as partial:
        assert partial not in [file.path for file in psutil.Process().open_files()]
    assert flushed == [(False, [os.path.basename(partial)]), (True, ["o.csv"])]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["o.csv", "o.parquet", "o.json"])
def test_a_full_disk_is_named(name):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    command = [*KNNSQL, "query", "FROM range(100000)", "-o", name]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert done.stderr == f"Error: Cannot write {name}: File too large. Free some space, or write to another disk.\n"
    assert os.listdir() == []
