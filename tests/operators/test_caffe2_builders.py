"""The nets of Caffe2's optimizer builders and recurrent cells, against the results of real Caffe2."""

import numpy as np
import pytest

import blobflow as bf
from support.conformance import DATA, Recorded
from support.nets import op

OPTIMIZERS, RECURRENT = (sorted((DATA / folder).glob("*.npz")) for folder in ("optimizers", "recurrent"))


def check(case, *device, **options):
    with bf.Workspace(*device, **options) as ws:
        for name, value in case.inputs.items():  # before the init net, which takes the weights' shapes
            ws.feed(name, value)
        case.prepare(ws)
        case.assert_matches(ws.run(case.net, case.meta["iterations"], fetch=case.outputs))


@pytest.mark.parametrize("path", OPTIMIZERS + RECURRENT, ids=lambda path: path.stem)
def test_plain_kernels(path, device):
    check(Recorded.load(path), device, optimize=False)


@pytest.mark.parametrize(
    ("name", "native"),
    [
        ("recurrent/lstm", {"RecurrentNetwork"}),
        ("recurrent/backwards", {"RecurrentNetwork", "ReversePackedSegs", "VariableLengthSequencePadding"}),
        ("recurrent/attention", {"RecurrentNetwork"}),
        ("optimizers/ftrl", {"Ftrl"}),
        ("optimizers/sparse_storm", {"SparseStorm"}),
        ("optimizers/clipped_by_l2", {"LpNorm", "ClipTensorByScaling"}),
    ],
)
def test_native_kernels(name, native, launches):
    check(Recorded.load(DATA / f"{name}.npz"))
    assert native <= launches.computed


def running_sum(step=None, inputs="x start", **changes):
    arguments = {
        "step_net": bf.NetDef(op=[step or op("Add", "before row", "after")]),
        "recurrent_states": ["sums"],
        "initial_recurrent_state_ids": [1],
        "link_internal": ["before", "after", "row"],
        "link_external": ["sums", "sums", "x"],
        "link_offset": [0, 1, 0],
        "alias_src": ["sums"],
        "alias_dst": ["y"],
        "alias_offset": [0],
    }
    return bf.NetDef(op=[op("RecurrentNetwork", inputs, "y workspaces", **arguments | changes)])


def result(net, x, start):
    with bf.Workspace() as ws:
        ws.feed("x", x)
        ws.feed("start", start)
        return ws.run(net, fetch=["y"])["y"]


@pytest.mark.parametrize("steps", [0, 4])
def test_a_step_net_in_text_and_an_alias_of_the_whole_history(steps):
    x, start = np.arange(steps * 6.0).reshape(steps, 2, 3), np.ones(3)
    net = running_sum(step_net='op { type: "Add" input: "before" input: "row" output: "after" }')
    np.testing.assert_array_equal(result(net, x, start), np.concatenate([np.ones((1, 2, 3)), x]).cumsum(axis=0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"link_offset": [0, 1]}, "must have the same length"),
        ({"link_offset": [0, 1, 1]}, '"row" needs 5 rows of "x", which has 4'),
        ({"link_offset": [0, 2, 0]}, "only 0 and 1 are implemented"),
        ({"link_window": [2, 1, 1]}, "link_window must be at most 1"),
        ({"link_external": ["sums", "sums", "z"]}, "neither an input nor a state"),
        ({"initial_recurrent_state_ids": [2]}, "some of its 2 inputs"),
        ({"initial_recurrent_state_ids": [0]}, r'"x" has shape \(4, 2, 3\), but needs \(1, 2, size\)'),
        ({"alias_offset": [-6]}, "outside a history of 5 rows"),
        ({"alias_dst": ["z"]}, "must name its outputs"),
        ({"step": op("Add", "before other", "after")}, 'reads "other", which is neither linked'),
        ({"step": op("Add", "before row", "row")}, 'may only read "row"'),
        ({"step": op("Add", "before row", "z")}, 'no blob that is linked to the state "sums"'),
        ({"step": op("Concat", "before row", "after", axis=2)}, r'gives "after" the shape \(1, 2, 6\)'),
        ({"step": op("GaussianFill", "before", "after")}, "cannot draw random numbers"),
    ],
)
def test_a_faulty_recurrent_network(changes, message):
    with pytest.raises(bf.Error, match=message):
        result(running_sum(**changes), np.zeros((4, 2, 3)), np.zeros(3))
