"""Where a message says that a cell is."""

import pytest
from sample_files import relation, save, workbook

from knnsql import Error

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_a_cell_is_placed_by_the_unit_of_its_format():
    places = {
        save("f.csv", "x,y\nten,1\n"): "line 2",
        save("f.jsonl", '{"x": "ten"}'): "record 1",
        save("f.json", '{"x": ["ten"], "y": [1]}'): "record 1",
        workbook({"Data": [["x", "y"], ["ten", 1]]}): "row 2",
    }
    for path, place in places.items():
        with pytest.raises(Error, match=f"{path}, {place}, column 'x' has 'ten'"):
            relation(path, {"x": "number"})
