"""What a job leaves out is said, also under --quiet, and is in its summary."""

import json
from pathlib import Path

import pytest
from programs import run
from sample_files import save, save_parts

from knnsql import fit, score
from knnsql.batch.scorer import Scorer
from knnsql.neighbors import encoding
from knnsql.notices import warn

TRAIN = "--train", "borrowers.csv", "--label", "overdue"

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.slow
def test_empty_rows_are_counted_even_when_quiet():
    save("in.csv", "age,income\n42,34\n,\n25,80\n")
    done = run("score", "in.csv", "-o", "out.csv", *TRAIN, "-q", "--summary", "run.json")
    assert "in.csv: left out 1 empty row" in done.stderr
    summary = json.loads(Path("run.json").read_text())
    assert (summary["rows"], summary["empty_rows"]) == (2, 1)


@pytest.mark.parametrize("output", ["out/", "out.csv"])
@pytest.mark.slow
def test_unread_files_and_skipped_rows_are_counted_even_when_quiet(output):
    for name in ("1.csv", "2.txt", "part-00000", "3.csv.bz2", "_SUCCESS"):
        save(f"in/{name}", "age,income\n42,34\n1,2,3\n4\n")
    done = run("score", "in/", "-o", output, *TRAIN, "--ragged", "skip", "-q", "--summary", "run.json")
    summary = json.loads(Path("run.json").read_text())
    assert (summary["rows"], summary["ragged_rows"], summary["unread_files"]) == (1, 2, 3)
    unread, ragged = summary["warnings"]
    assert "left out 3 files" in unread and "'in/2.txt', 'in/3.csv.bz2', 'in/part-00000'" in unread
    assert "in/1.csv: left out 2 rows of another width, from line 3" in ragged
    assert done.stderr.count(unread) == done.stderr.count(ragged) == 1


@pytest.mark.usefixtures("tiny_model")
def test_the_scorers_warnings_reach_the_summary_once(con, monkeypatch, caplog):
    original = Scorer.score

    def warning(*arguments):
        warn("Something was filled in.")
        return original(*arguments)

    monkeypatch.setattr(Scorer, "score", warning)
    assert score(con, save_parts("x\n3\n", "x\n3\n"), "out/")["warnings"] == ["Something was filled in."]
    assert caplog.text.count("Something was filled in.") == 1


TOWNS = "FROM (VALUES (1, 'A', 'a'), (5, 'B', 'b')) AS t(x, town, y)"


@pytest.mark.parametrize("output", ["out/", "out.csv"])
def test_a_jobs_warnings_count_the_rows_of_all_its_files(con, output):
    fit(con, "towns", TOWNS, label="y", k=1, missing="null")
    parts = save_parts(*("x,town\n1,A\n,B\n" + "1,C\n" * unseen for unseen in (79, 90, 300)))
    unseen, unanswered = score(con, parts, output, model="towns")["warnings"]
    assert "such as 'C', in 469 rows." in unseen
    assert "missing in 3 rows, in 'x' (3)." in unanswered


def test_a_statements_count_is_given_as_a_lower_bound(con, caplog):
    fit(con, "towns", TOWNS, label="y", k=1, missing="null")
    rows = "SELECT nullif(range % 2, 0) AS x, ''C'' AS town FROM range(5000)"
    con.execute(f"SELECT count(prediction) FROM knn_predict('{rows}', model := 'towns')").fetchall()
    assert "'C', in at least 2,048 rows." in caplog.text and "at least 1,024 rows, as in 'x'." in caplog.text


def test_advice_on_an_unseen_category_reads_the_known_ones_once(monkeypatch):
    read = []
    monkeypatch.setattr(encoding, "folded", lambda text: read.append(text) or text.lower())
    known = encoding.Vocabulary(f"c{i}" for i in range(1000))
    assert all("and 995 more" in known.advice(f"new{i}") for i in range(50))
    assert "have 'c7'" in known.advice("C7") and len(read) == 1000 + 51
