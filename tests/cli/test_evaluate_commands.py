"""knnsql evaluate, tune and explain. The six borrowers are listed in programs.py."""

import json
import re

import duckdb
import pytest
from in_process import run
from programs import ROOT, make_bank

import knnsql
from knnsql import api
from knnsql.functions import evaluate

pytestmark = pytest.mark.slow

SAMPLE = ["--train", ROOT / "data" / "borrowers.csv"]


@pytest.fixture
def db(tmp_path):
    return make_bank(tmp_path / "bank.duckdb")


def lines(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


def stored(db):
    with duckdb.connect(db, read_only=True) as con:
        return con.execute("FROM knn_models").fetchall()


def test_evaluate_puts_the_baseline_beside_the_error(db):
    # At k = 3, borrowers 1 and 3 are outvoted by two of No, and borrower 2 by two of Yes.
    shown = lines(run("evaluate", "--db", db))
    assert {"error 50.0% 33.3%", "No 3 1", "Yes 2 0"} <= set(shown)
    assert shown[-1].startswith("The model is no better than always guessing the commonest class.")


def test_evaluate_gives_rows_for_a_test_file_and_another_k(db):
    done = run("evaluate", "--db", db, "--test", db.parent / "borrowers.csv", "--k", 1, "--format", "json")
    # The file holds the examples themselves, with their ids, so each is judged without itself.
    assert json.loads(done.stdout) == json.loads(run("evaluate", "--db", db, "--k", 1, "--format", "json").stdout)
    assert "no column 'overdue'" in run("evaluate", "--db", db, "--test", "applicants", status=1).stderr


def test_evaluate_a_regression_from_a_file():
    shown = lines(run("evaluate", *SAMPLE, "--label", "income", "--folds", 3))
    assert "3-fold cross-validation: 60 rows" in shown[0]
    assert [line.split()[0] for line in shown[3:8]] == ["mse", "rmse", "mae", "mape", "r2"]


def test_tune_draws_the_curve_and_says_when_the_range_is_too_short():
    done = run("tune", *SAMPLE, "--label", "overdue", "--max-k", 2, "--objective", "auc")
    assert len(re.findall(r"\| .*\*", done.stdout)) == 1
    assert "Best: k = 2" in done.stdout and "end of the range" in done.stderr


def test_apply_stores_the_best_and_a_failure_changes_nothing(db):
    before = stored(db)
    assert "does not suit" in run("tune", "--db", db, "--apply", "--objective", "mae", status=1).stderr
    run("tune", "--db", db, "--apply", "-o", db.parent / "curve.unknown", status=1)
    assert stored(db) == before
    run("tune", "--db", db, "--apply")
    with knnsql.connect(db) as con:
        # At k = 1 only borrower 2 is wrong, and no k does better.
        assert (api.snapshot(con).options.k, api.snapshot(con).options.scale) == (1, "none")
    assert "--k auto" in run("tune", *SAMPLE, "--label", "overdue", "--apply", status=2).stderr


def test_a_model_that_changed_meanwhile_is_left_alone(bank):
    tuned = api.snapshot(bank).definition
    knnsql.fit(bank, "risk", "borrowers", label="overdue", k=7, replace=True)
    with pytest.raises(knnsql.Error, match="changed while it was tuned"), api.statement_of(bank) as statement:
        evaluate.adopt(statement, tuned, 1, "distance")
    assert api.snapshot(bank).options.k == 7


def test_explain_shows_the_voters_the_tally_and_each_feature_ignored(db):
    shown = lines(run("explain", "Income=34", "age=42", "--db", db))
    assert shown[0] == "overdue: Yes, with 66.7% of the vote of 3 voters (k = 3)."
    voters = ["this row 42 34", "1 2 45 36 No 3.606 1", "1 3 44 31 Yes 3.606 1", "3 1 40 30 Yes 4.472 1"]
    assert shown[3:7] == voters and "Yes 2 66.7%" in shown
    # By age alone borrower 1 is nearest, and by income alone borrower 2.
    shown = lines(run("explain", "age=39.5", "income=36", "--db", db, "--k", 1))
    assert shown[0].startswith("overdue: No") and shown[-2:] == ["age No 100.0%", "income Yes 0.0% changes"]


def test_explain_reads_each_kind_of_value(tmp_path):
    with knnsql.connect(db := tmp_path / "kinds.duckdb") as con:
        con.execute("""CREATE TABLE ex AS SELECT
            2 AS "a=b", DATE '2024-02-29' AS d, TIME '06:00' AS t, [1, 2] AS l, true AS b, 'x'::ENUM('x') AS e, 1.5 AS y
        """)
        knnsql.fit(con, "m", "ex", label="y", scale="none", k=1)
    pairs = ["a=b=2.5", "d=2024-03-01", "t=18:00", "l=[1,2.5]", "b=true", "e=new"]
    # The gaps are 0.5, a day, half a day, 0.5, 0 and 1.
    assert f"1 1 2 2024-02-29 0.25 [1, 2] true x 1.5 {2.75**0.5:.3f} 1" in lines(run("explain", *pairs, "--db", db))


def test_explain_as_json(db):
    (found,) = json.loads(run("explain", "age=39.5", "income=36", "--db", db, "--k", 1, "--format", "json").stdout)
    assert found["voters"][0]["features"] == {"age": 45, "income": 36}
    assert found["without"][1] == {"feature": "income", "prediction": "Yes", "probability": 0}


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        (["age=42"], "also needs 'income'"),
        (["age=42", "incme=3"], "Did you mean 'income'"),
        (["age=old", "income=3"], "'age' is 'old', but it must be a number"),
        (["age=", "income=3"], "gets no answer"),
    ],
)
def test_explain_names_what_is_wrong(db, pairs, words):
    assert words in run("explain", *pairs, "--db", db, status=1).stderr


def test_explain_shows_an_unseen_category_as_typed_and_warns():
    loans = ["--train", ROOT / "data" / "loans.csv", "--label", "overdue", "--features", "age,housing"]
    done = run("explain", "age=29", "housing=rnet", *loans)
    assert "this row 29 rnet" in lines(done)
    assert "no example has, such as 'rnet'" in done.stderr and "'rent'" in done.stderr


def test_explain_says_why_a_twin_votes_alone():
    done = run("explain", "age=45", "income=36", *SAMPLE, "--label", "overdue", "--weights", "distance")
    assert "of 1 voter (k = 5)" in done.stdout and "distance 0 take the whole vote" in done.stdout


@pytest.mark.parametrize(("values", "doubted"), [([0, 0, 0, 9, 9, 9, 0, 0], True), (range(40), False)])
def test_a_regression_that_wins_by_little_may_be_chance(tmp_path, values, doubted):
    (path := tmp_path / "ex.csv").write_text("x,y\n" + "".join(f"{x * x},{y}.5\n" for x, y in enumerate(values)))
    verdict = lines(run("evaluate", "--train", path, "--label", "y", "--features", "x", "--k", 2))[-1]
    assert "smaller than" in verdict and ("could be chance" in verdict) == doubted


def test_a_model_made_to_rank_has_its_auc_in_the_verdict(tmp_path):
    (path := tmp_path / "ex.csv").write_text("x,y\n" + "".join(f"{x + 99 * (x > 19)},{x > 19}\n" for x in range(40)))
    assert "AUC is 1.00" in lines(run("evaluate", "--train", path, "--label", "y", "--objective", "auc"))[-1]


def test_explain_keeps_the_features_that_differ_most_in_a_narrow_terminal(db, monkeypatch):
    monkeypatch.setenv("COLUMNS", "48")
    shown = lines(run("explain", "age=42", "income=99", "--db", db))
    assert shown[2:4] == ["rank id income overdue distance vote", "this row 99"]
    assert any(line.startswith("The 1 of 2 features") for line in shown)


@pytest.mark.parametrize("pairs", [["ID=101"], ["age=42.0", "income=34"]])
def test_explain_takes_its_row_from_a_table_or_a_file(db, pairs):
    source = "applicants" if len(pairs) == 1 else db.parent / "applicants.csv"
    shown = lines(run("explain", "--from", source, *pairs, "--db", db))
    assert shown[0] == "overdue: Yes, with 66.7% of the vote of 3 voters (k = 3)." and shown[3] == "this row 42 34"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--from", "borrowers", "overdue=No"], 1, "has 4 rows with overdue=No"),
        (["--from", "applicants", "id=101.2"], 1, "has no rows with id=101.2"),
        (["--from", "applicants", "id=1' OR '1'='1"], 1, "has no rows"),
        (["--from", "applicants", "idd=101"], 1, "Did you mean 'id'"),
        ([], 2, "--from SOURCE"),
        (["age=1", "income=1", "--threshold", 0.2], 2, "give both"),
        (["age=1", "income=1", "--positive", "Yes", "--threshold", 20], 2, "from 0 to 1"),
        (["age=1", "income=1", "--positive", "Yess", "--threshold", 0.2], 1, "Did you mean 'Yes'"),
    ],
)
def test_explain_needs_one_row_and_a_whole_decision(db, arguments, status, words):
    assert words in run("explain", *arguments, "--db", db, status=status).stderr


def test_explain_does_not_replace_its_source(db):
    path = db.parent / "applicants.csv"
    assert "is an input" in run("explain", "--from", path, "id=101", "-o", path, "--db", db, status=1).stderr


def test_explain_follows_the_threshold(db):
    # Borrowers 5, 2, 6 and 3 vote. By income alone they are 5, 4, 2 and 6, and by age alone 3, 2, 1 and 6.
    row = ["explain", "age=44", "income=60", "--db", db, "--k", 4, "--positive", "yes", "--threshold"]
    shown = lines(run(*row, 0.25))
    assert shown[0].startswith("overdue: Yes. The class Yes has 25.0%") and shown[0].endswith(
        "reaches the threshold of 25%."
    )
    assert shown[-2:] == ["age No 0.0% changes", "income Yes 50.0%"]
    shown = lines(run(*row, 0.26))
    assert shown[0].startswith("overdue: No.") and shown[-2:] == ["age No 0.0%", "income Yes 50.0% changes"]
    (found,) = json.loads(run(*row, 0.25, "--format", "json").stdout)
    assert (found["prediction"], found["probability"], found["flagged"]) == ("No", 0.25, True)
    assert [move["flagged"] for move in found["without"]] == [False, True]


def test_replacing_a_model_says_which_options_changed(db):
    refit = ["fit", "borrowers", "--label", "overdue", "--name", "risk", "--replace", "--db", db]
    assert "changed k from 3 to 5; scale from none to auto." in run(*refit).stderr
    assert "changed" not in run(*refit).stderr
    assert "features, dropping 'age'; exclude, adding 'age'." in run(*refit, "--exclude", "age").stderr


def test_the_commands_say_that_copies_are_kept_together(tmp_path):
    header, *rows = (ROOT / "data" / "borrowers.csv").read_text().splitlines()
    (path := tmp_path / "twice.csv").write_text("\n".join([header, *rows, *rows]))
    model = ["--train", path, "--label", "overdue"]
    for command in ("tune", "evaluate"):
        assert "with copies kept together" in run(command, *model).stdout
    assert "copies" not in run("tune", *model, "--group-by", "id").stdout
