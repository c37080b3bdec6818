"""Marks of a gap that are awkward to carry through SQL."""

import pytest
from small import fitted, one, refused


@pytest.mark.parametrize("mark", ["$column", "$", "$$"])
def test_a_mark_may_have_a_dollar_sign(con, mark):
    fitted(con, '"it\'s", y', f"('1', 'a'), ('{mark}', 'b'), ('9', 'c')", f"missing_values := ['{mark}']")
    assert one(con, "knn_classify(8, 1)") == "c"


def test_a_mixed_list_that_cannot_be_read_is_refused_promptly(con):
    fitted(con, "x, y", "(1, 'a'), (2, 'b')", "missing_values := [ -9999 , '?', ]")
    marks = "[-9999, -99999, -999999, -9999999, -99999999, -999999999, -9999999999, '?', NULL]"
    refused(con, f"CALL knn_fit('n', 'ex', label := 'y', missing_values := {marks})", "mixes numbers and text")
