"""The defaults that fit settles from the examples do not depend on the order of the rows."""

import pytest
from small import refit


@pytest.mark.parametrize("order", ["i", "i DESC"])
def test_free_text_is_no_feature_even_if_it_repeats_in_the_first_rows(con, order):
    con.execute(f"""CREATE TABLE ex AS SELECT if(i < 600, 'none', 'note ' || i) AS note, i % 7 AS x, i % 2 AS y
        FROM range(10000) t(i) ORDER BY {order}""")
    assert refit(con)["features"] == ["x"]
