"""blobflow runs nets written as protobuf, and streams data sets through them on the CPU or the GPU.

Start with `stream` to read data, `write_db` to write it, `load` to run a trained model, `Net` to build a net and
`Workspace` to run one. The examples in their docstrings assume `import blobflow as bf` and `import numpy as np`.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout the packages below are folders beside this one; installed, they are inside it.
_root = Path(__file__).parent.parent
if (_root / "setup.cfg").is_file() and (_root / "runtime").is_dir():
    __path__.append(str(_root))

__version__ = "0.1.0"

from blobflow import operators
from blobflow.proto import NetDef, OpDef, PlanDef, TensorProto, TensorProtos, VarDef
from blobflow.proto.errors import (
    Closed,
    DataError,
    DeviceError,
    DTypeError,
    EndOfData,
    Error,
    NetError,
    NetWarning,
    ShapeError,
    Timeout,
    Unsupported,
)
from blobflow.proto.io import load_net, load_plan, save_net
from blobflow.runtime.ir import dims
from blobflow.runtime.ir.spec import Field, Kind, Spec
from blobflow.runtime.ir.values import LoDTensor, TensorList
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, INTEGERS, NUMBERS, Elementwise, Operator, Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.registry import register

if TYPE_CHECKING:
    from blobflow import ops
    from blobflow.builder import Blob, Net
    from blobflow.builder.calls import Outputs
    from blobflow.importers.paddle.rules import paddle_rule
    from blobflow.model.model import Model, load
    from blobflow.network.client import connect
    from blobflow.runtime.op.cost import Cost
    from blobflow.streaming.mixing import mix
    from blobflow.streaming.stream import Stream, stream
    from blobflow.torch.loader import DataLoader as DataLoader
    from blobflow.training.extraction import extract_model
    from blobflow.training.gradients import add_gradients
    from blobflow.training.optimizer import add_optimizer
    from blobflow.workspace.inference import infer
    from blobflow.workspace.workspace import Workspace
    from blobflow.write.write_db import write_db
    from blobflow.write.writer import Writer

operators.install()

# Few programs need all of these, so each one's module is imported on first use.
_MODULES = {
    "Blob": "builder",
    "Net": "builder",
    "Outputs": "builder.calls",
    "connect": "network.client",
    "Cost": "runtime.op.cost",
    "DataLoader": "torch.loader",  # not in __all__, so that `import *` and `help` work without PyTorch
    "extract_model": "training.extraction",
    "add_gradients": "training.gradients",
    "infer": "workspace.inference",
    "mix": "streaming.mixing",
    "Model": "model.model",
    "load": "model.model",
    "ops": "ops",
    "paddle_rule": "importers.paddle.rules",
    "add_optimizer": "training.optimizer",
    "Stream": "streaming.stream",
    "stream": "streaming.stream",
    "Workspace": "workspace.workspace",
    "Writer": "write.writer",
    "write_db": "write.write_db",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'blobflow' has no attribute {name!r}")
    module = importlib.import_module(f"blobflow.{_MODULES[name]}")
    globals()[name] = module if name == _MODULES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "Blob",
    "Closed",
    "Context",
    "Cost",
    "DTypeError",
    "DataError",
    "DeviceError",
    "Elementwise",
    "EndOfData",
    "Error",
    "FLOATS",
    "Field",
    "INDICES",
    "INTEGERS",
    "Kind",
    "LoDTensor",
    "Model",
    "NUMBERS",
    "Net",
    "NetDef",
    "NetError",
    "NetWarning",
    "OpDef",
    "Operator",
    "Outputs",
    "PlanDef",
    "Port",
    "ShapeError",
    "Spec",
    "Stream",
    "TensorList",
    "TensorProto",
    "TensorProtos",
    "Timeout",
    "Unsupported",
    "VarDef",
    "Workspace",
    "Writer",
    "add_gradients",
    "add_optimizer",
    "arg",
    "connect",
    "dims",
    "extract_model",
    "infer",
    "load",
    "load_net",
    "load_plan",
    "mix",
    "operators",
    "ops",
    "paddle_rule",
    "register",
    "save_net",
    "stream",
    "write_db",
]
