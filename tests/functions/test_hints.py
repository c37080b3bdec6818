"""A misplaced or misspelt argument is answered with what to write."""

import duckdb
import pytest

from knnsql.errors import words_of

pytestmark = pytest.mark.usefixtures("tiny_model")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("knn_fit('n', 'm_examples', label = 'y')", "with := and not with ="),
        ("knn_fit('n', 'm_examples', label := 'y', k = 1)", "with := and not with ="),
        ("knn_predict('m_examples', k = 1)", "with := and not with ="),
        ("knn_predict('m_examples', model = 'm')", "with := and not with ="),
        ("knn_evaluate(model = 'm')", "with := and not with ="),
        ("knn_evaluate('m')", "model := 'm'"),
        ("knn_thresholds('m')", "model := 'm'"),
        ("knn_outliers('m')", "model := 'm'"),
        ("knn_tune('m')", "model := 'm'"),
        ("knn_fit('n', 'm_examples', reading := struct_pack(zzz := 1), lable := 'y')", "Did you mean 'label'"),
        ("knn_predict('m_examples', coverge := 0.9)", "Did you mean 'coverage'"),
        ("knn_join('m_examples', 'm_examples', featurs := ['x'])", "Did you mean 'features'"),
    ],
)
def test_the_error_says_what_to_write(con, call, words):
    with pytest.raises(duckdb.Error) as caught:
        con.execute(f"FROM {call}").fetchall()
    assert words in words_of(caught.value, call)


def test_with_no_model_the_first_line_says_only_how_to_fit_one(con):
    con.execute("CALL knn_drop('m')")
    with pytest.raises(duckdb.Error) as caught:
        con.execute("SELECT knn_classify(1, 1)").fetchall()
    first = words_of(caught.value).splitlines()[0]
    assert "CALL knn_fit(" in first and "knnsql fit" in first and "IMPORT DATABASE" not in first
