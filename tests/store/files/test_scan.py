"""Temporary copies of the files that Python has to read."""

import errno
import gc
import os
import signal
import tempfile
import types

import pytest
from programs import ENDLESS, started
from sample_files import CLEAN, ROWS, rows, save

from knnsql import Error, api, fit, score
from knnsql.functions.file_views import create_view
from knnsql.store.files import scan

pytestmark = pytest.mark.usefixtures("empty_folder")


TITLED = "Title\nx,n\n1,2\n4,5\n"


def test_many_rows_read_by_python_go_through_a_scratch_file(monkeypatch):
    monkeypatch.setattr(scan, "_INLINE_CELLS", 8)
    assert rows("Title\n" + CLEAN) == ROWS


def open_files():
    return len(os.listdir("/dev/fd"))


@pytest.mark.usefixtures("tiny_model")
def test_reading_again_makes_no_further_copy_and_views_stay_valid(con, monkeypatch):
    monkeypatch.setattr(scan, "_INLINE_CELLS", 2)
    with api.statement_of(con) as statement:
        create_view(con, statement, "first", save("a.csv", TITLED), None)
    con.execute("CREATE VIEW predicted AS SELECT x, prediction FROM knn_predict('a.csv')")
    gc.collect()
    before = open_files()
    for _ in range(5):
        assert con.sql("FROM predicted").fetchall() == [(1, "a"), (4, "b")]
    score(con, "a.csv", "out.csv")
    gc.collect()
    assert open_files() <= before
    assert con.sql("SELECT x FROM first").fetchall() == [(1,), (4,)]
    save("a.csv", TITLED.replace("4,", "2,"))
    assert con.sql("FROM predicted").fetchall() == [(1, "a"), (2, "a")]


@pytest.mark.usefixtures("tiny_model")
@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_copies_are_freed_with_their_statement(con, monkeypatch, tmp_path, platform):
    monkeypatch.setattr(scan, "_INLINE_CELLS", 2)
    monkeypatch.setattr(scan, "sys", types.SimpleNamespace(platform=platform))
    os.mkdir("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    gc.collect()
    before = open_files()
    for i in range(4):
        name = save(f"{i}.csv", TITLED)
        assert con.sql(f"SELECT prediction FROM knn_predict('{name}')").fetchall() == [("a",), ("b",)]
        assert fit(con, f"m{i}", name, label="n", k=1)["examples_used"] == 2
        os.remove(name)
    gc.collect()
    assert open_files() <= before and os.listdir("temporary") == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_command_leaves_no_copy(tmp_path, number):
    save("a.csv", TITLED + "1,2\n" * 300_000)
    os.mkdir("temporary")
    sql = f"SELECT count(*) FROM a; {ENDLESS}"
    with started("query", sql, "--table", "a.csv", TMPDIR=str(tmp_path / "temporary")) as process:
        assert any("300002" in line for line in process.stdout)
        process.send_signal(number)
        assert process.wait(30)
    assert os.listdir("temporary") == []


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(scan, "_INLINE_CELLS", 2)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(Error, match="temporary copy.*No space left on device.*TMPDIR"):
        rows(TITLED)
