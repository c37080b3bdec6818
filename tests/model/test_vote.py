"""Ties, weights and missing values, on examples small enough to count by hand."""

import itertools

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pytest import approx
from small import column, fitted, one, refit, refused

import knnsql


def test_row_order_plays_no_part_in_a_tie(con):
    rows = ["(1,'a')", "(2,'b')", "(3,'a')", "(-3,'b')", "(3,'b')", "(-3,'b')"]
    fitted(con, "x, y", ",".join(rows), "ties := 'all'")
    assert one(con, "knn_proba(0, 3)['b']") == approx(2 / 3)
    refit(con, "ties := 'first'")
    assert one(con, "knn_classify(0, 3), knn_proba(0, 3)['b']") == ("a", approx(1 / 3))
    refit(con)
    for order in sorted(set(itertools.permutations(rows))):
        con.execute(f"CREATE OR REPLACE TABLE ex AS FROM (VALUES {','.join(order)}) t(x, y)")
        assert one(con, "knn_classify(0, 3), knn_proba(0, 3)['b']") == ("b", approx(7 / 12, rel=1e-9))


def test_a_drawn_vote(con):
    fitted(con, "x, y", "(1,'z'), (2,'a'), (9,'a')")
    assert one(con, "knn_classify(0, 2), knn_classify(1.5, 2)") == ("z", "a")
    refit(con, "ties := 'first'")
    assert one(con, "knn_classify(0, 2), knn_classify(1.5, 2)") == ("a", "a")


@pytest.mark.parametrize(("labels", "first"), [(("10", "9"), 9), (("'lo'::level", "'hi'::level"), "lo")])
def test_labels_sort_as_their_type_does(con, labels, first):
    con.execute("CREATE TYPE level AS ENUM ('lo', 'hi')")
    fitted(con, "x, y", f"(1, {labels[0]}), (3, {labels[1]})")
    assert one(con, "knn_classify(2, 2)") == first


@pytest.mark.parametrize("weights", ["distance", "inverse_square"])
def test_voters_at_distance_zero_take_it_all(con, weights):
    fitted(con, "x, y", "(2,10), (2,30), (3,500)", f"weights := '{weights}'")
    assert one(con, "knn_regress(2, 3), knn_regress(2, 1)") == (20, 20)


def test_the_median_is_the_midpoint_of_an_even_split(con):
    fitted(con, "x, y", "(1,10), (2,30), (3,500), (4,40)", "average := 'median'")
    assert one(con, "knn_regress(0, 2), knn_regress(0, 3), knn_regress(0, 4)") == (20, 30, 35)


def test_class_weights(con):
    fitted(con, "x, y", "(1,'No'), (2,'No'), (3,'Yes'), (7,'No'), (8,'No'), (9,'No')")
    assert one(con, "knn_classify(0, 3)") == "No"
    refit(con, "class_weights := 'balanced'")
    assert one(con, "knn_classify(0, 3), knn_proba(0, 3)['Yes']") == ("Yes", approx(5 / 7))
    refit(con, "class_weights := {'Yes': 2}")
    assert one(con, "knn_classify(0, 3), knn_proba(0, 3)['Yes']") == ("No", 0.5)


@pytest.mark.parametrize(("low", "high", "key"), [("0", "1", "1"), ("false", "true", "true"), ("0.0", "1.0", "1.0")])
def test_class_weights_name_labels_of_any_type(con, low, high, key):
    fitted(con, "x, y", f"(1,{low}), (2,{low}), (3,{high})", f"class_weights := MAP {{{key}: 6}}")
    assert one(con, f"knn_proba(0, 3)[{high}]") == 0.75


@pytest.mark.parametrize(
    "labels",
    ["(-128)::TINYINT, -1, -3", "9007199254740993, 9007199254740999, 9007199254740994", "255::UTINYINT, 254, 0"],
)
def test_whole_number_labels_come_back_as_they_were(con, labels):
    con.execute(f"CREATE TABLE ex AS SELECT unnest([1, 2, 3]) AS x, unnest([{labels}]) AS y")
    refit(con)
    assert column(con, "knn_classify(x, 1) FROM ex") == column(con, "y FROM ex")


def test_k_may_differ_by_row(con):
    fitted(con, "x, y", "(1,10), (2,20), (3,60)")
    assert column(con, "knn_regress(v, k) FROM (VALUES (0,1), (0,NULL), (NULL,2), (0,3), (9,2)) t(v, k)") == [
        10,
        None,
        None,
        30,
        40,
    ]


def test_k_above_the_usable_examples(con):
    fitted(con, "x, y", "(1,'a'), (2,'b'), (3,'b'), (NULL,'a')", "missing := 'null'")
    assert one(con, "knn_classify(1, 3)") == "b"
    refused(con, "SELECT knn_classify(1, 4)", "k is 4", "3 usable examples", "Choose k from 1 to 3")


ROWS = {"x": [0.0, 4.0, 20.0, float("nan")], "y": list("abcd")}


@pytest.mark.parametrize(
    "source", ["ex", pd.DataFrame(ROWS), pl.DataFrame(ROWS), pa.table(ROWS)], ids=["table", "pandas", "polars", "arrow"]
)
def test_null_nan_and_infinity_are_missing(con, source):
    con.execute("CREATE TABLE ex AS FROM (VALUES (0,'a'), (4,'b'), (20,'c'), ('nan'::DOUBLE,'d')) t(x, y)")
    con.execute("CREATE TABLE q AS FROM (VALUES (1), (NULL), ('nan'::DOUBLE), ('inf'::DOUBLE), (19)) t(x)")
    found = knnsql.fit(con, "m", source, label="y", missing="null")
    assert (found["examples_used"], found["examples_left_out"]) == (3, 1)
    assert column(con, "knn_classify(x, 1) FROM q") == ["a", None, None, None, "c"]
    assert column(con, "knn_proba(x, 1)['a'] FROM q") == [1, None, None, None, 0]
    knnsql.fit(con, "m", source, label="y", missing="impute", replace=True)
    assert column(con, "knn_classify(x, 1) FROM q") == list("abbbc")


def test_an_example_without_a_label_is_left_out_and_keeps_the_row_numbers(con):
    found = fitted(con, "x, y", "(0, NULL), (1, 'nan'::DOUBLE), (5, 2.5), (9, 3.5)")
    assert (found["examples_used"], found["examples_left_out"], found["task"]) == (2, 2, "regress")
    con.execute("CREATE TABLE q AS SELECT 0 AS x")
    assert one(con, "neighbor_id, neighbor_label, distance FROM knn_neighbors('q')") == (3, 2.5, 2.5)


def test_past_a_thousand_labels_only_those_with_votes_are_listed(con):
    con.execute("CREATE TABLE ex AS SELECT range AS x, 'L' || range AS y FROM range(1001)")
    refit(con)
    assert one(con, "knn_proba(9.6, 2)") == {"L10": 0.5, "L9": 0.5}
    con.execute("DELETE FROM ex WHERE x = 0")
    assert one(con, "cardinality(knn_proba(9.6, 2))") == 1000
