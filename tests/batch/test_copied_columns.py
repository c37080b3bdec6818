"""Columns that the model does not use come out as they went in."""

from decimal import Decimal
from pathlib import Path

import pytest
from sample_files import save

from knnsql import score

pytestmark = pytest.mark.usefixtures("tiny_model")


@pytest.mark.parametrize("separator", ",;")
def test_copied_columns_keep_their_spelling(con, separator):
    save("a.csv", "x,version,land,price,n\n1,1.10,NA,1.10,1.5\n3,1.1,7,2.25,2\n".replace(",", separator))
    score(con, "a.csv", "o.parquet")
    assert con.sql("SELECT version, land, price, n FROM 'o.parquet'").fetchall() == [
        ("1.10", "NA", Decimal("1.10"), 1.5),
        ("1.1", "7", Decimal("2.25"), 2),
    ]
    score(con, "a.csv", "o.csv")
    assert Path("o.csv").read_text().splitlines()[1].startswith("1,1.10,NA,1.10,1.5,")
