"""Says how each operator is exported: by a rule of its own, by tracing its plain kernel, or not at all."""

from collections.abc import Callable
from typing import Any, TypeVar

from blobflow.exporters.onnx.tracing.sizes import dim_of, size_of
from blobflow.exporters.onnx.tracing.tensor import Operand
from blobflow.operators.math.binary import Binary
from blobflow.runtime.op.base import Elementwise, Operator
from blobflow.runtime.op.registry import is_built_in

# It takes the operator and its inputs, as `run` does, and may return NotImplemented to have the operator traced.
ExportRule = Callable[..., Any]
R = TypeVar("R", bound=ExportRule)

_rules: dict[type, ExportRule] = {}

_TRAINING = "it trains a model"
# By the operator's name, or by the start of its module's name below blobflow.operators.
_REFUSED = {
    "data": "it reads or writes data",
    "images": "it is a step of reading images",
    "control.counters": "it keeps state between runs",
    "autodiff": _TRAINING,
    "train.optimizers": _TRAINING,
    "train.learning_rate": _TRAINING,
    "ScatterWeightedSum": _TRAINING,
    **dict.fromkeys(["XavierFill", "MSRAFill", "UniformIntFill"], "it initialises weights"),
    **dict.fromkeys(["GetProperty", "SourceInfo"], "it describes a reader's records"),
    **dict.fromkeys(["MatrixInverse", "BitCast", "RoIAlignRotated"], "ONNX has no such operator"),
    "ONNXWhile": "Caffe2's way of joining its rows has no counterpart",
    "WithArguments": "its arguments are computed as it runs",
}


def rule(*operators: type) -> Callable[[R], R]:
    """Decorates the rule for these operators, and for those of their subclasses that compute the same."""

    def register(function: R) -> R:
        _rules.update(dict.fromkeys(operators, function))
        return function

    return register


def rule_for(operator: type[Operator]) -> ExportRule | None:
    for base in operator.__mro__:
        if base in _rules:
            return _rules[base]
        if not vars(base).keys().isdisjoint(("run", "expression")):
            break
    return None


def refusal(operator: type[Operator]) -> str | None:
    """Why a built-in operator is deliberately not exported, or None."""
    if not is_built_in(operator):
        return None
    if "Gradient" in operator.__name__ and operator.__name__ != "StopGradient" or operator.__name__.endswith("Grad"):
        return _TRAINING
    module = operator.__module__.split(".")[2:]
    return next(filter(None, map(_REFUSED.get, (operator.__name__, module[0], ".".join(module[:2])))), None)


def aligned(op: Elementwise, *inputs: Operand) -> list[Operand]:
    """Reshapes the inputs so that they broadcast as the operator says."""
    if len(inputs) == 1 or type(op).align is Elementwise.align or isinstance(op, Binary) and not op.broadcast:
        return list(inputs)
    shapes = op.align(*(tuple(map(dim_of, x.shape)) for x in inputs))
    return [x.reshape(list(map(size_of, shape))) for x, shape in zip(inputs, shapes, strict=True)]


def traced(op: Operator, *inputs: Operand) -> Any:
    """Runs an operator's plain kernel on Symbols."""
    if isinstance(op, Elementwise) and (is_built_in(op) or type(op).run is Elementwise.run):
        return op.expression(*aligned(op, *inputs))
    return op.run(*inputs)
