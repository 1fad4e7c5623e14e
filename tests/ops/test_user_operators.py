"""Users' operators, registered in a program or by an entry point, and the manual page that shows how."""

import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import blobflow as bf
from support import manual
from support.command import ROOT
from support.manual import own_registry  # noqa: F401
from support.nets import host

pytestmark = pytest.mark.usefixtures("own_registry")


def examples(language):
    return manual.examples("docs/building.md", language)


def test_the_manuals_operator_works_like_any_other(device):
    exec(examples("python")[-1], {"__name__": __name__, "bf": bf})
    assert host(bf.ops.Center(device=device)([[1, 3]])).tolist() == [[-1, 1]]
    net = bf.Net()
    assert net.Center(net.input("x", (None, 2)), weight=1).spec.shape == ("N", 2)
    with pytest.raises(bf.ShapeError, match=r"op 1 \(Center\): X has no columns"):
        net.Center(net.input("empty", (None, 0)))


def test_an_operator_defined_again_replaces_the_earlier_one():
    def define(step):
        @bf.register
        class Shift(bf.Elementwise):
            inputs = (bf.Port("X", bf.NUMBERS),)
            outputs = (bf.Port("Y", like="X"),)

            def expression(self, x):
                return x + step

        return bf.ops.Shift()(np.zeros(1)).item()

    assert (define(1), define(2)) == (1, 2)


def test_what_cannot_be_registered():
    class Relu(bf.Elementwise):
        pass

    class Idle(bf.Operator):
        pass

    with pytest.raises(bf.NetError, match="Relu is defined in both"):
        bf.register(Relu)
    with pytest.raises(TypeError, match="Idle does not define infer or run"):
        bf.register(Idle)
    with pytest.raises(TypeError, match="not a subclass of Operator"):
        bf.register(print)


def with_plugin(folder, source, entry_point, program):
    """Runs a program in an interpreter that has the module `my_package.operators` installed."""
    (folder / "my_package").mkdir()
    (folder / "my_package" / "operators.py").write_text(f"import blobflow as bf\n{source}")
    (metadata := folder / "my_package-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my_package\nVersion: 1.0\n")
    ((group, entries),) = tomllib.loads(examples("toml")[0])["project"]["entry-points"].items()
    (metadata / "entry_points.txt").write_text(f"[{group}]\ncenter = {entries['center']}{entry_point}\n")
    command = [sys.executable, "-c", f"import sys, blobflow as bf\n{program}"]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True
    )


@pytest.mark.parametrize("names", ["module", "class"])
def test_a_plugin_is_loaded_when_it_is_first_needed(names, tmp_path):
    source = examples("python")[-1].split("\nassert")[0]
    source, entry_point = (source, "") if names == "module" else (source.replace("@bf.register", ""), ":Center")
    program = "bf.ops.Relu()(1)\nprint('my_package' in sys.modules, bf.ops.Center()([[1, 3]]).tolist())"
    done = with_plugin(tmp_path, source, entry_point, program)
    assert done.stdout == "False [[-1.0, 1.0]]\n", done.stderr


def test_a_broken_plugin_is_named_and_leaves_the_rest_working(tmp_path):
    done = with_plugin(tmp_path, "1 / 0", "", "print(bf.ops.Relu()(1))\nbf.ops.Center")
    assert done.stdout == "1.0\n"
    assert "NetError: the installed operators of my_package.operators failed to load: ZeroDivisionError" in done.stderr
