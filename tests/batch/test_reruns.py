"""Scores in a folder stay as they were given, until their input changes or --rescore is asked for."""

import json
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from programs import run
from sample_files import save

import knnsql
from knnsql import Error, score

pytestmark = pytest.mark.usefixtures("tiny_model")


def predictions(path):
    return pq.read_table(path)["prediction"].to_pylist()


def test_a_row_that_became_an_example_does_not_vote_on_its_stored_score(con):
    save("in/a.csv", "x\n9\n")
    score(con, "in/", "out/")
    score(con, "in/", "one.parquet")
    before = Path("out/a.parquet").read_bytes()
    con.execute("INSERT INTO m_examples VALUES (9, 'c')")
    save("in/b.csv", "x\n9\n")
    summary = score(con, "in/", "out/")
    [warning] = summary["warnings"]
    assert "Kept 1 output " in warning and "--rescore" in warning
    assert (summary["written"], summary["skipped"], summary["outdated"]) == (1, 1, 1)
    assert Path("out/a.parquet").read_bytes() == before and predictions("out") == ["b", "c"]
    score(con, "in/", "one.parquet")
    assert score(con, "in/", "out/", rescore=True)["warnings"] == []
    assert predictions("out") == predictions("one.parquet") == ["c", "c"]


@pytest.mark.slow
def test_the_command_keeps_a_folders_scores_until_rescore():
    save("in/a.csv", "x\n9\n")
    command = "score", "in/", "-o", "out/", "--train", "labelled.csv", "--label", "y", "--k", 1
    save("labelled.csv", "x,y\n1,a\n5,b\n")
    run(*command)
    save("labelled.csv", "x,y\n1,a\n5,b\n9,c\n")
    warned = run(*command).stderr
    assert predictions("out") == ["b"] and "--rescore" in warned
    run(*command, "--rescore")
    assert predictions("out") == ["c"]


@pytest.mark.parametrize("option", [{"proba": True}, {"neighbors": True}, {"prefix": "p_"}])
def test_only_options_that_change_the_columns_are_refused(con, option):
    save("in/b.csv", "x\n9\n")
    score(con, "in/", "out/")
    assert score(con, "in/", "out/", k=2)["outdated"] == 1
    assert score(con, "in/", "out/", max_unscored=0.1)["warnings"] == []
    save("in/a.csv", "x\n9\n")
    with pytest.raises(Error, match=f"--{next(iter(option))}.*--rescore"):
        score(con, "in/", "out/", **option)
    assert os.listdir("out") == ["b.parquet"]
    assert score(con, "in/", "out/", rescore=True, **option)["written"] == 2
    with pytest.raises(Error, match="only one"):
        score(con, "in/", "out/", rescore=True, new_only=True)


def test_an_input_is_unchanged_if_its_contents_are(con):
    rest = "9\n" * 40_000
    save("in/a.csv", "x\n9\n" + rest)
    score(con, "in/", "out/")
    os.utime("in/a.csv", (1, 1))
    assert score(con, "in/", "out/")["written"] == 0
    save("in/a.csv", "x\n1\n" + rest)
    assert score(con, "in/", "out/")["written"] == 1


def test_an_unchanged_table_keeps_its_scores(con):
    con.execute("CREATE TABLE t AS SELECT 9 AS x, md5(range::VARCHAR) AS note FROM range(5000)")
    score(con, "t", "out/")
    con.execute("INSERT INTO m_examples VALUES (9, 'c')")
    assert score(con, "t", "out/")["outdated"] == 1
    con.execute("UPDATE t SET x = 8")
    assert score(con, "t", "out/")["written"] == 1


def test_widening_keeps_the_scores_their_record_and_the_inputs_spelling(con):
    def scores():
        record = json.loads(pq.read_metadata("out/a.parquet").metadata[b"knnsql"])
        return pq.read_table("out/a.parquet").drop_columns(["x", "code"]), record["examples_hash"], record["time"]

    options = {"proba": True, "neighbors": True}
    save("in/a.csv", "x,code\n9,7\n1,8\n")
    score(con, "in/", "out/", **options)
    before = scores()
    con.execute("INSERT INTO m_examples VALUES (9, 'c')")
    for name, text in {"b": "x,code\n1.5,2.5\n", "c": "x,code\n1,A\n"}.items():
        save(f"in/{name}.csv", text)
        assert score(con, "in/", "out/", **options)["written"] == 1
        assert scores() == before
    assert con.sql("SELECT x, code FROM 'out/*.parquet'").fetchall() == [(9, "7"), (1, "8"), (1.5, "2.5"), (1, "A")]


def test_widening_needs_none_of_the_new_models_features(con):
    save("in/a.csv", "x,code\n9,7\n")
    score(con, "in/", "out/")
    knnsql.fit(con, "m", "SELECT 1 AS z, 'c' AS y", label="y", k=1, replace=True)
    save("in/b.csv", "x,code,z\n9,A,1\n")
    score(con, "in/", "out/")
    assert con.sql("SELECT code, prediction FROM 'out/*.parquet'").fetchall() == [("7", "b"), ("A", "c")]
