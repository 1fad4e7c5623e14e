import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

COPIES = ("Copy", "Alias", "StopGradient", "CopyCPUToGPU", "CopyFromCPUInput", "CopyGPUToCPU", "EnsureCPUOutput")
WORDS = np.array([b"a", b"b\0"], object)

CASES = {
    **{type: Case(op(type, "x", "y"), [(2, 3)], lambda x: x) for type in COPIES},
    "strings": Case(op("Copy", "x", "y"), [WORDS], lambda x: x),
    "CopyOnDeviceLike": Case(op("CopyOnDeviceLike", "x like", "y"), [(2, 3), np.int32([1])], lambda x, like: x),
    "CopyOnDeviceLike strings": Case(op("CopyOnDeviceLike", "x like", "y"), [WORDS, (1,)], lambda x, like: x),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_copies(case, device):
    check(case, device)


@pytest.mark.parametrize("type", ["Copy", "Alias"])
def test_a_later_write_does_not_reach_the_copy(type, device):
    with bf.Workspace(device) as ws:
        ws.feed("x", np.float32([1, 2]))
        ws.run(net(op(type, "x", "y"), op("Negative", "x", "x")))
        assert ws.fetch("y").tolist() == [1, 2]


def test_a_copy_goes_to_the_device_of_like(simulated):
    copies = net(
        op("CopyCPUToGPU", "host", "there"),
        op("CopyOnDeviceLike", "host there", "up"),
        op("CopyOnDeviceLike", "there host", "down"),
    )
    x = np.float32([1, 2])
    specs = bf.infer(copies, {"host": x})
    assert (specs["up"].device, specs["down"].device) == ("gpu:0", "cpu")
    with bf.Workspace() as ws:
        ws.feed("host", x)
        ws.run(copies)
        assert simulated.owns(ws.blobs["up"]) and isinstance(ws.blobs["down"], np.ndarray)
        assert ws.fetch("up").tolist() == ws.fetch("down").tolist() == [1, 2]
