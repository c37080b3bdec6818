"""The command line, run as a process where that is the point."""

import json
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import fields
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from in_process import run
from programs import ENDLESS, KNNSQL, ROOT, environment, make_bank, started
from programs import run as run_process
from typer.testing import CliRunner

import knnsql
from knnsql.cli import app, flags, reference
from knnsql.cli.app import COMMANDS
from knnsql.options import Options
from knnsql.store.files import ReadOptions

CLASSIFY = "SELECT id, knn_classify(age, income, 3) AS overdue FROM applicants"
TRAIN = "--train", "borrowers.csv", "--label", "overdue", "--scale", "none"
TABLE = "--table", "applicants=applicants.csv"
ANSWER = "id,overdue\n101,Yes\n102,No\n"
CSV = "--format", "csv"
DB = "--db", "bank.duckdb"

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def bank(folder):
    return make_bank(folder / "bank.duckdb")


def stored(sql):
    with duckdb.connect("bank.duckdb", read_only=True) as con:
        return con.execute(sql).fetchall()


def test_the_main_query_needs_no_set_up_and_nothing_heavy(folder):
    done = run_process("query", CLASSIFY, *TRAIN, *TABLE, PYTHONPROFILEIMPORTTIME="1")
    assert done.stdout == " id  overdue\n---  -------\n101  Yes\n102  No\n"
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "duckdb" in imported
    assert not imported & {"numba", "pandas", "pydantic", "rich", "prompt_toolkit", "pyarrow.flight"}
    assert sorted(path.name for path in folder.iterdir()) == ["applicants.csv", "borrowers.csv"]


def test_help_does_not_wait_for_the_engine():
    done = run_process("--help", PYTHONPROFILEIMPORTTIME="1")
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"duckdb", "numpy", "pyarrow"}
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    assert run("--version").stdout == f"knnsql {knnsql.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example(name):
    assert f"Example:\n  knnsql {name} " in CliRunner().invoke(app.build(COMMANDS), [name, "--help"]).output


def test_every_option_is_a_flag():
    shown = CliRunner().invoke(app.build(COMMANDS), ["fit", "--help"]).output
    assert all(f"--{option.name.replace('_', '-')} " in shown for option in fields(Options) + fields(ReadOptions))


def test_the_reference_page_is_current():
    assert (ROOT / "docs" / "cli-reference.md").read_text() == reference.page(), reference.__doc__


def test_lists_and_factors():
    given = {
        "features": ['age, "income, net"', "Возраст"],
        "significance": ["a=2,b=c=0.5"],
        "class_weights": ["balanced"],
    }
    assert flags.model_options(given) == {
        "features": ["age", "income, net", "Возраст"],
        "significance": {"a": "2", "b=c": "0.5"},
        "class_weights": "balanced",
    }
    with pytest.raises(knnsql.Error, match="--significance has 'b'.*NAME=NUMBER"):
        flags.model_options({"significance": ["a=2,b"]})


def test_formats():
    sql = "FROM (VALUES (1, 'a,\"b\"', 0.1::DOUBLE), (2, 'Я', NULL)) t(n, text, x)"
    rows = [{"n": 1, "text": 'a,"b"', "x": 0.1}, {"n": 2, "text": "Я", "x": None}]
    assert run("query", sql, *CSV).stdout == 'n,text,x\n1,"a,""b""",0.1\n2,Я,\n'
    assert json.loads(run("query", sql, "--format", "json").stdout) == rows
    assert [json.loads(line) for line in run("query", sql, "--format", "jsonl").stdout.splitlines()] == rows


def test_printing_adds_no_table():
    assert run("query", "CREATE TABLE t AS SELECT 1 AS a; FROM t; SHOW TABLES", *CSV).stdout == "a\n1\n\nname\nt\n"


def test_a_table_in_a_pipe_is_whole_aligned_and_harmless():
    assert run("query", "FROM range(25000)").stdout.split()[2:] == [str(n) for n in range(25_000)]
    done = run("query", "FROM (VALUES ('日本', 1), (E'a\\nb' || chr(27), NULL)) t(a, b)")
    assert done.stdout.splitlines()[2:] == ["日本         1", "a\\nb\\x1b  NULL"]


@pytest.mark.slow
def test_a_reader_that_stops_early_gets_no_complaint():
    with started("query", "FROM range(1000000)", *CSV) as process:
        assert process.stdout.readline() == "range\n"
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_script_shows_each_result_and_writes_the_last(folder):
    script = """\ufeff-- Saved with a byte-order mark; and a semicolon in a comment.
        CREATE TABLE t AS SELECT ';' AS a;
        INSERT INTO t VALUES ('b') RETURNING a AS added;
        PIVOT t ON a USING count(*) -- and no final semicolon"""
    (folder / "job.sql").write_text(script)
    assert run("query", "-f", "job.sql", *CSV).stdout == "added\nb\n\n;,b\n1,1\n"
    assert run("query", "-o", "out.parquet", *CSV, input=script).stdout == "added\nb\n"
    assert pq.read_table("out.parquet").to_pylist() == [{";": 1, "b": 1}]


@pytest.mark.slow
def test_load_fit_list_use_and_drop():
    run("load", "borrowers.csv", *DB)
    run("load", "applicants.csv", "--table", "applicants", KNNSQL_DB="bank.duckdb")
    told = run("fit", "borrowers", "--label", "overdue", "--name", "risk", "--scale", "none", *DB).stdout
    assert "age, income" in told and "classify" in told
    assert run("query", CLASSIFY, *CSV, *DB).stdout == ANSWER
    assert "risk" in run("fit", "borrowers", "--label", "overdue", "--name", "risk", *DB, status=1).stderr

    (Path("it's Я.csv")).write_text("age,income,band\n40,30,near\n90,90,far\n")
    found = json.loads(run("fit", "it's Я.csv", "--label", "band", "--format", "jsonl", *DB).stdout)
    assert found["features"] == ["age", "income"]
    listing = run("models", *DB).stdout
    assert "risk" in listing and "it's Я" in listing

    question = "query", "SELECT knn_classify(42, 34, 1) AS a", *CSV, *DB
    assert run(*question, "--model", "it's Я").stdout == "a\nnear\n"
    assert run(*question).stdout == "a\nNo\n"
    run("use", "it's Я", *DB)
    assert run(*question).stdout == "a\nnear\n"
    run("drop", "it's Я", *DB)
    assert run(*question).stdout == "a\nNo\n"
    assert "in old_examples" in run("freeze", "risk", "old", *DB).stderr
    run("query", "DROP TABLE borrowers", *DB)
    assert run(*question, "--model", "old").stdout == "a\nNo\n"
    assert "is frozen" in run("tune", "--model", "old", "--apply", *DB, status=1).stderr
    assert "Did you mean 'risk'" in run("drop", "rsik", *DB, status=1).stderr
    assert stored('SELECT count(*) FROM "it\'s Я_examples"') == [(2,)]


def test_append_matches_names_and_bends_no_value(bank, folder):
    append = "load", "more.csv", "--table", "applicants", "--append", *DB
    assert "--append" in run("load", "applicants.csv", *DB, status=1).stderr
    (folder / "more.csv").write_text("Income,id,age\n2.6,103,50\n")
    run(*append)
    for content, named in [("id,age,income\n104,1,1\n0042,1,1\n", "0042"), ("id,age,incme\n105,1,1\n", "'income'")]:
        (folder / "more.csv").write_text(content)
        assert named in run(*append, status=1).stderr
    assert stored("FROM applicants") == [(101, 42, 34), (102, 25, 80), (103, 50, 2.6)]


def test_append_keeps_digits_as_text_in_a_text_column(folder):
    for row in ("A7,2026-01-31,1", "1.50,2026-02-01 10:30:00,NA"):
        (folder / "codes.csv").write_text(f"code,day,n\n{row}\n")
        run("load", "codes.csv", "--append", *DB)
    expected = [("A7", "2026-01-31 00:00:00", 1), ("1.50", "2026-02-01 10:30:00", None)]
    assert stored("SELECT code, day::VARCHAR, n FROM codes") == expected


def test_a_file_that_gets_wider_loads_nothing(bank, folder):
    (folder / "wide.csv").write_text("x,y\n1,a\n2,b\n3,a,9\n4,b,9\n5,a,9\n")
    said = run("load", "wide.csv", "--table", "t", *DB, status=1).stderr
    assert "wide.csv" in said and "line 4" in said.lower()
    assert ("t",) not in stored("SHOW TABLES")


def test_train_reads_a_database_and_leaves_it_alone(bank):
    before = bank.read_bytes()
    nearest = "SELECT id, prediction FROM knn_predict('applicants')"
    options = "--label", "id", "--features", "age,income", "--k", 1, "--scale", "none"
    done = run("query", nearest, "--train", "borrowers", *options, *DB)
    assert done.stdout.split()[4:] == ["101", "2", "102", "4"]  # 2 ties with 3, and sorts first.
    assert "knnsql fit" in run("query", "DELETE FROM applicants", *TRAIN, *DB, status=1).stderr
    assert bank.read_bytes() == before


def test_reading_options_reach_every_file(folder):
    for name in ("borrowers.csv", "applicants.csv"):
        (folder / name).write_text((folder / name).read_text().replace("age", "âge"), encoding="cp1252")
    sql = f"{CLASSIFY.replace('age', 'âge')}; SELECT count(*) AS n FROM knn_predict('applicants.csv')"
    assert "--encoding" in run("query", sql, *TRAIN, *TABLE, status=1).stderr
    assert run("query", sql, *TRAIN, *TABLE, *CSV, "--encoding", "cp1252").stdout == f"{ANSWER}\nn\n2\n"


def test_metrics_from_a_file(folder):
    (folder / "mine.py").write_text(
        "from numpy import absolute\ndef by_age(a, b):\n    return absolute(a[:, None, 0] - b[None, :, 0])\n"
    )
    question = "query", "SELECT knn_classify(40, 80, 1) AS a", *TRAIN, *CSV, "--metrics"
    assert run(*question, "mine.py", "--metric", "by_age").stdout == "a\nYes\n"
    (folder / "broken.py").write_text("def by_age(:\n")
    assert "broken.py" in run(*question, "broken.py", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["query", "SELECT knn_classify(42, 34, 7)", *TRAIN], 1, "6 usable"),
        (["query", "SELECT 1", *TRAIN, "--weights", "distanse"], 1, "Did you mean 'distance'"),
        (["query", "SELECT nothing_of_the_kind"], 1, "nothing_of_the_kind"),
        (["query", "-f", "absent.sql"], 1, "absent.sql"),
        (["query", "SELECT 1", *DB], 1, "no database bank.duckdb"),
        (["query", "CREATE TABLE t (a INT)", "-o", "out.csv", *DB], 1, "No statement gives rows"),
        (["query", CLASSIFY, *TRAIN, *TABLE, "-o", "./applicants.csv"], 1, "is an input"),
        (["query", "CREATE TABLE t AS SELECT 1; FROM t", "-o", "out.parqet", *DB], 1, "Did you mean '.parquet'"),
        (["query", "BEGIN; CREATE TABLE t (a INT)", *DB], 1, "no COMMIT"),
        (["models", "--db", "borrowers.csv"], 1, "not a valid DuckDB database"),
        (["load", "applicants.csv", "--db", "borrowers.csv"], 1, "not a valid DuckDB database"),
        (["use", "risk", *DB], 1, "no database"),
        (["fit", "borrowers", "--label", "overdue", *DB], 1, "no database"),
        (["load", "absent.csv", *DB], 1, "absent.csv"),
        (["models"], 2, "KNNSQL_DB"),
        (["fit", "borrowers.csv", *DB], 2, "--label"),
        (["query", "SELECT 1", "--train", "borrowers.csv"], 2, "--label"),
        (["query", "SELECT 1", "--scale", "none"], 2, "--train"),
        (["query", "SELECT 1", "--format", "xml"], 2, "jsonl"),
        (["query", "SELECT 1", "--wait", -1], 2, "--wait"),
        (["query", "SELECT 1", "--wait", "long"], 2, "--wait"),
        (["load", *DB], 2, "Missing argument 'FILE...'"),
        (["qeury"], 2, "query"),
    ],
)
def test_mistakes_get_one_paragraph_and_leave_nothing(folder, arguments, status, words):
    done = run(*arguments, status=status)
    assert words in done.stderr and done.stdout == ""
    assert status == 2 or "\n\n" not in done.stderr
    assert sorted(path.name for path in folder.iterdir()) == ["applicants.csv", "borrowers.csv"]


@pytest.mark.slow
def test_readers_share_a_file_and_a_writer_waits(bank):
    with duckdb.connect(bank, read_only=True) as other:
        reading = f"CREATE TEMP TABLE t AS {CLASSIFY}; COPY t TO 'copy.csv'; FROM t"
        assert run_process("query", reading, *CSV, "--wait", 0, *DB).stdout == ANSWER
        assert "--wait" in run_process("query", "CALL knn_drop('risk')", "--wait", 0.2, *DB, status=1).stderr
        with started("query", "DELETE FROM applicants", *DB) as process:
            assert "Waiting" in process.stderr.readline()
            other.close()
            assert process.wait(60) == 0
    assert stored("FROM applicants") == []


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_a_statement_and_keeps_what_was_committed(bank, stop, status):
    script = f"DELETE FROM applicants WHERE id = 101 RETURNING id; CREATE TABLE never AS {ENDLESS}"
    with started("query", script, *DB) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(stop)
        assert process.wait(20) == status
        assert process.stderr.read() == "Stopped.\n"
    assert stored("SELECT id FROM applicants") == [(102,)]
    assert ("never",) not in stored("SHOW TABLES")


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_threads_that_cannot_be_interrupted():
    program = textwrap.dedent("""
        import hashlib, threading
        from knnsql.cli import signals
        def busy():
            hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # Many minutes in C, as a compiler might be.
        with signals.ending_on_signals():
            threading.Thread(target=busy).start()
            print(flush=True)
            busy()
    """)
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            process.kill()


def test_ctrl_c_that_lands_in_a_finalizer_still_unwinds_the_command():
    program = textwrap.dedent("""
        import signal, time
        from knnsql.cli import signals
        class Dying:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)
        signals.GRACE_SECONDS = 20
        with signals.ending_on_signals():
            try:
                Dying()
                while True:
                    time.sleep(0.01)
            finally:
                print("tidied", flush=True)
    """)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (130, "tidied\n", "Stopped.\n")


def test_a_flood_of_signals_prints_nothing():
    program = textwrap.dedent("""
        import signal, time
        from knnsql.cli import signals
        with signals.watching({signal.SIGINT: signals.carry_on}, lambda number: time.sleep(60)):
            for _ in range(20_000):
                signal.raise_signal(signal.SIGINT)
    """)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr[:200]) == (0, "")


@pytest.mark.slow
def test_the_installed_command_is_the_module():
    command = Path(sys.executable).with_name("knnsql")
    outputs = [subprocess.check_output([*way, "--help"], env=environment()) for way in ([command], KNNSQL)]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("form", ["table", "csv"])
def test_a_comment_may_follow_the_semicolon(form):
    done = run("query", "--format", form, input="SELECT 'é;' AS a; -- one\nSELECT 2 AS b;; /* two */ -- três")
    assert [line for line in done.stdout.split() if line.strip("-")] == ["a", "é;", "b", "2"]


@pytest.mark.parametrize("flags", [CSV, ("-o", "out.parquet")])
def test_a_query_that_fails_while_it_is_written_gives_its_own_error(flags):
    done = run("query", "SELECT 1 / 'Yes'", *flags, status=1)
    assert done.stderr.startswith("Conversion Error: Could not convert string 'Yes'")
    assert ".partial" not in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["FROM 'in/it''s.csv' LIMIT 1"],
        ['FROM "in/it\'s.csv" LIMIT 1'],
        ["FROM read_csv(['./in/*.csv']) LIMIT 1"],
        ["FROM t LIMIT 1", "--table", "t=in"],
    ],
)
def test_no_output_replaces_a_file_that_the_query_reads(folder, arguments):
    (folder / "in").mkdir()
    kept = folder / "in" / "it's.csv"
    kept.write_text("a\n1\n2\n")
    assert "is an input" in run("query", *arguments, "-o", kept, status=1).stderr
    assert kept.read_text() == "a\n1\n2\n"


def test_an_earlier_output_is_replaced(folder):
    (folder / "out.csv").write_text("old\n")
    run("query", "SELECT concat_ws('/', id, '*') AS a FROM 'applicants.csv'", "-o", "out.csv")
    assert (folder / "out.csv").read_text() == "a\n101/*\n102/*\n"


def test_a_failure_leaves_no_empty_database_and_removes_none_that_holds_something(folder):
    run("query", "INSERT INTO nothing VALUES (1)", *DB, status=1)
    run("fit", "borrowers.csv", "--label", "nothing", *DB, status=1)
    assert not list(folder.glob("bank.*"))
    run("query", "CREATE TABLE t AS SELECT 1; FROM nothing", *DB, status=1)
    assert stored("FROM t") == [(1,)]


def test_rows_that_do_not_go_where_one_might_think_are_pointed_out(bank):
    assert "no table borowers" in run("load", "borrowers.csv", "--table", "borowers", "--append", *DB).stderr
    assert "nothing was saved" in run("query", "CREATE TABLE t AS SELECT 1").stderr
    assert run("query", "CREATE TABLE t AS SELECT 1; FROM t").stderr == ""
