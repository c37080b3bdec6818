"""A frozen model answers as the original did, whatever becomes of that, and refuses a changed copy."""

import hashlib
import signal
import struct
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from small import column, fitted, one, refused

import knnsql
from knnsql import api
from knnsql.functions.evaluate import adopt
from knnsql.store import digests

CHANGED = "is frozen, but its examples in 'old_examples' have changed"
ASK = "knn_classify(4, 1, model := 'old')"


def frozen(con):
    """4 is nearest to 3, a 'b'."""
    fitted(con, "x, y", "(0, 'a'), (1, 'a'), (3, 'b'), (9, 'c'), (10, 'c')")
    return con.execute("CALL knn_freeze('m', 'old')").fetchall()


def test_it_outlives_its_table_and_rolls_back(tmp_path):
    with knnsql.connect(tmp_path / "a.duckdb") as con:
        assert frozen(con) == [("old", "old_examples", 5)]
        con.execute("INSERT INTO ex VALUES (4, 'new')")
        assert one(con, f"knn_classify(4, 1), {ASK}") == ("new", "b")
        con.execute("CALL knn_use('old'); DROP TABLE ex")
        assert one(con, "knn_classify(4, 1)") == "b"
    with knnsql.connect(tmp_path / "a.duckdb", read_only=True) as con:
        assert one(con, "knn_classify(4, 1)") == "b"
        refused(con, "CALL knn_freeze('old', 'older')", "read-only")


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("source", ["other.ex", "sorted", "filed"])
def test_the_copy_has_the_same_types_and_row_numbers(con, tmp_path, source, ordered):
    con.execute(f"""SET preserve_insertion_order = {ordered}; ATTACH ':memory:' AS other;
        CREATE TABLE other.ex AS SELECT i % 7 AS x, ['z', 'a'][i % 2 + 1]::ENUM('z', 'a') AS y FROM range(40) t(i);
        DELETE FROM other.ex WHERE x = 2;
        CREATE VIEW sorted AS FROM other.ex ORDER BY x DESC, y;
        COPY other.ex TO '{tmp_path}/ex.parquet'; CREATE VIEW filed AS FROM '{tmp_path}/ex.parquet';
        CALL knn_fit('m', '{source}', label := 'y', k := 'auto'); CALL knn_freeze('m', 'sorted')""")
    queries = [f"FROM knn_{name}('FROM range(7) t(x)', model := '%s')" for name in ("neighbors", "predict")]
    before = [con.sql(query % "m").to_arrow_table() for query in queries]
    assert con.sql("FROM sorted_examples").types == con.sql(f"FROM {source}").types
    con.execute("DETACH other")
    (tmp_path / "ex.parquet").unlink()
    assert [con.sql(query % "sorted").to_arrow_table() for query in queries] == before


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO old_examples VALUES (4, 'c')",
        "UPDATE old_examples SET y = 'a' WHERE x = 3",
        "DELETE FROM old_examples",
        "CREATE OR REPLACE TABLE old_examples AS FROM ex ORDER BY x DESC",
    ],
)
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_changed_copy_is_refused_until_it_is_restored(con, change, in_transaction):
    frozen(con)
    uses = ["evaluate(", "evaluate(group_by := 'x', ", "cross_predict(", "outliers(k := 2, ", "predict('ex', "]
    for query in [f"SELECT {ASK}", *(f"FROM knn_{use}model := 'old')" for use in uses)]:
        assert one(con, ASK) == "b"
        con.execute(f"BEGIN; {change}" if in_transaction else change)
        refused(con, query, CHANGED, "Undo the change", "knn_drop")
        con.execute("ROLLBACK" if in_transaction else "CREATE OR REPLACE TABLE old_examples AS FROM ex")


def test_a_copy_whose_labels_sort_another_way_is_refused(con):
    con.execute("CREATE TABLE tied AS SELECT x, y::ENUM('z', 'a') AS y FROM (VALUES (0, 'z'), (2, 'a')) t(x, y)")
    con.execute("CALL knn_fit('tied', 'tied', label := 'y'); CALL knn_freeze('tied', 'old')")
    assert one(con, "knn_classify(1, 2, model := 'old')") == "z"
    con.execute("ALTER TABLE old_examples ALTER y TYPE VARCHAR")
    refused(con, "SELECT knn_classify(1, 2, model := 'old')", CHANGED)


def test_an_append_to_a_large_copy_is_refused_in_sql_and_in_a_batch_job(con, tmp_path, monkeypatch):
    monkeypatch.setattr("knnsql.functions.snapshot.is_worth_appending", lambda base, size: size > len(base.rows))
    frozen(con)
    assert one(con, ASK) == "b"
    con.execute("BEGIN; INSERT INTO old_examples VALUES (4, 'c')")
    refused(con, f"SELECT {ASK}", CHANGED)
    con.execute("ROLLBACK; INSERT INTO old_examples VALUES (4, 'c')")
    refused(con, f"SELECT {ASK}", CHANGED)
    refused(con, "CALL knn_freeze('old', 'older')", CHANGED)
    with pytest.raises(knnsql.Error, match=CHANGED):
        knnsql.score(con, "ex", tmp_path / "out.parquet", model="old")


def test_the_digest_is_worked_out_once_and_not_for_each_query(con, monkeypatch):
    frozen(con)
    assert one(con, ASK) == "b"
    monkeypatch.setattr("knnsql.functions.snapshot.digest", None)
    con.execute("BEGIN")
    assert one(con, ASK) == "b"
    con.execute("COMMIT")
    assert one(con, ASK) == "b"


def test_the_digest_is_that_of_the_format(con):
    fitted(con, "x, y", "(-0.0::DOUBLE, 'é'), (2.5, NULL), (1, 'b')")
    con.execute("CALL knn_freeze('m', 'old')")
    parts = {
        "x/doubles": struct.pack("<3d", 0, 2.5, 1),
        "x/valid": b"\1\1\1",
        "y/lengths": struct.pack("<2q", 2, 1),
        "y/text": "éb".encode(),
        "y/valid": b"\1\0\1",
    }
    whole = "".join(f"{name}={hashlib.sha256(content).hexdigest()};" for name, content in parts.items())
    assert (
        one(con, "layout->>'frozen_digest' FROM knn_models WHERE frozen") == hashlib.sha256(whole.encode()).hexdigest()
    )


def test_the_digest_holds_in_another_time_zone_and_other_batches(tmp_path, monkeypatch):
    with knnsql.connect(tmp_path / "a.duckdb") as con:
        con.execute("""SET TimeZone = 'Asia/Tokyo';
            CREATE TABLE ex AS SELECT to_timestamp(i * 9999) AS id, to_timestamp(i * 1e5) AS sold,
                DATE '2026-01-01' + i::INT AS d, [i, 1]::FLOAT[2] AS v,
                if(i = 3, NULL, ['t' || i]) AS tags, if(i = 4, NULL, MAP {'u': i / 2}) AS counts,
                (i / 4)::DECIMAL(9, 2) AS price, i > 4 AS flag, i::HUGEINT AS y FROM range(9) t(i);
            CALL knn_fit('m', 'ex', label := 'y', id := 'id', k := 1, task := 'regress',
                features := ['sold', 'd', 'v', 'tags', 'counts', 'price', 'flag']);
            CALL knn_freeze('m', 'old')""")
    monkeypatch.setattr(digests, "_BATCH_VALUES", 1)
    with knnsql.connect(tmp_path / "a.duckdb") as con:
        con.execute("SET TimeZone = 'America/Lima'; SET arrow_large_buffer_size = true")
        assert column(con, "knn_regress(ex, model := 'old') FROM ex WHERE y > 5") == [6, 7, 8]
        con.execute("UPDATE old_examples SET counts = MAP {'w': 4} WHERE y = 8")
        refused(con, "SELECT knn_regress(ex, model := 'old') FROM ex", CHANGED)


def test_nothing_replaces_a_frozen_model_or_its_table(con):
    frozen(con)
    fit = "CALL knn_fit('OLD', 'SELECT 1 AS x, 2 AS y', label := 'y', replace := true)"
    refused(con, fit, "'old' is frozen", "knn_drop")
    refused(con, "CALL knn_freeze('m', 'OLD')", "already a model 'old'")
    refused(con, "CALL knn_freeze('m', ' ')", "must be some text")
    refused(con, "CALL knn_freeze('absent', 'new')", "absent")
    definition = api.snapshot(con, "old").definition
    with pytest.raises(knnsql.Error, match="is frozen"), api.statement_of(con) as statement:
        adopt(statement, definition, 3, "uniform")
    con.execute("CALL knn_drop('old')")
    refused(con, fit, "holds frozen examples")
    refused(con, "CALL knn_freeze('m', 'old')", "'old_examples', but that table exists")
    assert column(con, "x FROM old_examples") == [0, 1, 3, 9, 10]


def test_unusable_examples_are_not_frozen(con):
    frozen(con)
    con.execute("DELETE FROM ex")
    refused(con, "CALL knn_freeze('m', 'empty')", "no usable examples in 'ex'")
    assert column(con, "table_name FROM duckdb_tables() ORDER BY 1") == ["ex", "knn_models", "old_examples"]


def test_a_copy_keeps_the_time_of_the_fit(con):
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    frozen(con)
    assert abs(api.models(con)["fitted_at"][0].as_py() - datetime.now(UTC)) < timedelta(hours=1)
    con.execute("UPDATE knn_models SET fitted_at = '2020-02-03'; CALL knn_freeze('old', 'older')")
    assert api.models(con)["frozen"].to_pylist() == [False, True, True]
    assert one(con, "fitted_at::VARCHAR FROM knn_models WHERE name = 'older'") == "2020-02-03 00:00:00"


def test_in_a_transaction_it_commits_at_once_and_only_committed_rows(con):
    fitted(con, "x, y", "(0, 'a'), (3, 'b')")
    con.execute("BEGIN; INSERT INTO ex VALUES (4, 'c')")
    refused(con, "CALL knn_freeze('m', 'old')", "uncommitted changes")
    con.execute("ROLLBACK; BEGIN; CALL knn_freeze('m', 'old'); CALL knn_freeze('old', 'older')")
    assert one(con, ASK) == "b"
    con.execute("ROLLBACK")
    assert one(con, ASK) == "b"


KILLED = """
import os, signal, sys, knnsql
from knnsql.fitting import freeze
from knnsql.store.catalog import Catalog

owner, name = {"copied": (freeze, "digest"), "saved": (Catalog, "save"), "committed": (freeze, "freeze")}[sys.argv[2]]
step = getattr(owner, name)
setattr(owner, name, lambda *arguments: (step(*arguments), os.kill(os.getpid(), signal.SIGKILL)))
knnsql.connect(sys.argv[1]).execute("CALL knn_freeze('m', 'old')").fetchall()
"""


@pytest.mark.slow
@pytest.mark.parametrize("after", ["copied", "saved", "committed"])
def test_a_kill_leaves_all_of_it_or_none(tmp_path, after):
    path = tmp_path / "a.duckdb"
    with knnsql.connect(path) as con:
        fitted(con, "x, y", "(0, 'a'), (3, 'b')")
        con.execute("ALTER TABLE knn_models DROP frozen; ALTER TABLE knn_models DROP fitted_at")
        con.execute("UPDATE knn_models SET format_version = 3")
    assert subprocess.run([sys.executable, "-c", KILLED, path, after], timeout=100).returncode == -signal.SIGKILL
    with knnsql.connect(path) as con:
        if after != "committed":
            assert column(con, "table_name FROM duckdb_tables() ORDER BY 1") == ["ex", "knn_models"]
            assert "frozen" not in con.sql("FROM knn_models").columns
            con.execute("CALL knn_freeze('m', 'old')")
        assert one(con, f"knn_classify(4, 1), {ASK}") == ("b", "b")
