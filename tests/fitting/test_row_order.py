"""The defaults that fit settles from the examples do not depend on the order of the rows."""

import pytest
from small import refit


@pytest.mark.parametrize("order", ["i", "i DESC"])
def test_free_text_is_no_feature_even_if_it_repeats_in_the_first_rows(con, order):
    con.execute(f"""CREATE TABLE ex AS SELECT if(i < 600, 'none', 'note ' || i) AS note, i % 7 AS x, i % 2 AS y
        FROM range(10000) t(i) ORDER BY {order}""")
    assert refit(con)["features"] == ["x"]


@pytest.mark.parametrize("order", ["i", "hash(i)", "hash(-i)", "hash(i + 1), i", "i % 1000, i"])
def test_extreme_values_in_nearly_a_quarter_of_the_rows_are_noticed(con, order):
    con.execute(f"""CREATE TABLE ex AS SELECT if(i < 4990, 1e6, i / 20000) AS x, i % 2 AS y
        FROM range(20000) t(i) ORDER BY {order}""")
    assert any("interquartile range" in warning for warning in refit(con)["warnings"])
