"""Translates Caffe2's Int8 operators into ordinary ones between DequantizeLinear and QuantizeLinear.

Caffe2's Int8 tensor carries its scale and zero point. Here it is a plain tensor of integers, and the translation
follows those two numbers from the operator that sets them, in the init net or the predict net, to each that reads it.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.proto import Argument, NetDef, OpDef
from blobflow.proto.errors import NetError, printable, within
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.compile.graph import TRANSLATED_FROM
from blobflow.runtime.op.arguments import encode_argument

_PREFIX = "Int8"
# The float operators that have an Int8 form, with how many of their leading inputs are quantized; None for all.
_PRODUCTS = {"Conv": 3, "ConvTranspose": 3, "FC": 3}
_ARITHMETIC = {
    **dict.fromkeys(("Add", "Sum", "Mul", "Concat"), None),
    **dict.fromkeys(("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Softmax", "AveragePool", "RoIAlign", "SpatialBN"), 1),
}
# These keep their input's scale and zero point, whatever their arguments say.
_KEEPING = ("MaxPool", "Flatten", "Reshape", "Slice", "Transpose", "ResizeNearest", "ChannelShuffle", "Gather")
_OPERATORS = _PRODUCTS | _ARITHMETIC | dict.fromkeys(_KEEPING, 1)
_FILLS = {"GivenTensorFill": "GivenTensorByteStringToUInt8Fill", "GivenIntTensorFill": "GivenTensorIntFill"}
_OWN_ARGUMENTS = ("Y_scale", "Y_zero_point", "dequantize_output")


class _Affine(NamedTuple):
    scale: float
    zero_point: int
    is_wide: bool = False  # int32, as a bias is


def translate_int8(*nets: NetDef) -> None:
    """Rewrites the nets, which are given in the order in which they run. What it does not know is left as it is."""
    if any(op.type.startswith(_PREFIX) for net in nets for op in net.op):
        translator = _Translator(name for net in nets for op in net.op for name in (*op.input, *op.output))
        for net in nets:
            translator.translate(net)


class _Translator:
    def __init__(self, names: Iterable[str]) -> None:
        self._names, self._numbers = set(names), itertools.count()
        self._quantized: dict[str, _Affine] = {}
        self._ops: list[OpDef] = []

    def translate(self, net: NetDef) -> None:
        self._ops = []
        for index, op in enumerate(net.op):
            with within(printable(f'net "{net.name}", op {index} ({op.type})')):
                start, result = len(self._ops), self._translated(op)
            for name in op.output:
                self._quantized.pop(name, None)
            if result:
                self._quantized[op.output[0]] = result
            for added in self._ops[start:]:
                added.debug_info = TRANSLATED_FROM + op.type
            if len(self._ops) == start:
                self._ops.append(op)
        translated = NetDef(op=self._ops)
        del net.op[:]
        net.op.extend(translated.op)

    def _translated(self, op: OpDef) -> _Affine | None:
        """Adds the operators that stand for an Int8 one, and returns how its first output is quantized."""
        kind, given = op.type.removeprefix(_PREFIX), {argument.name: argument for argument in op.arg}
        has_relu = kind not in _OPERATORS and kind.endswith("Relu")
        kind = kind.removesuffix("Relu") if has_relu else kind
        is_known = kind in (*_OPERATORS, *_FILLS, "Quantize", "Dequantize")
        if not (op.type.startswith(_PREFIX) and is_known):
            return self._quantized.get(op.input[0]) if op.type in ("Alias", "Copy") and op.input else None
        if not op.output or not (op.input or kind in _FILLS):
            raise NetError("it lacks an input or an output")
        arguments, y = [argument for argument in op.arg if argument.name not in _OWN_ARGUMENTS], op.output[0]
        stated = _Affine(given.get("Y_scale", Argument(f=1)).f, given.get("Y_zero_point", Argument()).i)
        if not (0 < stated.scale < np.inf and (0 <= stated.zero_point <= 255 or kind == "GivenIntTensorFill")):
            raise NetError(f"Y_scale is {stated.scale:g} and Y_zero_point {stated.zero_point}", "a scale is above 0")
        if kind in _FILLS:
            as_list = [Argument(name=a.name, strings=[a.s]) if a.HasField("s") else a for a in arguments]
            self._add(_FILLS[kind], [], [y], *as_list)
            return stated._replace(is_wide=kind != "GivenTensorFill")
        if kind == "Dequantize":
            self._dequantize(op.input[0], self._affine(op.input[0]), y)
            return None
        if kind in _KEEPING or (kind in ("Relu", "Concat") and "Y_scale" not in given):
            stated = self._affine(op.input[0])
        elif "Y_scale" not in given and op.engine.startswith("DNNLOWP") and not _is_set(given, "dequantize_output"):
            raise NetError("it has no Y_scale, so Caffe2 would choose one at each run, which is not supported")
        if kind == "Quantize":
            return self._quantize(op.input[0], stated, y)
        if kind == "Relu" and stated == self._affine(op.input[0]) and not stated.zero_point:  # nothing is negative
            self._add("Alias", op.input[:1], [y])
            return stated
        real = self._compute(op, kind, arguments)
        real = self._add("Relu", [real]) if has_relu else real
        if _is_set(given, "dequantize_output"):
            self._add("Alias", [real], [y])
            return None
        return self._quantize(real, stated, y)

    def _compute(self, op: OpDef, kind: str, arguments: Sequence[Argument]) -> str:
        """Adds the float operator on the dequantized inputs, and returns its first output."""
        inputs, count = list(op.input), _OPERATORS[kind]
        for position, name in enumerate(op.input[:count]):
            if kind in _PRODUCTS and position == 2:  # the bias is added to the sums, or else is a float already
                if name in self._quantized:
                    scale = np.float32(self._affine(op.input[0]).scale) * np.float32(self._affine(op.input[1]).scale)
                    bias = self._quantized[name]
                    inputs[2] = self._dequantize(name, _Affine(float(scale), 0, True) if bias.is_wide else bias)
            else:
                inputs[position] = self._dequantize(name, self._affine(name))
        names = {argument.name for argument in arguments}
        if kind in ("Concat", "RoIAlign", "ResizeNearest", "ChannelShuffle") and not names & {"order", "axis"}:
            arguments = [*arguments, encode_argument("order", "NHWC")]
        if kind == "AveragePool" and not op.engine.startswith("DNNLOWP") and "count_include_pad" not in names:
            arguments = [*arguments, encode_argument("count_include_pad", 1)]
        return self._add(kind, inputs, [self._fresh(), *op.output[1:]], *arguments)

    def _affine(self, name: str) -> _Affine:
        if name not in self._quantized:
            raise NetError(
                printable(f'its input "{name}" is not the result of an Int8 operator'), "add an Int8Quantize"
            )
        return self._quantized[name]

    def _quantize(self, x: str, affine: _Affine, y: str) -> _Affine:
        parameters = self._constant(affine.scale, np.float32), self._constant(affine.zero_point, np.uint8)
        self._add("QuantizeLinear", [x, *parameters], [y])
        return affine

    def _dequantize(self, x: str, affine: _Affine, y: str | None = None) -> str:
        zero = (
            [self._constant(affine.zero_point, np.int32 if affine.is_wide else np.uint8)] if affine.zero_point else []
        )
        return self._add("DequantizeLinear", [x, self._constant(affine.scale, np.float32), *zero], [y] if y else ())

    def _constant(self, value: float, dtype: Any) -> str:
        data_type = int(DATA_TYPES[np.dtype(dtype)])
        return self._add("ConstantFill", [], (), encode_argument("value", value), encode_argument("dtype", data_type))

    def _add(self, kind: str, inputs: Sequence[str], outputs: Sequence[str] = (), *arguments: Argument) -> str:
        self._ops.append(OpDef(type=kind, input=inputs, output=outputs or [self._fresh()], arg=arguments))
        return self._ops[-1].output[0]

    def _fresh(self) -> str:
        return next(name for number in self._numbers if (name := f"int8@{number}") not in self._names)


def _is_set(arguments: dict[str, Argument], name: str) -> bool:
    return name in arguments and arguments[name].i != 0
