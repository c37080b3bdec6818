"""The report, as text and in a browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from programs import ROOT, make_bank, run
from small import fitted

import knnsql
from knnsql import api
from knnsql.evaluation.validation import Validation
from knnsql.parallel import Workers
from knnsql.report.page import page
from knnsql.report.regions import regions

pytestmark = pytest.mark.slow

CHARTS = {
    "overdue": ["trade-off", "calibration", "importance", "map", "by-k"],
    "income": ["scatter", "importance", "map", "by-k"],
}
# Opens the report in a frame as wide as a phone or a desk, and writes down what the browser made of it.
VIEWER = """<pre id="seen"></pre><iframe style="border: 0; width: %dpx" srcdoc="%s"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  seen.textContent = JSON.stringify({
    charts: Object.fromEntries(all("figure").map((f) => [f.id, f.querySelector("svg").getBoundingClientRect().width])),
    cards: Object.fromEntries(all(".card").map((card) => [card.id, card.querySelector("strong").innerText])),
    width: page.documentElement.scrollWidth,
    fetched: frames[0].performance.getEntriesByType("resource").length,
  });
};
</script>"""


def report(con, k=1):
    model = api.snapshot(con)
    return page(Validation(model, Workers()), k, "error" if model.options.task == "classify" else "mse")


def charts_of(text):
    return re.findall(r'<figure id="([\w-]+)"[^>]*><svg', text)


def test_the_command_writes_one_page_that_needs_no_network(tmp_path):
    db, path = make_bank(tmp_path / "bank.duckdb"), tmp_path / "risk.html"
    run("report", "--db", db, "-o", path)
    text = path.read_text("utf-8")
    assert charts_of(text) == CHARTS["overdue"]
    assert "<strong>50.0%</strong><small>guessing: 33.3%" in text and "no better than" in text
    # One of six is wrong at k = 1, and (1 - sqrt(1 - 2 / 6)) / 2 is 9.2%.
    assert "9.2% to 16.7%" in text and "large-sample estimate" in text
    assert "<script" not in text
    assert all(target.startswith(("#", "data:")) for target in re.findall(r'(?:href="|src="|url\()(.{5})', text))

    assert "Choose from 'No', 'Yes'" in run("report", "--db", db, "-o", path, "--positive", "Maybe", status=1).stderr
    assert "does not end in .html" in run("report", "--db", db, "-o", tmp_path / "risk.pdf", status=1).stderr
    assert "is an input" in run("report", "--db", db, "-o", db, status=1).stderr
    assert path.read_text("utf-8") == text


@pytest.mark.parametrize("label", ["kind", "size"])
def test_a_small_report_does_not_import_numba(con, tmp_path, label):
    rows = "SELECT sin(i) AS a, cos(7 * i) AS b, a + b > 0 AS kind, a - b AS size FROM range(60) AS t(i)"
    con.sql(rows).write_csv(str(examples := tmp_path / "examples.csv"))
    done = run("report", "--train", examples, "--label", label, "-o", tmp_path / "r.html", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "matplotlib" in imported and "numba" not in imported


@pytest.mark.parametrize(("rare", "doubtful"), [(3, True), (5, False)])
def test_a_gain_of_a_few_rows_is_said_to_be_doubtful(con, rare, doubtful):
    fitted(con, "x, y", ", ".join(f"({i + 100 * (i < rare)}, {i < rare})" for i in range(20)))
    text = report(con)
    assert "100.0% fewer mistakes" in text and ("could be chance" in text) == doubtful


def test_a_rare_class_gets_thresholds_on_its_own_scale(con):
    con.execute("CREATE TABLE ex AS SELECT i * i AS x, i % 50 = 0 AS y FROM range(400) t(i)")
    knnsql.fit(con, "m", "ex", label="y", weights="distance", class_weights={True: 0.05})
    text = report(con, k=60)
    assert re.search(r'(?s)<table id="thresholds">.*?</table>', text)[0].count("<tr>") > 4
    assert re.search(r'(?s)<figure id="trade-off".*?</figure>', text)[0].count(">100%<") == 1


def test_the_bound_counts_one_of_many_twins(con):
    con.execute("CREATE TABLE ex AS SELECT i % 2 AS x, (i % 2 = 0) != (i % 10 < 2) AS y FROM range(1000) t(i)")
    knnsql.fit(con, "m", "ex", label="y")
    # The best error is 20%, and a random twin is wrong 2 * 400 * 100 / (500 * 499) of the time.
    assert "20.1% to 32.1%" in report(con)


def test_labels_and_names_stay_text(con):
    rows = ", ".join(f"({i}, '<u>{i % 2}', '{'<b>x</b>' if i < 3 else '_$a^$ {{ 日本 }}'}')" for i in range(8))
    fitted(con, '"<i>a</i>", "</svg><script>", y', rows)
    text = report(con)
    assert not re.search("<b>x|<i>|<u>|<script", text)
    drawn = html.unescape(" ".join(re.findall(r"<text[^>]*>([^<]*)", text)))
    assert all(words in drawn for words in ["<b>x</b>", "_$a^$ {{ 日本", "<i>a</i>", "<u>1"])
    assert "<th>&lt;b&gt;x&lt;/b&gt;</th>" in text


@pytest.mark.parametrize(
    ("select", "options", "has_map"),
    [
        ("i AS a, 'only' AS y", {}, False),
        ("i AS a, 7 AS b, 'class ' || i // 2 AS y", {}, True),
        ("DATE '2024-01-01' + i::INT AS a, nullif(i, 3) AS b, i / 7 AS y", {"missing": "impute"}, True),
        ("[i, 1] AS a, i % 3 = 0 AS b, i > 9 AS y", {}, False),
        ("i % 4 AS a, i % 3 AS b, i % 5 AS c, i > 9 AS y", {"metric": "cosine"}, True),
        ("i AS a, i % 3 AS b, 2.5 AS y", {}, True),
    ],
)
def test_unusual_models_get_a_report(con, select, options, has_map):
    con.execute(f"CREATE TABLE ex AS SELECT {select} FROM range(30) t(i)")
    features = [name for name in con.table("ex").columns if name != "y"]
    knnsql.fit(con, "m", "ex", label="y", features=features, **options)
    charts = charts_of(text := report(con))
    assert "by-k" in charts and ("map" in charts) == has_map
    assert not re.search(r">[^<]*\b(nan|inf)\b", text)


def test_the_map_shows_the_answer_of_the_two_features_alone(con):
    fitted(con, "a, noise, b, y", "(0, 90, 0, 'low'), (0, -5, 10, 'high'), (9, 3, 0, 'low'), (9, 0, 10, 'high')")
    found = regions(api.snapshot(con), ["a", "b", "noise"], 1, Workers())
    assert (found.answers == (found.y.values < 5)[:, None]).all()


@pytest.mark.browser
@pytest.mark.parametrize("label", CHARTS)
def test_a_browser_shows_the_charts_and_figures(tmp_path, label):
    browser = shutil.which("chromium")
    assert browser, "This test needs chromium on the PATH."
    model = ["--train", ROOT / "data" / "borrowers.csv", "--label", label]
    run("report", *model, "-o", tmp_path / "report.html")
    scores = {row["metric"]: row["value"] for row in json.loads(run("evaluate", *model, "--format", "json").stdout)}
    card, share = ("error", scores["error"]) if label == "overdue" else ("r2", scores["r2"])
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for width in 1200, 360:
        viewer = tmp_path / "viewer.html"
        viewer.write_text(
            '<meta charset="utf-8">' + VIEWER % (width, html.escape((tmp_path / "report.html").read_text()))
        )
        command = [browser, *flags.split(), f"--user-data-dir={tmp_path / str(width)}", viewer.as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        seen = json.loads(re.search(r'<pre id="seen">(.*?)</pre>', dom)[1])
        assert list(seen["charts"]) == CHARTS[label] and min(seen["charts"].values()) > 300
        assert (seen["cards"][card], seen["cards"]["rows"]) == (f"{share:.1%}", "60")
        assert seen["width"] <= width and seen["fetched"] == 0
