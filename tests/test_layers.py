"""Each layer of the package imports only the layers below it."""

import ast
from pathlib import Path

import pytest

import skot

ROOT = Path(skot.__file__).parent
MAP = "skot.transport.brenier skot.transport.model skot.transport.fit skot.transport.estimator"
FORBIDDEN = {
    "_table": "torch skot._training skot.transport skot.regression skot.robust",
    "transport/brenier": "skot._table skot.transport.columns skot.transport.conditions "
    "skot.transport.fit skot.transport.model skot.transport.settings skot.transport.estimator",
    "transport/columns": MAP,
    "transport/conditions": "skot.transport.columns skot.transport.fit skot.transport.model",
    "transport": "skot.robust skot.regression",
    "regression": "skot.robust skot.transport.brenier skot.transport.fit skot.transport.model",
    "robust": "skot.transport skot.regression",
}


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_layer_imports_nothing_above_it(layer):
    imports = {
        (path.name, name) for path in (ROOT / layer).rglob("*.py") for name in iter_imports(path)
    }
    assert imports
    assert not {pair for pair in imports if pair[1].startswith(tuple(FORBIDDEN[layer].split()))}
