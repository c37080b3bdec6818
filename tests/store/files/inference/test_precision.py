"""Long numbers keep their digits, and numbers beyond DOUBLE are refused."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_files import column, read, relation, rows, save, save_parts, texts
from scoring import fitted

import knnsql
from knnsql import Error, score

LONG = 2**53 + 1

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_whole_numbers_keep_every_digit():
    assert column("9007199254740993", "-9223372036854775807") == [9007199254740993, -9223372036854775807]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (LONG, 1.234, [LONG, Decimal("1.234")]),
        (f"[{LONG}, 1.5]", "null", [[str(LONG), "1.5"], None]),
        (f'{{"n?": {10**25 + 1}, "f": 0.5}}', "null", [{"n?": str(10**25 + 1), "f": 0.5}, None]),
        (f'[{{"n": [-{LONG}]}}]', '[{"n": [0.5]}]', [[{"n": [f"-{LONG}"]}], [{"n": ["0.5"]}]]),
        ("[1e20, 7]", "[Infinity]", [[1e20, 7], [float("inf")]]),
    ],
)
def test_a_long_whole_number_in_json_keeps_its_digits(first, second, expected):
    found = rows(f'{{"x": {first}}}\n{{"x": {second}}}\n', "f.jsonl", decimal=",")
    assert [value for (value,) in found] == expected


def test_a_list_feature_is_double_whatever_its_digits():
    assert rows(f'{{"x": [{LONG}, 1.5]}}', "f.jsonl", {"x": "list"}) == [([float(LONG), 1.5],)]


def test_a_long_whole_number_with_thousands_marks_keeps_its_digits():
    assert rows(f"id;x\n1;{LONG:,}\n2;1.5\n") == [(1, LONG), (2, Decimal("1.5"))]


@pytest.mark.parametrize(
    "text",
    ['[{"x": 1e400}]', '[{"x": -1e4000}]', '[{"x": [1, 1e400]}]', '[{"x": {"y": 1e400}}]', '{"x": [1e400], "y": [1]}'],
)
def test_a_json_number_beyond_any_double_is_refused(text):
    with pytest.raises(Error, match="f.json.*1e400.*1e100"):
        rows(text, "f.json")


def test_a_json_number_beyond_any_double_is_carried_as_text():
    assert rows('[{"a": 1, "x": 1e400, "y": [1e400]}]', "f.json", {"a": "number"}) == [(1, "1e400", ["1e400"])]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([LONG, "0.1"], [LONG, Decimal("0.1")]),
        ([f"{LONG}\n0.25", "0.1"], [LONG, Decimal("0.25"), Decimal("0.1")]),
        ([LONG, "1e-30"], [str(LONG), "1e-30"]),
        ([7, "0.1"], [7.0, 0.1]),
    ],
)
def test_another_files_fractions_round_no_whole_number(values, expected):
    assert relation(save_parts(*(f"x\n{value}\n" for value in values))).fetchall() == [(value,) for value in expected]


def test_typed_files_are_united_without_rounding():
    pq.write_table(pa.table({"x": [LONG], "small": [1], "v": [[LONG]], "s": [{"n": LONG}]}), "a.parquet")
    pq.write_table(pa.table({"x": [0.1], "small": [0.5], "v": [[0.5]], "s": [{"n": 0.5}]}), "b.parquet")
    assert relation("*.parquet").fetchall() == [
        (LONG, 1.0, f"[{LONG}]", f"{{'n': {LONG}}}"),
        (Decimal("0.1"), 0.5, "[0.5]", "{'n': 0.5}"),
    ]


def test_scoring_rounds_no_carried_number():
    con, inputs = fitted(), save_parts(f"x,n\n1,{LONG}\n", "x,n\n2,0.5\n")
    score(con, inputs, "out.parquet")
    assert con.sql("SELECT n FROM 'out.parquet'").fetchall() == [(LONG,), (Decimal("0.5"),)]
    with pytest.raises(Error, match=f"0.csv, column 'n' has '{LONG}', which would be rounded"):
        score(con, inputs, "out/")
    assert con.sql("SELECT n FROM 'out/0.parquet'").fetchall() == [(LONG,)]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12345678901234567", "1.5"], ["12345678901234567.0", "1.5"]),
        (["-12345678901234567", "1.5"], ["-12345678901234567.0", "1.5"]),
        (["123456789012345678901", "1e-3"], ["123456789012345678901", "1e-3"]),
    ],
)
def test_a_long_whole_number_is_not_rounded_beside_a_fraction(cells, values):
    assert texts("x\n" + "\n".join(cells)) == [(value,) for value in values]


@pytest.mark.parametrize("cell", ["1e400", "-1.5E+400", "2e308", "1,5e400", "[1, 1e400]"])
def test_a_number_beyond_any_double_is_refused(cell):
    with pytest.raises(knnsql.Error, match=r"line 2, column 'x'.*1e100"):
        texts(f"id;x\n1;{cell}\n")
    assert texts(f"id;x\n1;{cell}\n", {"id": "number"}) == [("1", cell)]


@pytest.mark.usefixtures("tiny_model")
def test_a_long_json_integer_keeps_its_digits(con):
    assert read(con, save("a.jsonl", f'{{"id": {10**25 + 1}, "x": 1.5}}\n')) == [(str(10**25 + 1), 1.5)]
