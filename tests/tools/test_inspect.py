import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse_shapes
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.tools.bench.nets.architectures import write_pair
from blobflow.tools.inspect.costs import cost_of
from blobflow.tools.output.terminal import scaled
from support import command
from support.command import ROOT
from support.conformance import DATA, PUBLIC, Recorded
from support.databases import reading, write
from support.nets import net, op
from support.paddle import DATA as PADDLE

blobflow = command.blobflow
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture
def counted(blobflow):
    def call(*arguments, **shapes):
        given = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
        status, out, err = blobflow("inspect", *arguments, *given, "--json", "--device", "cpu")
        assert status == 0, err
        return json.loads(out)["nets"][-1]

    return call


def small_model():
    predict = net(
        op("Conv", "data w b", "y", kernel=3),
        op("Relu", "y", "y"),
        op("AveragePool", "y", "pooled", global_pooling=1),
        op("Flatten", "pooled", "rows"),
        op("FC", "rows v c", "scores"),
        outputs="scores",
    )
    shapes = {"w": (4, 3, 3, 3), "b": (4,), "v": (5, 4), "c": (5,)}
    return write_pair(Path("model"), predict, {name: np.ones(shape, "f") for name, shape in shapes.items()})


def test_a_model_counted_by_hand(blobflow):
    status, out, _ = blobflow("inspect", small_model(), "--shape", "2x3x10x10", "--device", "cpu")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and rows[2:8] == [
        "op type output dtype shape device parameters multiply-adds FLOPs memory",
        "0 Conv y float32 (2, 4, 8, 8) cpu 112 13,824 28,160 2.05 kB",
        "1 Relu y float32 (2, 4, 8, 8) cpu 512 2.05 kB",
        "2 AveragePool pooled float32 (2, 4, 1, 1) cpu 512 32 B",
        "3 Flatten rows float32 (2, 4) cpu",
        "4 FC scores float32 (2, 5) cpu 25 40 90 40 B",
    ]
    assert rows[-8:] == [
        "input data float32 (2, 3, 10, 10)",
        "output scores float32 (2, 5)",
        "",
        "parameters 137, in 548 B",
        "multiply-adds 13,864 (13.9 k)",
        "FLOPs 29,274 (29.3 k)",
        "all results 4.17 kB",
        "peak memory 4.45 kB at op 0 (Conv), besides parameters",
    ]


def test_every_way_to_name_a_model_gives_the_same(blobflow, counted):
    expected = counted(small_model(), data=(1, 3, 8, 8))
    assert [blobflow("convert", "model", target)[0] for target in ("one.pb", "saved")] == [0, 0]
    for files in (["model/predict_net.pb"], ["model/init_net.pb", "model/predict_net.pb"], ["one.pb"], ["saved"]):
        assert counted(*files, data=(1, 3, 8, 8)) == expected
    np.save("data.npy", np.ones((1, 3, 8, 8), "f"))
    assert counted("model", "--feed", "data=data.npy") == expected


def test_nets_that_are_only_named_like_a_models(blobflow):
    bf.save_net(net(op("ConstantFill", "", "w", shape=[3])), "init.pbtxt")
    bf.save_net(net(op("Relu", "w", "y"), op("Save", "y", db="y.minidb", db_type="minidb")), "predict.pbtxt")
    assert blobflow("check", "init.pbtxt", "predict.pbtxt")[0] == 0
    status, out, err = blobflow("inspect", "init.pbtxt", "predict.pbtxt")
    assert status == 0 and "parameters     3," in out and "taken as a plain net" in err


def test_unknown_sizes_are_not_guessed(blobflow, counted):
    _, out, err = blobflow("inspect", small_model(), "--batch-size", 2)
    assert "multiply-adds  at least 40\n" in out and "--shape data=2,?,?,?" in err
    found = counted("model")
    assert [step["flops"] for step in found["operators"]] == [None, None, None, 0, 45]
    assert (found["totals"]["flops"], found["at_least"]["flops"], found["totals"]["parameters"]) == (None, 45, 137)
    shutil.copy("model/predict_net.pb", "alone.pb")
    _, out, err = blobflow("inspect", "alone.pb")
    assert "parameters     unknown" in out and "5 inputs have no shape" in err


def test_what_shapes_cannot_tell_is_unknown(counted):
    branch = op("If", "flag", "y", then_net=net(op("MatMul", "x x", "y")))
    found = counted(net(branch), "--shape", "flag=1", x=(4, 4))
    assert [blob["dtype"] for blob in found["inputs"]] == ["bool", "float32"] and found["totals"]["flops"] is None


def test_bad_shapes_are_named(blobflow):
    small_model()
    for shape, status, cause in [
        ("data=1,3,-1,8", 2, "is not like"),
        ("data=1,3:flaot", 2, 'did you mean "float"'),
        ("dta=1,3,8,8", 1, 'did you mean "data"'),
        ("data=1,8,8,3", 1, "looks like NHWC"),
    ]:
        for verb in ("inspect", "check"):
            result = blobflow(verb, "model", "--shape", shape)
            assert result[:2] == (status, "") and cause in result[2]
    assert "needs a name, since the inputs are a, b" in blobflow("inspect", net(op("Add", "a b", "c")), "--shape=2")[2]


def test_a_training_net_takes_its_batch_from_the_reader(counted, tmp_path):
    write(tmp_path / "train.lmdb", [bf.TensorProtos(protos=digit()).SerializeToString()])
    files = [ROOT / "examples/digits" / name for name in ("init.pbtxt", "train.pbtxt")]
    found, forward = counted(*files), 32 * (64 * 16 * 9 + 16 * 32 * 144 + 128 * 96 + 96 * 10)
    assert found["totals"]["multiply_adds"] == 3 * forward - 32 * 64 * 16 * 9  # the images have no gradient
    assert (found["totals"]["parameters"], found["totals"]["state_bytes"]) == (18154, 4 * 18154 + 8)
    assert not found["inputs"] and [blob["name"] for blob in found["outputs"]] == ["loss", "accuracy"]
    assert counted(*files, "--batch-size", 64)["totals"]["multiply_adds"] == 2 * found["totals"]["multiply_adds"]


def digit():
    image = bf.TensorProto(dims=[1, 8, 8], data_type=bf.TensorProto.BYTE, byte_data=bytes(64))
    return [image, bf.TensorProto(data_type=bf.TensorProto.INT32, int32_data=[0])]


def test_the_peak_follows_lifetimes_and_views(counted):
    ops = op("Relu", "x", "a"), op("FlattenToVec", "a", "view"), op("Tile", "x", "b", tiles=3, axis=0)
    ops += op("SumElements", "b", "s"), op("Relu", "view", "c")
    totals = counted(net(*ops, outputs="s c"), x=(5, 5))["totals"]
    assert (totals["peak_bytes"], totals["output_bytes"]) == (100 + 100 + 300, 100 + 300 + 4 + 100)


def test_a_shared_weight_counts_once_and_a_net_may_make_its_own(counted):
    ops = op("XavierFill", "", "w", shape=[4, 4]), op("MatMul", "x w", "y"), op("MatMul", "y w", "z")
    found = counted(net(*ops), x=(2, 4))
    assert [step["parameters"] for step in found["operators"]] == [0, 16, 0] and found["totals"]["parameters"] == 16
    assert [blob["name"] for blob in found["outputs"]] == ["z"]


def loops(*sizes):
    return int(np.prod(sizes))


PRODUCTS = [
    (op("Conv", "x w", "y", kernel=3, group=2, stride=2), [(2, 4, 7, 7), (6, 2, 3, 3)], loops(2, 6, 3, 3, 2, 9)),
    (op("Conv", "x w", "y", kernel=2, order="NHWC"), [(1, 5, 3), (4, 2, 3)], loops(4, 4, 2, 3)),
    (op("ConvTranspose", "x w", "y", kernel=3, stride=2), [(2, 4, 5, 5), (4, 6, 3, 3)], loops(2, 4, 25, 6, 9)),
    (op("ConvGradient", "x w g", "dw db dx", kernel=1), [(1, 2, 3, 3), (4, 2, 1, 1), (1, 4, 3, 3)], 2 * 72),
    (op("FC", "x w b", "y", axis=-1), [(2, 3, 4), (5, 4), (5,)], loops(2, 3, 4, 5)),
    (op("FCGradient", "x w g", "dw db"), [(2, 4), (5, 4), (2, 5)], 40),
    (op("MatMul", "a b", "y", trans_a=1), [(7, 2), (7, 3)], 42),
    (op("BatchMatMul", "a b", "y", trans_a=1, broadcast=1), [(5, 7, 2), (7, 3)], 210),
    (op("BatchMatMul", "a b", "y", trans_a=1), [(7,), (5, 7, 3)], 105),
    (op("BatchMatMulGradient", "a b g", "da db", broadcast=1), [(5, 2, 7), (7, 3), (5, 2, 3)], 420),
    (op("DotProduct", "a b", "y"), [(5, 7), (5, 7)], 35),
    (op("GRU", "x w u b d h", "y"), [(5, 2, 4), (9, 4), (9, 3), (9,), (9,), (2, 3)], loops(5, 2, 9, 4 + 3)),
]
OTHERS = [
    (op("MaxPool", "x", "y", kernel=3), [(1, 2, 4, 4)], 72),
    (op("Sum", "a b c", "y"), [(5,)] * 3, 10),
    (op("ReduceSum", "x", "y"), [(5, 7)], 35),
    (op("Transpose", "x", "y"), [(5, 7)], 0),
    (op("PadImage", "x", "y", pad=1), [(1, 1, 2, 2)], 0),
    (op("SparseLengthsSum", "table ids lengths", "y"), [(1000, 8), (6,), (2,)], 48),
    (op("SparseAdagrad", "p h ids g lr", "p h"), [(1000, 8), (1000, 8), (6,), (6, 8), (1,)], 48),
]


@pytest.mark.parametrize("operator, shapes, count", PRODUCTS + OTHERS, ids=lambda x: getattr(x, "type", ""))
def test_an_operators_count(counted, operator, shapes, count):
    totals = counted(net(operator), **dict(zip(operator.input, shapes, strict=True)))["totals"]
    is_product = any(operator is case[0] for case in PRODUCTS)
    assert totals["multiply_adds" if is_product else "flops"] == count


def test_every_recorded_case_has_a_cost():
    """Whatever the arguments, no rule fails."""
    costs = []
    for path in sorted([*DATA.glob("ops/*.npz"), *DATA.glob("gradients/*.npz")]):
        case = Recorded.load(path)
        graph = Graph(case.net, PathSandbox())
        analysis = analyse_shapes(graph, bf.infer(bf.NetDef(), case.inputs | case.seeded), None, True)
        for node in analysis.placements:
            inputs, outputs = ([analysis.specs[value] for value in side] for side in (node.inputs, node.outputs))
            costs.append(cost_of(node, inputs, outputs))
    known = [cost for cost in costs if cost.flops is not None]
    assert len(known) > 0.9 * len(costs) > 300 and all(min(cost) >= 0 for cost in known)


def test_a_users_operator_may_count_for_itself(counted):
    @bf.register
    class Costly(bf.Operator):
        inputs, outputs = (bf.Port("X", bf.FLOATS),), (bf.Port("Y", like="X"),)
        infer = run = lambda self, x: x

        def cost(self, inputs, outputs):
            return bf.Cost(multiply_adds=bf.dims.product((1000, *inputs[0].shape)), others=1)

    assert counted(net(op("Costly", "x", "y")), x=(3,))["totals"]["flops"] == 6001


@pytest.mark.parametrize(
    "name, multiply_adds", [("densenet121", 2_834_161_664), ("resnet50", 4_089_184_256)], ids=["densenet", "resnet"]
)
def test_well_known_nets(counted, name, multiply_adds):
    if not (path := PUBLIC / "cases" / f"{name}.npz").exists():
        pytest.skip("the public nets are not here")
    case = Recorded.load(path)
    data = next(blob for blob in case.seeded if blob.endswith("data"))
    fills = [op("ConstantFill", "", blob, shape=array.shape) for blob, array in case.seeded.items()]
    assert counted(net(*fills), case.net, **{data: (1, 3, 224, 224)})["totals"]["multiply_adds"] == multiply_adds


@pytest.mark.parametrize("folder", ["lenet", "crnn_lstm", "transformer_encoder", "lod_text_cnn"])
def test_paddle_models(counted, folder):
    case, model = np.load(PADDLE / folder / "case.npz"), bf.load(PADDLE / folder)
    found = counted(PADDLE / folder, **{name: case[f"in/{name}"].shape for name in model.inputs})
    assert found["totals"]["parameters"] == sum(weight.size for weight in model.params.values())
    assert found["at_least"]["multiply_adds"] > 0 and (found["totals"]["flops"] or "lod" in folder)


def test_what_a_reader_leaves_open_can_be_given(blobflow, counted):
    assert "--shape image=?,6" in blobflow("inspect", PADDLE / "read_op")[2]
    assert counted(PADDLE / "read_op", image=(5, 6))["totals"]["multiply_adds"] == 5 * (48 + 24)
    status, _, err = blobflow("inspect", PADDLE / "read_op", "--shape", "image=5,7")
    assert status == 1 and '"image" is delivered as float32 (?, 6), but is given as float32 (5, 7)' in err
    ops = op("CreateBlobsQueue", "", "q"), op("DequeueBlobs", "q", "x"), op("Relu", "x", "y")
    assert counted(net(*ops), x=(2, 3))["totals"]["flops"] == 6


def test_a_plan_shows_the_nets_that_work(blobflow):
    status, out, _ = blobflow("inspect", DATA / "data/plan_queue_db/plan.pbtxt", "--json", "--dot", "plan.dot")
    assert status == 0 and Path("plan.dot").read_text().count("subgraph") == len(json.loads(out)["nets"]) > 1


def test_rounding():
    numbers = 0, 999, 1000, 12_345, 999_499, 999_500, 4_089_184_256
    assert [scaled(n, "B") for n in numbers] == ["0 B", "999 B", "1.00 kB", "12.3 kB", "999 kB", "1.00 MB", "4.09 GB"]


def test_the_drawing_has_shapes_devices_and_copies(blobflow, tmp_path):
    ops = op("Cast", "x", "y", to="float"), op("Relu", "y", "y"), op("CopyGPUToCPU", "y", "back")
    source = reading(write(tmp_path / "db", 3), *ops, batch_size=2, outputs="back")
    assert blobflow("inspect", source, "--device", "gpu", "--dot", "net.dot")[0] == 0
    lines = Path("net.dot").read_text().splitlines()
    (box,) = (line for line in lines if "<b>Relu</b>" in line)
    assert all(part in box for part in ("<b>Cast</b>", "gpu:0", "float32 (2, 3, 4, 4)"))
    edges = [line for line in lines if " -> " in line]
    assert len(edges) == 5 and ["to cpu" in edge for edge in edges] == [False, False, False, True, False]


NAMES = [
    '"];x->y//',
    "<b>&amp;</b>",
    "<img src='a'/>",
    r"\N\G\l\\",
    "a\nb\x1b\0",
    "]]><script>",
    "é写&#x3c;",
    "{a|b}",
    " ",
]


def oddly_named():
    ops = [bf.OpDef(type="Concat", input=[a, a], output=[b]) for a, b in zip(NAMES, NAMES[1:], strict=False)]
    return bf.NetDef(name="</b>\\G", op=ops, external_output=NAMES[-1:]), f"--shape={NAMES[0]}=1,1"


def test_names_stay_text_in_dot(blobflow):
    assert blobflow("inspect", *oddly_named(), "--dot", "net.dot")[0] == 0
    labels = [line.partition("[label=<")[2][:-2] for line in Path("net.dot").read_text().splitlines()]
    tags = {element.tag for label in filter(None, labels) for element in ElementTree.fromstring(label).iter()}
    assert tags == {"table", "tr", "td", "b", "font"}


@needs_dot
def test_names_stay_text_in_svg(blobflow):
    assert blobflow("inspect", *oddly_named(), "--svg", "net.svg")[0] == 0
    elements = list(ElementTree.parse("net.svg").iter())
    assert {e.tag.partition("}")[2] for e in elements} <= {"svg", "g", "title", "polygon", "path", "text"}
    shown = "\n".join(element.text or "" for element in elements).replace("\xa0", " ")
    assert all(name in shown for name in [*NAMES[:4], r"a\nb\x1b\x00", *NAMES[5:], "</b>\\G"]), shown


def test_without_graphviz_nothing_is_written(blobflow, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("net.svg").write_text("earlier")
    status, out, err = blobflow("inspect", net(op("Relu", "x", "y")), "--svg", "net.svg")
    assert (status, out, Path("net.svg").read_text()) == (1, "", "earlier") and "needs Graphviz" in err
