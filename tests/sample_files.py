"""Small files to read, and the ways in which people save them."""

import datetime
import os

import duckdb
import xlsxwriter

from knnsql.store.files import ReadOptions, select

CLEAN = "id,rate,city,joined\n1,2.6,Zürich,2024-01-02\n2,1234.5,Köln,2023-03-25\n3,,Paris,2022-11-05\n"
ROWS = [
    (1, 2.6, "Zürich", datetime.date(2024, 1, 2)),
    (2, 1234.5, "Köln", datetime.date(2023, 3, 25)),
    (3, None, "Paris", datetime.date(2022, 11, 5)),
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

_selects = []  # Each holds the temporary copies that its relation reads.


def save(name, content):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def save_parts(*texts, extension="csv"):
    for i, text in enumerate(texts):
        save(f"in/{i}.{extension}", text)
    return "in/"


def relation(path, wanted=None, **options):
    con = duckdb.connect()
    _selects.append(select(con, path, ReadOptions(**options), wanted))
    return con.sql(f"FROM query($${_selects[-1]}$$)")


def rows(content, name="f.csv", wanted=None, **options):
    return relation(save(name, content), wanted, **options).fetchall()


def column(*values, delimiter=",", **options):
    lines = [f'{i}{delimiter}"{value}"' for i, value in enumerate(values)]
    return [value for _, value in rows("\n".join([f"id{delimiter}x", *lines]), **options)]


def workbook(sheets, merge=None):
    with xlsxwriter.Workbook("f.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        for name, table in sheets.items():
            sheet = book.add_worksheet(name)
            if merge:
                sheet.merge_range(*merge, "")
            for i, row in enumerate(table):
                sheet.write_row(i, 1, row)
    return "f.xlsx"


def dated(pattern):
    text = CLEAN
    for *_, day in ROWS:
        text = text.replace(day.isoformat(), day.strftime(pattern))
    return text


FORMS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "sep line": "\ufeffsep=;\r\n" + EUROPEAN,
    "title": "Borrowers\n\n" + CLEAN,
    "padded title": "Borrowers;;;\n;;;\n" + EUROPEAN,
    "export details": "Report\nExported by,finance\nPage,1\n\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n2", "\n\n,,,\n  \n2") + ",,,\n\n",
    "empty column": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces around quotes": "".join('"' + line.replace(",", '" , "') + '" \n' for line in CLEAN.splitlines()),
    "NA": CLEAN.replace(",,", ",NA,"),
    "n/a": CLEAN.replace(",,", ",n/a,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "exponents": CLEAN.replace("1234.5", "1.2345E+03"),
    **{p: dated(p) for p in ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%d-%b-%y", '"%B %d, %Y"']},
}


def read(con, path):
    return con.sql(select(con, path)).fetchall()


def texts(content, wanted=None):
    """The rows of a CSV file, each value as DuckDB prints it."""
    return relation(save("in.csv", content), wanted).project("COLUMNS(*)::VARCHAR").fetchall()
