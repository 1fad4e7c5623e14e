"""Imports point one way, and the slow ones wait until they are needed."""

import ast
import functools
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from blobflow import operators
from blobflow.runtime.op.registry import registered

ROOT = Path(__file__).parent.parent
# A folder's entries, from the top down. Each may import only those after it.
ORDER = {
    "": "tools blobflow operators readers runtime proto",
    "blobflow": "__init__ ray write ops training streaming builder model workspace importers",
    "operators": "__init__ kernels images data control train sequence nn sparse tensor math common base",
    "readers": "database file_reader queue_reader regrouping loader reader queues sampling offers skipping formats "
    "batch transforms io",
    "runtime": "workspace plan execute compile transforms op gradient profile memory devices jit ir threads system",
}
LAYERS = ORDER[""].split()


def imports(path):
    """Every name that a file imports, also inside functions and for type checking only."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources(*layers):
    return [path for layer in layers for path in (ROOT / layer).rglob("*.py") if path.name != "__main__.py"]


def file_of(name):
    """The source file that an imported name of blobflow's is in, as the parts of its path."""
    parts = name.split(".")
    parts = parts[1:] if parts[1:2] and parts[1] in LAYERS else parts
    while True:
        for candidate in (parts, [*parts, "__init__"]):
            if ROOT.joinpath(*candidate).with_suffix(".py").is_file():
                return tuple(candidate)
        parts = parts[:-1]


@functools.cache
def dependencies():
    """For each folder: which of its entries import which others."""
    graphs = defaultdict(lambda: defaultdict(set))
    for path in sources(*LAYERS):
        ours = path.relative_to(ROOT).with_suffix("").parts
        for theirs in {file_of(name) for name in imports(path) if name.split(".")[0] == "blobflow"} - {ours}:
            depth = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
            graphs["/".join(ours[:depth])][ours[depth]].add(theirs[depth])
    return graphs


def test_imports_point_down():
    for folder, order in ORDER.items():
        entries = order.split()
        for entry, imported in dependencies()[folder].items():
            assert imported <= set(entries[entries.index(entry) + 1 :]), (folder, entry)


def test_no_folder_has_an_import_cycle():
    for folder, graph in dependencies().items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            raise AssertionError(f"{folder}: {error.args[1]}") from None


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
