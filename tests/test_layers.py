"""Imports point one way, and the slow ones wait until they are needed."""

import ast
import compileall
import functools
import graphlib
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from blobflow.runtime.op.registry import registered
from blobflow.tools.operator_index import index_source

ROOT = Path(__file__).parent.parent
# A folder's entries, from the top down. Each may import only those after it.
ORDER = {
    "": "tools blobflow operators readers runtime proto",
    "blobflow": "__init__ torch ray write ops training streaming builder model workspace network exporters importers",
    "operators": "__init__ kernels images data control quantized detection train sequence nn sparse tensor math "
    "autodiff common base index",
    "readers": "iterables database remote file_reader queues regrouping loader reader sampling formats batch "
    "transforms stores processes io",
    "runtime": "workspace plan execute compile native transforms op gradient profile memory devices jit ir threads "
    "system",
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
    """A cycle between modules is also one between the entries of the innermost folder that holds them all."""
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


def test_only_one_module_uses_numbas_private_parts():
    users = [path for path in sources(*LAYERS) if any(name.startswith("numba.core") for name in imports(path))]
    assert users == [ROOT / "runtime/jit/numba_internals.py"]


def test_the_operator_index_is_current():
    assert (ROOT / "operators/index.py").read_text() == index_source(), "run python -m blobflow.tools.operator_index"


def test_operators_are_found_without_their_sources(tmp_path):
    package, junk = tmp_path / "blobflow", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "blobflow", package, ignore=junk)
    for layer in ("proto", "runtime", "readers", "operators"):
        shutil.copytree(ROOT / layer, package / layer, ignore=junk)
    assert compileall.compile_dir(package / "operators", quiet=1, legacy=True)
    for path in (package / "operators").rglob("*.py"):
        path.unlink()
    code = "import blobflow as bf; print(bf.operators.__file__[-4:], bf.ops.Relu()([-1.0, 2.0]).tolist())"
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True
    )
    assert run.stdout == ".pyc [0.0, 2.0]\n", run.stderr


def test_importing_blobflow_installs_no_fork_or_exit_hook():
    code = """import atexit, os, sys
callers = []
os.register_at_fork = atexit.register = lambda *_, **__: callers.append(sys._getframe(1).f_globals["__name__"])
from blobflow import Workspace, load, stream
from blobflow.runtime.op import registry
registry.registered()
print([name for name in callers if name.startswith("blobflow")])
Workspace(), Workspace()
print([name for name in callers if name.startswith("blobflow")])"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout == "[]\n['blobflow.runtime.threads.forks']\n", run.stderr


def test_importing_blobflow_imports_nothing_slow():
    code = """import sys, blobflow.tools.cli as cli
assert 'blobflow.model' not in sys.modules
for name in cli.command.commands:
    assert cli.command.resolve_command(cli.click.Context(cli.command), [name])[1].callback
print({'numba', 'cupy', 'PIL', 'rich', 'lmdb', 'torch'} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"
