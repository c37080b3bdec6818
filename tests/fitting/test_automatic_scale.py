"""The scale auto follows the table."""

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx
from small import one, refit


@pytest.mark.parametrize("size", [2_000, 30_000])  # the larger table keeps its index while rows are appended
@pytest.mark.parametrize("extreme", [999_999, 700])
def test_an_extreme_value_after_the_fit_does_not_drown_its_feature(con, size, extreme):
    a, b = np.random.default_rng(0).random((2, size))
    con.from_arrow(pa.table({"a": a, "b": b, "y": a > 0.5})).create("ex")
    assert refit(con)["scale"] == "zscore"
    nearest = "distance FROM knn_neighbors('SELECT -1 AS a, 0.5 AS b')"

    def expected(scale):
        return approx(np.hypot((a + 1) / scale, (b[:size] - 0.5) / b.std()).min())

    assert one(con, nearest) == expected(a.std())
    con.execute(f"INSERT INTO ex VALUES ({extreme}, 0.5, true)")
    b = np.append(b, 0.5)
    low, high = np.quantile(np.append(a, extreme), [0.25, 0.75])
    assert one(con, nearest) == expected((high - low) / 1.349)
    con.execute("DELETE FROM ex WHERE a > 1")
    b = b[:size]
    assert one(con, nearest) == expected(a.std())
