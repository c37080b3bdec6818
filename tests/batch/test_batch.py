"""knnsql.score: what comes out, where it goes, and what a rerun keeps."""

import datetime
import json
import os
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from sample_files import FORMS
from scoring import files_in, nearest, save_folder, save_parquet
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import knnsql
from knnsql.batch import scorer

pytestmark = pytest.mark.usefixtures("tiny_model")


def record_of(path):
    return json.loads(pq.read_metadata(path).metadata[b"knnsql"])


@pytest.mark.slow
def test_many_batches_agree_with_scikit_learn(con, monkeypatch):
    monkeypatch.setattr(scorer, "BATCH_ROWS", 64)
    rng = np.random.default_rng(0)
    x, y, queries = rng.normal(size=(200, 2)), rng.choice(["no", "yes"], 200), rng.normal(size=(700, 2))
    knnsql.fit(
        con, "two", pa.table({"id": range(100, 300), "a": x[:, 0], "b": x[:, 1], "y": y}), label="y", scale="none"
    )
    save_parquet("in.parquet", B=queries[:, 1], a=queries[:, 0])
    knnsql.score(con, "in.parquet", "out.parquet", model="two", k=3, proba=True, neighbors=True, prefix="p_")

    out, peer = pq.read_table("out.parquet").to_pydict(), KNeighborsClassifier(3).fit(x, y)
    distances, rows = peer.kneighbors(queries)
    added = ["prediction", "confidence", "nearest_distance", "proba_no", "proba_yes", "neighbors"]
    assert list(out) == ["B", "a", *(f"p_{name}" for name in added)]
    assert out["a"] == queries[:, 0].tolist()
    assert out["p_prediction"] == peer.predict(queries).tolist()
    np.testing.assert_allclose(np.transpose([out["p_proba_no"], out["p_proba_yes"]]), peer.predict_proba(queries))
    np.testing.assert_allclose(out["p_confidence"], peer.predict_proba(queries).max(1))
    np.testing.assert_allclose(out["p_nearest_distance"], distances[:, 0])
    for field, expected in {"id": rows + 100, "label": y[rows]}.items():
        assert [[each[field] for each in row] for row in out["p_neighbors"]] == expected.tolist()
    np.testing.assert_allclose([[each["distance"] for each in row] for row in out["p_neighbors"]], distances)


def test_regression_agrees_with_scikit_learn(con):
    rng = np.random.default_rng(1)
    x, y, queries = rng.normal(size=50), rng.normal(size=50), rng.normal(size=20)
    knnsql.fit(con, "r", pa.table({"x": x, "y": y}), label="y")
    knnsql.score(con, pa.table({"x": queries}), "out.parquet", model="r")
    out = pq.read_table("out.parquet")
    assert out.column_names == ["x", "prediction", "spread", "nearest_distance"]
    np.testing.assert_allclose(out["prediction"], KNeighborsRegressor().fit(x[:, None], y).predict(queries[:, None]))
    with pytest.raises(knnsql.Error, match="--proba"):
        knnsql.score(con, pa.table({"x": queries}), "out.parquet", model="r", proba=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_each_form_of_csv_serves_as_examples_and_as_queries(con, form):
    Path("form.csv").write_bytes(FORMS[form].encode())
    knnsql.fit(con, "f", "form.csv", label="city", features=["rate", "joined"], k=1, missing="null")
    knnsql.score(con, "form.csv", "out.parquet", model="f")
    out = pq.read_table("out.parquet").to_pydict()
    assert (out["prediction"], out["nearest_distance"]) == (["Zürich", "Köln", None], [0, 0, None])


@pytest.mark.parametrize("names", ["12", "21"])
def test_parquet_files_that_disagree_on_a_type(con, names):
    save_parquet(f"in/{names[0]}.parquet", x=pa.array([3], pa.int32()))
    save_parquet(f"in/{names[1]}.parquet", x=[2.6])
    knnsql.score(con, "in/*.parquet", "out.parquet")
    for source in ("'out.parquet'", "knn_predict('in/*.parquet')"):
        assert con.sql(f"SELECT x, prediction FROM {source} ORDER BY x").fetchall() == [(2.6, "a"), (3, "b")]


@pytest.mark.parametrize("rare", ["", ", INTERVAL 3 DAY AS i"])
def test_other_columns_come_out_unchanged(con, rare):
    con.execute(f"""
        CREATE TABLE t AS SELECT 2.6 AS x, uuid() AS u, [1, NULL] AS l, {{'a': 'é'}} AS s, MAP {{1: 2}} AS m, true AS b,
            '2024-01-02 03:04:05.123456789'::TIMESTAMP_NS AS ns, now() AS z, '\\x00'::BLOB AS raw, '{{}}'::JSON AS j,
            18446744073709551615::UBIGINT AS big, NULL::DATE AS nothing {rare};
        COPY t TO 'in.parquet'
    """)
    for source in ("t", "in.parquet"):
        knnsql.score(con, source, "out.parquet")
        out = con.sql("SELECT * EXCLUDE (prediction, confidence, nearest_distance) FROM 'out.parquet'")
        assert out.types == con.table("t").types
        assert out.to_arrow_table() == con.table("t").to_arrow_table()


def test_a_sum_in_a_view_keeps_its_digits(con):
    con.execute("CREATE TEMP VIEW v AS SELECT 3 AS x, sum(9007199254740993) AS total")
    knnsql.score(con, "v", "out/")
    assert files_in("out") == ["v.parquet"]
    assert pq.read_table("out/v.parquet")["total"].to_pylist() == [Decimal(9007199254740993)]


def test_text_formats(con):
    Path("in.csv").write_text("x,note,day\n2,=1+1,01/02/2024\n4,0042,03/04/2024\n")
    expected = [(2, "=1+1", "01/02/2024", "a"), (4, "0042", "03/04/2024", "b")]
    for name in ("out.jsonl", "out.xlsx"):
        knnsql.score(con, "in.csv", name, neighbors=True)
    assert [tuple(json.loads(line).values())[:4] for line in Path("out.jsonl").read_text().splitlines()] == expected
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [row[:4] for row in sheet.values][1:] == expected
    assert sheet["B2"].data_type == "s"


def test_csv_to_csv_keeps_the_spelling_of_other_columns(con):
    Path("in.csv").write_text("x,price,stock,day\n2,1.10,NA,31.01.2024\n4,3,7,\n")
    knnsql.score(con, "in.csv", "out.csv")
    assert Path("out.csv").read_text().split()[1:] == ["2,1.10,NA,31.01.2024,a,1.0,2.0", "4,3,7,,b,1.0,4.0"]


@pytest.mark.parametrize("type_", ["DATE", "UUID", "BOOLEAN", "DECIMAL(4,1)", "TINYINT"])
def test_the_prediction_has_the_type_of_the_label(con, type_):
    value = {"DATE": "2024-01-02", "UUID": "0" * 32}.get(type_, "1")
    con.execute(f"CREATE TABLE t AS SELECT 1 AS x, '{value}'::{type_} AS y")
    knnsql.fit(con, "typed", "t", label="y", k=1, task="classify")
    knnsql.score(con, "t", "out.parquet", model="typed", neighbors=True)
    assert con.sql("SELECT typeof(prediction), prediction = y FROM 'out.parquet'").fetchall() == [(type_, True)]


def test_hive_folders_are_mirrored(con):
    save_parquet("in/day=2025-03-01/x=2/part.parquet", n=[1])
    save_parquet("in/day=2025-03-02/x=4/part.parquet", n=[2])
    for day in sorted(os.listdir("in")):
        knnsql.score(con, f"in/{day}", "out")
    assert files_in("out") == files_in("in")
    assert con.sql("SELECT n, day, prediction FROM 'out/**/*.parquet' ORDER BY n").fetchall() == [
        (1, datetime.date(2025, 3, 1), "a"),
        (2, datetime.date(2025, 3, 2), "b"),
    ]
    assert pyarrow.dataset.dataset("out", partitioning="hive").to_table()["x"].to_pylist() == [2, 4]


@pytest.mark.slow
def test_a_rerun_redoes_what_has_changed(con):
    def written(**options):
        return knnsql.score(con, "in", "out/", **options)["written"]

    save_folder(3, 5)
    assert (written(), written()) == (3, 0)
    os.remove("out/00.parquet")
    save_parquet("in/01.parquet", x=[9.0])
    assert written() == 2
    Path("out/02.parquet").write_bytes(b"PAR1")
    assert written() == 1
    assert written(proba=True, rescore=True) == 3
    con.execute("INSERT INTO m_examples VALUES (9, 'c')")
    assert written(new_only=True) == written(proba=True) == 0
    assert written(proba=True, rescore=True) == 3
    assert pq.read_table("out/01.parquet")["prediction"].to_pylist() == ["c"]
    knnsql.fit(con, "m", "m_examples", label="y", k=1, metric="manhattan", replace=True)
    assert [written(proba=True, rescore=True) for _ in range(2)] == [3, 0]


def test_the_summary_and_the_record(con):
    knnsql.fit(con, "c", pa.table({"x": [1, 5], "city": ["A", "B"], "y": ["a", "b"]}), label="y", k=1)
    save_parquet("in.parquet", x=[0, 1, 5, 6, None], city=["A", "B", "C", "A", "B"])
    summary = knnsql.score(con, "in.parquet", "out.parquet", model="c", summary="run.json", neighbors=True, proba=True)
    assert summary == json.loads(Path("run.json").read_text())
    record = record_of("out.parquet")
    counts = {"rows": 5, "unscored": 1, "out_of_range": {"x": 2}, "unseen_categories": {"city": 1}, "examples": 2}
    assert counts.items() <= summary.items() and counts.items() <= record.items()
    assert record["version"] == knnsql.__version__ and record["definition"]["label"] == "y"
    assert datetime.datetime.fromisoformat(record["time"]).tzinfo
    assert list(pq.read_table("out.parquet").to_pylist()[-1].values()) == [None, "B", *[None] * 6]
    con.execute("UPDATE c_examples SET x = 4 WHERE x = 5")
    assert knnsql.score(con, "in.parquet", "out.parquet", model="c")["examples_hash"] != record["examples_hash"]


BAD = {
    "absent.csv": ("z\n1\n", "no column 'x' in absent.csv"),
    "cut.parquet": ("PAR1" + "x" * 40, "cut.parquet.*cut short"),
    "empty.csv": ("", "empty.csv is empty"),
    "header.csv": ("x\n", "header.csv has no rows"),
    "gaps.csv": ("x,n\n,1\n,2\n3,3\n", "gaps.csv: 2 of 3 rows.*--max-unscored"),
    "scored.csv": ("x,Prediction\n1,a\n", "scored.csv.*--prefix"),
    "words.csv": ("x\n1\nten\n", "words.csv, line 3"),
    "huge.csv": ("x\n1e200\n", "huge.csv.*1e"),
}


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
@pytest.mark.parametrize("name", BAD)
@pytest.mark.slow
def test_a_bad_input_leaves_the_earlier_output(con, name, output):
    Path(name).write_text(BAD[name][0])
    Path(output).write_text("earlier")
    with pytest.raises(knnsql.Error, match=BAD[name][1]):
        knnsql.score(con, name, output)
    assert Path(output).read_text() == "earlier"
    assert files_in(".") == sorted([name, output, "train.csv"])


def test_a_file_without_a_feature_is_not_hidden_by_others(con):
    save_folder(1, 10)
    save_parquet("in/01.parquet", z=[1])
    with pytest.raises(knnsql.Error, match="no column 'x' in in/01.parquet"):
        knnsql.score(con, "in", "out.parquet")


def test_the_good_files_of_a_folder_are_still_scored(con):
    values = save_folder(2, 10)
    bad = {name: content for name, (content, _) in BAD.items() if name != "header.csv"}
    for name, content in bad.items():
        Path("in", name).write_text(content)
    with pytest.raises(knnsql.Error, match="7 of 9 inputs") as failure:
        knnsql.score(con, "in", "out/", summary="run.json")
    assert all(name in str(failure.value) for name in bad)
    assert files_in("out") == ["00.parquet", "01.parquet"]
    assert pq.read_table("out")["prediction"].to_pylist() == nearest(values)
    assert json.loads(Path("run.json").read_text())["failed"] == 7


@pytest.mark.parametrize(
    ("inputs", "output", "summary", "words"),
    [
        ("in/00.parquet", "in/../in/00.parquet", None, "is an input"),
        ("in", "in", None, "is an input"),
        ("in/*", "link/00.parquet", None, "is an input"),
        ("in", "in/scored/", None, "inside the input folder"),
        ("in", "out.json", "out.json", "two outputs"),
        ("in", "out/", "in/00.parquet", "is an input"),
        ("in", "out.pq", None, "no output format"),
        ("in", "train.csv/out.csv", None, "Cannot write train.csv/out.csv"),
        ("in", "theirs", None, "not written by knnsql"),
        (["in/00.parquet", "in/00.csv"], "out/", None, "both be written"),
    ],
)
def test_an_output_that_would_do_harm_is_refused(con, inputs, output, summary, words):
    save_folder(1, 3)
    save_parquet("theirs/00.parquet", precious=[1])
    os.symlink("in", "link")
    if isinstance(inputs, list):
        Path("in/00.csv").write_text("x\n1\n")
    before = {name: Path(name).read_bytes() for name in files_in(".")}
    with pytest.raises(knnsql.Error, match=words):
        knnsql.score(con, inputs, output, summary=summary)
    assert {name: Path(name).read_bytes() for name in files_in(".")} == before


def test_an_unknown_table_is_named(con):
    with pytest.raises(knnsql.Error, match="nowhere"):
        knnsql.score(con, "nowhere", "out.csv")
    assert duckdb.sql("FROM glob('out*')").fetchall() == []


@pytest.mark.parametrize("new_only", [False, True])
def test_another_folder_does_not_take_over_an_output(con, new_only):
    save_parquet("monday/part.parquet", x=[1.0])
    save_parquet("tuesday/part.parquet", x=[9.0])
    knnsql.score(con, "monday/", "out/")
    with pytest.raises(
        knnsql.Error, match="out/part.parquet holds the scores of .*monday/part.parquet, not of tuesday"
    ):
        knnsql.score(con, "tuesday/", "out/", new_only=new_only)
    assert pq.read_table("out/part.parquet")["x"].to_pylist() == [1.0]
    os.rename("monday", "moved")
    assert knnsql.score(con, "moved/", "out/", new_only=new_only)["skipped"] == 1


def test_codes_that_look_like_numbers_are_carried_as_they_are(con):
    Path("in.csv").write_text("x,part,account,n\n1E0,12E3,12345678901234567,12345678901234567\n3,7,0.5,1\n")
    knnsql.score(con, "in.csv", "out.parquet")
    assert con.sql("SELECT x, part, account, n FROM 'out.parquet'").fetchall() == [
        (1, "12E3", "12345678901234567", 12345678901234567),
        (3, "7", "0.5", 1),
    ]


@pytest.mark.parametrize("output", ["out/", "out.parquet"])
def test_new_only_names_an_input_that_has_changed(con, caplog, output):
    save_folder(2, 5)
    knnsql.score(con, "in", output)
    knnsql.score(con, "in", output, new_only=True)
    assert "changed" not in caplog.text
    save_parquet("in/01.parquet", x=[9.0] * 6)
    assert knnsql.score(con, "in", output, new_only=True)["written"] == 0
    assert "'in/01.parquet' changed after" in caplog.text and "00.parquet" not in caplog.text
    assert len(pq.read_table(output)) == 10


def test_new_only_tells_whether_a_table_has_changed(con, caplog):
    con.execute("CREATE TABLE t AS SELECT 1 AS x")
    for _ in range(2):
        knnsql.score(con, "t", "out/", new_only=True)
    assert "changed" not in caplog.text
    con.execute("INSERT INTO t VALUES (2)")
    knnsql.score(con, "t", "out/", new_only=True)
    assert "'t' changed after" in caplog.text
