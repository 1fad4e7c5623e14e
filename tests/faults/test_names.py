"""What a net says stays text: it reaches no generated code, steers no terminal, and is never unpickled."""

import functools
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.transforms import fused_kernels
from blobflow.runtime.devices.cuda_source import cuda_source
from blobflow.runtime.jit import emitter
from blobflow.runtime.native import launch_list, tasks
from support.command import blobflow  # noqa: F401
from support.nets import net, op

HOSTILE = "EVIL\"');\n__import__('os').abort()#*/{0}{x}%s\\\x1b]0;title\x07\x9b2J\u202e\r[red]</b>"
STEERING = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def renamed(plain):
    """The net with that text in every name."""
    hostile = bf.NetDef.FromString(plain.SerializeToString())
    hostile.name += HOSTILE
    lists = [hostile.external_output, *(names for each in hostile.op for names in (each.input, each.output))]
    for names in lists:
        names[:] = [name + HOSTILE for name in names]
    for each in hostile.op:
        each.name = each.engine = HOSTILE
    return hostile


@pytest.fixture
def sources(monkeypatch):
    """Every source that Python compiles, and every form of every fused kernel."""
    seen, listening = [], [True]

    def audit(event, arguments):
        if listening and event == "compile":
            seen.append(str(arguments[0]))

    def host_kernel(write, formula, make=fused_kernels.host_kernel):
        seen.extend([cuda_source(formula), repr(formula)])  # the host's code follows from the formula alone
        return make(write, formula)

    def kernel_address(task):
        seen.append(emitter.write_function("fused", 4, functools.partial(tasks._write_kernel, task)))
        return tasks.kernel_address(task)

    sys.addaudithook(audit)
    monkeypatch.setattr(launch_list, "kernel_address", kernel_address)
    monkeypatch.setattr(fused_kernels, "host_kernel", host_kernel)
    yield seen
    listening.clear()


def test_names_reach_no_generated_source(sources, tmp_path):
    data = np.random.default_rng(0).integers(0, 255, (256, 1 << 12), np.uint8)
    np.savez(tmp_path / "EVIL'\n#.npz", **{"EVIL\"'": data})
    plain = net(
        op("CreateDB", "", "db", db="EVIL'\n#.npz"),
        op("CreateReader", "db", "reader", epochs=3),
        op("Read", "reader", "pixels"),
        op("Cast", "pixels", "x", to="float"),
        op("Scale", "x", "x", scale=0.5),
        op("Softmax", "x", "p"),
        op("Scale", "p", "y", scale=-2.0),
        op("Abs", "y", "y"),
        op("Sqrt", "y", "y"),
        outputs="y",
    )
    results, kernels = [], []
    for written in (plain, renamed(plain)):
        start = len(sources)
        results.append([y for batch in bf.stream(written, root=tmp_path) for y in batch.values()])
        kernels.append({source for source in sources[start:] if "__global__" in source or "define i64" in source})
    np.testing.assert_array_equal(*results)
    assert kernels[0] == kernels[1] and len(kernels[0]) >= 2  # the staged chain, and the net's own kernels
    assert not [source for source in sources if "EVIL" in source]


def test_code_is_made_in_the_known_places_only():
    """So that a new generator comes under the test above. The GPU's other kernels are files of the package.

    `numba_internals.py` unpickles only the kernel cache's own checksummed entries, as Numba's cache does.
    `readers/processes` unpickles only what passes between a process and its own workers.
    """
    root = Path(__file__).parents[2]
    risky = re.compile(r"(?<![\w.])(exec|eval|compile)\(|\b(Raw|Elementwise|Reduction)(Kernel|Module)\(|pickle\.load")
    files = [
        file
        for top in ("blobflow", "operators", "proto", "readers", "runtime", "tools")
        for file in (root / top).rglob("*.py")
    ]
    found = {
        str(file.relative_to(root)) for file in files if "bench" not in file.parts and risky.search(file.read_text())
    }
    assert found == {
        "readers/processes/channel.py",
        "readers/processes/worker.py",
        "runtime/devices/cuda.py",
        "runtime/ir/symbolic.py",
        "runtime/jit/numba_internals.py",
    }


GOOD = net(op("ConstantFill", "", "x", shape=[2]), op("Print", "x"), op("Relu", "x", "y", **{HOSTILE: 1}), outputs="y")
BAD = net(op("Relu", "missing", "y"), op(HOSTILE), op("CreateDB", "", "db", db=HOSTILE, db_type=HOSTILE), outputs="y")


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("words", ["check", "run", "run --debug", "run --profile", "run -o out.npz", "inspect"])
def test_the_command_escapes_them(blobflow, words):  # noqa: F811
    for written in (GOOD, BAD):
        _, out, err = blobflow(*words.split(), renamed(written))
        assert "EVIL" in out + err and not STEERING.search(out + err)


def test_errors_warnings_and_print_escape_them(capsys, tmp_path):
    with pytest.raises(bf.Error) as error:
        bf.infer(renamed(BAD))
    with pytest.warns(bf.NetWarning) as warned:
        bf.Workspace().run(renamed(GOOD))
    bf.save_net(renamed(net(op("ConstantFill", "", "w", shape=[2], value=1.0))), tmp_path / "init_net.pb")
    bf.save_net(renamed(net(op("Add", "x w", "y"))), tmp_path / "predict_net.pb")
    for text in (str(error.value), str(warned[0].message), capsys.readouterr().err, repr(bf.load(tmp_path))):
        assert "EVIL" in text and not STEERING.search(text)


@pytest.mark.parametrize("name", [b"in_x", b"out_y", b"scale", b"named"])
def test_a_name_that_is_not_utf8_is_refused(name):
    written = net(op("If", "c", then_net=net(op("Scale", "in_x", "out_y", scale=2.0), name="named")))
    for each in (written, written.op[0].arg[0].n):
        with pytest.raises(bf.Error, match="UTF-8"):
            bf.infer(each.SerializeToString().replace(name, b"\xff" + name[1:]))


class Opens:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_nothing_is_unpickled(tmp_path, blobflow):  # noqa: F811
    payload = Opens(tmp_path / "unpickled")
    np.save("objects.npy", np.array([payload]))
    np.savez("objects.npz", x=np.array([payload]))
    names = ["objects.npy", "objects.npz", "model.pdmodel", "model.pdiparams", "model.pdparams", "net.pb", "db.minidb"]
    for name in names[2:]:
        Path(name).write_bytes(pickle.dumps(payload))
    for name in names:
        for opener in (bf.load, bf.load_net, bf.Workspace().restore, lambda path: list(bf.stream(path))):
            with pytest.raises(bf.Error):
                opener(name)
        assert blobflow("run", net(op("Relu", "x", "y")), "--feed", f"x={name}")[0] == 1
    assert not Path(payload.path).exists()
