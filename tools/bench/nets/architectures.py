"""Well-known nets at full size, with weights from a seed, written as Caffe2's pairs of files.

Each takes `data`, of shape (N, 3, 224, 224) or for the encoder (N, length, width), and gives `logits` and their
softmax, `prob`.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import encode_argument

INPUT, OUTPUTS, SAMPLE = "data", ("logits", "prob"), (3, 224, 224)

Stages: TypeAlias = Sequence[tuple[int, int, int]]  # each stage's width, count of blocks and stride
RESNET50_STAGES: Stages = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
MOBILENET_STAGES: Stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
HEAD_WIDTH = 64  # of the encoder's attention


def operator(kind: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> bf.OpDef:
    encoded = [encode_argument(name, value) for name, value in arguments.items()]
    return bf.OpDef(type=kind, input=inputs, output=outputs, arg=encoded)


def write_pair(folder: Path, predict: bf.NetDef, weights: Mapping[str, Array]) -> Path:
    """Writes a predict net, and an init net of its float32 weights, into `folder`."""
    init = bf.NetDef(name=f"{predict.name}_init")
    for name, value in weights.items():
        init.op.append(operator("GivenTensorFill", [], [name], shape=value.shape))
        init.op[-1].arg.add(name="values", floats=value.ravel().tolist())
    folder.mkdir(parents=True, exist_ok=True)
    bf.save_net(init, folder / "init_net.pb")
    bf.save_net(predict, folder / "predict_net.pb")
    return folder


class _Layers:
    def __init__(self, name: str) -> None:
        self._rng = np.random.default_rng(0)
        self._weights: dict[str, Array] = {}
        self._predict = bf.NetDef(name=name, external_input=[INPUT])
        self._channels = {INPUT: SAMPLE[0]}

    def add(self, kind: str, inputs: Sequence[str], channels: int = 0, output: str = "", **arguments: Any) -> str:
        output = output or f"{kind.lower()}_{len(self._predict.op)}"
        outputs = [output, f"{output}_sizes"] if kind in ("Concat", "Reshape") else [output]
        self._predict.op.append(operator(kind, inputs, outputs, **arguments))
        self._channels[output] = channels or self._channels[inputs[0]]
        return output

    def weight(self, shape: Sequence[int], mean: float, std: float) -> str:
        name = f"w{len(self._weights)}"
        self._weights[name] = self._rng.standard_normal(shape, np.float32) * std + mean
        self._predict.external_input.append(name)
        return name

    def conv(
        self, x: str, channels: int, kernel: int, stride: int = 1, pad: int = 0, bias: bool = True, group: int = 1
    ) -> str:
        shape = (channels, self._channels[x] // group, kernel, kernel)
        inputs = [x, self.weight(shape, 0, math.sqrt(2 / math.prod(shape[1:])))]
        inputs += [self.weight([channels], 0, 0.1)] if bias else []
        groups: dict[str, Any] = {"group": group} if group > 1 else {}
        return self.add("Conv", inputs, channels, kernel=kernel, stride=stride, pad=pad, **groups)

    def normalised_conv(
        self, x: str, channels: int, kernel: int, stride: int = 1, gain: float = 1, group: int = 1
    ) -> str:
        y = self.conv(x, channels, kernel, stride, kernel // 2, bias=False, group=group)
        parameters = [self.weight([channels], mean, 0.05) for mean in (gain, 0, 0, 1)]
        return self.add("SpatialBN", [y, *parameters], is_test=1)

    def linear(self, x: str, inputs: int, outputs: int, output: str = "") -> str:
        """A linear layer as Paddle spells it."""
        y = self.add("BatchMatMul", [x, self.weight((inputs, outputs), 0, inputs**-0.5)], broadcast=1)
        return self.add("Add", [y, self.weight([outputs], 0, 0.1)], output=output)

    def relu(self, x: str) -> str:
        return self.add("Relu", [x], output=x)

    def write(self, folder: Path) -> Path:
        self.add("Softmax", OUTPUTS[:1], output=OUTPUTS[1])
        self._predict.external_output.extend(OUTPUTS)
        return write_pair(folder, self._predict, self._weights)


def images(batch: int, side: int = SAMPLE[-1]) -> Array:
    return np.random.default_rng(1).standard_normal((batch, SAMPLE[0], side, side), np.float32)


def resnet50(folder: Path, stages: Stages = RESNET50_STAGES) -> Path:
    """Writes ResNet-50, with the strides in the 3x3 convolutions as torchvision has them."""
    net = _Layers("resnet50")
    x = net.add("MaxPool", [net.relu(net.normalised_conv(INPUT, 64, 7, 2))], kernel=3, stride=2, pad=1)
    for width, blocks, stride in stages:
        for block in range(blocks):
            y = net.relu(net.normalised_conv(x, width, 1))
            y = net.relu(net.normalised_conv(y, width, 3, 1 if block else stride))
            y = net.normalised_conv(y, 4 * width, 1, gain=0.25)  # so that the sums stay near 1
            x = net.relu(net.add("Sum", [y, x if block else net.normalised_conv(x, 4 * width, 1, stride, 0.7)]))
    x = net.add("AveragePool", [x], global_pooling=1)
    net.add("FC", [x, net.weight((1000, 4 * width), 0, 0.01), net.weight([1000], 0, 0.1)], 1000, OUTPUTS[0])
    return net.write(Path(folder))


def squeezenet(folder: Path) -> Path:
    """Writes SqueezeNet 1.1."""
    net = _Layers("squeezenet")
    x = net.relu(net.conv(INPUT, 64, 3, 2))
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = net.add("MaxPool", [x], kernel=3, stride=2)
        for width in widths:
            squeezed = net.relu(net.conv(x, width, 1))
            parts = [net.relu(net.conv(squeezed, 4 * width, kernel, pad=kernel // 2)) for kernel in (1, 3)]
            x = net.add("Concat", parts, 8 * width)
    x = net.add("AveragePool", [net.relu(net.conv(x, 1000, 1))], global_pooling=1)
    net.add("Flatten", [x], output=OUTPUTS[0])
    return net.write(Path(folder))


def mobilenet(folder: Path, stages: Stages = MOBILENET_STAGES) -> Path:
    """Writes MobileNetV2."""
    net = _Layers("mobilenet")

    def activated(x: str, channels: int, kernel: int, stride: int = 1, group: int = 1) -> str:
        return net.add("Clip", [net.normalised_conv(x, channels, kernel, stride, group=group)], min=0.0, max=6.0)

    x, channels = activated(INPUT, 32, 3, 2), 32
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            hidden = 6 * channels if stage else channels
            y = activated(activated(x, hidden, 1) if stage else x, hidden, 3, 1 if block else stride, hidden)
            y = net.normalised_conv(y, width, 1, gain=0.5)
            x, channels = net.add("Sum", [y, x]) if block else y, width
    x = net.add("AveragePool", [activated(x, 1280, 1)], global_pooling=1)
    net.add("FC", [x, net.weight((1000, 1280), 0, 0.01), net.weight([1000], 0, 0.1)], 1000, OUTPUTS[0])
    return net.write(Path(folder))


def encoder(folder: Path, layers: int, width: int) -> Path:
    """Writes BERT's kind of transformer encoder without its embeddings, and a classifier of the tokens' mean."""
    net, x = _Layers("encoder"), INPUT

    def swapped(x: str) -> str:
        return net.add("Transpose", [x], axes=[0, 2, 1, 3])

    def normalised(x: str, y: str) -> str:
        inputs = [net.add("Add", [x, y]), net.weight([width], 1, 0.05), net.weight([width], 0, 0.05)]
        return net.add("LayerNorm", inputs, axis=2, elementwise_affine=1)

    for _ in range(layers):
        q, k, v = (
            swapped(net.add("Reshape", [net.linear(x, width, width)], shape=[0, 0, -1, HEAD_WIDTH])) for _ in "qkv"
        )
        scores = net.add("BatchMatMul", [net.add("Scale", [q], scale=HEAD_WIDTH**-0.5), k], trans_b=1)
        heads = swapped(net.add("BatchMatMul", [net.add("Softmax", [scores], axis=-1), v]))
        x = normalised(x, net.linear(net.add("Reshape", [heads], shape=[0, 0, -1]), width, width))
        x = normalised(x, net.linear(net.add("Gelu", [net.linear(x, width, 4 * width)]), 4 * width, width))
    net.linear(net.add("ReduceMean", [x], axes=[1], keepdims=0), width, 1000, OUTPUTS[0])
    return net.write(Path(folder))
