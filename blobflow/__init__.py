"""blobflow runs nets written as protobuf, and streams data sets through them on the CPU or the GPU."""

from pathlib import Path

# In a checkout the packages below are folders beside this one; installed, they are inside it.
_root = Path(__file__).parent.parent
if (_root / "setup.cfg").is_file() and (_root / "runtime").is_dir():
    __path__.append(str(_root))

__version__ = "0.1.0"

from blobflow import operators, ops
from blobflow.builder import Blob, Net
from blobflow.calls import Outputs
from blobflow.extraction import extract_model
from blobflow.gradients import add_gradients
from blobflow.inference import infer
from blobflow.model import Model, load
from blobflow.optimizer import add_optimizer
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
from blobflow.runtime import dims
from blobflow.runtime.arguments import arg
from blobflow.runtime.context import Context
from blobflow.runtime.operator import FLOATS, INDICES, INTEGERS, NUMBERS, Elementwise, Operator, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Field, Kind, Spec
from blobflow.runtime.values import LoDTensor, TensorList
from blobflow.streams import Stream, stream
from blobflow.workspace import Workspace

__all__ = [
    "Blob",
    "Closed",
    "Context",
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
    "add_gradients",
    "add_optimizer",
    "arg",
    "dims",
    "extract_model",
    "infer",
    "load",
    "load_net",
    "load_plan",
    "operators",
    "ops",
    "register",
    "save_net",
    "stream",
]
