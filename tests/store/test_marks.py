"""Marks of a gap that are awkward to carry through SQL."""

import pytest
from small import fitted, one


@pytest.mark.parametrize("mark", ["$column", "$", "$$"])
def test_a_mark_may_have_a_dollar_sign(con, mark):
    fitted(con, '"it\'s", y', f"('1', 'a'), ('{mark}', 'b'), ('9', 'c')", f"missing_values := ['{mark}']")
    assert one(con, "knn_classify(8, 1)") == "c"
