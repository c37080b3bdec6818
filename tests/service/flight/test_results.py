"""Results that wait to be fetched."""

import pyarrow as pa
import pytest

import knnsql
from knnsql.service.flight.results import ResultStore


def test_the_oldest_results_make_room_and_each_is_fetched_once():
    store = ResultStore(limit=2000)
    first, second, _ = (store.put(pa.table({"x": [n] * 100})) for n in range(3))
    assert store.take(second)["x"].to_pylist() == [1] * 100
    for gone in (first, second):
        with pytest.raises(knnsql.Error, match="result is gone"):
            store.take(gone)
