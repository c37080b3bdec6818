"""The report's periods, against DuckDB's own date_trunc."""

import re
from collections import Counter

import duckdb
import numpy as np
import pytest

import knnsql
from knnsql import api
from knnsql.evaluation.method import Method
from knnsql.evaluation.validation import Validation
from knnsql.parallel import Workers
from knnsql.report.page import page
from knnsql.report.periods import cut


@pytest.mark.parametrize(
    ("hours", "unit"), [(15, "hour"), (400, "day"), (3_000, "week"), (12_000, "month"), (40_000, "quarter")]
)
def test_dates_are_cut_as_date_trunc_does(hours, unit):
    times = np.datetime64("1969-12-30T17:20", "us") + np.linspace(0, hours * 3.6e9, 200).astype("m8[us]")
    query = f"SELECT dense_rank() OVER (ORDER BY date_trunc('{unit}', t)) - 1 FROM unnest(?) u(t) ORDER BY t"
    found = cut(times, 20)
    assert found.unit == unit
    assert found.period_of.tolist() == [rank for (rank,) in duckdb.execute(query, [times.tolist()]).fetchall()]


@pytest.mark.parametrize(
    ("times", "names"),
    [
        ([0.1, 0.2, 0.3, 0.35], ["0.1+", "0.2+", "0.3+"]),
        ([2020, 2021, 2023], ["2020", "2021", "2023"]),
        ([1_700_000_000_001, 1_700_000_000_002], ["1700000000001", "1700000000002"]),
    ],
)
def test_each_step_of_a_number_has_its_own_name(times, names):
    assert cut(np.array(times, float), 4).names == names


@pytest.mark.slow
@pytest.mark.parametrize("option", ["order_by", "before"])
def test_instants_are_in_the_periods_of_the_sessions_zone(con, option):
    con.execute("""SET TimeZone = 'Asia/Tokyo';
        CREATE TABLE ex AS SELECT TIMESTAMPTZ '2024-01-01' + INTERVAL (i) DAY AS sold, i % 9 AS x, i / 7 AS y
        FROM range(100) t(i)""")
    knnsql.fit(con, "m", "ex", label="y", features=["x"], k=1, **{option: "sold"})
    model = api.snapshot(con)
    text = page(Validation(model, Workers(), Method.checked({}, model.definition)), None, None)
    weeks = "SELECT date_trunc('week', sold)::DATE::VARCHAR FROM knn_cross_predict() WHERE prediction IS NOT NULL"
    shown = {week: int(rows) for week, rows in re.findall(r"<tr><th>(2024-[\d-]+)</th><td>(\d+)", text)}
    assert shown == Counter(week for (week,) in con.execute(weeks).fetchall())
