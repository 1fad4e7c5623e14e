"""The tuned kernels of a training step against the plain ones."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.execute.lowering import KernelStep
from blobflow.training.gradients import add_gradients
from support.differences import run, with_loss
from support.emulated import EmulatedCublas, emulate
from support.native import use_threads
from support.nets import net, op


@pytest.fixture(params=["cpu", "emulated", pytest.param("real", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    if request.param == "emulated":
        emulate(monkeypatch, EmulatedCublas())
    return request.param


@pytest.fixture(autouse=True)
def tuned(monkeypatch, launches):
    """Has any amount of work tuned, and cut up. It gives the types that kernels have computed."""
    ran, compute = launches.computed, KernelStep._compute
    use_threads(monkeypatch, 3)
    monkeypatch.setattr(KernelStep, "_compute", lambda step, env: (ran.add(step.label.split()[1]), compute(step, env)))
    return ran


def case(type, *shapes, untuned="", wrt=None, **arguments):
    """`untuned` names where the plain kernel stays."""
    feeds = {f"x{i}": shape for i, shape in enumerate(shapes)}
    return pytest.param(op(type, " ".join(feeds), "y", **arguments), feeds, wrt or list(feeds), untuned, id=type)


X, LAST = (4, 19, 7, 9), (4, 7, 9, 19)
CASES = [
    case("Conv", (4, 1, 12, 12), (20, 1, 5, 5), (20,), kernel=5, wrt=["x1", "x2"]),
    case("Conv", X, (70, 19, 3, 3), (70,), kernel=3, stride=2, pads=[1, 0, 2, 1]),
    case("Conv", X, (8, 19, 2, 3), kernels=[2, 3], dilation=2, pad=1),
    case("Conv", X, (3, 19, 1, 1), (3,), kernel=1, stride=5, legacy_pad=2),
    case("Conv", (3, 5, 11), (6, 5, 3), (6,), kernel=3, pad=1),
    case("Conv", LAST, (33, 3, 3, 19), (33,), kernel=3, pad=1, order="NHWC", untuned="emulated"),
    case("Conv", (2, 6, 5, 5), (40, 3, 3, 3), (40,), kernel=3, group=2, wrt=["x1", "x2"], untuned="emulated"),
    case("Conv", (2, 6, 5, 5), (6, 1, 3, 3), kernel=3, group=6, untuned="emulated"),
    case("Conv", (18, 64, 28, 28), (64, 64, 3, 3), (64,), kernel=3, pad=1, untuned="emulated"),
    case("ConvTranspose", X, (19, 5, 3, 3), (5,), kernel=3, stride=2, pad=1, untuned="emulated"),
    *(
        each
        for type in ("MaxPool", "AveragePool")
        for each in (
            case(type, X, kernel=2, stride=2),
            case(type, X, kernel=3, stride=2, pad=1, legacy_pad=3),
            case(type, LAST, kernels=[2, 3], pads=[0, 2, 1, 1], order="NHWC"),
            case(type, (2, 40, 11), kernel=2, stride=3),
        )
    ),
    case("AveragePool", X, kernel=3, pad=1, count_include_pad=1),
    *(case("FC", (n, k), (m, k), (m,)) for n, k, m in [(1, 1, 1), (5, 530, 37), (40, 70, 33), (300, 17, 3)]),
    case("FC", (2, 3, 4, 5), (6, 4, 5), (6,), axis=2, wrt=["x1"]),
]


def with_gradients(made, shapes, wrt):
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feeds["dy"] = rng.standard_normal(bf.infer(net(made), feeds)["y"].shape, np.float32)
    whole = with_loss([made], {"y": "dy"})
    return whole, feeds, list(add_gradients(whole, "the_loss", wrt).values())


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize(("made", "shapes", "wrt", "untuned"), CASES)
def test_gradients(made, shapes, wrt, untuned, precision, where, tuned):
    whole, feeds, blobs = with_gradients(made, shapes, wrt)
    want = run(whole, {name: value.astype(np.float64) for name, value in feeds.items()}, names=blobs)
    tolerance = 3e-3 if (where, precision) == ("real", "tf32") else 1e-5  # of the largest element
    with bf.Workspace("cpu" if where == "cpu" else "gpu", precision=precision) as ws:
        for _ in range(4):  # plain, tuned, captured and replayed
            for name, value in feeds.items():
                ws.feed(name, value)
            for name, got in ws.run(whole, fetch=blobs).items():
                np.testing.assert_allclose(got, want[name], rtol=0, atol=tolerance * np.abs(want[name]).max())
    assert (f"{made.type}Gradient" in tuned) == (where not in untuned)


@pytest.mark.parametrize(("rows", "classes"), [(1, 1), (64, 10), (300, 1100)])
def test_softmax_with_loss(rows, classes, where, tuned):
    rng, source = np.random.default_rng(0), net(op("SoftmaxWithLoss", "x labels", "p loss", scale=2.0))
    names = ["p", "loss", *add_gradients(source, "loss", "x").values()]
    with bf.Workspace("cpu" if where == "cpu" else "gpu") as ws:
        for _ in range(4):
            x, labels = 5 * rng.standard_normal((rows, classes), np.float32), rng.integers(0, classes, rows, np.int32)
            ws.feed("x", x)
            ws.feed("labels", labels)
            got = ws.run(source, fetch=names)
            for name, want in run(source, {"x": x.astype(np.float64), "labels": labels}, names=names).items():
                np.testing.assert_allclose(got[name], want, rtol=1e-5, atol=1e-6, err_msg=name)
    assert tuned - {"LossGradient", "ConstantFill"} == {"SoftmaxWithLoss", "SoftmaxWithLossGradient"}


@pytest.mark.parametrize(("made", "shapes", "wrt", "untuned"), CASES)
def test_no_bit_depends_on_the_threads(made, shapes, wrt, untuned, monkeypatch):
    whole, feeds, blobs = with_gradients(made, shapes, wrt)
    shared = run(whole, feeds, names=blobs)
    use_threads(monkeypatch, 1)
    np.testing.assert_equal(run(whole, feeds, names=blobs), shared)


@pytest.mark.parametrize(
    "update",
    [
        op("MomentumSGDUpdate", "g m lr p", "step m p", momentum=0.9),
        op("MomentumSGDUpdate", "g m lr p", "step m p", momentum=0.9, nesterov=1),
        op("Adagrad", "p m g lr", "p m", decay=0.9, weight_decay=0.1),
        op("Adam", "p m v g lr iter", "p m v"),
    ],
    ids=["momentum", "nesterov", "adagrad", "adam"],
)
def test_a_fused_update_changes_no_bit(update, device, tuned):
    """A resumed run starts with the plain kernel, where the first run had gone on to the fused one."""
    rng, results = np.random.default_rng(0), []
    feeds = {name: rng.random((130, 131), np.float32) for name in "gmvp"} | {
        "lr": np.float32(0.1),
        "iter": np.array([3]),
    }
    for optimize in (True, False):
        with bf.Workspace(device, optimize=optimize) as ws:
            for name, value in feeds.items():
                ws.feed(name, value)
            results.append(ws.run(net(update), 4, fetch=update.output))
    np.testing.assert_equal(*results)
    assert update.type in tuned
