"""Which columns are text, sets and sparse vectors, and what the SQL functions make of them."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import knnsql

WORDS = ["amber", "birch", "cedar", "delta", "ember", "flint"]
ERRORS = (knnsql.Error, duckdb.Error)


@pytest.fixture
def firms(con):
    """30 names that never repeat. A firm's class follows its first word."""
    rows = [(f"{a} {b}", a[0], float(WORDS.index(b)), [a, b]) for a in WORDS for b in WORDS if a != b]
    table = pa.table(list(zip(*rows, strict=True)), ["name", "y", "size", "tags"])
    con.from_arrow(table).create("firms")
    return con


def kinds(con, name="m"):
    return con.execute("SELECT layout->>'$.features[*].kind' FROM knn_models WHERE name = ?", [name]).fetchall()[0][0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["number", "set"]),
        ({"text": ["NAME"]}, ["text", "number", "set"]),
        ({"features": ["name", "size"]}, ["text", "number"]),
        ({"exclude": ["size", "tags"]}, ["text"]),
        ({"features": ["name", "tags"], "text": ["name"], "categorical": ["name", "tags"]}, ["category", "category"]),
        ({"features": ["name", "tags"], "metric": "hamming"}, ["category", "category"]),
    ],
)
def test_fit_decides_the_kinds(firms, options, expected):
    knnsql.fit(firms, "m", "firms", label="y", **options)
    assert kinds(firms) == expected


def test_fit_says_how_to_use_text_that_it_leaves_out(firms):
    [ignored] = firms.sql("SELECT ignored_columns FROM knn_fit('m', 'firms', label := 'y')").fetchall()[0][0]
    assert ignored.startswith("name (") and "name it in text" in ignored


def test_a_join_on_text_alone_leaves_out_what_shares_no_term(con):
    con.execute("CREATE TABLE known AS FROM (VALUES ('Acme Ltd'), ('Москва'), ('北京大学'), (''), (NULL)) t(name)")
    con.execute(
        "CREATE TABLE asked AS FROM (VALUES ('LTD. acme'), ('москве'), ('北京'), ('zzz'), (''), (NULL)) t(name)"
    )
    found = con.sql("SELECT neighbor_name, distance = 0 FROM knn_join('asked', 'known', k := 2)").fetchall()
    assert found == [("Acme Ltd", True), ("Москва", False), ("北京大学", False), *[(None, None)] * 3]


def test_sets_of_integers_match_by_value_and_have_no_width(con):
    con.execute("CREATE TABLE t AS FROM (VALUES (range(5000), 'all'), ([7, 9, 9], 'few')) t(basket, y)")
    con.execute("CALL knn_fit('m', 'SELECT * FROM t', label := 'y', sets := ['basket'])")
    for basket in ("[9, 7, 1]", "['9', '7', '1']"):
        found = con.sql(f"SELECT knn_explain({basket}, 1).voters[1]").fetchall()[0][0]
        assert (found["label"], found["features"]) == ("few", {"basket": [7, 9, 9]})
        assert found["distance"] == pytest.approx((1 - 2 / 6**0.5) ** 0.5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_sparse_vector_gives_what_the_dense_list_would(con, metric):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(40, 6)) * (rng.random((40, 6)) < 0.4)
    dense[0], dense[1, 2] = 0, np.nan
    maps = pa.array(
        [[(j, v) for j, v in enumerate(row) if v] for row in dense.tolist()], pa.map_(pa.int64(), pa.float64())
    )
    con.from_arrow(pa.table({"dense": dense.tolist(), "sparse": maps})).create("t")
    query = "SELECT distance FROM knn_join('t', 't', features := [?], k := 4, metric := ?)"
    expected, found = ([d for (d,) in con.execute(query, [name, metric]).fetchall()] for name in ("dense", "sparse"))
    assert found == pytest.approx(expected)


def test_the_weights_follow_the_table(con):
    con.execute("CREATE TABLE t AS FROM (VALUES ('aaa', 'a'), ('bbb', 'b'), ('aaa ccc', 'c')) t(name, y)")
    con.execute("CALL knn_fit('m', 't', label := 'y', text := ['name'])")
    assert con.sql("SELECT knn_classify('aaa bbb', 1)").fetchall() == [("b",)]
    con.execute("INSERT INTO t VALUES ('bbb ddd', 'd'), ('bbb eee', 'e')")
    assert con.sql("SELECT knn_classify('aaa bbb', 1)").fetchall() == [("a",)]


def test_an_explanation_has_the_spelling_and_each_feature_s_part(con):
    con.execute("CREATE TABLE t AS FROM (VALUES ('Acme', 0, 'a'), ('ACME', 2, 'a')) t(name, x, y)")
    con.execute("CALL knn_fit('m', 't', label := 'y', text := ['name'], scale := 'none')")
    voters = con.sql("SELECT knn_explain('other', 0, 2).voters").fetchall()[0][0]
    assert [voter["features"]["name"] for voter in voters] == ["Acme", "ACME"]
    assert voters[1]["parts"] == pytest.approx({"name": 1 / 5, "x": 4 / 5})


@pytest.mark.slow
def test_evaluation_and_tuning_take_text(con):
    rows = [(f"{word} {number:02}", word) for word in WORDS[:3] for number in range(12)]
    con.from_arrow(pa.table(list(zip(*rows, strict=True)), ["name", "y"])).create("t")
    con.execute(
        "CALL knn_fit('m', 'SELECT *, 1 AS one FROM t', label := 'y', text := ['name'], k := 'auto', "
        "significance := 'auto')"
    )
    for how in ("method := 'loo'", "folds := 3", "test := 'SELECT name || ''x'' AS name, y, 1 AS one FROM t'"):
        assert con.sql(f"SELECT value FROM knn_evaluate({how}, k := 7) WHERE metric = 'accuracy'").fetchall() == [(1,)]
    query = "SELECT plausible FROM knn_predict('SELECT ''birhc birch'' AS name, 1 AS one', coverage := 0.8)"
    assert con.sql(query).fetchall() == [(["birch"],)]


def test_a_name_that_is_like_no_other_is_the_outlier(firms):
    firms.execute("INSERT INTO firms (name) VALUES ('quixotic'); CALL knn_fit('m', 'firms', features := ['name'])")
    found = firms.sql("SELECT name, k_distance FROM knn_outliers(k := 3) ORDER BY lof DESC LIMIT 1").fetchall()
    assert found == [("quixotic", 1)]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "knn_fit('m', 'firms', label := 'y', metric := 'manhattan')",
            "'manhattan' cannot compare 'tags', which is a set",
        ),
        ("knn_fit('m', 'firms', label := 'y', features := ['name'], metric := 'learned')", "'name', which is text"),
        ("knn_fit('m', 'firms', label := 'y', text := ['tags'])", "a list goes in sets"),
        ("knn_fit('m', 'firms', label := 'y', sets := ['size'])", "a set is a list of text or of integers"),
        ("knn_impute('firms')", "knn_impute cannot compare 'tags'.*Exclude"),
        ("knn_join('SELECT ''a'' AS tags', 'firms')", "'tags' is VARCHAR in the source"),
        ("knn_join('SELECT MAP {1: 1e101} AS m', 'SELECT MAP {1: 1e0} AS m')", "may be at most 1e\\+100"),
    ],
)
def test_refusals_name_the_way_out(firms, statement, message):
    with pytest.raises(ERRORS, match=message):
        firms.sql(f"FROM {statement}").fetchall()


def test_a_query_of_the_wrong_shape_is_refused(firms):
    knnsql.fit(firms, "m", "firms", label="y", features=["name", "tags"])
    for arguments, message in [("['a'], ['a']", "'name' is text.*Pass one text"), ("'a', 'a'", "Pass a list")]:
        with pytest.raises(ERRORS, match=message):
            firms.sql(f"SELECT knn_classify({arguments}, 1)").fetchall()


def test_rows_appended_to_a_large_table_bring_their_terms(con, monkeypatch):
    monkeypatch.setattr("knnsql.model.appended.FEWEST_ROWS", 50)
    con.execute("CREATE TABLE t AS SELECT 'item ' || i AS name, 'old' AS y FROM range(100) t(i)")
    con.execute("CALL knn_fit('m', 't', label := 'y')")
    assert con.sql("SELECT knn_classify('zebra', 1)").fetchall() == [("old",)]
    con.execute("INSERT INTO t VALUES ('Zebras', 'new')")
    assert con.sql("SELECT knn_classify('zebra', 1), knn_classify('item 7', 1)").fetchall() == [("new", "old")]


@pytest.fixture
def goods(con):
    rows = "('red apple', 10, 'a'), ('blue bus', 50, 'b'), ('green car', 30, 'b'), ('fig', 7, 'a'), ('van', 9, 'b')"
    con.execute(f"CREATE TABLE goods AS FROM (VALUES {rows}) t(name, price, y)")
    return con


def test_a_handful_of_names_beside_numbers_are_no_categories(goods):
    for call in ("knn_join('goods', 'goods')", "knn_clusters('goods', within := 0.5)"):
        with pytest.raises(ERRORS, match="hardly repeat"):
            goods.sql(f"FROM {call}").fetchall()
    goods.execute("CREATE TABLE asked AS SELECT 'Red Apple' AS name, 10 AS price")
    found = goods.sql("SELECT distance FROM knn_join('asked', 'goods', features := ['name', 'price'])").fetchall()
    assert found == [(pytest.approx(0, abs=1e-6),)]


def test_text_that_shares_no_term_is_answered_with_a_warning(goods, caplog):
    knnsql.fit(goods, "m", "goods", label="y", features=["name"], text=["name"], k=1)
    query = "SELECT knn_classify(x, 1, model := 'm') FROM unnest(['', 'zzz', NULL, 'apples']) t(x)"
    assert goods.sql(query).fetchall() == [("b",), ("b",), ("b",), ("a",)]
    assert "shares no term with any example, in at least 3 rows" in caplog.text


def test_a_map_to_text_is_no_sparse_vector(con):
    con.execute("CREATE TABLE e AS SELECT MAP {'x': 1.5} AS v; CREATE TABLE s AS SELECT MAP {'x': 'a'} AS v")
    with pytest.raises(ERRORS, match="a MAP to numbers"):
        con.sql("FROM knn_join('s', 'e')").fetchall()


def test_ragged_integers_point_to_sets(con):
    con.execute("CREATE TABLE e AS FROM (VALUES ([1, 2], 'a'), ([3], 'b')) t(basket, y)")
    with pytest.raises(ERRORS, match="name the column in sets"):
        knnsql.fit(con, "m", "e", label="y")


@pytest.mark.parametrize(("value", "is_advised"), [("red bus", True), ("bus", False)])
def test_an_unseen_category_of_several_words_points_to_text(goods, caplog, value, is_advised):
    knnsql.fit(goods, "m", "goods", label="y", features=["name"], categorical=["name"], k=1)
    goods.execute("SELECT knn_classify(?, 1, model := 'm')", [value]).fetchall()
    assert "no example has" in caplog.text
    assert ("name the column in text" in caplog.text) == is_advised


def test_cosine_refuses_text_beside_numbers(goods):
    with pytest.raises(ERRORS, match="outweigh it. Use the metric 'euclidean'"):
        knnsql.fit(goods, "m", "goods", label="y", text=["name"], metric="cosine")
