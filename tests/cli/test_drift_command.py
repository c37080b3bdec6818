"""knnsql drift."""

import json
from pathlib import Path

import pytest
from in_process import run

TRAIN = "--train", "SELECT range AS age, range AS income FROM range(20, 80)", "--features", "age,income"


@pytest.mark.usefixtures("folder")
def test_drift_reads_a_file_as_its_flags_say():
    Path("new.csv").write_text("age,income\n" + "".join(f"{200 + i},{20 + i}\n" for i in range(60)), "utf-16-le")
    printed = run("drift", "new.csv", *TRAIN, "--encoding", "utf-16-le", "--format", "json").stdout
    found = [(row["feature"], row["unseen"], row["drifted"]) for row in json.loads(printed)]
    assert found == [("age", 1, True), ("income", 0, False), ("(rows)", 1, True)]
