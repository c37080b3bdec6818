"""JSON records, and tables saved as one JSON object."""

import json

import pandas as pd
import pytest
from sample_files import relation, rows, save

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_json_strings_are_typed_like_cells(start):
    records = [{"a": "1", "b": "0042", "c": {"d": "01-02-03"}}, {"A": 2.6, "b": "7"}, {"a": "n/a", "late": True}]
    expected = [(1, "0042", {"d": "01-02-03"}, None), (2.6, "7", None, None), (None, None, None, True)]
    assert rows(start + json.dumps(records), "f.json") == expected
    assert rows(start + "\n".join(map(json.dumps, records)), "f.jsonl") == expected


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", ["columns", "index", "split", "table", "lists", "wrapped"])
def test_a_table_saved_as_one_json_object(layout, indent):
    columns = {"x": [34.125, None], "code": ["0042", "7"], "ok": [True, False], "v": [[1.5, 2], [3, 4]]}
    frame = pd.DataFrame(columns, index=[5, 2])
    if layout in ("lists", "wrapped"):
        wrapped = {"count": 2, "data": json.loads(frame.to_json(orient="records"))}
        text = json.dumps(columns if layout == "lists" else wrapped, indent=indent)
    else:
        text = frame.to_json(orient=layout, indent=indent)
    found = relation(save("f.json", text + "\n"), decimal=",").project("x, code, ok, v")
    assert found.fetchall() == list(zip(*columns.values(), strict=True))


def test_json_records_stay_records():
    assert rows('{"v": [1, 2]}', "f.json") == [([1, 2],)]
    assert rows('{"a": [1], "b": [2]}\n{"a": [3], "b": [4]}\n', "f.json") == [([1], [2]), ([3], [4])]
    assert rows('{"a": [1, 2], "b": [3, 4]}', "f.jsonl") == [([1, 2], [3, 4])]
    assert rows('{"id": 1, "orders": [{"n": 2}]}', "f.json") == [(1, [{"n": 2}])]
