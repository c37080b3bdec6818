"""Inputs, spellings and rows that a command must not lose."""

import json
from pathlib import Path

import duckdb
import pytest
from programs import BORROWERS, make_bank, run

import knnsql
from knnsql.cli import printing
from knnsql.cli.common import command
from knnsql.store import files

TRAIN = "--train", "borrowers.csv", "--label", "overdue"
CODES = "code,grade\n250.1,3.1\n250.10,3.10\n7,4\n"

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def same_logging(monkeypatch):
    monkeypatch.setattr(printing, "print_notes", lambda quiet: None)


def saved(text, name="in.csv"):
    Path(name).write_text(text)
    return name


def read(text, wanted=None):
    with duckdb.connect() as con:
        return con.sql(f"SELECT COLUMNS(*)::VARCHAR FROM ({files.select(con, saved(text), wanted=wanted)})").fetchall()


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
    saved(BORROWERS, arguments[-1])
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


def test_codes_and_classes_keep_their_spellings():
    con = knnsql.connect()
    knnsql.fit(con, "m", saved(CODES), label="grade", categorical=["code"], task="classify", k=1)
    saved("code\n250.10\n250.1\n7\n", "q.csv")
    found = con.sql("SELECT prediction, nearest_distance FROM knn_predict('q.csv')").fetchall()
    assert found == [("3.10", 0), ("3.1", 0), ("4", 0)]
    train = "--train", "in.csv", "--label", "grade", "--categorical", "code", "--task", "classify"
    done = run("query", "SELECT knn_classify(code, 1) AS g FROM q", "--table", "q.csv", *train, "--format", "csv")
    assert done.stdout == "g\n3.10\n3.1\n4\n"


def test_whole_number_codes_and_classes_stay_numbers():
    con = knnsql.connect()
    saved("code,y\n10,1\n20,2\n30,NA\n")
    con.execute("CALL knn_fit('m', 'in.csv', label := 'y', categorical := ['code'], task := 'classify')")
    assert con.sql("FROM m_examples").fetchall() == [(10, 1), (20, 2), (30, None)]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12345678901234567", "1.5"], ["12345678901234567.0", "1.5"]),
        (["-12345678901234567", "1.5"], ["-12345678901234567.0", "1.5"]),
        (["123456789012345678901", "1e-3"], ["123456789012345678901", "1e-3"]),
    ],
)
def test_a_long_whole_number_is_not_rounded_beside_a_fraction(cells, values):
    assert read("x\n" + "\n".join(cells)) == [(value,) for value in values]


@pytest.mark.parametrize("cell", ["1e400", "-1.5E+400", "2e308", "1,5e400", "[1, 1e400]"])
def test_a_number_beyond_any_double_is_refused(cell):
    with pytest.raises(knnsql.Error, match=r"line 2, column 'x'.*1e100"):
        read(f"id;x\n1;{cell}\n")
    assert read(f"id;x\n1;{cell}\n", {"id": "number"}) == [("1", cell)]


def test_empty_rows_are_counted_even_when_quiet():
    saved("age,income\n42,34\n,\n25,80\n")
    done = run("score", "in.csv", "-o", "out.csv", *TRAIN, "-q", "--summary", "run.json")
    assert "empty rows left out: 1" in done.stderr
    summary = json.loads(Path("run.json").read_text())
    assert (summary["rows"], summary["empty_rows"]) == (2, 1)


def test_too_many_columns_are_refused_from_the_header():
    with pytest.raises(knnsql.Error, match="20,000 columns, but the limit is 10,000"):
        read(",".join(f"x{i}" for i in range(20_000)) + "\n1,2\n")


@pytest.mark.usefixtures("same_logging")
@pytest.mark.parametrize("failure", [knnsql.Error, KeyboardInterrupt])
@pytest.mark.parametrize("earlier", ["", "CREATE MACRO kept() AS 1;"])
def test_a_new_database_stays_only_if_something_was_committed(failure, earlier):
    @command("")
    def failing(job):
        con = job.connect(write=True, create=True)
        con.execute(f"{earlier} BEGIN; CREATE TABLE t AS SELECT hash(range) FROM range(700000)")
        raise failure

    with pytest.raises(failure):
        failing(db="new.duckdb", wait=0, quiet=True)
    assert [path.name for path in Path().glob("new*")] == ["new.duckdb"] * bool(earlier)


def test_running_out_of_memory_is_told_in_one_line(capsys):
    printing.complain(duckdb.OutOfMemoryException("Out of Memory Error: no room.\n\nPossible solutions:\n* a\n* b"))
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: There is not enough memory (no room).")
