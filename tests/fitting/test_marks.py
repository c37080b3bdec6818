"""Marks of a gap that are awkward to carry through SQL."""

import pytest
from small import fitted, one, refused


@pytest.mark.parametrize("mark", ["$column", "$", "$$"])
def test_a_mark_may_have_a_dollar_sign(con, mark):
    fitted(con, '"it\'s", y', f"('1', 'a'), ('{mark}', 'b'), ('9', 'c')", f"missing_values := ['{mark}']")
    assert one(con, "knn_classify(8, 1)") == "c"


def test_a_mixed_list_that_cannot_be_read_is_refused_promptly(con):
    fitted(con, "x, y", "(1, 'a'), (2, 'b')", "missing_values := [ -9999 , '?', ]")
    marks = "[-9999, -99999, -999999, -9999999, -99999999, -999999999, -9999999999, '?', 1 + 1]"
    refused(con, f"CALL knn_fit('n', 'ex', label := 'y', missing_values := {marks})", "mixes numbers and text")


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ("[-9999, '?', NULL]", ["-9999", "?"]),
        ("[-9999, /* 7, */ 'it''s, 5', 1.5]", ["-9999", "it's, 5", "1.5"]),
        ("['?', 99999999999, -1]", ["?", "99999999999", "-1"]),
    ],
)
def test_marks_come_from_the_argument_and_not_from_a_comment(con, marks, expected):
    fitted(con, "x, y", "(1, 'a'), (2, 'b')")
    con.execute(f"CALL knn_fit('n', 'ex', label := 'y', missing_values := {marks}) -- was missing_values := [1, 'NA']")
    assert one(con, "options ->> '$.missing_values[*]' FROM knn_models WHERE name = 'n'") == expected
