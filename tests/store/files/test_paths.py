"""From files, globs and folders to the files that are read."""

import gzip
import os
from pathlib import PureWindowsPath

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from programs import run
from sample_files import CLEAN, ROWS, read, relation, rows, save, workbook
from scoring import save_parquet

import knnsql
from knnsql import Error
from knnsql.store.files import is_path, paths, select

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize("name", ["F.CSV", "f.csv.gz", "F.CSV.GZ", "a [1]/it's*.txt"])
def test_names_and_compression(name):
    assert rows(gzip.compress(CLEAN.encode()) if name.lower().endswith("gz") else CLEAN, name) == ROWS


def test_a_wide_file_and_many_partitions():
    names = ",".join(f"p{i}" for i in range(1000))
    assert rows(f"{names}\n{names.replace('p', '')}\n") == [tuple(range(1000))]
    for i in range(100):
        os.makedirs(f"in/n={i}")
        pq.write_table(pa.table({"x": [i]}), f"in/n={i}/part.parquet")
    assert relation("in").fetchall() == [(i, i) for i in sorted(range(100), key=str)]


def test_hive_folders_become_columns():
    for i, folder in enumerate(["year=2024/shop=007", "year=2024/shop=12", "year=2025/shop=a%2Fb"]):
        save(f"in/{folder}/part.csv", f"x\n{i}\n")
    assert relation("in/").fetchall() == [(0, 2024, "007"), (1, 2024, "12"), (2, 2025, "a/b")]


def test_a_confined_connection_reads_only_what_duckdb_allows(tmp_path):
    os.rename(workbook({"Data": [["a", "b"], [1, 2]]}), "secret.xlsx")
    save("open/title.csv", "Title\n" + CLEAN)
    os.makedirs("open/links")
    os.symlink(tmp_path / "secret.xlsx", "open/links/link.xlsx")
    con = duckdb.connect()
    con.execute(f"SET allowed_directories = ['{tmp_path}/open']; SET enable_external_access = false")
    assert con.sql(select(con, "open/title.csv")).fetchall() == ROWS
    for path in ["secret.xlsx", "absent.csv", "open/../secret.xlsx", "open/links/link.xlsx", "open", "*.xlsx"]:
        with pytest.raises(Error, match="Permission denied"):
            select(con, path)


def test_paths_are_told_from_table_names():
    assert all(map(is_path, ["a.CSV", "a.json.gz", "in/", "*"]))
    assert not any(map(is_path, ["borrowers", "main.borrowers", '"a/b"']))


def test_an_archive_is_not_blamed_on_its_encoding():
    pd.DataFrame({"a": [1]}).to_csv("f.csv.zip")
    with pytest.raises(Error, match="f.csv.zip is packed.*Unpack it"):
        relation("f.csv.zip")


@pytest.mark.usefixtures("tiny_model")
def test_a_glob_passes_over_hidden_files_unless_it_names_them(con):
    for i, name in enumerate(["a.csv", "_temporary/b.csv", "~$a.csv"]):
        save(f"in/{name}", f"x\n{i}\n")
    assert read(con, "in/**/*.csv") == [(0,)]
    assert read(con, "in/_*/*.csv") == [(1,)]


def test_an_existing_file_is_a_path_whatever_its_extension():
    assert not is_path("loans.data")
    save("loans.data", "x,y\n1,a\n9,b\n")
    run("fit", "loans.data", "--label", "y", "--k", "1", "--db", "bank.duckdb")
    with knnsql.connect("bank.duckdb") as con:
        assert con.sql("SELECT prediction FROM knn_predict('loans.data')").fetchall() == [("a",), ("b",)]


@pytest.mark.parametrize("path", ["in/", "in/*/*.parquet", "in/day=1/"])
@pytest.mark.parametrize(("log", "kind"), [("_delta_log/0.json", "Delta"), ("metadata/snap-1.avro", "Iceberg")])
def test_a_table_with_a_log_is_refused(path, log, kind):
    save_parquet("in/day=1/a.parquet", x=[1])
    save(f"in/{log}", "")
    with pytest.raises(Error, match=f"{kind} table .*removed rows"):
        relation(path)


def test_only_the_default_partition_is_null():
    for i, value in enumerate(["NULL", "", "a", "__HIVE_DEFAULT_PARTITION__"]):
        save_parquet(f"in/g={value}/a.parquet", x=[i])
    expected = [(0, "NULL"), (1, ""), (2, "a"), (3, None)]
    assert sorted(relation("in/").fetchall()) == duckdb.sql("FROM 'in/*/*.parquet' ORDER BY x").fetchall() == expected


def test_partitions_on_windows_are_split_at_either_slash(monkeypatch):
    monkeypatch.setattr(paths, "PurePath", PureWindowsPath)
    assert paths.partitions("in/day=1\\shop=a/part.csv") == {"day": "1", "shop": "a"}
