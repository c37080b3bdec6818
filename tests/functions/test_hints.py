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
        ("knn_tune('m')", "model := 'm'"),
        ("knn_fit('n', 'm_examples', reading := struct_pack(zzz := 1), lable := 'y')", "Did you mean 'label'"),
    ],
)
def test_the_error_says_what_to_write(con, call, words):
    with pytest.raises(duckdb.Error) as caught:
        con.execute(f"FROM {call}").fetchall()
    assert words in words_of(caught.value, call)
