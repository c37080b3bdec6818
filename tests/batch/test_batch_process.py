"""knnsql score as a process: its exit status, its log, signals, and other processes at work beside it."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from scoring import EXAMPLES, KNNSQL, TRAIN, files_in, nearest, run, save_folder, start, wait_for

ROWS = 3_000_000

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_text(EXAMPLES)


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("big") / "big.parquet")
    duckdb.sql(f"COPY (SELECT range / 7 AS x FROM range({ROWS})) TO '{path}'")
    return path


def is_writing():
    return any(path.stat().st_size for path in Path().glob(".out.*.partial"))


def test_a_late_fraction_and_a_late_code_are_kept():
    Path("late.csv").write_text("x,code\n" + "1,7\n" * 50_000 + "2.6,0042\n")
    done = run("score", "late.csv", *TRAIN, "-o", "out.csv")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith("Scored 50,001 rows into out.csv") and done.stderr.count("\n") == 1
    rows = [line.split(",") for line in Path("out.csv").read_text().splitlines()[1:]]
    assert [row[2] for row in rows] == ["a"] * 50_001
    assert rows[-1][:2] == ["2.6", "0042"]


def test_a_csv_that_gets_wider_is_not_loaded():
    Path("wide.csv").write_text("x,y\n1,a\n2,b\n3,a,9\n4,b,9\n5,a,9\n")
    done = run("load", "wide.csv", "--table", "t", "--db", "d.duckdb")
    assert done.returncode == 1 and "wide.csv, line 4" in done.stderr
    assert duckdb.connect("d.duckdb").sql("SHOW TABLES").fetchall() == []


def test_yes_and_no_stay_words():
    Path("train.csv").write_text("x,y\n1,Yes\n2,Yes\n9,No\n")
    Path("in.csv").write_text("x\n0\n8\n")
    assert run("score", "in.csv", *TRAIN, "-o", "out.csv").returncode == 0
    assert [line.split(",")[1] for line in Path("out.csv").read_text().splitlines()] == ["prediction", "Yes", "No"]


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_small_job_imports_nothing_heavy(output):
    Path("in.csv").write_text("x\n0\n8\n")
    done = run("score", "in.csv", *TRAIN, "-o", output, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert not {"pandas", "numba", "distributed"} & {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_ctrl_c_leaves_the_earlier_output(big, output):
    Path(output).write_text("earlier")
    job = start("score", big, *TRAIN, "-o", output)
    wait_for(is_writing)
    job.send_signal(signal.SIGINT)
    assert "Traceback" not in job.communicate()[1]
    assert job.returncode == 130
    assert Path(output).read_text() == "earlier"
    assert files_in(".") == [output, "train.csv"]


def test_a_second_job_is_refused_and_a_killed_one_is_cleared_away(big):
    command = ["score", big, *TRAIN, "-o", "out.parquet"]
    job = start(*command)
    wait_for(is_writing)
    job.send_signal(signal.SIGSTOP)
    second = run(*command)
    job.kill()
    job.communicate()
    assert second.returncode == 1 and "Another job is writing to out.parquet" in second.stderr
    assert not [name for name in files_in(".") if name.endswith(".parquet")]

    assert run(*command).returncode == 0
    assert files_in(".") == ["out.parquet", "train.csv"]
    assert pq.read_table("out.parquet")["x"] == pq.read_table(big)["x"]


def test_a_killed_folder_job_is_finished_by_a_rerun():
    values = save_folder(30, 20_000)
    job = start("score", "in", *TRAIN, "-o", "out/")
    wait_for(Path("out/02.parquet").exists)
    job.kill()
    job.communicate()
    done = {path: path.stat().st_mtime_ns for path in Path("out").glob("*.parquet")}
    assert run("score", "in", *TRAIN, "-o", "out/").returncode == 0
    assert {path: path.stat().st_mtime_ns for path in done} == done
    assert files_in("out") == files_in("in")
    assert pq.read_table("out")["prediction"].to_pylist() == nearest(values)


def test_another_process_writes_while_the_job_keeps_its_snapshot(big):
    assert run("fit", "train.csv", "--label", "y", "--k", "1", "--name", "m", "--db", "d.duckdb").returncode == 0
    job = start("score", big, "--db", "d.duckdb", "-o", "out.parquet")
    wait_for(is_writing)
    job.send_signal(signal.SIGSTOP)
    try:
        with duckdb.connect("d.duckdb") as con:
            con.execute("UPDATE m_examples SET y = 'changed'")
            locked = run("score", big, "--db", "d.duckdb", "-o", "other.parquet", "--wait", "0")
    finally:
        job.send_signal(signal.SIGCONT)
    job.communicate()
    assert job.returncode == 0
    counts = duckdb.sql("SELECT prediction, count(*) FROM 'out.parquet' GROUP BY ALL ORDER BY ALL").fetchall()
    assert counts == [("a", 20), ("b", ROWS - 20)]
    assert locked.returncode == 1 and "d.duckdb is still locked" in locked.stderr


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.xlsx"])
def test_running_out_of_room_names_the_output(output):
    save_folder(1, 20_000)
    Path(output).write_text("earlier")
    limit = (resource.RLIMIT_FSIZE, (50_000, 50_000))
    done = run("score", "in", *TRAIN, "-o", output, preexec_fn=lambda: resource.setrlimit(*limit))
    assert done.returncode == 1 and f"Cannot write {output}: File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert Path(output).read_text() == "earlier"
    assert files_in(".") == ["in/00.parquet", output, "train.csv"]


def test_the_examples_are_not_overwritten():
    save_folder(1, 1)
    done = run("score", "in", *TRAIN, "-o", "train.csv")
    assert done.returncode == 1 and "is an input" in done.stderr
    assert Path("train.csv").read_text() == EXAMPLES


def test_a_terminal_gets_a_progress_bar():
    save_folder(2, 10)
    command = [KNNSQL, "score", "in", *TRAIN, "-o", "out/"]
    screen, terminal = os.openpty()
    done = subprocess.run(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}, timeout=60)
    shown = os.read(screen, 65_536).decode()
    os.close(screen)
    os.close(terminal)
    assert done.returncode == 0 and "100%" in shown and "Scored 20 rows" in shown


def test_the_nightly_recipe_scores_late_rows_and_keeps_every_summary():
    page = (Path(__file__).parents[2] / "docs/batch.md").read_text()
    recipe = page.partition("<<'END'\n")[2].partition("END\n")[0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert run("fit", "train.csv", "--label", "y", "--k", "1", "--name", "risk", "--db", "bank.duckdb").returncode == 0
    os.mkdir("applications")
    for rows in (1, 2):
        Path("applications/today.csv").write_text("x\n" + "3\n" * rows)
        subprocess.run(["sh", "-c", recipe], env={**os.environ, "PATH": path}, check=True, timeout=120)
    assert len(pq.read_table("scores")) == 2
    assert sorted(json.loads(each.read_text())["rows"] for each in Path("runs").iterdir()) == [1, 2]
