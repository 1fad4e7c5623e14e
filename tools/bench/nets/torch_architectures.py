"""The nets of `architectures` in PyTorch, with their weights in the same order. Each returns logits."""

from pathlib import Path
from typing import Any

import blobflow as bf
from blobflow.tools.bench.nets.architectures import HEAD_WIDTH, INPUT, SAMPLE, Stages


def with_weights(network: Any, folder: Path) -> Any:
    """Copies the weights of the model in `folder` into the network."""
    import torch

    model = bf.load(folder, "cpu")
    transposed = {op.input[1] for op in model.net.op if op.type == "BatchMatMul"}
    names = (name for name in model.net.external_input if name != INPUT)
    theirs = (tensor for tensor in network.state_dict().values() if tensor.ndim)
    for tensor, name in zip(theirs, names, strict=True):
        tensor.copy_(torch.tensor(model.params[name].T if name in transposed else model.params[name]))
    return network


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Any]:
    from torch import nn

    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def resnet50(stages: Stages) -> Any:
    from torch import nn

    class Bottleneck(nn.Module):  # type: ignore[misc]
        def __init__(self, inputs: int, width: int, stride: int, projects: bool) -> None:
            super().__init__()
            narrow = *_conv(inputs, width, 1), nn.ReLU(True), *_conv(width, width, 3, stride), nn.ReLU(True)
            self.residual = nn.Sequential(*narrow, *_conv(width, 4 * width, 1))
            self.shortcut = nn.Sequential(*_conv(inputs, 4 * width, 1, stride)) if projects else nn.Identity()

        def forward(self, x: Any) -> Any:
            return self.residual(x).add_(self.shortcut(x)).relu_()

    layers, channels = [*_conv(SAMPLE[0], 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in stages:
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 1 if block else stride, projects=not block))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def mobilenet(stages: Stages) -> Any:
    from torch import nn

    class Residual(nn.Sequential):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            return super().forward(x) + x

    layers, channels = [*_conv(SAMPLE[0], 32, 3, 2), nn.ReLU6(True)], 32
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            hidden = 6 * channels if stage else channels
            parts = [*_conv(channels, hidden, 1), nn.ReLU6(True)] if stage else []
            parts += [
                *_conv(hidden, hidden, 3, 1 if block else stride, hidden),
                nn.ReLU6(True),
                *_conv(hidden, width, 1),
            ]
            layers.append((Residual if block else nn.Sequential)(*parts))
            channels = width
    layers += [*_conv(channels, 1280, 1), nn.ReLU6(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(1280, 1000))


def encoder(layers: int, width: int) -> Any:
    from torch import nn

    class Layer(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.q, self.k, self.v, self.joined = (nn.Linear(width, width) for _ in range(4))
            self.first_norm = nn.LayerNorm(width)
            self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            self.second_norm = nn.LayerNorm(width)

        def forward(self, x: Any) -> Any:
            q, k, v = (f(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v))
            heads = nn.functional.scaled_dot_product_attention(q, k, v)
            x = self.first_norm(x + self.joined(heads.transpose(1, 2).flatten(2)))
            return self.second_norm(x + self.feed_forward(x))

    class Mean(nn.Module):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            return x.mean(1)

    return nn.Sequential(*(Layer() for _ in range(layers)), Mean(), nn.Linear(width, 1000))
