"""knnsql evaluate and report with several models, a rival, segments and an order of time."""

import json
import re

import pytest
from in_process import run

import knnsql

pytestmark = pytest.mark.slow


@pytest.fixture
def db(tmp_path):
    """y rises by 1 a day, so a day is easy between its neighbours, and hard from the past alone."""
    with knnsql.connect(path := tmp_path / "days.duckdb") as con:
        con.execute("""CREATE TABLE days AS SELECT DATE '2024-01-01' + i::INTEGER AS day, i, i + 0.5 AS y,
            i + 2.5 AS "<old>", (hash(i) % 100)::DOUBLE AS noise, i % 3 = 0 AS flag FROM range(100) t(i)""")
        con.execute("CREATE TABLE other AS FROM days LIMIT 50")
        for name, table, label, more in [
            ("plain", "days", "y", {}),
            ("timed", "days", "y", {"order_by": "day"}),
            ("apart", "other", "y", {}),
            ("noise", "days", "noise", {"task": "regress"}),
            ("flag", "days", "flag", {"order_by": "i"}),
            ("before", "days", "y", {"before": "day"}),
        ]:
            knnsql.fit(con, name, table, label=label, features=["day"], k=1, **more)
    return path


def test_a_score_that_is_much_worse_in_order_of_time_is_given(db):
    # Each fold of 20 days gets the last value before it, and so misses by 1 to 20.
    shown = run("evaluate", "--db", db, "--model", "plain").stdout
    assert "the mean absolute error is 10.5, not " in shown and "--order-by day" in shown
    assert "--order-by" not in run("evaluate", "--db", db, "--model", "noise").stdout
    shown = run("evaluate", "--db", db, "--model", "timed").stdout
    assert "80 rows. The earliest 20 rows" in shown and "unscored" not in shown and "--order-by" not in shown


def test_models_are_compared_on_the_rows_that_they_share(db):
    both = ["evaluate", "--db", db, "--model", "plain", "--model", "timed"]
    done = run(*both, "--format", "json", "--per", "i < 20")
    found = {(row["model"], row["segment"], row["metric"]): row["value"] for row in json.loads(done.stdout)}
    assert [found[name, False, "rows"] for name in ("plain", "timed")] == [80, 80]
    assert (found["timed", False, "bias"], found["plain", True, "mae"]) == (-10.5, None)
    assert "the 80 that they share" in done.stderr and "different ways" in done.stderr
    shown = " ".join(run(*both, "--order-by", "day", "--baseline", "<old>", "--per", "month(day)").stdout.split())
    assert "plain timed <old>" in shown and "mae 10.5 10.5 2 " in shown and "4 timed 9 16 " in shown


def test_models_that_cannot_be_compared_are_refused(db):
    plain = ["evaluate", "--db", db, "--model", "plain", "--model"]
    assert "same label" in run(*plain, "noise", status=1).stderr
    assert "--test" in run(*plain, "apart", status=1).stderr
    assert "apart" in run(*plain, "apart", "--test", "days").stdout


def test_a_rival_that_is_a_feature_is_noted(db):
    done = run("evaluate", "--db", db, "--train", "days", "--label", "y", "--features", "i", "--baseline", "i")
    assert "also a feature" in done.stderr


def test_the_report_follows_a_model_over_time(db, tmp_path):
    def report(model, *more):
        run("report", "--db", db, "--model", model, "-o", tmp_path / "r.html", *more)
        text = (tmp_path / "r.html").read_text("utf-8")
        return " ".join(text.split()), re.findall(r'<figure id="([\w-]+)"', text)

    text, charts = report("timed", "--baseline", "<old>", "--coverage", 0.8)
    assert charts[:3] == ["over-time", "latest", "by-period"]
    assert "The earliest 20 rows" in text and "could not be scored" not in text and "<old>" not in text
    # The week of Monday 22 January has the second to the eighth day of a fold.
    assert "<th>2024-01-22</th><td>7</td><td>5.0</td><td>2.0</td> <td>-5.0</td>" in text
    assert report("flag", "--coverage", 0.8)[1][:2] == ["over-time", "by-period"]
    assert report("before")[1][0] == "over-time"
    text, charts = report("plain")
    assert "over-time" not in charts and "--order-by day" in text


def test_each_model_has_its_own_baseline_if_they_differ(db):
    # On 0.5 to 99.5, always guessing 50 misses by 25 on average, and guessing 25 by 31.25.
    shown = run("evaluate", "--db", db, "--model", "plain", "--model", "apart", "--test", "days").stdout
    assert "plain apart baseline of plain baseline of apart" in " ".join(shown.split())
    [line] = [line.split() for line in shown.splitlines() if line.split()[:1] == ["mae"]]
    assert [float(cell) for cell in line[-2:]] == pytest.approx([25, 31.25], abs=0.06)
