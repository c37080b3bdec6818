"""Rolling backtests with a fit for each period: the error beside boosting's, and how often 90% ranges hold.

    python benchmarks/backtest.py --data FOLDER [--sets SET ...] [--metrics NAME ...] [--unordered] [--default-horizon]

The folder holds the public sets, as Parquet files named as in SETS. Each period is predicted from the rows before it,
and the figures are means over the periods. Boosting is scikit-learn's default, and is given the date as a number.
"""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import knnsql


class Backtest(NamedTuple):
    label: str
    time: str
    period: str
    periods: int
    columns: str = "*"


SETS = {
    "hotel_rates": Backtest("avg_price_per_room", "arrival_date", "month", 9),
    "chicago": Backtest("ridership", "date", "quarter", 16),
    "ames": Backtest("Sale_Price", "sold", "quarter", 8, "*, make_date(Year_Sold, Mo_Sold, 1) AS sold"),
}
COVERAGE = 0.9


def periods(folder: Path, name: str) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """The rows before each period, and those in it."""
    test = SETS[name]
    table = duckdb.read_parquet(str(folder / f"{name}.parquet")).select(test.columns).df()
    table = table.astype(dict.fromkeys(table.select_dtypes("str"), "category"))
    period = table[test.time].dt.to_period(test.period[0].upper())
    for one in np.sort(period.unique())[-test.periods :]:
        yield table[period < one], table[period == one]


def boosting_error(test: Backtest, past: pd.DataFrame, now: pd.DataFrame) -> float:
    x, new = (
        rows.assign(**{test.time: rows[test.time].astype("int64")}).drop(columns=test.label) for rows in (past, now)
    )
    predicted = HistGradientBoostingRegressor(random_state=0).fit(x, past[test.label]).predict(new)
    return float(np.abs(predicted - now[test.label]).mean())


def knnsql_scores(test: Backtest, past: pd.DataFrame, now: pd.DataFrame, **options: Any) -> tuple[float, ...]:
    """The mean absolute error, the coverage and the width."""
    with knnsql.connect() as con:
        knnsql.fit(con, "m", past, label=test.label, task="regress", **options)
        con.register("now", now.rename(columns={test.label: "truth"}))
        return con.execute(f"""
            SELECT avg(abs(truth - prediction)), avg((truth BETWEEN prediction_low AND prediction_high)::INT),
                avg(prediction_high - prediction_low)
            FROM knn_predict('now', coverage := {COVERAGE})""").fetchall()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--metrics", nargs="+", default=["euclidean", "learned"])
    parser.add_argument("--unordered", action="store_true", help="fit without order_by")
    parser.add_argument("--default-horizon", action="store_true", help="do not give the period as the horizon")
    given = parser.parse_args()
    logging.getLogger("knnsql").setLevel(logging.ERROR)
    print("| set | distance | MAE | over boosting's | coverage | width |\n|---|---|--:|--:|--:|--:|")
    ratios: dict[str, list[float]] = {metric: [] for metric in given.metrics}
    for name in given.sets:
        test, splits = SETS[name], list(periods(given.data, name))
        horizon = None if given.default_horizon else f"1 {test.period}"
        options = {} if given.unordered else {"order_by": test.time, "horizon": horizon}
        theirs = np.mean([boosting_error(test, *split) for split in splits])
        for metric, found in ratios.items():
            scores = [knnsql_scores(test, *split, metric=metric, **options) for split in splits]
            error, coverage, width = np.mean(scores, axis=0)
            found.append(error / theirs)
            print(f"| {name} | {metric} | {error:.5g} | {found[-1]:.3f} | {coverage:.3f} | {width:.5g} |", flush=True)
    for metric, found in ratios.items():
        print(f"| geometric mean | {metric} | | {np.exp(np.log(found).mean()):.3f} | | |")


if __name__ == "__main__":
    main()
