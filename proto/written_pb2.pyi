from blobflow.proto import net_pb2 as _net_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DatasetDef(_message.Message):
    __slots__ = ("version", "field", "text", "classes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    version: int
    field: _containers.RepeatedCompositeFieldContainer[_net_pb2.FieldDef]
    text: _containers.RepeatedScalarFieldContainer[str]
    classes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, version: _Optional[int] = ..., field: _Optional[_Iterable[_Union[_net_pb2.FieldDef, _Mapping]]] = ..., text: _Optional[_Iterable[str]] = ..., classes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class RecordNotes(_message.Message):
    __slots__ = ("dataset", "dataset_checksum", "records", "checksum")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    DATASET_CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    dataset: bytes
    dataset_checksum: int
    records: int
    checksum: int
    def __init__(self, dataset: _Optional[bytes] = ..., dataset_checksum: _Optional[int] = ..., records: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...
