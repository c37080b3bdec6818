"""Warnings about test rows that do not match the examples."""

import pytest
from evaluating import evaluated

import knnsql


@pytest.fixture
def homes(con):
    con.execute("""CREATE TABLE ex AS
        SELECT range * 1.5 AS x, ['Own', 'Rent'][range % 2 + 1] AS home, if(range < 4, '>50K', '<=50K') AS y
        FROM range(10)
    """)
    knnsql.fit(con, "m", "ex", label="y")
    return con


def warnings_for(con, caplog, changed):
    con.execute(f"CREATE TABLE recent AS SELECT * REPLACE (x + 0.25 AS x) FROM (SELECT * REPLACE ({changed}) FROM ex)")
    evaluated(con, "test := 'recent'")
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_a_misspelt_class_is_counted_and_the_closest_named(homes, caplog):
    (warning,) = warnings_for(homes, caplog, "replace(y, '>50K', '>50K.') AS y")
    assert "4 of 10 test rows" in warning and "'>50K.' in the examples. Did you mean '>50K'?" in warning


def test_a_feature_with_unseen_categories_is_named(homes, caplog):
    (warning,) = warnings_for(homes, caplog, "replace(home, 'R', 'r') AS home")
    assert warning.startswith("'home'") and "at least 5 rows" in warning and "'Rent'" in warning


def test_many_unseen_classes_make_few_warnings(homes, caplog):
    warnings = warnings_for(homes, caplog, "if(x = 0, y, x::VARCHAR) AS y")
    assert len(warnings) == 4 and "in 6 of the test rows" in warnings[-1]


def test_matching_rows_get_no_warning(homes, caplog):
    assert warnings_for(homes, caplog, "x - 2 AS x") == []
