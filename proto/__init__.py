"""The messages, their text and binary files, and the errors that every layer raises."""

from blobflow.proto.net_pb2 import Argument, ExecutionStep, FieldDef, NetDef, OpDef, PlanDef, VarDef
from blobflow.proto.tensor_pb2 import CaffeDatum, DeviceOption, TensorProto, TensorProtos

__all__ = [
    "Argument",
    "CaffeDatum",
    "DeviceOption",
    "ExecutionStep",
    "FieldDef",
    "NetDef",
    "OpDef",
    "PlanDef",
    "TensorProto",
    "TensorProtos",
    "VarDef",
]
