"""Fitting, the default model, and how a model follows its table."""

import duckdb
import pandas as pd
import pytest
from small import column, fitted, one, refit, refused

import knnsql
from knnsql import api


def state(con):
    tables = column(con, "table_name FROM duckdb_tables() ORDER BY 1")
    return {name: con.execute(f'FROM "{name}"').fetchall() for name in tables}


def test_predictions_follow_the_table_and_its_scaling(con):
    fitted(con, "u, v, y", "(0, 0, 'a'), (10, 1, 'b')")
    con.execute("CREATE VIEW scored AS SELECT knn_classify(2, 1, 1) AS c; PREPARE p AS SELECT knn_classify(2, 1, 1)")
    for change, expected in [
        ("SELECT 1", "b"),
        ("INSERT INTO ex VALUES (5, 1000, 'c')", "a"),  # v now spreads so far that only u counts
        ("UPDATE ex SET y = 'z' WHERE y = 'a'", "z"),
        ("DELETE FROM ex WHERE y = 'z'", "c"),
        ("ALTER TABLE ex ALTER y TYPE INT USING ascii(y)", 99),
    ]:
        con.execute(change)
        assert (one(con, "knn_classify(2, 1, 1)"), con.execute("EXECUTE p").fetchall()) == (expected, [(expected,)])
        assert one(con, "c FROM scored") == expected


def test_swapping_two_labels_is_noticed(con):
    fitted(con, "x, y", "(0, 1), (1, 0)")
    assert one(con, "knn_classify(0, 1)") == 1
    con.execute("UPDATE ex SET y = 1 - y")
    assert one(con, "knn_classify(0, 1)") == 0


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("HUGEINT", 0, -1),
        ("DECIMAL(38, 2)", 0, -0.01),
        ("VARCHAR COLLATE NOCASE", "'a'", "'A'"),
        ("INTERVAL", "'3 days'", "'3 months'"),
    ],
)
def test_a_change_that_duckdbs_hash_ignores_is_noticed(con, kind, old, new):
    con.execute(f"CREATE TABLE ex (x INT, y {kind}); INSERT INTO ex VALUES (0, {old})")
    refit(con)
    con.execute(f"UPDATE ex SET y = {new}")
    assert one(con, "knn_classify(0, 1)") == one(con, "y FROM ex")


def test_a_view_is_read_in_the_callers_time_zone(con):
    con.execute("""SET TimeZone = 'Asia/Tokyo';
        CREATE TABLE t AS FROM (VALUES (TIMESTAMPTZ '2020-01-01 01:00+09', 'a'), ('2020-01-01 10:00+09', 'b')) t(w, y);
        CREATE VIEW ex AS SELECT hour(w) AS h, y FROM t;
        CALL knn_fit('zoned', 't', label := 'y')""")
    refit(con)
    assert column(con, "knn_classify(h, 1, model := 'm') FROM ex") == ["a", "b"]
    assert one(con, "knn_classify(TIMESTAMP '2020-01-01 01:00', 1)") == "a"
    con.execute("SET TimeZone = 'UTC'")
    assert one(con, "knn_classify(TIMESTAMP '2020-01-01 01:00', 1)") == "b"


@pytest.mark.parametrize(
    ("view", "then", "words"),
    [
        ("FROM t", "CREATE TEMP VIEW ex AS FROM t WHERE x > 0", "'temp.'"),
        ("FROM t", "BEGIN; DELETE FROM t WHERE x = 0", "uncommitted"),
        ("FROM t WHERE x >= coalesce(getvariable('cut'), 0)", "SET VARIABLE cut = 1", "getvariable"),
        ("SELECT x, knn_distance([x], [0]) AS y FROM t", "SELECT 1", "CREATE TABLE"),
    ],
)
def test_a_view_that_others_see_differently_is_refused(con, view, then, words):
    con.execute(f"CREATE TABLE t AS SELECT range AS x, 'a' AS y FROM range(3); CREATE VIEW ex AS {view}; {then}")
    refused(con, "CALL knn_fit('m', 'ex', label := 'y')", words)


def test_a_refusal_in_python_leaves_the_transaction_open(con):
    con.execute("CREATE TABLE ex AS SELECT 0 AS x, 'a' AS y; BEGIN; INSERT INTO ex VALUES (1, 'b')")
    with pytest.raises(knnsql.Error, match="uncommitted"):
        knnsql.fit(con, "m", "ex", label="y")
    con.execute("COMMIT")
    assert knnsql.fit(con, "m", "ex", label="y")["examples_used"] == 2


def test_a_name_in_another_cyrillic_case_is_another_table(con):
    frame = pd.DataFrame({"x": [0], "y": ["a"]})
    knnsql.fit(con, "риск", frame, label="y")
    con.execute("CREATE TABLE Риск_examples AS SELECT 1 AS precious")
    with pytest.raises(knnsql.Error, match="did not make it"):
        knnsql.fit(con, "Риск", frame, label="y", replace=True)


def test_a_view_over_parquet_is_followed(con, tmp_path):
    con.execute(
        f"COPY (SELECT 0 AS x, 'a' AS y) TO '{tmp_path}/1.parquet'; CREATE VIEW ex AS FROM '{tmp_path}/*.parquet'"
    )
    refit(con)
    assert one(con, "knn_classify(9, 1)") == "a"
    con.execute(f"COPY (SELECT 8 AS x, 'b' AS y) TO '{tmp_path}/2.parquet'")
    assert one(con, "knn_classify(9, 1)") == "b"


def test_a_transaction_sees_one_version(con):
    fitted(con, "x, y", "(0, 'a')")
    con.execute("CREATE TABLE ex_too AS FROM ex; BEGIN")
    assert one(con, "knn_classify(9, 1)") == "a"
    con.cursor().execute("INSERT INTO ex VALUES (9, 'b')")
    con.execute("CALL knn_fit('unrelated', 'ex_too', label := 'y')")
    assert one(con, "knn_classify(9, 1), knn_classify(9, 1, model := 'M')") == ("a", "a")
    con.execute("COMMIT")
    assert one(con, "knn_classify(9, 1)") == "b"


def test_identifiers_and_empty_columns_are_left_out_for_good(con):
    con.execute("""
        CREATE TABLE ex AS SELECT range AS id, range % 3 AS Shop_ID, 'n' || range AS name, range + 1000 AS serial,
            NULL::DOUBLE AS blank, range * range AS amount, range % 4 AS visits, range % 2 AS y FROM range(20)""")
    found = refit(con)
    assert found["features"] == ["amount", "visits"] and len(found["ignored_columns"]) == 5
    con.execute("DELETE FROM ex WHERE id = 0; ALTER TABLE ex ADD extra INT DEFAULT 1")
    assert one(con, "knn_classify(1, 1, 1)") == 1
    assert refit(con, "exclude := ['EXTRA']")["features"] == ["name", "serial", "amount", "visits"]


def test_the_last_feature_is_never_left_out(con):
    con.execute("CREATE TABLE ex AS SELECT range AS id, range AS x, NULL::INT AS blank, 'a' AS y FROM range(50)")
    assert refit(con)["features"] == ["x"]


@pytest.mark.parametrize(
    ("label", "task"),
    [("range % 20", "classify"), ("range % 21", "regress"), ("range % 2 / 2", "regress"), ("'c' || range", "classify")],
)
def test_the_task_follows_the_label(con, label, task):
    con.execute(f"CREATE TABLE ex AS SELECT range AS x, {label} AS y FROM range(50)")
    assert refit(con)["task"] == task


def test_the_default_model(con):
    con.execute("CREATE TABLE ex AS SELECT 0 AS x, 'a' AS a, 'b' AS b, 'c' AS c")
    for name in "abc":
        knnsql.fit(con, name, "ex", label=name, features=["x"])
    assert one(con, "knn_classify(0, 1)") == "a"
    con.execute("CALL knn_use('B')")
    knnsql.fit(con, "b", "ex", label="b", features=["x"], replace=True)
    assert one(con, "knn_classify(0, 1)") == "b"
    con.execute("CALL knn_drop('b')")
    refused(con, "SELECT knn_classify(0, 1)", "No model is the default", "knn_use")
    con.execute("CALL knn_use('a'); CALL knn_drop('a')")
    assert one(con, "knn_classify(0, 1), (SELECT count(*) FROM ex)") == ("c", 1)


@pytest.mark.parametrize("source", ["temporary", "frame", "clause", "file"])
def test_what_others_cannot_see_is_copied(con, tmp_path, source):
    rows = "SELECT range::HUGEINT AS x, ['b', 'a'][range + 1]::ENUM('b', 'a') AS y FROM range(2)"
    frame = pd.DataFrame({"x": [0, 1], "y": ["b", "a"]})  # noqa: F841
    con.execute(f"CREATE TEMP TABLE temporary AS {rows}; COPY temporary TO '{tmp_path}/f.csv'")
    name = f"{tmp_path}/f.csv" if source == "file" else source
    con.execute(f"WITH clause AS ({rows}) FROM knn_fit('m', '{name}', label := 'y')").fetchall()
    con.execute("DROP TABLE temporary")
    assert con.execute("FROM m_examples").fetchall() == [(0, "b"), (1, "a")]
    assert one(con, "knn_classify(0.5, 2)") == ("b" if source in ("temporary", "clause") else "a")


def test_fit_overwrites_only_its_own_copy_and_only_when_told(con):
    frame = pd.DataFrame({"x": [0], "y": ["a"]})
    con.execute("CREATE TABLE mine_examples AS SELECT 1 AS precious")
    with pytest.raises(knnsql.Error, match="did not make it"):
        knnsql.fit(con, "mine", frame, label="y", replace=True)
    knnsql.fit(con, "m", frame, label="y")
    knnsql.fit(con, "second", "m_examples", label="y")
    with pytest.raises(knnsql.Error, match="'second' uses it"):
        knnsql.fit(con, "m", frame, label="y", replace=True)
    con.execute("CALL knn_drop('second'); CALL knn_drop('m')")
    with pytest.raises(knnsql.Error, match="replace"):
        knnsql.fit(con, "m", frame, label="y")
    knnsql.fit(con, "m", frame.assign(y="b"), label="y", replace=True)
    assert one(con, "knn_classify(0, 1), (FROM mine_examples)") == ("b", 1)
    con.execute("INSERT INTO m_examples VALUES (5, 'added')")
    with pytest.raises(knnsql.Error, match="rows have changed"):
        knnsql.fit(con, "m", frame, label="y", replace=True)
    assert knnsql.fit(con, "m", "m_examples", label="y", replace=True)["examples_used"] == 2


GOOD = {"x": [1, 2, 3], "y": ["a", "b", "a"]}


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (GOOD, {"label": "z"}, "no column 'z'"),
        (GOOD, {"label": None}, "needs a label"),
        (GOOD, {"features": ["x", "y"]}, "cannot also be a feature"),
        (GOOD, {"features": ["x", "X"]}, "named twice"),
        (GOOD, {"exclude": ["x"]}, "no features"),
        (GOOD, {"k": 4}, "3 usable examples"),
        (GOOD, {"k": 1.5}, "whole number"),
        (GOOD, {"weights": "distanse"}, "Did you mean 'distance'"),
        (GOOD, {"wieghts": "distance"}, "Did you mean 'weights'"),
        (GOOD, {"metric": "euclidian"}, "Did you mean 'euclidean'"),
        (GOOD, {"metric": "minkowski", "p": 0.5}, "1 or more"),
        (GOOD, {"metric": "cosine", "p": 3}, "has no p"),
        (GOOD, {"significance": {"x": -1}}, "0 or more"),
        (GOOD, {"significance": {"xx": 1}}, "Did you mean 'x'"),
        (GOOD, {"class_weights": {"c": 2}}, "no class 'c'"),
        (GOOD, {"class_weights": {"a": 0}}, "above 0"),
        (GOOD, {"task": "regress"}, "a label that is a number"),
        (GOOD, {"objective": "mse"}, "does not suit"),
        ({**GOOD, "x": ["1", "2", "n/a"]}, {}, "mostly numbers"),
        ({**GOOD, "x": ["p", "q", "r"]}, {"metric": "cosine"}, "numbers only"),
        ({**GOOD, "x": [1, 2, -1e101]}, {}, "at most 1e\\+100"),
        ({**GOOD, "x": [[1, 2], [3], [4, 5]]}, {}, "length 1"),
        ({**GOOD, "x": [[0.0] * 4097] * 3}, {}, "4,096"),
        ({**GOOD, "x": [{"a": 1}] * 3}, {}, "cannot be a feature"),
        ({**GOOD, "x": [float("nan")] * 3}, {}, r"x \(empty\)"),
        ({**GOOD, "x": [float("nan")] * 3}, {"features": ["x"], "missing": "null"}, "no usable examples"),
        ({**GOOD, "x": [0, 0, 0]}, {"metric": "cosine"}, "zero vector"),
    ],
)
def test_a_failed_fit_says_why_and_changes_nothing(con, rows, options, words):
    knnsql.fit(con, "m", pd.DataFrame({"x": [0], "y": ["kept"]}), label="y")
    before = state(con)
    for name in ("m", "new"):
        with pytest.raises(knnsql.Error, match=words):
            knnsql.fit(con, name, pd.DataFrame(rows), replace=True, **{"label": "y", **options})
    assert state(con) == before and one(con, "knn_classify(0, 1)") == "kept"


def test_a_name_that_exists_needs_replace(con):
    fitted(con, "x, y", "(0, 'a')")
    refused(con, "CALL knn_fit('M', 'ex', label := 'y')", "already a model 'm'", "replace := true")


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO ex VALUES (1, 1, 'b')",
        "UPDATE ex SET x = 5",
        "DELETE FROM ex",
        "CREATE OR REPLACE TABLE ex (y INT)",
    ],
)
@pytest.mark.parametrize("options", ["", ", features := ['x']"])
def test_fit_refuses_uncommitted_changes(con, change, options):
    con.execute(f"CREATE TABLE ex AS SELECT 0 AS x, 0 AS z, 'a' AS y; BEGIN; {change}")
    refused(con, f"CALL knn_fit('m', 'ex', label := 'y'{options})", "uncommitted changes", "COMMIT")


@pytest.mark.parametrize("kind", ["FLOAT[]", "FLOAT[100]"])
@pytest.mark.slow
def test_a_change_to_one_element_of_a_wide_table_is_noticed(con, kind):
    con.execute(f"CREATE TABLE ex AS SELECT list_resize([range], 100, 0)::{kind} AS v, range AS y FROM range(50000)")
    refit(con)
    far = "list_resize([0], 100, 9)"
    for row in (7, 49999):
        assert one(con, f"knn_classify({far}, 1)") == 0
        con.execute(f"BEGIN; UPDATE ex SET v = {far} WHERE y = {row}")
        with pytest.raises(knnsql.Error, match="uncommitted"):
            knnsql.fit(con, "other", "ex", label="y")
        con.execute("COMMIT")
        assert one(con, f"knn_classify({far}, 1)") == row
        kept = api.snapshot(con)
        assert api.snapshot(con) is kept and len(kept.examples) == 50000
        con.execute(f"UPDATE ex SET v = list_resize([{row}], 100, 0) WHERE y = {row}")


@pytest.mark.slow
def test_a_table_that_is_loaded_in_pieces(con):
    con.execute("""CREATE TABLE ex AS SELECT range AS id, if(range % 1000 = 7, NULL, range) AS x,
        'zone' || range // 1000000 AS zone, ['p', 'q'][range % 2 + 1]::ENUM('q', 'p') AS y FROM range(2500000)""")
    assert refit(con, "features := ['x', 'zone'], missing := 'null'")["examples_left_out"] == 2500
    con.execute("CREATE TABLE q AS SELECT 2499007.2 AS x, 'zone2' AS zone")
    assert one(con, "neighbor_id, neighbor_label FROM knn_neighbors('q')") == (2499008, "p")
    assert api.snapshot(con) is api.snapshot(con)


def test_fit_commits_at_once(con):
    con.execute("CREATE TABLE ex AS SELECT 0 AS x, 'a' AS y; BEGIN")
    refit(con)
    assert one(con, "knn_classify(0, 1)") == "a"
    con.execute("ROLLBACK")
    assert one(con, "knn_classify(0, 1)") == "a"


def test_examples_that_would_not_fit_are_refused(con, monkeypatch):
    monkeypatch.setattr("knnsql.store.memory._machine_memory", lambda: 2**30)
    con.execute("CREATE VIEW ex AS SELECT range AS x, 1 AS y FROM range(1000000000000)")
    refused(con, "CALL knn_fit('m', 'ex', label := 'y')", "would not fit in memory", "1.0 GiB")


@pytest.mark.parametrize("source", ["ex", "copied"])
@pytest.mark.parametrize(("length", "words"), [(4000, "would not fit in memory"), (5000, "limit is 4,096")])
def test_long_lists_are_refused_before_they_are_read(con, monkeypatch, source, length, words):
    monkeypatch.setattr("knnsql.store.memory._machine_memory", lambda: 2**29)
    rows = f"SELECT range(range, range + {length}) AS v, range % 2 AS y FROM range(1000000000)"
    con.execute(f"CREATE VIEW ex AS {rows}")
    with pytest.raises(knnsql.Error, match=words):
        knnsql.fit(con, "m", "ex" if source == "ex" else rows, label="y")


def test_a_dropped_column_or_table_is_named(con):
    fitted(con, "x, z, y", "(0, 0, 'a')")
    con.execute("DELETE FROM ex")
    refused(con, "SELECT knn_classify(0, 0, 1)", "no usable examples")
    con.execute("ALTER TABLE ex RENAME z TO zz")
    refused(con, "SELECT knn_classify(0, 0, 1)", "no column 'z'", "'zz'", "fit again")
    con.execute("DROP TABLE ex")
    refused(con, "SELECT knn_classify(0, 0, 1)", "cannot read its examples from 'ex'")


def test_schemas_and_attached_databases(con):
    con.execute("CREATE SCHEMA s; CREATE TABLE s.ex AS SELECT 0 AS x, 'in s' AS y")
    con.execute("ATTACH ':memory:' AS other; CREATE TABLE other.ex AS SELECT 0 AS x, 'in other' AS y")
    con.execute(
        "CALL knn_fit('far', 'other.ex', label := 'y'); USE s; CALL knn_fit('near', 'ex', label := 'y'); USE main"
    )
    assert one(con, "knn_classify(0, 1), knn_classify(0, 1, model := 'near')") == ("in other", "in s")
    con.execute("USE other")
    refused(con, "SELECT knn_classify(0, 1)", "no model in the database 'other'")


def test_a_renamed_file_opens_read_only_and_in_plain_duckdb(tmp_path):
    with knnsql.connect(tmp_path / "one.duckdb") as con:
        fitted(con, "x, y", "(0, 'a'), (5, 'b')")
    path = (tmp_path / "one.duckdb").rename(tmp_path / "two.duckdb")
    with knnsql.connect(path, read_only=True) as con:
        assert [one(con, "knn_classify(4, 1)") for _ in range(2)] == ["b", "b"]
        refused(con, "CALL knn_drop('m')", "read-only")
    with duckdb.connect(path) as plain:
        assert one(plain, "name, table_name, features FROM knn_models") == ("m", "ex", ["x"])
        assert one(plain, "count(*) FROM duckdb_functions() WHERE function_name LIKE 'knn%'") == 0


def test_a_read_only_file_that_is_attached_anew_is_read_anew(con, tmp_path):
    for label in "ab":
        con.execute(f"ATTACH '{tmp_path}/f.duckdb' AS f; CREATE OR REPLACE TABLE f.ex AS SELECT 0 AS x, '{label}' AS y")
        con.execute(f"DETACH f; ATTACH '{tmp_path}/f.duckdb' AS f (READ_ONLY)")
        if label == "a":
            knnsql.fit(con, "m", "f.ex", label="y")
            con.execute("UPDATE knn_models SET options = replace(options, '\"k\": 5', '\"k\": 1')")
        assert [one(con, "knn_classify(0, 1)") for _ in range(2)] == [label] * 2
        con.execute("DETACH f")


@pytest.mark.parametrize("kind", ["cut", "interval", "period"])
def test_a_pandas_column_that_duckdb_cannot_read_is_named(con, kind, tmp_path):
    odd = {
        "cut": pd.cut([1, 2, 3], 2),
        "interval": pd.interval_range(0, 3),
        "period": pd.period_range("2020", periods=3),
    }
    frame = pd.DataFrame({"x": [1, 2, 3], "band": odd[kind]})
    with pytest.raises(knnsql.Error, match=r"column 'band'.*astype\(str\)"):
        knnsql.fit(con, "m", frame, label="band")
    fitted(con, "x, y", "(1, 'a')")
    with pytest.raises(knnsql.Error, match="column 'band'"):
        knnsql.score(con, frame, tmp_path / "out.parquet")


@pytest.mark.parametrize("length", [3, 100])
@pytest.mark.slow
def test_examples_read_in_pieces_are_all_used_and_a_bad_one_spoils_nothing(con, monkeypatch, length):
    monkeypatch.setattr("knnsql.store.loading.WHOLE_VALUES", 0)
    rows = 4096 if length > 3 else 300_000
    con.execute(f"CREATE TABLE ex AS SELECT range(range, range + {length}) AS v, range AS y FROM range({rows})")
    assert refit(con, "task := 'classify'")["examples_used"] == rows
    last = f"knn_classify(range({rows}, {rows + length}), 1)"
    assert one(con, last) == rows - 1
    con.execute("UPDATE ex SET v = [1] WHERE y = 5; CREATE TABLE bad AS FROM ex ORDER BY y")
    refused(con, "CALL knn_fit('b', 'bad', label := 'y')", "Among the examples in 'bad'", "length 1")
    refused(con, f"SELECT {last}", "Among the examples in 'ex'", "length 1")
    con.execute("DELETE FROM ex WHERE y = 5")
    assert one(con, last) == rows - 1


def test_columns_that_are_left_out_do_not_count_towards_the_limit(con):
    con.execute(
        "CREATE TABLE ex AS SELECT 'title ' || i AS title, range(i, i + 4096) AS v, i % 2 AS y FROM range(30) t(i)"
    )
    assert refit(con)["features"] == ["v"]
    assert knnsql.fit(con, "copy", con.table("ex").to_arrow_table(), label="y")["features"] == ["v"]
