"""What a job leaves out is said, also under --quiet, and is in its summary."""

import json
from pathlib import Path

import pytest
from programs import run
from sample_files import save, save_parts

from knnsql import score
from knnsql.batch.scorer import Scorer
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
