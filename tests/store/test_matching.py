"""How a query's values are matched with the examples', and how a call that cannot be answered is refused."""

import re

import duckdb
import pandas as pd
import pytest
from programs import run
from small import column, fitted, one, refused

import knnsql
from knnsql.errors import words_of

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_a_code_matches_with_a_fraction_of_zero(con, tmp_path):
    fitted(con, "kids, y", "('0', 'a'), ('1', 'b'), ('2', 'c'), ('3+', 'd')", "categorical := ['kids']")
    (tmp_path / "q.csv").write_text("kids\n0.0\n1.0\n2.0\n")
    for source in ("q.csv", pd.read_csv("q.csv")):
        assert knnsql.score(con, source, "out.parquet")["warnings"] == []
        assert column(con, "prediction FROM 'out.parquet'") == list("abc")
    assert column(con, "prediction FROM knn_predict('q.csv')") == list("abc")


@pytest.mark.parametrize(
    ("given", "words"), [("'gold'", "have 'Gold'"), ("NULL", "such as NULL"), ("'New\u00a0York'", "")]
)
@pytest.mark.parametrize(
    "call", ["knn_classify({}, 1)", "* FROM knn_predict('q')", "* FROM knn_join('q', 'ex', categorical := ['tier'])"]
)
def test_an_unseen_category_is_named(con, caplog, given, words, call):
    fitted(con, "tier, y", "('Gold', 'a'), ('New York', 'b')")
    con.execute(f"CREATE TABLE q AS SELECT {given}::VARCHAR AS tier; SELECT {call.format(given)}").fetchall()
    assert len(caplog.messages) == bool(words) and words in caplog.text


@pytest.mark.parametrize("test", ["ex", "SELECT * FROM ex ORDER BY x DESC", "ex.csv"])
def test_a_test_row_that_is_an_example_is_judged_without_it(con, caplog, test):
    fitted(con, "id, x, y", "(7, 0, 1.5), (8, 1, 2.5), (9, 5, 6.5)", "weights := 'distance'")
    con.execute("COPY ex TO 'ex.csv'")
    assert one(con, f"value FROM knn_evaluate(test := '{test}') WHERE metric = 'mae'") == pytest.approx((1 + 1 + 4) / 3)


def test_without_ids_copies_are_counted_and_kept(con, caplog):
    fitted(con, "x, y", "(0, 1.5), (1, 2.5), (5, 6.5)", "weights := 'distance'")
    assert one(con, "value FROM knn_evaluate(test := 'FROM ex LIMIT 2') WHERE metric = 'mae'") == 0
    assert "2 of the 2" in caplog.text


@pytest.mark.slow
def test_a_report_chooses_k_on_the_examples_and_not_on_the_test_rows(con, tmp_path):
    # Among the examples, every fifth label is noise, which a k of 1 would copy. The test rows repeat that noise.
    rows = "SELECT i + {} AS x, (i < 30) <> (i % 5 = 2) AS y FROM range(60) t(i)"
    con.execute(f"COPY ({rows.format(0)}) TO 'ex.csv'; COPY ({rows.format(0.1)}) TO 'test.csv'")
    run("report", "--train", "ex.csv", "--label", "y", "--test", "test.csv", "-o", "r.html")
    assert int(re.findall(r"The best is k = (\d+)", (tmp_path / "r.html").read_text())[0]) > 2


@pytest.mark.parametrize("begin", ["", "BEGIN;"])
def test_an_example_with_a_list_of_the_wrong_length_is_named_by_its_id(con, begin):
    fitted(con, "doc_id, v, y", "('d1', [0, 0], 'a')")
    con.execute(f"{begin} INSERT INTO ex VALUES ('d2', [1], 'b')")
    refused(con, "SELECT knn_classify([0, 0], 1)", "length 1", "doc_id is 'd2'")


@pytest.mark.parametrize(
    ("sql", "start"),
    [
        ("SELECT knn_classify(0, 9)", "k is 9, but"),
        ("SELECT knn_classify(0, 1, model := 'n')", "There is no model 'n'"),
        ("FROM knn_predict('q', k := 9)", "k is 9, but"),
        ("CALL knn_fit('n', 'ex', label := 'z')", "There is no column 'z'"),
        ("SELECT knn_distance([1], [1, 2])", "knn_distance"),
        ("SELECT knn_classify(x, 1, model := district) FROM q", "A knn function was given the column 'district'"),
        ("SELECT knn_classify(x, 1, model := q.district || '') FROM q", "A knn function was given the column"),
        ("FROM q, knn_predict('q', model := district)", "A knn function was given the column 'district'"),
        ("FROM q, LATERAL (FROM knn_neighbors('q', k := q.x))", "A knn function was given the column"),
        (
            "CALL knn_fit('n', 'ex', label := 'y', wieghts := 'distance')",
            "knn_fit takes 'name', 'source', and the options 'label', ",
        ),
        ("SELECT knn_classify(x, 1, modle := 'm') FROM q WHERE x = 1", "There is no option 'modle'"),
        ("FROM knn_predict()", "knn_predict takes 'source', and"),
    ],
)
def test_an_error_is_told_in_our_own_words(con, sql, start):
    fitted(con, "x, y", "(0, 'a')")
    con.execute("CREATE TABLE q AS SELECT 1 AS x, 'm' AS district")
    with pytest.raises(duckdb.Error) as error:
        con.execute(sql).fetchall()
    words = words_of(error.value)
    assert words.startswith(start) and "\n" not in words, str(error.value)[:1500]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("SELECT range AS x, 1 AS y FROM range(10000000000)", "would not fit in memory"),
        ("SELECT range(range, range + 5000) AS v, 1 AS y FROM range(10000000000)", "limit is 4,096"),
        ("SELECT range(range, range + 4000) AS v, 1 AS y FROM range(10000000000)", "would not fit in memory"),
    ],
)
def test_a_clause_that_is_too_large_is_refused_before_its_rows_are_kept(con, monkeypatch, rows, words):
    monkeypatch.setattr("knnsql.store.memory._machine_memory", lambda: 2**28)
    refused(con, f"WITH big AS ({rows}) FROM knn_fit('m', 'big', label := 'y')", words)


@pytest.mark.parametrize(
    "setting",
    ["produce_arrow_string_view", "arrow_output_list_view", "arrow_large_buffer_size", "arrow_lossless_conversion"],
)
def test_arrow_settings_change_no_answer(con, setting):
    con.execute(f"SET GLOBAL arrow_output_version = '1.5'; SET GLOBAL {setting} = true")
    rows = "(uuid(), 'a long name of a tier', [0, 0], true, 0::HUGEINT, 'a'), (uuid(), 'iron', [5, 5], false, 1, 'b')"
    fitted(con, "id, tier, v, flag, big, y", rows)
    con.execute("CALL knn_fit('copy', 'FROM ex', label := 'y'); BEGIN; UPDATE ex SET y = upper(y)")
    assert column(con, "knn_classify(ex, 1) || knn_classify(ex, 1, model := 'copy') FROM ex") == ["Aa", "Bb"]
    assert column(con, "neighbor_id = id FROM knn_neighbors('ex')") == [True, True]
    assert column(con, "neighbor_y FROM knn_join('ex', 'ex')") == ["A", "B"]
    con.execute("COMMIT")
    assert knnsql.score(con, "ex", "out.parquet")["rows"] == 2


def test_importing_a_view_before_its_model_names_the_cause(con, tmp_path):
    fitted(con, "x, y", "(0, 'a')")
    con.execute("CREATE VIEW scored AS SELECT knn_classify(0, 1) AS c; EXPORT DATABASE 'dump'")
    with knnsql.connect() as other:
        refused(other, "IMPORT DATABASE 'dump'", "out of schema.sql")
        schema = tmp_path / "dump/schema.sql"
        lines = schema.read_text().splitlines(keepends=True)
        schema.write_text("".join(line for line in lines if "VIEW" not in line))
        other.execute("IMPORT DATABASE 'dump';" + "".join(line for line in lines if "VIEW" in line))
        assert one(other, "c FROM scored") == "a"
