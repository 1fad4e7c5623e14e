"""CUDA graphs: what is replayed, what splits them, and that nothing a caller does makes one wrong."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from blobflow.importers import ImportedModel
from blobflow.model.model import Model
from blobflow.runtime.devices import get_device, hand_out
from blobflow.runtime.execute import replay
from support.conformance import DATA, PUBLIC, Recorded
from support.databases import pixels, reading, record, write
from support.nets import host, net, op

SIDE_STREAM = 7
LAYERS = [op("Mul", "x w", "a"), op("Tanh", "a", "b"), op("Softmax", "b", "c"), op("Tanh", "c", "y")]


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("simulated") if request.param == "simulated" else get_device("gpu:0")


class Log:
    def __init__(self):
        self.captured, self.replayed = [], []  # the operators' types, for each graph


@pytest.fixture
def log(monkeypatch):
    log, init, run = Log(), replay._Recording.__init__, replay._Recording.replay

    def types(owner):
        return [node.type for part in owner.parts for node in (part.call.node, *part.call.merged)]

    def capturing(recording, owner, *more):
        init(recording, owner, *more)
        log.captured.append(types(owner))

    def replaying(recording, env):
        run(recording, env)
        log.replayed.append(types(recording.owner()))

    monkeypatch.setattr(replay._Recording, "__init__", capturing)
    monkeypatch.setattr(replay._Recording, "replay", replaying)
    return log


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def expected(x, w):
    e = np.exp(np.tanh(x * w))
    return np.tanh(e / e.sum(axis=1, keepdims=True))


def assert_close(got, want):
    np.testing.assert_allclose(host(got), want, rtol=1e-5, atol=1e-6, strict=True)


def model_of(*ops, **params):
    return Model(ImportedModel(net(*ops), params, {"x": None}, ["y"], DATA), "gpu")


def test_a_model_is_one_graph_and_no_run_changes_an_earlier_result(gpu, log):
    w, xs = numbers(6), [numbers(4, 6, seed=i) for i in range(6)]
    model = model_of(*LAYERS, w=w)
    results = [model.run({"x": hand_out(gpu.upload(x), False)})["y"] for x in xs]
    assert log.captured == [["Mul", "Tanh", "Softmax", "Tanh"]] and len(log.replayed) == 5
    for x, y in zip(xs, results, strict=True):
        assert_close(y, expected(x, w))


def test_a_feed_in_place_of_a_parameter_counts_for_its_run_alone(gpu):
    w, other, x = numbers(6), numbers(6, seed=1), numbers(4, 6)
    model = model_of(*LAYERS, w=w)
    for turn in range(40):
        fed = {"w": hand_out(gpu.upload(other), False)} if turn % 7 == 6 else {}
        assert_close(model.run({"x": x, **fed})["y"], expected(x, other if fed else w))


@pytest.mark.parametrize("period", [1, 3, 10])
def test_weights_fed_again_and_batch_sizes_going_back_and_forth(gpu, log, period):
    with bf.Workspace("gpu") as ws:
        for turn in range(120):
            if turn % period == 0:
                ws.feed("w", w := numbers(6, seed=turn))
            ws.feed("x", x := numbers(2 + turn % 2, 6, seed=turn))
            assert_close(ws.run(net(*LAYERS), fetch=["y"])["y"], expected(x, w))
    assert len(log.captured) <= 8 and len(log.replayed) >= 80


def test_a_graph_keeps_no_old_weight_alive(gpu, log):
    with bf.Workspace("gpu") as ws:
        ws.feed("w", numbers(6))
        ws.feed("x", numbers(2, 6))
        ws.run(net(*LAYERS), 4)
        old = weakref.ref(ws.blobs["w"])
        ws.feed("w", numbers(6))
        gc.collect()
        assert log.replayed and old() is None


def test_state_goes_from_one_replay_to_the_next(gpu, log):
    with bf.Workspace("gpu") as ws:
        ws.feed("x", want := numbers(3, 5))
        ops = op("Transpose", "x", "t"), op("Tanh", "t", "u"), op("Add", "t u", "t"), op("Transpose", "t", "x")
        ws.run(net(*ops), 8)
        for _ in range(8):
            want = want + np.tanh(want)
        assert_close(ws.fetch("x"), want)
    assert len(log.replayed) == 6


def test_eight_threads_call_one_model(gpu, log):
    w = numbers(6)
    model = model_of(*LAYERS, w=w)

    def work(seed):
        xs = [numbers(2 + turn % 2, 6, seed=100 * seed + turn) for turn in range(20)]
        for x, y in [(x, model.run({"x": hand_out(gpu.upload(x), False)})["y"]) for x in xs]:
            assert_close(y, expected(x, w))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(log.replayed) > 100


@bf.register
class CountCalls(bf.Operator):
    """Claims to be pure, as a user's operator does by default."""

    inputs = (bf.Port("X"),)
    outputs = (bf.Port("Y", like="X"),)
    allocates = True

    def infer(self, x):
        return x

    def run(self, x):
        CALLS.append(None)
        return x + 0


CALLS = []
SPLITTERS = {
    "waits": [op("Gather", "b indices", "m")],
    "uploads": [op("Tanh", "b", "t"), op("SparseLengthsSum", "t indices lengths", "m")],
    "random": [op("GaussianFill", "b", "m")],
    "host only": [op("CopyGPUToCPU", "b", "m")],
    "a user's": [op("CountCalls", "b", "m")],
}


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_a_step_that_needs_the_host_splits_the_graph(gpu, log, splitter):
    middle = SPLITTERS[splitter]
    source = net(op("Tanh", "x", "a"), op("Exp", "a", "b"), *middle, op("Tanh", "m", "n"), op("Exp", "n", "y"))
    CALLS.clear()
    with bf.Workspace("gpu", without=["elementwise"]) as ws, bf.Workspace(optimize=False) as plain:
        for turn in range(6):
            rng = np.random.default_rng(turn)
            feeds = {"x": numbers(99, 3, seed=turn), "indices": rng.integers(99, size=70)}
            for name, value in (feeds | {"lengths": np.int32([turn, 70 - turn])}).items():
                ws.feed(name, value)
                plain.feed(name, value)
            got, want = (each.run(source, fetch=["y"])["y"] for each in (ws, plain))
            np.testing.assert_allclose(got, want, atol=1e-5)
    assert [types[:2] for types in log.captured] == [["Tanh", "Exp"]] * 2 and len(log.replayed) == 8
    assert not any(middle[-1].type in types for types in log.captured)
    assert len(CALLS) == (12 if splitter == "a user's" else 0)


def test_a_bad_value_is_still_an_error_between_graphs(gpu, log):
    source = net(op("Tanh", "x", "a"), op("Exp", "a", "b"), op("Gather", "b indices", "y"))
    with bf.Workspace("gpu", without=["elementwise"]) as ws:
        ws.feed("x", numbers(9, 3))
        ws.feed("indices", np.zeros(70, int))
        ws.run(source, 4)
        ws.feed("indices", np.full(70, 9))
        with pytest.raises(bf.Error, match="op 2 .*index 9"):
            ws.run(source)
    assert len(log.replayed) == 3


def test_shapes_on_the_host_do_not_split_a_graph(gpu, log):
    ops = [op("Tanh", "x", "a"), op("Concat", "a a", "b sizes"), op("Reshape", "b shape", "c old"), op("Exp", "c", "y")]
    with bf.Workspace("gpu") as ws:
        for shape in [(3, 4)] * 4 + [(6, 2)] * 4:
            ws.feed("shape", np.array(shape))
            ws.feed("x", x := numbers(2, 3, seed=len(log.replayed)))
            ws.run(net(*ops))
            assert_close(ws.fetch("y"), np.exp(np.tanh(np.hstack([x, x]))).reshape(shape))
            assert (ws.fetch("sizes").tolist(), ws.fetch("old").tolist()) == ([3, 3], [2, 6])
    assert log.captured == [["Tanh", "Concat", "Reshape", "Exp"]] * 2


def test_results_that_take_longer_to_copy_than_to_launch_are_not_captured(gpu, log, monkeypatch):
    monkeypatch.setattr(replay, "_BYTES_PER_KERNEL", 100)
    with bf.Workspace("gpu") as ws:
        ws.feed("w", numbers(6))
        ws.feed("x", numbers(8, 6))
        ws.run(net(*LAYERS), 4)
        assert not log.captured
        ws.run(net(*LAYERS), 4, fetch=["y"])
        assert len(log.captured) == 1


def live_graphs(gpu):
    return [recording for recording in replay._recordings if recording.gpu is gpu]


def test_a_thousand_shapes_capture_little_and_graphs_stay_within_their_budget(gpu, log, monkeypatch):
    monkeypatch.setattr(gpu, "memory_bytes", 4 * (budget := 1 << 20))
    w = numbers(6)
    model = model_of(*LAYERS, w=w)
    for rows in [*np.repeat(range(1500, 1512), 8), *range(1, 1001), *list(range(1500, 1512)) * 10]:
        x = numbers(rows, 6)
        assert_close(model.run({"x": x})["y"], expected(x, w))
        assert sum(recording.nbytes for recording in live_graphs(gpu)) <= budget
    assert 12 <= len(log.captured) <= 60


def test_dropping_a_model_frees_its_graphs(gpu, log):
    model = model_of(*LAYERS, w=numbers(6))
    gc.collect()
    before = len(live_graphs(gpu))
    for _ in range(3):
        model.run({"x": numbers(2, 6)})
    assert len(live_graphs(gpu)) == before + 1
    del model
    gc.collect()
    assert len(live_graphs(gpu)) == before


def test_a_failed_capture_costs_only_its_own_run(gpu, log, monkeypatch):
    w, x = numbers(6), numbers(2, 6)
    model = model_of(*LAYERS, w=w)
    model.run({"x": x})
    with monkeypatch.context() as patch:
        patch.setattr(replay._Buffer, "copy", lambda _: np.empty(1 << 60, np.uint8))
        assert_close(model.run({"x": x})["y"], expected(x, w))
    for _ in range(4):
        assert_close(model.run({"x": x})["y"], expected(x, w))
    assert len(log.replayed) == 2


def test_other_threads_copy_and_compute_during_a_capture(gpu):
    x, made = gpu.upload(numbers(1000)), {}

    def elsewhere():
        pinned = gpu.pinned(3 << 20)
        pinned[:] = 5
        with gpu.copying():
            copied = gpu.start_upload(pinned)
            gpu.finish(gpu.record(gpu.copy_stream))
        with gpu.computing():
            made["copied"], made["exp"] = gpu.download(copied), gpu.download(np.exp(x))

    def work():
        made["tanh"] = np.tanh(x)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    with gpu.computing():
        gpu.capture(work).launch()
    assert (made["copied"] == 5).all()
    assert_close(made["exp"], np.exp(numbers(1000)))
    assert_close(gpu.download(made["tanh"]), np.tanh(numbers(1000)))


@pytest.mark.parametrize("work", ["item", "asarray", "upload", "download", "synchronize"])
def test_a_transfer_or_a_wait_is_never_captured(gpu, work):
    x = gpu.upload(np.ones(1, np.float32))
    works = {
        "item": x.item,
        "asarray": lambda: gpu.xp.asarray(np.ones(9)),
        "upload": lambda: gpu.upload(np.ones(9)),
        "download": lambda: gpu.download(x),
        "synchronize": gpu.synchronize,
    }
    with pytest.raises(Exception):  # noqa: B017 - CuPy and CUDA have errors of their own for it
        gpu.capture(works[work])
    made = []
    with gpu.computing():
        gpu.capture(lambda: made.append(x + x)).launch()
    assert gpu.download(made[0]).tolist() == [2]


def test_a_readers_batches_go_through_a_graph(gpu, log, tmp_path):
    shape = (270_000,)
    path = write(tmp_path / "db", [record(i, shape) for i in range(30)])
    ops = (
        op("Cast", "x", "f", to="float"),
        op("Tanh", "f", "s"),
        op("Transpose", "s", "t", axes=[0, 1]),
        op("Exp", "t", "y"),
    )
    batches = list(bf.stream(reading(path, *ops, outputs="y", batch_size=1, prefetch=2, threads=2), "gpu"))
    assert len(log.replayed) >= 27
    for i, batch in enumerate(batches):
        assert_close(batch["y"][:1], np.exp(np.tanh(pixels(i, shape).astype(np.float32)))[None])


@pytest.mark.parametrize("late", ["the caller's stream", "ours"])
def test_a_feed_is_read_in_the_order_of_the_callers_stream(simulated, late):
    w, xs = numbers(6), [numbers(4, 6, seed=i) for i in range(5)]
    model, results = model_of(*LAYERS, w=w), []
    with simulated.using(SIDE_STREAM):
        feed = simulated.empty((4, 6), np.float32)
        for x in xs:
            simulated.enqueue(SIDE_STREAM, lambda x=x: np.copyto(feed.memory, x))
            results.append(model.run({"x": feed})["y"])
            simulated.drain(SIDE_STREAM if late == "ours" else simulated.compute_stream)
        for x, y in zip(xs, results, strict=True):
            assert_close(y, expected(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["the caller's stream", "ours"])
@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_feed_may_be_overwritten_at_once_on_the_callers_stream(library, side, slow):
    torch = pytest.importorskip("torch")
    gpu, w, xs = get_device("gpu:0"), numbers(6), [numbers(4, 6, seed=i) for i in range(8)]
    model, results = model_of(*LAYERS, w=w), []
    sources, feed = [torch.from_numpy(x).cuda() for x in xs], torch.zeros(4, 6, device="cuda")
    fed = feed if library == "torch" else gpu.xp.from_dlpack(feed)
    theirs = torch.cuda.Stream() if side else torch.cuda.default_stream()
    cupys = gpu.xp.cuda.Stream.from_external(theirs) if side and library == "cupy" else gpu.xp.cuda.Stream.null
    torch.cuda.synchronize()
    with torch.cuda.stream(theirs), cupys:
        for source in sources:
            with torch.cuda.stream(torch.cuda.ExternalStream(gpu.compute_stream) if slow == "ours" else theirs):
                torch.cuda._sleep(20_000_000)
            feed.copy_(source)
            results.append(model.run({"x": fed})["y"])
            feed.fill_(np.nan)
    torch.cuda.synchronize()
    for x, y in zip(xs, results, strict=True):
        assert_close(y, expected(x, w))


CASES = [path for folder in (DATA / "ops", DATA / "nets", PUBLIC / "cases") for path in sorted(folder.glob("*.npz"))]


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_conformance_when_replayed(gpu, path, monkeypatch):
    if not gpu.runs_cuda and path.parent.name != "ops" and path.stem not in ("lenet", "dlrm", "onnx_import_cnn"):
        pytest.skip("too slow in simulation")
    monkeypatch.setattr(replay, "LEAST_KERNELS", 0)
    case = Recorded.load(path)
    with bf.Workspace("gpu") as ws:
        for _ in range(4):  # plain, tuned, captured and replayed
            ws.blobs.clear()
            ws._shared.run_counts.clear()
            case.prepare(ws)
            case.assert_matches(ws.run(case.net, case.meta.get("iterations", 1), fetch=case.outputs))
