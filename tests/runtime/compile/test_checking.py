"""What is found out about a net before it runs."""

import warnings

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.ir.dims import broadcast, product, quotient, total
from support.databases import declare, reading, write
from support.nets import net, op

MLP = """name: "mlp"
op { type: "Relu"  input: "images"  output: "images" }
# a comment with a { brace and the word op
op { type: "Scale"  input: "images"  output: "scaled"  name: "op {" }
op {
  type: "FC"  input: ["images", "fc1_w", "fc1_b"]  output: "y"
}
"""


def floats(*shape):
    return bf.Spec(shape, np.float32)


def test_an_error_gives_the_place_the_inputs_and_a_hint(tmp_path):
    (tmp_path / "mlp.pbtxt").write_text(MLP)
    with pytest.raises(bf.ShapeError) as raised:
        bf.infer(
            tmp_path / "mlp.pbtxt", {"images": floats(64, 1, 28, 28), "fc1_w": floats(784, 128), "fc1_b": floats(128)}
        )
    assert str(raised.value).splitlines() == [
        f'{tmp_path}/mlp.pbtxt, line 5: net "mlp", op 2 (FC): X has 784 features from axis=1 on, but W takes 128',
        '  X = "images"  float32 (64, 1, 28, 28)',
        '  W = "fc1_w"   float32 (784, 128)',
        '  b = "fc1_b"   float32 (128,)',
        "  hint: W is laid out (outputs, features); give it shape (128, 784)",
    ]


def test_every_independent_mistake_is_reported_once_and_nothing_runs(capsys):
    broken = net(
        op("Print", "x"),
        op("Rleu", "x", "a"),
        op("Rleu", "a", "b"),
        op("Relu", "b", "c"),
        op("Scale", "x", "d e", scael=2.0),
        op("Add", "x ints", "f"),
        op("Add", "x longer", "g"),
        op("Relu", "lnger", "h"),
        op("Relu", "lnger", "i"),
    )
    with bf.Workspace() as ws, pytest.raises(bf.NetError) as raised:
        for name, value in {"x": np.ones(2), "ints": [1, 2], "longer": np.ones(3)}.items():
            ws.feed(name, value)
        ws.run(broken)
    assert [(error.message, error.hint) for error in raised.value.errors] == [
        ('unknown operator "Rleu"', 'did you mean "Relu"?'),
        ("it has 2 outputs, but needs 1", "its outputs are Y"),
        ('unknown argument "scael"', 'did you mean "scale"?'),
        ("B is int64, but A is float64", "types are never promoted; convert one of them with Cast"),
        ("shapes (2,) and (3,) do not broadcast", ""),
        ('blob "lnger" does not exist', 'did you mean "longer"?'),
    ]
    assert capsys.readouterr().err == ""


def test_unknown_arguments():
    x = {"x": floats(2)}
    with warnings.catch_warnings(action="error"):
        quiet = op("Scale", "x", "y", order="NCHW", use_cudnn=1, scale=2.0)
        quiet.arg.append(quiet.arg[-1])
        bf.infer(net(quiet), x)
    with pytest.warns(bf.NetWarning, match='Relu ignores its argument "colour"'):
        bf.infer(net(op("Relu", "x", "y", colour=1)), x)
    quiet.arg[-1].f = 3
    with pytest.raises(bf.NetError, match="given twice"):
        bf.infer(net(quiet), x)
    with pytest.raises(bf.NetError, match='unknown argument "order"'):
        bf.infer(reading("db", order="NCHW"))
    with pytest.raises(
        bf.NetError, match="last_batch must be one of partial, even, drop, pad, not 'padd'\n.*did you mean \"pad\""
    ):
        bf.infer(reading("db", last_batch="padd"))


def test_a_declared_reader_needs_no_data():
    var = declare('name: "image" dtype: UINT8 dims: [3, 32, 32] layout: "CHW"', 'name: "label" dtype: INT32')
    specs = bf.infer(
        reading("absent.lmdb", op("Cast", "x", "y", to="float"), op("Shape", "y", "s"), var=var), device="gpu"
    )
    assert [
        (s.kind, s.dtype, s.shape, s.layout, s.lod_level, s.device)
        for s in map(specs.get, ["reader", "y", "label", "s"])
    ] == [
        ("READER", None, None, "", 0, "cpu"),
        ("TENSOR", "float32", ("N", 3, 32, 32), "CHW", 0, "gpu:0"),
        ("TENSOR", "int32", ("N",), "", 0, "gpu:0"),
        ("TENSOR", "int64", (4,), "", 0, "cpu"),
    ]
    assert bf.infer(reading("absent", var=var, batch_size=8, last_batch="drop"))["label"].shape == (8,)
    with pytest.raises(bf.NetError, match="it has 3 outputs, but the records have 2 fields\n.*\n.*image: uint8"):
        bf.infer(reading("absent", fields="a b c", var=var))


def test_inference_resumes_once_an_undeclared_queue_has_spoken():
    step = net(op("CreateBlobsQueue", "", "q"), op("DequeueBlobs", "q", "x"), op("Add", "x w", "y"))
    assert bf.infer(step, {"w": floats(2)})["y"].shape is None
    with bf.Workspace() as ws:
        ws.run(net(step.op[0]))
        ws.feed("w", np.ones(2, np.float32))
        ws.queue("q").put(np.ones(3, np.float32))
        with pytest.raises(bf.ShapeError, match=r"op 2 \(Add\): shapes \(3,\) and \(2,\)"):
            ws.run(step)
        ws.feed("w", np.ones(3, np.float32))
        assert ws.run(step, fetch=["y"])["y"].tolist() == [2, 2, 2]


def test_a_mismatch_after_a_read_uses_no_record_up(tmp_path):
    path = write(tmp_path / "db", 4)
    step = reading(path, op("Cast", "x", "y", to="float"), op("Add", "y w", "y"), batch_size=2)
    with bf.Workspace() as ws:
        ws.feed("w", np.ones(5, np.float32))
        with pytest.raises(bf.ShapeError):
            ws.run(step)
        ws.feed("w", np.ones(4, np.float32))
        assert ws.run(step, fetch=["label"])["label"].tolist() == [0, 1]


def test_a_declared_input_is_checked():
    step = net(op("Relu", "x", "y"), var='var { name: "x" dtype: FLOAT dims: [-1, 3] }')
    assert bf.infer(step)["y"].shape == ("N", 3)
    with pytest.raises(bf.ShapeError, match=r'"x" is declared as float32 \(N, 3\), but is float32 \(2, 4\)'):
        bf.infer(step, {"x": floats(2, 4)})


@pytest.mark.parametrize(
    "var, cause",
    [
        (declare('dims: [2] layout: "HW"'), "layout"),
        (declare("dims: [-2]"), "dims must be"),
        (declare('name: "a"', 'name: "a"'), 'two fields are named "a"'),
        (declare("dims: [-1, -1] lod_level: 1"), "must have one shape"),
        ('var { name: "reader" kind: READER dims: 3 }', "put them in a field"),
    ],
)
def test_bad_declarations(var, cause):
    with pytest.raises(bf.NetError, match=f'(?s)var "reader": .*{cause}'):
        bf.infer(net(var=var))


def test_an_external_input_that_nothing_reads_need_not_exist():
    with bf.Workspace() as ws:
        ws.feed("x", 1.0)
        assert ws.run(bf.NetDef(op=[op("Relu", "x", "y")], external_input=["x", "unused"]), fetch=["y"]) == {"y": 1}


def test_arithmetic_on_named_dimensions():
    assert (product(("N", 3, 4)), product((None, 0)), product((None, 2))) == ("12*N", 0, None)
    assert (quotient("12*N", 12), quotient("12*N", "N"), quotient("12*N", 5), quotient(6, "N")) == ("N", 12, None, None)
    assert (total(("N", "2*N")), total(("N", 1)), total((2, 3))) == ("3*N", None, 5)
    assert broadcast(("N", 1, "H"), (4, "W")) == ("N", 4, None)
