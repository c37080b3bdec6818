"""Values, types and rows come through reading, scoring and writing as they went in."""

import json
import os
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from scoring import fitted

import knnsql
from knnsql import Error
from knnsql.batch.job import score
from knnsql.batch.locks import claimed
from knnsql.store import files, outputs, tables


@pytest.fixture
def con(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fitted()


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def read(con, path):
    return con.sql(files.select(con, path)).fetchall()


@pytest.mark.parametrize("separator", ",;")
def test_carried_columns_keep_their_spelling(con, separator):
    save("a.csv", "x,version,land,price,n\n1,1.10,NA,1.10,1.5\n3,1.1,7,2.25,2\n".replace(",", separator))
    score(con, "a.csv", "o.parquet")
    assert con.sql("SELECT version, land, price, n FROM 'o.parquet'").fetchall() == [
        ("1.10", "NA", Decimal("1.10"), 1.5),
        ("1.1", "7", Decimal("2.25"), 2),
    ]
    score(con, "a.csv", "o.csv")
    assert Path("o.csv").read_text().splitlines()[1].startswith("1,1.10,NA,1.10,1.5,")


def test_a_long_json_integer_keeps_its_digits(con):
    assert read(con, save("a.jsonl", f'{{"id": {10**25 + 1}, "x": 1.5}}\n')) == [(str(10**25 + 1), 1.5)]


def test_appending_to_a_decimal_keeps_every_digit(con):
    con.execute("CREATE TABLE t(id INT, amount DECIMAL(20, 2))")
    save("a.csv", "id,amount\n1,123456789012345678.91\n2,1.5\n")
    tables.load(con, "t", tables.select_to_append(con, "t", ["a.csv"], files.ReadOptions()), True)
    assert con.sql("SELECT amount FROM t").fetchall() == [(Decimal("123456789012345678.91"),), (Decimal("1.5"),)]


def test_a_folders_outputs_share_their_types_as_inputs_arrive(con):
    save("in/a.csv", "x,code,rare\n1,7,\n2,8,\n")
    score(con, "in/", "out/")
    save("in/b.csv", "x,code,rare\n1.6,A,1\n2.6,B,2\n")
    score(con, "in/", "out/")
    assert pq.read_schema("out/a.parquet") == pq.read_schema("out/b.parquet")
    found = con.sql("SELECT x, code FROM 'out/*.parquet'").fetchall()
    assert found == [(1, "7"), (2, "8"), (1.6, "A"), (2.6, "B")]
    assert score(con, "in/", "out/")["skipped"] == 2


def test_a_rerun_is_not_skipped_in_another_zone_or_with_a_registered_metric(con):
    save("in/a.csv", "x\n1\n")
    score(con, "in/", "out/")
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    assert score(con, "in/", "out/")["written"] == 1
    knnsql.register_metric(con, "gap", lambda queries, examples: abs(queries - examples.T))
    knnsql.fit(con, "own", "train.csv", label="y", k=1, metric="gap")
    assert [score(con, "in/", "out/", model="own")["written"] for _ in range(2)] == [1, 1]


def test_a_summary_replaces_no_other_kind_of_file(con):
    with pytest.raises(Error, match=r"ends in \.json"):
        score(con, save("a.csv", "x\n1\n"), "o.csv", summary=save("notes.csv", "mine"))
    assert Path("notes.csv").read_text() == "mine"


def test_stale_outputs_are_named(con, caplog):
    save("in/a.csv", "x\n1\n")
    score(con, "in/", "out/")
    os.rename("in/a.csv", "in/b.csv")
    score(con, "in/", "out/")
    assert "out/a.parquet" in caplog.text
    save("in/b.csv", "z\n1\n")
    with pytest.raises(Error, match=r"out/b\.parquet still holds"):
        score(con, "in/", "out/")


@pytest.mark.parametrize(("first", "second"), [("out/", "out/day=1/"), ("out/day=1/", "out/")])
def test_jobs_on_nested_folders_exclude_each_other(con, first, second):
    with claimed(first, []), pytest.raises(Error, match="Another job"):
        score(con, save("a.csv", "x\n1\n"), second)


def test_a_glob_passes_over_hidden_files_unless_it_names_them(con):
    for i, name in enumerate(["a.csv", "_temporary/b.csv", "~$a.csv"]):
        save(f"in/{name}", f"x\n{i}\n")
    assert read(con, "in/**/*.csv") == [(0,)]
    assert read(con, "in/_*/*.csv") == [(1,)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id;x\n1;34,500\n", "--decimal"),
        ("a.csv", "city\nParis\nPortland, OR\nAustin, TX\n", "--delimiter"),
        ("a.csv", "Report,Q1 2024\nage,income\n1,2\n3,4\n", "--header-line"),
        ("a.csv", "Report,Q1 2024\nid,age,income\n1,2,3\n3,4,5\n", "--header-line"),
        ("a.json", '[{"a":1},{"a":2},', "cut short"),
    ],
)
def test_a_file_in_doubt_is_asked_about(con, name, text, cause):
    with pytest.raises(Error, match=cause):
        read(con, save(name, text))


def test_the_readers_casts_pass_over_cells_that_hold_no_number(con):
    save("a.csv", 'id,a,b,c\n1,NA,"", \n2,3,4,5\n')
    assert read(con, "a.csv") == [(1, None, None, None), (2, 3, 4, 5)]


def test_fit_refuses_a_file_that_misspells_a_column(con):
    save("in/a.csv", "income,y\n1,a\n2,b\n")
    save("in/b.csv", "incom,y\n3,a\n")
    with pytest.raises(Error, match=r"'incom'.*'income'|'income'.*'incom'"):
        knnsql.fit(con, "n", "in/", label="y", k=1, features=["income"])


def test_json_has_null_for_nan_and_parquet_keeps_a_sum(con):
    outputs.write(con.sql("SELECT 'nan'::DOUBLE AS a, [{'b': 'inf'::DOUBLE, 'c': 1.5::DOUBLE}] AS d"), "o.json")
    assert json.loads(Path("o.json").read_text()) == [{"a": None, "d": [{"b": None, "c": 1.5}]}]
    outputs.write(con.sql(f"SELECT sum({2**62 + 1}) FROM range(3)"), "o.parquet")
    assert con.sql("FROM 'o.parquet'").fetchall() == [(3 * (2**62 + 1),)]


def test_a_failed_query_is_not_taken_for_a_failed_write(con):
    with pytest.raises(duckdb.ConversionException):
        outputs.write(con.sql("SELECT ('a.partial' || range)::INT FROM range(1)"), "o.csv")


def test_an_append_does_not_respell_an_id(con, tmp_path):
    con.execute("CREATE TABLE t AS SELECT 1.1::DOUBLE AS id, 1.5::DOUBLE AS x")
    path = tmp_path / "more.csv"
    path.write_text("id,x\n1.10,2.50\n")
    with pytest.raises(knnsql.Error, match=r"'1\.10'.*TYPE VARCHAR"):
        tables.select_to_append(con, "t", [str(path)], files.ReadOptions())
    path.write_text("id,x\n1.2,2.50\n")
    assert con.sql(tables.select_to_append(con, "t", [str(path)], files.ReadOptions())).fetchall() == [(1.2, 2.5)]
