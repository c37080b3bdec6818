"""The page on data frames, run cell by cell in a real Jupyter kernel."""

import re

import nbclient
import nbformat
import pytest
from programs import ROOT, write_samples

pytestmark = pytest.mark.slow

CHECKS = """
assert scored["overdue"].tolist() == ["Yes", "No"]
assert applicants["risk"].round(9).tolist() == [round(2 / 3, 9), 0]
assert predictions["id"].to_list() == [101, 102] and predictions["prediction"][1] == "No"
"""


def test_the_page_in_a_kernel(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    (tmp_path / "data").mkdir()
    write_samples(tmp_path / "data")
    *cells, closing = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "notebooks.md").read_text(), re.DOTALL)
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, [*cells, CHECKS, closing])])

    nbclient.NotebookClient(notebook, timeout=60, resources={"metadata": {"path": str(tmp_path)}}).execute()

    *_, shown, _, _ = notebook.cells
    assert "neighbor_label" in shown.outputs[-1].data["text/html"]
