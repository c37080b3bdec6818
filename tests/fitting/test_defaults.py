"""What fit takes from a table when it is told nothing but the label, whatever kind of source holds it."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from programs import run
from pytest import approx
from small import column, fitted, one, refit, refused

import knnsql

pytestmark = pytest.mark.usefixtures("empty_folder")

# A view is followed as a table is, and a Polars frame is read as an Arrow table.
SOURCES = ["view", "select", "pandas", "polars", "csv"]


def source_of(con, kind, rows):
    """The rows of a SELECT as this kind of source."""
    if kind == "view":
        con.execute(f"CREATE OR REPLACE VIEW ex AS {rows}")
        return "ex"
    if kind == "csv":
        con.execute(f"COPY ({rows}) TO 'ex.csv'")
        return "ex.csv"
    return rows if kind == "select" else con.sql(rows).df() if kind == "pandas" else con.sql(rows).pl()


@pytest.fixture(params=SOURCES)
def fit(con, request):
    def fit(rows, **options):
        return knnsql.fit(con, "m", source_of(con, request.param, rows), label="y", replace=True, **options)

    return fit


def values(columns, rows):
    return f"FROM (VALUES {rows}) t({columns})"


def said(found, *words):
    return any(all(word in warning for word in words) for warning in found["warnings"])


def test_a_gap_keeps_its_row_and_counts(con, fit):
    found = fit(
        "SELECT if(i < 30, NULL, i / 100) AS debt, i % 7 AS age, if(i < 30, 'bad', 'good') AS y FROM range(100) t(i)"
    )
    assert found["examples_used"] == 100 and said(found, "'debt' (30)", "missing := 'null'")
    assert one(con, "knn_classify(NULL, 3, 5), knn_classify(0.645, 3, 5), knn_classify(0.5, NULL, 5)") == (
        "bad",
        "good",
        None,
    )


def test_a_gap_takes_the_median_and_a_flag(con):
    fitted(con, "x, y", "(1, 'a'), (2, 'b'), (9, 'c'), (NULL, 'd')", "scale := 'none', metric := 'manhattan'")
    neighbors = "map(list(neighbor_label), list(distance)) FROM knn_neighbors('SELECT {} AS x', k := 4)"
    assert one(con, neighbors.format("NULL::INT")) == {"d": 0, "b": 1, "a": 2, "c": 8}
    assert one(con, neighbors.format(5)) == {"b": 3, "a": 4, "c": 4, "d": 4}


@pytest.mark.parametrize(
    "options", ["metric := 'cosine'", "metric := 'mahalanobis'", "metric := 'haversine'", "metric := 'own'"]
)
def test_some_metrics_fill_no_gap(con, options):
    knnsql.register_metric(con, "own", lambda a, b: np.abs(a[:, None] - b).sum(axis=2))
    found = fitted(con, "lat, lon, y", "(1, 2, 'a'), (3, 1, 'b'), (NULL, 5, 'c')", options)
    assert found["examples_used"] == 2 and said(found, "left out", "'lat' (1)")


def test_lists_and_conditions_are_never_filled(con):
    assert fitted(con, "v, y", "([1, 2], 'a'), (NULL, 'b'), ([1, NULL], 'c')")["examples_used"] == 1
    found = fitted(con, "x, t, y", "(0, 1, 'a'), (9, NULL, 'b'), (1, 2, 'c')", "before := 't'")
    assert one(con, "knn_classify({'x': 9, 't': 5}, 1)") == "c" and said(found, "no 't'")


def test_names_of_identifiers_and_saved_row_numbers(fit):
    names = ["PatientID", "customerId", "User ID", "loan_id", "Unnamed: 0", "index", "rownames"]
    kept = ["paid", "id_checks", "VALID", "humid"]
    columns = ", ".join(f'i * i * 97 AS "{name}"' for name in names + kept)
    assert fit(f"SELECT {columns}, i % 2 AS y FROM range(6) t(i)")["features"] == kept


@pytest.mark.parametrize(
    "option", [{"features": ["x", "shop_id"]}, {"categorical": ["shop_id"]}, {"significance": {"shop_id": 2}}]
)
def test_a_column_that_is_asked_for_is_kept(con, option):
    con.execute("CREATE TABLE ex AS SELECT i % 3 AS x, i AS shop_id, i % 2 AS y FROM range(30) t(i)")
    assert knnsql.fit(con, "m", "ex", label="y", **option)["features"] == ["x", "shop_id"]


def test_the_one_unique_identifier_is_the_id(con, fit):
    assert (
        fit(values("store_id, city_id, x, y", "(3, 7, 0, 'a'), (1, 7, 10, 'b'), (2, 8, 20, 'c')"))["id"] == "store_id"
    )
    assert one(con, "neighbor_id FROM knn_neighbors('SELECT 0 AS x', k := 1)") == 3


@pytest.mark.parametrize(
    ("columns", "expected"), [("a_id, ID", "ID"), ("a_id, b_id", "the row number"), ('"Unnamed: 0", b_id', "b_id")]
)
def test_the_id_among_several(con, columns, expected):
    assert fitted(con, f"{columns}, x, y", "(5, 7, 0, 'a'), (6, 8, 1, 'b')")["id"] == expected


def test_an_extreme_value_is_named_and_does_not_drown_its_feature(con, fit):
    rows = """SELECT if(i % 50 = 0, -9999, level) AS level, (i * 7919 % 101) / 101 AS noise, level > 50 AS y
        FROM (SELECT i, i * 37 % 200 / 2 AS level FROM range(200) t(i))"""
    assert said(fit(rows), "'level'", "-9999", "missing_values")
    assert one(con, "value FROM knn_evaluate() WHERE metric = 'accuracy'") > 0.9


@pytest.mark.parametrize(
    ("x", "scale"), [("i", "zscore"), ("if(i = 0, 1e4, i)", "robust"), ("if(i = 0, 1e4, 1)", "zscore")]
)
def test_the_scale_follows_the_spread(con, x, scale):
    con.execute(f"CREATE TABLE ex AS SELECT {x}::DOUBLE AS x, 'a' AS y FROM range(41) t(i)")
    assert refit(con)["scale"] == scale
    unit = one(con, "(quantile_cont(x, 0.75) - quantile_cont(x, 0.25)) / 1.349, stddev_pop(x) FROM ex")[
        scale == "zscore"
    ]
    assert one(con, "distance FROM knn_neighbors('SELECT -5 AS x')") == approx(one(con, "min(x) + 5 FROM ex") / unit)


CODES = [10, 11, 90]


@pytest.mark.parametrize(
    "zone",
    [
        pd.Categorical(CODES),
        pd.Categorical(map(str, CODES)),
        pd.arrays.ArrowExtensionArray(pa.array(CODES).dictionary_encode()),
        pa.array(CODES).dictionary_encode(),
        pa.array(map(str, CODES)).dictionary_encode(),
        pl.Series(map(str, CODES), dtype=pl.Categorical),
        pl.Series(map(str, CODES), dtype=pl.Enum(list(map(str, CODES)))),
    ],
)
def test_a_declared_category_is_one(con, zone):
    frame = pa.table if isinstance(zone, pa.Array) else pl.DataFrame if isinstance(zone, pl.Series) else pd.DataFrame
    assert knnsql.fit(con, "m", frame({"zone": zone, "y": list("abc")}), label="y")["categories"] == ["zone"]
    assert column(con, "distance FROM knn_neighbors('SELECT 10 AS zone', k := 3)") == [0, 1, 1]


def test_a_label_that_is_declared_a_category_is_classified(con):
    frame = pd.DataFrame({"x": np.arange(30) ** 2, "y": pd.Categorical(np.arange(30) * 1000)})
    assert knnsql.fit(con, "m", frame, label="y")["task"] == "classify"


def test_labels_that_look_like_gaps(con, fit):
    rows = values("x, y", "(0, 'good'), (1, 'NA'), (2, 'NA'), (3, '?'), (4, 'bad')")
    assert said(fit(rows), "'?', 'NA'", "3 rows", "missing_values")
    assert fit(rows, missing_values=["NA", "?"])["examples_used"] == 2


def test_labels_that_differ_in_a_space_are_one_class(con, fit):
    fit(values("x, y", "(0, 'ill'), (1, 'ill '), (2, 'well')"))
    assert one(con, "knn_proba(0, 3)") == approx({"ill": 2 / 3, "well": 1 / 3})


@pytest.mark.parametrize(
    "label", ["format('${:.2f}', 900.0 + 41 * i)", "if(i = 3, 'unknown', (900 + 41 * i)::VARCHAR)"]
)
def test_amounts_as_text_are_never_classes(con, fit, label):
    try:
        assert fit(f"SELECT i % 5 AS x, {label} AS y FROM range(12) t(i)")["task"] == "regress"
    except knnsql.Error as error:
        assert "mostly numbers" in str(error)


@pytest.mark.parametrize(
    ("label", "count", "task"),
    [
        ("150000 + 9100 * i", 10, "regress"),
        ("150000 + 9100 * i", 9, "classify"),
        ("i * 5", 10, "classify"),
        ("i % 8 * 9100", 10, "classify"),
    ],
)
def test_integers_that_are_spread_out_are_regressed(con, label, count, task):
    con.execute(f"CREATE TABLE ex AS SELECT i AS x, {label} AS y FROM range({count}) t(i)")
    assert refit(con)["task"] == task


def test_text_that_hardly_repeats_is_left_out_unless_nothing_else_is_left(con, fit):
    rows = "SELECT 'ticket ' || i % 99 AS text, {} i % 2 AS y FROM range(100) t(i)"
    assert fit(rows.format("sin(i) AS x,"))["features"] == ["x"]
    assert fit(rows.format(""))["features"] == ["text"]


HALVES = pa.FixedSizeListArray.from_arrays(pa.array(np.array([0, 0, 4, 4], np.float16)), 2)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": pd.arrays.SparseArray([0.0, 4.0], fill_value=0), "y": ["a", "b"]}),
        pd.DataFrame({"x": pd.arrays.SparseArray([False, True]), "y": pd.arrays.SparseArray(["a", "b"])}),
        pd.DataFrame({"x": np.array([0, 4], np.float16), "y": ["a", "b"]}),
        pd.DataFrame({"x": list(np.array([[0, 0], [4, 4]], np.float16)), "y": ["a", "b"]}),
        pa.table({"x": HALVES, "y": ["a", "b"]}).to_pandas(types_mapper=pd.ArrowDtype),
        pa.table({"x": HALVES, "y": ["a", "b"]}),
        pa.table({"x": HALVES.cast(pa.list_(pa.float16())), "y": ["a", "b"]}),
        pl.from_arrow(pa.table({"x": HALVES, "y": ["a", "b"]})),
        pl.LazyFrame({"x": [0, 4], "y": ["a", "b"]}),
    ],
)
def test_types_that_duckdb_lacks_are_read(con, frame):
    knnsql.fit(con, "m", frame, label="y", k=1)
    knnsql.score(con, frame, "out.parquet")
    assert column(con, "prediction FROM 'out.parquet'") == ["a", "b"]


def test_a_constant_feature_is_named(fit):
    assert said(fit(values("x, fee, y", "(0, 0, 'a'), (1, 0, 'b')")), "'fee' is constant")


def test_marks_of_a_gap(con, fit):
    rows = values("x, z, y", "(1, '1.5', 'a'), (-9999, '2.5', 'b'), (3, '?', 'c'), (5, '4.5', '?'), (7, '9', 'd')")
    found = fit(rows, missing_values=[-9999, "?"], k=1)
    assert (found["examples_used"], found["categories"]) == (4, []) and said(found, "'x' (1)", "'z' (1)")
    con.execute(f"COPY ({rows}) TO 'q.csv'")
    knnsql.score(con, "q.csv", "out.parquet")
    for scored in ("knn_predict('q.csv')", "'out.parquet'"):
        assert column(con, f"prediction FROM {scored} WHERE nearest_distance = 0") == list("abcd")


@pytest.mark.parametrize("marks", ["[-9999, '?']", "['?', -9999.0]", "['-9999', '?']"])
def test_a_list_of_marks_in_sql(con, marks):
    found = fitted(con, "x, z, y", "(1, '?', 'a'), (-9999, '2', 'b'), (3, '3', 'c')", f"missing_values := {marks}")
    assert said(found, "'x' (1)", "'z' (1)")
    join = f"neighbor_y FROM knn_join('SELECT -9999 AS x', 'ex', missing_values := {marks})"
    assert one(con, join) == con.sql(f"SELECT {join}").fetchall()[0][0] == "b"


def test_marks_that_duckdb_would_cast_stay_as_written(con):
    found = fitted(
        con, "x, z, y", "(1, 'NaN', 'a'), (99.5, '2', 'b'), (3, '3', 'c')", "missing_values := [99.5, 'NaN']"
    )
    assert said(found, "'x' (1)", "'z' (1)")


def test_a_transaction_fills_the_gaps_of_marked_numbers(con):
    fitted(con, "x, y", "('1', 'a'), ('?', 'b'), ('5', 'c')", "missing_values := ['?']")
    con.execute("BEGIN; INSERT INTO ex VALUES ('9', 'd')")
    assert one(con, "knn_classify(8, 1), knn_classify('?', 1), knn_classify(NULL, 1)") == ("d", "b", "b")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("max(nearest_distance) FROM knn_predict('f.csv', $)", 0),
        ("max(distance) FROM knn_neighbors('f.csv', $)", 0),
        ("max(x) FROM knn_outliers('f.csv', k := 1, $)", 9.125),
        ("max(neighbor_x) FROM knn_join('f.csv', 'f.csv', features := ['x'], $)", 9.125),
        ("value FROM knn_evaluate(test := 'f.csv', $) WHERE metric = 'accuracy'", 1),
        ("count(*) > 0 FROM knn_confusion(test := 'f.csv', $)", True),
        ("count(*) > 0 FROM knn_thresholds('a', test := 'f.csv', $)", True),
        ("count(*) > 0 FROM knn_tune(test := 'f.csv', $)", True),
        ("count(*) FROM knn_importance(test := 'f.csv', $)", 1),
    ],
)
def test_reading_options_reach_every_function(con, tmp_path, call, expected):
    (tmp_path / "f.csv").write_text("x;y\n1,125;a\n2,125;a\n8,125;b\n9,125;b\n")
    reading = "reading := {'decimal': ','}"
    con.execute(f"CALL knn_fit('m', 'f.csv', label := 'y', k := 1, {reading})")
    assert one(con, "max(x) FROM m_examples") == 9.125
    assert one(con, call.replace("$", reading)) == expected


def test_reading_options_in_python(con, tmp_path):
    (tmp_path / "f.csv").write_text("x;y\n1.125;a\n")
    knnsql.fit(con, "m", "f.csv", label="y", reading={"decimal": ","})
    assert one(con, "x FROM m_examples") == 1125
    with pytest.raises(knnsql.Error, match="Did you mean 'decimal'"):
        knnsql.fit(con, "n", "f.csv", label="y", reading={"decimals": ","})


@pytest.mark.parametrize(
    "text", ["SELECT * FROM ex;", "/* all */ FROM ex -- of them", "-- all\n(from ex)", "WITH t AS (FROM ex) FROM t"]
)
def test_a_select_is_a_source(con, text):
    fitted(con, "x, y", "(0, 'a'), (5, 'b')")
    assert knnsql.fit(con, "n", text, label="y")["examples_used"] == 2
    assert con.execute("SELECT prediction FROM knn_predict(?)", [text]).fetchall() == [("a",), ("b",)]
    assert knnsql.score(con, text, "out.csv")["rows"] == 2


def test_a_source_changes_nothing(con):
    fitted(con, "x, y", "(0, 'a')")
    for text in ("FROM ex; DROP TABLE ex", "FROM knn_drop(''m'')"):
        refused(con, f"FROM knn_predict('{text}')", "one SELECT that changes nothing")


def test_a_warning_is_said_once_a_statement(con, caplog):
    found = fitted(con, "x, tier, y", "(0, 'gold', 'a'), (NULL, 'gold', 'b'), (2, 'iron', 'a')")
    assert caplog.messages == found["warnings"] and {record.levelname for record in caplog.records} == {"WARNING"}
    con.execute("CREATE TABLE q AS SELECT range AS x, 'tin' AS tier FROM range(5000)")
    for sql in ("SELECT knn_classify(q, 1), knn_proba(q, 1) FROM q", "FROM knn_predict('q')"):
        for runner in (con.execute, con.sql, con.sql):
            caplog.clear()
            runner(sql).fetchall()
            assert len(caplog.messages) == 1 and "'tier'" in caplog.text


@pytest.mark.slow
def test_the_command_line_says_what_was_filled_in_and_keeps_it_in_the_summary(tmp_path):
    (tmp_path / "ex.csv").write_text("x,tier,y\n1,Gold,a\n-9999,Gold,b\n?,Iron,b\n4,Iron,a\n")
    (tmp_path / "q.csv").write_text("x,tier\n-9999,gold\n")
    train = "--train", "ex.csv", "--label", "y", "--k", "1", "--missing-values=-9999,?"
    done = run("score", "q.csv", "-o", "out.csv", *train, "--summary", "run.json")
    summary = json.loads((tmp_path / "run.json").read_text())
    assert said(summary, "'gold'", "'Gold'") and said(summary, "gap", "'x' (1)") and "'x' (2)" in done.stderr
    assert pd.read_csv("out.csv")["prediction"].tolist() == ["b"]
