"""Two servers that the tests share, and the files around them."""

import pytest
import xlsxwriter
from programs import APPLICANTS, make_bank, serving


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for folder in (home / "open", home / "open-not"):
        folder.mkdir()
        (folder / "in.csv").write_text(APPLICANTS)
        with xlsxwriter.Workbook(folder / "in.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["age", "income"])
            sheet.write_row(1, 0, [42, 34])
    (home / "open" / "link.csv").symlink_to(home / "open-not" / "in.csv")
    return home


@pytest.fixture(scope="package")
def reader(home):
    with serving(make_bank(home / "read.duckdb"), "--allow-dir", home / "open") as server:
        yield server


@pytest.fixture(scope="package")
def writer(home):
    with serving(make_bank(home / "write.duckdb"), "--write", "--allow-dir", home / "open") as server:
        yield server


@pytest.fixture
def cursor(writer):
    with writer.connect() as con, con.cursor() as cursor:
        yield cursor
