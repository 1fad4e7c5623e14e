"""The program against the interpreter."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.runtime.compile.rewrites import REWRITES, elementwise
from blobflow.runtime.op.tuning import Kernel, MemoryFormat
from support.nets import net, op

CHANNELS = 8
NAMES = st.sampled_from("abcd")


@bf.register
class Mix(bf.Operator):
    """A 1x1 convolution, whose tuned kernel takes every epilogue in channels-last order."""

    inputs = (bf.Port("X"), bf.Port("W"))
    outputs = (bf.Port("Y", like="X"),)
    allocates = True

    def infer(self, x, w):
        return x

    def run(self, x, w):
        return self.xp.einsum("oc,nchw->nohw", w, x)

    def channel_of(self, y):
        return 1

    def tuned(self, request):
        return MixKernel(request.epilogue)


class MixKernel(Kernel):
    takes = gives = MemoryFormat(channels_last=True)
    weights = (1,)
    prepared, epilogues = [], []

    def __init__(self, epilogue):
        self.epilogue = epilogue
        self.epilogues.append(epilogue)

    def prepare(self, weights, scale, shift):
        self.prepared.append(weights)
        return (weights[0].T.copy(),) if scale is None else (weights[0].T * scale, shift)

    def run(self, inputs, prepared, residual, outputs):
        outputs[0].fill(np.nan)  # it would show if this were where an input is
        y = inputs[0] @ prepared[0]
        for term in (*prepared[1:], *([] if residual is None else [residual])):
            y = y + term
        for clamp, bound in ((np.maximum, self.epilogue.low), (np.minimum, self.epilogue.high)):
            y = y if bound is None else clamp(y, bound)
        outputs[0][...] = y


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("tests/runtime/native has the CPU's fusion")
    return device


def weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {
        "w": (CHANNELS, CHANNELS),
        "k3": (CHANNELS, CHANNELS, 3, 3),
        "dw": (CHANNELS, 1, 3, 3),
        "bias": (CHANNELS,),
    }
    made = {name: rng.standard_normal(shape).astype(np.float32) / 4 for name, shape in shapes.items()}
    return made | {"var": rng.uniform(0.5, 2, CHANNELS).astype(np.float32)}


def images(batch, seed=1, size=9):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((batch, CHANNELS, size, size)).astype(np.float32) for name in "abcd"}


@st.composite
def operators(draw):
    """Each keeps the shape, so any may follow any. Blobs are few, so they are overwritten, shared and used in place."""
    x, other, y = draw(NAMES), draw(NAMES), draw(NAMES)
    return draw(
        st.sampled_from(
            [
                [op("Mix", f"{x} w", y)],
                [op("Transpose", "w", "turned"), op("Mix", f"{x} turned", y), op("Relu", y, y)],
                [op("Conv", f"{x} k3 bias", y, kernel=3, pad=1)],
                [op("Conv", f"{x} dw", y, kernel=3, pad=1, group=CHANNELS)],
                [op("SpatialBN", f"{x} var bias bias var", y, is_test=1)],
                [op("Relu", x, y)],
                [op("Clip", x, y, min=-1.0, max=2.0)],
                [op("Scale", x, y, scale=0.5)],
                [op("Tanh", x, y)],
                [op("Add", f"{x} {other}", y)],
                [op("Sum", f"{x} {other} {x}", y)],
                [op("Sub", f"{x} {other}", y)],
                [op("Div", f"{x} var", y, broadcast=1, axis=1)],
                [op("Copy", x, y)],
                [op("Flatten", x, "flat"), op("Relu", other, other), op("ResizeLike", f"flat {other}", y)],
                [op("Transpose", x, y, axes=[0, 1, 3, 2])],
                [op("MaxPool", x, y, kernel=3, pad=1)],
                [op("AveragePool", x, "mean", global_pooling=1), op("Sub", f"{other} mean", y)],
                [op("Concat", f"{x} {other}", "both sizes"), op("Split", "both", f"{y} rest")],
            ]
        )
    )


def workspace(device="cpu", **options):
    ws = bf.Workspace(device, **options)
    for name, value in weights().items():
        ws.feed(name, value)
    return ws


def results(ws, source, feeds, fetch):
    for name, value in feeds.items():
        ws.feed(name, value)
    ws.run(source, fetch=fetch)
    return {name: ws.fetch(name) for name in fetch or "abcd"}


def assert_close(got, want):
    for name in want:
        np.testing.assert_allclose(
            got[name], want[name], rtol=1e-4, atol=1e-5 * max(1, abs(want[name]).max()), strict=True
        )


@settings(max_examples=40)
@given(
    parts=st.lists(operators(), min_size=1, max_size=9),
    keep_all=st.booleans(),
    without=st.sets(st.sampled_from(REWRITES), max_size=1),
)
def test_random_nets_agree_with_the_interpreter(device, parts, keep_all, without):
    # What the net reads before it writes is state, which is kept. With these first, the rest can be optimised away.
    source = net(
        *(op("Copy", f"in_{name}", name) for name in "abcd"), *(operator for part in parts for operator in part)
    )
    fetch = None if keep_all else [source.op[-1].output[0]]
    with workspace(device, without=without) as compiled, workspace(optimize=False) as plain:
        held = []
        for turn, batch in enumerate([2, 2, 2, 3, 2, 2]):
            feeds = {f"in_{name}": x for name, x in images(batch, turn).items()} | (weights(9) if turn == 4 else {})
            want = results(plain, source, feeds, fetch)
            assert_close(results(compiled, source, feeds, fetch), want)
            held.append(({name: compiled.blobs[name] for name in want}, want))
        for blobs, want in held:  # no later run has changed them
            compiled.blobs.update(blobs)
            assert_close({name: compiled.fetch(name) for name in want}, want)


BLOCK = net(
    op("Mix", "a w", "y"),
    op("SpatialBN", "y var bias bias var", "y", is_test=1),
    op("Mul", "y var", "y", broadcast=1, axis=1),
    op("Sum", "y b", "y"),
    op("Relu", "y", "y"),
)


def test_a_residual_block_is_one_kernel_whose_weights_are_prepared_once(gpu):
    MixKernel.prepared.clear()
    with workspace(gpu) as ws, workspace(optimize=False) as plain:
        for batch in (1, 1, 1, 4, 1):
            assert_close(results(ws, BLOCK, images(batch), ["y"]), results(plain, BLOCK, images(batch), ["y"]))
        epilogue = MixKernel.epilogues[-1]
        assert (epilogue.affine, epilogue.residual, epilogue.low, len(MixKernel.prepared)) == (True, True, 0, 1)
        assert_close(results(ws, BLOCK, weights(5), ["y"]), results(plain, BLOCK, weights(5), ["y"]))
        assert len(MixKernel.prepared) == 2


@pytest.mark.parametrize("batch", [1, 2])
def test_adding_a_tensor_without_a_batch_dimension(device, batch):
    source = net(op("Mix", "a w", "y"), op("Add", "y positions", "y"))
    feeds = images(batch) | {"positions": images(1, 5)["a"][0]}
    with workspace(device) as ws, workspace(optimize=False) as plain:
        assert_close(results(ws, source, feeds, ["y"]), results(plain, source, feeds, ["y"]))


def test_fusing_an_elementwise_chain_changes_no_bit_and_waits_for_a_second_run(gpu, monkeypatch):
    made, init = [], elementwise.FusedElementwise.__init__
    monkeypatch.setattr(elementwise.FusedElementwise, "__init__", lambda *given: (made.append(1), init(*given))[1])
    source = net(*BLOCK.op[1:], op("Scale", "y", "z", scale=0.3), op("GT", "z c", "mask"))
    feeds = images(4, size=32) | {"y": images(4, 7, 32)["a"]}
    with workspace(gpu) as ws:
        first = results(ws, source, feeds, ["z", "mask"])
        assert not made
        for _ in range(3):
            later = results(ws, source, feeds, ["z", "mask"])
            assert made == [1] and all(np.array_equal(first[name], later[name]) for name in first)


def test_threads_do_not_share_buffers(device):
    source = net(*[op("Mix", "a w", "y")], *[op("Mix", "y w", "y"), op("Tanh", "y", "y")] * 4)
    with workspace(device) as ws, workspace(optimize=False) as plain:
        executor, wanted = ws.executor(source, ["y"]), [results(plain, source, images(2, i), ["y"]) for i in range(8)]

        def work(i):
            for _ in range(10):
                blobs = ws.blobs | images(2, i)
                executor.run(ws.context(blobs))
                assert_close({"y": bf.runtime.memory.blobs.host_copy(blobs["y"])}, wanted[i])

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))


def test_a_run_that_starts_while_another_folds_the_constants(monkeypatch):
    source = net(op("ConstantFill", "", "two", shape=[1], value=2.0), op("Mul", "var two", "y"))
    with workspace() as ws:
        executor = ws.executor(source)

        def overtaken(executor, env, context):
            monkeypatch.undo()
            ws.run(source)
            executor._execute(env, context)

        monkeypatch.setattr(executor, "_execute_quietly", overtaken)
        np.testing.assert_array_equal(executor.results(executor.run(ws.context()), {}, ["y"])[0], weights()["var"] * 2)


def test_unknown_settings():
    with pytest.raises(bf.NetError, match="precision must be one of float32, tf32, fp16"):
        bf.Workspace(precision="int8")
    with pytest.raises(bf.NetError, match='no rewrite "fuse"'):
        bf.Workspace(without=["fuse"])


def test_only_the_operators_that_a_new_length_reaches_are_resolved_again(monkeypatch):
    resolved, infer = [], Mix.infer
    monkeypatch.setattr(Mix, "infer", lambda self, x, w: resolved.append(self.site.outputs) or infer(self, x, w))
    both = net(op("Mix", "x w", "y"), op("Mix", "fixed w", "z"))
    with bf.Workspace() as ws:
        ws.feed("w", np.eye(2, dtype=np.float32))
        ws.feed("fixed", np.ones((1, 2, 1, 1), np.float32))
        for length in (1, 2, 3):
            ws.feed("x", np.ones((length, 2, 1, 1), np.float32))
            assert ws.run(both, fetch=["y", "z"])["y"].shape == (length, 2, 1, 1)
    assert (resolved.count(("y",)), resolved.count(("z",))) == (3, 1)


def test_a_large_output_is_reused_only_once_nothing_refers_to_it():
    relu, held, addresses = net(op("Relu", "x", "y")), {}, set()
    with bf.Workspace() as ws:
        for i in range(12):
            ws.feed("x", np.full(1 << 17, i, np.float32))
            ws.run(relu)
            addresses.add(ws.blobs["y"].ctypes.data)
            held |= {i: ws.blobs["y"][1:]} if i % 4 == 0 else {}
    assert all((view == i).all() for i, view in held.items()) and len(addresses) <= 6


@pytest.mark.parametrize("enabled", [True, False])
def test_compiling_a_large_net_leaves_the_collector_as_it_was(enabled):
    try:
        gc.enable() if enabled else gc.disable()
        with bf.Workspace() as ws, pytest.raises(bf.NetError):
            ws.run(net(*[op("Relu", "missing", "y")] * 1000))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
