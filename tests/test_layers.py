"""Imports point down the layers only."""

import ast

import pytest
from conftest import ROOT

LAYERS = [
    "dbt",
    "sqlalchemy",
    "sklearn",
    "spark",
    "cli",
    "service",
    "report",
    "batch",
    "metric_files",
    "api",
    "functions",
    "fitting",
    "store",
    "evaluation",
    "unsupervised",
    "model",
    "learned",
    "neighbors",
    "search",
    "native",
    "options",
    "parallel",
    "names",
    "notices",
    "errors",
]
FORBIDDEN = {layer: {"duckdb"} for layer in LAYERS[LAYERS.index("evaluation") :]} | {"search": {"duckdb", "pyarrow"}}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_module_has_a_layer():
    names = {path.stem for path in (ROOT / "knnsql").iterdir() if not path.name.startswith(("_", ".", "py.typed"))}
    assert names == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "__version__"}
    for path in [*(ROOT / "knnsql" / layer).rglob("*.py"), *(ROOT / "knnsql").glob(f"{layer}.py")]:
        for name in imported(path):
            package, *rest = name.split(".")
            assert package not in FORBIDDEN.get(layer, ()), f"{path} imports {name}"
            assert package != "knnsql" or (rest and rest[0] in allowed), f"{path} imports {name}"


def test_the_core_of_the_service_knows_no_protocol():
    for path in (ROOT / "knnsql" / "service").glob("*.py"):
        for name in imported(path):
            assert {"flight", "grpc", "protobuf"}.isdisjoint(name.split(".")), f"{path} imports {name}"
