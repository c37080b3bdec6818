"""A statement predicts from the examples that its own transaction sees, or fails."""

import random
import threading

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from small import fitted, one, refit, refused

import knnsql
from knnsql.functions import own_changes

# Each gives the label of the example nearest to 4, which is also the only row of the table q.
CALLS = [
    "SELECT knn_classify(4, 1)",
    "SELECT knn_classify(q, 1) FROM q",
    "SELECT map_keys(knn_proba(x, 1))[list_position(map_values(knn_proba(x, 1)), 1)] FROM q",
    "SELECT knn_explain(x, 1).prediction FROM q",
    "SELECT c FROM scored",
    "EXECUTE prepared(4)",
    "SELECT (SELECT knn_classify(x, 1)) FROM q",
    "SELECT knn_classify(x, 1) AS c FROM q GROUP BY c ORDER BY c",
    "SELECT prediction FROM knn_predict('q')",
    "SELECT prediction FROM knn_predict('SELECT 4 AS x')",
    "SELECT neighbor_label FROM knn_neighbors('q')",
    "SELECT neighbor_y FROM knn_join('q', 'ex')",
]
# DuckDB allows no subquery in these places.
WITHOUT_SUBQUERY = [
    "SELECT knn_classify(4, 1) AS c, c || '' AS again",
    "SELECT list_transform([4], lambda x: knn_classify(x, 1))[1]",
    "INSERT INTO log VALUES (4) RETURNING knn_classify(x, 1)",
    "SELECT knn_classify(x, 1) AS c FROM q WHERE c <> ''",
    "FROM unnest([knn_classify(4, 1)])",
]
CHANGES = {
    "INSERT INTO ex VALUES (5, 'c')": "c",
    "UPDATE ex SET y = 'z' WHERE x = 0": "z",
    "DELETE FROM ex WHERE x = 0": "b",
    "DELETE FROM ex WHERE x = 0; INSERT INTO ex VALUES (0, 'z')": "z",
    "ALTER TABLE ex ALTER y TYPE VARCHAR USING upper(y)": "A",
    "CREATE OR REPLACE TABLE ex AS FROM (VALUES (0, 'z'), (10, 'b')) t(x, y)": "z",
}


def set_up(con):
    con.execute("""CREATE TABLE IF NOT EXISTS q AS SELECT 4 AS x; CREATE TABLE IF NOT EXISTS log (x INT);
        CREATE OR REPLACE VIEW scored AS SELECT knn_classify(x, 1) AS c FROM q;
        PREPARE prepared AS SELECT knn_classify($1::INT, 1)""")


@pytest.fixture(params=["memory", "file"])
def db(request, tmp_path):
    with knnsql.connect(tmp_path / "db.duckdb" if request.param == "file" else None) as con:
        fitted(con, "x, y", "(0, 'a'), (10, 'b')")
        set_up(con)
        yield con


def first(con, sql, *parameters):
    return con.execute(sql, parameters).fetchall()[0][0]


def assert_answers(con, expected, calls):
    assert {sql: first(con, sql) for sql in calls} == dict.fromkeys(calls, expected)


def test_a_relation_where_no_subquery_is_allowed(db):
    db.execute("BEGIN")
    relations = [
        db.sql(WITHOUT_SUBQUERY[0]),
        db.sql(WITHOUT_SUBQUERY[0]).limit(1),
        db.table("q").select("knn_classify(x, 1) AS c, c || ''"),
    ]
    assert [relation.fetchall() for relation in relations] == [[("a", "a")]] * 3
    db.execute(f"COMMIT; CREATE VIEW again AS {WITHOUT_SUBQUERY[0]}; BEGIN; PREPARE again AS {WITHOUT_SUBQUERY[0]}")
    assert_answers(db, "a", ["EXECUTE again", "FROM again"])
    db.execute("UPDATE ex SET y = 'z'")
    with pytest.raises(duckdb.Error, match="Move the call into a subquery"):
        db.sql(WITHOUT_SUBQUERY[0]).fetchall()


def test_every_form_of_call_sees_its_transactions_change(db):
    db.execute("BEGIN")
    assert_answers(db, "a", WITHOUT_SUBQUERY)
    db.execute("INSERT INTO ex VALUES (5, 'c')")
    assert_answers(db, "c", CALLS)
    assert first(db, "SELECT knn_classify(?, 1)", 4) == "c"
    assert first(db, "SELECT prediction FROM knn_predict(?)", "q") == "c"
    for sql in (CALLS[0], "SELECT prediction FROM knn_predict('q')"):
        assert db.sql(sql).fetchall() == db.sql(sql).limit(1).fetchall() == [("c",)]
    db.execute("ROLLBACK")
    assert_answers(db, "a", CALLS + WITHOUT_SUBQUERY)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("db", ["memory"], indirect=True)
def test_a_change_counts_until_it_is_rolled_back(db, change):
    both = [CALLS[0], "SELECT prediction FROM knn_predict('q')"]
    other = db.cursor()
    knnsql.register(other)
    db.execute(f"BEGIN; {change}")
    assert_answers(db, CHANGES[change], both)
    assert_answers(other, "a", both)
    db.execute("ROLLBACK")
    assert_answers(db, "a", both)


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_that_cannot_see_a_change_fails(db, change):
    for sql in WITHOUT_SUBQUERY:
        db.execute(f"BEGIN; {change}")
        refused(db, sql, "Move the call into a subquery")
        db.execute("ROLLBACK")


def test_functions_of_the_examples_own_rows_see_a_change(con):
    fitted(con, "x, y", "(0, 1.5), (10, 3.5)")
    con.execute("BEGIN; INSERT INTO ex VALUES (4, 9.5)")
    assert one(con, "knn_regress(5, 1)") == 9.5
    assert con.execute("SELECT prediction FROM knn_cross_predict()").fetchall() == [(9.5,), (9.5,), (1.5,)]
    assert one(con, "count(*) FROM knn_outliers(k := 1)") == 3
    assert one(con, "value FROM knn_evaluate() WHERE metric = 'mae'") == pytest.approx((8 + 6 + 8) / 3)


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_commit_of_another_cursor_does_not_count(db, change):
    db.execute("BEGIN; FROM ex")
    db.cursor().execute(change)
    assert_answers(db, "a", [CALLS[0], CALLS[-2]])
    refused(db, WITHOUT_SUBQUERY[0], "Move the call into a subquery")
    db.execute("ROLLBACK")
    assert_answers(db, CHANGES[change], [CALLS[0], WITHOUT_SUBQUERY[0]])


@pytest.mark.slow
def test_an_alias_works_in_a_transaction_after_committed_inserts_and_in_a_read_only_file(tmp_path):
    def check(con):
        con.execute("BEGIN; INSERT INTO log VALUES (1)")
        assert first(con, WITHOUT_SUBQUERY[0]) == one(con, "arg_min(y, abs(x - 4)) FROM ex")
        con.execute("COMMIT")

    with knnsql.connect(tmp_path / "db.duckdb") as con:
        con.execute("CREATE TABLE ex AS SELECT range * 3 AS x, 'c' || range % 7 AS y FROM range(130000)")
        refit(con)
        set_up(con)
        for change in (
            "INSERT INTO ex VALUES (4, 'z')",
            "BEGIN; DELETE FROM ex WHERE x < 9; INSERT INTO ex VALUES (4, 'undone'); ROLLBACK",
            "CHECKPOINT",
        ):
            con.execute(change)
            check(con)
    with knnsql.connect(tmp_path / "db.duckdb") as con:
        check(con)
        con.execute("DELETE FROM ex WHERE x = 0")
    with knnsql.connect(tmp_path / "db.duckdb", read_only=True) as con:
        con.execute("BEGIN")
        assert_answers(con, "z", WITHOUT_SUBQUERY[:2])


@pytest.mark.parametrize("columns", ["x INT PRIMARY KEY, y TEXT", "x INT, y TEXT, twice AS (2 * x)"])
def test_a_table_with_a_key_or_a_generated_column(con, columns):
    con.execute(f"CREATE TABLE ex ({columns}); INSERT INTO ex VALUES (0, 'a'), (10, 'b')")
    refit(con, "features := ['x']")
    con.execute("BEGIN")
    assert first(con, WITHOUT_SUBQUERY[0]) == "a"
    con.execute("UPDATE ex SET x = 5 WHERE y = 'b'")
    assert first(con, CALLS[0]) == "b"
    refused(con, WITHOUT_SUBQUERY[0], "Move the call into a subquery")


def test_an_update_that_stores_predictions_uses_the_corrected_examples(con):
    fitted(con, "x, y", "(0, 'a'), (10, 'b')")
    con.execute("CREATE TABLE q AS SELECT 4 AS x, '' AS y; BEGIN; UPDATE ex SET y = upper(y)")
    con.execute("UPDATE q SET y = knn_classify(x, 1); INSERT INTO q VALUES (9, knn_classify(9, 1)); COMMIT")
    assert con.execute("FROM q").fetchall() == [(4, "A"), (9, "B")]


@pytest.mark.parametrize("is_own", [True, False])
def test_tables_that_exchange_their_names(con, is_own):
    fitted(con, "x, y", "(0, 'a')")
    con.execute("CREATE TABLE new AS SELECT 0 AS x, 'z' AS y; BEGIN")
    exchange = "ALTER TABLE ex RENAME TO t; ALTER TABLE new RENAME TO ex; ALTER TABLE t RENAME TO new"
    (con if is_own else con.cursor()).execute(exchange)
    refused(con, WITHOUT_SUBQUERY[0], "Move the call into a subquery")


def test_a_plan_of_an_unknown_shape_proves_nothing(con, monkeypatch):
    fitted(con, "x, y", "(0, 'a')")
    plan_of = own_changes.plan_of
    monkeypatch.setattr(own_changes, "plan_of", lambda query, optimize=False: t"'?'" if optimize else plan_of(query))
    con.execute("BEGIN; INSERT INTO ex VALUES (4, 'z')")
    refused(con, WITHOUT_SUBQUERY[0], "Move the call into a subquery")


def test_a_table_that_is_renamed_to_replace_the_examples(con):
    fitted(con, "x, y", "(0, 'a')")
    con.execute("CREATE TABLE new AS SELECT 0 AS x, 'z' AS y")
    con.execute("BEGIN; ALTER TABLE ex RENAME TO old; ALTER TABLE new RENAME TO ex")
    assert first(con, CALLS[0]) == "z"
    refused(con, WITHOUT_SUBQUERY[0], "Move the call into a subquery")


def test_an_alias_works_in_a_long_transaction_beside_a_busy_cursor_until_an_update(con):
    fitted(con, "x, y", "(0, 'a')")
    knnsql.register(other := con.cursor())
    con.execute("BEGIN")
    for _ in range(70):
        first(other, CALLS[0])
    assert first(con, WITHOUT_SUBQUERY[0]) == "a"
    con.execute("UPDATE ex SET y = 'z'")
    refused(con, WITHOUT_SUBQUERY[0], "Move the call into a subquery")


def test_a_clause_with_a_tables_name_is_not_taken_for_it(con):
    con.execute("CREATE TABLE ex AS SELECT 0 AS x, 'a' AS y")
    refused(con, "WITH ex(x, y) AS (SELECT 1, 'b') FROM knn_fit('m', 'ex', label := 'y')", "rename it")


@pytest.mark.parametrize("change", [*CHANGES, "CREATE OR REPLACE VIEW v AS FROM ex WHERE x > 0"])
def test_a_model_of_a_view_sees_a_change_or_fails(con, change):
    con.execute("CREATE TABLE ex AS FROM (VALUES (0, 'a'), (10, 'b')) t(x, y); CREATE VIEW v AS FROM ex")
    con.execute("CALL knn_fit('m', 'v', label := 'y'); BEGIN")
    con.execute(change)
    assert first(con, CALLS[0]) == CHANGES.get(change, "b")
    refused(con, WITHOUT_SUBQUERY[0], "Move the call into a subquery")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT knn_classify(?, 1) AS c, c || '' AS again",
        "SELECT list_transform([?], lambda x: knn_classify(x, 1))[1]",
        "INSERT INTO log VALUES (?) RETURNING knn_classify(x, 1)",
    ],
)
@pytest.mark.parametrize("db", ["memory"], indirect=True)
def test_parameters_where_no_subquery_is_allowed(db, sql):
    assert first(db, sql, 4) == "a"
    db.execute("BEGIN")
    assert first(db, sql, 4) == db.sql(sql, params=[4]).fetchall()[0][0] == "a"
    db.execute("INSERT INTO ex VALUES (5, 'c')")
    with pytest.raises(duckdb.Error, match="Move the call into a subquery"):
        first(db, sql, 4)


@pytest.mark.parametrize("how", ["locked", "registered in a transaction"])
def test_a_connection_that_has_no_clock_still_sees_its_changes(how):
    with duckdb.connect() as con:
        con.execute("CREATE TABLE ex AS FROM (VALUES (0, 'a'), (10, 'b')) t(x, y)")
        con.execute("SET lock_configuration = true" if how == "locked" else "BEGIN")
        knnsql.register(con)
        refit(con)
        assert first(con, CALLS[0]) == "a"
        if how == "locked":
            con.execute("BEGIN")
        con.execute("INSERT INTO ex VALUES (5, 'c')")
        assert first(con, CALLS[0]) == "c"
        con.execute("COMMIT")
        assert_answers(con, "c", [CALLS[0], WITHOUT_SUBQUERY[0]])
        con.execute("BEGIN; DELETE FROM ex WHERE x = 5")
        refused(con, WITHOUT_SUBQUERY[0], "Move the call into a subquery")


@pytest.mark.parametrize("is_locked", [False, True])
@pytest.mark.parametrize(
    "sql", ["CALL knn_drop('m')", "CALL knn_fit('m', 'SELECT 0 AS x, ''z'' AS y', label := 'y', replace := true)"]
)
def test_a_rollback_loses_no_model_and_no_copied_rows(sql, is_locked):
    with duckdb.connect() as con:
        con.execute(f"SET lock_configuration = {is_locked}")
        knnsql.fit(con, "m", pa.table({"x": [0], "y": ["a"]}), label="y")
        con.execute("BEGIN")
        with pytest.raises(knnsql.Error, match="COMMIT first"):
            knnsql.fit(con, "m", pa.table({"x": [0], "y": ["z"]}), label="y", replace=True)
        refused(con, sql, "COMMIT first")
        con.execute("ROLLBACK")
        assert one(con, "knn_classify(0, 1), (SELECT y FROM m_examples)") == ("a", "a")
        con.execute(sql).fetchall()


def test_a_fit_that_replaces_nothing_works_in_a_transaction(con):
    con.execute("BEGIN")
    knnsql.fit(con, "m", pa.table({"x": [0, 10], "y": ["a", "b"]}), label="y")
    assert_answers(con, "a", [CALLS[0], WITHOUT_SUBQUERY[0]])


@pytest.mark.parametrize("before", ["", "WITH unused AS (SELECT 1)"])
def test_fit_beside_a_cursor_that_inserts(con, before):
    con.execute("CREATE TABLE ex AS SELECT range * 2 AS x, range % 2 AS y FROM range(200000)")
    done, other = threading.Event(), con.cursor()

    def insert():
        while not done.wait(0.002):
            other.execute("INSERT INTO ex VALUES (1, 1)")

    (writer := threading.Thread(target=insert)).start()
    try:
        for _ in range(4):
            assert first(con, f"{before} SELECT examples_used FROM knn_fit('m', 'ex', label := 'y', replace := true)")
    finally:
        done.set()
        writer.join()


@pytest.mark.parametrize("begin", ["", "BEGIN;"])
def test_columns_that_exchange_their_names(con, tmp_path, begin):
    fitted(con, "lat, lon, y", "(1.5, 9.5, 'a'), (9.5, 1.5, 'b')")
    pq.write_table(pa.table({"lat": [1], "lon": [9]}), tmp_path / "q.parquet")

    def answers():
        knnsql.score(con, tmp_path / "q.parquet", f"{tmp_path}/out/", rescore=True)
        return one(con, f"knn_classify({{'lat': 1, 'lon': 9}}, 1), prediction FROM '{tmp_path}/out/*.parquet'")

    assert answers() == ("a", "a")
    con.execute(
        begin + "ALTER TABLE ex RENAME lat TO t; ALTER TABLE ex RENAME lon TO lat; ALTER TABLE ex RENAME t TO lon"
    )
    assert answers() == ("b", "b")


def test_any_two_boolean_labels_that_are_swapped_are_noticed(con):
    con.execute("CREATE TABLE ex AS SELECT range * 2 AS x, range % 2 = 0 AS y FROM range(300000)")
    refit(con)
    # With one round of hashing, these two rows' changes would cancel in the sum.
    change = "hash(x // 2 + 1, x, NOT y)::HUGEINT - hash(x // 2 + 1, x, y)"
    rows = one(
        con, f"list(x) FROM ex GROUP BY abs({change}) HAVING count(*) = 2 AND sum({change}) = 0 ORDER BY 1 LIMIT 1"
    )
    con.execute(f"UPDATE ex SET y = NOT y WHERE x IN {rows}")
    assert one(con, f"knn_classify({rows[0]}, 1)") == one(con, f"y FROM ex WHERE x = {rows[0]}")


def test_a_list_that_moves_to_another_feature_is_noticed(con):
    fitted(con, "u, v, y", "([0], [0], 'a'), ([9], NULL, 'b'), (NULL, [5], 'c')", "missing := 'impute'")
    assert one(con, "knn_explain([9], [2], 1).voters[1].features") == {"u": [9], "v": [None]}
    con.execute("UPDATE ex SET u = v, v = u WHERE y = 'b'")
    assert one(con, "knn_explain([0], [9], 1).voters[1].features") == {"u": [None], "v": [9]}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_answer_is_that_of_a_scan_of_the_rows_that_its_statement_sees(db, seed):
    rng, cursors, is_open, answered = random.Random(seed), [db, db.cursor()], [False, False], 0
    knnsql.register(cursors[1])
    set_up(cursors[1])
    places = rng.sample(range(5, 1000), 200)  # all differ, and lie on one side of the query, so none tie
    db.execute("DELETE FROM ex; INSERT INTO ex VALUES (1000, 'last')")
    nearest = "x = (SELECT min(x) FROM ex) AND x < 1000"
    for step, place in enumerate(sorted(places, reverse=True)[:120]):
        who, action = rng.randrange(2), rng.choice(["write", "write", "predict", "predict", "toggle"])
        con = cursors[who]
        if action == "toggle":
            con.execute(rng.choice(["COMMIT", "ROLLBACK"]) if is_open[who] else "BEGIN")
            is_open[who] = not is_open[who]
            continue
        writes = [
            f"INSERT INTO ex VALUES ({place}, 'i{step}')",
            f"UPDATE ex SET y = 'u{step}' WHERE {nearest}",
            f"DELETE FROM ex WHERE {nearest}",
        ]
        sql = rng.choice(writes if action == "write" else rng.choice([CALLS, WITHOUT_SUBQUERY]))
        expected = one(con, "arg_min(y, x) FROM ex")
        try:
            answer = first(con, sql)
        except duckdb.Error as error:
            is_refusal = is_open[who] and sql in WITHOUT_SUBQUERY and "Move the call into" in str(error)
            assert is_refusal or (action == "write" and "onflict" in str(error))
            if is_open[who]:
                con.execute("ROLLBACK")
                is_open[who] = False
        else:
            assert action == "write" or answer == expected, (step, sql)
            answered += action == "predict"
    assert answered > 25


def test_a_window_may_be_partitioned_by_a_calls_alias(con):
    fitted(con, "x, y", "(0, 'a'), (10, 'b')")
    con.execute("BEGIN")
    query = "SELECT knn_classify(range, 1) AS c, count(*) OVER (PARTITION BY c) FROM range(3, 7, 3) ORDER BY c"
    assert con.execute(query).fetchall() == [("a", 1), ("b", 1)]
