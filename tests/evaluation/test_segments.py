"""per, baseline and bias in knn_evaluate, against plain SQL on the held-out predictions."""

import datetime

import pytest
from sklearn.metrics import roc_auc_score
from small import refused

import knnsql


@pytest.fixture
def sales(con):
    """Rows that are equal in x and y, which leave-one-out predicts once, differ in their shop and in `old`."""
    con.execute("""CREATE TABLE sales AS SELECT
        i % 7 AS x, (i % 7 + hash(i) % 3)::DOUBLE AS y, hash(i, 1) % 9 < i % 7 AS big,
        ['a', 'b', NULL][1 + i % 3] AS "the shop", DATE '2024-01-01' + i::INTEGER AS sold,
        CASE WHEN i % 10 > 0 THEN i % 5 END AS old, i % 4 = 0 AS rule
        FROM range(120) t(i)""")
    knnsql.fit(con, "m", "sales", label="y", features=["x"], task="regress", k=3)
    return con


def by_segment(con, arguments, *metrics):
    found = {}
    for segment, metric, value in con.execute(
        f"SELECT segment, metric, value FROM knn_evaluate({arguments})"
    ).fetchall():
        if metric in metrics:
            found.setdefault(segment, []).append(value)
    return found


@pytest.mark.parametrize("how", ["method := 'loo'", "folds := 3", "train_fraction := 0.5", "test := 'later'"])
def test_each_segment_has_the_scores_of_its_rows(sales, how):
    sales.execute("CREATE TABLE later AS SELECT * REPLACE (y + 0.5 AS y) FROM sales LIMIT 50")
    expected = sales.execute(f"""
        SELECT "the shop", count(*), avg(abs(prediction - y)), avg(prediction - y), avg((old - y) ** 2)
        FROM knn_cross_predict({how}) WHERE old IS NOT NULL AND prediction IS NOT NULL GROUP BY 1 ORDER BY 1""")
    expected = {shop: pytest.approx(scores) for shop, *scores in expected.fetchall()}
    found = by_segment(sales, f"{how}, per := 'The Shop', baseline := 'old'", "rows", "mae", "bias", "baseline_mse")
    assert found == expected and list(found) == ["a", "b", None]


def test_an_expression_keeps_its_type_and_the_first_fold_has_no_scores(sales):
    how = "order_by := 'sold', folds := 2, coverage := 0.8"
    found = by_segment(
        sales, f"{how}, per := 'date_trunc(''month'', sold)::DATE'", "rows", "unscored", "coverage", "width"
    )
    assert list(found) == [datetime.date(2024, month, 1) for month in (1, 2, 3, 4)]
    assert found[datetime.date(2024, 1, 1)] == [0, 31, None, None]
    april = sales.execute(f"""
        SELECT count(*), 0, avg((y BETWEEN prediction_low AND prediction_high)::INT),
            avg(prediction_high - prediction_low)
        FROM knn_cross_predict({how}) WHERE month(sold) = 4""").fetchone()
    assert found[datetime.date(2024, 4, 1)] == pytest.approx(april)


@pytest.mark.parametrize(
    "per", ["(big, x > 3)", "[x % 2]", "x * 3 -- a note", "ntile(2) OVER (ORDER BY sold)", "NULL::INT"]
)
def test_segments_are_those_of_group_by(sales, per):
    expected = sales.execute(
        f"SELECT s::VARCHAR, count(*) FROM (SELECT {per}\n AS s FROM sales) GROUP BY s ORDER BY s"
    ).fetchall()
    query = f"SELECT segment::VARCHAR, value FROM knn_evaluate(per := '{per}') WHERE metric = 'rows'"
    assert sales.execute(query).fetchall() == expected


def test_classes_by_segment_and_against_a_rule(sales):
    knnsql.fit(sales, "c", "sales", label="big", features=["x"], k=5)
    found = by_segment(sales, "model := 'c', per := 'old > 2', baseline := 'rule'", "error", "baseline_error", "auc")
    rows = sales.execute("""SELECT old > 2, list(big), list(if(big, label_proba, 1 - label_proba).round(9)),
        avg((prediction != big)::INT), avg((rule != big)::INT) FROM knn_cross_predict(model := 'c') GROUP BY 1""")
    assert found == {key: pytest.approx([*errors, roc_auc_score(big, p)]) for key, big, p, *errors in rows.fetchall()}
    refused(sales, "FROM knn_evaluate(model := 'c', baseline := 'sold')", "predicted classes")


def test_a_test_file_and_an_open_transaction(sales, tmp_path):
    sales.execute(f"COPY (SELECT * REPLACE (y + 0.5 AS y) FROM sales) TO '{tmp_path}/t.csv'")
    found = by_segment(
        sales, f"test := '{tmp_path}/t.csv', per := 'month(sold)', baseline := 'old'", "rows", "unscored"
    )
    assert found[1] == [27, 4]
    sales.execute("BEGIN; DELETE FROM sales WHERE month(sold) > 1")
    assert by_segment(sales, "per := 'month(sold)'", "rows") == {1: [31]}


@pytest.mark.parametrize(
    "per",
    [
        "x; DROP TABLE sales",
        "x) FROM sales --",
        "x, y",
        "*",
        "unnest([1, 2])",
        "count(*)",
        "x - avg(x)",
        "(FROM python_map_function())",
        "(FROM query(''SELECT 1''))",
        "(FROM knn_drop(''m''))",
        "",
    ],
)
def test_per_is_one_expression_that_only_reads(sales, per):
    refused(sales, f"FROM knn_evaluate(per := '{per}')", "one expression")
    assert sales.execute("SELECT (SELECT count(*) FROM sales), count(*) FROM knn_models").fetchone() == (120, 1)


def test_a_misspelt_column_is_named(sales):
    refused(sales, "FROM knn_evaluate(per := 'solt')", "'solt'", "'sold'")
    refused(sales, "FROM knn_evaluate(baseline := 'olt')", "'olt'", "'old'")


def test_auc_by_segment_where_ties_give_votes_to_too_many_classes_to_hold(con):
    con.execute("CREATE TABLE t AS SELECT i % 2 AS x, hash(i) % 60 AS y, i < 300 AS early FROM range(600) t(i)")
    knnsql.fit(con, "m", "t", label="y", features=["x"], task="classify", k=1)
    con.execute("CREATE TABLE later AS FROM t; CREATE TABLE first AS FROM t WHERE early")
    found = by_segment(con, "test := 'later', per := 'early'", "auc")
    alone = con.execute("SELECT value FROM knn_evaluate(test := 'first') WHERE metric = 'auc'").fetchone()
    assert found[True] == pytest.approx(alone) and found[True] != found[False]
