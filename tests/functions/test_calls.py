"""The SQL functions: their forms, their safety nets, and the places where they work."""

import datetime
import uuid
from decimal import Decimal

import pandas as pd
import pytest
from pytest import approx
from small import column, fitted, one, refit, refused

import knnsql

VERDICTS = ["Yes", "Yes", "No", "No", "No", "No"]


def test_the_applicant_aged_42_is_overdue_by_two_votes_to_one(bank):
    assert one(bank, "knn_classify(42, 34, 3), knn_proba(42, 34, 3)") == ("Yes", approx({"No": 1 / 3, "Yes": 2 / 3}))


@pytest.mark.parametrize(
    "select",
    [
        "knn_classify(age, income, 3) FROM applicants",
        "knn_classify(a, 3) FROM applicants a",
        "knn_classify({'INCOME': income, 'note': [id], 'Age': age}, 3, model := 'RISK') FROM applicants",
        "knn_classify((age, income), 3) FROM applicants",
        "knn_classify(age, income, k) FROM (SELECT *, 3 AS k FROM applicants)",
        "upper(v[1]) || v[2:] FROM (SELECT knn_classify(age, income, 3) AS u, u AS v FROM applicants WHERE u <> '')",
        "knn_classify(age, income, 3) AS v FROM applicants GROUP BY v, id ORDER BY id",
        "knn_classify(age, income, 3) AS v FROM applicants QUALIFY count(*) OVER (PARTITION BY v) > 0 ORDER BY id",
        "list_transform([income], lambda i: knn_classify(age, i, 3))[1] FROM applicants",
        "v FROM (SELECT 3 AS k, knn_classify(age, income, k) AS v FROM applicants)",
        "knn_classify(age, income, k := 3) FROM applicants",
        "knn_classify(age, income, count(*) OVER () - 3) FROM applicants",
        "knn_classify(income, age, 3) FROM applicants NATURAL FULL JOIN applicants b ORDER BY id",
        "knn_classify(s.income, s.age, 3) FROM (SELECT a AS s FROM applicants a)",
        "prediction FROM knn_predict('applicants', k := 3)",
        "prediction FROM knn_predict('memory.main.\"applicants\"', k := 3, model := 'risk')",
        "prediction FROM (WITH few AS (FROM applicants) FROM knn_predict('few', k := 3))",
    ],
)
def test_every_form_gives_the_same_verdicts(bank, select):
    assert column(bank, select) == VERDICTS


def test_views_updates_and_prepared_statements(bank):
    bank.execute("CREATE VIEW scored AS SELECT knn_classify(age, income, 3) AS v FROM applicants")
    assert column(bank, "v FROM scored") == VERDICTS
    bank.execute(
        "ALTER TABLE applicants ADD verdict VARCHAR; UPDATE applicants SET verdict = knn_classify(age, income, 3)"
    )
    assert column(bank, "verdict FROM applicants") == VERDICTS
    for k, verdict in [(3, "Yes"), (None, None)]:
        assert bank.execute("SELECT knn_classify(?, ?, ?)", [42, 34.0, k]).fetchall() == [(verdict,)]
    assert one(bank, "knn_classify(42, 34, NULL), knn_proba(42, 34, NULL), knn_classify(42, 34, 3, model := NULL)") == (
        None,
        None,
        "Yes",
    )


def test_a_data_frame_is_a_source(bank):
    frame = pd.DataFrame({"age": [42], "income": [34]})  # noqa: F841
    assert bank.execute("SELECT prediction FROM knn_predict('frame', k := 3)").fetchall() == [("Yes",)]


def test_swapped_columns(con):
    fitted(con, "age, income, y", "(20,60,'a'), (60,20,'b')")
    con.execute("CREATE TABLE q AS SELECT 58 AS income, 22 AS age")
    assert one(con, "knn_classify(income, age, 1), knn_classify(q, 1), knn_classify(58, 22, 1) FROM q") == (
        "a",
        "a",
        "b",
    )
    assert one(con, "count(*) FROM q WHERE knn_classify(income, age, 1) = 'a'") == 1
    refused(con, "SELECT knn_classify(income, 22, 1) FROM q", "'income'", "expects 'age'")


def test_another_models_features_need_that_model_named(con):
    fitted(con, "a, b, c, d, y", "(0,0,9,9,'p'), (9,9,0,0,'q')", "features := ['a', 'b']")
    con.execute("CALL knn_fit('other', 'ex', label := 'y', features := ['c', 'd'])")
    refused(con, "SELECT knn_classify(c, d, 1) FROM ex", "model := 'other'")
    assert column(con, "knn_classify(c, d, 1, model := 'other') FROM ex") == ["p", "q"]
    assert column(con, "knn_classify(c, d, 1, model := 'm') FROM ex") == ["q", "p"]


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("SELECT knn_classify(age, income) FROM applicants", ["2 features", "gives 1 and then k"]),
        ("SELECT knn_classify(age, income, 1, 3) FROM applicants", ["2 features", "gives 3"]),
        ("SELECT knn_classify(age, income, id) FROM applicants", ["the column 'id'", "call it k"]),
        ("SELECT knn_classify(1, 2, 2.5)", ["k is 2.5", "whole number"]),
        ("SELECT knn_classify(age, id::TEXT) FROM applicants", ["2 features", "gives 1 and then k"]),
        (f"SELECT knn_classify({', '.join('1' * 18)})", ["more than 16 features"]),
        ("SELECT knn_classify(1, 2, 'three')", ["'k' is a number", "'three'"]),
        ("SELECT knn_classify(1, 2, 0)", ["k is 0", "from 1"]),
        ("SELECT knn_classify(1, 2, 'nan'::DOUBLE)", ["k is nan"]),
        ("SELECT knn_classify(1, 2, 10001)", ["10,000"]),
        ("SELECT knn_classify(1, 2, id - 101) FROM applicants", ["k is 0"]),
        ("SELECT knn_classify(1, 'high', 3)", ["'income' is a number", "text, such as 'high'"]),
        ("SELECT knn_classify(1, 1e101, 3)", ["'income'", "1e+101", "1e+100"]),
        ("SELECT knn_classify(1, 2, 3, model := 'rsk')", ["Did you mean 'risk'"]),
        ("SELECT knn_classify({'age': 1, 'incme': 2})", ["no column 'income'", "'incme'"]),
        ("SELECT knn_regress(1, 2, 3)", ["'overdue'", "number"]),
        ("WITH s AS (SELECT *, 1 AS Prediction FROM applicants) FROM knn_predict('s')", ["column 'Prediction'"]),
        ("WITH s AS (SELECT *, 1 AS rank FROM applicants) FROM knn_neighbors('s')", ["column 'rank'"]),
        ("FROM knn_predict('applicants', k := 61)", ["k is 61", "60 usable"]),
        ("FROM knn_predict('aplicants')", ["applicants"]),
        ("FROM knn_predict('nowhere/*.parquet')", ["nowhere/*.parquet"]),
    ],
)
def test_a_bad_call_names_its_cause(bank, sql, words):
    refused(bank, sql, *words)


@pytest.mark.parametrize(
    ("label", "value"),
    [
        ("7::TINYINT", 7),
        ("true", True),
        ("0.1::DOUBLE + 0.2", 0.1 + 0.2),
        ("0.1::FLOAT", approx(0.1)),
        ("1.50::DECIMAL(4, 2)", Decimal("1.50")),
        ("170141183460469231731687303715884105727::HUGEINT", 2**127 - 1),
        ("DATE '2026-02-03'", datetime.date(2026, 2, 3)),
        ("'it''s'::ENUM('a', 'it''s')", "it's"),
        ("'\\x00\\xFF'::BLOB", b"\x00\xff"),
        (f"'{uuid.UUID(int=5)}'::UUID", uuid.UUID(int=5)),
        ("['a, b', 'c']", ["a, b", "c"]),
        ("'NULL'", "NULL"),
    ],
)
def test_the_result_has_the_labels_type(con, label, value):
    fitted(con, "x, y", f"(1, {label})", "task := 'classify'")
    con.execute("CREATE TABLE q AS SELECT 0 AS x")
    kind = one(con, "typeof(y) FROM ex")
    for call in ("knn_classify(0, 1)", "map_keys(knn_proba(0, 1))[1]", "prediction", "neighbor_label"):
        assert one(con, f"{call}, typeof({call}) FROM knn_predict('q'), knn_neighbors('q')") == (value, kind)


def test_odd_names_stay_names(con):
    con.execute("""CREATE TABLE "my ""таблица"".x" ("Воз'раст" INT, "a.b $c" INT, "метка; DROP" TEXT, "i""d" TEXT)""")
    con.execute("""INSERT INTO "my ""таблица"".x" VALUES (1, 2, 'д''а', 'one'), (8, 9, '"нет"', 'two')""")
    knnsql.fit(con, 'мод\'ель "$1"', 'my "таблица".x', label="метка; DROP", id='i"d', k=1)
    assert column(con, """knn_classify("a.b $c", "Воз'раст", 1) FROM "my ""таблица"".x" """) == ["д'а", '"нет"']
    assert column(con, """neighbor_id FROM knn_neighbors('my "таблица".x', model := 'мод''ель "$1"')""") == [
        "one",
        "two",
    ]


def test_neighbours_ranks_and_ties(con):
    fitted(con, "id, x, y", "('p',3,'a'), ('q',1,'b'), ('r',-3,'c'), ('s',3,'d'), ('t',9,'e')", "scale := 'none'")
    con.execute("CREATE TABLE q AS FROM (VALUES (0), (NULL), (9)) t(x)")
    con.execute("SET default_order = 'desc'")
    rows = con.execute("FROM knn_neighbors('q', k := 2)").fetchall()
    assert rows == [(0, 1, 1, "q", "b"), (0, 2, 3, "p", "a"), (None,) * 5, (9, 1, 0, "t", "e"), (9, 2, 6, "p", "a")]
    tied = con.execute("SELECT rank, neighbor_id FROM knn_neighbors('q', k := 2, with_ties := true) WHERE x = 0")
    assert tied.fetchall() == [(1, "q"), (2, "p"), (2, "r"), (2, "s")]


def test_a_source_keeps_its_order_across_threads(con):
    fitted(con, "x, y", "(0, 0), (1, 1)")
    con.execute("CREATE TABLE q AS SELECT range AS n, range % 2 AS x FROM range(300000)")
    for table in ("knn_predict('q')", "knn_neighbors('q')"):
        got = con.execute(f"FROM {table}").fetchnumpy()
        assert (got["n"] == range(300000)).all() and (
            got.get("prediction", got.get("neighbor_label")) == got["x"]
        ).all()


def test_long_text_labels_in_two_calls(con):
    labels = ["approved after café review", "declined for a second time"]
    fitted(con, "x, y", f"(0, '{labels[0]}'), (1, '{labels[1]}')")
    con.execute("CREATE TABLE q AS SELECT range % 2 AS x FROM range(300000)")
    for _ in range(20):
        rows = con.execute(
            "SELECT x, knn_classify(x, 1), knn_classify(1 - x, 1), count(*) FROM q GROUP BY ALL"
        ).fetchall()
        assert sorted(rows) == [(0, *labels, 150000), (1, *labels[::-1], 150000)]


def test_sixteen_features_by_position_and_more_by_row(con):
    con.execute(
        f"CREATE TABLE ex AS SELECT {', '.join(f'range * {j + 1} AS f{j}' for j in range(40))}, range y FROM range(5)"
    )
    refit(con)
    assert column(con, "knn_classify(ex, 1) FROM ex") == list(range(5))
    names = [f"f{j}" for j in range(16)]
    refit(con, f"features := {names}")
    assert column(con, f"knn_classify({', '.join(names)}, 1) FROM ex") == list(range(5))


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ("true, false", "1, 0"),
        ("true, false", "'Yes', 'No'"),
        ("true, false", "1.0, 0.0"),
        ("1, 0", "true, false"),
        ("'Yes', 'No'", "true, false"),
        ("'Y', 'N'", "true, false"),
    ],
)
def test_a_boolean_matches_its_other_spellings(con, stored, given):
    fitted(con, "owner, y", "({}, 'a'), ({}, 'b')".format(*stored.split(", ")), "categorical := ['owner']")
    con.execute(f"CREATE TABLE q AS SELECT unnest([{given}]) AS owner")
    assert con.execute("SELECT prediction, nearest_distance FROM knn_predict('q')").fetchall() == [("a", 0), ("b", 0)]


@pytest.mark.parametrize("pair", ["nf", "MF", "NS"])
def test_a_boolean_matches_only_a_column_of_truths(con, pair):
    fitted(con, "c, y", "('{}', 'a'), ('{}', 'b')".format(*pair))
    assert one(con, "knn_proba(false, 1)") == {"a": 0.5, "b": 0.5}


def test_text_matches_a_category_that_is_a_number_by_value(con):
    fitted(con, "c, y", "(1e5, 'a'), (2e3, 'b'), (1.5, 'c'), (NULL, 'd')", "categorical := ['c']")
    texts = "unnest(['1E5', '2E3', '1.50']) t(code)"
    assert column(con, f"knn_classify(code, 1) FROM {texts}") == ["a", "b", "c"]
    for odd in ("x", "nan", "snan", "1e999999"):
        assert one(con, f"knn_proba('{odd}', 1)['d']") == 0.25
    fitted(con, "c, y", "('42', 'a'), ('7', 'b')", "categorical := ['c']")
    assert one(con, "knn_proba('0042', 1)") == {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(
    "labels",
    [
        "'yes', 'Yes'",
        "'', '-'",
        "'element1', 'element2'",
        """'a"b', 'c''d.e'""",
        "'É', 'é'",
        "'NULL', 'null'",
        "'NULL', 'x'",
        "-1, 7",
        "-1::BIGINT, 7",
        "1::TINYINT, 7::TINYINT",
        "false, true",
        "0.5, 1.5",
        "DATE '2020-01-01', DATE '2021-01-01'",
    ],
)
def test_any_labels_are_the_keys_of_probabilities_and_votes(con, labels):
    con.execute(f"CREATE TABLE ex AS SELECT unnest([0, 1, 5]) AS x, [{labels}][1 + (x > 0)::INT] AS y")
    knnsql.fit(con, "m", "ex", label="y", task="classify")
    first, second = one(con, labels)
    assert one(con, "knn_proba(0, 2), knn_explain(0, 3).votes") == ({first: 0.5, second: 0.5}, {first: 1, second: 2})
    assert column(con, "knn_proba(x, 1) FROM (VALUES (NULL), (5)) t(x)") == [None, {first: 0, second: 1}]
    assert one(con, "typeof(knn_proba(0, 1))") == f"MAP({one(con, 'typeof(y) FROM ex LIMIT 1')}, DOUBLE)"


def test_a_bad_example_is_not_blamed_on_the_query(con):
    fitted(con, "v, y", "([1, 2], 'a'), ([3, 4], 'b')")
    con.execute("INSERT INTO ex VALUES ([5], 'c')")
    refused(con, "SELECT knn_classify([1, 2], 1)", "Among the examples in 'ex'", "length 1")
