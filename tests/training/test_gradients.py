"""`add_gradients` on whole nets."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.math.linear import FCGradient
from blobflow.runtime.op import registry
from blobflow.training.gradients import add_gradients
from support.conformance import DATA, Recorded
from support.differences import as_dense, blobs_of, check_differences, run, with_loss
from support.nets import op

M = (3, 4)
IDS, MORE_IDS = np.array([2, 0, 2], np.int32), np.array([[1], [2], [-1]], np.int64)


def net_of(*ops):
    return bf.NetDef(name="net", op=ops)


@pytest.mark.parametrize("path", sorted((DATA / "gradients").glob("*.npz")), ids=lambda path: path.stem)
def test_gives_the_gradients_of_caffe2(path, device):
    case = Recorded.load(path)
    net = with_loss(case.net.op[: case.meta["forward_ops"]], case.meta["output_grads"])
    gradients, known = add_gradients(net, "the_loss"), case.inputs | case.outputs
    results = run(net, case.inputs, device, blobs_of(gradients))
    assert (
        gradients.keys() & case.inputs.keys() - set(case.meta["output_grads"].values())
        == case.meta["input_grads"].keys()
    )
    for name, theirs in case.meta["input_grads"].items():
        assert isinstance(gradients[name], str) == isinstance(theirs, str)
        theirs = theirs if isinstance(theirs, str) else (theirs["indices"], theirs["values"])
        got, want = as_dense(gradients[name], results, known[name]), as_dense(theirs, known, known[name])
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=case.meta["rtol"], atol=case.meta["atol"], err_msg=name)


@pytest.mark.parametrize("path", sorted((DATA / "nets").glob("*_train_*.npz")), ids=lambda path: path.stem)
def test_trains_as_the_backward_pass_of_caffe2_does(path, device):
    case = Recorded.load(path)
    ops = list(case.net.op)
    start = next(i for i, each in enumerate(ops) if each.type == "ConstantFill")
    stop = next(i for i, each in enumerate(ops) if each.type in ("Iter", "AtomicIter", "WeightedSum"))
    net = net_of(*ops[:start])
    gradients = add_gradients(net, ops[start].input[0])
    theirs = {blob for each in ops[start:stop] for blob in each.output}
    for each in ops[stop:]:  # Caffe2's updates, on our gradients
        for at in (0, 2, 3, 4):
            if at < len(each.input) and (blob := each.input[at]) in theirs:
                theirs.remove(blob)
                name = each.input[0] if each.type.startswith("Sparse") else blob.removesuffix("_grad")
                found = gradients[name]
                net.op.append(op("Copy", found if isinstance(found, str) else found[1], blob))
        net.op.append(each)
    with bf.Workspace(device) as ws:
        case.prepare(ws)
        case.assert_matches(ws.run(net, case.meta["iterations"], fetch=case.outputs))


GRAPHS = {
    "an input overwritten": [op("Sqr", "x", "x"), op("Mul", "x w", "x"), op("Tanh", "x", "y")],
    "an output overwritten": [op("Tanh", "x", "y"), op("Exp", "y", "y"), op("Mul", "y w", "y")],
    "overwritten after its use": [op("Mul", "x w", "y"), op("ConstantFill", "", "w", shape=[2])],
    "a name used for two things": [
        op("Sigmoid", "x", "t"),
        op("Sqr", "t", "a"),
        op("Exp", "w", "t"),
        op("Mul", "a t", "y"),
    ],
    "shared through a sum": [op("Sqr", "w", "a"), op("Sum", "a x x w", "y")],
    "a gradient's name is taken": [op("Exp", "x", "x_grad"), op("Mul", "x_grad w", "y")],
    "sparse and dense": [op("Gather", "x ids", "a"), op("Mul", "a x", "b"), op("Mul", "b w", "y")],
    "sparse into an operator": [op("Mul", "x w", "a"), op("Gather", "a more_ids", "y")],
    "sparse twice, with indices overwritten": [
        op("Gather", "x ids", "a"),
        op("Gather", "x more_ids", "b"),
        op("Negative", "ids", "ids"),
        op("Mul", "a b", "c"),
        op("Mul", "c w", "y"),
    ],
}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("ops", GRAPHS.values(), ids=list(GRAPHS))
def test_graphs(ops, declared, device):
    check_differences(ops, {"x": M, "w": M, "ids": IDS, "more_ids": MORE_IDS}, ["y"], ["x", "w"], device, declared)


def two_layers(*between):
    first, second = op("FC", "x w1 b1", "h"), op("FC", "h w2 b2", "y")
    return net_of(first, *between, second, op("AveragedLoss", "y", "loss"))


def test_wrt_prunes():
    net = two_layers()
    assert add_gradients(net, "loss", ["w2"]) == {"w2": "w2_grad"}
    assert [len(each.output) for each in net.op if each.type == "FCGradient"] == [2]


def test_a_gradient_that_is_not_fetched_is_not_computed(monkeypatch):
    net, counts, compute = two_layers(), [], FCGradient.run
    monkeypatch.setattr(FCGradient, "run", lambda op, *x: (counts.append(len(y := compute(op, *x))), y)[1])
    add_gradients(net, "loss")
    with bf.Workspace() as ws:
        for name in ("x", "w1", "w2", "b1", "b2"):
            ws.feed(name, np.ones((2,) if name.startswith("b") else (2, 2), np.float32))
        assert ws.run(net, fetch=["w1_grad"])["w1_grad"].tolist() == [[1, 1], [1, 1]]
    assert counts == [3, 2]


def test_stop_gradient_prunes():
    net = two_layers(op("StopGradient", "h", "h"), op("StopGradient", "b2", "b2"))
    assert set(add_gradients(net, "loss", ["w1", "w2", "b2"])) == {"w2"}
    assert [each.type for each in net.op].count("FCGradient") == 1


def test_inputs_of_a_sum_get_a_blob_each():
    net = net_of(op("Sum", "a b", "y"), op("SumElements", "y", "loss"))
    assert add_gradients(net, "loss", ["a", "b"]) == {"a": "a_grad", "b": "b_grad"}
    results = run(net, dict.fromkeys("ab", np.zeros(2, np.float32)), names=["a_grad", "b_grad"])
    assert [value.tolist() for value in results.values()] == [[1, 1], [1, 1]]


def test_two_losses_keep_their_own_gradients():
    net = net_of(op("SumElements", "x", "sum"), op("AveragedLoss", "x", "mean"))
    blobs = [add_gradients(net, loss, "x")["x"] for loss in ("sum", "mean")]
    results = run(net, {"x": np.zeros(2, np.float32)}, names=blobs)
    assert [results[blob].tolist() for blob in blobs] == [[1, 1], [0.5, 0.5]]


def test_the_flow_stops_at_a_reader_and_at_integers():
    net = net_of(
        op("CreateBlobsQueue", "", "queue"),
        op("CreateBlobsQueueDB", "queue", "db"),
        op("CreateReader", "db", "reader"),
        op("Read", "reader", "x"),
        op("Cast", "n", "whole", to="int32"),
        op("Cast", "whole", "rounded", to="float"),
        op("Sum", "x rounded w", "y"),
        op("SumElements", "y", "loss"),
    )
    assert set(add_gradients(net, "loss")) == {"x", "rounded", "w", "y", "loss"}


HANDLES = [op("CreateBlobsQueue", "", "queue"), op("CreateBlobsQueueDB", "queue", "db")]
TOTAL = op("SumElements", "y", "loss")
MISTAKES = {
    "no such loss": ([op("Relu", "x", "y"), TOTAL], "los", None, 'no blob "los"'),
    "no such wrt": ([op("Relu", "x", "y"), TOTAL], "loss", ["z"], 'no blob "z"'),
    "not a scalar": ([op("ConstantFill", "", "loss", shape=[2])], "loss", None, r"shape \(2,\), but must be a scalar"),
    "an integer": ([op("Shape", "x", "loss")], "loss", None, "only floats have gradients"),
    "a handle as the loss": (HANDLES, "db", None, r"\(CreateBlobsQueueDB\): it has no gradient"),
    "a handle in wrt": ([*HANDLES, TOTAL], "loss", ["db"], r"\(CreateBlobsQueueDB\): it has no gradient"),
    "second order": ([op("ReluGradient", "x w", "y"), TOTAL], "loss", None, r"\(ReluGradient\): it has no"),
    "a statistic": ([op("LayerNorm", "x", "z y"), TOTAL], "loss", None, "its output mean, which has no"),
}


@pytest.mark.parametrize(("ops", "loss", "wrt", "message"), MISTAKES.values(), ids=list(MISTAKES))
def test_a_mistake_leaves_the_net_as_it_was(ops, loss, wrt, message):
    net = net_of(*ops)
    with pytest.raises(bf.Error, match=message):
        add_gradients(net, loss, wrt)
    assert net == net_of(*ops)


def test_a_refusal_counts_only_on_the_way_to_wrt():
    net = net_of(op("ReluGradient", "x x", "z"), op("Mul", "z w", "y"), TOTAL)
    assert set(add_gradients(net, "loss", ["w"])) == {"w"}


class Cubing(bf.Elementwise):
    inputs = (bf.Port("X"),)
    outputs = (bf.Port("Y", like="X"),)

    def expression(self, x):
        return x * x * x


class Cube(Cubing):
    def gradient(self, g):
        return g.add("Mul", g.dy, g.add("Scale", g.add("Sqr", g.x), scale=3.0))


def test_a_users_operator_has_a_gradient_only_if_it_says_so(monkeypatch):
    for kind in (Cubing, Cube):
        monkeypatch.setitem(registry._operators, kind.__name__, kind)
    check_differences([op("Cube", "x", "y")], {"x": M}, ["y"], ["x"], "cpu")
    with pytest.raises(bf.Error, match=r"\(Cubing\): it has no gradient: it states none"):
        add_gradients(net_of(op("Cubing", "x", "y"), TOTAL), "loss")


def test_a_mistake_leaves_a_builder_as_it_was():
    net = bf.Net()
    h = net.Tanh(net.ReluGradient(net.input("y", M), net.input("dy", M)))
    loss = net.SumElements(net.Exp(h, outputs=h))
    before, blobs = net.to_proto().SerializeToString(), list(net)
    with pytest.raises(bf.Error, match="ReluGradient"):
        add_gradients(net, loss)
    assert (net.to_proto().SerializeToString(), list(net)) == (before, blobs)


def test_a_loss_of_unknown_shape_is_checked_when_it_runs(device):
    net = net_of(op("Sqr", "x", "loss"))
    gradient = add_gradients(net, "loss")["x"]
    assert run(net, {"x": np.array([3.0])}, device, [gradient])[gradient].tolist() == [6]
    with pytest.raises(bf.Error, match=r"the loss has shape \(2,\), but must be a scalar"):
        run(net, {"x": np.ones(2)}, device)
