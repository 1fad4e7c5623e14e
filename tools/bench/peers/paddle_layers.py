"""The architectures that `paddle_models.py` exports, other than those of `paddle.vision`. It needs Paddle 2."""

import importlib
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

paddle: Any = importlib.import_module("paddle")
nn: Any = paddle.nn
F: Any = nn.functional

Layer = Any
Tensor = Any


def layer(function: Callable[..., Tensor], *parts: Layer) -> Layer:
    """Returns a layer that computes `function(*inputs)`, and owns the parameters of `parts`."""
    result = nn.Layer()
    result.parts, result.forward = nn.LayerList(parts), function
    return result


def residual(*parts: Layer) -> Layer:
    branch = nn.Sequential(*parts)
    return layer(lambda x: x + branch(x), branch)


def transpose(*axes: int) -> Layer:
    return layer(lambda x: x.transpose(axes))


def offset(value: Any) -> Layer:
    """Returns a layer that adds a constant, such as position embeddings or a causal mask."""
    result = layer(lambda x: x + result.value)
    result.value = result.create_parameter(value.shape, default_initializer=nn.initializer.Assign(value.astype("f")))
    return result


def positions(length: int, width: int) -> Layer:
    return offset(np.random.normal(0, 0.5, (length, width)))


def conv_bn(inputs: int, outputs: int, kernel: int, stride: Any = 1, groups: int = 1, activation: Any = None) -> Layer:
    conv = nn.Conv2D(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias_attr=False)
    return nn.Sequential(conv, nn.BatchNorm2D(outputs), *([activation()] if activation else []))


def squeeze_excite(channels: int, squeezed: int, activation: Any, gate: Any) -> Layer:
    down, up = nn.Conv2D(channels, squeezed, 1), nn.Conv2D(squeezed, channels, 1)
    scale = nn.Sequential(nn.AdaptiveAvgPool2D(1), down, activation(), up, gate())
    return layer(lambda x: x * scale(x), scale)


def pooled() -> Layer:
    return nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten())


def feed_forward(width: int, hidden: int, activation: Any) -> Layer:
    return nn.Sequential(nn.Linear(width, hidden), activation(), nn.Linear(hidden, width))


def attention(width: int, heads: int, mask: Layer = None) -> Layer:
    """Returns self-attention with one projection for queries, keys and values. `mask` is applied to the scores."""
    project, output, size = nn.Linear(width, 3 * width), nn.Linear(width, width), width // heads
    weights = nn.Sequential(*([mask] if mask else []), nn.Softmax())

    def forward(x: Tensor) -> Tensor:
        qkv = project(x).reshape([0, 0, 3, heads, size]).transpose([2, 0, 3, 1, 4])
        scores = paddle.matmul(qkv[0] * size**-0.5, qkv[1].transpose([0, 1, 3, 2]))
        return output(paddle.matmul(weights(scores), qkv[2]).transpose([0, 2, 1, 3]).reshape([0, 0, width]))

    return layer(forward, project, output, weights)


def pre_norm_block(width: int, heads: int, hidden: int, activation: Any, mask: Layer = None) -> Layer:
    return nn.Sequential(
        residual(nn.LayerNorm(width), attention(width, heads, mask)),
        residual(nn.LayerNorm(width), feed_forward(width, hidden, activation)),
    )


def encoder(layers: int = 6, width: int = 384, heads: int = 12) -> Layer:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu"), layers)


def bert() -> Layer:
    """Returns a BERT of 4 layers of 256, which gives the hidden states and the pooled first token."""
    words, segments = nn.Embedding(30522, 256), nn.Embedding(2, 256)
    embed, body, pool = nn.Sequential(positions(128, 256), nn.LayerNorm(256)), encoder(4, 256, 4), nn.Linear(256, 256)

    def forward(tokens: Tensor, segment: Tensor, mask: Tensor) -> Tensor:
        bias = (mask.astype("float32").unsqueeze([1, 2]) - 1.0) * 1e4
        hidden = body(embed(words(tokens) + segments(segment)), bias)
        return hidden, paddle.tanh(pool(hidden[:, 0]))

    return layer(forward, words, segments, embed, body, pool)


def decoder() -> Layer:
    """Returns a GPT of 4 layers of 256, which gives the logits of each of 64 positions."""
    causal, gelu = np.triu(np.full((64, 64), -1e4), 1), lambda: nn.GELU(approximate=True)
    blocks = [pre_norm_block(256, 4, 1024, gelu, offset(causal)) for _ in range(4)]
    return nn.Sequential(nn.Embedding(8000, 256), positions(64, 256), *blocks, nn.LayerNorm(256), nn.Linear(256, 8000))


def vit() -> Layer:
    """Returns ViT-Tiny/16, with the mean of the tokens in place of a class token."""
    patches = [nn.Conv2D(3, 192, 16, 16), nn.Flatten(2), transpose(0, 2, 1), positions(196, 192)]
    blocks = [pre_norm_block(192, 3, 768, nn.GELU) for _ in range(12)]
    return nn.Sequential(*patches, *blocks, nn.LayerNorm(192), layer(lambda x: x.mean(1)), nn.Linear(192, 1000))


def recurrent(cell: Layer) -> Layer:
    return layer(lambda x: cell(x)[0], cell)


def bilstm() -> Layer:
    return recurrent(nn.LSTM(256, 256, 2, "bidirect"))


def gru() -> Layer:
    last = layer(lambda x: x[:, -1])
    return nn.Sequential(nn.Embedding(10000, 128), recurrent(nn.GRU(128, 256, 2)), last, nn.Linear(256, 20))


def recogniser() -> Layer:
    """Returns a text recogniser like PP-OCRv4's: a depthwise backbone, two SVTR blocks and a CTC head."""
    stages: list[tuple[int, int, Any]] = [(3, 32, 1), (3, 64, 1), (3, 64, 1), (3, 128, (2, 1)), (3, 128, 1)]
    stages += [(3, 240, (1, 2)), *[(5, 240, 1)] * 4, (5, 480, (2, 1)), (5, 480, 1), (5, 480, (2, 1)), (5, 480, 1)]
    parts, channels = [conv_bn(3, 16, 3, 2)], 16
    for number, (kernel, outputs, stride) in enumerate(stages):
        parts.append(conv_bn(channels, channels, kernel, stride, channels, nn.Hardswish))
        if number in (10, 11):
            parts.append(squeeze_excite(channels, channels // 4, nn.ReLU, nn.Hardsigmoid))
        parts.append(conv_bn(channels, outputs, 1, activation=nn.Hardswish))
        channels = outputs

    def mix(inputs: int) -> Layer:
        conv = nn.Conv2D(inputs, 60, (1, 3), padding=(0, 1), bias_attr=False)
        return nn.Sequential(conv, nn.BatchNorm2D(60), nn.Swish(), conv_bn(60, 120, 1, activation=nn.Swish))

    to_tokens = layer(lambda x: x.squeeze(2).transpose([0, 2, 1]))
    to_image = layer(lambda x: x.transpose([0, 2, 1]).unsqueeze(2))
    blocks = [pre_norm_block(120, 8, 240, nn.Swish) for _ in range(2)]
    svtr = nn.Sequential(
        mix(480), to_tokens, *blocks, nn.LayerNorm(120), to_image, conv_bn(120, 480, 1, activation=nn.Swish)
    )
    neck = layer(lambda x: paddle.concat([x, svtr(x)], 1), svtr)
    return nn.Sequential(*parts, nn.AvgPool2D((3, 2)), neck, mix(960), to_tokens, nn.Linear(120, 6625), nn.Softmax())


def efficientnet() -> Layer:
    """Returns EfficientNet-B0."""
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)]
    stages += [(6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    parts, channels = [conv_bn(3, 32, 3, 2, activation=nn.Swish)], 32
    for expansion, outputs, count, stride, kernel in stages:
        for number in range(count):
            wide = channels * expansion
            block = [conv_bn(channels, wide, 1, activation=nn.Swish)] if expansion > 1 else []
            block += [conv_bn(wide, wide, kernel, 1 if number else stride, wide, nn.Swish)]
            block += [squeeze_excite(wide, channels // 4, nn.Swish, nn.Sigmoid), conv_bn(wide, outputs, 1)]
            parts.append(residual(*block) if number else nn.Sequential(*block))
            channels = outputs
    return nn.Sequential(*parts, conv_bn(320, 1280, 1, activation=nn.Swish), pooled(), nn.Linear(1280, 1000))


def convnext() -> Layer:
    """Returns ConvNeXt-Femto, without layer scales."""

    def channels_last(*parts: Layer) -> Layer:
        return nn.Sequential(transpose(0, 2, 3, 1), *parts, transpose(0, 3, 1, 2))

    parts = [nn.Conv2D(3, 48, 4, 4), channels_last(nn.LayerNorm(48))]
    for width, count in ((48, 2), (96, 2), (192, 6), (384, 2)):
        if width > 48:
            parts += [channels_last(nn.LayerNorm(width // 2)), nn.Conv2D(width // 2, width, 2, 2)]
        for _ in range(count):
            mlp = channels_last(nn.LayerNorm(width), feed_forward(width, 4 * width, nn.GELU))
            parts.append(residual(nn.Conv2D(width, width, 7, padding=3, groups=width), mlp))
    return nn.Sequential(*parts, pooled(), nn.LayerNorm(384), nn.Linear(384, 1000))


def unet() -> Layer:
    def double(inputs: int, outputs: int) -> Layer:
        return nn.Sequential(*(conv_bn(n, outputs, 3, activation=nn.ReLU) for n in (inputs, outputs)))

    def level(width: int) -> Layer:
        inner = [level(2 * width)] if width < 128 else []
        up = nn.Conv2DTranspose(2 * width, width, 2, 2)
        lower, merge = nn.Sequential(nn.MaxPool2D(2), double(width, 2 * width), *inner, up), double(2 * width, width)
        return layer(lambda x: merge(paddle.concat([x, lower(x)], 1)), lower, merge)

    return nn.Sequential(double(3, 16), level(16), nn.Conv2D(16, 4, 1))


def mlp(*widths: int) -> Layer:
    return nn.Sequential(*[part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())][:-1])


def layer_norm_mlp() -> Layer:
    return nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())))


def wide_and_deep() -> Layer:
    wide, table, deep = nn.Embedding(100_000, 1), nn.Embedding(100_000, 16), mlp(26 * 16 + 13, 400, 400, 400, 1)

    def forward(sparse: Tensor, dense: Tensor) -> Tensor:
        return F.sigmoid(0.2 * wide(sparse).sum(1) + deep(paddle.concat([table(sparse).flatten(1), dense], 1)))

    return layer(forward, wide, table, deep)
