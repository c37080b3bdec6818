"""Sheets of a workbook."""

import openpyxl
import pytest
import xlsxwriter
from sample_files import ROWS, relation, workbook

from knnsql import Error

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_a_sheet_with_a_title_beside_a_sheet_of_notes():
    table = [["Borrowers"], [], ["id", "rate ", "city", "joined"], *ROWS[:2], [], ["3", "n/a", *ROWS[2][2:]]]
    assert relation(workbook({"Notes": [["Read me"]], "Data": table})).fetchall() == ROWS


def test_a_sheet_keeps_its_numbers_and_codes():
    table = [["x", "code"], [34.125, "0042"], [1e-12, 7.125], [0.123456789012345, None]]
    expected = [(34.125, "0042"), (1e-12, "7.125"), (0.123456789012345, "7.125")]
    assert relation(workbook({"Data": table}, merge=(2, 2, 3, 2)), decimal=",").fetchall() == expected


def test_two_tables_need_a_sheet():
    workbook({"Old": [["a", "b"], [1, 2]], "New": [["a", "b"], [3, 4]]})
    with pytest.raises(Error, match="'Old', 'New'.*--sheet"):
        relation("f.xlsx")
    with pytest.raises(Error, match="Did you mean 'New'"):
        relation("f.xlsx", sheet="Neww")
    assert relation("f.xlsx", sheet="new").fetchall() == relation("f.xlsx", sheet="2").fetchall() == [(3, 4)]


def test_a_formula_that_was_never_calculated_is_named():
    book = openpyxl.Workbook()
    for name, cell in {"Sums": "=A2*2", "Plain": None}.items():
        sheet = book.create_sheet(name)
        sheet.append(["a", "b"])
        sheet.append([1, cell])
    book.save("f.xlsx")
    with pytest.raises(Error, match="f.xlsx, cell B2 has a formula with no saved value"):
        relation("f.xlsx", sheet="Sums")
    assert relation("f.xlsx", sheet="Plain").fetchall() == [(1, None)]


def test_a_formula_gives_its_saved_value():
    with xlsxwriter.Workbook("f.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b"])
        sheet.write_formula(1, 0, "=1+1", value=2)
    assert relation("f.xlsx").fetchall() == [(2, None)]
