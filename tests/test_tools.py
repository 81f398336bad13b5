import ast
from pathlib import Path

import pytest

from tools import precision

TOOLS = sorted((Path(__file__).parents[1] / "tools").rglob("*.py"))


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.name)
def test_a_tool_imports_nothing_from_the_tests(tool):
    nodes = list(ast.walk(ast.parse(tool.read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    assert [module for module in modules if module.split(".")[0] == "tests"] == []


@pytest.mark.parametrize(
    ("name", "mean", "fails"),
    [
        ("int8", 34, False),
        ("int8", 33.9, True),
        ("w8a8", 28, False),
        ("w8a8", 27.9, True),
        ("int8", float("nan"), True),
    ],
)
def test_precision_has_a_threshold(name, mean, fails):
    row = f"workerpool, {name}"
    assert precision.too_far({precision.BASELINE: 34, row: mean}) == [row] * fails
