import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "bqcp"
BASE = {"checks", "limits"}
MAY_IMPORT = {
    "storage": BASE,
    "conformal": BASE,
    "quadrature": BASE,
    "report": BASE,
    "search": BASE | {"quadrature", "storage"},
    "models": BASE | {"conformal", "quadrature", "storage"},
    "predictors": BASE | {"conformal", "models", "report", "storage"},
    "tuning": BASE | {"conformal", "models", "predictors", "quadrature", "report", "search", "storage"},
    "labelling": BASE | {"conformal", "models", "predictors", "storage"},
}


def layers_imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "bqcp" and name[1:])


def test_every_layer_has_a_rule():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == {*MAY_IMPORT, "cli"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    imported = {name for path in (PACKAGE / layer).rglob("*.py") for name in layers_imported(path)}
    assert imported - {layer} <= MAY_IMPORT[layer]


def test_plain_calibration_does_not_load_torch():
    program = """
import sys, bqcp
predictor = bqcp.ConformalRegressor("precomputed").conformalize([0.0] * 9, range(9))
assert predictor.predict_interval([0.0]).tolist() == [[-8, 8]]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
