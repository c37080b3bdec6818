"""No output replaces a file that is read."""

from pathlib import Path

import pytest
from programs import BORROWERS, make_bank, run
from sample_files import save

import knnsql
from knnsql import Error, score

TRAIN = "--train", "borrowers.csv", "--label", "overdue"

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", *TRAIN, "-o", "borrowers.csv"],
        ["tune", *TRAIN, "--test", "held*.csv", "-o", "./held.csv"],
        ["explain", "age=1", "income=2", *TRAIN, "-o", "borrowers.csv"],
        ["report", *TRAIN, "--test", "./held.html", "-o", "held.html"],
    ],
)
def test_no_command_replaces_its_examples(arguments):
    save(arguments[-1], BORROWERS)
    assert "is an input" in run(*arguments, status=1).stderr
    assert Path(arguments[-1]).read_text() == BORROWERS


@pytest.mark.parametrize("source", ["'borrowers.csv'", "borrowers.csv", "read_csv(['borr*.csv'])"])
def test_a_file_behind_a_view_is_not_replaced(folder, source):
    with knnsql.connect(make_bank(folder / "bank.duckdb")) as con:
        con.execute(f"CREATE VIEW seen AS FROM {source}")
        with pytest.raises(knnsql.Error, match="view 'seen'"):
            knnsql.score(con, "applicants.csv", "borrowers.csv")
    done = run("query", "FROM seen LIMIT 1", "--db", "bank.duckdb", "-o", "borrowers.csv", status=1)
    assert "view 'seen'" in done.stderr
    assert Path("borrowers.csv").read_text() == BORROWERS


@pytest.mark.usefixtures("tiny_model")
def test_a_summary_replaces_no_other_kind_of_file(con):
    with pytest.raises(Error, match=r"ends in \.json"):
        score(con, save("a.csv", "x\n1\n"), "o.csv", summary=save("notes.csv", "mine"))
    assert Path("notes.csv").read_text() == "mine"
