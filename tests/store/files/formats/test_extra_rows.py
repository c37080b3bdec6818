"""Rows that hold no data: dashes, repeated headers, units, footnotes and totals."""

import pytest
from sample_files import CLEAN, ROWS, relation, rows, save, workbook

from knnsql import Error

HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize("label", ["Total", "Grand total:", ""])
def test_a_totals_row_is_asked_about(label):
    text = f"name,x\na,1\nb,2\nc,4\n{label},7\n,\n"
    with pytest.raises(Error, match="f.csv, line 5 looks like a row of totals.*--totals"):
        rows(text)
    assert rows(text, totals="drop") == [("a", 1), ("b", 2), ("c", 4)]
    assert len(rows(text, totals="keep")) == 4


def test_a_category_called_total_is_no_totals_row():
    assert len(rows("loss,x\ntotal,1\npartial,2\ntotal,3\n")) == 3


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "-,-,-,-\n" + BODY,
        HEADER + "\n--,----,,======\n" + BODY,
        HEADER + LINES[0] + HEADER + LINES[1] + "\ufeff" + HEADER + LINES[2],
        HEADER.replace("\n", ",\n") + BODY,
    ],
    ids=["dashes", "rule", "joined files", "separator after the header"],
)
def test_what_is_plainly_no_data_is_left_out(text):
    assert rows(text) == ROWS


def test_a_repeated_header_among_text():
    assert rows("a,b\nx,y\na,b\na,z\n") == [("x", "y"), ("a", "z")]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (HEADER + "-,EUR,,\n" + BODY, 2),
        (CLEAN + "\nSource: the bank,,,\n", 6),
        (HEADER + LINES[0] + "no,price,town,since\n" + LINES[1] + LINES[2], 3),
    ],
    ids=["units", "footnote", "second header"],
)
def test_a_row_of_words_is_asked_about(text, line):
    with pytest.raises(Error, match=f"f.csv, line {line} has only words.*--notes drop"):
        rows(text)
    assert rows(text, notes="drop") == ROWS
    assert len(rows(text, notes="keep")) == 4


def test_rows_that_only_resemble_notes_are_kept():
    assert rows("grade,age\nK,5\n1,6\n2,7\n")[0] == ("K", 5)
    assert rows("grade,y\n1,a\nK,b\n2,c\n")[1] == ("K", "b")
    assert rows("grade,y\nK,a\n1,b\n2,c\n", wanted={"grade": "text"})[0] == ("K", "a")
    assert rows("a,b\n1,2\n-,-\n") == [(1, 2), (None, None)]
    assert rows("0,1\n0,1\n2,3\n") == [(0, 1), (2, 3)]
    assert rows("size,x\naverage,1\nlarge,9\naverage,2\n")[-1] == ("average", 2)


@pytest.mark.parametrize(
    "end", ["Subtotal,3\nc,4\nTotal,7\n", "c,4\nAverage,2.33\n", "c,4\nTotal,7\nMean,2.3\n"], ids=repr
)
def test_subtotals_and_means_are_asked_about(end):
    text = "name,x\na,1\nb,2\n" + end
    with pytest.raises(Error, match="--totals"):
        rows(text)
    assert rows(text, totals="drop") == [("a", 1), ("b", 2), ("c", 4)]


@pytest.mark.parametrize(
    ("end", "row"),
    [
        ([["Source: the bank"]], 4),
        ([["* estimated"], ["Confidential"]], 4),
        ([["All amounts are rounded"]], 4),
        ([[], ["Confidential"]], 5),
    ],
)
def test_a_footnote_in_a_column_of_text_is_asked_about(end, row):
    table = [["name", "x", "y"], ["Ada Lee", 1, 2], ["Bo", 2, 5], *end]
    save("f.csv", "".join(",".join(map(str, [*cells, "", "", ""][:3])) + "\n" for cells in table))
    for path in (workbook({"Data": table}), "f.csv"):
        with pytest.raises(Error, match=f"{path}, (row|line) {row} has only words.*--notes drop"):
            relation(path, {"name": "text"})
        assert relation(path, notes="drop").fetchall() == [("Ada Lee", 1, 2), ("Bo", 2, 5)]
        assert relation(path, notes="keep").fetchall()[-1] == (end[-1][0], None, None)


def test_a_last_name_of_three_words_is_a_row():
    save("f.csv", "land,x\nFrance,1\nSpain,2\nUnited Arab Emirates,\n")
    assert relation("f.csv", {"land": "text"}).fetchall()[-1] == ("United Arab Emirates", None)


def test_a_last_row_with_only_a_name_is_a_row():
    assert rows("name,x,y\nAda,1,2\nBo,2,5\nCy Young,,\n")[-1] == ("Cy Young", None, None)
    assert rows("name,x,y\nAda,1,2\n\nBo,2,5\n\nCy,,\n")[-1] == ("Cy", None, None)
    assert rows("name,x,y\nAda,1,2\nCy,,\nSource: the bank,,\n", notes="drop")[-1] == ("Cy", None, None)
