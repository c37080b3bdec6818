"""Scores and ranges are those of the stored model, also once its examples have been replaced."""

import numpy as np
import pytest
from evaluating import evaluated, fit, store


def following(column, seed, size=1000):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 3))
    return x, 3 * x[:, column] + rng.normal(size=size) / 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"metric": "learned"}, {"significance": "auto"}])
def test_a_distance_that_no_longer_suits_is_scored_as_stored(con, caplog, options):
    fit(con, *following(0, 0), **options)
    assert evaluated(con)["rmse"] < 0.7
    assert "again" not in caplog.text

    store(con, "later", *following(1, 1))
    store(con, "recent", *following(1, 2))
    con.execute("DELETE FROM ex; INSERT INTO ex FROM later")
    reported = evaluated(con, "coverage := 0.9")
    assert "Fit it again" in caplog.text
    rmse, covered, width = con.execute("""
        SELECT sqrt(avg((y - prediction) ** 2)), avg((y BETWEEN prediction_low AND prediction_high)::INT),
            avg(prediction_high - prediction_low)
        FROM knn_predict('recent', coverage := 0.9)""").fetchone()
    assert rmse > 1 and 0.86 < covered < 0.94
    assert [reported["rmse"], reported["width"]] == pytest.approx([rmse, width], rel=0.15)
