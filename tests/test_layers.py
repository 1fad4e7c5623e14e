"""Imports point one way, and the slow ones wait until they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

from blobflow import operators
from blobflow.runtime.op.registry import registered

ROOT = Path(__file__).parent.parent
LAYERS = ["proto", "runtime", "readers", "operators", "blobflow", "tools"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources(*layers):
    return [path for layer in layers for path in (ROOT / layer).rglob("*.py") if path.name != "__main__.py"]


def test_imports_point_down():
    for depth, layer in enumerate(LAYERS):
        for path in sources(layer):
            for package, *inner in (name.split(".") for name in imports(path)):
                if package == "blobflow":
                    assert LAYERS.index(inner[0] if inner and inner[0] in LAYERS else "blobflow") <= depth, (
                        path,
                        inner,
                    )


def test_only_devices_and_gpu_kernels_import_cupy():
    users = [path for path in sources(*LAYERS) if any(name.startswith("cupy") for name in imports(path))]
    assert users and all(path.parent.name == "devices" or path.stem.endswith("_kernels") for path in users)


def test_the_runtime_names_no_operator():
    for path in sources("runtime"):
        strings = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not strings & registered().keys(), path


def test_every_built_in_operator_is_found_without_importing_them_all():
    for path in sources("operators"):
        decorated = [
            n.name
            for n in ast.parse(path.read_text()).body
            if "register" in map(ast.unparse, getattr(n, "decorator_list", ()))
        ]
        assert all(operators._modules()[name].endswith(path.stem) for name in decorated), path


def test_importing_blobflow_imports_nothing_slow():
    code = """import sys, blobflow.tools.cli as cli
assert 'blobflow.model' not in sys.modules
for name in cli.command.commands:
    assert cli.command.resolve_command(cli.click.Context(cli.command), [name])[1].callback
print({'numba', 'cupy', 'PIL', 'rich', 'lmdb', 'torch'} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"
