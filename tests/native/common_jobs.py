"""The jobs that must never wait for the compiler. Run this file to write knnsql/native/common.jsonl from them."""

import logging
import os
from unittest import mock

import numpy as np
import pyarrow as pa

import knnsql
from knnsql.model import fused
from knnsql.native import kernel, prepare

ROWS = 2200
NUMBERS, MIXED = "features := ['a', 'b', 'c']", "features := ['a', 'b', 'kind', 'holes']"
CLASSIFY, REGRESS = "SELECT knn_classify(t, 5) FROM t", "SELECT knn_regress(t, 5) FROM t"
USES = [
    "FROM knn_predict('t', coverage := 0.9)",
    "FROM knn_neighbors('t', exclude_self := true)",
    "FROM knn_evaluate()",
    "FROM knn_outliers()",
]
# The filter, the options of the fit, and the statements.
JOBS = [
    ("tree", f"label := 'y', {NUMBERS}", [CLASSIFY, *USES, "SELECT knn_explain(t, 5) FROM t", "FROM knn_tune()"]),
    ("tree", f"label := 'z', {NUMBERS}", [REGRESS, *USES]),
    ("tree", "label := 'y', features := ['count', 'small', 'single']", [CLASSIFY, *USES]),
    ("tree", "label := 'z', features := ['count', 'small']", [REGRESS, *USES]),
    ("tree", f"label := 'y', {MIXED}", [CLASSIFY, *USES]),
    ("tree", f"label := 'z', {MIXED}, row_weights := 'c', same := ['small'], before := 'id'", USES),
    ("tree", f"label := 'y', {MIXED}, metric := 'learned'", [CLASSIFY, *USES]),
    ("tree", f"label := 'z', {MIXED}, metric := 'learned'", [REGRESS]),
    ("tree", "label := 'y', features := ['floats'], metric := 'cosine'", ["FROM knn_neighbors('t')"]),
    ("tree", f"label := 'y', {NUMBERS}, same := ['kind']", [CLASSIFY]),
    ("tree", f"label := 'y', {NUMBERS}, metric := 'manhattan'", [CLASSIFY]),
    ("tree", f"label := 'y', {NUMBERS}, metric := 'chebyshev'", [CLASSIFY]),
    ("precise_tree", f"label := 'y', {MIXED}", ["FROM knn_neighbors('t')"]),
    ("precise_tree", "label := 'y', features := ['floats'], metric := 'cosine'", ["FROM knn_neighbors('t')"]),
    ("sweep", f"label := 'y', {NUMBERS}, metric := 'manhattan'", [CLASSIFY]),
    ("tiles", "label := 'y', features := ['floats'], metric := 'cosine'", [CLASSIFY]),
    ("tiles", f"label := 'y', {NUMBERS}", [CLASSIFY]),
    ("brute_force", f"label := 'y', {NUMBERS}", [CLASSIFY]),
    ("tree", "label := 'y', features := ['name'], text := ['name']", [CLASSIFY, *USES]),
    ("tree", "label := 'z', features := ['name', 'a'], text := ['name'], same := ['kind']", [REGRESS]),
]
WITHOUT_A_MODEL = [
    "FROM knn_join('t', 't', features := ['name'], k := 3)",
    "FROM knn_join('t', 't', features := ['a', 'b'], metric := 'haversine', k := 3)",
    "FROM knn_clusters('t', features := ['a', 'b'], within := 0.1, min_rows := 4)",
    "FROM knn_clusters('t', features := ['count'], same := ['kind'], within := 0.1)",
    "FROM knn_join('t', 't', features := ['a', 'b'], metric := 'mahalanobis', one_to_one := true)",
    "FROM knn_clusters('t', features := ['a', 'kind'], within := 0.6)",
    "FROM knn_impute('SELECT a, b, holes, if(c < 0.9, kind, NULL) AS kind FROM t')",
    "SELECT knn_distance([a, b], [b, c]), knn_distance(floats, floats) FROM t",
]


def table():
    rng = np.random.default_rng(0)
    a, b, c = rng.random((3, ROWS))
    columns = {"id": np.arange(ROWS), "a": a, "b": b, "c": c, "y": (a > b).astype(int), "z": a * b + c / 9}
    columns |= {"count": rng.integers(40, size=ROWS), "small": rng.integers(40, size=ROWS, dtype=np.int32)}
    columns |= {"single": rng.integers(2, size=ROWS).astype(np.float32), "holes": pa.array(c, mask=a < 0.1)}
    columns |= {"kind": rng.choice(list("pqr"), ROWS), "floats": list(rng.random((ROWS, 4), np.float32))}
    columns["name"] = ["".join(letters) for letters in rng.choice(list("abcdef"), (ROWS, 4))]
    return pa.table(columns)


def run():
    with (
        knnsql.connect() as con,
        mock.patch.dict(os.environ),
        mock.patch.dict(kernel.PATIENCE, dict.fromkeys(kernel.PATIENCE, 0)),
        mock.patch.object(fused, "COMPILED_AFTER", 0),
        mock.patch("knnsql.search.index.QUICK_SECONDS", 1.0),
    ):
        con.from_arrow(table()).create("t")
        for number, (chosen, options, statements) in enumerate(JOBS):
            os.environ["KNNSQL_FILTER"] = chosen
            for statement in (f"CALL knn_fit('m{number}', 't', {options})", f"CALL knn_use('m{number}')", *statements):
                con.sql(statement).to_arrow_table()
        os.environ["KNNSQL_FILTER"] = "tree"
        for statement in WITHOUT_A_MODEL:
            con.sql(statement).to_arrow_table()


def needed_forms():
    """The text of each form that the jobs need, and of its general form. Only plain Euclid is fused, to save time."""
    forms, entry_for = set(), kernel._entry_for

    def noting(form, may_compile):
        if not form.kernel.startswith("knnsql.model.fused"):
            forms.add(form.general.text)
        elif any(form.fixed):
            return None
        if os.environ["KNNSQL_FILTER"] != "precise_tree" or not form.fixed:
            forms.add(form.text)
        return entry_for(form, may_compile)

    with mock.patch.object(kernel, "_entry_for", noting):
        run()
    return sorted(forms)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    prepare.COMMON.write_text("\n".join(needed_forms()) + "\n")
