import _thread
import threading

import numpy as np
import pytest

import blobflow as bf
from support.databases import write
from support.interrupts import once_blocked
from support.nets import net, op

QUEUE = net(
    op("CreateBlobsQueue", "", "q"),
    op("ConstantFill", "", "zero", value=0),
    op("CreateCounter", "", "count"),
    name="init",
)
WAIT = net(op("DequeueBlobs", "q", "got"), name="wait")
FAIL = net(op("Div", "zero zero", "never"), name="fail")
COUNT = net(op("CountUp", "count", "seen"), name="count")


def plan(*steps, nets=(QUEUE, WAIT, FAIL, COUNT)):
    return bf.PlanDef(name="p", network=nets, execution_step=[{"network": ["init"]}, *steps])


def together(*names, **more):
    return {"concurrent_substeps": True, "substep": [{"network": [name]} for name in names], **more}


@pytest.mark.parametrize(
    "step",
    [
        together("wait", "fail"),
        {
            "concurrent_substeps": True,
            "substep": [{"network": ["count"], "num_iter": 10**12}, together("wait", "fail")],
        },
        {"substep": [{"network": ["wait"]}, {"network": ["fail"], "run_every_ms": 1}]},
    ],
    ids=["waiting sibling", "busy cousin", "reporter"],
)
def test_a_failure_cancels_the_rest_and_is_raised(step):
    before = set(threading.enumerate())
    with bf.Workspace() as ws, pytest.raises(bf.DataError, match=r'net "fail", op 0 \(Div\): integer division by zero'):
        ws.run(plan(step))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "consumer", [op("DequeueBlobs", "q", "got"), op("SafeDequeueBlobs", "q", "got ended", num_records=9)]
)
@pytest.mark.parametrize("entries", [0, 2])
def test_a_producer_that_forgets_to_close_does_not_hang_its_consumer(consumer, entries):
    nets = QUEUE, net(op("EnqueueBlobs", "q zero", "zero"), name="put"), net(consumer, name="take")
    step = {
        "concurrent_substeps": True,
        "substep": [{"network": ["put"], "num_iter": entries}, {"network": ["take"], "num_iter": 3}],
    }
    with bf.Workspace() as ws, pytest.raises(bf.NetError, match="(?s)would wait for ever.*CloseBlobsQueue"):
        ws.run(plan(step, nets=nets))


def test_a_plan_waits_for_a_producer_in_python():
    with bf.Workspace() as ws:
        ws.run(QUEUE)
        threading.Timer(0.8, ws.queue("q").put, [b"late"]).start()
        ws.run(bf.PlanDef(network=[WAIT, COUNT], execution_step=[together("wait", "count")]))
        assert ws.fetch("got") == b"late"


def test_ctrl_c_ends_a_plan():
    with bf.Workspace() as ws, pytest.raises(KeyboardInterrupt), once_blocked(_thread.interrupt_main):
        ws.run(plan(together("wait", "wait")))


def test_concurrent_instances_lose_no_count(device):
    init = net(
        op("CreateMutex", "", "lock"),
        op("ConstantFill", "", "i", shape=[1], value=0),
        op("CreateCounter", "", "count"),
        name="init",
    )
    tick = net(op("AtomicIter", "lock i", "i"), *COUNT.op, op("AtomicIter", "lock i", "i"), name="tick")
    with bf.Workspace(device) as ws:
        ws.run(
            plan(
                {"substep": [{"network": ["tick"], "num_iter": 500}], "num_concurrent_instances": 4}, nets=(init, tick)
            )
        )
        ws.run(net(op("RetrieveCount", "count", "n")))
        assert ws.fetch("i").tolist() == [4000] and ws.fetch("n") == 2000


def test_a_child_workspace_shares_old_blobs_and_keeps_new_ones():
    inner = net(op("ConstantFill", "", "five", value=5), op("Add", "zero five", "zero"), name="inner")
    with bf.Workspace() as ws:
        ws.run(plan({"network": ["inner"], "create_workspace": True, "num_iter": 2}, nets=(QUEUE, inner)))
        assert ws.fetch("zero") == 10 and "five" not in ws


def test_fetch_keeps_what_the_plans_nets_tell_each_other():
    double = net(op("Add", "seen seen", "twice"), name="double")
    with bf.Workspace() as ws:
        assert ws.run(
            plan({"network": ["count", "double"], "num_iter": 3}, nets=(QUEUE, COUNT, double)), fetch=["twice"]
        ) == {"twice": 4}


@pytest.mark.parametrize(
    "step, cause",
    [
        ({"network": ["cuont"]}, 'no net named "cuont"\n.*did you mean "count"'),
        ({"network": ["count"], "substep": [{}]}, "never both"),
        ({"network": ["count"], "num_iter": 2, "should_stop_blob": "seen"}, "cannot be used together"),
        ({"network": ["count"], "only_once": False}, "only_once needs should_stop_blob"),
        ({"network": ["count"], "report_net": "count"}, "needs a report_interval"),
        ({"network": ["count"], "should_stop_blob": "seem"}, 'no net writes its should_stop_blob "seem"'),
        ({"network": ["count"], "should_stop_blob": "seen"}, "must be one bool, but is int64"),
    ],
)
def test_mistakes(step, cause):
    with bf.Workspace() as ws, pytest.raises(bf.NetError, match=cause):
        ws.run(plan(step))


def test_if_runs_one_branch_and_inference_covers_both(device):
    branches = {
        "then_net": net(op("Relu", "x", "y"), op("Relu", "x", "only")),
        "else_net": net(op("Scale", "x", "y", scale=2.0)),
    }
    step = net(op("If", "flag", "", **branches), op("Softmax", "y", "z"))
    assert bf.infer(step, {"flag": np.array(True), "x": bf.Spec(("N", 2), np.float32)})["z"].shape == ("N", 2)
    with bf.Workspace(device) as ws:
        ws.feed("x", np.array([[-1, 1]], np.float32))
        ws.feed("flag", False)
        ws.run(step)
        assert ws.fetch("y").tolist() == [[-2, 2]] and "only" not in ws
        ws.feed("flag", [True, False])
        with pytest.raises(bf.DTypeError, match="the condition must be one bool"):
            ws.run(step)


def test_a_loop_may_change_shapes_and_read(tmp_path, device):
    body = net(op("TensorProtosDBInput", "db", "x label", batch_size=2), op("Concat", "all label", "all sizes", axis=0))
    loop = op(
        "While", "more", "", loop_net=body, cond_net=net(op("CountDown", "left", "done"), op("Not", "done", "more"))
    )
    step = net(
        op("CreateDB", "", "db", db=write(tmp_path / "db", 20)), op("CreateCounter", "", "left", init_count=2), loop
    )
    feeds = {"all": np.zeros(0, np.int32), "more": np.array(True)}
    assert bf.infer(step, feeds)["all"].shape == (None,)
    with bf.Workspace(device) as ws:
        for name, value in feeds.items():
            ws.feed(name, value)
        ws.run(step, 2)
        assert ws.fetch("all").tolist() == list(range(8))


def test_a_mistake_in_a_nested_net_has_its_own_line():
    text = (
        b'op { type: "If" input: "flag" arg { name: "then_net" n {\n op { type: "Rleu" } } } } external_input: "flag"'
    )
    with pytest.raises(bf.NetError, match=r"(?s)line 2: .*Rleu.*inside <bytes>, line 1: .*\(If\)"):
        bf.infer(text)
