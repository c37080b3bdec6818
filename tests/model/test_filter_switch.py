"""Another thread may switch an index's filter at any moment."""

from small import column, fitted

from knnsql.model import predictors
from knnsql.search.index import Index


def test_a_tree_that_has_just_been_replaced_is_not_fused(con, monkeypatch):
    monkeypatch.setenv("KNNSQL_FILTER", "brute_force")
    monkeypatch.setattr(Index, "has_quick_tree", lambda _: True)  # as it was just before the switch
    monkeypatch.setattr(predictors, "FUSED_AFTER", 0)
    fitted(con, "x, y", "(0, 'a'), (99, 'b')")
    for _ in range(2):  # The first batch shows that queries do not repeat, which fusing requires.
        assert column(con, "knn_classify(range + 0, 1) FROM range(100)") == ["a"] * 50 + ["b"] * 50
