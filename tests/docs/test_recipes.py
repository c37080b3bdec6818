"""Every recipe in sql/ runs, and shows what it says it shows."""

import shutil

import pytest
from conftest import ROOT
from pytest import approx

pytestmark = pytest.mark.slow

VERDICTS = ["Yes", "Yes", "No", "No", "No", "No"]
LAST_RESULTS = {
    "quickstart": [(101, 42, 34, "Yes", 0.67)],
    "by_hand": [(101 + i, verdict, verdict) for i, verdict in enumerate(VERDICTS)],
    "choice_of_k": [(3, "triangle"), (5, "square")],
    "weighted_vote": [("far", "near")],
    "rare_class": [(20, "honest", "honest"), (91, "honest", "fraud")],
    "one_way_neighbours": [("A", "C", 1), ("B", "A", 3), ("C", "A", 1)],
    "learned": [("learned", approx(0.085, abs=0.011)), ("plain", approx(0.11, abs=0.011))],
    "regression": [(240, 140)],
    "parquet": [(101, approx(2 / 3)), (102, 1)],
    "nearest_store": [(101, "Castle", 45.3), (102, "Station", 29.5)],
    "outliers": [(417, 146, 4308, True), (528, 233, 1034, False)],
    "impute": [(2, 45, 600, "electric"), (5, 95, 1300, "gas")],
    "wrong_labels": [(80, "letter", "packet", 0)],
}


@pytest.mark.parametrize("recipe", sorted((ROOT / "sql").glob("*.sql")), ids=lambda path: path.stem)
def test_recipe(con, recipe, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    for statement in con.extract_statements(recipe.read_text("utf-8")):
        rows = con.execute(statement).fetchall()
    expected = LAST_RESULTS.get(recipe.stem, [])
    assert rows and rows[: len(expected)] == expected
